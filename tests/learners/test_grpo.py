import statistics
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import gradient, plain_logprobs, stir, stock
from toys import Echo, arena

from drillyard import Task
from drillyard.learners import grpo
from drillyard.learners.imitation import imitate
from drillyard.learners.samples import samples_of
from drillyard.model.sampler import Sampler, Sampling
from drillyard.options import TrainOptions
from drillyard.policies.local import LocalPolicy
from drillyard.policies.scripted import expert

OPTIONS = TrainOptions(pattern_weight=0)


@pytest.fixture
def groups(network):
    tasks = [Task(seed, level=2) for seed in range(3) for _ in range(6)]
    episodes = arena(Echo).play(tasks, LocalPolicy(Sampler(network), Sampling(4, 1.0)), "")
    return [episodes[start : start + 6] for start in (0, 6, 12)]


def levelled(group):
    return [replace(one, turns=tuple(replace(turn, rewards={}) for turn in one.turns)) for one in group]


@given(st.floats(-1e9, 1e9), st.integers(1, 9))
def test_equal_rewards_have_no_advantage_at_all(reward, size):
    assert grpo.advantages([[reward] * size, [0, 1], []]) == [[0.0] * size, [-1, 1], []]


def test_rewards_that_differ_by_rounding_are_equal():
    assert grpo.advantages([[0.1 + 0.2, 0.3], [0.1 + 0.2 - 0.3, 0.0]]) == [[0.0, 0.0]] * 2


@given(st.lists(st.integers(-50, 50), min_size=2).filter(lambda rewards: len(set(rewards)) > 1), st.floats(0.01, 100))
def test_advantages_are_centred_and_free_of_scale(rewards, scale):
    (credits,) = grpo.advantages([rewards])
    assert statistics.fmean(credits) == pytest.approx(0, abs=1e-9)
    assert grpo.advantages([[scale * reward + 3 for reward in rewards]])[0] == pytest.approx(credits, abs=1e-6)
    assert credits[rewards.index(max(rewards))] > 0


def test_clipping_stops_the_gradient_only_where_the_ratio_has_moved_with_the_advantage():
    logprob, zero = torch.tensor([1.5, 1.5, 0.5, 0.5]).log().requires_grad_(), torch.zeros(4)
    grpo.clipped_loss(logprob, zero, zero, torch.tensor([1.0, -1, 1, -1]), 0.2).sum().backward()
    assert logprob.grad.tolist() == pytest.approx([0, 1.5, -0.5, 0])


def test_the_importance_weight_is_capped():
    old = torch.tensor([1.5, 9.0]).log()
    assert grpo.clipped_loss(old, old, torch.zeros(2), torch.ones(2), 0.2).tolist() == pytest.approx([-1.5, -2])


@pytest.mark.parametrize("budget", [1, 10_000])
def test_a_step_compares_whole_episodes_of_a_task_and_divides_by_all_tokens(network, groups, budget):
    groups[1] = levelled(groups[1])  # left out of the backward pass, but counted
    network.forest_budget, model = budget, stock(network)
    metrics = grpo.learn(network, groups, OPTIONS, None, dict)

    loss, tokens = 0, 0
    rewards = torch.tensor([[episode.reward for episode in group] for group in groups])
    centred = rewards - rewards.mean(1, keepdim=True)
    for group, credits in zip(groups, centred / centred[[0, 2]].std(correction=0), strict=True):
        for episode, credit in zip(group, credits, strict=True):
            for turn in episode.turns:  # each scored on its own, from its own prompt
                (sample,) = samples_of(replace(episode, turns=(turn,)))
                loss, tokens = loss - credit * plain_logprobs(model, sample).sum(), tokens + len(sample.draws)
    (loss / tokens).backward()
    fast, plain = gradient(network.model), gradient(model)
    assert (fast - plain).norm() < 1e-3 * plain.norm()
    assert (metrics["tokens"], metrics["equal_groups"]) == (tokens, pytest.approx(1 / 3))
    assert metrics["sampler_gap"] < 1e-4


def test_nothing_is_updated_where_every_group_is_equal(network, groups):
    metrics = grpo.learn(network, list(map(levelled, groups)), OPTIONS, None, lambda: pytest.fail("updated"))
    assert metrics["equal_groups"] == 1


def test_kl_pulls_on_equal_groups_too(network, groups):
    reference = network.snapshot()
    own = stir(network, seed=1).snapshot()
    metrics = grpo.learn(network, list(map(levelled, groups)), TrainOptions(kl=1, pattern_weight=0), reference, dict)
    assert metrics["kl"] > 0
    assert gradient(network.model).norm() > 0
    assert all(torch.equal(own[name], weight) for name, weight in network.weights().items())


def test_the_pattern_term_moves_probability_into_the_pattern(network, groups):
    def inside():
        (sample,) = samples_of(groups[0][0])
        bare = replace(sample, draws=tuple(replace(draw, support=None) for draw in sample.draws))
        return float((plain_logprobs(stock(network), bare) - plain_logprobs(stock(network), sample)).sum().detach())

    before, optimizer = inside(), torch.optim.Adam(network.trainable.values(), 1e-2)
    grpo.learn(network, groups, TrainOptions(pattern_weight=100), None, lambda: optimizer.step() or {})
    assert inside() > before + 0.1


def test_imitation_is_cross_entropy_over_the_whole_vocabulary(network):
    episodes, model = arena(Echo).play([Task(1), Task(2, level=2)], expert, ""), stock(network)
    metrics = imitate(network, episodes)
    samples = [sample for episode in episodes for sample in samples_of(network.chat.transcribe(episode))]
    loss = -torch.cat([plain_logprobs(model, sample) for sample in samples]).mean()
    loss.backward()
    assert metrics == {"loss": pytest.approx(loss.item(), abs=1e-4), "tokens": 6}
    assert torch.allclose(gradient(network.model), gradient(model), atol=1e-5)
