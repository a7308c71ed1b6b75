"""The one rollout loop: episodes advance turn by turn in lock step, with environments concurrent within a turn."""

import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import groupby

from drillyard import team
from drillyard.envs.loading import Recipe
from drillyard.errors import DrillyardError, InputError, TooLong, Unavailable
from drillyard.policies.base import Policy, View
from drillyard.records import Episode, Outcome, Reply, Row, Rules, Task, Turn
from drillyard.rollout.instance import Instance, Question
from drillyard.rollout.rewards import Grader
from drillyard.rollout.values import added, rewarded

MALFORMED = "That reply is not in the required format."
RECENT, SLOPPY = 50, 0.2  # episodes, and the share of their turns past which the reminder is there from the start
TRIES = 8  # at making the first instance
DOWN = 4  # where a player fails so many episodes or groups before it answers one, it is not asked again
GRACE = 2.0  # seconds for environments to close when the loop ends in an error

Watcher = Callable[[Episode], None]


@dataclass(frozen=True)
class Arena:
    """An environment, with how many of its episodes run at once and how long one call may take."""

    recipe: Recipe
    parallel: int = 128
    timeout: float = 60.0
    players: Mapping[str, Callable[[], Policy]] = field(default_factory=dict)  # each makes the policy of one wave
    grader: Grader | None = None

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

        With no policy, the episodes only begin. `remind` gives the first of them the reminder from the start. Where
        there are several processes, each plays whole groups, and all get every episode.
        """
        groups = [list(group) for _, group in groupby(enumerate(tasks), lambda pair: pair[1].key)]
        own, episodes = [pair for group in team.share(groups) for pair in group], list[Episode]()
        for start in range(0, len(own), self.parallel):
            wave = own[start : start + self.parallel]
            seats = [_Seat(Episode(task), random.Random(f"{seed}/{index}")) for index, task in wave]
            recent = [turn.malformed for episode in episodes[-RECENT:] for turn in episode.turns]
            _Wave(self, watch).play(seats, policy, sum(recent) > SLOPPY * len(recent) if recent else remind)
            episodes += [seat.episode for seat in seats]
        if policy and self.grader:
            episodes = self.grader.graded(episodes)
        if policy and episodes and self.recipe.has_score:
            episodes = self._scored(episodes, seed, own[0][0])
        return team.gather(episodes)

    def _scored(self, episodes: Sequence[Episode], seed: str, first: int) -> list[Episode]:
        seats = [
            _Seat(episode, random.Random(f"{seed}/score/{index}")) for index, episode in enumerate(episodes, first)
        ]
        finished = (seat for seat in seats if seat.episode.outcome != "unavailable")
        groups = [list(group) for _, group in groupby(finished, lambda seat: seat.episode.task.key)]
        for start in range(0, len(groups), self.parallel):
            _Wave(self, lambda episode: None, judging=True).score(groups[start : start + self.parallel])
        return [seat.episode for seat in seats]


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


class _Wave:
    """The episodes that are played at once."""

    def __init__(self, arena: Arena, watch: Watcher, judging: bool = False) -> None:
        self._arena, self._watch, self._judging = arena, watch, judging
        self._share = arena.rules.deterministic and not arena.players  # whose replies a replay would not repeat
        self._players = {name: make() for name, make in arena.players.items()}
        self._closing: dict[Instance, Future[None] | None] = {}

    def play(self, seats: Sequence[_Seat], policy: Policy | None, remind: bool) -> None:
        with self._closing_after():
            alike: dict[object, list[_Seat]] = {}
            for index, seat in enumerate(seats):
                alike.setdefault(seat.episode.task.key if self._share else index, []).append(seat)
            tables = [_Table(self._instance(), members) for members in alike.values()]
            tables = self._run([(table, partial(table.open, remind)) for table in tables])
            while tables and policy:
                tables = self._turn(tables, policy)

    def score(self, groups: Sequence[list[_Seat]]) -> None:
        with self._closing_after():
            tables = [_Table(self._instance(), group) for group in groups]
            self._run([(table, table.score) for table in tables])

    @contextmanager
    def _closing_after(self) -> Iterator[None]:
        try:
            yield
            for instance, closed in self._closing.items():
                if closed:
                    with suppress(Unavailable):  # the episode is over, and stands
                        instance.wait(closed)
        finally:
            self._players.clear()  # with their caches, which must not wait for the garbage collector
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
        answers: list[tuple[tuple[_Seat, Question], Reply | Unavailable]] = []
        try:
            for name in self._players:
                if own := [(seat, question) for seat, question in asked if question.player == name]:
                    views = [View(Episode.of(each.messages), each.pattern, seat.rng, str) for seat, each in own]
                    answers += zip(own, self._replies(name, views), strict=True)
        except BaseException:
            for _, question in asked:
                question.answer.cancel()
            raise
        for (seat, question), reply in answers:
            if isinstance(reply, Reply):
                turn = len(seat.episode.turns) + seat.opened
                record = {"turn": turn, "player": question.player, "messages": question.messages, "reply": reply.text}
                seat.episode = replace(seat.episode, asked=(*seat.episode.asked, record))
        for table in tables:
            table.instance.restart_clock()
        for (_, question), reply in answers:
            if not question.answer.set_running_or_notify_cancel():
                continue
            if isinstance(reply, Reply):
                question.answer.set_result(reply.action)
            else:
                question.answer.set_exception(reply)

    def _replies(self, name: str, views: Sequence[View]) -> Sequence[Reply | Unavailable]:
        """Where a batch fails, each question is asked alone, so that only those that fail are set aside."""

        def attempt(views: Sequence[View]) -> Sequence[Reply | Unavailable]:
            try:
                return self._players[name](views)
            except DrillyardError as error:
                failed = isinstance(error, TooLong) or not isinstance(error, InputError)
                if not (isinstance(error, Unavailable) or (self._judging and failed)):
                    raise
                return [Unavailable(f"The player '{name}' failed. {error}")] * len(views)

        if isinstance((replies := attempt(views))[0], Reply) or len(views) == 1:
            return replies
        alone: list[Reply | Unavailable] = []
        failed: dict[random.Random, Unavailable] = {}  # by the stream of the episode or group that asked
        for view in views:
            down = len(failed) >= DOWN and not any(isinstance(reply, Reply) for reply in alone)
            alone += alone[-1:] if down else [failed[view.rng]] if view.rng in failed else attempt([view])
            if isinstance(alone[-1], Unavailable):
                failed[view.rng] = alone[-1]
        return alone

    def _instance(self) -> Instance:
        instance = Instance(self._arena.recipe, self._arena.timeout, tuple(self._players))
        self._closing[instance] = None
        return instance
