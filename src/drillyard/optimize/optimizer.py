"""The one optimiser step."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from drillyard.errors import DrillyardError


class Optimizer:
    """AdamW with clipping. `rate` gives the learning rate of each update, counted from 1."""

    def __init__(self, parameters: Mapping[str, nn.Parameter], rate: Callable[[int], float], max_norm: float) -> None:
        self._parameters, self._rate, self._max_norm = parameters, rate, max_norm
        self._inner = torch.optim.AdamW(parameters.values(), betas=(0.9, 0.99), weight_decay=0.0, fused=True)
        self.updates = 0

    def step(self) -> float:
        """Apply the accumulated gradient and clear it. Returns its norm before clipping."""
        norm = float(nn.utils.clip_grad_norm_(self._parameters.values(), self._max_norm, foreach=True))
        if not math.isfinite(norm):
            raise DrillyardError("The gradient is not finite. Lower --learning-rate, or pass --precision float32.")
        self.updates += 1
        self._inner.param_groups[0]["lr"] = self._rate(self.updates)
        self._inner.step()
        self._inner.zero_grad()
        return norm

    def state(self) -> dict[str, Tensor]:
        state = {"updates": torch.tensor(self.updates)}
        for name, parameter in self._parameters.items():
            state |= {f"{name}/{key}": value for key, value in self._inner.state.get(parameter, {}).items()}
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for path, value in state.items():
            name, _, key = path.rpartition("/")
            if name:
                self._inner.state[self._parameters[name]][key] = value
        self.updates = int(state["updates"])
