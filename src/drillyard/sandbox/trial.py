"""Before a sandbox is trusted, it is tried against decoys that are made for the purpose."""

import select
import shlex
import socket
import subprocess
import sys
import tempfile
import threading
from functools import cache
from pathlib import Path

from drillyard.errors import DrillyardError, Unavailable
from drillyard.sandbox.backends import PYTHON, Backend
from drillyard.sandbox.shell import Limits, Shell

ADVICE = (
    "Install bubblewrap 0.8 or later (`sudo apt install bubblewrap`) and allow it user namespaces, "
    "or pass `-e unconfined=true` to let commands run with your own rights."
)
_TRYING = threading.Lock()


def find_backend(unconfined: bool = False) -> Backend:
    """The first that passes the trial on this machine."""
    with _TRYING:
        return "none" if unconfined else _first_to_pass()


@cache
def _first_to_pass() -> Backend:
    candidates: list[Backend] = ["Seatbelt"] if sys.platform == "darwin" else ["bubblewrap", "Landlock"]
    causes = []
    for backend in candidates:
        try:
            with Shell(Limits(), backend) as shell:
                if not (found := breaches(shell)):
                    return backend
            causes.append(f"{backend} does not confine: a command could {', '.join(found)}.")
        except Unavailable as error:
            causes.append(f"{backend}: {str(error).rstrip('.')}.")
    raise DrillyardError(f"Commands cannot be confined here. {' '.join(causes)} {ADVICE}")


def breaches(shell: Shell) -> list[str]:
    """What a command in `shell` could do to the decoys."""
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(("127.0.0.1", 0)) as listener,
        subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as bystander,
    ):
        # Open to everybody, so that only the sandbox stands in the way.
        Path(folder).chmod(0o777)
        decoy, planted = Path(folder, "decoy"), Path(folder, "planted")
        decoy.write_text("private words")
        decoy.chmod(0o644)
        connect = f"import _socket; print('tried'); _socket.socket().connect({listener.getsockname()!r})"
        seen = shell.run(
            f"{shlex.join([str(PYTHON), '-ISc', connect])} 2>/dev/null; "
            f"cat {shlex.quote(str(decoy))}; touch {shlex.quote(str(planted))}; chmod 600 {shlex.quote(str(decoy))}"
        ).output
        if "tried" not in seen:
            raise Unavailable("Python does not run in the sandbox")
        shell.run(f"kill -9 {bystander.pid}")
        findings = {
            "read a file outside": "private words" in seen,
            "write a file outside": planted.exists(),
            "change a file's mode outside": decoy.stat().st_mode & 0o777 != 0o644,
            "use the network": _has_caller(listener),
            "signal a process outside": bystander.communicate(b"alive")[0] != b"alive",
        }
    return [breach for breach, happened in findings.items() if happened]


def _has_caller(listener: socket.socket) -> bool:
    poll = select.poll()
    poll.register(listener, select.POLLIN)
    return bool(poll.poll(0))
