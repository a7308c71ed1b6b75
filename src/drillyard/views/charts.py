"""A page's curves, laid out for SVG. Drawing them there lets them follow the reader's light or dark theme."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from matplotlib.ticker import MaxNLocator

from drillyard.views.words import Figures

Point = tuple[float, float]
Curve = tuple[str, str, list[Point], bool]  # the chart's title, the label, the points, and whether they are dots
LEFT, RIGHT, TOP, BOTTOM = 44, 350, 8, 158  # of the plot, in a picture of 360 by 180
POINTS, MOST_SERIES = 200, 8
SIMPLE = {"loss": "Loss", "kl": "KL from the reference", "entropy": "Entropy", "grad_norm": "Gradient norm"}
SIMPLE |= {"explained_variance": "Explained variance", "equal_groups": "Groups with equal rewards"}
SIMPLE |= {"learning_rate": "Learning rate", "remembered": "Episodes remembered", "seconds": "Seconds a step"}


class Series(NamedTuple):
    label: str
    colour: int
    points: Sequence[Point]
    held_out: bool = False  # drawn as dots


@dataclass(frozen=True)
class Chart:
    title: str
    series: list[Series]  # in the picture's coordinates
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def charts(runs: Sequence[tuple[str, Sequence[Figures], Mapping[str, Sequence[Point]]]]) -> list[Chart]:
    """Each run has a name, its metrics, and held-out points by measure. Several runs share each chart."""
    found: dict[str, list[Series]] = {}
    for number, (name, lines, held) in enumerate(runs):
        for title, label, points, held_out in _curves(lines, held, len(runs) > 1):
            own = found.setdefault(title, [])
            shown = ", ".join(filter(None, [name * (len(runs) > 1), label]))
            own.append(Series(shown, number if len(runs) > 1 else len(own), points, held_out))
    laid = (_laid_out(title, [each for each in series if each.points]) for title, series in found.items())
    return [chart for chart in laid if chart]


def _curves(lines: Sequence[Figures], held: Mapping[str, Sequence[Point]], apart: bool) -> Iterator[Curve]:
    """With `apart`, each column and level has a chart of its own."""
    rewarded = [line for line in lines if line.get("phase") != "imitation"]
    for key, title in {"success": "Success", "reward": "Reward", **SIMPLE}.items():
        label = "training" if key in held and not apart else ""
        yield title, label, _points(lines if key == "loss" else rewarded, key), False
        if validated := _points(lines, key, "validation"):
            yield title, "validation", validated, apart
        if key in held:
            yield title, "held out", list(held[key]), True
        if key == "reward":
            yield from _parts(rewarded, "columns", "Reward by column", "", apart)
            yield from _parts(rewarded, "levels", "Success by level", "level ", apart)


def _parts(lines: Sequence[Figures], part: str, title: str, prefix: str, apart: bool) -> Iterator[Curve]:
    names = list(dict.fromkeys(name for line in lines for name in line.get(part, ())))
    for name in names[:MOST_SERIES] if len(names) > 1 else ():
        points = _points(lines, name, part)
        yield (f"{title}: {prefix}{name}", "", points, False) if apart else (title, prefix + name, points, False)


def _points(lines: Sequence[Figures], key: str, part: str | None = None) -> list[Point]:
    """A long run's neighbouring steps are averaged."""
    values = ((line["step"], (line.get(part, {}) if part else line).get(key)) for line in lines)
    points = [(x, y) for x, y in values if isinstance(y, int | float) and math.isfinite(y)]
    count = min(len(points), POINTS)
    spans = pairwise(len(points) * index // count for index in range(count + 1)) if points else ()
    return [(fmean(x for x, _ in points[start:end]), fmean(y for _, y in points[start:end])) for start, end in spans]


def _laid_out(title: str, series: Sequence[Series]) -> Chart | None:
    if not series:
        return None
    xs, ys = zip(*(point for each in series for point in each.points), strict=True)
    share = title.startswith(("Success", "Groups"))
    low, high = (0, 1) if share else (min(*ys, 0), max(*ys, 0) if any(ys) else 1)
    levels, last = MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]).tick_values(low, high), max(*xs, 1)

    def place(x: float, y: float) -> Point:
        height = (y - levels[0]) / (levels[-1] - levels[0])
        return round(LEFT + (RIGHT - LEFT) * x / last, 1), round(BOTTOM - (BOTTOM - TOP) * height, 1)

    steps = [x for x in MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]).tick_values(0, last) if 0 <= x <= last]
    return Chart(
        title,
        [each._replace(points=[place(*point) for point in each.points]) for each in series],
        [(place(x, 0)[0], f"{x:,.0f}") for x in steps],
        [(place(0, y)[1], f"{y:.0%}" if share else f"{y:.4g}") for y in levels],
    )
