"""Users' own tasks: arena tasks, HumanEvalFix rows and MBPP rows, from any data file."""

import ast
import hashlib
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, get_args

from drillyard.data.files import RawRow, read_rows
from drillyard.envs.code import suites
from drillyard.envs.code.problem import LEVELS, MOST, Problem
from drillyard.errors import InputError
from drillyard.records import Split
from drillyard.sandbox.grading import Statement, Suite

LONGEST = 100_000  # characters in a field
SPEED = 10_000_000  # operations that count as a second
VALIDATION = 0.1  # of the programs that are not for testing
SPELLINGS = {"code": "gold", "text": "query", "prompt": "query", "test_list": "tests"}  # in MBPP's own files


@lru_cache(8)
def read_problems(path: Path, version: object, held_out: float) -> dict[Split, list[Problem]]:
    """`version` changes when the file does. A program's split follows from the program, so adding rows moves none."""
    problems: dict[str, Problem] = {}
    for number, row in enumerate(read_rows(path, str(path), {*SPELLINGS, "task_id"}.union(*FORMATS)), 1):
        problem = _problem(row, str(row.values.get("task_id") or number).strip())
        if problems.setdefault(problem.id, problem) is not problem:
            raise InputError(f"{row.place}: the task_id '{problem.id}' is used twice. Give each task its own.")
    places = {problem.program: int(problem.program, 16) / 16**12 for problem in problems.values()}
    for level in {problem.level for problem in problems.values()}:  # each has something to test on
        places[min(problem.program for problem in problems.values() if problem.level == level)] = 0.0
    splits: dict[Split, list[Problem]] = {split: [] for split in get_args(Split)}
    for problem in problems.values():
        place = places[problem.program]
        rest: Split = "validation" if place < held_out + VALIDATION * (1 - held_out) else "train"
        splits["test" if place < held_out else rest].append(problem)
    return splits


def _problem(row: RawRow, id: str) -> Problem:
    values = {new: row.values[old] for old, new in SPELLINGS.items() if old in row.values} | row.values
    values = {name: value for name, value in values.items() if value not in (None, "")}
    needed = max(FORMATS, key=lambda columns: sum(column in values for column in columns) / len(columns))
    if missing := [column for column in needed if column not in values]:
        kinds = " or ".join(f"({', '.join(columns)})" for columns in FORMATS)
        raise InputError(f"{row.place}: '{missing[0]}' is missing or empty. A task has {kinds}.")
    try:
        with warnings.catch_warnings(action="ignore"):  # about the escapes in other people's strings
            problem = FORMATS[needed](values, id)
    except SyntaxError as error:
        what = f"{error.msg}, in line {error.lineno}: {(error.text or '').strip()[:60]}"
        raise InputError(f"{row.place}: the tests or the solution are not valid Python ({what}).") from None
    except RecursionError, MemoryError:
        raise InputError(f"{row.place}: the code is nested too deeply.") from None
    except (InputError, ValueError) as error:
        raise InputError(f"{row.place}: {error}") from None
    if not (problem.suite.tests and problem.suite.names):
        raise InputError(f"{row.place}: no test calls the code. Write asserts, test_ functions or a unittest class.")
    return replace(problem, program=hashlib.sha256(problem.program.encode(errors="replace")).hexdigest()[:12])


def _arena(row: Mapping[str, Any], id: str) -> Problem:
    """The later half of the tests is hidden. No shown test follows one, and so none can tell of its inputs."""
    buggy, tests = _text(row, "buggy_code"), _text(row, "test_code")
    named = id.lower().partition("-")[0]
    difficulty = _text(row, "difficulty").strip().lower() or (named if named in LEVELS else LEVELS[0])
    if difficulty not in LEVELS:
        raise InputError(f"the difficulty is one of {', '.join(LEVELS)}, not '{difficulty}'.")
    functions = suites.FUNCTIONS.findall(buggy)
    names = suites.tested(tests, functions)
    if any(f"class {name}" in buggy for name in names):
        raise InputError("its tests use a class, and only plain data passes to and from an answer. Test functions.")
    statements = suites.statements(tests, functions or names or ["solution"])
    places = [index for index, statement in enumerate(statements) if statement.is_test]
    hidden = set(places[(len(places) + 1) // 2 :])
    statements = [replace(statement, hidden=index in hidden) for index, statement in enumerate(statements)]
    suite = Suite("", names, tuple(statements))
    problem = Problem(id, _tree(tests), _text(row, "description"), suite, None, buggy, LEVELS.index(difficulty) + 1)
    if "optimal_time_seconds" not in row:
        return problem
    try:
        seconds = float(str(row["optimal_time_seconds"]).replace(",", "."))
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise InputError(f"optimal_time_seconds is a number above 0, not '{row['optimal_time_seconds']}'.")
    return replace(problem, par=math.ceil(min(seconds * SPEED, MOST)))


def _humanevalfix(row: Mapping[str, Any], id: str) -> Problem:
    """The example test is shown, and the full one is hidden."""
    declaration, entry = _text(row, "declaration").lstrip("\n") + "\n", _text(row, "entry_point").strip()
    fix, buggy = (declaration + _text(row, column) for column in ("canonical_solution", "buggy_solution"))
    statements = suites.statements(_text(row, "example_test"), [entry])
    statements += suites.statements(_text(row, "test"), [entry], hidden=True)
    suite = Suite(suites.without(fix, [entry]), (entry,), tuple(statements))
    return Problem(id, _tree(fix), _text(row, "docstring"), suite, fix, buggy, 1)


def _mbpp(row: Mapping[str, Any], id: str) -> Problem:
    """The first test is shown. The solution is laid out afresh, without comments or tabs."""
    fix = ast.unparse(ast.parse(_text(row, "gold")))
    columns = {column: _lines(row.get(column, "")) for column in ("test_imports", "test_setup_code", "tests")}
    tests = "\n".join(_text(columns, column) for column in columns)
    functions = suites.FUNCTIONS.findall(fix)
    names = tuple(name for name in suites.tested(tests, functions) if name in functions)
    statements: list[Statement] = []
    for statement in suites.statements(tests, functions):
        statements.append(replace(statement, hidden=any(earlier.is_test for earlier in statements)))
    return Problem(id, fix, _text(row, "query"), Suite(suites.without(fix, names), names, tuple(statements)), fix)


def _tree(code: str) -> str:
    """It decides a program's split, so it leaves out the fields that come and go with Python's releases."""
    return ast.dump(ast.parse(code), show_empty=True).replace(", type_params=[]", "").replace(", is_lazy=0", "")


def _lines(value: Any) -> Any:
    """A table's cell holds a list as text."""
    if isinstance(value, str) and value.startswith("[") and len(value) <= LONGEST:
        with suppress(TypeError):  # then it is no list of texts, and fails as a test
            value = ast.literal_eval(value)
    return "\n".join(value) if isinstance(value, list) and all(isinstance(item, str) for item in value) else value


def _text(row: Mapping[str, Any], column: str) -> str:
    if not isinstance(text := row.get(column, ""), str) or len(text) > LONGEST:
        raise InputError(f"'{column}' must be text of at most {LONGEST:,} characters.")
    return text.replace("\r\n", "\n").rstrip()


FORMATS: dict[Sequence[str], Callable[[Mapping[str, Any], str], Problem]] = {
    ("buggy_code", "test_code"): _arena,
    ("declaration", "buggy_solution", "canonical_solution", "test", "entry_point"): _humanevalfix,
    ("gold", "tests"): _mbpp,
}
