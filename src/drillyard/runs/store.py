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
        query = EPISODES.select().filter_by(run=self._run, phase=phase, step=step).order_by("number")
        with self._transaction() as connection:
            return [_episode(row) for row in connection.execute(query)]

    def entries(self) -> list[Entry]:
        """All of them, step by step."""
        names = ("phase", "step", "number", "split", "level", "kind", "outcome", "reward")
        query = sql.select(*(EPISODES.c[name] for name in names)).filter_by(run=self._run)
        with self._transaction() as connection:
            rows = sorted(
                map(tuple, connection.execute(query)), key=lambda row: (row[1], row[0] not in TRAINING, row[0], row[2])
            )
        counts, entries = Counter[str](), []
        for phase, step, place, *rest in rows:
            counts[phase] += 1
            entries.append(Entry(phase, step, place, counts[phase], *rest))
        return entries

    def read(self, entries: Sequence[Entry]) -> Iterator[Episode]:
        columns = EPISODES.c
        for start in range(0, len(entries), BATCH):
            keys = [entry[:3] for entry in entries[start : start + BATCH]]
            places: dict[tuple[str, int], list[int]] = {}
            for phase, step, place in keys:
                places.setdefault((phase, step), []).append(place)
            with self._transaction() as connection:
                rows = {
                    (phase, step, row.number): row
                    for (phase, step), own in places.items()
                    for row in connection.execute(
                        EPISODES.select()
                        .filter_by(run=self._run, phase=phase, step=step)
                        .where(columns.number.in_(own))
                    )
                }
            yield from (_episode(rows[key]) for key in keys)

    def drop_after(self, step: int) -> None:
        with self._transaction() as connection:
            connection.execute(EPISODES.delete().filter_by(run=self._run).where(EPISODES.c.step > step))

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
    turns = [
        {
            "action": turn.reply.text,
            "observation": turn.observation,
            "rewards": turn.rewards,
            "truncated": turn.reply.truncated,
            "pattern": turn.pattern,
            "malformed": turn.malformed,
            "dropped": turn.reply.prompt.dropped if turn.reply.prompt else 0,
            "info": turn.info,
        }
        | ({} if turn.reply.parsed is None else {"parsed": turn.reply.parsed.message()})
        for turn in episode.turns
    ]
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
            "turns": turns,
            "fault": episode.fault,
            "asked": episode.asked,
            "tools": episode.tools,
        },
    }


def _episode(row: sql.Row[Any]) -> Episode:
    """Token ids are not stored."""
    text = row.transcript
    turns = tuple(
        Turn(
            Reply(
                turn["action"],
                turn["truncated"],
                Prompt("", (), turn["dropped"]) if turn["dropped"] else None,
                parsed=Action.of(turn["parsed"], turn["truncated"]) if "parsed" in turn else None,
            ),
            turn["observation"],
            turn["rewards"],
            turn["pattern"],
            turn["malformed"],
            turn["info"],
        )
        for turn in text["turns"]
    )
    task = Task(row.seed, row.split, row.level, text["id"])
    ending = row.outcome, text["fault"], tuple(text.get("asked", ())), tuple(text.get("tools", ()))
    return Episode(task, text["system"], text["opening"], row.kind, row.task_id, turns, *ending)
