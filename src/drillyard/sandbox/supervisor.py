"""The first process of a sandbox. It runs one command for each request, and exits when its input closes.

It is started as source text by a bare interpreter, so it imports nothing from the package. In a confined sandbox it is
process 1: commands cannot signal it, and the kernel kills whatever is left when it exits.
"""

import _signal as signal  # type: ignore[import-not-found]  # `signal` pulls in enum, which doubles the start-up time
import marshal
import os
import resource
import sys
import time

CONFINED = os.getpid() == 1
SETTLE = 1.0  # seconds to wait for signalled or new background processes to come to rest


def give_up_privileges(user: int) -> None:
    if os.getuid() == 0:  # the kernel holds root to no process limit
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)  # which also bars commands from this process's memory and pipes
    else:
        import ctypes

        if ctypes.CDLL(None).prctl(4, 0, 0, 0, 0):  # PR_SET_DUMPABLE
            raise OSError("cannot protect the supervisor")


def restrict(limits: dict[str, int]) -> None:
    caps = {resource.RLIMIT_AS: limits["memory"], resource.RLIMIT_FSIZE: limits["file_size"]}
    if CONFINED:  # outside, it would count all of the user's processes
        caps[resource.RLIMIT_NPROC] = limits["processes"]
    for name, cap in (caps | {resource.RLIMIT_CORE: 0}).items():
        resource.setrlimit(name, (cap, cap))


def start(command: bytes, output: int, limits: dict[str, int]) -> int:
    if child := os.fork():
        return child
    try:
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        restrict(limits)
        os.execv("/bin/sh", [b"sh", b"-c", command])
    finally:
        os._exit(126)


def finish(child: int, seconds: float) -> int:
    """The exit status, or -1 where time ran out."""
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code
        signal.sigtimedwait([signal.SIGCHLD], left)
    kill(child)
    os.waitpid(child, 0)
    return -1


def kill(group: int) -> None:
    try:  # noqa: SIM105  # contextlib is slow to import
        os.killpg(group, signal.SIGKILL)
    except ProcessLookupError:
        pass


def is_busy(process: str) -> bool:
    try:
        with open(f"/proc/{process}/stat", "rb") as file:
            state = file.read().rpartition(b") ")[2][:1]
        if state == b"Z":
            os.waitpid(int(process), os.WNOHANG)
    except OSError:  # it has gone, or is another's to reap
        return False
    return state in (b"R", b"D")


def settle() -> None:
    """Let a command take its full effect, so that the next one sees the same thing every time."""
    if not CONFINED:
        time.sleep(0.02)
        return
    deadline = time.monotonic() + SETTLE
    while any(is_busy(name) for name in os.listdir("/proc") if name.isdigit() and name != "1"):
        if time.monotonic() > deadline:
            return
        time.sleep(0.001)


def serve() -> None:
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    os.umask(0o022)
    user, limits = marshal.load(requests)
    if CONFINED:
        give_up_privileges(user)
    groups = []
    try:
        while requests.peek(1):  # type: ignore[union-attr]
            files, command = marshal.load(requests)
            for path, content in files.items():
                os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
                with open(path, "wb") as file:
                    file.write(content)
            output = os.memfd_create("output")  # unlike a pipe, a background process cannot hold it open against us
            groups.append(start(command, output, limits))
            status = finish(groups[-1], limits["seconds"])
            settle()
            text = os.pread(output, limits["output"] + 1, 0)
            os.close(output)
            answers.write(b"%d %d\n%s" % (status, len(text), text))
            answers.flush()
    finally:
        for group in groups:
            kill(group)


if __name__ == "__main__":
    serve()
    os._exit(0)
