"""One reward step, for every algorithm: credit, then a few updates on the clipped objective."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

import torch
from torch import Tensor

from drillyard.learners import critic
from drillyard.learners.algorithms import Algorithm
from drillyard.learners.minibatches import Minibatch, minibatches
from drillyard.learners.objectives import clipped_loss, divergence, episode_mean, value_loss
from drillyard.model.network import Network
from drillyard.model.scoring import Scores, measure, score
from drillyard.options import TrainOptions
from drillyard.records import Episode, Group

Metrics = dict[str, float | None]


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
    draws = [draw for episode in episodes for turn in episode.turns for draw in turn.reply.draws]
    metrics: Metrics = {"tokens": len(draws), "equal_groups": 0.0, "entropy": -fmean(draw.logprob for draw in draws)}
    trains, advantages, returns = [True] * len(episodes), [], []
    if not algorithm.has_critic:
        credits = algorithm.credits(groups)
        advantages = [value for group in credits for turns in group for value in turns]
        metrics["equal_groups"] = fmean(not any(map(any, group)) for group in credits)
        if algorithm.imitates:
            trains = [any(turns) for group in credits for turns in group]
        elif algorithm.refills or not (reference or options.entropy):  # then an equal group has no gradient
            trains = [any(map(any, group)) for group in credits for _ in group]
    if not (batches := minibatches(episodes, trains, algorithm, options)):
        return metrics | {"grad_norm": 0.0, "sampler_gap": None}

    for batch in batches if options.epochs > 1 or algorithm.has_critic else batches[1:]:
        batch.old = measure(network, batch.samples, options.temperature)
    if reference:
        with network.using(reference):
            for batch in batches:
                batch.anchor = score(network, batch.samples, options.temperature)
    if algorithm.has_critic:
        estimate = _criticise(network, episodes, batches, options)
        advantages, returns = estimate.advantages, estimate.returns
        metrics |= {"explained_variance": estimate.explained_variance, "equal_groups": float(not any(advantages))}

    for epoch in range(options.epochs):
        latest = []
        for number, batch in enumerate(batches):
            moved = None
            if algorithm.episode_ratio and batch.old and (epoch or number):
                now = score(network, batch.samples, options.temperature)
                moved = episode_mean(now - batch.old.logprob, batch.episode)
            objective = _objective(batch, torch.tensor(advantages), torch.tensor(returns), moved, options)
            scores = measure(network, batch.samples, options.temperature, objective, entropy=options.entropy > 0)
            latest.append((scores.logprob, moved))
            metrics |= update()
    return metrics | _diagnosis(batches, latest, options)


def _criticise(
    network: Network, episodes: Sequence[Episode], batches: Sequence[Minibatch], options: TrainOptions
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
    batch: Minibatch, advantages: Tensor, returns: Tensor, moved: Tensor | None, options: TrainOptions
) -> Callable[[Scores], Tensor]:
    """`advantages` and `returns` are [turns]. `moved` is the log of the episode's ratio, where that is clipped."""

    def objective(scores: Scores) -> Tensor:
        logprob, index = scores.logprob, scores.number
        old = batch.old.logprob[index] if batch.old else logprob.detach()
        log_ratio = logprob - old if moved is None else logprob - logprob.detach() + moved[index]
        loss = clipped_loss(log_ratio, old - batch.sampled[index], advantages[batch.turn[index]], *_clips(options))
        if batch.anchor is not None:
            loss = loss + options.kl * divergence(logprob, batch.anchor[index])
        if batch.old and len(returns):
            error = value_loss(scores.value, batch.old.value[index], returns[batch.turn[index]], options.value_clip)
            loss = loss + options.value_weight * error * batch.opens[index]
        loss = loss - options.entropy * scores.entropy - options.pattern_weight * scores.allowed
        return loss / batch.divisor[index]

    return objective


def _diagnosis(
    batches: Sequence[Minibatch], latest: Sequence[tuple[Tensor, Tensor | None]], options: TrainOptions
) -> Metrics:
    """`latest` is what the last epoch saw of each minibatch."""
    olds = [batch.old.logprob if batch.old else logprob for batch, (logprob, _) in zip(batches, latest, strict=True)]
    log_ratios = [new - old if moved is None else moved for (new, moved), old in zip(latest, olds, strict=True)]
    ratio, (below, above) = torch.cat(log_ratios).exp(), _clips(options)
    old, sampled = torch.cat(olds), torch.cat([batch.sampled for batch in batches])
    anchors = [batch.anchor for batch in batches if batch.anchor is not None]
    return {
        "sampler_gap": float((old - sampled).abs().mean()),
        "clipped": float(((ratio < 1 - below) | (ratio > 1 + above)).float().mean()),
        "kl": float(divergence(old, torch.cat(anchors)).mean()) if anchors else None,
    }


def _clips(options: TrainOptions) -> tuple[float, float]:
    """How far the ratio may go below 1, and above."""
    return options.clip, options.clip_high or options.clip
