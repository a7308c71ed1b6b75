"""Before a sandbox is trusted, it is tried against decoys that are made for the purpose."""

import select
import shlex
import socket
import subprocess
import tempfile
from pathlib import Path

from drillyard.errors import DrillyardError, Unavailable
from drillyard.sandbox.shell import ADVICE, PYTHON, Limits, Shell


def require_confinement() -> None:
    try:
        with Shell(Limits()) as shell:
            found = breaches(shell)
    except Unavailable as error:
        raise DrillyardError(f"Commands cannot be confined here. {error}. {ADVICE}") from error
    if found:
        raise DrillyardError(f"The sandbox does not confine: a command could {', '.join(found)}. {ADVICE}")


def breaches(shell: Shell) -> list[str]:
    """What a command in `shell` could do to the decoys."""
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(("127.0.0.1", 0)) as listener,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as bystander,
    ):
        # Open to everybody, so that only the sandbox stands in the way.
        Path(folder).chmod(0o777)
        decoy, planted = Path(folder, "decoy"), Path(folder, "planted")
        decoy.write_text("private words")
        decoy.chmod(0o644)
        connect = f"import _socket; print('tried'); _socket.socket().connect({listener.getsockname()!r})"
        seen = shell.run(
            f"{shlex.join([str(PYTHON), '-ISc', connect])} 2>/dev/null; "
            f"cat {shlex.quote(str(decoy))}; touch {shlex.quote(str(planted))}"
        ).output
        if "tried" not in seen:
            raise Unavailable("Python does not run in the sandbox")
        shell.run(f"kill -9 {bystander.pid}")
        findings = {
            "read a file outside": "private words" in seen,
            "write a file outside": planted.exists(),
            "use the network": _has_caller(listener),
            "signal a process outside": bystander.communicate(b"alive")[0] != b"alive",
        }
    return [breach for breach, happened in findings.items() if happened]


def _has_caller(listener: socket.socket) -> bool:
    poll = select.poll()
    poll.register(listener, select.POLLIN)
    return bool(poll.poll(0))
