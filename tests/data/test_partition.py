from collections import Counter
from typing import NamedTuple

from hypothesis import given
from hypothesis import strategies as st

from drillyard.data.partition import epoch_order, hold_out, quotas


class Row(NamedTuple):
    agent: str
    prompt: str


ROWS = [
    Row(agent, f"{agent} {number}") for agent, count in {"a": 100, "b": 30, "c": 2}.items() for number in range(count)
]


@given(st.lists(st.builds(Row, st.sampled_from("abc"), st.integers(0, 30).map(str)), min_size=1), st.integers(0, 9))
def test_the_sides_share_no_prompt_and_every_agent_trains(rows, seed):
    train, test = hold_out(rows, [], 0.2, 100, str(seed))
    assert Counter(train + test) == Counter(rows)
    assert not {row.prompt for row in train} & {row.prompt for row in test}
    assert {row.agent for row in train} == {row.agent for row in rows}
    assert sorted(hold_out(rows[::-1], [], 0.2, 100, str(seed))[1]) == sorted(test)
    for agent in {row.agent for row in rows} - {row.agent for row in test}:  # only where it could not be otherwise
        for prompt in {row.prompt for row in rows if row.agent == agent}:
            assert {row.agent for row in train if row.prompt != prompt} != {row.agent for row in rows}


def test_the_split_is_seeded_capped_and_covers_agents_that_a_test_file_lacks():
    test = hold_out(ROWS, [], 0.1, 8, "0")[1]
    assert Counter(row.agent for row in test) == {"a": 8, "b": 3, "c": 1}
    assert test != hold_out(ROWS, [], 0.1, 8, "1")[1]
    assert {row.agent for row in hold_out(ROWS, [Row("a", "given")], 0.1, 8, "0")[1]} == {"b", "c"}


def test_balance_repeats_small_agents_and_a_cap_goes_round_the_large():
    assert quotas(ROWS, False, None) == {"a": 100, "b": 30, "c": 2}
    assert quotas(ROWS, True, None) == {"a": 100, "b": 100, "c": 100}
    assert quotas(ROWS, False, 50) == {"a": 50, "b": 30, "c": 2}
    first, second = (epoch_order(ROWS, quotas(ROWS, True, 50), 0, epoch) for epoch in (0, 1))
    assert Counter(row.agent for row in first) == {"a": 50, "b": 50, "c": 50}
    assert set(first + second) == set(ROWS)
    assert len({row.agent for row in first[:16]}) == 3
