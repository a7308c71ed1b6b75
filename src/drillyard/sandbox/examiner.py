"""Runs in the tests' sandbox. The names under test are proxies, which call the answer in its own."""

import builtins
lazy from typing import Any, BinaryIO

from drillyard.sandbox import plain


class Failed(BaseException):
    """A test cannot catch this as it might an exception that it expects."""


class Answer:
    def __init__(self, replies: BinaryIO, requests: BinaryIO) -> None:
        self._replies, self._requests = replies, requests
        self.operations, self.compiles, self.called = 0, True, False
        self.fatal = ""  # why no more calls can be made
        self.failed, self.note = False, ""  # of the test under way
        self.raised: BaseException | None = None

    def proxy(self, name: str) -> Any:
        def call(*arguments: object, **keywords: object) -> object:
            self.called = True
            request = plain.dumps((name, arguments, keywords))
            try:
                if not self.fatal:
                    self._requests.write(request)
                    self._requests.flush()
            except BrokenPipeError:
                pass  # the missing reply reports it
            match self.receive():
                case (result, tuple(changed)):
                    _mirror((*arguments, *keywords.values()), changed)
                    self.note = "got " + _shown(result)
                    return result
            raise self._fail("The answer sent something that is no result.", fatal=True)

        return call

    def receive(self) -> object:
        if self.fatal:
            raise self._fail(self.fatal)
        lines = [self._replies.readline(plain.LONGEST) for _ in range(2)]
        if not lines[0]:
            raise self._fail("The answer exited, or ran out of time.", fatal=True)
        try:
            head, body = map(plain.loads, lines)
        except plain.NotPlain as error:
            raise self._fail(f"The result cannot be used: {error}.", fatal=True) from None
        match head:
            case (str(status), str(kind), str(message), int(line), int(count)) if 0 <= line < 2**32 > count >= 0:
                self.operations += count
            case _:
                raise self._fail("The answer sent something that is no result.", fatal=True)
        if status == "ok":
            return body
        if status in ("slow", "opaque"):
            raise self._fail(f"The result cannot be used: {message}." if message else "Too slow: it was stopped.")
        self.compiles = self.called or status != "syntax"
        self.note = f"line {line}: " * bool(line) + f"{kind}: {message}"
        known = getattr(builtins, kind, None)
        # StopIteration would end a test's loop early.
        if not (isinstance(known, type) and issubclass(known, Exception)) or "Stop" in kind or "Group" in kind:
            raise self._fail(self.note)
        self.raised = known.__new__(known, message)
        raise self.raised

    def _fail(self, note: str, fatal: bool = False) -> Failed:
        self.failed, self.note, self.fatal = True, note, note if fatal else self.fatal
        return Failed()


def examine(replies: BinaryIO, requests: BinaryIO, job: Any) -> dict[str, object]:
    """For each test None where it passed, or else what went wrong. `fault` is one that is not the answer's."""
    helpers, proxied, steps = job
    if replies.readline(10) != b"ready\n":
        return {"fault": None}
    answer, results = Answer(replies, requests), list[str | None]()
    try:
        answer.receive()
    except Exception, Failed:  # noqa: BLE001  # it does not load
        answer.fatal = answer.note
    names: dict[str, object] = {"__name__": "tests"}
    for number, (code, is_test) in enumerate([(helpers, False), *steps]):
        answer.failed, answer.note = False, ""
        try:
            exec(code, names)
        except BaseException as error:  # noqa: BLE001  # a test's failure
            own = error is not answer.raised and not isinstance(error, Failed)
            if own and (isinstance(error, ImportError | NameError | plain.NotPlain) or not answer.called):
                return {"fault": f"{type(error).__name__}: {error}"}
            answer.failed = True
        if not number:
            names |= {name: answer.proxy(name) for name in proxied}
        if is_test:
            results.append(answer.note[:300] if answer.failed else None)
        elif answer.failed:  # the tests that follow have lost what they build on
            results += [answer.note[:300]] * sum(is_test for _, is_test in steps[number:])
            results[-1] = answer.note[:300]  # also where none follows
            break
    return {"compiles": answer.compiles, "failures": results, "operations": answer.operations}


def _mirror(arguments: tuple[object, ...], changed: tuple[object, ...]) -> None:
    """Repeat here what the answer did to its arguments in place."""
    for own, new in zip(arguments, changed, strict=False):
        if isinstance(own, list) and isinstance(new, list):
            own[:] = new
        elif isinstance(own, dict | set) and type(own) is type(new):
            own.clear()
            own.update(new)


def _shown(value: object) -> str:
    try:
        return repr(value)[:200]
    except ValueError:  # Python refuses to print so many digits
        return "a huge number"
