"""GRPO: an episode is pushed up or down by how its reward compares with the others of its task."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from drillyard.learners.samples import samples_of
from drillyard.model.network import Network
from drillyard.model.scoring import Scores, score
from drillyard.options import TrainOptions
from drillyard.records import Group

HEAVIEST = 2.0  # the cap on the importance weight that corrects for the sampler's rounding


def advantages(groups: Sequence[Sequence[float]]) -> list[list[float]]:
    """Each reward less its group's mean, over the spread of all such differences.

    The paper divides by each group's own spread, which makes a trifle count for as much as solving the task.
    """
    centred = [_centred(rewards) for rewards in groups]
    squares = [value**2 for group in centred if any(group) for value in group]
    spread = math.sqrt(statistics.fmean(squares or [1.0]))
    return [[value / spread for value in group] for group in centred]


def _centred(rewards: Sequence[float]) -> list[float]:
    """Rewards that differ by rounding alone are equal, and give exactly 0."""
    if not rewards or math.isclose(min(rewards), max(rewards), rel_tol=1e-9, abs_tol=1e-12):
        return [0.0] * len(rewards)
    mean = statistics.fmean(rewards)
    return [reward - mean for reward in rewards]


def clipped_loss(logprob: Tensor, old: Tensor, sampled: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """`old` is the trainer's log-probability before this step's first update, and `sampled` the sampler's."""
    ratio = (logprob - old).exp()
    weight = (old - sampled).exp().clamp(max=HEAVIEST)
    return -weight * torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def divergence(logprob: Tensor, reference: Tensor) -> Tensor:
    """An estimate of KL(policy, reference) that is never negative."""
    return (reference - logprob).expm1() - (reference - logprob)


def learn(
    network: Network,
    groups: Sequence[Group],
    options: TrainOptions,
    reference: Mapping[str, Tensor] | None,
    update: Callable[[], Mapping[str, float | None]],
) -> dict[str, float | None]:
    """One step on these groups. `update` applies the gradient. Returns what diagnoses the step."""
    samples, tokens, equal = [], 0, 0
    rewards = [[episode.reward for episode in group] for group in groups]
    for group, credits in zip(groups, advantages(rewards), strict=True):
        tokens += sum(len(turn.reply.draws) for episode in group for turn in episode.turns)
        equal += not any(credits)
        if any(credits) or reference:  # otherwise it has no gradient, though its tokens still count
            samples += [sample for pair in zip(group, credits, strict=True) for sample in samples_of(*pair)]
    metrics: dict[str, float | None] = {"tokens": tokens, "equal_groups": equal / len(groups)}
    if not samples:
        return metrics | {"grad_norm": 0.0, "sampler_gap": None}

    # Each of these is [targets].
    sampled = torch.tensor([draw.logprob for sample in samples for draw in sample.draws])
    advantage = torch.tensor([sample.advantage for sample in samples for _ in sample.draws])
    old = score(network, samples, options.temperature) if options.epochs > 1 else None
    anchor = None
    if reference:
        with network.using(reference):
            anchor = score(network, samples, options.temperature)

    def objective(scores: Scores) -> Tensor:
        logprob, index = scores.logprob, scores.index
        before = logprob.detach() if old is None else old[index]
        loss = clipped_loss(logprob, before, sampled[index], advantage[index], options.clip)
        if anchor is not None:
            loss = loss + options.kl * divergence(logprob, anchor[index])
        return (loss - options.pattern_weight * scores.allowed) / tokens

    for _ in range(options.epochs):
        latest = score(network, samples, options.temperature, objective)
        metrics |= update()
    old = latest if old is None else old
    return metrics | {
        "sampler_gap": float((old - sampled).abs().mean()),
        "entropy": -float(sampled.mean()),
        "clipped": float((((latest - old).exp() - 1).abs() > options.clip).float().mean()),
        "kl": None if anchor is None else float(divergence(old, anchor).mean()),
    }
