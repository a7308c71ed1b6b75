"""Each kind of run, killed at random moments or on a disk that fills, resumes to the end of an undisturbed one."""

import multiprocessing
import os
import random
import signal
import sqlite3
import subprocess
import time
from contextlib import closing
from pathlib import Path

import pytest
from doomed import KINDS, work
from toys import role_rows, untimed, write_rows

MOMENTS = 20
PROCESSES = multiprocessing.get_context("forkserver")  # which imports once
PROCESSES.set_forkserver_preload(
    [f"drillyard.workflows.{name}" for name in ("trainer", "weights", "tuner", "fit")]
    + ["transformers.models.llama.modeling_llama", "bitsandbytes", "matplotlib.figure", "pytest"]
)


def attempt(kind, model, out, last=None, seconds=None):
    """Returns the exit status, the number of dealings and the seconds."""
    counter = PROCESSES.RawValue("i")
    (process := PROCESSES.Process(target=work, args=(kind, model, out, counter, last))).start()
    while process.is_alive() and not counter.value:
        time.sleep(0.005)
    started = time.monotonic()
    process.join(seconds)
    process.kill()
    process.join()
    return process.exitcode, counter.value, time.monotonic() - started


def contents(run):
    episodes = []
    if (run / "episodes.db").exists():
        with closing(sqlite3.connect(run / "episodes.db")) as database:
            episodes = [row[1:] for row in database.execute("select * from episodes order by step, phase, number")]
    files = [*run.glob("adapter/*.safetensors"), *run.glob("model.safetensors"), *run.glob("memory.json")]
    assert files
    return untimed(run), episodes, {file.name: file.read_bytes() for file in files}


@pytest.fixture(scope="module", params=KINDS)
def whole(request, model, tmp_path_factory):
    write_rows(Path(f"{model}-rows.jsonl"), role_rows())
    status, dealings, seconds = attempt(request.param, model, run := tmp_path_factory.mktemp("whole") / "run")
    assert status == 0
    return request.param, run, dealings, seconds


@pytest.mark.parametrize("moment", range(MOMENTS))
def test_a_killed_run_resumes_to_the_same_end(whole, model, moment, tmp_path):
    kind, run, dealings, seconds = whole
    rng, out = random.Random(f"{kind}/{moment}"), tmp_path / "run"
    when = {"last": rng.randint(1, dealings)} if moment % 2 else {"seconds": rng.uniform(0, 0.7 * seconds)}
    status, _, _ = attempt(kind, model, out, **when)
    assert status == -signal.SIGKILL or "seconds" in when
    assert attempt(kind, model, out)[0] == 0
    assert contents(out) == contents(run)


@pytest.mark.skipif(os.getuid() != 0, reason="Only root can mount a small disk.")
@pytest.mark.parametrize("share", [0.03, 0.3, 0.7])
def test_a_run_that_fills_its_disk_says_so_and_resumes(whole, model, share, tmp_path):
    kind, run, _, _ = whole
    size = int(share * sum(file.stat().st_blocks * 512 for file in run.rglob("*") if file.is_file()))
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "none", tmp_path], check=True)
    try:
        assert attempt(kind, model, tmp_path / "run")[0] == 3
        subprocess.run(["mount", "-o", "remount,size=100m", tmp_path], check=True)
        assert attempt(kind, model, tmp_path / "run")[0] == 0
        assert contents(tmp_path / "run") == contents(run)
    finally:
        subprocess.run(["umount", tmp_path], check=True)
