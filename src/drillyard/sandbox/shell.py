"""A workspace in which commands that are not trusted run, confined by bubblewrap."""

import marshal
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

from drillyard.errors import DrillyardError, Unavailable

PYTHON = Path(sys.executable).resolve()
VARIABLES = {"PATH": "/usr/bin:/bin", "HOME": ".", "LC_ALL": "C"}
SPARE_USERS = range(61184, 65520)  # ids that belong to no account
ADVICE = (
    "Install bubblewrap 0.8 or later (`sudo apt install bubblewrap`) and allow it user namespaces, "
    "or pass `-e unconfined=true` to let commands run with your own rights."
)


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
    """One workspace, whose files and background processes last until `close`.

    Commands can read the system's programs, this Python and the paths in `readable`, and nothing else of the host.
    """

    def __init__(self, limits: Limits, readable: Sequence[Path] = (), confined: bool = True) -> None:
        self._limits = limits
        with ExitStack() as stack:
            self._process = launch(stack, ["-ISc", _supervisor()], limits, readable, confined)
            self._stack = stack.pop_all()
        self._greeting = marshal.dumps((secrets.choice(SPARE_USERS), asdict(limits)))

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
    confined: bool,
    descriptors: Sequence[int] = (),
    variables: Mapping[str, str] | None = None,
) -> subprocess.Popen[bytes]:
    """Start Python as the first process of a new sandbox."""
    folder = None if confined else stack.enter_context(tempfile.TemporaryDirectory(prefix="drillyard-"))
    command = [*(_bubblewrap(limits, readable) if confined else []), str(PYTHON), *arguments]
    pipes: dict[str, Any] = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    variables = {**VARIABLES, **(variables or {})}
    try:
        # Its own session keeps it from the user's terminal, and Ctrl-C from it.
        return subprocess.Popen(
            command, **pipes, pass_fds=descriptors, cwd=folder, env=variables, start_new_session=True
        )
    except OSError as error:
        raise Unavailable(f"The sandbox cannot start: {error}") from error


def stopped(process: subprocess.Popen[bytes]) -> Unavailable:
    assert process.stderr
    cause = process.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
    return Unavailable(f"The sandbox stopped: {cause or 'it was killed'}")


@cache
def _supervisor() -> str:
    return Path(__file__).with_name("supervisor.py").read_text()


def _bubblewrap(limits: Limits, readable: Sequence[Path]) -> list[str]:
    if not (program := shutil.which("bwrap")):
        raise DrillyardError(f"Commands cannot be confined, because `bwrap` is missing. {ADVICE}")
    command = [program, "--as-pid-1", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts"]
    command += ["--hostname", "server", "--cap-drop", "ALL"]
    if os.getuid() == 0:  # the supervisor uses these to become an ordinary user
        command += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    else:
        command += ["--unshare-user", "--disable-userns"]
    command += ["--proc", "/proc", "--dev", "/dev", "--remount-ro", "/dev"]
    for path in map(Path, ["/usr", "/bin", "/sbin", "/lib", "/lib64"]):
        command += (
            ["--symlink", os.readlink(path), str(path)] if path.is_symlink() else ["--ro-bind-try", *[str(path)] * 2]
        )
    for path in [Path("/etc/alternatives"), Path(sys.base_prefix, "lib").resolve(), PYTHON, *readable]:
        if not path.is_relative_to("/usr"):
            command += ["--dir", str(path.parent), "--ro-bind-try", str(path), str(path)]
    command += ["--perms", "0777", "--size", str(limits.disk), "--tmpfs", "/workspace", "--chdir", "/workspace"]
    return [*command, "--remount-ro", "/"]
