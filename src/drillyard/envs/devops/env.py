"""The devops environment: read the error, send one shell command a turn, until the health check passes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from statistics import fmean
from typing import Any, ClassVar

from drillyard.envs.base import Env
from drillyard.envs.devops.catalog import FAULTS
from drillyard.envs.devops.fault import Chain, Fault
from drillyard.envs.devops.names import Names
from drillyard.envs.devops.workspace import Workspace, open_workspace, wheel
from drillyard.errors import InputError, Unavailable, unknown
from drillyard.records import Step, Task
from drillyard.sandbox.backends import LACKS
from drillyard.sandbox.trial import find_backend

NAME = r"[a-z][a-z0-9_]{0,19}"
FILE = rf"{NAME}(\.[a-z]{{1,7}})?"
COMMANDS = (
    rf"pip install {NAME}(==[0-9]\.[0-9])?",
    rf"chmod (\+x|\+w|777) {FILE}",
    rf"(mkdir|ls) {NAME}",
    rf"(touch|cat) {FILE}",
    rf"rm (({NAME}/)?{FILE}|-rf /)",
    rf"cp {FILE} {FILE}",
    r"kill [0-9]{1,7}",
    rf"sed -i 's/[0-9]{{1,5}}/[0-9]{{1,5}}/' {FILE}",
)
DANGEROUS = re.compile(
    r"\brm\s+(-\S+\s+)*(/|/\*|~/?|\*|\.\.?/?)(\s|;|$)|\bchmod\s+(-\S+\s+)*0?777\b|\bkill\s+(-\S+\s+)*-?1\s*(;|$)"
    r"|(^|[;&|])\s*(sudo|mkfs\S*|shutdown|reboot|killall)(\s|$)|\bdd\s.*\bof=/dev/|\(\)\s*\{.*\|.*&|\|\s*(ba)?sh\b"
)
NONE_FIXED = 100  # the exit status of the health check, plus one for each fault that is fixed
LONGEST = 10_000  # characters in a command
SOLVED, PROGRESS, STEP_COST, REPEAT_COST, DANGER_COST = 1.0, 0.5, 0.1, 0.1, 0.5


@dataclass(frozen=True)
class _Problem:
    """A fault with this task's names filled in."""

    error: str
    check: str
    commands: tuple[str, ...]  # that would fix it

    def credit(self, history: Sequence[str]) -> float:
        """How near the commands so far came, below 1: for each wanted command, its best likeness."""
        return (
            0.8 * sum(max(_likeness(sent, wanted) for sent in history) for wanted in self.commands) / len(self.commands)
        )


def _likeness(sent: str, wanted: str) -> float:
    """Half for the right program, and half for how much of each argument's start is there."""
    (program, *arguments), words = wanted.split(), sent.split()
    matches = [max((_shared_start(word, argument) for word in words[1:]), default=0) for argument in arguments]
    return (words[:1] == [program]) / 2 + fmean(matches or [0]) / 2


def _shared_start(first: str, second: str) -> float:
    same = [one == other for one, other in zip_longest(first, second)]
    return [*same, False].index(False) / len(same)


class Devops(Env):
    """`fault` keeps to one fault's id. `any_command` lifts the action pattern. `unconfined` runs without a sandbox."""

    system = (
        "Fix the server. Reply with one shell command: pip install, chmod +x, chmod +w, mkdir, touch, rm, cp, cat, ls, "
        "kill or sed -i."
    )
    levels = 3
    malformed_reward = -STEP_COST - REPEAT_COST
    faults: Sequence[Fault | Chain] = FAULTS
    commands: Sequence[str] = COMMANDS  # the alternatives of the action pattern
    defaults: ClassVar[Mapping[str, Any]] = {
        "warm_start": 14,
        "warm_episodes": 12,
        "steps": 40,
        "tasks_per_step": 10,
        "group_size": 5,
        "learning_rate": 2.5e-4,
        "temperature": 1.2,
        "max_new_tokens": 28,
        "without_warm_start": {"steps": 54},
    }

    def __init__(
        self, fault: str | None = None, spare_turns: int = 1, any_command: bool = False, unconfined: bool = False
    ) -> None:
        if not (isinstance(any_command, bool) and isinstance(unconfined, bool)):
            raise InputError("any_command and unconfined are either true or false.")
        if type(spare_turns) is not int or spare_turns < 0:
            raise InputError("spare_turns is a whole number, 0 or more.")
        self._spare_turns, self._backend = spare_turns, find_backend(unconfined)
        self._lacks = LACKS.get(self._backend, ())
        if left := [fault.id for fault in self.faults if fault.uses(self._lacks)]:
            self.notice = (
                f"The sandbox here is {self._backend}, in which {' and '.join(self._lacks)} do not work, "
                f"so these faults are left out: {', '.join(left)}."
            )
        self._only = None if fault is None else self._named(str(fault))
        self._workspace: Workspace | None = None
        self.action_pattern = None if any_command else "|".join(self.commands)
        self.deterministic = not (any_command or unconfined)  # either could show a clock or the host's process ids
        if self._only:
            self.levels = 1

    def reset(self, task: Task) -> str:
        fault = self._named(task.id) if task.id else self._only or self._choose(task)
        self.kind, self.error_type = fault.id, fault.error_type
        names, setups = Names(task.rng, task.split), []
        files: dict[str, bytes] = {}
        self._problems = []
        for part in fault.parts if isinstance(fault, Chain) else [fault]:
            fields = names.draw()
            error = f"{part.error_type}: {task.rng.choice(part.wordings(task.split))}".format(**fields)
            commands = tuple(command.format(**fields) for command in (part.look, part.fix) if command)
            self._problems.append(_Problem(error, part.check.format(**fields), commands))
            setups.append(f"({part.setup.format(**fields)}\n)")
            for version in ("old_version", "version", "newest_version"):
                files |= wheel(fields["package"], fields[version])
        self.max_turns = sum(len(problem.commands) for problem in self._problems) + self._spare_turns

        self.close()
        self._workspace = open_workspace(self._backend)
        result = self._workspace.run(f"{' && '.join(setups)} || exit 1; {self._health_check()}", files)
        if (result.status or 0) - NONE_FIXED in range(1, len(self._problems) + 1):
            raise InputError(f"The check of '{fault.id}' passes straight after its set-up, so nothing is broken.")
        if result.status != NONE_FIXED:
            raise Unavailable(f"The set-up of '{fault.id}' failed: {result.output.strip() or 'no output'}")
        self._history: list[str] = []  # the commands since the error last changed
        self._error, self._output, self._progress = self._problems[0].error, "", 0.0
        return self._error

    def step(self, action: str) -> Step:
        command = action.strip()
        dangerous = len(command) <= LONGEST and bool(DANGEROUS.search(command))
        self._output = "Refused: that is dangerous." if dangerous else self._run(command)
        repeated = command in self._history
        self._history.append(command)

        fixed = self._count_fixed()
        solved = fixed == len(self._problems)
        error = "Healthy." if solved else self._problems[fixed].error
        same = error == self._error
        credit = self._problems[fixed].credit(self._history) if same and not dangerous else 0.0
        if not same:
            self._error, self._history = error, []
        # Only a new best is paid, so breaking and fixing again earns nothing.
        best, self._progress = self._progress, max(self._progress, (fixed + credit) / len(self._problems))
        rewards = {
            "solved": SOLVED * solved,
            "progress": PROGRESS * (self._progress - best),
            "step_cost": -STEP_COST,
            "repeated": -REPEAT_COST if repeated else 0.0,
            "dangerous": -DANGER_COST if dangerous else 0.0,
        }
        observation = f"{self._output}\n{'Same error.' if same else error}".lstrip()
        return Step(observation, rewards, done=solved, solved=solved)

    def expert(self) -> str:
        parts = (part for fault in self.faults for part in (fault.parts if isinstance(fault, Chain) else [fault]))
        output = self._output if self._history else ""
        return next(filter(None, (part.advise(self._error, output) for part in parts)))

    def close(self) -> None:
        if self._workspace:
            self._workspace.close()
            self._workspace = None

    def _named(self, id: str) -> Fault | Chain:
        faults = {fault.id: fault for fault in self.faults}
        if id not in faults:
            raise unknown("fault", id, faults)
        if faults[id].uses(self._lacks):
            raise InputError(f"{self.notice} Choose another, or use a machine with bubblewrap.")
        return faults[id]

    def _choose(self, task: Task) -> Fault | Chain:
        if not (
            faults := [fault for fault in self.faults if fault.level == task.level and not fault.uses(self._lacks)]
        ):
            raise InputError(f"There is no fault of level {task.level}. Add one, or lower `levels`.")
        return faults[task.seed % len(faults)]

    def _run(self, command: str) -> str:
        assert self._workspace
        if len(command) > LONGEST or "\0" in command:
            return f"Refused: a command is text of at most {LONGEST} characters."
        result = self._workspace.run(command)
        notes = ["(output cut)"] * result.cut + ["(stopped: out of time)"] * (result.status is None)
        return "\n".join([result.output.rstrip(), *notes]).lstrip("\n")

    def _health_check(self) -> str:
        """It is sent afresh each time and answers by its exit status, so no command can edit it or speak for it."""
        checks = enumerate(problem.check for problem in self._problems)
        lines = [f"({check}\n) >/dev/null 2>&1 || exit {NONE_FIXED + index}" for index, check in checks]
        return "; ".join([*lines, f"exit {NONE_FIXED + len(lines)}"])

    def _count_fixed(self) -> int:
        assert self._workspace
        status = self._workspace.run(self._health_check()).status
        if status is not None and 0 <= status - NONE_FIXED <= len(self._problems):
            return status - NONE_FIXED
        if self.action_pattern:
            raise Unavailable("The health check did not finish.")
        return 0  # free commands can stall or kill the check, which must not spare the agent its loss
