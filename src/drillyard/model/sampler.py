"""Sampling on the forest. Keys and values live on between calls for as long as the weights stay the same."""

import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from drillyard.errors import DrillyardError
from drillyard.machine import ran_out, upload
from drillyard.model.cache import Cache
from drillyard.model.draws import draw
from drillyard.model.forest import ROOT, Branch, Forest, Nodes, split
from drillyard.model.network import Network
from drillyard.model.pattern import Guide, Patterns, pack, restrict
from drillyard.records import Draw, Sampling

log = logging.getLogger(__name__)
PREFILL = 1024  # nodes in one forward pass; 8 times as many on a GPU
AHEAD = 8  # tokens that a GPU draws before the host looks at any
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
    def __init__(self, network: Network, records: bool = False) -> None:
        """It `records` where a backward pass will want what it computes."""
        self.network, self._records = network, records
        self._patterns = Patterns(network.chat, network.vocabulary)
        self._unfinished = pack(~torch.isin(torch.arange(network.vocabulary), torch.tensor([*network.chat.stops])))
        self.ahead = 0 if network.device.type == "cpu" else AHEAD
        self.forget()

    def forget(self) -> None:
        """Free the cache."""
        self._forest, self._cache, self._version = Forest(), Cache(0), self.network.version

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Draw]]:
        """A reply to each request, with its terminator unless the length limit cut it.

        Where a GPU runs out of memory, the cache is halved and the work is done again.
        """
        streams = [request.rng.getstate() for request in requests] if self.ahead else []
        while True:
            try:
                return self._sample(requests, sampling)
            except RuntimeError as error:
                if not (self.ahead and ran_out(error)):
                    raise
                if self.network.cache_budget <= max(len(request.prompt) for request in requests):
                    raise DrillyardError(
                        "One prompt alone does not fit in memory. Pass --quantize nf4, or lower --context."
                    ) from error
            self.network.cache_budget //= 2
            log.warning("Memory ran out, so the cache now holds at most %d tokens.", self.network.cache_budget)
            self.network.recorder.release()
            self.forget()
            for request, stream in zip(requests, streams, strict=True):
                request.rng.setstate(stream)

    @torch.inference_mode()
    def _sample(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Draw]]:
        rows = [_Row(request, list(request.prompt), self._guide(request, sampling)) for request in requests]
        prompts = [request.prompt for request in requests]
        for part in split(prompts, self.network.cache_budget, sampling.max_new_tokens):
            self._make_room([prompts[index] for index in part], len(part) * sampling.max_new_tokens)
            self.network.heap.tidy()  # what the backward pass left would come on top of the cache
            live = [rows[index] for index in part]
            while live := [row for row in live if self._has_choice(row, sampling)]:
                self._compute(live)
                (self._draw_ahead if self.ahead else self._draw)(live, sampling)
        return [row.draws for row in rows]

    def _guide(self, request: Request, sampling: Sampling) -> Guide | None:
        return (
            None
            if request.pattern is None
            else Guide(self._patterns, request.pattern, request.tools, sampling.max_new_tokens)
        )

    def _make_room(self, prompts: Sequence[tuple[int, ...]], reserve: int) -> None:
        """A full cache drops what these prompts do not start with."""
        network, holds = self.network, self._version == self.network.version
        if holds and len(self._forest) + self._forest.missing(prompts) + reserve <= self._cache.capacity:
            return
        network.recorder.stop(self._forest)
        if (needed := Forest().missing(prompts) + reserve) <= self._cache.capacity and holds:
            self._forest, origins = self._forest.pruned(prompts)
            self._cache.keep(origins)
            return
        self.forget()
        self._cache = Cache(capacity := max(network.cache_budget, needed))
        if self._records and network.stack:
            self._cache = network.recorder.start(self._forest, capacity, network.forest_budget)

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
        size, most = 0, PREFILL * (1 if self.network.device.type == "cpu" else 8)
        for row in rows:
            branch = self._forest.grow(row.pending, row.path)
            row.path, row.pending = branch.path, []
            for piece in branch.pieces(most):
                size += len(piece)
                if not batches or size > most:
                    batches.append([])
                    size = len(piece)
                batches[-1].append(piece)
        for batch in batches:
            self.network.extend(self._forest, batch, self._cache)

    def _draw(self, rows: Sequence[_Row], sampling: Sampling) -> None:
        """Add a token to each row. Rows at one node share a distribution, and each draws from its own stream."""
        cohorts: dict[tuple[int, bytes | None], list[_Row]] = {}
        for row in rows:
            cohorts.setdefault((int(row.path[-1]), self._support(row, sampling)), []).append(row)
        keys = list(cohorts)
        for chunk in (keys[start : start + ROWS] for start in range(0, len(keys), ROWS)):
            hidden = self._cache.slots["hidden"][[node for node, _ in chunk]]
            logits = restrict(self.network.logits(hidden), [support for _, support in chunk])
            _require_finite(logits.amax(1))
            points = pad_sequence([_points(cohorts[key], sampling, torch.float64) for key in chunk], batch_first=True)
            drawn = draw(logits, points, sampling)
            for at, (key, *own) in enumerate(zip(chunk, drawn.tokens.tolist(), drawn.logprobs.tolist(), strict=True)):
                support = key[1] if drawn.kept is None else pack(drawn.kept[at])
                for row, token, logprob in zip(cohorts[key], *own, strict=False):
                    row.add(Draw(token, logprob, row.allowed, support))

    def _draw_ahead(self, rows: Sequence[_Row], sampling: Sampling) -> None:
        """Add several tokens to each row, and wait for the device only once. What follows a reply's end is dropped.

        A pattern decides each token's choices on the host, so with one there is no going ahead.
        """
        network, paths, steps = self.network, [row.path for row in rows], []
        room = min(sampling.max_new_tokens - len(row.draws) for row in rows)
        count = min(self.ahead, room) if network.shares and not any(row.guide for row in rows) else 1
        hidden = self._cache.slots["hidden"][upload([int(path[-1]) for path in paths], network.device)]
        for number in range(count):
            supports = [self._support(row, sampling, number) for row in rows]
            logits = restrict(network.logits(hidden), supports)
            drawn = draw(logits, upload(_points(rows, sampling, torch.float32), network.device)[:, None], sampling)
            steps.append((drawn, supports, logits.amax(1)))
            if number + 1 < count:
                branches = list(map(self._forest.guess, paths))
                hidden = network.extend(self._forest, branches, self._cache, drawn.tokens[:, 0])
                paths = [branch.path for branch in branches]
        _require_finite(torch.cat([tops for _, _, tops in steps]))
        tokens, logprobs = (torch.cat(part, 1).tolist() for part in zip(*(step[0][:2] for step in steps), strict=True))
        kept = [None if step[0].kept is None else step[0].kept.cpu() for step in steps]
        for index, (row, path) in enumerate(zip(rows, paths, strict=True)):
            for number, (token, members) in enumerate(zip(tokens[index], kept, strict=True)):
                if row.pending:  # the device has computed it already
                    row.path = path[: len(row.path) + 1]
                    self._forest.settle(row.path, row.pending.pop())
                support = steps[number][1][index] if members is None else pack(members[index])
                row.add(Draw(token, logprobs[index][number], row.allowed, support))
                if token in network.chat.stops:
                    break

    def _support(self, row: _Row, sampling: Sampling, ahead: int = 0) -> bytes | None:
        return row.allowed or (self._unfinished if len(row.draws) + ahead < sampling.min_new_tokens else None)


def _points(rows: Sequence[_Row], sampling: Sampling, dtype: torch.dtype) -> Tensor:
    """Each from its row's own stream, which greedy sampling leaves alone."""
    return torch.tensor([row.request.rng.random() if sampling.temperature else 0.0 for row in rows], dtype=dtype)


def _require_finite(tops: Tensor) -> None:
    if not tops.isfinite().all():
        raise DrillyardError("The model's logits are not finite. Lower --learning-rate, or check its weights.")
