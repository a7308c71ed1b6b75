"""A run's curve.png and report.html."""

import base64
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from drillyard.records import Episode
from drillyard.report import tuning, words
from drillyard.report.transcript import printable, transcript
from drillyard.runs.files import replacing, write_text

log = logging.getLogger(__name__)
WINDOW = 50  # episodes in the rolling mean


def write_views(
    folder: Path, report: Mapping[str, Any], metrics: Sequence[Mapping[str, Any]], rewards: Sequence[float | None]
) -> None:
    """`rewards` are those of the training episodes."""
    phases = {label: report[phase] for phase, label in words.PHASES.items() if report.get(phase)}
    _write(folder, "train.html", _curves(report, metrics, rewards), report=report, phases=phases, words=words)


def write_tuning_views(folder: Path, report: Mapping[str, Any], metrics: Sequence[Mapping[str, Any]]) -> None:
    _write(folder, "sft.html", _loss_curve(report, metrics), report=report, words=tuning)


def write_transcripts(folder: Path, episodes: Mapping[int, Episode | None]) -> None:
    """Each with the last `info` that the environment gave, which may hold what the agent was not shown."""
    for number, episode in episodes.items():
        if not episode:
            log.warning("The run ended before episode %d, so there is no transcript of it.", number)
            continue
        info = next((turn.info for turn in reversed(episode.turns) if turn.info), {})
        lines = [
            transcript(episode),
            *(printable(f"{key}: {json.dumps(value, ensure_ascii=False)}") for key, value in info.items()),
        ]
        (folder / "transcripts").mkdir(exist_ok=True)
        write_text(folder / "transcripts" / f"episode-{number}.txt", "\n".join(lines) + "\n")


def _write(folder: Path, page: str, figure: Figure, **values: Any) -> None:
    for axes in figure.axes:
        axes.set(xlabel=axes.get_xlabel() or "step")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize="small")
    with replacing(folder / "curve.png") as draft:
        figure.savefig(draft, dpi=120)
    template = Environment(loader=PackageLoader(__package__), autoescape=True).get_template(page)
    curve = base64.b64encode((folder / "curve.png").read_bytes()).decode()
    write_text(folder / "report.html", template.render(curve=curve, **values))


def _loss_curve(report: Mapping[str, Any], metrics: Sequence[Mapping[str, Any]]) -> Figure:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot([line["step"] for line in metrics], [line["loss"] for line in metrics], label="training")
    if lines := [line for line in metrics if "validation" in line]:
        axes.plot([line["step"] for line in lines], [line["validation"]["loss"] for line in lines], label="validation")
    if report["after"]:
        steps = [0, (report["best"] or {"step": report["steps"]})["step"]]
        axes.plot(steps, [report[key]["loss"] for key in ("before", "after")], "o", label="held out")
    axes.set(title="loss")
    return figure


def _curves(report: Mapping[str, Any], metrics: Sequence[Mapping[str, Any]], rewards: Sequence[float | None]) -> Figure:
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
    return figure
