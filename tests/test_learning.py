"""Runs on real weights. The long ones are marked `full`; their time and memory are in docs/measurements.md."""

import pytest
from toys import GUESS

import drillyard

SEEDS = [0, 1, 2]


def test_a_short_run_raises_held_out_success(tmp_path):
    sizes = {"warm_start": 6, "steps": 2, "tasks_per_step": 4, "group_size": 4, "eval_episodes": 28}
    report = drillyard.train("devops", level=1, split="validation", out=tmp_path, **sizes)
    assert report["gain"]["interval"][0] > 0


@pytest.mark.full
@pytest.mark.parametrize("seed", SEEDS)
def test_devops_with_its_defaults(tmp_path, seed):
    report = drillyard.train("devops", seed=seed, out=tmp_path)
    assert report["after"]["levels"]["1"]["success"] >= 0.9
    assert report["after"]["success"] >= 0.7
    assert report["without_pattern"]["success"] >= report["after"]["success"] - 0.1
    assert report["gain_after_warm"]["interval"][0] > 0


@pytest.mark.full
@pytest.mark.parametrize("seed", SEEDS)
def test_devops_from_reward_alone(tmp_path, seed):
    report = drillyard.train("devops", warm_start=0, seed=seed, out=tmp_path)
    assert report["after"]["levels"]["1"]["success"] - report["before"]["levels"]["1"]["success"] >= 0.5


@pytest.mark.full
def test_guess_with_no_options(tmp_path):
    assert drillyard.train(GUESS, out=tmp_path)["gain"]["interval"][0] > 0
