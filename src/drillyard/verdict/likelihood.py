"""From a model's predictions on held-out rows to the figures of a report."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from drillyard.verdict.evaluation import Figures, grouped
from drillyard.verdict.intervals import paired_mean


class Mark(NamedTuple):
    """One row's result."""

    agent: str
    prompt: str
    targets: int
    loss: float  # summed over the targets
    hits: int  # targets that were the likeliest token


def summarize(marks: Sequence[Mark]) -> Figures:
    """Loss and accuracy over target tokens, in all and for each agent."""

    def figures(part: Sequence[Mark]) -> Figures:
        targets = sum(mark.targets for mark in part)
        loss, hits = sum(mark.loss for mark in part), sum(mark.hits for mark in part)
        finite = loss / targets if math.isfinite(loss) else None
        return {"rows": len(part), "targets": targets, "loss": finite, "accuracy": hits / targets}

    return _by_agent(marks, figures, lambda mark: mark.agent)


def change(first: Sequence[Mark], second: Sequence[Mark]) -> Figures:
    """How the loss of the same rows moved. Each distinct prompt weighs the same here, and is paired with itself."""

    def figures(pairs: Sequence[tuple[Mark, Mark]]) -> Figures:
        prompts = grouped(pairs, lambda pair: pair[0].prompt).values()
        changes = [fmean((new.loss - old.loss) / old.targets for old, new in rows) for rows in prompts]
        if not all(map(math.isfinite, changes)):
            return {"loss": None, "interval": None}
        return {"loss": fmean(changes), "interval": paired_mean(changes)}

    return _by_agent(list(zip(first, second, strict=True)), figures, lambda pair: pair[0].agent)


def _by_agent(
    items: Sequence[Any], figures: Callable[[Sequence[Any]], Figures], agent: Callable[[Any], str]
) -> Figures:
    agents = grouped(items, agent)
    return figures(items) | {"agents": {name: figures(agents[name]) for name in sorted(agents)}}
