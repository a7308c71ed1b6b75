"""The one rollout loop: episodes advance turn by turn in lock step, with environments concurrent within a turn."""

import random
from bisect import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate, chain, groupby

from drillyard import team
from drillyard.envs.loading import Recipe
from drillyard.errors import DrillyardError, InputError, TooLong, Unavailable
from drillyard.policies.base import Policy, Rationed, View
from drillyard.records import Episode, Reply, Rules, Task
from drillyard.rollout.instance import Instance, Question
from drillyard.rollout.rewards import Grader
from drillyard.rollout.table import Seat, Table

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
            seats = [Seat(Episode(task), random.Random(f"{seed}/{index}")) for index, task in wave]
            recent = [turn.malformed for episode in episodes[-RECENT:] for turn in episode.turns]
            _Wave(self, watch).play(seats, policy, sum(recent) > SLOPPY * len(recent) if recent else remind)
            episodes += [seat.episode for seat in seats]
        if policy and self.grader:
            episodes = self.grader.graded(episodes)
        if policy and episodes and self.recipe.has_score:
            episodes = self._scored(episodes, seed, own[0][0])
        return team.gather(episodes)

    def _scored(self, episodes: Sequence[Episode], seed: str, first: int) -> list[Episode]:
        seats = [Seat(episode, random.Random(f"{seed}/score/{index}")) for index, episode in enumerate(episodes, first)]
        finished = (seat for seat in seats if seat.episode.outcome != "unavailable")
        groups = [list(group) for _, group in groupby(finished, lambda seat: seat.episode.task.key)]
        for start in range(0, len(groups), self.parallel):
            _Wave(self, lambda episode: None, judging=True).score(groups[start : start + self.parallel])
        return [seat.episode for seat in seats]


class _Wave:
    """The episodes that are played at once."""

    def __init__(self, arena: Arena, watch: Watcher, judging: bool = False) -> None:
        self._arena, self._watch, self._judging = arena, watch, judging
        self._share = arena.rules.deterministic and not arena.players  # whose replies a replay would not repeat
        self._players = {name: make() for name, make in arena.players.items()}
        self._closing: dict[Instance, Future[None] | None] = {}

    def play(self, seats: Sequence[Seat], policy: Policy | None, remind: bool) -> None:
        with self._closing_after():
            alike: dict[object, list[Seat]] = {}
            for index, seat in enumerate(seats):
                alike.setdefault(seat.episode.task.key if self._share else index, []).append(seat)
            tables = [Table(self._instance(), members) for members in alike.values()]
            tables = self._run([(table, partial(table.open, remind)) for table in tables])
            while tables and policy:
                tables = self._turn(tables, policy)

    def score(self, groups: Sequence[list[Seat]]) -> None:
        with self._closing_after():
            tables = [Table(self._instance(), group) for group in groups]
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

    def _turn(self, tables: Sequence[Table], policy: Policy) -> list[Table]:
        views = [table.views() for table in tables]
        answered = policy.first(views) if isinstance(policy, Rationed) else policy(list(chain(*views)))
        replies, count = iter(answered), bisect(list(accumulate(map(len, views))), len(answered))
        jobs: list[tuple[Table, Callable[[], None]]] = []
        for table in tables[:count]:
            choices: dict[tuple[str, bool], list[tuple[Seat, Reply]]] = {}
            for seat, reply in zip(table.seats, replies, strict=False):
                choices.setdefault((reply.text, reply.truncated), []).append((seat, reply))
            for number, members in enumerate(choices.values()):
                part = Table(self._instance(), [], table.fault) if number else table
                part.seats = [seat for seat, _ in members]
                jobs.append((part, partial(part.advance, [reply for _, reply in members], parted=number > 0)))
        return [*self._run(jobs), *tables[count:]]

    def _run(self, jobs: Sequence[tuple[Table, Callable[[], None]]]) -> list[Table]:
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

    def _answer(self, tables: Sequence[Table]) -> None:
        """Each player answers all that it was asked in one batch. The time this takes is not the environments'."""
        asked = [(table.seats[0], question) for table in tables for question in table.instance.questions()]
        answers: list[tuple[tuple[Seat, Question], Reply | Unavailable]] = []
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
