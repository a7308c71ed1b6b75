"""Losses at each target token. Every tensor is [targets]."""

import torch
from torch import Tensor

HEAVIEST = 2.0  # the cap on the importance weight that corrects for the sampler's rounding


def clipped_loss(log_ratio: Tensor, drift: Tensor, advantage: Tensor, below: float, above: float) -> Tensor:
    """The ratio is to the trainer's probability before the step. `drift` is the log of that over the sampler's."""
    ratio = log_ratio.exp()
    surrogate = torch.minimum(ratio * advantage, ratio.clamp(1 - below, 1 + above) * advantage)
    return -drift.exp().clamp(max=HEAVIEST) * surrogate


def episode_mean(values: Tensor, episode: Tensor) -> Tensor:
    """At each target, the mean over the targets of its episode."""
    return (torch.bincount(episode, values) / torch.bincount(episode))[episode]


def value_loss(value: Tensor, old: Tensor, goal: Tensor, clip: float) -> Tensor:
    held = old + (value - old).clamp(-clip, clip)
    return torch.maximum((value - goal) ** 2, (held - goal) ** 2) / 2


def divergence(logprob: Tensor, reference: Tensor) -> Tensor:
    """An estimate of KL(policy, reference) that is never negative."""
    return (reference - logprob).expm1() - (reference - logprob)
