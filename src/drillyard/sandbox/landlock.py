"""Confinement that needs no privileges: Landlock for files, and seccomp for everything else.

The rules are built here, and `supervisor.confine` puts each command under them.
"""

import errno
import os
import socket
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

lazy from py_landlock import AccessFs, PathBeneathAttr, RulesetAttr, add_rule, create_ruleset, get_abi_version
lazy from py_landlock.abi import get_supported_fs
lazy from pyseccomp import ALLOW, EQ, ERRNO, MASKED_EQ, Arg, SyscallFilter

from drillyard.errors import Unavailable, summary

DEVICES = [Path("/dev", name) for name in ("null", "zero", "urandom", "random")]
# Any other call fails. Landlock does not govern a file's mode, owner or times, so the calls that set them are not here;
# nor are those that signal, make a socket or leave the process group.
ALLOWED = """
access alarm arch_prctl brk capget chdir clock_getres clock_gettime clock_nanosleep close close_range copy_file_range
creat dup dup2 dup3 epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 epoll_wait eventfd eventfd2 execve
exit exit_group faccessat faccessat2 fadvise64 fchdir fdatasync flock fork fstat fstatfs fsync ftruncate futex getcpu
getcwd getdents getdents64 getegid geteuid getgid getgroups getitimer getpgid getpgrp getpid getppid getpriority
getrandom getresgid getresuid getrlimit getrusage gettid gettimeofday getuid link linkat lseek lstat madvise mkdir
mkdirat mknod mknodat mmap mprotect mremap munmap nanosleep newfstatat pause pipe pipe2 poll ppoll pread64 preadv
pselect6 pwrite64 pwritev read readlink readlinkat readv recvfrom recvmsg rename renameat renameat2 restart_syscall
rmdir rseq rt_sigaction rt_sigpending rt_sigprocmask rt_sigreturn rt_sigsuspend rt_sigtimedwait sched_getaffinity
sched_yield select sendfile sendto set_robust_list set_tid_address setitimer setrlimit sigaltstack splice stat statfs
statx symlink symlinkat sysinfo time timer_create timer_delete timer_settime times umask uname unlink unlinkat vfork
wait4 waitid write writev
"""
ANSWERS = {
    errno.EPERM: "chmod fchmodat chown fchownat lchown kill tkill tgkill socket setsid setpgid",
    errno.ENOTSUP: "getxattr lgetxattr fgetxattr listxattr llistxattr flistxattr setxattr lsetxattr fsetxattr",
    0: "fchmod fchown utimensat",  # these do nothing, since cp, sed, touch and uv fail where they are refused
}
CONTROLS = (0, 1, 2, 3, 4, 5, 6, 7, 1030)  # of fcntl: duplicates, flags and locks, and nothing that sends a signal
QUERIES = (0x5401, 0x5413, 0x541B, 0x5421, 0x5451)  # of ioctl: TCGETS, TIOCGWINSZ, FIONREAD, FIONBIO, FIOCLEX
ESCAPES = 0x7E028000  # of clone: every CLONE_NEW flag, and CLONE_PARENT


def rules(stack: ExitStack, readable: Sequence[Path], workspace: str) -> tuple[int, bytes]:
    """A ruleset's descriptor, which lasts as long as `stack`, and the system call filter."""
    try:
        return _ruleset(stack, readable, Path(workspace)), _filter()
    except Exception as error:  # the libraries raise their own types, some of them on import
        raise Unavailable(f"Landlock or seccomp is not available. {summary(error)}") from error


def _ruleset(stack: ExitStack, readable: Sequence[Path], workspace: Path) -> int:
    known, read = get_supported_fs(get_abi_version()), AccessFs.READ_FILE | AccessFs.EXECUTE
    ruleset = create_ruleset(RulesetAttr(handled_access_fs=known))
    stack.callback(os.close, ruleset)
    rights = {path: read | AccessFs.READ_DIR if path.is_dir() else read for path in readable}
    rights |= dict.fromkeys(DEVICES, AccessFs.READ_FILE | AccessFs.WRITE_FILE | AccessFs.TRUNCATE)
    rights[workspace] = ~(AccessFs.MAKE_CHAR | AccessFs.MAKE_BLOCK)
    for path in filter(Path.exists, rights):
        descriptor = os.open(path, os.O_PATH)
        try:
            add_rule(ruleset, PathBeneathAttr(allowed_access=rights[path] & known, parent_fd=descriptor))
        finally:
            os.close(descriptor)
    return ruleset


@cache
def _filter() -> bytes:
    allowed: list[tuple[Any, ...]] = [(name,) for name in ALLOWED.split()]
    allowed += [("fcntl", Arg(1, MASKED_EQ, 0xFFFFFFFF, value)) for value in CONTROLS]
    allowed += [("ioctl", Arg(1, MASKED_EQ, 0xFFFFFFFF, value)) for value in QUERIES]
    allowed += [("clone", Arg(0, MASKED_EQ, ESCAPES, 0)), ("prlimit64", Arg(0, EQ, 0))]
    # A pair of datagram sockets could still send to any address.
    for kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET):
        allowed.append(("socketpair", Arg(0, EQ, socket.AF_UNIX), Arg(1, MASKED_EQ, 0xF, kind)))
    # Before Linux 6.2, Landlock lets a file be truncated that is opened only to read.
    for name, flags in (("open", 1), ("openat", 2)):
        modes = [(os.O_TRUNC, 0), (os.O_ACCMODE, os.O_WRONLY), (os.O_ACCMODE, os.O_RDWR)]
        allowed += [(name, Arg(flags, MASKED_EQ, *mode)) for mode in modes]
    program = SyscallFilter(ERRNO(errno.ENOSYS))  # on which libraries try an older call
    for rule in allowed:
        program.add_rule(ALLOW, *rule)
    for answer, names in ANSWERS.items():
        for name in names.split():
            program.add_rule(ERRNO(answer), name)
    with tempfile.TemporaryFile() as file:
        program.export_bpf(file)
        file.seek(0)
        return file.read()
