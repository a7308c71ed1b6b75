"""From a step's episodes to the samples of each update, with what the objective needs at every target."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from drillyard.learners.algorithms import Algorithm
from drillyard.learners.samples import samples_of
from drillyard.model.scoring import Sample, Scores
from drillyard.options import TrainOptions
from drillyard.records import Episode


@dataclass
class Minibatch:
    """The episodes of one update. Every tensor is [targets]."""

    samples: list[Sample]
    episode: Tensor  # the number of each target's episode within the update
    opens: Tensor  # whether it is the first of its turn
    turn: Tensor  # the number of its turn within the step
    divisor: Tensor
    sampled: Tensor  # the sampler's log-probability
    old: Scores | None = None  # before the step's first update, unless this is that update
    anchor: Tensor | None = None  # the reference policy's log-probability


class _Member(NamedTuple):
    episode: Episode
    trains: bool
    first_turn: int  # its number within the step


def minibatches(
    episodes: Sequence[Episode], trains: Sequence[bool], algorithm: Algorithm, options: TrainOptions
) -> list[Minibatch]:
    """Neighbours stay together, since they share most. An episode that does not train still counts, unless replaced."""
    first_turns = accumulate((len(episode.turns) for episode in episodes), initial=0)
    members = list(map(_Member, episodes, trains, first_turns, strict=False))
    if algorithm.refills or algorithm.imitates:
        members = [member for member in members if member.trains]
    bounds = (len(members) * number // options.minibatches for number in range(options.minibatches + 1))
    parts = (members[start:end] for start, end in pairwise(bounds))
    return [_minibatch(part, algorithm, options) for part in parts if any(member.trains for member in part)]


def _minibatch(members: Sequence[_Member], algorithm: Algorithm, options: TrainOptions) -> Minibatch:
    trained = [member for member in members if member.trains]
    targets = [
        (number, place == 0, turn_number, draw.logprob)
        for number, member in enumerate(trained)
        for turn_number, turn in enumerate(member.episode.turns, member.first_turn)
        for place, draw in enumerate(turn.reply.draws)
    ]
    episode, opens, turn, sampled = map(torch.tensor, zip(*targets, strict=True))
    divisors = {
        "tokens": sum(len(turn.reply.draws) for member in members for turn in member.episode.turns),
        "episodes": len(members),
        "limit": len(members) * options.max_new_tokens,
        "length": len(members) * torch.bincount(episode)[episode],
    }
    divisor = torch.as_tensor(divisors[algorithm.divisor]).expand(len(targets))
    samples = [sample for member in trained for sample in samples_of(member.episode)]
    return Minibatch(samples, episode, opens, turn, divisor, sampled)
