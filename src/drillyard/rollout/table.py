"""One instance of an environment with the episodes on it, and the rules of a turn."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from drillyard.errors import InputError, Unavailable
from drillyard.policies.base import View
from drillyard.records import Episode, Outcome, Reply, Row, Rules, Turn
from drillyard.rollout.instance import Instance
from drillyard.rollout.values import added, rewarded

MALFORMED = "That reply is not in the required format."


@dataclass
class Seat:
    episode: Episode
    rng: random.Random
    opened: bool = False


@dataclass
class Table:
    """An instance and the episodes on it. There are several only where the environment is deterministic."""

    instance: Instance
    seats: list[Seat]
    rules: Rules = field(init=False)
    fault: Unavailable | None = None  # met by the expert, and raised when the turn is taken

    def open(self, remind: bool) -> None:
        self.instance.build()
        opening = self.instance.reset(self.seats[0].episode.task)
        self.rules = rules = self.instance.rules()
        system = "\n".join(filter(None, [rules.system, rules.reminder])) if remind else rules.system
        for seat in self.seats:
            task = seat.episode.task
            name = rules.task_id or (task.row.name if isinstance(task.row, Row) else None)
            start = Episode(task, system, opening, rules.kind, name, tools=rules.tools)
            seat.episode, seat.opened = replace(start, asked=seat.episode.asked), True

    def replay(self) -> None:
        """Bring a new instance to where these episodes parted from the others."""
        episode = self.seats[0].episode
        self.instance.build()
        same = self.instance.reset(episode.task) == episode.opening
        self.rules = self.instance.rules()
        for turn in episode.turns:
            again, _, _ = self._take(turn.reply)
            same = same and (again.observation, again.rewards) == (turn.observation, turn.rewards)
        if not same:
            raise InputError(
                "The environment is marked deterministic, but the same task and actions gave other steps. "
                "Draw from task.rng alone, or set deterministic = False."
            )

    def views(self) -> list[View]:
        pattern = self.rules.action_pattern or None
        return [View(seat.episode, pattern, seat.rng, self.expert, self.rules) for seat in self.seats]

    def advance(self, replies: Sequence[Reply], parted: bool) -> None:
        """Take one turn. The replies all have the same text, though perhaps not the same tokens."""
        if self.fault:
            raise self.fault
        if parted:
            self.replay()
        turn, done, solved = self._take(replies[0])
        outcome: Outcome | None = None
        if done or self._used([*self.seats[0].episode.turns, turn]) >= self.rules.max_turns:
            outcome = "solved" if solved else "failed" if done else "out_of_turns"
        if outcome == "out_of_turns" and self.rules.timeout_reward:
            turn = replace(turn, rewards=added(turn.rewards, {"timeout": self.rules.timeout_reward}))
        for seat, reply in zip(self.seats, replies, strict=True):
            turns = (*seat.episode.turns, replace(turn, reply=reply))
            seat.episode = replace(seat.episode, turns=turns, outcome=outcome)

    def score(self) -> None:
        for seat, columns in zip(self.seats, self.instance.score([seat.episode for seat in self.seats]), strict=True):
            seat.episode = rewarded(seat.episode, columns)

    def expert(self) -> str:
        try:
            return self.instance.wait(self.instance.submit(self.instance.expert))
        except Unavailable as fault:
            self.fault = fault
            return ""

    def _used(self, turns: Sequence[Turn]) -> int:
        """With a reminder, a malformed action is free unless it follows a free one."""
        used, free = 0, False
        for turn in turns:
            free = bool(self.rules.reminder) and turn.malformed and not free
            used += not free
        return used

    def _take(self, reply: Reply) -> tuple[Turn, bool, bool]:
        """The turn, whether it ends the episode, and whether it solves the task."""
        pattern, action = self.rules.action_pattern, reply.action
        free = not pattern or action.tool_calls
        text = next((text for text in (str(action), action.strip()) if free or re.fullmatch(pattern or "", text)), None)
        if (complaint := self.instance.toolbox.complaint(reply)) or text is None:
            rewards = {"malformed": self.rules.malformed_reward} if self.rules.malformed_reward else {}
            return Turn(reply, complaint or self.rules.reminder or MALFORMED, rewards, pattern, True), False, False
        step, rewards = self.instance.step(action.saying(text))
        self.rules = self.instance.rules()
        return Turn(reply, step.observation, rewards, pattern, info=step.info), bool(step.done), bool(step.solved)
