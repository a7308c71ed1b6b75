"""A model whose weights are on this machine."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from drillyard.model.forest import ROOT, shared_length
from drillyard.model.network import Network
from drillyard.model.sampler import Request, Sampler
from drillyard.policies.base import View
from drillyard.records import Prompt, Reply, Sampling


@dataclass(frozen=True)
class LocalPolicy:
    sampler: Sampler
    sampling: Sampling
    pattern: bool = True  # keep sampling to the action pattern

    def __call__(self, views: Sequence[View]) -> list[Reply]:
        return self._replies(views, self._prompts(views))

    def first(self, tables: Sequence[Sequence[View]]) -> list[Reply]:
        """Replies to as many of the first tables as the cache holds at once."""
        views, prompts, size, previous = list[View](), list[Prompt](), 0, ROOT
        for table in tables:
            for prompt in (own := self._prompts(table)):
                ids = np.array(prompt.ids, np.int64)
                size, previous = size + len(ids) - shared_length(previous, ids) + self.sampling.max_new_tokens, ids
            if views and size > self.sampler.network.cache_budget:
                break
            views, prompts = [*views, *table], prompts + own
        return self._replies(views, prompts)

    def _prompts(self, views: Sequence[View]) -> list[Prompt]:
        return [self.sampler.network.chat.prompt(view.episode, self.sampling.max_new_tokens) for view in views]

    def _replies(self, views: Sequence[View], prompts: Sequence[Prompt]) -> list[Reply]:
        requests = [
            Request(prompt.ids, view.pattern if self.pattern else None, view.rng, bool(view.episode.tools))
            for prompt, view in zip(prompts, views, strict=True)
        ]
        tools = [view.episode.tools for view in views]
        return list(
            map(
                self.sampler.network.chat.reply,
                prompts,
                self.sampler.sample(requests, self.sampling),
                tools,
                strict=True,
            )
        )


class BorrowedPolicy:
    """The weights in training, as they are within `switch`: with the adapter off, or as they began."""

    def __init__(
        self, network: Network, sampling: Sampling, switch: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._switch, self._policy = switch, LocalPolicy(Sampler(network), sampling)

    def __call__(self, views: Sequence[View]) -> list[Reply]:
        with self._switch():
            return self._policy(views)
