"""A model whose weights are on this machine."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from drillyard.model.network import Network
from drillyard.model.sampler import Request, Sampler
from drillyard.policies.base import View
from drillyard.records import Reply, Sampling


@dataclass(frozen=True)
class LocalPolicy:
    sampler: Sampler
    sampling: Sampling
    pattern: bool = True  # keep sampling to the action pattern

    def __call__(self, views: Sequence[View]) -> list[Reply]:
        chat = self.sampler.network.chat
        prompts = [chat.prompt(view.episode, self.sampling.max_new_tokens) for view in views]
        requests = [
            Request(prompt.ids, view.pattern if self.pattern else None, view.rng, bool(view.episode.tools))
            for prompt, view in zip(prompts, views, strict=True)
        ]
        tools = [view.episode.tools for view in views]
        return list(map(chat.reply, prompts, self.sampler.sample(requests, self.sampling), tools))


class BorrowedPolicy:
    """The weights in training, as they are within `switch`: with the adapter off, or as they began."""

    def __init__(
        self, network: Network, sampling: Sampling, switch: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._network, self._switch, self._policy = network, switch, LocalPolicy(Sampler(network), sampling)

    def __call__(self, views: Sequence[View]) -> list[Reply]:
        version = self._network.version
        with self._switch():
            replies = self._policy(views)
        self._network.version = version  # the weights are as they were, so every sampler's cache still holds
        return replies
