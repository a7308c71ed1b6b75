"""The one optimiser step, which `fit`, `sft` and `train` share."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from drillyard import team
from drillyard.errors import InputError
from drillyard.optimize.gradients import Monitor
from drillyard.optimize.schedules import OwnSchedule, Schedule
from drillyard.options import StepOptions

OwnOptimizer = torch.optim.Optimizer | Callable[..., torch.optim.Optimizer]
OPTIMIZERS: Mapping[str, Callable[..., torch.optim.Optimizer]] = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "rmsprop": torch.optim.RMSprop,
    "adagrad": torch.optim.Adagrad,
}
# An adapter is hundreds of small tensors, and a run is too short for Adam's usual memory of a thousand steps.
LANGUAGE_ADAM = {"betas": (0.9, 0.99), "fused": True}


def named(parameters: Iterable[nn.Parameter], options: StepOptions, language: bool) -> torch.optim.Optimizer:
    """Unless it is for a `language` model, it computes what PyTorch's does by default."""
    settings: dict[str, Any] = {"lr": options.learning_rate, "weight_decay": options.weight_decay}
    if options.optimizer in ("sgd", "rmsprop"):
        settings["momentum"] = options.momentum
    elif options.optimizer != "adagrad":
        settings |= LANGUAGE_ADAM if language else {"foreach": True}
    return OPTIMIZERS[options.optimizer](parameters, **settings)


class Optimizer:
    """Watches, clips and applies the gradient, and moves the schedule on. `updates` is how many the run will have."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        options: StepOptions,
        updates: int,
        monitor: Monitor,
        inner: torch.optim.Optimizer | None = None,
        schedule: OwnSchedule | None = None,
        scaler: torch.GradScaler | None = None,
    ) -> None:
        self._inner = inner or named(parameters.values(), options, language=True)
        names = {parameter: name for name, parameter in parameters.items()}
        own = [parameter for group in self._inner.param_groups for parameter in group["params"]]
        if not any(parameter in names for parameter in own):
            raise InputError(
                "The optimiser holds none of the module's trainable parameters. Build it from this module."
            )
        self._parameters = {names.get(parameter, f"other.{n}.weight"): parameter for n, parameter in enumerate(own)}
        self._max_norm, self._scaler, self._monitor = options.max_grad_norm, scaler, monitor
        self.schedule = Schedule(self._inner, options, updates, schedule)
        self._inner.zero_grad()

    def step(self, finite_loss: bool = True) -> dict[str, float | None]:
        """Apply the accumulated gradient and clear it. `grad_norm` is before clipping, and None if it was skipped."""
        team.sum_gradients(list(self._parameters.values()))
        if self._scaler:
            self._scaler.unscale_(self._inner)
        grads = {name: grad for name, parameter in self._parameters.items() if (grad := parameter.grad) is not None}
        dense = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads.values()]
        norms = torch.stack(torch._foreach_norm(dense)) if dense else torch.zeros(0)
        total = torch.linalg.vector_norm(norms)
        norm, rate = total.item(), float(self._inner.param_groups[0]["lr"])
        scaled = finite_loss and self._scaler is not None and self._scaler.get_scale() > 1
        if applied := self._monitor.admits(list(grads), norms.tolist(), norm, scaled):
            if self._max_norm:
                nn.utils.clip_grads_with_norm_(self._parameters.values(), self._max_norm, total)
            self._inner.step()
            self.schedule.advance()
        if self._scaler:
            self._scaler.update()
        for parameter in self._parameters.values():
            parameter.grad = None
        return {"grad_norm": norm if applied else None, "learning_rate": rate}

    def state(self) -> dict[str, Tensor]:
        """Numbers that are not tensors in PyTorch's own state are marked with #."""
        state = {"updates": torch.tensor(self.schedule.updates)}
        state["losses"] = torch.tensor(self.schedule.losses, dtype=torch.float64)
        if self._scaler:
            state["scaler"] = torch.tensor([self._scaler.state_dict()[key] for key in ("scale", "_growth_tracker")])
        for name, parameter in self._parameters.items():
            for key, value in self._inner.state.get(parameter, {}).items():
                if isinstance(value, Tensor):
                    state[f"{name}/{key}"] = value
                elif value is not None:
                    state[f"{name}/{key}#"] = torch.tensor(value, dtype=torch.float64 if type(value) is float else None)
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        numbers = {name: number for number, name in enumerate(self._parameters)}
        own: dict[int, dict[str, Any]] = {}
        for path, value in state.items():
            name, _, key = path.rpartition("/")
            if name:
                own.setdefault(numbers[name], {})[key.rstrip("#")] = value.tolist() if key.endswith("#") else value
        self._inner.load_state_dict(self._inner.state_dict() | {"state": own})
        self.schedule.replay(int(state["updates"]), state["losses"].tolist() if "losses" in state else [])
        if self._scaler:
            scale, growth = state["scaler"].tolist()
            self._scaler.load_state_dict(self._scaler.state_dict() | {"scale": scale, "_growth_tracker": int(growth)})
