"""Sampling on the forest. Keys and values live on between calls for as long as the weights stay the same."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from drillyard.errors import DrillyardError
from drillyard.model.attention import Cache
from drillyard.model.forest import ROOT, Branch, Forest, Nodes, split
from drillyard.model.network import Network
from drillyard.model.pattern import Guide, Patterns, pack, restrict
from drillyard.records import Draw, Sampling

PREFILL = 1024  # nodes in one forward pass
ROWS = 64  # rows of logits at a time


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    pattern: str | None
    rng: random.Random
    tools: bool = False  # a call may stand in place of the pattern


@dataclass
class _Row:
    """A reply under way. `pending` tokens are decided but not yet in the forest."""

    request: Request
    pending: list[int]
    guide: Guide | None
    path: Nodes = field(default_factory=lambda: ROOT)
    draws: list[Draw] = field(default_factory=list)
    allowed: bytes | None = None

    def add(self, draw: Draw) -> None:
        self.draws.append(draw)
        self.pending.append(draw.token)


class Sampler:
    def __init__(self, network: Network) -> None:
        self.network = network
        self._patterns = Patterns(network.chat, network.vocabulary)
        self._unfinished = pack(~torch.isin(torch.arange(network.vocabulary), torch.tensor([*network.chat.stops])))
        self.computed = 0  # nodes run through the model so far
        self.forget()

    def forget(self, capacity: int = 0) -> None:
        """Free the cache."""
        self._forest, self._cache, self._version = Forest(), Cache(capacity), self.network.version

    @torch.inference_mode()
    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Draw]]:
        """A reply to each request, with its terminator unless the length limit cut it."""
        rows = [_Row(request, list(request.prompt), self._guide(request, sampling)) for request in requests]
        prompts = [request.prompt for request in requests]
        for part in split(prompts, self.network.cache_budget, sampling.max_new_tokens):
            self._make_room([prompts[index] for index in part], len(part) * sampling.max_new_tokens)
            self.network.heap.tidy()  # what the backward pass left would come on top of the cache
            live = [rows[index] for index in part]
            while live := [row for row in live if self._has_choice(row, sampling)]:
                self._compute(live)
                self._draw(live, sampling)
        return [row.draws for row in rows]

    def _guide(self, request: Request, sampling: Sampling) -> Guide | None:
        return (
            None
            if request.pattern is None
            else Guide(self._patterns, request.pattern, request.tools, sampling.max_new_tokens)
        )

    def _make_room(self, prompts: Sequence[tuple[int, ...]], reserve: int) -> None:
        needed = len(self._forest) + self._forest.missing(prompts) + reserve
        if needed > self._cache.capacity or self._version != self.network.version:
            self.forget(max(self.network.cache_budget, Forest().missing(prompts) + reserve))

    def _has_choice(self, row: _Row, sampling: Sampling) -> bool:
        """Take the tokens that the pattern forces, at no cost in decoding. False once the reply is complete."""
        while len(row.draws) < sampling.max_new_tokens:
            if row.draws and row.draws[-1].token in self.network.chat.stops:
                break
            if row.guide is None:
                return True
            row.allowed, forced = row.guide.allowed([draw.token for draw in row.draws])
            if forced is None:
                return True
            row.add(Draw(forced, 0.0, row.allowed, row.allowed))
        return False

    def _compute(self, rows: Sequence[_Row]) -> None:
        """Run the model on the pending tokens that no other row has brought already."""
        batches: list[list[Branch]] = []
        size = 0
        for row in rows:
            branch = self._forest.grow(row.pending, row.path)
            row.path, row.pending = branch.path, []
            for piece in branch.pieces(PREFILL):
                size += len(piece)
                if not batches or size > PREFILL:
                    batches.append([])
                    size = len(piece)
                batches[-1].append(piece)
        for batch in batches:
            hidden = self.network.hidden(self._forest, batch, self._cache)
            self._cache.put("hidden", int(batch[0].path[batch[0].start]), hidden)
            self.computed += len(hidden)

    def _draw(self, rows: Sequence[_Row], sampling: Sampling) -> None:
        """Add a token to each row. Rows at one node share a distribution, and each draws from its own stream."""
        cohorts: dict[tuple[int, bytes | None], list[_Row]] = {}
        for row in rows:
            early = self._unfinished if len(row.draws) < sampling.min_new_tokens else None
            cohorts.setdefault((int(row.path[-1]), row.allowed or early), []).append(row)
        keys = list(cohorts)
        for chunk in (keys[start : start + ROWS] for start in range(0, len(keys), ROWS)):
            hidden = self._cache.slots["hidden"][[node for node, _ in chunk]]
            logits = restrict(self.network.logits(hidden), [support for _, support in chunk])
            if not logits.amax(1).isfinite().all():
                raise DrillyardError("The model's logits are not finite. Lower --learning-rate, or check its weights.")
            for key, scores in zip(chunk, logits, strict=True):
                _choose(cohorts[key], scores, key[1], sampling)


def _choose(rows: Sequence[_Row], logits: Tensor, support: bytes | None, sampling: Sampling) -> None:
    if sampling.temperature == 0:
        best = int(logits.numpy().argmax())
        for row in rows:
            row.add(Draw(best, 0.0, row.allowed, support))
        return
    chances = (logits / sampling.temperature).softmax(0)  # [vocabulary]
    if sampling.top_p < 1:
        ranked = chances.sort(descending=True).values
        kept = (chances >= ranked[ranked.cumsum(0) - ranked < sampling.top_p][-1]) & (chances > 0)
        chances, support = chances * kept, pack(kept)
    totals = chances.cumsum(0, dtype=torch.float64)
    points = torch.tensor([row.request.rng.random() for row in rows], dtype=torch.float64) * totals[-1]
    tokens = torch.searchsorted(totals, points, right=True)
    for row, token, logprob in zip(rows, tokens.tolist(), (chances[tokens] / totals[-1]).log().tolist(), strict=True):
        row.add(Draw(token, logprob, row.allowed, support))
