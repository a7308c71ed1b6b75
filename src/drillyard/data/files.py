"""Rows from JSON, JSON Lines, CSV, TSV and Parquet files. No type is inferred: `007` and `NA` stay as they are."""

import csv
import io
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, NamedTuple

lazy import pyarrow.parquet

from drillyard.errors import InputError, summary

LARGEST = 2**31  # bytes of a file
UNPACKED, MOST_VALUES = 2**33, 10**8  # bytes and values that a Parquet file may unpack to
TITLE_LINES = 20  # that may stand above a header
SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte order marks


class Numeral(str):
    """A JSON number, as it was spelled."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(values := dict(pairs)) < len(pairs):
        raise ValueError(f"It has the key '{Counter(key for key, _ in pairs).most_common(1)[0][0]}' twice. Keep one")
    return values


NUMBERS_AS_TEXT = json.JSONDecoder(
    object_pairs_hook=_object, parse_int=Numeral, parse_float=Numeral, parse_constant=lambda _: None, strict=False
)


class RawRow(NamedTuple):
    place: str  # the file and the line
    values: dict[str, Any]  # by column, in lower case
    spellings: tuple[str, ...]  # of the columns in the file


def read_rows(path: Path, label: str, expected: Collection[str]) -> Iterator[RawRow]:
    """`label` names the file in errors. The `expected` columns tell a header from a title, and a row from a wrapper."""
    if not (reader := READERS.get(path.suffix.lower())):
        raise InputError(f"{label} is not a data file. Save it as one of {', '.join(READERS)}.")
    empty = True
    try:
        if path.stat().st_size > LARGEST or path.is_char_device():
            raise InputError(f"{label} is over 2 GB. Train on a sample of it, or split it into a folder of files.")
        for where, values in reader(path, label, expected):
            if not isinstance(values, dict):
                raise InputError(f"{label}, {where}: a row must be an object with named fields.")
            if not all(map(is_blank, values.values())):
                empty = False
                yield RawRow(f"{label}, {where}", named(values, f"{label}, {where}"), tuple(values))
    except OSError as error:
        raise InputError(f"{label} cannot be read: {error.strerror or error}.") from None
    except MemoryError:
        raise InputError(f"{label} does not fit in memory. Train on a sample of it.") from None
    if empty:
        raise InputError(f"{label} has no rows.")


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def typed(value: Any) -> Any:
    """With JSON's numbers as numbers again."""
    if isinstance(value, dict):
        return {key: typed(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(typed, value))
    return json.loads(value) if isinstance(value, Numeral) else value


def column(name: str) -> str:
    return name.strip().lower()


def named(values: dict[str, Any], place: str) -> dict[str, Any]:
    lowered = {column(name): value for name, value in values.items()}
    if len(lowered) < len(values):
        raise InputError(f"{place}: two of the fields {', '.join(values)} differ only in case or spaces. Rename one.")
    return lowered


def _text(path: Path, label: str) -> str:
    content = path.read_bytes()
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{label}, line {line}: this is not UTF-8 text. Save the file as UTF-8, in Excel as 'CSV UTF-8'."
        ) from None


def _json(path: Path, label: str, expected: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Objects one after another, or in an array, or in an array under one key. Either suffix may hold any of these."""
    text = _text(path, label)
    position, line, in_array = 0, 1, False

    def skip(to: int) -> str:
        """Move past `to` and any space, and return the next character."""
        nonlocal position, line
        space = SPACE.match(text, to)
        assert space
        position, line = space.end(), line + text.count("\n", position, space.end())
        return text[position : position + 1]

    ahead = skip(0)
    start = position
    while ahead:
        if ahead == ("]" if in_array else "[") or (ahead == "," and position):
            in_array ^= ahead != ","
            ahead = skip(position + 1)
            continue
        try:
            value, end = NUMBERS_AS_TEXT.raw_decode(text, position)
        except ValueError as error:
            raise InputError(f"{label}, line {line}: this row is not valid JSON. {error}.") from None
        except RecursionError:
            raise InputError(f"{label}, line {line}: this row is nested too deeply.") from None
        if position == start and _by_column(value) and SPACE.fullmatch(text, end):
            raise InputError(f"{label} is saved by column. Save it by row, in pandas with orient='records'.")
        if inner := _wrapped(value, expected, f"{label}, line {line}"):
            yield from ((f"row {number}", row) for number, row in enumerate(inner, 1))
        else:
            yield f"line {line}", value
        ahead = skip(end)
    if in_array:
        raise InputError(f"{label}, line {line}: the file ends before its array does. Was it cut short?")


def _by_column(value: Any) -> bool:
    """As in {"prompt": ["a", "b"]}, or pandas' {"prompt": {"0": "a", "1": "b"}}."""

    def is_column(cells: Any) -> bool:
        if isinstance(cells, list):
            return not any(isinstance(cell, dict) for cell in cells)
        return isinstance(cells, dict) and all(map(str.isdigit, cells))

    return isinstance(value, dict) and any(value.values()) and all(map(is_column, value.values()))


def _wrapped(value: Any, expected: Collection[str], place: str) -> list[Any] | None:
    """The rows of {"data": [...]}."""

    def fields(value: Any) -> set[str]:
        """The expected ones, unless it is a message."""
        names = set(map(column, value)) if isinstance(value, dict) else set()
        return set() if names & {"role", "from"} else names.intersection(expected)

    members = value.items() if isinstance(value, dict) else ()
    lists = {key: inner for key, inner in members if isinstance(inner, list) and inner and fields(inner[0])}
    if fields(value) - set(map(column, lists)):
        return None
    if len(lists) > 1:
        raise InputError(
            f"{place}: there are rows under {' and '.join(lists)}. Save each as a file, and give the folder."
        )
    return next(iter(lists.values()), None)


def _table(path: Path, label: str, expected: Collection[str]) -> Iterator[tuple[str, Any]]:
    lines = io.StringIO(text := _text(path, label), newline="")
    paired = text.count('"') % 2 == 0
    del text
    csv.field_size_limit(LARGEST - 1)
    top = list(islice(lines, 2 * TITLE_LINES))
    if not top:
        return
    above, separator = _header(top, "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|", expected, paired, label)
    lines.seek(0)
    spaced = f"{separator} " in top[above]
    unmarked = (line.removeprefix("\ufeff") for line in islice(lines, above, None))  # of files that were joined
    reader = csv.reader(unmarked, delimiter=separator, strict=True, skipinitialspace=spaced)
    line = above + 1
    try:
        header = next(reader)
        names = [name for name in map(column, header) if name]
        if len(set(names)) < len(names):
            raise InputError(f"{label}, line {line}: the header names a column twice. Rename one.")
        width = max((index + 1 for index, name in enumerate(header) if name.strip()), default=0)
        doubt = f" If line {line} is no header, remove the title: it may be {TITLE_LINES} lines at most."
        line += 1
        for cells in reader:
            if cells != header and any(cell.strip() for cell in cells):
                if len(cells) < width or any(cell.strip() for cell in cells[width:]):
                    raise InputError(
                        f"{label}, line {line}: {len(cells)} cells under {width} columns. "
                        "Put quotes around text that holds a separator or a line break."
                        + (doubt if set(names).isdisjoint(expected) else "")
                    )
                yield f"line {line}", {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{label}, line {line}: {error}. Quote the whole cell, and double any quote in it.") from None


def _header(lines: list[str], separators: str, expected: Collection[str], paired: bool, label: str) -> tuple[int, str]:
    """The first line and separator that give the most expected columns.

    Where none does, it is the first line of several cells that has another below it, or else the first line of text.
    Where the file's quotes are `paired`, a line within quotes is part of a cell.
    """

    def cells(lines: list[str], separator: str) -> list[str]:
        return [column(cell) for cell in next(csv.reader(lines, delimiter=separator, skipinitialspace=True), [])]

    def width(lines: list[str], separator: str) -> int:
        return sum(map(bool, cells(lines, separator)))

    def merit(candidate: tuple[int, str]) -> tuple[bool, bool, int, int]:
        index, separator = candidate
        own, later, comma = names[candidate], range(index + 1, len(lines)), f"{separator} "
        row = next((row for row in later if lines[row].strip().strip(separator)), len(lines))
        heads = len(own) > 1 and len(cells(lines[row:], separator)) > 1
        if heads and row > index + 1:  # a title stands apart, and is narrower than the header or written as prose
            prose = comma in lines[index] and comma not in lines[row]
            heads = not prose and width(lines[row:], separator) <= len(own)
        return heads, bool(own), -index, len(own)

    quotes = accumulate((line.count('"') for line in lines[: min(TITLE_LINES, len(lines) - 1)]), initial=0)
    starts = [index for index, count in enumerate(quotes) if not (paired and count % 2)]
    names = {(i, each): set(cells([lines[i][:100_000]], each)) - {""} for i in starts for each in separators}
    most = max(len(own.intersection(expected)) for own in names.values())
    index, separator = max((key for key, own in names.items() if len(own.intersection(expected)) == most), key=merit)
    size, above = len(names[index, separator]), [start for start in starts if start < index][-2:]
    if most == 1 < size and [width(lines[row:], separator) for row in above] == [size, size]:
        raise InputError(
            f"{label}, line {index + 1}: is this the header, or a row like those above it? "
            "Remove what stands above the header, or name its columns with --columns."
        )
    return index, separator


def _parquet(path: Path, label: str, expected: Collection[str]) -> Iterator[tuple[str, Any]]:
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            if len(set(names := file.schema_arrow.names)) < len(names):
                raise InputError(f"{label} names a column twice. Rename one.")
            if _expands_too_far(file):
                raise InputError(f"{label} unpacks to over 8 GB or 100 million values. Train on a sample of it.")
            rows = (row for batch in file.iter_batches(4096) for row in batch.to_pylist())
            yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except MemoryError:  # which Arrow's is too
        raise
    except pyarrow.ArrowException as error:
        raise InputError(f"{label} is not a whole Parquet file. {summary(error)}") from None
    except (OverflowError, ValueError) as error:
        raise InputError(f"{label} has a date or text that cannot be read. Correct it. {summary(error)}") from None


def _expands_too_far(file: Any) -> bool:
    """The footer counts a repeated text once, so the rows are measured too, a few at a time."""
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
    return (
        sum(chunk.num_values for chunk in chunks) > MOST_VALUES
        or sum(chunk.total_uncompressed_size for chunk in chunks) > UNPACKED
        or any(size > UNPACKED for size in accumulate(map(_size, file.iter_batches(64))))
    )


def _size(batch: Any) -> int:
    """A categorical column counts as the texts that it stands for."""
    return sum((cells.dictionary_decode() if hasattr(cells, "dictionary") else cells).nbytes for cells in batch.columns)


READERS: dict[str, Callable[[Path, str, Collection[str]], Iterator[tuple[str, Any]]]] = {
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".csv": _table,
    ".tsv": _table,
    ".parquet": _parquet,
}
