import re
from collections import Counter

import pytest
import torch
from tiny import plain_logprobs, requests, stir, stock

from drillyard import InputError
from drillyard.model.sampler import Sampler
from drillyard.model.scoring import Sample, score
from drillyard.records import Sampling

PROMPTS = [(0, 5, 6, 7), (0, 5, 6, 7), (0, 5, 9), (0, 11, 12, 13, 14, 15)] * 2


def as_samples(prompts, replies):
    return [
        Sample((*prompt, *(draw.token for draw in draws)), tuple(range(len(prompt), len(prompt) + len(draws))), draws)
        for prompt, draws in zip(prompts, map(tuple, replies), strict=True)
    ]


@pytest.mark.parametrize("pattern", [None, r"say (yes|no) [0-9]{1,3}"])
@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.6, 1.0), (1.4, 0.7)])
def test_the_trainer_scores_tokens_as_the_sampler_drew_them(network, pattern, temperature, top_p):
    """The model has dropout, which must be off on both sides."""
    replies = Sampler(network).sample(requests(PROMPTS, pattern), Sampling(14, temperature, top_p))
    samples = as_samples(PROMPTS, replies)
    drawn = torch.tensor([draw.logprob for draws in replies for draw in draws])
    assert drawn.min() < -1
    assert (score(network, samples, temperature, lambda scores: scores.logprob) - drawn).abs().max() < 1e-4
    plain = torch.cat([plain_logprobs(stock(network), sample, temperature) for sample in samples])
    assert (plain - drawn).abs().max() < 1e-4


def test_greedy_replies_equal_those_of_transformers(network):
    model = stock(network)
    for prompt, draws in zip(PROMPTS, Sampler(network).sample(requests(PROMPTS), Sampling(10)), strict=True):
        ids = torch.tensor([prompt])
        expected = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=10)
        assert [draw.token for draw in draws] == expected[0, len(prompt) :].tolist()


def test_draws_follow_their_stated_probabilities(network):
    replies = Sampler(network).sample(requests([(0, 5)] * 3000, "[1-4]"), Sampling(2, 0.5))
    counts = Counter(draws[0] for draws in replies)
    assert len(counts) == 4
    assert all(abs(count / 3000 - torch.tensor(draw.logprob).exp()) < 0.03 for draw, count in counts.items())


def test_replies_keep_to_the_pattern_and_end(network):
    pattern = r"(yes|no) [a-cé]{1,3}"
    for draws in Sampler(network).sample(requests(PROMPTS, pattern), Sampling(20, 1.0)):
        reply = network.chat.reply(None, draws)
        assert re.fullmatch(pattern, reply.text)
        assert not reply.truncated


def test_forced_tokens_cost_no_computation(network, computed):
    sampler = Sampler(network)
    (draws,) = sampler.sample(requests([(0, 5)], "hello there"), Sampling(20, 1.0))
    assert network.chat.reply(None, draws).text == "hello there"
    assert sum(computed) == 0


def test_keys_and_values_live_until_the_weights_change(network, computed):
    sampler, prompt = Sampler(network), tuple(range(3, 40))
    sampler.sample(requests([prompt] * 4), Sampling(1))
    assert sum(computed) == len(prompt)
    sampler.sample(requests([(*prompt, 4, 5)]), Sampling(1))
    assert sum(computed) == len(prompt) + 2
    stir(network, seed=1)
    sampler.sample(requests([prompt]), Sampling(1))
    assert sum(computed) == 2 * len(prompt) + 2


def test_a_small_cache_gives_the_same_replies(network):
    def tokens():
        replies = Sampler(network).sample(requests(PROMPTS), Sampling(8, 1.0))
        return [[draw.token for draw in draws] for draws in replies]

    roomy = tokens()
    network.cache_budget = 5
    assert tokens() == roomy


def test_a_pattern_that_cannot_guide_sampling_is_refused(network):
    with pytest.raises(InputError, match="look-around"):
        Sampler(network).sample(requests([(0, 5)], r"(?=a)\w"), Sampling(4))
