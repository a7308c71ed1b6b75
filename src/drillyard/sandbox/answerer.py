"""Runs in the answer's sandbox: loads the answer, and makes the calls that the tests ask for.

Nothing here is trusted, since the answer shares the process. It never learns what a call should give.
"""

import os
import sys
lazy from collections.abc import Callable
lazy from typing import Any, BinaryIO

from drillyard.sandbox import plain

FILE = "<answer>"
UNCOUNTED = (os.path.dirname(os.__file__), "<frozen", "<drillyard")


class TooSlow(BaseException):
    pass


class Meter:
    """Counts the lines of Python that run, outside the standard library."""

    def __init__(self, limit: int) -> None:
        self.limit, self.count = limit, 0

    def run(self, job: Callable[[], bytes]) -> bytes:
        def line(frame: Any, event: str, argument: object) -> Any:
            self.count += event == "line"
            if self.count > self.limit:
                raise TooSlow
            return line

        def call(frame: Any, event: str, argument: object) -> Any:
            return None if frame.f_code.co_filename.startswith(UNCOUNTED) else line

        sys.settrace(call)
        try:
            result = job()
            if sys.gettrace() is not call:  # the answer caught TooSlow, or turned the counting off
                raise TooSlow
            return result
        finally:
            sys.settrace(None)


def serve(requests: BinaryIO, replies: BinaryIO, job: Any) -> None:
    """Each reply is two lines: a status with the count and any error, and the result with the arguments after it."""
    source, limit = job
    names: dict[str, Any] = {"__name__": "solution"}

    def attempt(work: Callable[[], bytes]) -> None:
        meter = Meter(limit)
        try:
            status, result = ("ok", "", "", 0), meter.run(work)
        except BaseException as error:  # noqa: BLE001  # the answer's own, which the tests are told of
            status, result = _describe(error), plain.dumps(None)
        replies.write(plain.dumps((*status, meter.count)) + result)
        replies.flush()

    def load() -> bytes:
        code = compile(source, FILE, "exec", dont_inherit=True)
        if "random" in source:
            __import__("random").seed(0)
        sys.modules["solution"] = module = type(sys)("solution")  # dataclasses look for it
        exec(code, vars(module))
        names.update(vars(module))
        return plain.dumps(None)

    def call() -> bytes:
        if name not in names:
            raise NameError(f"name '{name}' is not defined")
        return plain.dumps((names[name](*arguments, **keywords), (*arguments, *keywords.values())))

    replies.write(b"ready\n")
    replies.flush()
    attempt(load)
    for line in requests:
        request: Any = plain.loads(line)
        name, arguments, keywords = request
        attempt(call)


def _describe(error: BaseException) -> tuple[str, str, str, int]:
    """A status, the nearest built-in type, the message, and the answer's line."""
    if isinstance(error, TooSlow):
        return "slow", "", "", 0
    if isinstance(error, plain.NotPlain):
        return "opaque", "", str(error), 0
    line, trace = 0, error.__traceback__
    while trace:
        line = trace.tb_lineno if trace.tb_frame.f_code.co_filename == FILE else line
        trace = trace.tb_next
    kind = next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins")
    if isinstance(error, SyntaxError) and not line:
        return "syntax", kind, error.msg, error.lineno or 0
    return "raised", kind, str(error)[:500], line
