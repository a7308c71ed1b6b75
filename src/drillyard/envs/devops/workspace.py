"""The shell of a devops episode: a sandbox in which `pip` installs from the workspace's own wheel folder."""

import io
import shlex
import threading
import zipfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from uv import find_uv_bin

from drillyard.errors import DrillyardError
from drillyard.sandbox.backends import PYTHON, Backend
from drillyard.sandbox.shell import Limits, Result, Shell

UV = Path(find_uv_bin()).resolve()
# uv installs a wheel in a tenth of pip's time. The first line of its complaint names the cause.
PRELUDE = (
    f'python3() {{ PYTHONPATH=lib {shlex.quote(str(PYTHON))} "$@"; }}; python() {{ python3 "$@"; }}; '
    "pip() { said=$(TMPDIR=$PWD UV_NO_INDEX=1 UV_FIND_LINKS=.wheels UV_CONCURRENT_INSTALLS=1 MALLOC_ARENA_MAX=1 "
    f'{shlex.quote(str(UV))} -q --offline --no-config --cache-dir .cache pip "$@" '
    f"--target lib --python {shlex.quote(str(PYTHON))} 2>&1); "
    'set -- $?; [ -z "$said" ] || echo "$said" | head -n 1; return $1; }; '
    # uv's threads use up a varying number of ids, so a guess would hit the shell's own only now and then.
    'kill() { [ "$1" -eq $$ ] 2>/dev/null && set -- 9999999; command kill "$@"; }; '
)


class Workspace(Shell):
    """`files` are there from the first command on."""

    def __init__(self, backend: Backend, files: Mapping[str, bytes], output: int = Limits.output) -> None:
        super().__init__(Limits(output=output), backend, [UV])
        self._files = files

    def run(self, command: str, files: Mapping[str, bytes] | None = None) -> Result:
        files, self._files = {**self._files, **(files or {})}, {}
        return super().run(PRELUDE + command, files)


def open_workspace(backend: Backend) -> Workspace:
    with _TRYING:
        cached = _try_once(backend)
    return Workspace(backend, cached)


_TRYING = threading.Lock()


@cache
def _try_once(backend: Backend) -> dict[str, bytes]:
    """Returns what uv has found out about the interpreter, which takes four fifths of a first installation."""
    with Workspace(backend, wheel("trial", "1.0"), output=10**6) as workspace:
        # An installer that cannot run would look like an agent that cannot install.
        if (result := workspace.run("pip install trial && test -d lib/trial")).status != 0:
            raise DrillyardError(f"uv cannot install packages in the sandbox ({result.output.strip()}). Reinstall uv.")
        paths = workspace.run("ls .cache/interpreter-*/*/* 2>&-").output.split()
        return {path: bytes.fromhex(workspace.run(f"od -An -v -tx1 {path}").output) for path in paths}


def wheel(package: str, version: str) -> dict[str, bytes]:
    """A real wheel that holds nothing but its version, by its path in the workspace."""
    info = f"{package}-{version}.dist-info"
    files = {
        f"{package}/__init__.py": f"__version__ = '{version}'\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for path, text in files.items():
            archive.writestr(zipfile.ZipInfo(path), text)
    return {f".wheels/{package}-{version}-py3-none-any.whl": content.getvalue()}
