"""Imitation: raise the likelihood of what a scripted player did, or of what a data set says."""

import math
from collections.abc import Sequence
from typing import Any

from drillyard.learners.samples import samples_of
from drillyard.model.network import Network
from drillyard.model.scoring import Sample, score
from drillyard.records import Episode


def imitate(network: Network, episodes: Sequence[Episode]) -> dict[str, Any]:
    transcribed = map(network.chat.transcribe, episodes)
    return imitate_samples(network, [sample for episode in transcribed for sample in samples_of(episode)])


def imitate_samples(network: Network, samples: Sequence[Sample]) -> dict[str, Any]:
    """Accumulate the gradient. It covers the whole vocabulary, so the model also learns to do without a pattern."""
    tokens = sum(len(sample.positions) for sample in samples)
    loss = -float(score(network, samples, 1.0, lambda scores: -scores.logprob / tokens).mean())
    return {"loss": loss if math.isfinite(loss) else None, "tokens": tokens}
