"""Attention in which a node sees its ancestors, registered with transformers so that no architecture is rewritten.

One mask over the whole forest would grow with its square. Instead, neighbouring branches form blocks, and each block
attends to the union of its own paths.
"""

import mmap
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from drillyard.machine import upload
from drillyard.model.forest import Branch, Nodes, shared_length
from drillyard.model.fused import Paths

NAME = "drillyard_forest"
BLOCK = 128  # new nodes of one branch in a block
CALL_COST = 3000  # the overhead of one more attention call, in query-key pairs
WIDER = 8  # on a GPU, where a call costs far more than arithmetic does


class Cache:
    """Per-node tensors of the nodes computed so far. Pages that are never written cost no memory."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.slots: dict[object, Tensor] = {}

    def put(self, name: object, first: int, rows: Tensor) -> Tensor:
        """Store the rows of nodes `first` onward, and return those of all nodes."""
        if name not in self.slots and not rows.is_cpu:
            self.slots[name] = rows.new_empty(self.capacity, *rows.shape[1:])
        elif name not in self.slots:
            # Pages of its own: in the allocator's heap, the untouched ones would be handed out and touched later.
            pages = mmap.mmap(-1, self.capacity * rows[0].nbytes, mmap.MAP_PRIVATE)
            self.slots[name] = torch.frombuffer(pages, dtype=rows.dtype).view(self.capacity, *rows.shape[1:])
        self.slots[name][first : first + len(rows)] = rows
        return self.slots[name]


class Plan:
    """Who sees whom in one forward pass over the new nodes of `branches`. All layers share it."""

    def __init__(
        self, branches: Sequence[Branch], device: torch.device, cache: Cache | None = None, fused: bool = False
    ) -> None:
        self.cache, self.paths = cache, Paths(branches, device) if fused else None
        self.first = int(branches[0].path[branches[0].start])
        if fused:
            return
        size, cost = (BLOCK, CALL_COST) if device.type == "cpu" else (BLOCK * WIDER, CALL_COST * WIDER**3)
        self._blocks = _blocks([piece for branch in branches for piece in branch.pieces(size)], cost)
        self._keys = [np.unique(np.concatenate([branch.path for branch in block])) for block in self._blocks]
        self._masks: dict[int | None, list[Tensor]] = {}
        self.keys = upload(np.concatenate(self._keys), device)
        self.key_counts = [len(keys) for keys in self._keys]
        self.query_counts = [sum(map(len, block)) for block in self._blocks]

    def masks(self, window: int | None, dtype: torch.dtype) -> list[Tensor]:
        """An additive mask [queries, keys] for each block."""
        if window not in self._masks:
            pairs = zip(self._blocks, self._keys, strict=True)
            self._masks[window] = [
                upload(_mask(block, keys, window), self.keys.device).to(dtype) for block, keys in pairs
            ]
        return self._masks[window]


def _blocks(branches: Sequence[Branch], call_cost: int) -> list[list[Branch]]:
    """Join a branch to the block before it while the masked-out work costs less than another call."""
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
    mask = np.full((sum(map(len, block)), len(keys)), -np.inf, np.float32)
    row = 0
    for branch in block:
        depths = np.arange(len(branch.path))
        distance = depths[branch.start :, None] - depths
        seen = (distance >= 0) & (distance < (window or len(depths)))
        mask[row : row + len(branch), np.searchsorted(keys, branch.path)] = np.where(seen, 0.0, -np.inf)
        row += len(branch)
    return mask


def _blocks_of(plan: Plan, query: Tensor, key: Tensor, value: Tensor, masks: Sequence[Tensor]) -> Iterator[Any]:
    """Queries [key heads, sharing heads, queries, width], keys and values [key heads, keys, width], mask."""
    keys, values = (rows.index_select(0, plan.keys).transpose(0, 1).split(plan.key_counts, 1) for rows in (key, value))
    return zip(query.split(plan.query_counts, 2), keys, values, masks, strict=True)


def _forward(query: Tensor, key: Tensor, value: Tensor, plan: Plan, masks: Sequence[Tensor], scale: float) -> Tensor:
    heads = 1 if query.is_cpu else query.shape[1]  # a GPU's kernel that takes a mask cannot share keys among heads
    attend = partial(nn.functional.scaled_dot_product_attention, scale=scale, enable_gqa=query.is_cpu)
    outputs = [
        attend(q, k[:, None].expand(-1, heads, -1, -1), v[:, None].expand(-1, heads, -1, -1), mask)
        for q, k, v, mask in _blocks_of(plan, query, key, value, masks)
    ]
    return torch.cat([output.permute(2, 0, 1, 3) for output in outputs])  # [nodes, key heads, sharing heads, width]


class _Attention(torch.autograd.Function):
    """On a CPU, plain products differentiate a small block three times as fast as PyTorch's fused kernel does.

    The weights are computed again in the backward pass, so what is kept for a node does not grow with its depth.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.rest = rest
        return _forward(query, key, value, *rest)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value), (plan, masks, scale) = ctx.saved_tensors, ctx.rest
        incoming = gradients[0].permute(1, 2, 0, 3).split(plan.query_counts, 2)
        to_queries, to_keys, to_values = [], [], []
        for (q, k, v, mask), gradient in zip(_blocks_of(plan, query, key, value, masks), incoming, strict=True):
            shape, exact = q.shape, q.flatten(1, 2)  # the heads that share keys, stacked
            q, gradient = exact * scale, gradient.flatten(1, 2)
            # The forward pass has its scores in float32, and large ones rounded to 16 bits would give other weights.
            weights = (
                ((exact.float() * scale) @ k.float().mT)
                .unflatten(1, shape[1:3])
                .add_(mask)
                .flatten(1, 2)
                .softmax(2)
                .to(q.dtype)
            )
            to_scores = torch._softmax_backward_data(gradient @ v.mT, weights, 2, weights.dtype)
            to_queries.append((to_scores @ k).view(shape))
            to_keys.append(to_scores.mT @ q)
            to_values.append(weights.mT @ gradient)

        def gathered(parts: list[Tensor], like: Tensor) -> Tensor:
            rows = torch.cat([part.transpose(0, 1) for part in parts]).float()
            return rows.new_zeros(like.shape).index_add_(0, plan.keys, rows).to(like.dtype)

        return torch.cat(to_queries, 2) * scale, gathered(to_keys, key), gathered(to_values, value), None, None, None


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
    key, value = (states.squeeze(0).transpose(0, 1) for states in (key, value))  # [nodes, key heads, width]
    if plan.cache:
        key, value = (
            plan.cache.put((module, "key"), plan.first, key),
            plan.cache.put((module, "value"), plan.first, value),
        )
    # Some architectures leave the window to their mask and do not pass it on.
    window = options.get("sliding_window", getattr(getattr(module, "config", None), "sliding_window", None))
    query, scale = query.squeeze(0), scaling or query.shape[-1] ** -0.5
    if plan.paths:
        return plan.paths.attend(query.transpose(0, 1), key, value, window, scale)[None], None
    attend = _Attention.apply if torch.is_grad_enabled() else _forward
    output = attend(query.unflatten(0, (key.shape[1], -1)), key, value, plan, plan.masks(window, query.dtype), scale)
    return output.flatten(1, 2)[None], None  # [1, nodes, heads, width]


AttentionInterface.register(NAME, _attend)
