"""What forward passes leave behind for a backward pass."""

from collections.abc import Sequence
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
    """That, for a forest's first nodes. In pages of its own: many small tensors would leave the heap full of holes."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self._cache = capacity, Cache(capacity)
        self._widths: list[int] = []

    def add(self, first: int, kept: Sequence[Kept], output: Tensor) -> None:
        self._widths = [part.shape[1] for part in kept[0]]
        for layer, parts in enumerate(kept):
            self._cache.put(layer, first, torch.cat(parts, 1))
        self._cache.put("output", first, output)

    def output(self, nodes: Tensor) -> Tensor:
        return self._cache.slots["output"].index_select(0, nodes)

    def kept(self, layer: int, nodes: Tensor) -> Kept:
        return Kept(*self._cache.slots[layer].index_select(0, nodes).split(self._widths, 1))


class Recording(NamedTuple):
    """All that a sampler has computed with the weights as they are."""

    forest: Forest
    cache: Cache
    tape: Tape
