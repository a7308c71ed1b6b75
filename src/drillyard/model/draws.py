"""From logits to tokens, on whatever device the logits are."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from drillyard.records import Sampling

RUN = 128  # tokens that are drawn among, once their run has been drawn


class Drawn(NamedTuple):
    tokens: Tensor  # [rows, draws]
    logprobs: Tensor  # the same
    kept: Tensor | None  # [rows, vocabulary]: what top-p left, where it acts


def draw(logits: Tensor, points: Tensor, sampling: Sampling) -> Drawn:
    """From logits [rows, vocabulary], a token for each of the points [rows, draws], which lie between 0 and 1."""
    if sampling.temperature == 0:
        return Drawn(likeliest_of(logits)[:, None].expand(points.shape), torch.zeros_like(points), None)
    chances, kept = (logits if sampling.temperature == 1 else logits / sampling.temperature).softmax(1), None
    if sampling.top_p < 1:
        ranked = chances.sort(descending=True).values
        least = ranked.masked_fill(ranked.cumsum(1) - ranked >= sampling.top_p, 1).amin(1, keepdim=True)
        kept = (chances >= least) & (chances > 0)
        chances = chances * kept
    # A running sum over the whole vocabulary would take longer than the softmax.
    runs = (pad(chances, (0, spare)) if (spare := -chances.shape[1] % RUN) else chances).unflatten(1, (-1, RUN))
    sums = runs.sum(2)
    run, rest = _located(sums, points)
    place, _ = _located(runs.gather(1, run[..., None].expand(-1, -1, RUN)), rest[..., None])
    tokens = (run * RUN + place[..., 0]).clamp(max=logits.shape[1] - 1)  # where logits are NaN
    return Drawn(tokens, (chances.gather(1, tokens) / sums.sum(1, keepdim=True, dtype=points.dtype)).log(), kept)


def _located(chances: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Where each point falls among the chances, and how far into that one, from 0 to 1."""
    totals = chances.cumsum(-1, dtype=points.dtype)
    if not totals.is_cpu:  # a GPU's sums round in many orders, which could give a token of no chance a step of its own
        totals = (totals * (chances > 0)).cummax(-1).values
    below = points.clamp(0, 1 - torch.finfo(points.dtype).eps) * totals[..., -1:]
    index = torch.searchsorted(totals, below, right=True).clamp(max=chances.shape[-1] - 1)
    return index, 1 - (totals.gather(-1, index) - below) / chances.gather(-1, index)


def likeliest_of(logits: Tensor) -> Tensor:
    """NumPy finds it several times as fast on a CPU."""
    return torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)
