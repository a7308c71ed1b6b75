"""Credit rules: from the episodes of one task to an advantage for each episode, or for each of its turns."""

import math
import statistics
from collections.abc import Callable, Sequence
from itertools import accumulate

from drillyard.records import Episode, Group

Rule = Callable[[Group], Sequence[float | Sequence[float]]]
Credits = list[list[list[float]]]  # by group, episode and turn


def group_mean(group: Group) -> list[float]:
    return centred([episode.reward for episode in group])


def leave_one_out(group: Group) -> list[float]:
    """Each reward less the mean of the others."""
    return [value * len(group) / max(len(group) - 1, 1) for value in group_mean(group)]


def standardised(group: Group) -> list[float]:
    values = group_mean(group)
    return [value / statistics.pstdev(values) if value else 0.0 for value in values]


def solved(group: Group) -> list[float]:
    return [float(episode.solved) for episode in group]


def by_state(group: Group, discount: float = 1.0) -> list[list[float]]:
    """The episode's advantage, plus that of the turn's return among the turns that were taken from the same state.

    The paper takes the last observation for the state, but "Higher." follows many. Here it is all that has been done
    and seen, in any order, with the last observation.
    """
    credits = [[value] * len(episode.turns) for episode, value in zip(group, group_mean(group), strict=True)]
    states: dict[object, list[tuple[list[float], int, float]]] = {}
    for episode, own in zip(group, credits, strict=True):
        seen = [("", repr(episode.opening)), *((turn.reply.text, repr(turn.observation)) for turn in episode.turns)]
        for index, value in enumerate(discounted(turn_rewards(episode), discount)):
            states.setdefault((frozenset(seen[: index + 1]), seen[index][1]), []).append((own, index, value))
    for turns in states.values():
        for (own, index, _), value in zip(turns, centred([value for _, _, value in turns]), strict=True):
            own[index] += value
    return credits


def gae(rewards: Sequence[float], values: Sequence[float], discount: float, smoothing: float) -> list[float]:
    """Generalised advantage estimation over turns. `values` has one more: that of what follows the last turn."""
    steps = zip(rewards, values[:-1], values[1:], strict=True)
    return discounted(
        [reward + discount * following - value for reward, value, following in steps], discount * smoothing
    )


def scaled(credits: Credits) -> Credits:
    """Over the spread of the whole step. A group's own would make a trifle count for as much as solving the task."""
    lively = (group for group in credits if any(map(any, group)))
    squares = [statistics.fmean(value**2 for value in turns) for group in lively for turns in group]
    spread = math.sqrt(statistics.fmean(squares or [1.0]))
    return [[[value / spread for value in turns] for turns in group] for group in credits]


def centred(values: Sequence[float]) -> list[float]:
    """Values that differ by rounding alone are equal, and give exactly 0."""
    if not values or math.isclose(min(values), max(values), rel_tol=1e-9, abs_tol=1e-12):
        return [0.0] * len(values)
    mean = statistics.fmean(values)
    return [value - mean for value in values]


def turn_rewards(episode: Episode) -> list[float]:
    return [math.fsum(turn.rewards.values()) for turn in episode.turns]


def discounted(values: Sequence[float], factor: float) -> list[float]:
    return list(accumulate(reversed(values), lambda later, value: value + factor * later))[::-1]
