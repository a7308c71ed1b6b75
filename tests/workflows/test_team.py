"""Real processes under torchrun, on loopback."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from toys import ROOT, Echo, role_rows, write_rows

import drillyard
from drillyard import team
from drillyard.runs.folder import Run

# One step of SGD moves the weights by the gradient itself.
PLAIN = {
    "optimizer": "sgd",
    "learning_rate": 0.1,
    "warmup": 0,
    "max_grad_norm": 0,
    "precision": "float32",
    "lora_rank": 2,
}


def torchrun(processes, *arguments, **variables):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={processes}",
    ]
    variables = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "GLOO_SOCKET_IFNAME": "lo"} | variables
    command = [*launcher, "-m", "drillyard", *map(str, arguments)]
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=200)


def flags(options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def assert_same_weights(one, other):
    first, second = (load_file(run / "adapter/adapter_model.safetensors") for run in (one, other))
    moved, again = (torch.cat([own[name].flatten() for name in first if "lora_B" in name]) for own in (first, second))
    assert (moved - again).norm() < 1e-4 * moved.norm()


@pytest.mark.parametrize(
    "more",
    [
        {"tasks_per_step": 3, "algorithm": "ppo", "eval_every": 1},
        {"tasks_per_step": 1, "group_size": 6, "warm_episodes": 1},
    ],
    ids=["ppo", "a rank with nothing to do"],
)
def test_two_processes_give_the_episodes_and_the_gradient_of_one(more, quick, tmp_path):
    options = quick | PLAIN | {"steps": 2, "warm_start": 1} | more
    alone = drillyard.train(Echo, **options)
    ended = torchrun(2, "train", "toys:Echo", *flags(options | {"out": tmp_path / "two"}), "--json")
    assert ended.returncode == 0, ended.stderr
    assert json.loads(ended.stdout)["after"] == alone["after"] and ended.stderr.count("step 2/3") == 1
    assert Run(tmp_path / "two").store().get("reward", 2) == Run(quick["out"]).store().get("reward", 2)
    norms = [[line["grad_norm"] for line in Run(run).metrics()] for run in (quick["out"], tmp_path / "two")]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4) and any(norms[0][1:])
    assert_same_weights(quick["out"], tmp_path / "two")


def test_sft_too(model, tmp_path):
    data, options = write_rows(tmp_path / "rows.jsonl", role_rows()), PLAIN | {"model": model, "steps": 2}
    alone = drillyard.sft(data, **options, out=tmp_path / "one")
    ended = torchrun(2, "sft", data, *flags(options), f"--out={tmp_path}/two", "--json")
    assert json.loads(ended.stdout)["after"]["loss"] == pytest.approx(alone["after"]["loss"]), ended.stderr
    assert_same_weights(tmp_path / "one", tmp_path / "two")


def test_a_killed_run_ends_and_resumes_with_another_number_of_processes(quick, tmp_path):
    options = quick | PLAIN | {"warm_start": 0, "save_every": 1, "steps": 8}
    drillyard.train(Echo, **options)
    ended = torchrun(2, "train", "toys:Doomed", *flags(options | {"out": tmp_path / "cut"}), DOOM="30:SIGKILL")
    assert ended.returncode and 0 < len(Run(tmp_path / "cut").metrics()) < 8
    drillyard.resume(tmp_path / "cut")
    assert_same_weights(quick["out"], tmp_path / "cut")


def test_shares_are_whole_in_order_and_even_by_cost():
    def shares(count, *arguments):
        found = []
        for rank in range(count):
            with team._PLACE.set((rank, count)):
                found.append("".join(team.share(*arguments)))
        return found

    assert shares(3, "abcdef") == ["ab", "cd", "ef"] and shares(2, "abcd", [9, 3, 3, 3]) == ["a", "bcd"]
    assert "".join(shares(5, "ab")) == "ab" and shares(2, "") == ["", ""]
