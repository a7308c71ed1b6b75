"""The built-in programs. Each is a comment, a function, and after a `?` the arguments of its five tests."""

from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from typing import Any, get_args

from drillyard.envs.code.problem import Problem
from drillyard.records import Split
from drillyard.sandbox.grading import Statement, Suite

SHOWN = 2  # tests; the rest are hidden


@cache
def library() -> dict[Split, list[Problem]]:
    return {split: list(_programs(split)) for split in get_args(Split)}


def _programs(split: Split) -> Iterator[Problem]:
    for block in files(__package__).joinpath("programs", f"{split}.txt").read_text("utf-8").strip().split("\n\n"):
        comment, *lines, arguments = block.split("\n")
        code, names = "\n".join(lines), dict[str, Any]()
        exec(code, names)  # this package's own programs, whose results are what the tests expect
        name = lines[0].removeprefix("def ").partition("(")[0]
        calls = [f"{name}({each})" for each in arguments.removeprefix("? ").split(" ; ")]
        tests = [
            Statement(f"assert {call} == {eval(call, names)!r}", hidden=number >= SHOWN)
            for number, call in enumerate(calls)
        ]
        yield Problem(name, name, comment.removeprefix("# "), Suite("", (name,), tuple(tests)), code)
