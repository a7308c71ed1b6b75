"""Supervised learning for any PyTorch module."""

import math
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from drillyard.data.batches import Stream
from drillyard.errors import InputError
from drillyard.machine import Stopwatch
from drillyard.optimize import losses
from drillyard.optimize.losses import Loss
from drillyard.options import FitOptions


class _Batch(NamedTuple):
    inputs: list[Any]
    keywords: dict[str, Any]
    target: Any


class ModuleLesson:
    """A batch is (*inputs, target), or a dict of keywords with the target under `labels`."""

    def __init__(
        self,
        module: nn.Module,
        batches: Iterable[Any],
        validation: Iterable[Any] | None,
        loss: losses.Function | None,
        options: FitOptions,
    ) -> None:
        self._module, self._validation, self._options = module, validation, options
        first = next(module.parameters())
        self._device, self._dtype = first.device, first.dtype
        self._stream = Stream(batches, self._device, resumable=options.out is not None)
        if options.loss and options.loss != "own":
            loss = losses.named(options.loss, options.label_smoothing)
        self._loss = Loss(loss, chosen=options.loss is not None) if loss else None
        self._buffers: list[Tensor] = []
        self._has_buffers = any(True for _ in module.buffers())
        self.scaler = torch.GradScaler(self._device.type) if options.precision == "float16" else None
        self.watch, self.validates = Stopwatch(self._device), validation is not None

    def backward(self, step: int) -> dict[str, Any]:
        batches = [self._unpack(batch) for batch in self._stream.take(self._options.accumulation)]
        if self._has_buffers:
            self._buffers = [buffer.clone() for buffer in self._module.buffers()]
        weights = [self._weight(batch) for batch in batches] if len(batches) > 1 else [1]
        self.watch.lap("data")
        total = 0.0
        for batch, weight in zip(batches, weights, strict=True):
            if not weight:  # every target is ignored, and the mean of none is NaN
                continue
            loss, _ = self._forward(batch)
            if len(batches) > 1 and not (self._loss and self._loss.sums):
                loss = loss * (weight / sum(weights))
            self.watch.lap("forward")
            (self.scaler.scale(loss) if self.scaler else loss).backward()
            total += loss.item()
            self.watch.lap("backward")
        return {"epoch": self._stream.epoch, "loss": _finite(total)}

    @torch.no_grad()
    def updated(self, applied: bool) -> None:
        """A batch that gave no finite gradient has also spoiled any running statistics."""
        if not applied:
            for buffer, before in zip(self._module.buffers(), self._buffers, strict=True):
                buffer.copy_(before)

    @torch.no_grad()
    def validate(self) -> dict[str, Any]:
        modes = {layer: layer.training for layer in self._module.modules()}
        self._module.eval()
        total, weights, hits, targets = 0.0, 0.0, 0, 0
        with torch.random.fork_rng(devices=[]):  # a DataLoader draws a seed, which would move the training batches
            for batch in map(self._unpack, self._validation or ()):
                if weight := self._weight(batch):
                    loss, output = self._forward(batch)
                    total, weights = (
                        total + loss.item() * (1 if self._loss and self._loss.sums else weight),
                        weights + weight,
                    )
                    right, counted = self._loss.hits(output, batch.target) if self._loss else (0, 0)
                    hits, targets = hits + right, targets + counted
        for layer, mode in modes.items():
            layer.training = mode
        if not weights:
            raise InputError("The validation data has no target.")
        return {"loss": _finite(total / weights), "accuracy": hits / targets if targets else None}

    def weights(self) -> dict[str, Tensor]:
        """Copies, since tied tensors cannot be saved as they are."""
        return {name: value.clone() for name, value in self._module.state_dict().items() if isinstance(value, Tensor)}

    def assign(self, weights: Mapping[str, Tensor]) -> None:
        self._module.load_state_dict(self._module.state_dict() | dict(weights))

    def position(self) -> dict[str, Tensor]:
        return self._stream.position()

    def seek(self, position: Mapping[str, Tensor]) -> None:
        self._stream.seek(position)

    def _unpack(self, batch: Any) -> _Batch:
        own = self._options.loss == "own"
        if isinstance(batch, Mapping) and (own or batch.keys() & {"labels", "label"}):
            keywords = {name: self._placed(value) for name, value in batch.items()}
            unpacked = _Batch(
                [],
                keywords,
                keywords.get("labels") if own else keywords.pop("labels" if "labels" in batch else "label"),
            )
        elif isinstance(batch, tuple | list) and (own or len(batch) > 1):
            values = [self._placed(value) for value in batch]
            unpacked = _Batch(values, {}, None) if own else _Batch(values[:-1], {}, values[-1])
        elif own:
            unpacked = _Batch([self._placed(batch)], {}, None)
        else:
            raise InputError("A batch must be (inputs, target), or a dict with `labels`. Make it so with `collate`.")
        if not (own or self._loss):
            if not isinstance(unpacked.target, Tensor):
                raise InputError("The target is not a tensor. Make it one with `collate`, or give your own `loss`.")
            smoothing = self._options.label_smoothing
            name = "mse" if unpacked.target.is_floating_point() and not smoothing else "cross_entropy"
            self._loss = Loss(losses.named(name, smoothing), chosen=True)
        return unpacked

    def _placed(self, value: Any) -> Any:
        """On the module's device. Fractions take the module's own type, where NumPy's default is float64."""
        if isinstance(value, Tensor):
            return value.to(self._device, self._dtype if value.is_floating_point() else None)
        if type(value) is dict:
            return {name: self._placed(inner) for name, inner in value.items()}
        return type(value)(map(self._placed, value)) if type(value) in (list, tuple) else value

    def _weight(self, batch: _Batch) -> float:
        if isinstance(batch.target, Tensor):
            return self._loss.weight(batch.target) if self._loss else int((batch.target != -100).sum())
        values = (*batch.inputs, *batch.keywords.values())
        return next((len(value) for value in values if isinstance(value, Tensor) and value.ndim), 1)

    def _forward(self, batch: _Batch) -> tuple[Tensor, Any]:
        """The loss and the output."""
        try:
            return self._compute(batch)
        except (RuntimeError, ValueError, IndexError, TypeError, AttributeError) as error:
            inputs = ", ".join(map(_shape, (*batch.inputs, *batch.keywords.values())))
            error.add_note(f"fit gave the module {inputs}, and the target was {_shape(batch.target)}.")
            raise

    def _compute(self, batch: _Batch) -> tuple[Tensor, Any]:
        """In mixed precision the weights and the loss stay in float32."""
        precision = self._options.precision
        mixed = precision != "float32"
        with torch.autocast(self._device.type, getattr(torch, precision)) if mixed else nullcontext():
            output = self._module(*batch.inputs, **batch.keywords)
        if not self._loss:
            if not isinstance(loss := _member(output, "loss"), Tensor) or loss.numel() != 1:
                raise InputError(
                    "With loss='own', the module must return its loss, or an object that has it as `loss`."
                )
            return loss, output
        output = _member(output, "logits")
        if mixed and isinstance(output, Tensor):
            output = output.float()
        return self._loss(output, batch.target), output


def _member(output: Any, name: str) -> Any:
    """That part of the output if it has one, or else all of it."""
    if isinstance(output, Tensor):
        return output
    return output.get(name, output) if isinstance(output, Mapping) else getattr(output, name, output)


def _shape(value: Any) -> str:
    return f"{list(value.shape)} of {value.dtype}" if isinstance(value, Tensor) else f"a {type(value).__name__}"


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
