"""Who sees whom in a forward pass.

One mask over the whole forest would grow with its square. Instead, neighbouring branches form blocks, and each block
attends to the union of its own paths.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from drillyard.machine import upload
from drillyard.model.cache import Cache, Places
from drillyard.model.forest import Branch, Nodes, shared_length
from drillyard.model.fused import Paths
from drillyard.model.sparse import Pairs

BLOCK = 128  # new nodes of one branch in a block
CALL_COST = 3000  # the overhead of one more block, in query-key pairs
WIDER = 8  # on a GPU, where a call costs far more than arithmetic does
DECODING = 3  # new nodes to a branch, up to which a pass counts as decoding
ROUND = 32  # a block's keys are padded to a multiple of this, since oneDNN compiles a kernel for each new shape


class Block(NamedTuple):
    queries: slice  # among the new nodes
    keys: Tensor  # [key heads * keys]: rows of a tensor [nodes * key heads, width], head by head
    mask: Tensor  # [queries, 1, keys], to be added; its type is that of the products


class Plan:
    """For the new nodes of `branches`. All layers share it. It is `padded` to the shapes of a graph."""

    def __init__(
        self,
        branches: Sequence[Branch],
        device: torch.device,
        cache: Cache | None = None,
        fused: bool = False,
        padded: bool = False,
    ) -> None:
        self.first, self.count = int(branches[0].path[branches[0].start]), sum(map(len, branches))
        self.decodes = self.count <= DECODING * len(branches)
        self.padded = padded and self._suits_graph(cache)
        if self.padded:  # each node is a sequence, and the spare ones land where no node has been computed yet
            branches = [piece for branch in branches for piece in branch.pieces(1)]
            branches += [Branch(branches[0].path[:1], 0)] * (_rows(self.count) - self.count)
        depths = np.concatenate([np.arange(branch.start, len(branch.path)) for branch in branches])
        self.depths, self.end = upload(depths, device), self.first + len(depths)
        self.places: Places = (
            torch.arange(self.first, self.end, device=device) if self.padded else slice(self.first, self.end)
        )
        self.cache, self.paths = cache, Paths(branches, device, self.padded) if fused else None
        self._branches, self._device = branches, device
        self._blocks: dict[object, list[Block]] = {}
        self._pairs: dict[object, Pairs] = {}

    def _suits_graph(self, cache: Cache | None) -> bool:
        few = self.decodes or self.count <= _rows(1)
        return few and cache is not None and self.first + _rows(self.count) <= cache.capacity

    def pairs(self, window: int | None, heads: int, key: Tensor) -> Pairs:
        if (kind := (window, heads, key.shape, key.dtype)) not in self._pairs:
            self._pairs[kind] = Pairs(self._branches, window, heads, key)
        return self._pairs[kind]

    def blocks(self, window: int | None, heads: int, dtype: torch.dtype) -> list[Block]:
        if (kind := (window, heads, dtype)) not in self._blocks:
            wider = 1 if self._device.type == "cpu" else WIDER
            pieces = [piece for branch in self._branches for piece in branch.pieces(BLOCK * wider)]
            blocks, done = self._blocks.setdefault(kind, []), 0
            for members in _joined(pieces, CALL_COST * wider**3):
                keys = np.unique(np.concatenate([branch.path for branch in members]))
                mask = _mask(members, keys, window)
                rows = np.resize(keys, mask.shape[1]) * heads + np.arange(heads)[:, None]
                parts = upload(rows.ravel(), self._device), upload(mask[:, None], self._device).to(dtype)
                blocks.append(Block(slice(done, done := done + len(mask)), *parts))
        return self._blocks[kind]


def _rows(count: int) -> int:
    return max(1 << (count - 1).bit_length(), 32)


def _joined(branches: Sequence[Branch], call_cost: int) -> list[list[Branch]]:
    """Join a branch to the block before it while the masked-out work costs less than another block."""
    blocks: list[list[Branch]] = []
    queries = keys = 0
    for branch in branches:
        length = len(branch.path)
        added = length - shared_length(blocks[-1][-1].path, branch.path) if blocks else length
        if blocks and (queries + len(branch)) * (keys + added) <= queries * keys + len(branch) * length + call_cost:
            blocks[-1].append(branch)
            queries, keys = queries + len(branch), keys + added
        else:
            blocks.append([branch])
            queries, keys = len(branch), length
    return blocks


def _mask(block: Sequence[Branch], keys: Nodes, window: int | None) -> np.ndarray[Any, np.dtype[np.float32]]:
    mask = np.full((sum(map(len, block)), len(keys) + -len(keys) % ROUND), -np.inf, np.float32)
    row = 0
    for branch in block:
        depths = np.arange(len(branch.path))
        distance = depths[branch.start :, None] - depths
        seen = (distance >= 0) & (distance < (window or len(depths)))
        mask[row : row + len(branch), np.searchsorted(keys, branch.path)] = np.where(seen, 0.0, -np.inf)
        row += len(branch)
    return mask
