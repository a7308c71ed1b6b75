"""The episode store: one row for each episode, in any database that SQLAlchemy reaches."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sql
from sqlalchemy.exc import ArgumentError, DBAPIError

from drillyard.errors import DrillyardError, InputError, summary
from drillyard.records import Action, Entry, Episode, Prompt, Reply, Task, Turn

EPISODES = sql.Table(
    "episodes",
    sql.MetaData(),
    sql.Column("run", sql.String(32), primary_key=True),
    sql.Column("step", sql.Integer, primary_key=True),
    sql.Column("phase", sql.String(32), primary_key=True),
    sql.Column("number", sql.Integer, primary_key=True),
    sql.Column("seed", sql.BigInteger, nullable=False),
    sql.Column("split", sql.String(16), nullable=False),
    sql.Column("level", sql.Integer, nullable=False),
    sql.Column("kind", sql.Text),
    sql.Column("task_id", sql.Text),
    sql.Column("outcome", sql.String(16), nullable=False),
    sql.Column("reward", sql.Double),  # null where the episode was set aside
    sql.Column("rewards", sql.JSON, nullable=False),
    sql.Column("transcript", sql.JSON, nullable=False),
)


TRAINING = ("imitation", "reward")  # the other phases are evaluations
BATCH = 200  # episodes read at a time


class Store:
    """The episodes of one run. Several runs can share a database."""

    def __init__(self, url: str | sql.URL, run: str, create: bool = True) -> None:
        self._run = run
        try:
            self._engine = sql.create_engine(url, poolclass=sql.NullPool)
        except (ArgumentError, ImportError, ValueError) as error:
            raise InputError(
                f"--store needs a SQLAlchemy URL whose driver is installed; PostgreSQL's is psycopg. {summary(error)}"
            ) from None
        if create:
            with self._transaction() as connection:
                EPISODES.create(connection, checkfirst=True)

    def add(self, phase: str, step: int, episodes: Sequence[Episode]) -> None:
        """Store all of them, or none."""
        place = {"run": self._run, "phase": phase, "step": step}
        with self._transaction() as connection:
            rows = [place | {"number": number} | _row(episode) for number, episode in enumerate(episodes)]
            connection.execute(EPISODES.insert(), rows)

    def get(self, phase: str, step: int) -> list[Episode]:
        query = self._select(phase, step).order_by("number")
        with self._transaction() as connection:
            return [_episode(row) for row in connection.execute(query)]

    def entries(self) -> list[Entry]:
        """All of them, step by step."""
        names = ("phase", "step", "number", "split", "level", "kind", "outcome", "reward")
        query = sql.select(*(EPISODES.c[name] for name in names)).filter_by(run=self._run)
        with self._transaction() as connection:
            rows = list(connection.execute(query))
        rows.sort(key=lambda row: (row.step, row.phase not in TRAINING, row.phase, row.number))
        counts, entries = Counter[str](), []
        for phase, step, place, *rest in rows:
            counts[phase] += 1
            entries.append(Entry(phase, step, place, counts[phase], *rest))
        return entries

    def read(self, entries: Sequence[Entry]) -> Iterator[Episode]:
        for start in range(0, len(entries), BATCH):
            batch, rows = entries[start : start + BATCH], dict[tuple[str, int, int], Any]()
            places: dict[tuple[str, int], list[int]] = {}
            for entry in batch:
                places.setdefault((entry.phase, entry.step), []).append(entry.place)
            with self._transaction() as connection:
                for (phase, step), own in places.items():
                    query = self._select(phase, step).where(EPISODES.c.number.in_(own))
                    rows |= {(phase, step, row.number): row for row in connection.execute(query)}
            yield from (_episode(rows[entry.phase, entry.step, entry.place]) for entry in batch)

    def drop_after(self, step: int) -> None:
        with self._transaction() as connection:
            connection.execute(EPISODES.delete().filter_by(run=self._run).where(EPISODES.c.step > step))

    def _select(self, phase: str, step: int) -> sql.Select[Any]:
        return EPISODES.select().filter_by(run=self._run, phase=phase, step=step)

    @contextmanager
    def _transaction(self) -> Iterator[sql.Connection]:
        try:
            with self._engine.begin() as connection:
                yield connection
        except DBAPIError as error:
            raise DrillyardError(f"The episode store failed. {summary(error.orig or error)}") from error


def lasting_url(url: str) -> str:
    """The URL, once it has been tried, in a form that finds the same database from any folder."""
    Store(url, "")
    parts = sql.make_url(url)
    if parts.get_backend_name() != "sqlite":
        return url
    if parts.database in (None, "", ":memory:"):
        raise InputError("--store names a database in memory, which would lose the episodes. Name a file.")
    return parts.set(database=os.path.abspath(parts.database or "")).render_as_string(hide_password=False)


def _row(episode: Episode) -> dict[str, Any]:
    task = episode.task
    return {
        "seed": task.seed,
        "split": task.split,
        "level": task.level,
        "kind": episode.kind,
        "task_id": episode.task_id,
        "outcome": episode.outcome,
        "reward": None if episode.outcome == "unavailable" else episode.reward,
        "rewards": episode.rewards,
        "transcript": {
            "id": task.id,
            "system": episode.system,
            "opening": episode.opening,
            "turns": list(map(_turn_fields, episode.turns)),
            "fault": episode.fault,
            "asked": episode.asked,
            "tools": episode.tools,
        },
    }


def _turn_fields(turn: Turn) -> dict[str, Any]:
    reply = turn.reply
    return {
        "action": reply.text,
        "observation": turn.observation,
        "rewards": turn.rewards,
        "truncated": reply.truncated,
        "pattern": turn.pattern,
        "malformed": turn.malformed,
        "dropped": reply.prompt.dropped if reply.prompt else 0,
        "info": turn.info,
    } | ({} if reply.parsed is None else {"parsed": reply.parsed.message()})


def _episode(row: sql.Row[Any]) -> Episode:
    text = row.transcript
    task, turns = Task(row.seed, row.split, row.level, text["id"]), tuple(map(_turn, text["turns"]))
    ending = row.outcome, text["fault"], tuple(text.get("asked", ())), tuple(text.get("tools", ()))
    return Episode(task, text["system"], text["opening"], row.kind, row.task_id, turns, *ending)


def _turn(fields: dict[str, Any]) -> Turn:
    """Token ids are not stored."""
    prompt = Prompt("", (), fields["dropped"]) if fields["dropped"] else None
    parsed = Action.of(fields["parsed"], fields["truncated"]) if "parsed" in fields else None
    reply = Reply(fields["action"], fields["truncated"], prompt, parsed=parsed)
    return Turn(reply, fields["observation"], fields["rewards"], fields["pattern"], fields["malformed"], fields["info"])
