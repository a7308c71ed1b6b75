"""A workspace in which commands that are not trusted run."""

import marshal
import secrets
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

from drillyard.errors import Unavailable
from drillyard.sandbox.backends import PYTHON, Backend, walls

VARIABLES = {"PATH": "/usr/bin:/bin", "HOME": ".", "LC_ALL": "C"}
BOOT = "import marshal, sys; exec(marshal.load(sys.stdin.buffer))"
SPARE_USERS = range(61184, 65520)  # ids that belong to no account


@dataclass(frozen=True)
class Limits:
    """Sizes are in bytes. Time and output are for each command, and memory for each process."""

    seconds: float = 10.0
    memory: int = 2**30
    processes: int = 32
    file_size: int = 2**24
    disk: int = 2**26
    output: int = 1000


@dataclass(frozen=True)
class Result:
    status: int | None  # None where time ran out
    output: str  # standard output and error together
    cut: bool


class Shell:
    """One workspace, whose files last until `close`. So do background processes, except under Landlock or Seatbelt.

    Commands can read the system's programs, this Python and the paths in `readable`, and nothing else of the host.
    """

    def __init__(self, limits: Limits, backend: Backend, readable: Sequence[Path] = ()) -> None:
        self._limits = limits
        with ExitStack() as stack:
            self._process, terms, self._folder = launch(stack, ["-ISc", BOOT], limits, readable, backend)
            self._stack = stack.pop_all()
        self._greeting = _supervisor() + marshal.dumps(terms)

    def run(self, command: str, files: Mapping[str, bytes] | None = None) -> Result:
        """Write `files` into the workspace, then run `command` with /bin/sh."""
        requests, answers = self._process.stdin, self._process.stdout
        assert requests and answers
        with suppress(BrokenPipeError):  # the missing answer reports it
            requests.write(self._greeting + marshal.dumps((dict(files or {}), command.encode(errors="replace"))))
            requests.flush()
        self._greeting = b""
        if not (header := answers.readline()):
            raise stopped(self._process)
        status, size = map(int, header.split())
        output = answers.read(size)[: self._limits.output].decode(errors="replace")
        output = output.replace(self._folder, "/workspace") if self._folder else output  # so that episodes repeat
        return Result(status if status >= 0 else None, output, size > self._limits.output)

    def close(self) -> None:
        with self._stack, suppress(BrokenPipeError), self._process:
            pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def launch(
    stack: ExitStack,
    arguments: Sequence[str],
    limits: Limits,
    readable: Sequence[Path],
    backend: Backend,
    descriptors: Sequence[int] = (),
    variables: Mapping[str, str] | None = None,
) -> tuple[subprocess.Popen[bytes], dict[str, Any], str | None]:
    """Start Python as the first process of a new sandbox. Also returns its terms, and its folder on this machine."""
    folder = None if backend == "bubblewrap" else _new_folder(stack)
    prefix, rules = walls(backend, stack, readable, folder, limits.disk)
    command = [*prefix, str(PYTHON), *arguments]
    descriptors = [*descriptors, rules[0]] if isinstance(rules, tuple) else descriptors
    pipes: dict[str, Any] = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    variables = {**VARIABLES, **(variables or {})}
    try:
        # Its own session keeps it from the user's terminal, and Ctrl-C from it.
        process = subprocess.Popen(
            command, **pipes, pass_fds=descriptors, cwd=folder, env=variables, start_new_session=True
        )
    except OSError as error:
        raise Unavailable(f"The sandbox cannot start: {error}") from error
    hidden = any(
        not parent.stat().st_mode & 1 for path in (PYTHON, *readable, Path(folder or "/")) for parent in path.parents
    )
    terms = {"user": secrets.choice(SPARE_USERS), "rules": rules, "hidden": hidden, "folder": folder}
    return process, asdict(limits) | terms, folder


def _new_folder(stack: ExitStack) -> str:
    folder = tempfile.mkdtemp(prefix="drillyard-")
    # Python's own removal recurses, and a command can nest folders deeper than that goes.
    stack.callback(
        subprocess.run,
        ["/bin/sh", "-c", 'rm -rf "$0" || { chmod -R u+rwx "$0"; rm -rf "$0"; }', folder],
        capture_output=True,
        env=VARIABLES,
    )
    return folder


def stopped(process: subprocess.Popen[bytes]) -> Unavailable:
    assert process.stderr
    cause = process.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
    return Unavailable(f"The sandbox stopped: {cause or 'it was killed'}")


@cache
def _supervisor() -> bytes:
    """Compiled once, and not in every sandbox."""
    return marshal.dumps(compile(Path(__file__).with_name("supervisor.py").read_text(), "<supervisor>", "exec"))
