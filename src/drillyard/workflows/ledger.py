"""What every kind of training keeps beside its weights: metrics, gradient alerts, the best validation, checkpoints."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext

from torch import Tensor

from drillyard import team
from drillyard.machine import Stopwatch
from drillyard.optimize.best import Best
from drillyard.optimize.gradients import Monitor
from drillyard.optimize.optimizer import Optimizer
from drillyard.options import StepOptions
from drillyard.runs import checkpoints
from drillyard.runs.checkpoints import Checkpoint
from drillyard.runs.folder import Run
from drillyard.runs.trackers import tracking
from drillyard.verdict.evaluation import Figures

Weights = Mapping[str, Tensor]


class Ledger:
    """Starts from the run's last checkpoint, where it has one. Only the first process of a run writes."""

    def __init__(self, run: Run | None, options: StepOptions, watch: Stopwatch) -> None:
        self._run, self._options, self._watch = run if team.leads() else None, options, watch
        self.monitor, self.best = Monitor(), Best()
        self._checkpoint = checkpoint = team.led(lambda: checkpoints.latest(run.checkpoints)) if run else None
        self.step = self.saved = checkpoint.step if checkpoint else 0
        if checkpoint and "monitor" in checkpoint.state:
            self.monitor.restore(checkpoint.state["monitor"])
            self.best = Best(**checkpoint.state["best"], weights=checkpoint.tensors.get("best", {}))
        self.lines: list[Figures] = []

    def hand_over(self) -> Checkpoint | None:
        """That checkpoint, once, so that its tensors are freed."""
        checkpoint, self._checkpoint = self._checkpoint, None
        return checkpoint

    @contextmanager
    def open(self) -> Iterator[None]:
        """Lines can be added within. Those of steps that the checkpoint has not seen are forgotten."""
        self.lines = team.led(lambda: self._run.rewind_metrics(self.step) if self._run else [])
        with tracking(self._run, self._options, self.step) if self._run else nullcontext() as self._track:
            yield

    def due(self, every: int) -> bool:
        """Whether the step under way is one of every so many."""
        return every > 0 and (self.step + 1) % every == 0

    def validated(
        self, loss: float | None, figures: Figures, weights: Callable[[], Weights], optimizer: Optimizer
    ) -> None:
        """At the end of the step under way. A lower `loss` is better, and None says nothing."""
        if loss is not None:
            self.best = self.best.after(loss, self.step + 1, figures, weights, self._options)
            optimizer.schedule.observe(loss)

    def add(self, figures: Figures) -> Figures:
        """End the step under way, and return its line."""
        line = {"step": self.step + 1} | figures | {"time": self._watch.take()}
        if self.due(self._options.log_every):
            line |= {"peak_gigabytes": self._watch.peak_gigabytes(), "layer_norms": self.monitor.layers()}
        if self._run and self._track:
            self._run.append_metrics(line)
            self._track(line)
        self.lines.append(line)
        self.step += 1
        return line

    def save(self, optimizer: Optimizer | None, tensors: Mapping[str, Weights], state: Figures) -> None:
        if self._run and self.step > self.saved:
            tensors = {**tensors, "optimizer": optimizer.state() if optimizer else {}, "best": self.best.weights}
            state = state | {"monitor": self.monitor.state(), "best": self.best.state()}
            self._run.sync_metrics()
            checkpoints.save(
                self._run.checkpoints, Checkpoint(self.step, state, tensors), self._options.keep_checkpoints
            )
            self.saved = self.step

    def summary(self) -> Figures:
        seconds: Counter[str] = Counter()
        for line in self.lines:
            seconds.update(line.get("time", {}))
        return {
            "best": {"step": self.best.step, **self.best.figures} if self.best.weights else None,
            "converged": self.best.converged(self._options),
            "skipped_steps": self.monitor.skipped,
            "time": dict(seconds),
            "peak_gigabytes": self._watch.peak_gigabytes(),
        }
