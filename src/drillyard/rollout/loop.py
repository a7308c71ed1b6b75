"""The one rollout loop: episodes advance turn by turn in lock step, with environments concurrent within a turn."""

import random
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from drillyard.envs.loading import Recipe
from drillyard.errors import InputError, Unavailable
from drillyard.policies.base import Policy, View
from drillyard.records import Action, Episode, Outcome, Reply, Rules, Task, Turn
from drillyard.rollout.instance import Instance, Question

MALFORMED = "That reply is not in the required format."
RECENT, SLOPPY = 50, 0.2  # episodes, and the share of their turns past which the reminder is there from the start
TRIES = 8  # at making the first instance
GRACE = 2.0  # seconds for environments to close when the loop ends in an error

Watcher = Callable[[Episode], None]


@dataclass(frozen=True)
class Arena:
    """An environment, with how many of its episodes run at once and how long one call may take."""

    recipe: Recipe
    parallel: int = 128
    timeout: float = 60.0
    players: Mapping[str, Callable[[], Policy]] = field(default_factory=dict)  # each makes the policy of one wave

    @cached_property
    def rules(self) -> Rules:
        """The attributes of a new instance. A constructor that is unavailable now and then gets more tries."""
        for _ in range(TRIES - 1):
            with suppress(Unavailable):
                return self._read_rules()
        return self._read_rules()

    def _read_rules(self) -> Rules:
        instance = Instance(self.recipe, self.timeout)
        try:
            instance.wait(instance.submit(instance.build))
            return instance.wait(instance.submit(instance.rules))
        finally:
            instance.retire()

    def play(
        self,
        tasks: Sequence[Task],
        policy: Policy | None,
        seed: str,
        watch: Watcher = lambda episode: None,
        remind: bool = False,
    ) -> list[Episode]:
        """One episode for each task. `watch` sees each episode whenever it has advanced.

        With no policy, the episodes only begin. `remind` gives the first of them the reminder from the start.
        """
        episodes: list[Episode] = []
        for start in range(0, len(tasks), self.parallel):
            wave = enumerate(tasks[start : start + self.parallel], start)
            seats = [_Seat(Episode(task), random.Random(f"{seed}/{index}")) for index, task in wave]
            recent = [turn.malformed for episode in episodes[-RECENT:] for turn in episode.turns]
            _Wave(self, watch).play(seats, policy, sum(recent) > SLOPPY * len(recent) if recent else remind)
            episodes += [seat.episode for seat in seats]
        return episodes


@dataclass
class _Seat:
    episode: Episode
    rng: random.Random
    opened: bool = False


@dataclass
class _Table:
    """An instance and the episodes on it. There are several only where the environment is deterministic."""

    instance: Instance
    seats: list[_Seat]
    rules: Rules = field(init=False)
    fault: Unavailable | None = None  # met by the expert, and raised when the turn is taken

    def open(self, remind: bool) -> None:
        self.instance.build()
        opening = self.instance.reset(self.seats[0].episode.task)
        self.rules = rules = self.instance.rules()
        system = "\n".join(filter(None, [rules.system, rules.reminder])) if remind else rules.system
        for seat in self.seats:
            start = Episode(seat.episode.task, system, opening, rules.kind, rules.task_id)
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
            turn = replace(
                turn, rewards={**turn.rewards, "timeout": turn.rewards.get("timeout", 0) + self.rules.timeout_reward}
            )
        for seat, reply in zip(self.seats, replies, strict=True):
            turns = (*seat.episode.turns, replace(turn, reply=reply))
            seat.episode = replace(seat.episode, turns=turns, outcome=outcome)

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
        pattern, texts = self.rules.action_pattern, (reply.text, reply.text.strip())
        text = next((text for text in texts if not pattern or re.fullmatch(pattern, text)), None)
        if text is None:
            rewards = {"malformed": self.rules.malformed_reward} if self.rules.malformed_reward else {}
            return Turn(reply, self.rules.reminder or MALFORMED, rewards, pattern, malformed=True), False, False
        step, rewards = self.instance.step(Action(text, reply.truncated))
        self.rules = self.instance.rules()
        return Turn(reply, step.observation, rewards, pattern, info=step.info), bool(step.done), bool(step.solved)


class _Wave:
    """The episodes that are played at once."""

    def __init__(self, arena: Arena, watch: Watcher) -> None:
        self._arena, self._watch = arena, watch
        self._share = arena.rules.deterministic and not arena.players  # whose replies a replay would not repeat
        self._players = {name: make() for name, make in arena.players.items()}
        self._closing: dict[Instance, Future[None] | None] = {}

    def play(self, seats: Sequence[_Seat], policy: Policy | None, remind: bool) -> None:
        try:
            alike: dict[object, list[_Seat]] = {}
            for index, seat in enumerate(seats):
                alike.setdefault(seat.episode.task.key if self._share else index, []).append(seat)
            tables = [_Table(self._instance(), members) for members in alike.values()]
            tables = self._run([(table, partial(table.open, remind)) for table in tables])
            while tables and policy:
                tables = self._turn(tables, policy)
            for instance, closed in self._closing.items():
                if closed:
                    with suppress(Unavailable):  # the episode is over, and stands
                        instance.wait(closed)
        finally:
            for instance in self._closing:
                instance.abandon()
            futures.wait([closed or instance.retire() for instance, closed in self._closing.items()], GRACE)

    def _turn(self, tables: Sequence[_Table], policy: Policy) -> list[_Table]:
        views = [
            View(seat.episode, table.rules.action_pattern or None, seat.rng, table.expert, table.rules)
            for table in tables
            for seat in table.seats
        ]
        replies = iter(policy(views))
        jobs: list[tuple[_Table, Callable[[], None]]] = []
        for table in tables:
            choices: dict[tuple[str, bool], list[tuple[_Seat, Reply]]] = {}
            for seat, reply in zip(table.seats, replies, strict=False):
                choices.setdefault((reply.text, reply.truncated), []).append((seat, reply))
            for number, members in enumerate(choices.values()):
                part = _Table(self._instance(), [], table.fault) if number else table
                part.seats = [seat for seat, _ in members]
                jobs.append((part, partial(part.advance, [reply for _, reply in members], parted=number > 0)))
        return self._run(jobs)

    def _run(self, jobs: Sequence[tuple[_Table, Callable[[], None]]]) -> list[_Table]:
        """Run a job on each table at once, and return the tables that play on."""
        live, running = [], [(table, table.instance.submit(job)) for table, job in jobs]
        while self._players and (asking := [table for table, future in running if table.instance.pauses(future)]):
            self._answer(asking)
        for table, future in running:
            try:
                table.instance.wait(future)
            except Unavailable as fault:
                for seat in table.seats:
                    seat.episode = replace(seat.episode, outcome="unavailable", fault=str(fault))
            for seat in table.seats:
                self._watch(seat.episode)
            if not (outcome := table.seats[0].episode.outcome):
                live.append(table)
            elif outcome != "unavailable":  # one that is half set up closes last, and may fail to
                self._closing[table.instance] = table.instance.retire()
        return live

    def _answer(self, tables: Sequence[_Table]) -> None:
        """Each player answers all that it was asked in one batch. The time this takes is not the environments'."""
        asked = [(table.seats[0], question) for table in tables for question in table.instance.questions()]
        answers: list[tuple[tuple[_Seat, Question], Reply]] = []
        try:
            for name, policy in self._players.items():
                own = [(seat, question) for seat, question in asked if question.player == name]
                views = [View(Episode.of(question.messages), question.pattern, seat.rng, str) for seat, question in own]
                answers += zip(own, policy(views) if views else (), strict=True)
        except BaseException:
            for _, question in asked:
                question.answer.cancel()
            raise
        for (seat, question), reply in answers:
            turn = len(seat.episode.turns) + seat.opened
            record = {"turn": turn, "player": question.player, "messages": question.messages, "reply": reply.text}
            seat.episode = replace(seat.episode, asked=(*seat.episode.asked, record))
        for table in tables:
            table.instance.restart_clock()
        for (_, question), reply in answers:
            if question.answer.set_running_or_notify_cancel():
                question.answer.set_result(reply.text)

    def _instance(self) -> Instance:
        instance = Instance(self._arena.recipe, self._arena.timeout, self._players)
        self._closing[instance] = None
        return instance
