"""One run on two network namespaces that the test makes, joined by a virtual cable. It needs root and `ip`."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack

import psutil
import pytest
from toys import ROOT, Echo

import drillyard
from drillyard.runs.folder import Run

SIZES = {"steps": 60, "warm_start": 0, "tasks_per_step": 4, "eval_episodes": 8, "save_every": 2, "precision": "float32"}


@pytest.fixture
def machines():
    names = [f"drillyard-{os.getpid()}-{side}" for side in "ab"]
    with ExitStack() as stack:
        for name in names:
            subprocess.run(["ip", "netns", "add", name], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", name])
        commands = [f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}"]
        for number, name in enumerate(names, 1):
            commands += [
                f"-n {name} {part}"
                for part in (f"addr add 192.0.2.{number}/24 dev wire", "link set wire up", "link set lo up")
            ]
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield names


def start(machines, folder, *arguments):
    """Each works in a folder of its own, so only the first has the run."""
    variables = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1"}
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=192.0.2.1"]
    nodes = []
    for rank, name in enumerate(machines):
        (home := folder / str(rank)).mkdir(exist_ok=True)
        command = ["ip", "netns", "exec", name, *launcher, f"--node-rank={rank}", "-m", "drillyard", *arguments]
        with (home / "log").open("w") as log:
            nodes.append(subprocess.Popen(command, cwd=home, env=variables, stderr=log))
    return nodes


def test_a_run_survives_a_killed_rank_by_resuming(machines, model, tmp_path):
    flags, run = [f"--{name.replace('_', '-')}={value}" for name, value in SIZES.items()], tmp_path / "0/run"
    first, second = start(machines, tmp_path, "train", "toys:Echo", f"--model={model}", "--out=run", *flags)
    while first.poll() is None and not any(run.glob("checkpoints/step-*")):
        time.sleep(0.02)
    psutil.Process(second.pid).children()[0].kill()
    assert first.wait(30) and second.wait(30) and "Another process has stopped" in (tmp_path / "0/log").read_text()
    assert not Run(run).report()

    assert [node.wait(200) for node in start(machines, tmp_path, "resume", "run")] == [0, 0]
    alone = drillyard.train(Echo, model=model, **SIZES, out=tmp_path / "alone")
    assert [line["step"] for line in Run(run).metrics()] == list(range(1, 61)) and not (tmp_path / "1/run").exists()
    assert Run(run).report()["training"]["episodes"] == alone["training"]["episodes"]
    assert Run(run).store().get("reward", 8) == Run(tmp_path / "alone").store().get("reward", 8)
