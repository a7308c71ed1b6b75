"""PyTorch's learning-rate schedules by name, sized in updates, each behind a warm-up."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from drillyard.errors import InputError
from drillyard.options import StepOptions

OwnSchedule = LRScheduler | Callable[[torch.optim.Optimizer], LRScheduler]


class Schedule:
    """The last update of the warm-up is at the peak rate, and is the first of the schedule proper."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, options: StepOptions, updates: int, own: OwnSchedule | None
    ) -> None:
        if isinstance(own, LRScheduler) and own.last_epoch > 0:
            raise InputError("The scheduler has already stepped. Make it and its optimiser anew, also to resume.")
        self._rising = max(options.warmup - 1, 0)
        if own is None:
            self._main = _named(optimizer, options, max(updates - self._rising, 1))
        else:
            self._main = own if isinstance(own, LRScheduler) else own(optimizer)
            if not isinstance(self._main, LRScheduler) or self._main.optimizer is not optimizer:
                raise InputError(
                    "`schedule` must be a name, a function of the optimiser, or a scheduler of `optimizer`."
                )
        self._warmup = lr_scheduler.LinearLR(optimizer, 1 / options.warmup, 1, self._rising) if self._rising else None
        self.updates = 0
        self.losses: list[Sequence[float]] = []  # each validation's update and loss

    def advance(self) -> None:
        self.updates += 1
        if self._warmup and self.updates <= self._rising:
            self._warmup.step()
        elif self._main and not isinstance(self._main, ReduceLROnPlateau):
            self._main.step()

    def observe(self, loss: float) -> None:
        if isinstance(self._main, ReduceLROnPlateau):
            self.losses.append((self.updates, loss))
            self._main.step(loss)

    def replay(self, updates: int, losses: Sequence[Sequence[float]]) -> None:
        """Catch up with a checkpoint. Unlike a saved state, this suits any scheduler, and a run that was extended."""
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that the optimiser has not stepped
            for until, *loss in [*losses, (updates,)]:
                while self.updates < until:
                    self.advance()
                if loss:
                    self.observe(*loss)


def _named(optimizer: torch.optim.Optimizer, options: StepOptions, updates: int) -> LRScheduler | None:
    match options.schedule:
        case "constant":
            return None
        case "linear":
            return lr_scheduler.LinearLR(optimizer, 1, 0, updates)
        case "cosine":
            return lr_scheduler.CosineAnnealingLR(optimizer, updates)
        case "step":
            return lr_scheduler.StepLR(optimizer, options.decay_every or -(-updates // 3), options.decay)
        case "exponential":
            return lr_scheduler.ExponentialLR(optimizer, options.decay ** (1 / updates))
        case "plateau":
            patience = (options.decay_every or 2) - 1
            return ReduceLROnPlateau(optimizer, "min", options.decay, patience, options.min_delta, "abs")
