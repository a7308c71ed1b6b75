"""Every attempt here is aimed at a decoy that the test itself made."""

import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import pytest

from drillyard import DrillyardError, Unavailable
from drillyard.sandbox import backends, landlock, trial
from drillyard.sandbox.backends import PYTHON
from drillyard.sandbox.shell import Limits, Shell
from drillyard.sandbox.trial import breaches

isolated = pytest.mark.parametrize("shell", ["bubblewrap"], indirect=True)


@pytest.fixture(params=["bubblewrap", "Landlock"])
def shell(request):
    with Shell(
        Limits(seconds=5, memory=2**28, processes=8, file_size=2**20, disk=2**22, output=200), request.param
    ) as shell:
        yield shell


def running(mark):
    """Whether a process of this machine has `mark` among its arguments."""
    return (
        subprocess.run(["grep", "-qszxf", "-", *Path("/proc").glob("[0-9]*/cmdline")], input=mark.encode()).returncode
        == 0
    )


def ends(mark):
    return any(not running(mark) or time.sleep(0.1) for _ in range(100))


def unique_seconds():
    return str(uuid.uuid4().int % 10**8)


@isolated
def test_files_and_processes_last_from_command_to_command(shell):
    shell.run("sleep 99 & echo $! > pid", {"folder/note": b"kept"})
    result = shell.run("cat folder/note; kill $(cat pid) && echo ' and stopped' >&2; exit 3")
    assert (result.status, result.output) == (3, "kept and stopped\n")


def test_the_trial_finds_no_breach_in_the_sandbox_and_all_of_them_outside(shell):
    assert breaches(shell) == []
    with Shell(Limits(), "none") as bare:
        assert len(breaches(bare)) == 5


@pytest.mark.parametrize("backend", ["bubblewrap", "Landlock"])
def test_the_users_variables_are_not_there(monkeypatch, backend):
    monkeypatch.setenv("DECOY", "private words")
    with Shell(Limits(output=10_000), backend) as shell:
        output = shell.run("env; cat /proc/*/environ").output
    assert "PATH=" in output and "private words" not in output


@isolated
def test_only_the_workspace_is_writable(shell, tmp_path):
    folders = f". / /usr /dev /dev/shm {Path(sys.base_prefix, 'lib')} {tmp_path}"
    assert shell.run(f"for folder in {folders}; do [ -w $folder ] && echo $folder; done").output == ".\n"


@pytest.mark.parametrize("backend", ["bubblewrap", "Landlock"])
def test_time_is_limited(backend):
    with Shell(Limits(seconds=0.3), backend) as shell:
        result = shell.run("echo started; sleep 99")
        assert (result.status, result.output) == (None, "started\n")
        assert shell.run("true").status == 0


def test_output_is_limited(shell):
    result = shell.run("yes")
    assert (len(result.output), result.cut) == (200, True)


def test_memory_is_limited(shell):
    assert shell.run(f"{PYTHON} -ISc 'bytearray(2**20)'").status == 0
    assert "MemoryError" in shell.run(f"{PYTHON} -ISc 'bytearray(2**29)'").output


@isolated
def test_files_and_the_workspace_are_limited(shell):
    assert shell.run("exec 2>&-; head -c 9999999 /dev/zero > big; wc -c < big").output.strip() == str(2**20)
    assert "No space" in shell.run("for name in a b c d e; do cp big $name; done").output


@pytest.mark.parametrize("place", [".", "a/b"])
def test_under_landlock_a_command_that_fills_the_workspace_is_killed(place):
    with Shell(Limits(disk=2**22), "Landlock") as shell:
        fill = f"mkdir -p {place}; while :; do head -c 999999 /dev/zero > {place}/$((n += 1)); sleep 0.02; done"
        assert shell.run(fill).status == 137


def test_a_command_cannot_start_ever_more_processes(shell):
    if not (os.getuid() == 0 or shell.run("[ $PPID = 1 ]").status == 0):
        pytest.skip("An ordinary user's Landlock sandboxes share a limit of thousands.")
    assert "fork" in shell.run("(for n in $(seq 30); do sleep 99 & done)").output


@isolated
def test_processes_are_limited(shell):
    shell.run("for n in $(seq 30); do sleep 99 & done")
    assert 4 < len(shell.run("echo /proc/[0-9]*").output.split()) <= 9


def test_commands_cannot_stop_or_read_the_supervisor(shell):
    shell.run("kill -INT $PPID; kill -KILL $PPID")
    assert shell.run("ls /proc/$PPID/fd").status not in (0, None)


@pytest.mark.parametrize("backend", ["bubblewrap", "none"])
def test_nothing_is_left_running(backend):
    mark = unique_seconds()
    with Shell(Limits(), backend) as shell:
        shell.run(f"{'setsid' * (backend != 'none')} sleep {mark} &")
        assert running(mark)
    assert ends(mark)


def test_nothing_outlives_a_killed_owner():
    mark = unique_seconds()
    script = (
        "import os; from drillyard.sandbox.shell import *; shell = Shell(Limits(), 'bubblewrap');"
        f"print(shell.run('sleep {mark} &').status, flush=True); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).stdout == b"0\n"
    assert ends(mark)


def test_a_killed_owner_leaves_no_workspace():
    script = (
        "import os; from drillyard.sandbox.shell import *; shell = Shell(Limits(), 'Landlock');"
        "shell.run('touch file'); print(shell._folder, flush=True); os.kill(os.getpid(), 9)"
    )
    folder = Path(subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.strip())
    assert folder.name.startswith("drillyard-") and any(not folder.exists() or time.sleep(0.1) for _ in range(100))


def test_a_dead_sandbox_is_unavailable_and_not_a_result(shell):
    shell._process.stdin.write(b"not a request")
    with pytest.raises(Unavailable, match="sandbox stopped"):
        shell.run("true")


def test_under_landlock_a_command_takes_its_processes_with_it():
    mark = unique_seconds()
    with Shell(Limits(), "Landlock") as shell:
        assert shell.run(f"sleep {mark} & setsid sleep {mark} & sleep 0.1; pwd").output.endswith("/workspace\n")
        assert ends(mark)


@pytest.mark.parametrize(
    "attempt",
    [
        "os.truncate(decoy, 0)",
        "os.open(decoy, os.O_RDONLY | os.O_TRUNC)",
        "os.utime(decoy, (0, 0)); os.fchmod(os.open(decoy, os.O_PATH), 0); os.chmod(decoy, 0)",
        "os.setxattr(decoy, 'user.mark', b'1')",
        "os.link(decoy, 'mine')",
        "os.symlink(decoy, 'mine'); open('mine').read()",
        "os.rename(decoy, 'mine')",
        "os.listdir(os.path.dirname(decoy))",
        "_socket.socket(1, 2).sendto(b'x', decoy + '.sock')",
        "_socket.socketpair(1, 2)[0].sendto(b'x', decoy + '.sock')",
    ],
)
def test_other_ways_to_a_decoy_are_shut(shell, attempt):
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        (decoy := Path(folder, "decoy")).write_text("private words")
        listener.bind(f"{decoy}.sock")
        for path in (folder, decoy, f"{decoy}.sock"):
            os.chmod(path, 0o777)
        script = f"import os, _socket; decoy = {str(decoy)!r}\ntry: {attempt}\nexcept OSError: print('shut')"
        assert shell.run(shlex.join([str(PYTHON), "-ISc", script])).output == "shut\n"
        assert decoy.stat().st_mtime and decoy.stat().st_mode & 0o777 and decoy.read_text()


@pytest.fixture
def choose():
    """The choice of a back end, made afresh."""
    return trial._first_to_pass.__wrapped__


def test_a_sandbox_that_does_not_confine_is_refused(monkeypatch, tmp_path, choose):
    monkeypatch.setattr(backends, "_bubblewrap", lambda *_: [])
    monkeypatch.setattr(landlock, "rules", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DrillyardError, match=r"(does not confine: a command could read a file.*){2}unconfined=true"):
        choose()


@pytest.mark.parametrize(
    ("script", "message"), [(None, "`bwrap` is missing"), ("echo no namespaces >&2", "no namespaces")]
)
def test_without_bubblewrap_it_is_landlock_and_without_either_both_are_named(
    monkeypatch, tmp_path, script, message, choose
):
    if script:
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setattr(backends.shutil, "which", lambda name: os.path.join(tmp_path, name) if script else None)
    assert choose() == "Landlock"
    monkeypatch.setattr(landlock, "_filter", lambda: b"nonsense")
    with pytest.raises(
        DrillyardError, match=f"{message}.*Landlock.*cannot confine the command.*apt install bubblewrap"
    ):
        choose()


def test_a_deep_or_locked_workspace_is_removed():
    with Shell(Limits(), "Landlock") as shell:
        assert shell.run(f"mkdir -p {'a/' * 1200}; umask 777; mkdir locked").status == 0
    assert not os.path.exists(shell._folder)
