"""The forest's attention in one call of variable-length flash attention, for GPUs that have it.

Each branch is a sequence whose keys are its path, and whose queries are the last nodes of that path. That is just what
the kernel's causal mask means where there are fewer queries than keys.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drillyard.machine import upload
from drillyard.model.forest import Branch
from drillyard.model.graphs import rounded

# What `torch.nn.attention.varlen` wraps. That has no backward pass to call by hand, and costs more than the kernel.
_forward, _backward = torch.ops.aten._flash_attention_forward, torch.ops.aten._flash_attention_backward


def has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype != torch.float32 and torch.cuda.get_device_capability(device)[0] >= 8


class Paths:
    """Queries, keys and values are [nodes, heads, width], and the queries come scaled."""

    def __init__(self, branches: Sequence[Branch], device: torch.device, padded: bool) -> None:
        lengths = np.array([(0, 0), *((len(branch), len(branch.path)) for branch in branches)], np.int32)
        nodes, self.longest = np.concatenate([branch.path for branch in branches]), lengths.max(0).tolist()
        if padded:
            nodes = np.pad(nodes, (0, rounded(len(nodes), 4096) - len(nodes)))
            self.longest[1] = max(1 << self.longest[1].bit_length(), 512)
        self.nodes = upload(nodes, device)
        self.starts = upload(np.ascontiguousarray(lengths.T.cumsum(1, dtype=np.int32)), device).unbind()

    def forward(self, query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
        output: Tensor = self._attended(query, *self._gathered(key, value), window)[0]
        return output

    def backward(
        self, gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, window: int | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The paths' keys are gathered again, so what is kept for a node does not grow with its depth."""
        inputs = query.contiguous(), *self._gathered(key, value)
        output, totals, *unused = self._attended(*inputs, window)[:4]
        to_query, *others = _backward(
            gradient, *inputs, output, totals, *self.starts, *self.longest, 0.0, True, *unused, **_settings(window)
        )
        # Many branches' gradients add up in a node, which needs float32.
        sums = (torch.zeros_like(rows, dtype=torch.float32) for rows in (key, value))
        to_key, to_value = (
            total.index_add_(0, self.nodes, part.float()).to(key.dtype)
            for total, part in zip(sums, others, strict=True)
        )
        return to_query, to_key, to_value

    def _gathered(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return key.index_select(0, self.nodes), value.index_select(0, self.nodes)

    def _attended(self, query: Tensor, keys: Tensor, values: Tensor, window: int | None) -> Any:
        return _forward(query, keys, values, *self.starts, *self.longest, 0.0, True, False, **_settings(window))


def _settings(window: int | None) -> dict[str, Any]:
    return {"scale": 1.0} | ({"window_size_left": window - 1, "window_size_right": 0} if window else {})
