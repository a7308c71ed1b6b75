"""The supervised loop, which `sft` and `fit` share."""

import statistics
from collections.abc import Mapping
from typing import Protocol

from torch import Tensor

from drillyard import team
from drillyard.errors import InputError
from drillyard.machine import Stopwatch
from drillyard.optimize.optimizer import Optimizer
from drillyard.options import StepOptions
from drillyard.runs.folder import Run
from drillyard.verdict.evaluation import Figures
from drillyard.views.terminal import Terminal
from drillyard.workflows.interrupts import stopped, uninterrupted
from drillyard.workflows.ledger import Ledger

SPOILED = {
    "kind": "non_finite_validation",
    "message": "A validation's loss was not finite, so it was passed over. Check the validation data for NaN.",
}


class Lesson(Protocol):
    """A model with its data. Figures hold a `loss`, which is None where it was not finite."""

    watch: Stopwatch
    validates: bool

    def backward(self, step: int) -> Figures:
        """Accumulate the gradient of this step, counted from 0."""

    def updated(self, applied: bool) -> None: ...

    def validate(self) -> Figures: ...

    def weights(self) -> Mapping[str, Tensor]: ...

    def assign(self, weights: Mapping[str, Tensor]) -> None: ...

    def position(self) -> Mapping[str, Tensor]:
        """What `seek` needs to go on with the same batches and random draws."""

    def seek(self, position: Mapping[str, Tensor]) -> None: ...


class Course:
    def __init__(
        self, lesson: Lesson, optimizer: Optimizer, ledger: Ledger, options: StepOptions, steps: int, run: Run | None
    ) -> None:
        self.lesson, self.optimizer, self.ledger = lesson, optimizer, ledger
        self.options, self.steps, self.run = options, steps, run
        if ledger.step > steps:
            raise InputError(f"The run has already taken {ledger.step} steps. Steps and epochs are its total.")
        if checkpoint := ledger.hand_over():
            lesson.assign(checkpoint.tensors["weights"])
            lesson.seek(checkpoint.tensors.get("position", {}))
            optimizer.restore(checkpoint.tensors["optimizer"])

    def teach(self, terminal: Terminal) -> Figures:
        """Leaves the model with its best weights where it was validated, and returns a summary."""
        ledger = self.ledger
        terminal.already_shown(ledger.monitor.alerts)
        terminal.training("training", self.steps - ledger.step)
        try:
            self._advance(terminal)
        except KeyboardInterrupt:
            raise stopped(self.run, ledger.saved) if self.run else KeyboardInterrupt from None
        self._keep_best()
        seconds = statistics.median(line["seconds"] for line in ledger.lines)
        summary = ledger.summary() | {"converged": ledger.step < self.steps}
        spoiled = any(line["validation"]["loss"] is None for line in ledger.lines if "validation" in line)
        terminal.alert(alerts := ledger.monitor.alerts + [SPOILED] * spoiled)
        return {"steps": ledger.step, "seconds_per_step": seconds, **summary, "alerts": alerts}

    def _advance(self, terminal: Terminal) -> None:
        ledger, options = self.ledger, self.options
        with ledger.open(), uninterrupted(presses=2) as pressed:
            while ledger.step < self.steps and not ledger.best.converged(options):
                if any(team.gather([bool(pressed)])):
                    break
                logged, saved = ledger.due(options.log_every), ledger.due(options.save_every)
                ledger.add(self._step())
                terminal.supervised(ledger.lines, self.steps, options.log_every * logged, ledger.monitor.alerts)
                if saved:
                    self._save()
            self._save()

    def _keep_best(self) -> None:
        """The last validation stays out of the checkpoint, so that an extended run equals one that never stopped."""
        lesson, ledger = self.lesson, self.ledger
        if lesson.validates and "validation" not in ledger.lines[-1]:
            held = lesson.validate()
            if held["loss"] is not None:
                ledger.best = ledger.best.after(held["loss"], ledger.step, held, lesson.weights, self.options)
        if ledger.best.weights:
            lesson.assign(ledger.best.weights)

    def _step(self) -> Figures:
        lesson, ledger, watch = self.lesson, self.ledger, self.lesson.watch
        started = watch.lap("other")
        figures = lesson.backward(ledger.step)
        figures |= self.optimizer.step(finite_loss=figures["loss"] is not None)
        lesson.updated(figures["grad_norm"] is not None)
        figures["seconds"] = watch.lap("optimizer") - started
        if ledger.due(self.options.eval_every):
            if lesson.validates:
                figures["validation"] = held = lesson.validate()
                ledger.validated(held["loss"], held, lesson.weights, self.optimizer)
                watch.lap("validation")
            else:  # convergence is then judged on the training loss, and the last weights stay
                recent = [*ledger.lines[ledger.step + 1 - self.options.eval_every :], figures]
                losses = [line["loss"] for line in recent if line["loss"] is not None]
                ledger.validated(statistics.fmean(losses) if losses else None, {}, dict, self.optimizer)
        return figures

    def _save(self) -> None:
        if self.run:
            self.ledger.save(self.optimizer, {"weights": self.lesson.weights(), "position": self.lesson.position()}, {})
