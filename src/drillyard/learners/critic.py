"""Advantages from the value head. A turn's value is read where its reply is about to begin."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from drillyard.learners.credit import centred, discounted, gae, turn_rewards
from drillyard.model.network import Network
from drillyard.model.scoring import Sample
from drillyard.options import TrainOptions
from drillyard.records import Episode, plain_draw

DAMPING = 4.0  # of `refit`, against features of variance 1


@dataclass(frozen=True)
class Estimate:
    """Each list has an entry for every turn of every episode, in order."""

    advantages: list[float]  # with mean 0 and spread 1
    returns: list[float]
    explained_variance: float | None


def endings(network: Network, episodes: Sequence[Episode]) -> list[Sample]:
    """For each episode that ran out of turns, a sample whose one target is where the next reply would have begun."""
    chat = network.chat
    prompts = (chat.prompt(episode, 1).ids for episode in episodes if episode.outcome == "out_of_turns")
    return [Sample((*ids, chat.terminator), (len(ids),), (plain_draw(chat.terminator),)) for ids in prompts]


def refit(features: Tensor, errors: Tensor) -> Tensor:
    """A damped least-squares change to the head's weights, from the features [turns, width] and the errors [turns].

    Replies begin in states that are much alike, so gradient steps alone are slow to tell them apart.
    """
    features = features.double()
    curvature = features.T @ features / len(features) + DAMPING * torch.eye(features.shape[1])
    change: Tensor = torch.linalg.solve(curvature, features.T @ errors.double() / len(features))
    return change.float()


def estimate(
    episodes: Sequence[Episode], values: Sequence[float], last: Sequence[float], options: TrainOptions
) -> Estimate:
    """`values` are those of the turns, and `last` those of the `endings`. After a true end nothing more is earned."""
    # No turn is taken from an ending, so nothing corrects its value. Too high a one would teach the policy to stall.
    best = max(max(discounted(turn_rewards(episode), options.discount)) for episode in episodes)
    turns, ends, advantages = iter(values), (min(value, best) for value in last), []
    for episode in episodes:
        own = [*(next(turns) for _ in episode.turns), next(ends) if episode.outcome == "out_of_turns" else 0.0]
        advantages += gae(turn_rewards(episode), own, options.discount, options.gae_lambda)
    returns = [advantage + value for advantage, value in zip(advantages, values, strict=True)]
    explained = 1 - statistics.pvariance(advantages) / statistics.pvariance(returns) if any(centred(returns)) else None
    spread = statistics.pstdev(advantages)
    return Estimate([value and value / spread for value in centred(advantages)], returns, explained)
