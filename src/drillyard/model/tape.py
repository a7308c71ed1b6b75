"""What the sampler's forward passes leave behind for a backward pass."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from drillyard.model.cache import Cache, Places
from drillyard.model.forest import Forest


class Activations(NamedTuple):
    """What the backward pass needs of one layer. Each is [nodes, ...]."""

    states: Tensor
    heads: Tensor  # queries, keys and values
    attended: Tensor
    middle: Tensor  # the states after attention
    wide: Tensor  # the gate and what it gates
    narrow: Tensor  # what the four projections' first LoRA factors gave, side by side


class Tape(Cache):
    """Those of every layer, and the last layer's output."""

    def add(self, layer: int, places: Places, parts: Sequence[Tensor]) -> None:
        self._widths = [part.shape[1] for part in parts]
        self.put(layer, places, torch.cat(list(parts), 1))

    def activations(self, layer: int, nodes: Tensor) -> Activations:
        return Activations(*self.slots[layer].index_select(0, nodes).split(self._widths, 1))


class Recorder:
    """`forest` is all that a sampler has computed with the weights as they are, or None.

    The cache and the tape are written over from step to step: fresh pages are slow, and a GPU's graphs know these.
    """

    def __init__(self) -> None:
        self.release()

    def release(self) -> None:
        self.forest: Forest | None = None
        self.cache, self.tape = Cache(0), Tape(0)

    def start(self, forest: Forest, cached: int, taped: int) -> Cache:
        """Record this new forest, with those capacities. Returns the cache for it."""
        if (self.cache.capacity, self.tape.capacity) != (cached, taped):
            self.cache, self.tape = Cache(cached), Tape(taped)
        self.forest = forest
        return self.cache

    def stop(self, forest: Forest) -> None:
        if forest is self.forest:
            self.forest = None

    def tape_for(self, forest: Forest, nodes: int) -> Tape | None:
        """A forest is recorded for as long as all of its `nodes` fit."""
        if nodes > self.tape.capacity:
            self.stop(forest)
        if forest is not self.forest:
            return None
        self.tape.reserve(nodes)
        return self.tape
