"""The first process of a sandbox. It runs one command for each request, and exits when its input closes.

Its code is piped to a bare interpreter, so it imports nothing from the package. Under bubblewrap it is
process 1: commands cannot signal it, and the kernel kills whatever is left when it exits. Under Landlock and Seatbelt
it stays outside the walls, and puts each command within its own.
"""

import _signal as signal  # type: ignore[import-not-found]  # `signal` pulls in enum, which doubles the start-up time
import ctypes
import marshal
import os
import resource
import sys
import time
lazy from typing import Any

LIBC = ctypes.CDLL(None, use_errno=True)
ISOLATED = os.getpid() == 1
SPARE_PROCESSES = 2048  # where the limit counts all of the user's own processes too
MEASURE = 0.1  # seconds between looks at the size of a workspace
SETTLE = 1.0  # seconds to wait for signalled or new background processes to come to rest


def give_up_privileges(user: int) -> None:
    if os.getuid() == 0:  # the kernel holds root to no process limit
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)  # which also bars commands from this process's memory and pipes
    elif LIBC.prctl(4, 0, 0, 0, 0):  # PR_SET_DUMPABLE
        raise OSError("cannot protect the supervisor")


def move_in(terms: dict[str, Any]) -> None:
    """Root becomes a spare user. Where that one could not reach Python, `landlock` does it in another way."""
    walled_root = isinstance(terms["rules"], tuple) and os.getuid() == 0
    terms["alone"] = ISOLATED or walled_root  # with a count of processes to itself
    if walled_root:
        os.chown(".", terms["user"], terms["user"])
    if ISOLATED or (walled_root and not terms["hidden"]):
        give_up_privileges(terms["user"])


def confine(terms: dict[str, Any]) -> None:
    """Put this process under the sandbox's limits, and under its rules if it has any."""
    rules, caps = terms["rules"], {resource.RLIMIT_FSIZE: terms["file_size"], resource.RLIMIT_CORE: 0}
    if sys.platform == "linux":
        caps[resource.RLIMIT_AS] = terms["memory"]
    if terms["alone"]:
        caps[resource.RLIMIT_NPROC] = terms["processes"]
    elif isinstance(rules, tuple):
        with open("/proc/loadavg") as file:
            caps[resource.RLIMIT_NPROC] = int(file.read().split()[3].split("/")[1]) + SPARE_PROCESSES
    for name, cap in caps.items():
        hard = resource.getrlimit(name)[1]
        resource.setrlimit(name, (cap if hard < 0 else min(cap, hard),) * 2)
    if isinstance(rules, tuple):
        landlock(terms["user"], *rules)
    elif rules:
        start = ctypes.CDLL("libsandbox.dylib").sandbox_init
        if start(rules.encode(), ctypes.c_uint64(0), ctypes.byref(ctypes.c_char_p())):
            raise OSError("Seatbelt refuses its profile")


def landlock(user: int, ruleset: int, program: bytes) -> None:
    code = ctypes.create_string_buffer(program)

    def call(function: Any, *arguments: Any) -> None:
        padded = (*arguments, 0, 0, 0, 0)[:5]
        if function(*(ctypes.c_long(each) if isinstance(each, int) else each for each in padded)):
            raise OSError(ctypes.get_errno(), "cannot confine the command")

    if os.getuid() == 0:  # Python lies in root's home, so the right to pass over modes stays. Landlock bounds it
        call(LIBC.prctl, 8, 1)  # PR_SET_KEEPCAPS
        give_up_privileges(user)
        call(LIBC.capset, (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)(2, 2, 2))  # CAP_DAC_OVERRIDE
        call(LIBC.prctl, 47, 2, 1)  # PR_CAP_AMBIENT, to keep it across exec
    call(LIBC.prctl, 38, 1)  # PR_SET_NO_NEW_PRIVS
    call(LIBC.syscall, 446, ruleset)  # landlock_restrict_self
    os.close(ruleset)
    call(LIBC.prctl, 22, 2, (ctypes.c_ulong * 2)(len(program) // 8, ctypes.addressof(code)))  # PR_SET_SECCOMP


def start(command: bytes, output: int, terms: dict[str, Any]) -> int:
    """Raises where the command could not be confined, which must not look like a command that failed."""
    news, tell = os.pipe()  # closed by exec
    if child := os.fork():
        os.close(tell)
        fault = os.read(news, 1000)
        os.close(news)
        if fault:
            raise OSError(fault.decode(errors="replace"))
        return child
    try:
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        try:
            confine(terms)
        except (OSError, ValueError) as error:
            os.write(tell, str(error).encode())
            raise
        os.execv("/bin/sh", [b"sh", b"-c", command])
    finally:
        os._exit(126)


def is_overfull(terms: dict[str, Any]) -> bool:
    """Only bubblewrap's workspace has a size of its own. One that cannot be measured counts as too large."""
    folders, size = ["."] if terms["rules"] else [], 0
    while folders and size <= terms["disk"]:
        try:
            with os.scandir(folders.pop()) as entries:
                for entry in entries:
                    size += max(entry.stat(follow_symlinks=False).st_size, 4096)
                    folders += [entry.path] * entry.is_dir(follow_symlinks=False)
        except FileNotFoundError:
            pass
        except OSError:
            return True
    return bool(size > terms["disk"])


def finish(child: int, terms: dict[str, Any]) -> int:
    """The exit status, or -1 where time ran out."""
    deadline, measured = time.monotonic() + terms["seconds"], time.monotonic()
    while (left := deadline - time.monotonic()) > 0:
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code
        if time.monotonic() > measured + MEASURE:
            if is_overfull(terms):
                kill(child)
            measured = time.monotonic()
        signal.sigtimedwait([signal.SIGCHLD], min(left, MEASURE)) if sys.platform == "linux" else time.sleep(0.001)
    kill(child)
    os.waitpid(child, 0)
    return -1


def new_output() -> int:
    """Unlike a pipe, a background process cannot hold it open against us."""
    if sys.platform == "linux":
        output: int = LIBC.memfd_create(b"output", 1)  # MFD_CLOEXEC. Standalone builds of Python lack os's own
        if output < 0:
            raise OSError(ctypes.get_errno(), "cannot hold the command's output")
        return output
    output = os.open(name := f".output-{os.urandom(8).hex()}", os.O_RDWR | os.O_CREAT | os.O_EXCL)
    os.unlink(name)
    return output


def kill(group: int) -> None:
    try:  # noqa: SIM105  # contextlib is slow to import
        os.killpg(group, signal.SIGKILL)
    except ProcessLookupError, PermissionError:  # macOS says the second of a group that has ended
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
    if not ISOLATED:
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
    terms = marshal.load(requests)
    move_in(terms)
    groups = []
    try:
        while requests.peek(1):  # type: ignore[union-attr]
            files, command = marshal.load(requests)
            for path, content in files.items():
                if not os.path.realpath(path).startswith(os.getcwd() + "/"):  # through a link that a command made
                    raise OSError(f"{path} is outside the workspace")
                os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
                with open(path, "wb") as file:
                    file.write(content)
            groups.append(start(command, output := new_output(), terms))
            status = finish(groups[-1], terms)
            kill(groups.pop()) if terms["rules"] else settle()
            text = os.pread(output, terms["output"] + 1, 0)
            os.close(output)
            answers.write(b"%d %d\n%s" % (status, len(text), text))
            answers.flush()
    finally:
        for group in groups:
            kill(group)
    leave(terms)


def leave(terms: dict[str, Any]) -> None:
    """The owner removes the workspace too, unless it has been killed."""
    if terms["folder"]:
        os.execv("/bin/rm", ["rm", "-rf", terms["folder"]])
    os._exit(0)


if __name__ == "__main__":
    serve()
