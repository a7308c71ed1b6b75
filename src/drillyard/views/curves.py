"""A run's curve.png."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from drillyard.runs.files import replacing
from drillyard.views.words import Figures

WINDOW = 50  # episodes in the rolling mean


def write_loss_curve(folder: Path, report: Figures, metrics: Sequence[Figures]) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot([line["step"] for line in metrics], [line["loss"] for line in metrics], label="training")
    if lines := [line for line in metrics if "validation" in line]:
        axes.plot([line["step"] for line in lines], [line["validation"]["loss"] for line in lines], label="validation")
    if report["after"]:
        steps = [0, (report["best"] or {"step": report["steps"]})["step"]]
        axes.plot(steps, [report[key]["loss"] for key in ("before", "after")], "o", label="held out")
    axes.set(title="loss")
    _save(folder, figure)


def write_curves(folder: Path, report: Figures, metrics: Sequence[Figures], rewards: Sequence[float | None]) -> None:
    """`rewards` are those of the training episodes."""
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    *by_step, by_episode = figure.subplots(1, 3)
    lines = [line for line in metrics if line["phase"] == "reward"]
    steps = {"before": 0, "warm": report["warm_start"], "after": report["warm_start"] + report["steps"]}
    for axes, key in zip(by_step, ("success", "reward"), strict=True):
        axes.plot([line["step"] for line in lines], [line[key] for line in lines], label="training, sampled")
        held = {step: report[phase][key] for phase, step in steps.items() if report.get(phase)}
        axes.plot(list(held), list(held.values()), "o", label="held out, greedy")
        axes.set(title=key)
    numbers = [number for number, reward in enumerate(rewards, 1) if reward is not None]
    values = np.array([reward for reward in rewards if reward is not None], float)
    sums, ends = np.concatenate([[0], values.cumsum()]), np.arange(1, len(values) + 1)
    by_episode.plot(numbers, values, ".", markersize=2, alpha=0.3, label="each")
    by_episode.plot(
        numbers, (sums[ends] - sums[(ends - WINDOW).clip(0)]) / ends.clip(max=WINDOW), label=f"mean of {WINDOW}"
    )
    by_episode.set(xlabel="episode", title="reward")
    _save(folder, figure)


def _save(folder: Path, figure: Figure) -> None:
    for axes in figure.axes:
        axes.set(xlabel=axes.get_xlabel() or "step")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize="small")
    with replacing(folder / "curve.png") as draft:
        figure.savefig(draft, dpi=120)
