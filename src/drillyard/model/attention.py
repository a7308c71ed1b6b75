"""Attention in which a node sees its ancestors, registered with transformers so that any architecture can use it.

Queries are [new nodes, heads, width]. Keys and values are [all nodes, key heads, width].
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from drillyard.machine import working_type
from drillyard.model.plan import Block, Plan

NAME = "drillyard_forest"


def forward(query: Tensor, key: Tensor, value: Tensor, plan: Plan, window: int | None) -> Tensor:
    """The queries come scaled. On a CPU, plain products are twice as fast as PyTorch's fused kernel."""
    if plan.paths:
        return plan.paths.forward(query, key, value, window)
    if plan.decodes and query.is_cpu:
        return plan.pairs(window, query.shape[1], key).forward(query, key, value)
    heads, value = key.shape[1], value.contiguous()
    output = query.new_empty(len(query), heads, query.shape[1] // heads, value.shape[2])
    for block, _, _, weights in _weights(query, key, plan, window):
        output[block.queries] = _by_node(torch.bmm(weights, _fetch(value, block)), block)
    return output.flatten(1, 2)


def backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, plan: Plan, window: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The weights are computed again, so what is kept for a node does not grow with its depth."""
    if plan.paths:
        return plan.paths.backward(gradient, query, key, value, window)
    heads, value = key.shape[1], value.contiguous()
    gradient = gradient.unflatten(1, (heads, -1))
    to_query = query.new_empty(*gradient.shape[:3], query.shape[2])
    to_key, to_value = (torch.zeros_like(rows.flatten(0, 1), dtype=torch.float32) for rows in (key, value))  # for sums
    for block, queries, keys, weights in _weights(query, key, plan, window):
        incoming = _by_head(gradient, block)
        to_weights = torch.bmm(incoming, _fetch(value, block).mT)
        to_scores = torch._softmax_backward_data(to_weights, weights, 2, weights.dtype)
        to_query[block.queries] = _by_node(torch.bmm(to_scores, keys), block)
        to_key.index_add_(0, block.keys, torch.bmm(queries.mT, to_scores).mT.flatten(0, 1).float())
        to_value.index_add_(0, block.keys, torch.bmm(incoming.mT, weights).mT.flatten(0, 1).float())
    return to_query.flatten(1, 2), to_key.view(key.shape).to(key.dtype), to_value.view(value.shape).to(key.dtype)


def _weights(
    query: Tensor, key: Tensor, plan: Plan, window: int | None
) -> Iterator[tuple[Block, Tensor, Tensor, Tensor]]:
    """Each block with its queries, its keys and its weights [key heads, queries * sharing heads, keys]."""
    heads, key = key.shape[1], key.contiguous()
    query = query.unflatten(1, (heads, -1))
    # Some models' scores are all in the hundreds. Less a node's score for itself, they survive rounding to 16 bits.
    own = (query * key[plan.first : plan.first + len(query), :, None]).sum(3, keepdim=True).transpose(0, 1).contiguous()
    for block in plan.blocks(window, heads, working_type(query)):
        queries, keys = _by_head(query, block), _fetch(key, block)
        scores = (block.mask - own[:, block.queries]).flatten(1, 2).baddbmm_(queries, keys.mT)
        yield block, queries, keys, scores.softmax(2)


def _fetch(rows: Tensor, block: Block) -> Tensor:
    """[key heads, keys, width]"""
    return rows.flatten(0, 1).index_select(0, block.keys).view(rows.shape[1], -1, rows.shape[2]).to(block.mask)


def _by_head(rows: Tensor, block: Block) -> Tensor:
    """From [nodes, key heads, sharing heads, width], the block's [key heads, queries * sharing heads, width]."""
    return rows[block.queries].transpose(0, 1).flatten(1, 2).to(block.mask)


def _by_node(rows: Tensor, block: Block) -> Tensor:
    return rows.view(len(rows), len(block.mask), -1, rows.shape[2]).transpose(0, 1)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.rest = rest
        return forward(query, key, value, *rest)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return *backward(gradients[0], *ctx.saved_tensors, *ctx.rest), None, None


def _general(query: Tensor, key: Tensor, value: Tensor, plan: Plan, window: int | None, scale: float) -> Tensor:
    """PyTorch's kernel for any device. With a mask it cannot share keys among heads."""
    heads, key, value, outputs = key.shape[1], key.contiguous(), value.contiguous(), []
    for block in plan.blocks(window, heads, query.dtype):
        queries = query[block.queries].unflatten(1, (heads, -1)).permute(1, 2, 0, 3)
        keys, values = (_fetch(rows, block)[:, None].expand(-1, queries.shape[1], -1, -1) for rows in (key, value))
        output = nn.functional.scaled_dot_product_attention(queries, keys, values, block.mask[:, 0], scale=scale)
        outputs.append(output.permute(2, 0, 1, 3))
    return torch.cat(outputs).flatten(1, 2)


def window_of(module: Any) -> int | None:
    """Some architectures leave it to their mask. Others have none, although a converted model's config may name one."""
    config = getattr(module, "config", None)
    stray = type(config).__module__.startswith("transformers.") and not hasattr(type(config), "sliding_window")
    return getattr(module, "sliding_window", None if stray else getattr(config, "sliding_window", None))


def remembered(module: nn.Module, key: Tensor, value: Tensor, plan: Plan) -> tuple[Tensor, Tensor]:
    """The keys and values of all nodes, given those of the new ones."""
    if not plan.cache:
        return key, value
    return plan.cache.put((module, "key"), plan.places, key), plan.cache.put((module, "value"), plan.places, value)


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
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    key, value = remembered(module, key, value, plan)
    window = options.get("sliding_window", window_of(module))
    scale = scaling or query.shape[-1] ** -0.5
    if not (query.is_cpu or plan.paths):
        return _general(query, key, value, plan, window, scale)[None], None
    attend = _Attention.apply if torch.is_grad_enabled() else forward
    return attend(query * scale, key, value, plan, window)[None], None  # [1, nodes, heads, width]


AttentionInterface.register(NAME, _attend)
