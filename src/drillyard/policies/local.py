"""A model whose weights are on this machine."""

from collections.abc import Sequence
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
            Request(prompt.ids, view.pattern if self.pattern else None, view.rng)
            for prompt, view in zip(prompts, views, strict=True)
        ]
        return list(map(chat.reply, prompts, self.sampler.sample(requests, self.sampling)))


class BasePolicy:
    """A trained model's own weights, with its adapter off."""

    def __init__(self, network: Network, sampling: Sampling) -> None:
        self._network, self._policy = network, LocalPolicy(Sampler(network), sampling)

    def __call__(self, views: Sequence[View]) -> list[Reply]:
        with self._network.without_adapter():
            return self._policy(views)
