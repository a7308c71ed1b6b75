"""The forest's attention in one call of variable-length flash attention, for GPUs that have it.

Each branch is a sequence whose keys are its path, and whose queries are the last nodes of that path. That is just what
the kernel's causal mask means where there are fewer queries than keys.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint

from drillyard.machine import upload
from drillyard.model.forest import Branch


def has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype != torch.float32 and torch.cuda.get_device_capability(device)[0] >= 8


class Paths:
    def __init__(self, branches: Sequence[Branch], device: torch.device) -> None:
        lengths = np.array([(0, 0), *((len(branch), len(branch.path)) for branch in branches)], np.int32)
        self._nodes = upload(np.concatenate([branch.path for branch in branches]), device)
        self._starts = [upload(column.cumsum(dtype=np.int32), device) for column in lengths.T]
        self._longest = lengths.max(0).tolist()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float) -> Tensor:
        """All are [nodes, heads, width]. The paths' keys are gathered again for the backward pass, and not kept."""
        job = partial(self._attend, window=window, scale=scale)
        output: Tensor = (
            checkpoint(job, query, key, value, use_reentrant=False)
            if torch.is_grad_enabled()
            else job(query, key, value)
        )
        return output

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float) -> Tensor:
        wide = torch.float32 if torch.is_grad_enabled() else key.dtype  # many branches' gradients add up in a node
        keys, values = (rows.to(wide).index_select(0, self._nodes).to(rows.dtype) for rows in (key, value))
        seen = (window - 1 if window else -1, 0)
        output = varlen_attn(
            query.contiguous(), keys, values, self._starts[0], self._starts[1], self._longest[0], self._longest[1],
            scale=scale, window_size=seen, enable_gqa=True,
        )  # fmt: skip
        assert isinstance(output, Tensor)
        return output
