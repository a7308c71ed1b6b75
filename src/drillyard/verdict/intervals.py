"""95% intervals. Each value stands for one distinct task."""

import math
import statistics
from collections.abc import Sequence

from scipy.special import stdtrit

Z = statistics.NormalDist().inv_cdf(0.975)


def wilson(shares: Sequence[float]) -> list[float]:
    """For the share of tasks solved."""
    count, share = len(shares), statistics.fmean(shares)
    centre, scale = share + Z**2 / (2 * count), 1 + Z**2 / count
    half = Z * math.sqrt(share * (1 - share) / count + Z**2 / (4 * count**2))
    return [(centre - half) / scale if share > 0 else 0.0, (centre + half) / scale if share < 1 else 1.0]


def paired_success(differences: Sequence[float]) -> list[float]:
    """For a gain in success, after Agresti and Min: half a task is added to each of the four paired outcomes.

    Without them, a few tasks that all agree would give an interval of no width.
    """
    count = len(differences) + 2
    mean = math.fsum(differences) / count
    half = Z * math.sqrt(((math.fsum(value**2 for value in differences) + 1) / count - mean**2) / count)
    return [max(mean - half, -1.0), min(mean + half, 1.0)]


def paired_mean(differences: Sequence[float]) -> list[float] | None:
    """Student's interval for a change in reward or loss. One task gives none."""
    if (count := len(differences)) < 2:
        return None
    mean = statistics.fmean(differences)
    half = float(stdtrit(count - 1, 0.975)) * statistics.stdev(differences) / math.sqrt(count)
    return [mean - half, mean + half]
