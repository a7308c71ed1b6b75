"""The code environment: buggy Python, its error log and its test results, and five attempts at a fix."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from drillyard.envs.base import Env
from drillyard.envs.code import answers
from drillyard.envs.code.files import read_problems
from drillyard.envs.code.library import library
from drillyard.envs.code.problem import LEVELS, Problem, set_up
from drillyard.errors import InputError, Unavailable, unknown
from drillyard.records import Step, Task
from drillyard.sandbox.grading import Grade, grade
from drillyard.sandbox.trial import find_backend

COMPILES, TESTS, SOLVED, SPEED, TURN_COST, REPEAT_COST = 0.2, 0.5, 1.0, 0.2, 0.1, 0.1
LONGEST = 100_000  # characters in an answer
ADVICE = (
    "Fix the bug.",
    "Read the error, and try again.",
    "Try another line.",
    "Compare the code with its purpose.",
    "Last attempt: you may rewrite it all.",
)


class Code(Env):
    """`tasks` is a file of your own, of which the share `held_out` is for testing."""

    system = "Fix the Python code. Reply with the whole code, or with one edit in the form LINE <number>: <new line>"
    max_turns = len(ADVICE)
    asks = ()
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_new_tokens": 512,
        "env_timeout": 300.0,
        "for_weights": {
            "max_new_tokens": 48,
            "warm_start": 60,
            "warm_episodes": 8,
            "steps": 6,
            "tasks_per_step": 6,
            "group_size": 4,
            "learning_rate": 1e-4,
            "temperature": 0.8,
            "eval_episodes": 90,
            "parallel": 24,
        },
    }

    def __init__(self, tasks: str | os.PathLike[str] = "", held_out: float = 0.25, unconfined: bool = False) -> None:
        if not isinstance(unconfined, bool):
            raise InputError("unconfined is either true or false.")
        if type(held_out) not in (int, float) or not 0 < held_out <= 1:
            raise InputError("held_out is a share above 0, and at most 1.")
        if not isinstance(tasks, str | os.PathLike):
            raise InputError("tasks is the name of a file.")
        path = Path(tasks).expanduser()
        if tasks and not path.is_file():
            raise InputError(f"The file of tasks {tasks} does not exist.")
        self._splits = read_problems(path, path.resolve().stat().st_mtime_ns, held_out) if tasks else library()
        self._problems = [problem for problems in self._splits.values() for problem in problems]
        present = {problem.level for problem in self._problems}
        self._difficulties = [level for level in (1, 2, 3) if {level, None} & present]
        self.levels, self._own, self._backend = len(self._difficulties), bool(tasks), find_backend(unconfined)

    def reset(self, task: Task) -> str:
        self._problem, difficulty = self._pick(task)
        self.task_id, self._attempts = self._problem.program, list[str]()
        with self._naming():
            self._repair = set_up(self._problem, difficulty, (task.id or task.key).lower(), self._backend)
        self.kind, self._code = self._repair.kind, self._repair.buggy
        self._grade, self._seen = self._graded(), {self._code}
        parts = [self._problem.description, answers.listing(self._code), self._results(), ADVICE[0]]
        return "\n".join(filter(None, parts))

    def step(self, action: str) -> Step:
        """Rewards are for the change since the last attempt, so that none can be collected twice."""
        before, repeated = self._grade, action.strip() in self._attempts
        self._attempts.append(action.strip())
        try:
            if len(action) > LONGEST:
                raise answers.Unusable("That is too long.")
            self._code, edited = answers.applied(action, self._code)
        except answers.Unusable as reason:
            said = [str(reason)]
        else:
            self._grade, repeated = self._graded(), self._code in self._seen
            self._seen.add(self._code)
            said = [*[answers.listing(self._code)] * (not edited), self._results()]
        now = self._grade
        rewards = {
            "compiles": COMPILES * (now.compiles - before.compiles),
            "tests": TESTS * (now.passed - before.passed) / len(now.failures),
            "solved": SOLVED * now.solved,
            "speed": SPEED * now.solved * min(self._repair.par / max(now.operations, 1), 1),
            "turn_cost": -TURN_COST,
            "repeated": -REPEAT_COST * repeated,
        }
        info = {"task": self._problem.id, "code": self._code, "passed": now.passed, "operations": now.operations}
        text = self._tally() if now.solved else "\n".join([*said, *ADVICE[len(self._attempts) :][:1]])
        return Step(text, rewards, done=now.solved, solved=now.solved, info=info)

    def expert(self) -> str:
        if self._problem.fix is None:
            raise InputError("Arena tasks come without a fix, so there is no expert. To train, pass --warm-start 0.")
        return answers.toward(self._problem.fix, self._code)

    def fields(self) -> dict[str, Any]:
        """What the agent sees, as the arena protocol names it."""
        shown = {"description": self._problem.description, "buggy_code": self._repair.buggy, "code": self._code}
        return shown | {"error_log": self._log(), "test_results": self._tally(), "previous_attempts": [*self._attempts]}

    def _pick(self, task: Task) -> tuple[Problem, int]:
        """The problem and its difficulty. Where bugs are injected, an id may give that too, as in hard-7."""
        if task.id is None:
            difficulty = self._difficulties[task.level - 1]
            pool = [problem for problem in self._splits[task.split] if problem.level in (difficulty, None)]
            if not pool:
                raise InputError(
                    f"None of the {LEVELS[difficulty - 1]} tasks fell to the {task.split} split. "
                    "Add tasks, change -e held_out, or keep to another --level."
                )
            return pool[task.seed % len(pool)], difficulty
        named = {problem.id.lower(): problem for problem in self._problems}
        if problem := named.get(task.id.lower()):
            return problem, problem.level or task.level
        if parts := re.fullmatch(rf"({'|'.join(LEVELS)})-(.+)", task.id.lower()):
            numbered = named if self._own else {str(number): each for number, each in enumerate(self._problems, 1)}
            if (problem := numbered.get(parts[2])) and not problem.level:
                return problem, LEVELS.index(parts[1]) + 1
        if self._own:
            raise unknown("task", task.id, [problem.id for problem in self._problems[:200]])
        raise InputError(f"Unknown task '{task.id}'. They are easy-N, medium-N and hard-N, up to {len(named)}.")

    def _graded(self) -> Grade:
        with self._naming():
            return grade(self._code, self._problem.suite, self._repair.limit, self._backend)

    def _results(self) -> str:
        return f"{self._tally()} {self._log()}"

    def _tally(self) -> str:
        return f"{self._grade.passed}/{len(self._grade.failures)} tests pass."

    def _log(self) -> str:
        """The first failure among the tests that are shown. Of a hidden test, nothing but a failure to compile."""
        pairs = zip(self._problem.suite.tests, self._grade.failures, strict=True)
        for test, failure in [(test, failure) for test, failure in pairs if failure is not None]:
            if not self._grade.compiles or (failure.startswith("line ") and not test.hidden):
                return failure
            if not test.hidden:
                return f"{test.source.rpartition(').debug()  # ')[2][:500]} failed: {failure}".removesuffix(": ")
        return "" if self._grade.solved else "A hidden test fails."

    @contextmanager
    def _naming(self) -> Iterator[None]:
        try:
            yield
        except Unavailable as fault:
            raise Unavailable(f"Task {self._problem.id}: {fault}") from fault
