"""The best validation so far, and whether training has converged."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from drillyard.options import StepOptions


@dataclass(frozen=True)
class Best:
    loss: float | None = None
    step: int = 0
    figures: Mapping[str, Any] = field(default_factory=dict)
    stale: int = 0  # validations since the last improvement of more than `min_delta`
    mark: float | None = None  # the loss of that improvement
    weights: Mapping[str, Tensor] = field(default_factory=dict)

    def after(
        self,
        loss: float,
        step: int,
        figures: Mapping[str, Any],
        weights: Callable[[], Mapping[str, Tensor]],
        options: StepOptions,
    ) -> Best:
        best = replace(self, stale=self.stale + 1)
        if loss < (math.inf if self.mark is None else self.mark) - options.min_delta:
            best = replace(best, stale=0, mark=loss)
        if self.loss is None or loss < self.loss:
            copies = {name: weight.clone() for name, weight in weights().items()}
            best = replace(best, loss=loss, step=step, figures=figures, weights=copies)
        return best

    def converged(self, options: StepOptions) -> bool:
        return options.patience is not None and self.stale >= options.patience

    def state(self) -> dict[str, Any]:
        """All but the weights."""
        return {name: value for name, value in vars(self).items() if name != "weights"}
