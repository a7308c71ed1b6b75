"""PyTorch's losses by name, with how much a batch weighs in a step and how many of its targets were hit."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from drillyard.errors import InputError

Function = Callable[[Any, Any], Tensor]
ELEMENTWISE = (nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss, nn.BCEWithLogitsLoss, nn.BCELoss)
CLASSES = (nn.CrossEntropyLoss, nn.NLLLoss)
FUNCTIONAL: dict[Any, Any] = {  # the same as modules, whose rules are known
    nn.functional.cross_entropy: nn.CrossEntropyLoss,
    nn.functional.nll_loss: nn.NLLLoss,
    nn.functional.mse_loss: nn.MSELoss,
    nn.functional.l1_loss: nn.L1Loss,
    nn.functional.huber_loss: nn.HuberLoss,
    nn.functional.smooth_l1_loss: nn.SmoothL1Loss,
    nn.functional.binary_cross_entropy: nn.BCELoss,
    nn.functional.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
}


class _Divergence(nn.KLDivLoss):
    """From logits to target probabilities."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return super().forward(input.log_softmax(1), target)


def named(name: str, smoothing: float) -> Function:
    if name == "cross_entropy":
        return nn.CrossEntropyLoss(label_smoothing=smoothing)
    if name == "kl":
        return _Divergence(reduction="batchmean")
    return {"mse": nn.MSELoss(), "l1": nn.L1Loss(), "huber": nn.HuberLoss(), "binary": nn.BCEWithLogitsLoss()}[name]


class Loss:
    def __init__(self, function: Any, chosen: bool) -> None:
        """`chosen` is false for the user's own, which then follows PyTorch where a layout is ambiguous."""
        function = FUNCTIONAL.get(function, function)
        function = function() if isinstance(function, type) else function
        self._classes_last: bool | None = None if chosen else False
        self.function: Any = function
        self._classes, self._elementwise = isinstance(function, CLASSES), isinstance(function, ELEMENTWISE)
        self.sums = getattr(function, "reduction", None) == "sum"

    def __call__(self, output: Any, target: Any) -> Tensor:
        loss: Tensor = self.function(*self._fitted(output, target))
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise InputError("The loss must return a tensor of one number, such as the mean over the batch.")
        return loss

    def weight(self, target: Tensor) -> float:
        """What the batch's mean is divided by, so that accumulated batches give the gradient of one large batch."""
        if self._classes and not target.is_floating_point():
            kept = target[target != self.function.ignore_index]
            return len(kept) if self.function.weight is None else float(self.function.weight[kept.long()].sum())
        return target.numel() if self._elementwise else len(target)

    def hits(self, output: Any, target: Any) -> tuple[int, int]:
        """How many targets were predicted, out of how many. None are counted where the loss is not about classes."""
        output, target = self._fitted(output, target)
        if isinstance(self.function, nn.BCEWithLogitsLoss | nn.BCELoss):
            middle = 0.5 if isinstance(self.function, nn.BCELoss) else 0.0
            right = (output > middle) == (target > 0.5)
        elif isinstance(self.function, (*CLASSES, nn.KLDivLoss)) and target.shape == output.shape:
            right = output.argmax(1) == target.argmax(1)
        elif _are_classes(output, target):
            right = (output.argmax(1) == target)[target != getattr(self.function, "ignore_index", -100)]
        else:
            return 0, 0
        return int(right.sum()), right.numel()

    def _fitted(self, output: Any, target: Any) -> tuple[Any, Any]:
        """PyTorch would broadcast [rows, 1] against [rows], and learn the mean of all targets."""
        if isinstance(output, tuple) and (
            self._elementwise or self._classes or isinstance(self.function, nn.KLDivLoss)
        ):
            output = output[0]  # a recurrent layer's state follows
        if self._elementwise:
            if target.shape != output.shape and target.squeeze().shape != output.squeeze().shape:
                raise InputError(
                    f"The module gives the shape {list(output.shape)} and the target has {list(target.shape)}. "
                    "This loss needs them equal. For classes, give the targets as integers, or name the `loss`."
                )
            return output, target.reshape(output.shape).to(output.dtype)
        if not self._classes:
            return output, target
        if output.shape[1:2] == () or output.shape[1:] == (1,):
            raise InputError(
                "Cross-entropy needs an output for each class. For one output, use loss='binary' or 'mse'."
            )
        if target.shape == output.shape:
            return output, target.to(output.dtype)
        if target.is_floating_point() and target.frac().any():
            raise InputError("Cross-entropy needs whole numbers as classes. For other targets, use loss='mse'.")
        target = (target.squeeze(1) if target.ndim == output.ndim else target).long()
        return output.movedim(-1, 1) if output.ndim > 2 and self._ends_in_classes(output, target) else output, target

    def _ends_in_classes(self, output: Tensor, target: Tensor) -> bool:
        """PyTorch has the classes in dimension 1, and sequence models have them last."""
        first, last = (target.shape == shape for shape in (output.shape[:1] + output.shape[2:], output.shape[:-1]))
        if first != last:
            self._classes_last = last
        elif self._classes_last is None and first:
            raise InputError(
                f"In an output of shape {list(output.shape)}, the classes could be in dimension 1 or in the last. "
                "Put them in dimension 1, and pass loss=nn.CrossEntropyLoss()."
            )
        return bool(self._classes_last)


def _are_classes(output: Any, target: Any) -> bool:
    tensors = isinstance(output, Tensor) and isinstance(target, Tensor) and target.dtype == torch.long
    return tensors and output.ndim > 1 and output.shape[1] > 1 and target.shape == output.shape[:1] + output.shape[2:]
