"""From logits to tokens, on whatever device the logits are."""

from typing import NamedTuple

import torch
from torch import Tensor

from drillyard.records import Sampling


class Drawn(NamedTuple):
    tokens: Tensor  # [rows, draws]
    logprobs: Tensor  # the same
    kept: Tensor | None  # [rows, vocabulary]: what top-p left, where it acts


def draw(logits: Tensor, points: Tensor, sampling: Sampling) -> Drawn:
    """From logits [rows, vocabulary], a token for each of the points [rows, draws], which lie between 0 and 1."""
    if sampling.temperature == 0:
        return Drawn(likeliest_of(logits)[:, None].expand(points.shape), torch.zeros_like(points), None)
    chances, kept = (logits / sampling.temperature).softmax(1), None
    if sampling.top_p < 1:
        ranked = chances.sort(descending=True).values
        least = ranked.masked_fill(ranked.cumsum(1) - ranked >= sampling.top_p, 1).amin(1, keepdim=True)
        kept = (chances >= least) & (chances > 0)
        chances = chances * kept
    totals = chances.cumsum(1, dtype=points.dtype)
    if not totals.is_cpu:  # a GPU's sums round in many orders, which could give a token of no chance a step of its own
        totals = (totals * (chances > 0)).cummax(1).values
    whole = totals[:, -1:]
    below = torch.minimum(points * whole, whole * (1 - torch.finfo(points.dtype).eps))
    tokens = torch.searchsorted(totals, below, right=True).clamp(max=logits.shape[1] - 1)  # where logits are NaN
    return Drawn(tokens, (chances.gather(1, tokens) / whole).log(), kept)


def likeliest_of(logits: Tensor) -> Tensor:
    """NumPy finds it several times as fast on a CPU."""
    return torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)
