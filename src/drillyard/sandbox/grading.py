"""Grade an answer: it runs in one new sandbox, and the tests in another, with two pipes between them."""

import marshal
import os
import re
import select
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from subprocess import Popen
from types import CodeType
from typing import Any

from drillyard.errors import Unavailable
from drillyard.sandbox.backends import Backend
from drillyard.sandbox.shell import Limits, launch, stopped

LIMITS = Limits(seconds=3, processes=8)  # seconds of processor time
PATIENCE = 6.0  # seconds on the clock, for an answer that sleeps
GUESTS = ("plain", "supervisor", "answerer", "examiner", "guest")
BOOT = """
import marshal, sys
modules, arguments = marshal.load(sys.stdin.buffer)
sys.modules["drillyard.sandbox"] = package = type(sys)("drillyard.sandbox")
for name, code in modules:
    setattr(package, name, module := type(sys)(name))
    exec(code, vars(module))
module.main(*arguments)
"""
_GATE = threading.Semaphore(2 * (os.cpu_count() or 1))  # so that no answer runs out of time for want of a core


@dataclass(frozen=True)
class Statement:
    source: str
    is_test: bool = True
    hidden: bool = False


@dataclass(frozen=True)
class Suite:
    """`helpers` run first. Then `names` become proxies for the answer's functions, and the statements run in order."""

    helpers: str
    names: tuple[str, ...]
    statements: tuple[Statement, ...]

    @property
    def tests(self) -> list[Statement]:
        return [statement for statement in self.statements if statement.is_test]


@dataclass(frozen=True)
class Grade:
    compiles: bool
    failures: Sequence[str | None]  # for each test, what went wrong
    operations: int  # lines of Python that the answer ran

    @property
    def passed(self) -> int:
        return sum(failure is None for failure in self.failures)

    @property
    def solved(self) -> bool:
        return self.passed == len(self.failures)


@lru_cache(4096)
def grade(answer: str, suite: Suite, limit: int, backend: Backend) -> Grade:
    """`limit` is the most operations of one call. Raises Unavailable for a fault of the sandbox or of the tests."""
    sources = "".join([suite.helpers, *(statement.source for statement in suite.statements)])
    helpers = "__import__('random').seed(0)\n" * ("random" in sources) + suite.helpers
    tests = (helpers, suite.names, [(statement.source, statement.is_test) for statement in suite.statements])
    with _GATE, ExitStack() as stack:
        (calls, call), (replies, reply) = os.pipe(), os.pipe()
        try:
            answerer = _start(stack, "answerer", (calls, reply), (answer, limit), backend)
            examiner = _start(stack, "examiner", (replies, call), tests, backend)
        finally:
            for descriptor in (calls, call, replies, reply):
                os.close(descriptor)
        assert examiner.stdout
        finished = _speaks(examiner)
        _end(answerer)
        if not (finished or _speaks(examiner)):
            raise Unavailable("Its tests do not end")
        output = examiner.stdout.read()
        if not output:
            raise stopped(examiner)
        report: dict[str, Any] = marshal.loads(output)
        if "fault" in report:
            raise Unavailable(f"Its tests cannot run: {report['fault']}") if report["fault"] else stopped(answerer)
    failures = tuple(failure and re.sub(" at 0x[0-9a-f]+", "", failure) for failure in report["failures"])
    return Grade(report["compiles"], failures, report["operations"])


def _start(stack: ExitStack, role: str, pipes: tuple[int, int], job: Any, backend: Backend) -> Popen[bytes]:
    # Not -I, which would ignore the hash seed, and so shuffle sets from one grading to the next.
    process, terms, _ = launch(stack, ["-sSPc", BOOT], LIMITS, (), backend, pipes, {"PYTHONHASHSEED": "0"})
    stack.enter_context(process)
    stack.callback(_end, process)
    assert process.stdin
    with suppress(BrokenPipeError):  # the missing result reports it
        process.stdin.write(marshal.dumps((_guests(), (role, terms, pipes, job))))
        process.stdin.flush()
    return process


def _speaks(process: Popen[bytes]) -> bool:
    assert process.stdout
    poll = select.poll()
    poll.register(process.stdout, select.POLLIN)
    return bool(poll.poll(PATIENCE * 1000))


def _end(process: Popen[bytes]) -> None:
    assert process.stdin
    with suppress(BrokenPipeError):
        process.stdin.close()


@cache
def _guests() -> list[tuple[str, CodeType]]:
    sources = {name: Path(__file__).with_name(f"{name}.py").read_text() for name in GUESTS}
    return [(name, compile(source, f"<drillyard {name}>", "exec")) for name, source in sources.items()]
