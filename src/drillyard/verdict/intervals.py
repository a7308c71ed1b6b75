"""95% intervals. Each value stands for one distinct task."""

import math
import statistics
from collections.abc import Sequence

from scipy.special import stdtrit

Z = statistics.NormalDist().inv_cdf(0.975)


def wilson(shares: Sequence[float], episodes: int = 0) -> list[float]:
    """For the share of tasks solved.

    A task that was played several times counts for more than one as far as the shares' spread allows, after Korn and
    Graubard. Repeats that always agree add nothing.
    """
    count, share = float(len(shares)), statistics.fmean(shares)
    if episodes > count > 1 and 0 < share < 1:
        variance = statistics.variance(map(float, shares)) * (_student(len(shares)) / Z) ** 2
        count = min(max(count * share * (1 - share) / variance, count), episodes) if variance else episodes
    centre, scale = share + Z**2 / (2 * count), 1 + Z**2 / count
    half = Z * math.sqrt(share * (1 - share) / count + Z**2 / (4 * count**2))
    return [(centre - half) / scale if share > 0 else 0.0, (centre + half) / scale if share < 1 else 1.0]


def paired_success(differences: Sequence[float]) -> list[float]:
    """For a gain in success, after Agresti and Min: half a task is added to each of the four paired outcomes.

    Without them, a few tasks that all agree would give an interval of no width. Where tasks repeat, differences
    are fractions, and what is added shrinks with the largest of them.
    """
    added = max(value**2 for value in differences) or 1.0
    count = len(differences) + 2 * added
    mean = math.fsum(differences) / count
    half = Z * math.sqrt(((math.fsum(value**2 for value in differences) + added) / count - mean**2) / count)
    return [max(mean - half, -1.0), min(mean + half, 1.0)]


def paired_mean(differences: Sequence[float]) -> list[float] | None:
    """Student's interval for a change in reward or loss. One task gives none."""
    if (count := len(differences)) < 2:
        return None
    mean = statistics.fmean(differences)
    half = _student(count) * statistics.stdev(differences) / math.sqrt(count)
    return [mean - half, mean + half]


def _student(count: int) -> float:
    return float(stdtrit(count - 1, 0.975))
