import random

import numpy as np
import pytest
from toys import GUESS, Echo

import drillyard
from drillyard import InputError
from drillyard.cli.main import main
from drillyard.verdict.intervals import paired_mean, paired_success, wilson

SHAPES = [(200, 1, 1), (30, 1, 1), (50, 4, 0.01), (50, 4, 1), (20, 10, 1), (40, 8, 20), (10, 20, 2)]
TRIALS = 1500


@pytest.mark.parametrize(("tasks", "repeats", "alike"), SHAPES)
def test_intervals_cover_the_truth_also_where_tasks_repeat(tasks, repeats, alike):
    """A task's chance is drawn from a beta distribution. The smaller `alike`, the more tasks differ."""
    rng = np.random.default_rng(0)
    chances = rng.beta(2 * alike, 3 * alike, (TRIALS, tasks))
    first, second = (rng.binomial(repeats, own) / repeats for own in (chances, chances + 0.25 * (1 - chances)))
    changes = (second - first).tolist()
    for truth, intervals in [
        (0.4, [wilson(shares, tasks * repeats) for shares in first.tolist()]),
        (0.15, list(map(paired_success, changes))),
        (0.15, list(map(paired_mean, changes))),
    ]:
        assert 0.925 < sum(low <= truth <= high for low, high in intervals) / TRIALS < 0.975


def test_a_policy_is_not_better_than_itself(model):
    change = drillyard.evaluate(GUESS, model, model, temperature=1, episodes=30)["difference"]
    assert (change["success"], change["better"], change["more_episodes"]) == (0, None, None)
    one, other = random.Random(1), random.Random(2)
    sides = (lambda messages: one.choice("123"), lambda messages: other.choice("123"))
    calls = [drillyard.evaluate(Echo, *sides, episodes=30, seed=seed)["difference"]["better"] for seed in range(40)]
    assert calls.count(None) >= 35


def test_a_difference_comes_by_level_and_kind_and_an_unclear_one_says_what_it_needs(tmp_path, capsys):
    def shy(messages):
        return messages[-1]["content"].replace("3", "1")

    change = drillyard.evaluate(Echo, "expert", shy, episodes=60, out=tmp_path / "run")["difference"]
    assert change["better"] == "policy" and change["kinds"]["digit 3"]["success"] == 1
    assert 0 < change["levels"]["1"]["success"] < change["levels"]["2"]["success"]
    few = drillyard.evaluate(Echo, "expert", shy, episodes=10, level=1)["difference"]
    assert not few["better"] and few["more_episodes"]
    assert drillyard.evaluate(Echo, "expert", shy, episodes=10 + few["more_episodes"], level=1)["difference"]["better"]
    assert main(["eval", "toys:Echo", "--policy=random", "--against=expert", "--pass-at=3", "--episodes=40"]) == 0
    assert "The policy is worse" in (shown := capsys.readouterr().out) and shown.count("pass@3") == 3


def test_pass_at_k():
    figures = drillyard.evaluate(Echo, "random", level=1, pass_at=3, episodes=150)
    assert (figures["episodes"], figures["tasks"]) == (450, 150)
    assert figures["pass_at"]["interval"][0] < 1 - (2 / 3) ** 9 < figures["pass_at"]["interval"][1]
    with pytest.raises(InputError, match="every try is the same"):
        drillyard.evaluate(Echo, "random", pass_at=3, temperature=0)
