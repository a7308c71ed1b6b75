"""The rows that decide an environment's tasks, parted into training, validation and test rows."""

import hashlib
import json
import logging
import random
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple, get_args

from drillyard.data.conversations import as_chat
from drillyard.data.files import RawRow, column, named, read_rows, typed
from drillyard.data.partition import hold_out, key_of, plain
from drillyard.data.sources import Source, find_sources
from drillyard.errors import InputError
from drillyard.options import Options
from drillyard.records import Row, Split, is_message

log = logging.getLogger(__name__)
MOST_HELD = 500  # rows that a share holds out
QUESTIONS = ("prompt", "question", "problem", "instruction")  # rows that agree in the first of these are one task
SHAPES = 32


class _Entry(NamedTuple):
    row: Row
    prompt: str  # a digest of what it asks
    agent: None = None


@dataclass(frozen=True)
class Rows:
    splits: Mapping[Split, Sequence[Row]]
    fingerprint: str

    def __iter__(self) -> Iterator[Row]:
        return (row for rows in self.splits.values() for row in rows)

    def require(self, split: Split) -> Sequence[Row]:
        if not (rows := self.splits[split]):
            how = {
                "train": "--data",
                "validation": "a folder that has train, validation and test files",
                "test": "--test-data",
            }
            raise InputError(f"There are no {split} rows. Give some with {how[split]}.")
        return rows

    def take(self, split: Split, count: int, seed: object, start: int = 0) -> list[Row]:
        """From an endless stream in which each epoch has every row once, in an order of its own."""
        rows = self.require(split)
        places = (divmod(index, len(rows)) for index in range(start, start + count))
        return [rows[_order(len(rows), f"{seed}/epoch/{epoch}")[index]] for epoch, index in places]

    def unseen_by(self, taught: Set[str]) -> Rows:
        """Without the held-out rows that have one of these keys."""
        held = {split: [row for row in rows if row.key not in taught] for split, rows in self.splits.items()}
        return replace(self, splits=held | {"train": self.splits["train"]})

    def shapes(self) -> list[Row]:
        """A row for each way in which columns are there, missing or of another type, after the longest row."""
        shapes = {tuple((name, type(value), value == "") for name, value in row.items()): row for row in self}
        return [max(self, key=lambda row: len(str(row.get("prompt", row)))), *shapes.values()][:SHAPES]


def read_task_rows(options: Options, prompts: bool, validates: bool) -> Rows:
    """Which rows are held out depends on their text alone, so that no seed tests a model on what another taught it."""
    given: dict[Split, list[_Entry]] = {split: [] for split in get_args(Split)}
    digest, names = hashlib.sha256(), dict[str, str]()
    for data, testing in ((options.data, False), (options.test_data, True)):
        for source in find_sources(data, None, options.cache_dir) if data else ():
            if not source.split:
                log.warning("%s is in no format that is known, and is not read.", source.label)
                continue
            if options.test_data and not testing and source.split == "test":
                continue
            for row in _rows(source, options.columns, prompts):
                whole = json.dumps(row, sort_keys=True, default=str)
                row.key = key = key_of(_asked(row) or whole)
                row.name = names.setdefault(key, f"{'test ' * testing}{row.name}")
                given["test" if testing else source.split].append(_Entry(row, key))
                digest.update(whole.encode())
    return Rows(_parted(*given.values(), share=options.held_out, validates=validates), digest.hexdigest())


def _asked(row: Row) -> str:
    """Without case and spacing, and the same for text as for a user's message."""
    if (question := next((row[name] for name in QUESTIONS if row.get(name)), None)) is None:
        return ""
    if isinstance(question, list) and all(map(is_message, question)):
        question = " ".join(message["content"] for message in question if message["role"] != "system")
    return plain(f"{question} {row.get('input') or ''} {row.get('context') or ''}")


def _parted(
    train: list[_Entry], validation: list[_Entry], test: list[_Entry], *, share: float, validates: bool
) -> dict[Split, Sequence[Row]]:
    test, validation = (test, validation) if test else (validation, [])
    tested = {entry.prompt for entry in test}
    validation = [entry for entry in validation if entry.prompt not in tested]
    held = tested | {entry.prompt for entry in validation}
    if repeats := [entry.row for entry in train if entry.prompt in held]:
        log.warning(
            "Left out of training: %d rows that ask what a held-out row asks, first %s.", len(repeats), repeats[0].place
        )
    train = [entry for entry in train if entry.prompt not in held]
    train, more = hold_out(train, test, share, MOST_HELD, "test")
    if not (test := test + more):
        raise InputError("No row can be held out, since they all ask the same. Add rows, or give --test-data.")
    if validates:
        train, more = hold_out(train, validation, share, MOST_HELD, "validation")
        validation += more
    parts: dict[Split, list[_Entry]] = {"train": train, "validation": validation, "test": test}
    return {split: [entry.row for entry in entries] for split, entries in parts.items()}


def _rows(source: Source, columns: Mapping[str, str], prompts: bool) -> Iterator[Row]:
    aliases = {column(name): column(own) for name, own in columns.items()}
    for raw in _unwrapped(list(read_rows(source.path, source.label, {*QUESTIONS, *aliases.values()}))):
        try:
            row = Row(typed(raw.values))
        except RecursionError, ValueError:
            raise InputError(f"{raw.place}: this row is nested too deeply, or has a number too long to read.") from None
        row.place, row.spellings = raw.place, raw.spellings
        row.name = raw.place.replace(source.label, "/".join(filter(None, [source.agent, source.path.name])), 1)
        row.update({name: row[own] for name, own in aliases.items()})
        if prompts:
            row["prompt"] = _prompt(row)
        yield row


def _unwrapped(rows: list[RawRow]) -> list[RawRow]:
    """The rows of {"data": [...]}, whatever their columns."""
    lists = [value for value in rows[0].values.values() if isinstance(value, list) and len(value) > 1]
    if len(rows) > 1 or len(lists) != 1 or not all(isinstance(row, dict) and "role" not in row for row in lists[0]):
        return rows
    places = (f"{rows[0].place}, row {number}" for number in range(1, len(lists[0]) + 1))
    return [RawRow(place, named(row, place), tuple(row)) for place, row in zip(places, lists[0], strict=True)]


def _prompt(row: Row) -> Any:
    prompt = row["prompt"]
    if (chat := as_chat(prompt, row.place)) and chat[-1]["role"] != "assistant":
        return chat
    if chat is not None or not (isinstance(prompt, str) and prompt.strip()):
        raise InputError(
            f"{row.place}: a prompt is text that is not empty, or a list of messages of which the last awaits a reply."
        )
    return prompt


@lru_cache(4)
def _order(count: int, seed: str) -> list[int]:
    return random.Random(seed).sample(range(count), count)
