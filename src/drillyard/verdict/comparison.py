"""Two policies on the same tasks, and several tries at each task."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

from drillyard.records import Episode
from drillyard.verdict.evaluation import Figures, differences, gain, grouped
from drillyard.verdict.intervals import Z

POWER = NormalDist().inv_cdf(0.8)


def difference(ours: Sequence[Episode], theirs: Sequence[Episode], knows_success: bool) -> Figures:
    """Ours less theirs: in all, by level and by kind."""
    pairs = list(zip(theirs, ours, strict=True))
    levels = grouped(pairs, lambda pair: pair[1].task.level)
    kinds = grouped(pairs, lambda pair: pair[1].kind or pair[0].kind or "")

    def part(own: Sequence[tuple[Episode, Episode]]) -> Figures:
        return gain([pair[0] for pair in own], [pair[1] for pair in own], knows_success)

    whole, values = part(pairs), differences(theirs, ours)[not knows_success]
    low, high = whole["interval"] or whole["reward_interval"] or (0, 0)
    return whole | {
        "levels": {str(level): part(levels[level]) for level in sorted(levels)},
        "kinds": {kind: part(kinds[kind]) for kind in sorted(kinds) if kind},
        "better": "policy" if low > 0 else "against" if high < 0 else None,
        "more_episodes": _more_episodes(values, len(pairs)) if low <= 0 <= high else 0,
    }


def best_of(episodes: Sequence[Episode]) -> list[Episode]:
    """For each task, a solved episode if there is one. The success of these is pass@k."""
    return [max(tries, key=lambda one: one.solved) for tries in grouped(episodes, lambda one: one.task.key).values()]


def _more_episodes(values: Sequence[float], episodes: int) -> int | None:
    """On new tasks, to have an 80% chance of a clear result if the difference is as it seems. None where it seems 0."""
    if len(values) < 2 or math.isclose(fmean(values), 0, abs_tol=1e-12):
        return None
    tasks = max(((Z + POWER) * stdev(values) / fmean(values)) ** 2, 1.25 * len(values))
    return math.ceil(episodes * (tasks / len(values) - 1))
