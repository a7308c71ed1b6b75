"""Imitation: raise the likelihood of a scripted player's actions."""

from collections.abc import Sequence

from drillyard.learners.samples import samples_of
from drillyard.model.network import Network
from drillyard.model.scoring import score
from drillyard.records import Episode


def imitate(network: Network, episodes: Sequence[Episode]) -> dict[str, float]:
    """Accumulate the gradient. It covers the whole vocabulary, so the model also learns to do without the pattern."""
    samples = [sample for episode in episodes for sample in samples_of(network.chat.transcribe(episode))]
    tokens = sum(len(sample.positions) for sample in samples)
    logprobs = score(network, samples, 1.0, lambda scores: -scores.logprob / tokens)
    return {"loss": -float(logprobs.mean()), "tokens": tokens}
