"""report.html: one file that needs nothing else, for one run or several."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from drillyard.views import findings, tuning, words
from drillyard.views.browser import Browser, as_json
from drillyard.views.charts import Point, charts
from drillyard.views.transcript import printable
from drillyard.views.tuning import Table
from drillyard.views.words import Figures

MARK = '<meta name="generator" content="drillyard">'


@dataclass(frozen=True)
class Subject:
    """A run as the page sees it. The report of one that is not finished has only what is known so far."""

    path: str
    verb: str
    config: Figures
    lines: Sequence[Figures]
    report: Figures
    finished: bool
    browser: Browser

    @property
    def verdict(self) -> str:
        report = self.report
        if not self.finished:
            taken = f", and has taken {len(self.lines):,} steps" if self.lines else ""
            return f"No verdict yet: this run is not finished{taken}."
        if self.verb == "eval":
            return (
                findings.comparison(report["difference"])
                if "difference" in report
                else f"{words.evaluation(report).strip()}."
            )
        if self.verb == "fit":
            return f"The training loss ended at {words.number(report['loss'])}, after {report['steps']:,} steps."
        return tuning.verdict(report) if self.verb == "sft" else words.verdict(report)

    @property
    def about(self) -> str:
        """Folders go by their last part, which is enough to tell them by."""
        who, what = (
            self.config.get(first) or self.config.get(second)
            for first, second in (("model", "policy"), ("env", "data"))
        )
        names = [Path(name).name if Path(name).is_absolute() else name for name in map(str, filter(None, [who, what]))]
        return ", ".join(filter(None, [self.verb, self.config.get("algorithm"), " on ".join(names)]))

    @property
    def evaluations(self) -> dict[str, Figures]:
        if self.verb == "eval" and self.finished:
            return {"policy": self.report} | ({"against": self.report["against"]} if "against" in self.report else {})
        phases = words.PHASES.items() if self.verb == "train" else ()
        return {label: self.report[phase] for phase, label in phases if self.report.get(phase)}

    @property
    def tables(self) -> list[Table]:
        if self.verb == "sft" and self.finished:
            return list(filter(None, [tuning.results_table(self.report), tuning.agents_table(self.report)]))
        change = self.report.get("difference") if self.verb == "eval" else None
        differences = [["difference", ""], *findings.differences(change)] if change else []
        return [table for table in (self._parts("levels"), self._parts("kinds"), differences) if len(table) > 2]

    @property
    def notes(self) -> list[str]:
        if not self.finished or self.verb == "eval":
            return []
        if self.verb == "sft":
            return [*tuning.effort(self.report), *tuning.notes(self.report)]
        return [words.course(self.report), *self.report.get("notices", ())] if "converged" in self.report else []

    @property
    def held_out(self) -> dict[str, list[Point]]:
        steps = {"before": 0, "warm": self.config.get("warm_start", 0), "after": len(self.lines)}
        known = [(step, self.report[phase]) for phase, step in steps.items() if self.report.get(phase)]
        keys = [key for key in ("success", "reward", "loss") if any(part.get(key) is not None for _, part in known)]
        return {key: [(step, part[key]) for step, part in known if part[key] is not None] for key in keys}

    def _parts(self, key: str) -> Table:
        def cell(part: Figures | None) -> str:
            if not part or part["success"] is None:
                return "" if not part or part["reward"] is None else f"{part['reward']:.3g}"
            return f"{part['success']:.0%}"

        sides = self.evaluations
        tasks = {name: part["tasks"] for side in sides.values() for name, part in side[key].items()}
        rows = [
            [name, str(count), *(cell(side[key].get(name)) for side in sides.values())] for name, count in tasks.items()
        ]
        return [[key[:-1], "tasks", *sides], *rows[:100]]


def page(subjects: Sequence[Subject]) -> str:
    short = [Path(subject.path).resolve().name for subject in subjects]
    names = short if len(set(short)) == len(short) else [subject.path for subject in subjects]
    script = (files(__package__) / "templates/browser.js").read_text("utf-8")
    environment = Environment(loader=PackageLoader(__package__), autoescape=True, finalize=_safe, trim_blocks=True)
    return environment.get_template("page.html").render(
        mark=MARK,
        runs=list(zip(names, subjects, strict=True)),
        charts=charts([(name, subject.lines, subject.held_out) for name, subject in zip(names, subjects, strict=True)]),
        settings=_settings(names, [subject.config for subject in subjects]),
        episodes=as_json(
            [
                {"name": printable(name), "total": each.browser.total, "items": each.browser.items}
                for name, each in zip(names, subjects, strict=True)
            ]
        ),
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _settings(names: Sequence[str], configs: Sequence[Figures]) -> Table:
    """Of several runs, only those that differ."""
    rows = (
        [key, *(str(config.get(key, "")) for config in configs)]
        for key in sorted({key for config in configs for key in config})
    )
    return [["option", *names], *(row for row in rows if len(configs) == 1 or len(set(row[1:])) > 1)]


def _safe(value: Any) -> Any:
    return printable(value) if type(value) is str else value
