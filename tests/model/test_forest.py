from hypothesis import given
from hypothesis import strategies as st

from drillyard.model.forest import Forest, split

rows = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=10)


def prefixes(sequences):
    return {tuple(sequence[: end + 1]) for sequence in sequences for end in range(len(sequence))}


@given(rows)
def test_each_distinct_prefix_is_one_node(sequences):
    forest = Forest()
    branches = [forest.grow(sequence) for sequence in sequences]
    assert len(forest) == sum(map(len, branches)) == len(prefixes(sequences))
    assert [[forest.tokens[node] for node in branch.path] for branch in branches] == sequences


@given(rows, rows)
def test_missing_counts_what_growing_would_add(old, new):
    forest = Forest()
    for sequence in old:
        forest.grow(sequence)
    assert forest.missing(new) == len(prefixes(new) - prefixes(old))


@given(rows, st.integers(1, 20))
def test_a_split_keeps_every_row_and_the_budget(sequences, budget):
    parts = split(sequences, budget)
    assert sorted(index for part in parts for index in part) == list(range(len(sequences)))
    assert all(len(part) == 1 or len(prefixes(sequences[index] for index in part)) <= budget for part in parts)


@given(rows, rows)
def test_a_pruned_forest_has_just_the_known_starts(there, wanted):
    forest = Forest()
    for row in there:
        forest.grow(row)
    pruned, origins = forest.pruned(wanted)
    assert len(pruned) == len(prefixes(there) & prefixes(wanted))
    for row in wanted:
        assert [origins[node] for node in pruned.known(row)] == forest.known(row)
