"""Log-probabilities of target tokens on the forest, and the gradient of a loss on them."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from drillyard import team
from drillyard.errors import DrillyardError
from drillyard.machine import ran_out, upload
from drillyard.model.draws import likeliest_of
from drillyard.model.forest import Forest, split
from drillyard.model.network import Network
from drillyard.model.pattern import restrict
from drillyard.records import Draw

log = logging.getLogger(__name__)
CELLS = 8 * 10**6  # logits held at a time, whatever the batch; 8 times as many on a GPU


@dataclass(frozen=True)
class Sample:
    """Token ids, of which those at `positions` are targets. Imitation and reward steps both train on these."""

    ids: tuple[int, ...]
    positions: tuple[int, ...]
    draws: tuple[Draw, ...]  # one for each target


class Scores(NamedTuple):
    """Some of a batch's targets. Every tensor is [targets], and is zero where it was not computed."""

    number: Tensor  # which ones, counting through all the samples in order
    logprob: Tensor  # within the support that the token was drawn from
    allowed: Tensor  # the log of the probability that the unconstrained model keeps to the action pattern
    likeliest: Tensor  # 1 where greedy sampling would choose it; only where there is no gradient
    entropy: Tensor  # within that support; only on request
    value: Tensor  # the value head's, before the token; only where the network has one
    features: Tensor  # [targets, width]: what that head read


Objective = Callable[[Scores], Tensor]  # a loss for each target
_Place = tuple[int, bytes | None, bytes | None]  # a node, with its allowed set and its support
_Targets = list[tuple[int, int]]  # each one's number in the batch, and its token
_Places = Sequence[tuple[_Place, _Targets]]


def score(network: Network, samples: Sequence[Sample], temperature: float, loss: Objective | None = None) -> Tensor:
    """The log-probability of every target. With `loss`, the gradient of its sum is added to the trainable weights."""
    return measure(network, samples, temperature, loss).logprob


def measure(
    network: Network,
    samples: Sequence[Sample],
    temperature: float,
    loss: Objective | None = None,
    entropy: bool = False,
) -> Scores:
    """The same, with all else that is known of every target. Each process computes its share, and all get the whole.

    Where memory runs out, the budget is halved and the work is done again.
    """
    inputs = [sample.ids[: sample.positions[-1]] for sample in samples]
    own: Sequence[int] = range(len(samples))
    if team.size() > 1:  # neighbours in this order share most
        own, forest = sorted(own, key=inputs.__getitem__), Forest()
        own = team.share(own, [len(forest.grow(inputs[index])) + len(samples[index].positions) for index in own])
    before = {weight: None if weight.grad is None else weight.grad.clone() for weight in network.trainable.values()}
    while True:
        parts = [
            [own[at] for at in part]
            for part in split([inputs[index] for index in own], network.forest_budget, share=network.shares)
        ]
        try:
            chunks = team.gather(_measure(network, samples, parts, temperature, loss, entropy))
            break
        except (RuntimeError, MemoryError) as error:
            if not ran_out(error):
                raise
            if all(len(part) == 1 for part in parts):
                raise DrillyardError(
                    "One episode or row alone does not fit in memory. Pass --activation-checkpointing or "
                    "--quantize nf4, or lower --context or --max-length."
                ) from error
        largest = max(Forest().missing(inputs[index] for index in part) for part in parts)
        network.forest_budget = min(network.forest_budget, largest) // 2
        log.warning("Memory ran out, so a forest now holds at most %d tokens.", network.forest_budget)
        for weight, gradient in before.items():
            weight.grad = None if gradient is None else gradient.clone()
    order = torch.cat([scores.number for scores in chunks]).argsort()
    return Scores(*(torch.cat(parts)[order] for parts in zip(*chunks, strict=True)))


def _measure(
    network: Network,
    samples: Sequence[Sample],
    parts: Sequence[Sequence[int]],
    temperature: float,
    loss: Objective | None,
    entropy: bool,
) -> list[Scores]:
    """Each of the `parts` has the samples of one forest."""
    offsets, chunks = [0, *accumulate(len(sample.positions) for sample in samples)], []
    for part in parts:
        forest = Forest()
        branches = [forest.grow(samples[index].ids[: samples[index].positions[-1]]) for index in part]
        # Samples share the logits at a place, but each keeps its own loss there: clipped losses do not add up.
        places: dict[_Place, _Targets] = {}
        for index, branch in zip(part, branches, strict=True):
            targets = zip(samples[index].positions, samples[index].draws, strict=True)
            for number, (position, draw) in enumerate(targets, offsets[index]):
                place = (int(branch.path[position - 1]), draw.allowed, draw.support)
                places.setdefault(place, []).append((number, draw.token))
        with torch.set_grad_enabled(loss is not None):
            hidden = network.hidden(forest, [branch for branch in branches if len(branch)])
            hidden = hidden[[node for node, _, _ in places]]
            chunks += _through_head(network, hidden, list(places.items()), temperature, loss, entropy)
        network.heap.tidy()
    return chunks


def _through_head(
    network: Network, hidden: Tensor, places: _Places, temperature: float, loss: Objective | None, entropy: bool
) -> list[Scores]:
    """Each chunk of logits is differentiated down to the hidden states [places, width] and freed before the next."""
    size, chunks, gradients = max(CELLS * (1 if hidden.is_cpu else 8) // network.vocabulary, 1), [], []
    for start in range(0, len(places), size):
        states = hidden[start : start + size].detach().requires_grad_(loss is not None)
        scores = _scores(network, states, places[start : start + size], temperature, entropy)
        network.watch.lap("forward")
        if loss:
            total = loss(scores).sum().to(states.device)
            (network.scaler.scale(total) if network.scaler else total).backward()
            assert states.grad is not None
            gradients.append(states.grad)
            network.watch.lap("backward")
        chunks.append(Scores(*(part.detach() for part in scores)))
    if loss:
        hidden.backward(torch.cat(gradients))
        network.watch.lap("backward")
    return chunks


class _Picked(torch.autograd.Function):
    """logits.log_softmax(1)[rows, tokens], with a gradient that needs no further tensor of that size."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
        ctx.logprobs, ctx.places = logits.log_softmax(1), (rows, tokens)
        picked: Tensor = ctx.logprobs[rows, tokens]
        return picked

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        chances, ctx.logprobs = ctx.logprobs.exp_(), None
        totals = chances.new_zeros(len(chances)).index_add_(0, ctx.places[0], gradients[0])
        return chances.mul_(-totals[:, None]).index_put_(ctx.places, gradients[0], accumulate=True), None, None


def _scores(network: Network, states: Tensor, places: _Places, temperature: float, entropy: bool) -> Scores:
    logits, features = network.logits(states), network.features(states)
    targets = [(row, index, token) for row, (_, members) in enumerate(places) for index, token in members]
    rows, index, tokens = upload(targets, states.device).unbind(1)
    allowed, support = [place[1] for place, _ in places], [place[2] for place, _ in places]

    def within(sets: Sequence[bytes | None]) -> Tensor:
        pick: Any = _Picked.apply
        logprobs: Tensor = pick(restrict(logits, sets), rows, tokens)
        return logprobs

    if temperature != 1:
        logits = logits / temperature
    logprob = within(support)
    kept = likeliest = spread = torch.zeros_like(logprob)
    if any(allowed):
        kept = within([None]) - (logprob if allowed == support else within(allowed))
    if not logits.requires_grad:
        likeliest = (likeliest_of(logits)[rows] == tokens).float()
    if entropy:
        logprobs = restrict(logits, support).log_softmax(1).clamp(min=-80)  # 0 times minus infinity is NaN
        spread = -(logprobs.exp() * logprobs).sum(1)[rows]
    parts = index, logprob, kept, likeliest, spread, network.values(features)[rows], features[rows]
    return Scores(*(part.cpu() for part in parts))  # they are small, and objectives need not mind devices
