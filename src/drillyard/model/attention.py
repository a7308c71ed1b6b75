"""Attention in which a node sees its ancestors, registered with transformers so that no architecture is rewritten.

One mask over the whole forest would grow with its square. Instead, neighbouring branches form blocks, and each block
attends to the union of its own paths.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from drillyard.model.forest import Branch, Nodes, shared_length

NAME = "drillyard_forest"
BLOCK = 128  # new nodes of one branch in a block
CALL_COST = 3000  # the overhead of one more attention call, in query-key pairs


class Cache:
    """Per-node tensors of the nodes computed so far. Pages that are never written cost no memory."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.slots: dict[object, Tensor] = {}

    def put(self, name: object, first: int, rows: Tensor) -> Tensor:
        """Store the rows of nodes `first` onward, and return those of all nodes."""
        if name not in self.slots:
            self.slots[name] = rows.new_empty(self.capacity, *rows.shape[1:])
        self.slots[name][first : first + len(rows)] = rows
        return self.slots[name]


class Plan:
    """Who sees whom in one forward pass over the new nodes of `branches`. All layers share it."""

    def __init__(self, branches: Sequence[Branch], cache: Cache | None = None) -> None:
        self.cache = cache
        self.first = int(branches[0].path[branches[0].start])
        self._blocks = _blocks([piece for branch in branches for piece in branch.pieces(BLOCK)])
        self._keys = [np.unique(np.concatenate([branch.path for branch in block])) for block in self._blocks]
        self._masks: dict[int | None, list[Tensor]] = {}
        self.keys = torch.from_numpy(np.concatenate(self._keys))
        self.key_counts = [len(keys) for keys in self._keys]
        self.query_counts = [sum(map(len, block)) for block in self._blocks]

    def masks(self, window: int | None, dtype: torch.dtype) -> list[Tensor]:
        """An additive mask [queries, keys] for each block."""
        if window not in self._masks:
            pairs = zip(self._blocks, self._keys, strict=True)
            self._masks[window] = [torch.from_numpy(_mask(block, keys, window)).to(dtype) for block, keys in pairs]
        return self._masks[window]


def _blocks(branches: Sequence[Branch]) -> list[list[Branch]]:
    """Join a branch to the block before it while the masked-out work costs less than another call."""
    blocks: list[list[Branch]] = []
    queries = keys = 0
    for branch in branches:
        length = len(branch.path)
        added = length - shared_length(blocks[-1][-1].path, branch.path) if blocks else length
        if blocks and (queries + len(branch)) * (keys + added) <= queries * keys + len(branch) * length + CALL_COST:
            blocks[-1].append(branch)
            queries, keys = queries + len(branch), keys + added
        else:
            blocks.append([branch])
            queries, keys = len(branch), length
    return blocks


def _mask(block: Sequence[Branch], keys: Nodes, window: int | None) -> np.ndarray[Any, np.dtype[np.float32]]:
    mask = np.full((sum(map(len, block)), len(keys)), -np.inf, np.float32)
    row = 0
    for branch in block:
        depths = np.arange(len(branch.path))
        distance = depths[branch.start :, None] - depths
        seen = (distance >= 0) & (distance < (window or len(depths)))
        mask[row : row + len(branch), np.searchsorted(keys, branch.path)] = np.where(seen, 0.0, -np.inf)
        row += len(branch)
    return mask


def _attend(
    module: nn.Module,
    query: Tensor,  # [1, heads, nodes, width]
    key: Tensor,  # [1, key heads, nodes, width]
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    plan: Plan,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    def gather(name: str, states: Tensor) -> tuple[Tensor, ...]:
        rows = states.squeeze(0).transpose(0, 1)
        if plan.cache:
            rows = plan.cache.put((module, name), plan.first, rows)
        blocks: tuple[Tensor, ...] = rows.index_select(0, plan.keys).transpose(0, 1)[None].split(plan.key_counts, 2)
        return blocks

    # Some architectures leave the window to their mask and do not pass it on.
    window = options.get("sliding_window", getattr(getattr(module, "config", None), "sliding_window", None))
    queries, masks = query.split(plan.query_counts, 2), plan.masks(window, query.dtype)
    outputs = [
        nn.functional.scaled_dot_product_attention(*block, scale=scaling, enable_gqa=True).transpose(1, 2)
        for block in zip(queries, gather("key", key), gather("value", value), masks, strict=True)
    ]
    return torch.cat(outputs, 1), None  # [1, nodes, heads, width]


AttentionInterface.register(NAME, _attend)
