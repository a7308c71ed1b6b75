"""What a run of `train` keeps of its steps: episodes in the store, lines of metrics, and alerts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from drillyard import team
from drillyard.machine import Stopwatch
from drillyard.options import TrainOptions
from drillyard.records import Episode
from drillyard.runs.folder import Run
from drillyard.runs.store import Store
from drillyard.verdict.alerts import alerts
from drillyard.verdict.evaluation import Figures, played, summarize
from drillyard.verdict.signs import signs_of
from drillyard.views.terminal import Terminal
from drillyard.workflows.ledger import Ledger


class Journal:
    def __init__(self, run: Run, options: TrainOptions, knows_success: bool, watch: Stopwatch) -> None:
        self.run, self._options, self._knows_success = run, options, knows_success
        self.ledger, self.terminal = Ledger(run, options, watch), Terminal()
        self.warm = options.warm_start or 0
        self.total = self.warm + options.steps
        self.alerts: list[Figures] = []

    @cached_property
    def store(self) -> Store:
        """Only the first process has it."""
        return self.run.store(self._options.store)

    @property
    def step(self) -> int:
        """How many are done. They are numbered from 1 through both phases."""
        return self.ledger.step

    @contextmanager
    def open(self, description: str) -> Iterator[None]:
        """What came after the last checkpoint is forgotten."""
        team.led(lambda: self.store.drop_after(self.step))
        with self.terminal, self.ledger.open():
            self.terminal.begin(self.run.path, self._options.model, description, self.step)
            self.alerts = self.find_alerts()
            self.terminal.already_shown(self.alerts)
            yield

    def record(self, phase: str, episodes: Sequence[Episode], learned: Figures) -> None:
        kept, logged = played(episodes), self.ledger.due(self._options.log_every)
        figures = summarize(kept, self._knows_success)
        line: Figures = {"phase": phase, "unavailable": len(episodes) - len(kept)}
        line |= {key: figures[key] for key in figures if key not in ("tasks", "interval", "kinds", "outcomes")}
        line |= {"levels": {level: part["success"] for level, part in figures["levels"].items()}} | learned
        line["signs"] = signs_of(episodes, self._count(phase) + 1) | learned.get("signs", {})
        self.keep(phase, self.step + 1, episodes)
        self.ledger.add(line)
        self.alerts = self.find_alerts()
        self.terminal.step(self.ledger.lines, self.total, kept[-1], self.alerts, logged)

    def keep(self, phase: str, step: int, episodes: Sequence[Episode]) -> None:
        if team.leads():
            self.store.add(phase, step, episodes)

    def find_alerts(self, held_out: Figures | None = None) -> list[Figures]:
        return alerts(self.ledger.lines, held_out) + self.ledger.monitor.alerts

    def stopped_by(self) -> list[str]:
        """Imitation is never cut short, so that its evaluation stands at a known step."""
        kinds = [alert["kind"] for alert in self.alerts if self.step > self.warm]
        return [kind for kind in kinds if {kind, "any"} & set(self._options.stop_on)]

    def drawn(self) -> int:
        """How many tasks the steps so far have played."""
        return self._count("imitation") + self._count("reward") // self._options.group_size

    def _count(self, phase: str) -> int:
        """Its episodes so far, with those set aside."""
        return sum(line["episodes"] + line["unavailable"] for line in self.ledger.lines if line["phase"] == phase)
