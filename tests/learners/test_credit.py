import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from drillyard import Episode, InputError, Task
from drillyard.learners import credit
from drillyard.learners.algorithms import ALGORITHMS, Algorithm
from drillyard.learners.critic import estimate
from drillyard.options import TrainOptions
from drillyard.records import Reply, Turn

RELATIVE = ["grpo", "rloo", "dr_grpo", "dapo", "gspo", "gigpo"]


def episode(*turns, outcome="failed"):
    """A turn is a reward, or an action, an observation and a reward."""
    turns = (turn if isinstance(turn, tuple) else ("", "", turn) for turn in turns)
    return Episode(Task(0), turns=tuple(Turn(Reply(a), seen, {"r": r}) for a, seen, r in turns), outcome=outcome)


def advantages(name, *groups):
    credits = ALGORITHMS[name].credits([[episode(reward) for reward in group] for group in groups])
    return [[turns[0] for turns in group] for group in credits]


@pytest.mark.parametrize("name", RELATIVE)
@given(st.floats(-1e9, 1e9), st.integers(1, 9))
def test_equal_rewards_have_no_advantage_at_all(name, reward, size):
    equal, rounded, unequal, empty = advantages(name, [reward] * size, [0.1 + 0.2, 0.3], [0, 1], [])
    assert (equal, rounded, empty) == ([0.0] * size, [0.0, 0.0], [])
    assert -unequal[0] == unequal[1] > 0


@pytest.mark.parametrize("name", RELATIVE)
@given(st.lists(st.integers(-50, 50), min_size=2).filter(lambda rewards: len(set(rewards)) > 1), st.floats(0.01, 100))
def test_advantages_are_centred_and_free_of_offset(name, rewards, scale):
    (credits,) = advantages(name, rewards)
    factor = scale if name in ("rloo", "dr_grpo") else 1
    assert statistics.fmean(credits) == pytest.approx(0, abs=1e-9)
    moved = advantages(name, [scale * reward + 3 for reward in rewards])[0]
    assert moved == pytest.approx([factor * value for value in credits], abs=1e-6)
    assert credits[rewards.index(max(rewards))] > 0


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("grpo", [-1 / 5, 1 / 5, -7 / 5, 7 / 5]),
        ("rloo", [-2, 2, -14, 14]),
        ("dr_grpo", [-1, 1, -7, 7]),
        ("dapo", [-1, 1, -1, 1]),
    ],
)
def test_worked_examples(name, expected):
    first, second = advantages(name, [0, 2], [1, 15])
    assert first + second == pytest.approx(expected)


def test_turn_credit_compares_only_turns_from_one_state():
    group = [
        episode(("5", "Higher.", 0), ("7", "Right.", 1)),
        episode(("5", "Higher.", 0), ("6", "Higher.", 0)),
        episode(("2", "Higher.", 0), ("7", "Right.", 2)),  # the same observation, but another state
    ]
    # The episodes have 0, -1 and 1. The first turns' returns are 0.5, 0 and 1, and two second turns share a state.
    assert credit.by_state(group, 0.5) == [[0, 0.5], [-1.5, -1.5], [1.5, 1]]


def test_gae_matches_a_worked_example():
    """The errors are 1 + 0.9 * 2 - 1 = 1.8, 0 + 0.9 * 3 - 2 = 0.7 and 5 + 0.9 * 4 - 3 = 5.6."""
    assert credit.gae([1, 0, 5], [1, 2, 3, 4], 0.9, 0.5) == pytest.approx([1.8 + 0.45 * 3.22, 0.7 + 0.45 * 5.6, 5.6])


@given(st.lists(st.tuples(st.floats(-9, 9), st.floats(-9, 9)), min_size=1))
def test_gae_without_smoothing_away_is_the_return_less_the_value(turns):
    rewards, values = zip(*turns, strict=True)
    expected = [sum(rewards[index:]) - value for index, value in enumerate(values)]
    assert credit.gae(rewards, [*values, 0], 1, 1) == pytest.approx(expected, abs=1e-9)


def test_returns_cross_turns_and_bootstrap_only_where_turns_ran_out():
    episodes = [episode(0, 1, outcome="solved"), episode(0, 1, outcome="out_of_turns"), episode(12)]
    found = estimate(episodes, [0.5, 1, 9, 9, 12], [10], TrainOptions(gae_lambda=1))
    assert found.returns == [1, 1, 11, 11, 12]
    errors = [0.5, 0, 2, 2, 0]
    assert found.advantages == pytest.approx([(error - 0.9) / statistics.pstdev(errors) for error in errors])
    assert found.explained_variance == pytest.approx(
        1 - statistics.pvariance(errors) / statistics.pvariance(found.returns)
    )


def test_running_out_of_turns_is_never_worth_more_than_the_best_that_was_earned():
    episodes = [episode(1, outcome="solved"), episode(0, outcome="out_of_turns")]
    assert estimate(episodes, [0, 0], [50], TrainOptions(discount=0.9)).returns == [1, 0.9]


@pytest.mark.parametrize("result", [None, [1], [1, float("nan")], [1, [1, 2]], ["1", "2"]])
def test_a_rule_that_gives_the_wrong_thing_is_refused(result):
    with pytest.raises(InputError, match="a finite number for each episode"):
        Algorithm(lambda group: result).credits([[episode(0), episode(1)]])
