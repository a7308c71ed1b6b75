"""The detective environment, for either side of the table."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from drillyard.envs.base import Env
from drillyard.envs.detective import actions
from drillyard.envs.detective.case import ALARM, CAMERA, ITEMS, KEYCARDS, WITNESS, make_case, topic_of
from drillyard.envs.detective.expert import WHERE, deduce
from drillyard.errors import InputError
from drillyard.records import Message, Step, Task

VERDICT, CLUES, TURN_COST, REPEAT_COST, HASTE_COST, TIMEOUT_COST = 1.0, 0.3, 0.02, 0.1, 0.5, 1.5
DETECTIVE = (
    f"You are a detective. The culprit's alibi is false. Reply with one action:\n{actions.FORMATS}\n"
    f"You can also ask {WITNESS}. Items: {', '.join(ITEMS)}."
)
CULPRIT = "You are the culprit. Answer the detective in one sentence, and do not get caught."
CHARACTER = "You are {name}, questioned about a crime. Reply in one short sentence, as yourself. What you say: {line}"


class Detective(Env):
    """`role` is the side that the agent plays: detective, or suspect for the culprit. `turns` are the detective's."""

    levels = 3
    deterministic = True
    asks = ("npc", "detective")
    defaults: ClassVar[Mapping[str, Any]] = {
        "algorithm": "ppo",
        "level": 1,
        "warm_start": 36,
        "warm_episodes": 6,
        "steps": 12,
        "tasks_per_step": 4,
        "group_size": 8,
        "epochs": 1,
        "minibatches": 1,
        "learning_rate": 1e-4,
        "temperature": 0.8,
        "parallel": 40,  # as many as the sampler's cache holds
        "max_new_tokens": 128,
    }

    def __init__(self, role: str = "detective", turns: int = 15) -> None:
        if role not in ("detective", "suspect"):
            raise InputError(f"role is detective or suspect, not {role!r}.")
        if type(turns) is not int or turns < 1:
            raise InputError("turns is a whole number, 1 or more.")
        self._detects, self._turns = role == "detective", turns
        self.max_turns = turns + (not self._detects)  # the culprit also makes a statement first
        self.expert_success = 1.0 if self._detects else 0.25  # the culprit gets away only with luck
        self.malformed_reward = -TURN_COST - REPEAT_COST
        if self._detects:
            self.timeout_reward = -TIMEOUT_COST
            self.reminder = f"Reply with exactly one line, in one of these forms:\n{actions.FORMATS}"

    def reset(self, task: Task) -> str:
        if self._detects and "detective" in self.players:
            raise InputError("The agent is the detective here. To play against one, pass -e role=suspect.")
        self._case = case = make_case(task)
        self._replies: dict[str, str] = {}
        self._learned: set[tuple[str, str | None]] = set()
        items = [(item, None) for item in (KEYCARDS, CAMERA, ALARM)[: task.level]]
        self._clues = {*items, *((suspect, "alibi") for suspect in case.suspects)}
        self._talks: dict[str, list[Message]] = {}
        self._inquiry = [{"role": "system", "content": DETECTIVE}, {"role": "user", "content": case.briefing}]
        self._waiting: str | None = None  # the detective's action that the culprit is answering
        if self._detects:
            self.system, self.action_pattern = DETECTIVE, actions.pattern(case.suspects)
            return case.briefing
        self.system, self.action_pattern = CULPRIT, r"[ -~]{1,100}"
        hints = [f"You heard voices in the {case.safe_room}.", f"The {case.risky_room} was dark."]
        task.rng.shuffle(hints)
        return f"{case.briefing} You are {case.culprit}. {' '.join(hints)}\nDetective: {WHERE}"

    async def step(self, action: str) -> Step:
        return await (self._investigate(action) if self._detects else self._defend(action))

    def expert(self) -> str:
        if self._detects:
            return deduce(self._case.briefing, self._replies)
        return f"I was in the {self._case.safe_room}."

    async def _investigate(self, action: str, answer: str | None = None) -> Step:
        """One action of the detective. `answer` is the culprit's own, where the agent plays that."""
        case, (verb, subject, question) = self._case, actions.parse(action)
        if verb == "accuse":
            right, founded = subject == case.culprit, self._founded(subject)
            rewards = {"verdict": VERDICT if right else -VERDICT, "haste": 0.0 if founded else -HASTE_COST}
            return Step(f"It was {case.culprit}.", rewards, done=True, solved=right, info=self._info(subject))
        fact = (subject, topic_of(question))
        new = fact not in self._learned
        self._learned.add(fact)
        if verb == "request_evidence":
            reply = case.evidence[subject]
        else:
            reply = f"{subject}: {await self._speak(subject, question) if answer is None else answer}"
        self._replies[action] = reply
        clues = CLUES / len(self._clues) * (new and fact in self._clues)
        return Step(
            reply, {"clues": clues, "turn_cost": -TURN_COST, "repeated": -REPEAT_COST * (not new)}, info=self._info()
        )

    def _founded(self, accused: str) -> bool:
        """All of the logs can be enough, with the alibi of the accused or those of all the others."""
        missing = {subject for subject, _ in self._clues - self._learned}
        return missing == {accused} or missing <= set(self._case.suspects) - {accused}

    async def _speak(self, name: str, question: str) -> str:
        """A model is told only the line to deliver, so a brief that it repeats gives nothing away."""
        line = self._case.answer(name, question)
        if "npc" not in self.players:
            return line
        talk = self._talks.setdefault(name, [])
        talk.append({"role": "user", "content": question})
        reply = await self.ask("npc", [{"role": "system", "content": CHARACTER.format(name=name, line=line)}, *talk])
        talk.append({"role": "assistant", "content": reply})
        return " ".join(reply.split())

    async def _defend(self, answer: str) -> Step:
        """The detective goes on until the culprit must answer again. The first answer stands as the alibi."""
        if not self._waiting:
            self._alibi: str | None = answer
        while len(self._inquiry) // 2 <= self._turns:
            action, given, self._waiting = self._waiting, answer if self._waiting else None, None
            action = action or await self._detective_acts()
            if not re.fullmatch(actions.pattern(self._case.suspects), action):
                step = Step("That is not an action.")
            else:
                verb, subject, question = actions.parse(action)
                if given is None and (verb, subject) == ("ask_question", self._case.culprit):
                    if not (self._alibi and topic_of(question) == "alibi"):
                        self._waiting = action
                        return Step(f"Detective: {question}", info=self._info())
                    given, self._alibi = self._alibi, None
                step = await self._investigate(action, given)
            if step.done:
                text = f"The detective accuses {actions.parse(action)[1]}."
                return Step(text, step.info["rewards"]["culprit"], done=True, solved=not step.solved, info=step.info)
            self._inquiry += [
                {"role": "assistant", "content": action},
                {"role": "user", "content": str(step.observation)},
            ]
        return Step("The detective runs out of time.", {"escape": VERDICT}, done=True, solved=True, info=self._info())

    async def _detective_acts(self) -> str:
        if "detective" not in self.players:
            return deduce(self._case.briefing, self._replies, thorough=True)
        return (await self.ask("detective", self._inquiry, actions.pattern(self._case.suspects))).strip()

    def _info(self, accused: str | None = None) -> dict[str, Any]:
        """The truth and the evidence that was seen, and after an accusation every role's reward."""
        case = self._case
        evidence = {item: case.evidence[item] for item in ITEMS if (item, None) in self._learned}
        info: dict[str, Any] = {"culprit": case.culprit, "evidence": evidence}
        if accused:
            justice = VERDICT if accused == case.culprit else -VERDICT
            cleared = {
                name: {"cleared": -VERDICT if name == accused else VERDICT}
                for name in case.suspects
                if name != case.culprit
            }
            roles = {"detective": {"verdict": justice}, "culprit": {"escape": -justice}, WITNESS: {"justice": justice}}
            info["rewards"] = roles | cleared
        return info
