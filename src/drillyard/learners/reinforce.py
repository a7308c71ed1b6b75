"""One reward step, for every algorithm: credit, then a few updates on the clipped objective."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from statistics import fmean

import torch
from torch import Tensor

from drillyard.learners import critic
from drillyard.learners.algorithms import Algorithm
from drillyard.learners.objectives import clipped_loss, divergence, episode_mean, value_loss
from drillyard.learners.samples import samples_of
from drillyard.model.network import Network
from drillyard.model.scoring import Sample, Scores, measure, score
from drillyard.options import TrainOptions
from drillyard.records import Episode, Group

Metrics = dict[str, float | None]


@dataclass
class _Minibatch:
    """The episodes of one update. Every tensor is [targets]."""

    samples: list[Sample]
    episode: Tensor  # the number of each target's episode within the update
    opens: Tensor  # whether it is the first of its turn
    turn: Tensor  # the number of its turn within the step
    divisor: Tensor
    sampled: Tensor  # the sampler's log-probability
    old: Scores | None = None  # before the step's first update, unless this is that update
    anchor: Tensor | None = None  # the reference policy's log-probability


def learn(
    network: Network,
    groups: Sequence[Group],
    algorithm: Algorithm,
    options: TrainOptions,
    reference: Mapping[str, Tensor] | None,
    update: Callable[[], Mapping[str, float | None]],
) -> Metrics:
    """One step on these groups. `update` applies the gradient. Returns what diagnoses the step."""
    episodes = [episode for group in groups for episode in group]
    metrics: Metrics = {"tokens": sum(map(_length, episodes)), "equal_groups": 0.0}
    metrics["entropy"] = -fmean(
        draw.logprob for episode in episodes for turn in episode.turns for draw in turn.reply.draws
    )
    trains, advantages, returns = [True] * len(episodes), [], []
    if algorithm.rule:
        credits = algorithm.credits(groups)
        advantages = [value for group in credits for turns in group for value in turns]
        metrics["equal_groups"] = fmean(not any(map(any, group)) for group in credits)
        if algorithm.imitates:
            trains = [any(turns) for group in credits for turns in group]
        elif algorithm.refills or not (reference or options.entropy):  # then an equal group has no gradient
            trains = [any(map(any, group)) for group in credits for _ in group]
    if not (batches := _minibatches(episodes, trains, algorithm, options)):
        return metrics | {"grad_norm": 0.0, "sampler_gap": None}

    for batch in batches if options.epochs > 1 or not algorithm.rule else batches[1:]:
        batch.old = measure(network, batch.samples, options.temperature)
    if reference:
        with network.using(reference):
            for batch in batches:
                batch.anchor = score(network, batch.samples, options.temperature)
    if not algorithm.rule:
        estimate = _criticise(network, episodes, batches, options)
        advantages, returns = estimate.advantages, estimate.returns
        metrics |= {"explained_variance": estimate.explained_variance, "equal_groups": float(not any(advantages))}

    for epoch in range(options.epochs):
        latest = []
        for number, batch in enumerate(batches):
            moved = None
            if algorithm.episode_ratio and batch.old and (epoch or number):
                moved = episode_mean(
                    score(network, batch.samples, options.temperature) - batch.old.logprob, batch.episode
                )
            objective = _objective(batch, torch.tensor(advantages), torch.tensor(returns), moved, options)
            scores = measure(network, batch.samples, options.temperature, objective, entropy=options.entropy > 0)
            latest.append((scores.logprob, moved))
            metrics |= update()
    return metrics | _diagnosis(batches, latest, options)


def _criticise(
    network: Network, episodes: Sequence[Episode], batches: Sequence[_Minibatch], options: TrainOptions
) -> critic.Estimate:
    """Advantages from the values as they stand. The head then moves toward the returns, and the clip with it."""
    olds = [(batch.old, batch.opens) for batch in batches if batch.old]
    values, endings = torch.cat([old.value[opens] for old, opens in olds]), critic.endings(network, episodes)
    last = measure(network, endings, 1.0).value.tolist() if endings else []
    estimate = critic.estimate(episodes, values.tolist(), last, options)
    features = torch.cat([old.features[opens] for old, opens in olds])
    network.shift_values(critic.refit(features, torch.tensor(estimate.returns) - values))
    for old, _ in olds:
        old.value.copy_(network.values(old.features).detach())
    return estimate


def _objective(
    batch: _Minibatch, advantages: Tensor, returns: Tensor, moved: Tensor | None, options: TrainOptions
) -> Callable[[Scores], Tensor]:
    """`advantages` and `returns` are [turns]. `moved` is the log of the episode's ratio, where that is clipped."""

    def objective(scores: Scores) -> Tensor:
        logprob, index = scores.logprob, scores.number
        old = batch.old.logprob[index] if batch.old else logprob.detach()
        log_ratio = logprob - old if moved is None else logprob - logprob.detach() + moved[index]
        advantage = advantages[batch.turn[index]]
        loss = clipped_loss(
            log_ratio, old - batch.sampled[index], advantage, options.clip, options.clip_high or options.clip
        )
        if batch.anchor is not None:
            loss = loss + options.kl * divergence(logprob, batch.anchor[index])
        if batch.old and len(returns):
            error = value_loss(scores.value, batch.old.value[index], returns[batch.turn[index]], options.value_clip)
            loss = loss + options.value_weight * error * batch.opens[index]
        return (loss - options.entropy * scores.entropy - options.pattern_weight * scores.allowed) / batch.divisor[
            index
        ]

    return objective


def _minibatches(
    episodes: Sequence[Episode], trains: Sequence[bool], algorithm: Algorithm, options: TrainOptions
) -> list[_Minibatch]:
    """Neighbours stay together, since they share most. An episode that does not train still counts, unless replaced."""
    firsts = accumulate((len(episode.turns) for episode in episodes), initial=0)
    rows = [
        row
        for row in zip(episodes, trains, firsts, strict=False)
        if row[1] or not (algorithm.refills or algorithm.imitates)
    ]
    batches = []
    for start, end in pairwise(len(rows) * number // options.minibatches for number in range(options.minibatches + 1)):
        if not (kept := [(episode, first) for episode, trained, first in rows[start:end] if trained]):
            continue
        targets = [
            (number, place == 0, first + turn_number, _length(episode), draw.logprob)
            for number, (episode, first) in enumerate(kept)
            for turn_number, turn in enumerate(episode.turns)
            for place, draw in enumerate(turn.reply.draws)
        ]
        episode, opens, turn, length, sampled = map(torch.tensor, zip(*targets, strict=True))
        count, tokens = end - start, sum(_length(row[0]) for row in rows[start:end])
        sizes = {"tokens": tokens, "episodes": count, "limit": count * options.max_new_tokens, "length": count * length}
        divisor = torch.as_tensor(sizes[algorithm.divisor]).expand(len(targets))
        samples = [sample for episode, _ in kept for sample in samples_of(episode)]
        batches.append(_Minibatch(samples, episode, opens, turn, divisor, sampled))
    return batches


def _diagnosis(
    batches: Sequence[_Minibatch], latest: Sequence[tuple[Tensor, Tensor | None]], options: TrainOptions
) -> Metrics:
    """`latest` is what the last epoch saw of each minibatch."""
    olds = [batch.old.logprob if batch.old else logprob for batch, (logprob, _) in zip(batches, latest, strict=True)]
    ratio = torch.cat(
        [new - old if moved is None else moved for (new, moved), old in zip(latest, olds, strict=True)]
    ).exp()
    old, sampled = torch.cat(olds), torch.cat([batch.sampled for batch in batches])
    anchors = [batch.anchor for batch in batches if batch.anchor is not None]
    return {
        "sampler_gap": float((old - sampled).abs().mean()),
        "clipped": float(
            ((ratio < 1 - options.clip) | (ratio > 1 + (options.clip_high or options.clip))).float().mean()
        ),
        "kl": float(divergence(old, torch.cat(anchors)).mean()) if anchors else None,
    }


def _length(episode: Episode) -> int:
    return sum(len(turn.reply.draws) for turn in episode.turns)
