"""What forward passes leave behind for a backward pass."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from drillyard.model.cache import Cache
from drillyard.model.forest import Forest


class Kept(NamedTuple):
    """What the backward pass needs of one layer. Each is [nodes, ...]."""

    states: Tensor
    heads: Tensor  # queries, keys and values
    attended: Tensor
    middle: Tensor  # the states after attention
    wide: Tensor  # the gate and what it gates
    narrow: Tensor  # what the four projections' first LoRA factors gave, side by side


class Tape:
    """What the backward pass needs of a forest's first nodes, as the forward passes left it."""

    def __init__(self) -> None:
        self._passes: list[list[Kept]] = []
        self._outputs: list[Tensor] = []

    def add(self, kept: list[Kept], output: Tensor) -> None:
        self._passes.append(kept)
        self._outputs.append(output)

    def node_bytes(self) -> float:
        return sum(part[0].nbytes for kept in self._passes[0] for part in kept)

    def outputs(self, nodes: Tensor | None) -> Tensor:
        return torch.cat(self._outputs)[slice(None) if nodes is None else nodes]

    def backwards(self, nodes: Tensor | None) -> Iterator[Kept]:
        """From the last layer to the first. Without `nodes` there is one pass, which is freed on the way."""
        for layer in reversed(range(len(self._passes[0]))):
            if nodes is None:
                yield self._passes[0].pop()
            else:
                fields = zip(*(kept[layer] for kept in self._passes), strict=True)
                yield Kept(*(torch.cat(pieces).index_select(0, nodes) for pieces in fields))


class Recording(NamedTuple):
    """All that a sampler has computed with the weights as they are."""

    forest: Forest
    cache: Cache
    tape: Tape
