"""What autograd keeps for the backward pass: how much it is, and how to keep less."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from drillyard.errors import InputError
from drillyard.model.forest import Forest


def node_bytes(hidden: Callable[..., Tensor]) -> float:
    """Measured on a network's `hidden`, as the growth from a short row to a longer one."""

    def kept(length: int) -> int:
        storages = {}

        def note(tensor: Tensor) -> Tensor:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        forest = Forest()
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            hidden(forest, [forest.grow(range(length))])
        return sum(storage.nbytes() for storage in storages.values())

    return (kept(24) - kept(8)) / 16


def recompute(model: nn.Module) -> int:
    """Returns how many layers there are. transformers' own switch needs training mode, which brings dropout."""
    layers = [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]
    if not layers:
        raise InputError(f"{type(model).__name__} marks no layers for --activation-checkpointing. Leave it out.")
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    return len(layers)
