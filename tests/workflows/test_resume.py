import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from toys import ROOT, untimed

import drillyard
from drillyard import InputError
from drillyard.runs.folder import Run

OPTIONS = {
    "warm_start": 2,
    "warm_episodes": 4,
    "steps": 6,
    "tasks_per_step": 2,
    "group_size": 4,
    "eval_episodes": 4,
    "save_every": 3,
    "kl": 0.05,
    "learning_rate": 0.01,
    "promote_at": 0.3,
    "promote_window": 20,
    "lora_rank": 2,
}
KILL_IN_SECOND_SAVE = """
import os, drillyard.runs.checkpoints as c
write = c.save_file
def cut(tensors, path, header):
    write(tensors, path, header)
    if "000003" in path.name:
        os.truncate(path, 999)
        os.kill(os.getpid(), 9)
c.save_file = cut
"""
FILL_THE_DISK = """
import resource, drillyard.runs.checkpoints as c
write = c.save_file
def full(tensors, path, header):
    if "000003" in path.name:
        resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999))
    write(tensors, path, header)
c.save_file = full
"""


def contents(run):
    lines, report = untimed(run)
    with closing(sqlite3.connect(run / "episodes.db")) as database:
        rows = [row[1:] for row in database.execute("select * from episodes order by step, phase, number")]
    return lines, report, rows, (run / "adapter" / "adapter_model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def whole(model, tmp_path_factory):
    run = tmp_path_factory.mktemp("whole")
    drillyard.train("toys:Doomed", **OPTIONS, model=model, out=run)
    return contents(run)


@pytest.mark.parametrize(
    ("doom", "prelude", "status", "message", "saved"),
    [
        ("9:SIGKILL", "", -signal.SIGKILL, "", []),
        ("46:SIGKILL", "", -signal.SIGKILL, "", [2, 3]),
        ("46:SIGINT", "", 1, "Continue with: drillyard resume", [3, 5]),
        ("0:", KILL_IN_SECOND_SAVE, -signal.SIGKILL, "", [2]),
        ("0:", FILL_THE_DISK, 1, "File too large", [2]),
    ],
    ids=["killed before any checkpoint", "killed later", "ctrl-c", "killed in mid-save", "full disk"],
)
def test_stopped_and_resumed_equals_uninterrupted(whole, model, tmp_path, doom, prelude, status, message, saved):
    flags = [
        f"--{key.replace('_', '-')}={value}" for key, value in (OPTIONS | {"model": model, "out": tmp_path}).items()
    ]
    # A background job inherits an ignored SIGINT, so the usual handler is put back.
    script = (
        f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n{prelude}\nimport drillyard.__main__"
    )
    command, variables = [sys.executable, "-c", script, "train", "toys:Doomed", *flags], os.environ | {"DOOM": doom}
    stopped = subprocess.run(command, cwd=ROOT / "tests", env=variables, capture_output=True, text=True)
    assert stopped.returncode == status, stopped.stderr
    assert message in stopped.stderr and "Traceback" not in stopped.stderr
    assert sorted(int(path.stem[5:]) for path in tmp_path.glob("checkpoints/step-*")) == saved
    drillyard.resume(tmp_path)
    assert contents(tmp_path) == whole
    assert {line["level"] for line in whole[0][2:]} == {1, 2}


def test_a_finished_run_can_be_extended_but_not_shortened(whole, model, tmp_path):
    drillyard.train("toys:Doomed", **OPTIONS | {"steps": 2}, model=model, out=tmp_path)
    drillyard.resume(tmp_path, steps=6)
    lines, report, _, adapter = contents(tmp_path)
    assert (lines, report, adapter) == (whole[0], whole[1], whole[3])
    with pytest.raises(InputError, match="has taken 6 reward steps"):
        drillyard.resume(tmp_path, steps=3)
    assert drillyard.resume(tmp_path)["steps"] == 6


def test_a_run_has_one_writer_and_a_known_format(tmp_path):
    with Run.create(tmp_path, "train", {}).writing(), pytest.raises(InputError, match="still running"):
        drillyard.resume(tmp_path)
    (tmp_path / "run.json").write_text('{"format": 99, "id": "", "verb": "train"}')
    with pytest.raises(InputError, match="Upgrade drillyard"):
        drillyard.resume(tmp_path)


def test_a_resume_cannot_change_the_environment(quick):
    drillyard.train("toys:Echo", **quick, smoke=True, env_options={"prize": 2})
    for change in ({"prize": 3}, {"api_key": "new"}):
        with pytest.raises(InputError, match="cannot change"):
            drillyard.resume(quick["out"], env_options=change)
