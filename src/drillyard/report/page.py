"""A run's curve.png and report.html."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from drillyard.report import tuning, words
from drillyard.runs.files import replacing, write_text


def write_views(folder: Path, report: Mapping[str, Any], metrics: Sequence[Mapping[str, Any]]) -> None:
    phases = {label: report[phase] for phase, label in words.PHASES.items() if report.get(phase)}
    _write(folder, "train.html", _curves(report, metrics), report=report, phases=phases, words=words)


def write_tuning_views(folder: Path, report: Mapping[str, Any], metrics: Sequence[Mapping[str, Any]]) -> None:
    _write(folder, "sft.html", _loss_curve(report, metrics), report=report, words=tuning)


def _write(folder: Path, page: str, figure: Figure, **values: Any) -> None:
    for axes in figure.axes:
        axes.set(xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[-1].legend(frameon=False)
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


def _curves(report: Mapping[str, Any], metrics: Sequence[Mapping[str, Any]]) -> Figure:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    lines = [line for line in metrics if line["phase"] == "reward"]
    steps = {"before": 0, "warm": report["warm_start"], "after": report["warm_start"] + report["steps"]}
    for axes, key in zip(figure.subplots(1, 2), ("success", "reward"), strict=True):
        axes.plot([line["step"] for line in lines], [line[key] for line in lines], label="training, sampled")
        held = {step: report[phase][key] for phase, step in steps.items() if report.get(phase)}
        axes.plot(list(held), list(held.values()), "o", label="held out, greedy")
        axes.set(title=key)
    return figure
