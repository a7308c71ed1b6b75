"""Progress on standard error: a line for each step, under which a terminal also shows a bar with the time left."""

import logging
import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from drillyard.options import TrainOptions
from drillyard.records import Episode
from drillyard.report import words
from drillyard.report.transcript import printable, transcript

log = logging.getLogger(__name__)
EXAMPLE_EVERY = 10  # steps


class Terminal:
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._progress = Progress(
            "{task.description}",
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            disable=not self._console.is_terminal,
        )
        self._bar = self._progress.add_task("")
        self._seconds: dict[str, list[float]] = {}
        self._alerted: set[str] = set()

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._progress.stop()

    def begin(self, run: Path, options: TrainOptions, trains: str, step: int) -> None:
        self._say(f"{run}: {options.model} in {options.precision}, training {trains}")
        if step:
            self._say(f"resuming after step {step}")

    def training(self, what: str, steps: int) -> None:
        self._progress.reset(self._bar, total=steps, description=what)

    def evaluating(self, phase: str, episodes: int) -> Callable[[Episode], None]:
        """Returns what to call with each episode as it advances."""
        self._progress.reset(self._bar, total=episodes, description=words.PHASES.get(phase, phase))
        return lambda episode: self._progress.advance(self._bar, episode.outcome is not None)

    def evaluation(self, phase: str, figures: Mapping[str, Any]) -> None:
        self._say(f"{words.PHASES[phase]}: {words.evaluation(figures)}", "bold")

    def step(self, line: Mapping[str, Any], total: int, example: Episode, alerts: Sequence[Mapping[str, str]]) -> None:
        self._progress.advance(self._bar)
        seconds = self._seconds.setdefault(line["phase"], [])
        seconds.append(line["seconds"])
        parts = [f"step {line['step']}/{total}"]
        if line["phase"] == "imitation":
            parts += [f"imitation loss {line['loss']:.3f}" if "loss" in line else "nothing to imitate"]
        else:
            columns = ", ".join(f"{name} {value:.2f}" for name, value in line["columns"].items() if value)
            minutes, rest = divmod(round(fmean(seconds[-10:]) * (total - line["step"])), 60)
            parts += [f"{minutes}:{rest:02d} left"]
            parts += [] if line["success"] is None else [words.levels(line["levels"])]
            parts += [f"reward {line['reward']:.2f}" + f" ({columns})" * (len(line["columns"]) > 1)]
            parts += [f"equal groups {line['equal_groups']:.0%}"]
        self._say("  ".join(parts))
        if line["phase"] == "reward" and len(seconds) % EXAMPLE_EVERY == 1:
            self._say(textwrap.indent(transcript(example)[:2000], "    "), "dim")
        for alert in alerts:
            if alert["kind"] not in self._alerted:
                self._alerted.add(alert["kind"])
                self._say(f"Alert: {alert['message']}", "yellow")

    def _say(self, text: str, style: str | None = None) -> None:
        log.info("%s", printable(text))
        self._console.print(printable(text), style=style)
