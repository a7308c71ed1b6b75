"""Every attempt here is aimed at a decoy that the test itself made."""

import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest

from drillyard import DrillyardError, Unavailable
from drillyard.sandbox import shell as shells
from drillyard.sandbox.shell import PYTHON, Limits, Shell
from drillyard.sandbox.trial import breaches, require_confinement


@pytest.fixture
def shell():
    with Shell(Limits(seconds=5, memory=2**28, processes=8, file_size=2**20, disk=2**22, output=200)) as shell:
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


def test_files_and_processes_last_from_command_to_command(shell):
    shell.run("sleep 99 & echo $! > pid", {"folder/note": b"kept"})
    result = shell.run("cat folder/note; kill $(cat pid) && echo ' and stopped' >&2; exit 3")
    assert (result.status, result.output) == (3, "kept and stopped\n")


def test_the_trial_finds_no_breach_in_the_sandbox_and_all_of_them_outside(shell):
    assert breaches(shell) == []
    with Shell(Limits(), confined=False) as bare:
        assert len(breaches(bare)) == 4


def test_the_users_variables_are_not_there(monkeypatch):
    monkeypatch.setenv("DECOY", "private words")
    with Shell(Limits(output=10_000)) as shell:
        output = shell.run("env; cat /proc/*/environ").output
    assert "PATH=" in output and "private words" not in output


def test_only_the_workspace_is_writable(shell, tmp_path):
    folders = f". / /usr /dev /dev/shm {Path(sys.base_prefix, 'lib')} {tmp_path}"
    assert shell.run(f"for folder in {folders}; do [ -w $folder ] && echo $folder; done").output == ".\n"


def test_time_is_limited():
    with Shell(Limits(seconds=0.3)) as shell:
        result = shell.run("echo started; sleep 99")
        assert (result.status, result.output) == (None, "started\n")
        assert shell.run("true").status == 0


def test_output_is_limited(shell):
    result = shell.run("yes")
    assert (len(result.output), result.cut) == (200, True)


def test_memory_is_limited(shell):
    assert shell.run(f"{PYTHON} -ISc 'bytearray(2**20)'").status == 0
    assert "MemoryError" in shell.run(f"{PYTHON} -ISc 'bytearray(2**29)'").output


def test_files_and_the_workspace_are_limited(shell):
    assert shell.run("exec 2>&-; head -c 9999999 /dev/zero > big; wc -c < big").output.strip() == str(2**20)
    assert "No space" in shell.run("for name in a b c d e; do cp big $name; done").output


def test_processes_are_limited(shell):
    shell.run("for n in $(seq 30); do sleep 99 & done")
    assert 4 < len(shell.run("echo /proc/[0-9]*").output.split()) <= 9


def test_commands_cannot_stop_or_read_the_supervisor(shell):
    shell.run("kill -INT 1; kill -KILL 1")
    assert shell.run("ls /proc/1/fd").status not in (0, None)


@pytest.mark.parametrize("confined", [True, False])
def test_nothing_is_left_running(confined):
    mark = unique_seconds()
    with Shell(Limits(), confined=confined) as shell:
        shell.run(f"{'setsid' * confined} sleep {mark} &")
        assert running(mark)
    assert ends(mark)


def test_nothing_outlives_a_killed_owner():
    mark = unique_seconds()
    script = (
        "import os; from drillyard.sandbox.shell import *; shell = Shell(Limits());"
        f"print(shell.run('sleep {mark} &').status, flush=True); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).stdout == b"0\n"
    assert ends(mark)


def test_a_dead_sandbox_is_unavailable_and_not_a_result(shell):
    shell._process.stdin.write(b"not a request")
    with pytest.raises(Unavailable, match="sandbox stopped"):
        shell.run("true")


def test_a_sandbox_that_does_not_confine_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(shells, "_bubblewrap", lambda *_: [])
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DrillyardError, match=r"does not confine: a command could read a file.*unconfined=true"):
        require_confinement()


@pytest.mark.parametrize(
    ("script", "message"), [(None, "`bwrap` is missing"), ("echo no namespaces >&2", "no namespaces")]
)
def test_a_missing_or_refusing_bubblewrap_is_named(monkeypatch, tmp_path, script, message):
    if script:
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setattr(shells.shutil, "which", lambda name: os.path.join(tmp_path, name) if script else None)
    with pytest.raises(DrillyardError, match=f"{message}.*apt install bubblewrap"):
        require_confinement()
