import random

import pytest
from scipy import stats

from drillyard import Episode, Task
from drillyard.records import Reply, Turn
from drillyard.verdict.evaluation import gain, summarize
from drillyard.verdict.intervals import paired_mean, paired_success, wilson
from drillyard.views.words import verdict


def episode(seed, solved, task_id=None):
    turns = (Turn(Reply(""), "", {"reward": solved + seed / 100}),)
    return Episode(Task(seed), task_id=task_id, turns=turns, outcome="solved" if solved else "failed")


@pytest.mark.parametrize(("solved", "count"), [(0, 10), (3, 10), (200, 200), (1, 1)])
def test_wilson_matches_scipy(solved, count):
    expected = stats.binomtest(solved, count).proportion_ci(method="wilson")
    assert wilson([1] * solved + [0] * (count - solved)) == pytest.approx(list(expected))


def test_the_reward_interval_matches_scipy():
    values = [0.1, 0.5, -0.2, 0.9]
    assert paired_mean(values) == pytest.approx(list(stats.ttest_1samp(values, 0).confidence_interval()))


@pytest.mark.parametrize(("up", "down", "count"), [(0.1, 0.1, 200), (0.3, 0.02, 50), (0.7, 0.0, 200)])
def test_the_paired_interval_covers_the_truth(up, down, count):
    rng = random.Random(0)
    intervals = [paired_success(rng.choices([1, -1, 0], [up, down, 1 - up - down], k=count)) for _ in range(2000)]
    assert 0.93 < sum(low <= up - down <= high for low, high in intervals) / 2000 < 0.98


def test_repeats_of_a_task_do_not_narrow_an_interval():
    def played(repeats, solved):
        return [episode(seed, seed % 4 < solved, f"task {seed % 4}") for seed in range(4 * repeats)]

    assert summarize(played(50, 3), True)["interval"] == summarize(played(1, 3), True)["interval"]
    assert gain(played(50, 1), played(50, 3), True)["interval"] == gain(played(1, 1), played(1, 3), True)["interval"]


def test_an_episode_set_aside_is_unsolved_and_has_no_reward():
    figures = summarize([episode(0, True), Episode(Task(1), outcome="unavailable")], True)
    assert (figures["success"], figures["reward"], figures["outcomes"]["unavailable"]) == (0.5, 1.0, 1)


def test_the_verdict_follows_the_interval():
    bad, good = ([episode(seed, solved) for seed in range(20)] for solved in (False, True))
    assert verdict({"gain": gain(bad, good, True)}).startswith("It learned")
    assert verdict({"gain": gain(good, bad, True)}).startswith("It got worse")
    assert verdict({"gain": gain(good, good, True)}).startswith("No clear change")
    assert "reward alone" in verdict({"gain": gain(bad, good, False)})
    assert summarize(good, False)["success"] is None
