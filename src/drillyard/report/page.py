"""A run's curve.png and report.html."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from drillyard.report import words
from drillyard.runs.files import replacing, write_text


def write_views(folder: Path, report: Mapping[str, Any], metrics: Sequence[Mapping[str, Any]]) -> None:
    with replacing(folder / "curve.png") as draft:
        _curves(report, metrics).savefig(draft, dpi=120)
    template = Environment(loader=PackageLoader(__package__, "."), autoescape=True).get_template("page.html")
    curve = base64.b64encode((folder / "curve.png").read_bytes()).decode()
    phases = {label: report[phase] for phase, label in words.PHASES.items() if report.get(phase)}
    write_text(folder / "report.html", template.render(report=report, phases=phases, words=words, curve=curve))


def _curves(report: Mapping[str, Any], metrics: Sequence[Mapping[str, Any]]) -> Figure:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    lines = [line for line in metrics if line["phase"] == "reward"]
    steps = {"before": 0, "warm": report["warm_start"], "after": report["warm_start"] + report["steps"]}
    for axes, key in zip(figure.subplots(1, 2), ("success", "reward"), strict=True):
        axes.plot([line["step"] for line in lines], [line[key] for line in lines], label="training, sampled")
        held = {step: report[phase][key] for phase, step in steps.items() if report.get(phase)}
        axes.plot(list(held), list(held.values()), "o", label="held out, greedy")
        axes.set(xlabel="step", title=key)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure
