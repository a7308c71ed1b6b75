"""From episodes to samples."""

from drillyard.model.scoring import Sample
from drillyard.records import Episode


def samples_of(episode: Episode) -> list[Sample]:
    """The targets are the tokens that the agent wrote. Turns merge for as long as each extends the one before."""
    samples: list[Sample] = []
    for turn in episode.turns:
        prompt, draws = turn.reply.prompt, turn.reply.draws
        assert prompt, "only a local model's replies, or transcribed ones, can be trained on"
        ids = (*prompt.ids, *(draw.token for draw in draws))
        positions = tuple(range(len(prompt.ids), len(ids)))
        if samples and prompt.ids[: len(samples[-1].ids)] == samples[-1].ids:
            earlier = samples.pop()
            positions, draws = earlier.positions + positions, earlier.draws + draws
        samples.append(Sample(ids, positions, draws))
    return samples
