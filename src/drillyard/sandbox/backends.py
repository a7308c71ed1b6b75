"""The ways to confine a sandbox's commands."""

import json
import os
import shutil
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Literal, NamedTuple

from drillyard.errors import Unavailable
from drillyard.sandbox import landlock

Backend = Literal["bubblewrap", "Landlock", "Seatbelt", "none"]
PYTHON = Path(sys.executable).resolve()
SYSTEM = [Path(name) for name in ("/usr", "/bin", "/sbin", "/lib", "/lib64")]
INTERPRETER = [Path("/etc/alternatives"), Path(sys.base_prefix, "lib").resolve(), PYTHON]
# The programs that do not work under each. macOS has its own sed and stat, and no /proc to find a process by.
LACKS: dict[Backend, tuple[str, ...]] = {"Landlock": ("chmod", "kill"), "Seatbelt": ("kill", "sed", "stat")}


class Walls(NamedTuple):
    prefix: Sequence[str] = ()  # of the command line of the sandbox's first process
    rules: tuple[int, bytes] | str | None = None  # that this process puts each of its children under


def walls(backend: Backend, stack: ExitStack, readable: Sequence[Path], folder: str | None, disk: int) -> Walls:
    """`folder` is the workspace, except under bubblewrap, which makes its own of `disk` bytes."""
    if folder is None:
        return Walls(_bubblewrap([*INTERPRETER, *readable], disk))
    readable = [*SYSTEM, *INTERPRETER, *readable]
    if backend == "Landlock":
        return Walls(rules=landlock.rules(stack, [*readable, Path("/etc/ld.so.cache")], folder))
    return Walls(rules=_seatbelt(readable, folder)) if backend == "Seatbelt" else Walls()


def _bubblewrap(readable: Sequence[Path], disk: int) -> list[str]:
    if not (program := shutil.which("bwrap")):
        raise Unavailable("`bwrap` is missing")
    command = [program, "--as-pid-1", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts"]
    command += ["--hostname", "server", "--cap-drop", "ALL"]
    if os.getuid() == 0:  # the supervisor uses these to become an ordinary user
        command += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    else:
        command += ["--unshare-user", "--disable-userns"]
    command += ["--proc", "/proc", "--dev", "/dev", "--remount-ro", "/dev"]
    for path in SYSTEM:
        command += (
            ["--symlink", os.readlink(path), str(path)] if path.is_symlink() else ["--ro-bind-try", *[str(path)] * 2]
        )
    for path in readable:
        if not path.is_relative_to("/usr"):
            command += ["--dir", str(path.parent), "--ro-bind-try", str(path), str(path)]
    command += ["--perms", "0777", "--size", str(disk), "--tmpfs", "/workspace", "--chdir", "/workspace"]
    return [*command, "--remount-ro", "/"]


def _seatbelt(readable: Sequence[Path], workspace: str) -> str:
    def beneath(*paths: Path | str) -> str:
        return " ".join(f"(subpath {json.dumps(os.path.realpath(path), ensure_ascii=False)})" for path in paths)

    system = beneath(*readable, sys.base_prefix, "/System/Library", "/private/var/db/dyld", "/private/var/select")
    return (
        "(version 1) (deny default) (allow process-fork process-exec sysctl-read file-read-metadata) "
        f'(allow signal (target same-sandbox)) (allow file-read* (literal "/") {system}) '
        f"(allow file-read* file-write-data {beneath(*landlock.DEVICES)}) "
        f"(allow file-read* file-write* {beneath(workspace)})"
    )
