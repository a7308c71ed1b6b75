"""Progress on standard error: a line for each step, under which a terminal also shows a bar with the time left."""

import logging
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from drillyard import team
from drillyard.records import Episode
from drillyard.views import words
from drillyard.views.transcript import printable, transcript
from drillyard.views.words import Figures

log = logging.getLogger(__name__)
EXAMPLE_EVERY = 10  # steps
Alerts = Sequence[Figures]


class Terminal:
    def __init__(self, quiet: bool = False) -> None:
        """When it is `quiet`, it shows only alerts."""
        self._quiet = quiet
        self._console = Console(
            stderr=True, quiet=not team.leads(), markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        self._progress = Progress(
            "{task.description}",
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            disable=quiet or not self._console.is_terminal,
        )
        self._bar = self._progress.add_task("")
        self._seconds: dict[str, list[float]] = {}
        self._alerted: set[str] = set()

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def begin(self, run: Path, model: str, trains: str, step: int) -> None:
        self.say(f"{run}: {model} {trains}")
        if step:
            self.say(f"resuming after step {step}")

    def training(self, what: str, steps: int | None) -> None:
        self._progress.remove_task(self._bar)
        self._bar = self._progress.add_task(what, total=steps)

    def evaluating(self, phase: str, episodes: int) -> Callable[[Episode], None]:
        """Returns what to call with each episode as it advances."""
        self.training(words.PHASES.get(phase, phase), episodes)
        return lambda episode: self._progress.advance(self._bar, team.size() * bool(episode.outcome))

    def evaluation(self, phase: str, figures: Figures) -> None:
        self.say(f"{words.PHASES[phase]}: {words.evaluation(figures)}", "bold")

    def step(self, lines: Sequence[Figures], total: int, example: Episode, alerts: Alerts, logged: bool) -> None:
        line = lines[-1]
        self._progress.advance(self._bar)
        seconds = self._seconds.setdefault(line["phase"], [])
        seconds.append(line["seconds"])
        parts = [f"step {line['step']}/{total}"]
        if line["phase"] == "imitation":
            parts += [words.imitation_step(line)]
        else:
            parts += [_left(seconds[-10:], total - line["step"]), *words.reward_step(line)]
        if held := line.get("validation"):
            parts += [words.validation(held)]
        if logged or held:
            self.say("  ".join(parts))
        if logged and line["phase"] == "reward" and len(seconds) % EXAMPLE_EVERY == 1:
            self.say(textwrap.indent(transcript(example)[:2000], "    "), "dim")
            if len(recent := [past for past in lines[-2 * EXAMPLE_EVERY :] if past["phase"] == "reward"]) > 1:
                self.say(f"    {words.trends(recent)}", "dim")
        self.alert(alerts)

    def supervised(self, lines: Sequence[Figures], total: int, span: int, alerts: Alerts) -> None:
        """Called after each step. It sums up the last `span` of them, or says nothing if that is 0."""
        if not self._progress.disable:
            self._progress.advance(self._bar)
        line = lines[-1]
        if not self._quiet and (span or "validation" in line):
            recent = lines[-(span or 1) :]
            losses = [past["loss"] for past in recent if past["loss"] is not None]
            parts = [f"step {line['step']}/{total}", f"epoch {line['epoch']}"]
            parts += [_left([past["seconds"] for past in recent], total - line["step"])]
            parts += [f"loss {words.number(fmean(losses) if losses else None)}", f"rate {line['learning_rate']:.2g}"]
            parts += [words.validation(line["validation"])] if "validation" in line else []
            self.say("  ".join(parts))
        self.alert(alerts)

    def say(self, text: str, style: str | None = None, urgent: bool = False) -> None:
        log.info("%s", printable(text))
        if urgent or not self._quiet:
            self._console.print(printable(text), style=style)

    def alert(self, alerts: Alerts) -> None:
        """Each kind is shown once."""
        for alert in alerts:
            if alert["kind"] not in self._alerted:
                self._alerted.add(alert["kind"])
                self.say(words.alert(alert), "yellow", urgent=True)

    def already_shown(self, alerts: Alerts) -> None:
        """Before the run was resumed."""
        self._alerted.update(alert["kind"] for alert in alerts)


def _left(seconds: Sequence[float], steps: int) -> str:
    minutes, rest = divmod(round(fmean(seconds) * steps), 60)
    return f"{minutes}:{rest:02d} left"
