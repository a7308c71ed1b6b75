from dataclasses import replace

import pytest
import torch
from tiny import gradient, plain_logprobs, stir, stock
from toys import Echo, arena

from drillyard import Task
from drillyard.learners.algorithms import ALGORITHMS
from drillyard.learners.critic import DAMPING
from drillyard.learners.imitation import imitate
from drillyard.learners.reinforce import learn
from drillyard.learners.samples import samples_of
from drillyard.model.pattern import restrict
from drillyard.model.sampler import Sampler
from drillyard.options import TrainOptions
from drillyard.policies.local import LocalPolicy
from drillyard.policies.scripted import expert
from drillyard.records import Sampling

GRPO = ALGORITHMS["grpo"]
OPTIONS = TrainOptions(pattern_weight=0)


@pytest.fixture
def groups(network):
    tasks = [Task(seed, level=2) for seed in range(3) for _ in range(6)]
    episodes = arena(Echo).play(tasks, LocalPolicy(Sampler(network), Sampling(4, 1.0)), "")
    return [episodes[start : start + 6] for start in (0, 6, 12)]


def levelled(group):
    return [replace(one, turns=tuple(replace(turn, rewards={}) for turn in one.turns)) for one in group]


@pytest.mark.parametrize("budget", [1, 10_000])
def test_a_step_compares_whole_episodes_of_a_task_and_divides_by_all_tokens(network, groups, budget):
    groups[1] = levelled(groups[1])  # left out of the backward pass, but counted
    network.forest_budget, model = budget, stock(network)
    metrics = learn(network, groups, GRPO, OPTIONS, None, dict)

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


def logprobs_of(model, episode):
    return torch.cat([plain_logprobs(model, sample) for sample in samples_of(episode)])


def assert_same_gradient(network, model):
    fast, plain = gradient(network.model), gradient(model)
    assert (fast - plain).norm() < 1e-3 * plain.norm()


@pytest.mark.parametrize("name", ["rloo", "dr_grpo", "dapo", "gspo", "rejection"])
def test_each_variant_has_the_gradient_of_its_papers_loss(name, network, groups):
    groups[1], model = levelled(groups[1]), stock(network)
    learn(network, groups, ALGORITHMS[name], OPTIONS, None, dict)
    episodes = [episode for group in groups for episode in group]
    rewards = torch.tensor([[episode.reward for episode in group] for group in groups])
    centred = rewards - rewards.mean(1, keepdim=True)
    standard, others = (
        (centred / centred.std(1, correction=0, keepdim=True)).nan_to_num(),
        (rewards.sum(1, True) - rewards) / 5,
    )
    logprobs = [logprobs_of(model, episode) for episode in episodes]
    sums, lengths = torch.stack([part.sum() for part in logprobs]), torch.tensor(list(map(len, logprobs)))
    solved = torch.tensor([episode.solved for episode in episodes])
    gains = {
        "rloo": ((rewards - others).flatten() * sums).mean(),
        "dr_grpo": (centred.flatten() * sums).mean() / OPTIONS.max_new_tokens,
        "dapo": (standard.flatten() * sums).sum() / lengths.view(3, 6)[[0, 2]].sum(),
        "gspo": (standard.flatten() * sums / lengths).mean(),
        "rejection": sums[solved].sum() / lengths[solved].sum(),
    }
    (-gains[name]).backward()
    assert_same_gradient(network, model)


def test_gspo_clips_whole_episodes(network, groups):
    episodes, models = [episode for group in groups for episode in group], [stock(network)]

    def update():
        if len(models) == 1:
            network.model.zero_grad()
            models.append(stock(stir(network, seed=1)))
        return {}

    metrics = learn(
        network, groups, ALGORITHMS["gspo"], TrainOptions(pattern_weight=0, epochs=2, clip=0.03), None, update
    )
    rewards = torch.tensor([[episode.reward for episode in group] for group in groups])
    advantage = ((rewards - rewards.mean(1, True)) / rewards.std(1, correction=0, keepdim=True)).flatten()
    old, new = (torch.stack([logprobs_of(model, episode).mean() for episode in episodes]) for model in models)
    ratio = (new - old.detach()).exp()
    (-torch.minimum(ratio * advantage, ratio.clamp(0.97, 1.03) * advantage).mean()).backward()
    assert 0 < metrics["clipped"] < 1
    assert_same_gradient(network, models[1])


def test_ppo_has_the_gradient_of_the_plain_loss(network, groups, tmp_path):
    network.add_value_head(tmp_path)
    network.weights()["value_head.weight"].copy_(torch.linspace(-0.02, 0.02, 32))
    model, head = stock(network), network.snapshot()["value_head.weight"].requires_grad_()
    options = TrainOptions(pattern_weight=0, entropy=0.3, discount=0.9, gae_lambda=0.8)
    episodes = [episode for group in groups for episode in group]
    assert {"solved", "out_of_turns"} == {episode.outcome for episode in episodes}
    learn(network, groups, ALGORITHMS["ppo"], options, None, dict)

    def read(prompt):
        state = model(input_ids=torch.tensor([prompt.ids]), output_hidden_states=True).hidden_states[-1][0, -1]
        return torch.nn.functional.layer_norm(state, state.shape)

    features, advantages, sums, entropy, tokens = [], [], [], 0, 0
    for episode in episodes:
        following = (read(network.chat.prompt(episode, 1)) @ head[0]).item() if episode.outcome == "out_of_turns" else 0
        running = 0
        for turn in reversed(episode.turns):
            features.append(read(turn.reply.prompt))
            value = (features[-1] @ head[0]).item()
            running = sum(turn.rewards.values()) + 0.9 * following - value + 0.72 * running
            following = value
            (sample,) = samples_of(replace(episode, turns=(turn,)))
            logits = model(input_ids=torch.tensor([sample.ids])).logits[0, sample.positions[0] - 1 : -1]
            spread = torch.distributions.Categorical(logits=restrict(logits, [draw.support for draw in sample.draws]))
            advantages.append(running)
            sums.append(plain_logprobs(model, sample).sum())
            entropy, tokens = entropy + spread.entropy().sum(), tokens + len(sample.draws)
    features, advantages = torch.stack(features), torch.tensor(advantages)
    whitened = (advantages - advantages.mean()) / advantages.std(correction=0)
    rows = torch.cat([features.detach(), (DAMPING * len(features)) ** 0.5 * torch.eye(32)])  # ridge regression
    refitted = head + torch.linalg.lstsq(rows, torch.cat([advantages, torch.zeros(32)])).solution
    torch.testing.assert_close(network.weights()["value_head.weight"], refitted)
    error = (features @ refitted[0] - (features @ head[0] + advantages).detach()).square().sum() / 2
    ((0.5 * error - (whitened * torch.stack(sums)).sum() - 0.3 * entropy) / tokens).backward()
    torch.testing.assert_close(network.trainable["value_head.weight"].grad, head.grad, atol=1e-5, rtol=1e-3)
    assert_same_gradient(network, model)


def test_nothing_is_updated_where_every_group_is_equal(network, groups):
    metrics = learn(network, list(map(levelled, groups)), GRPO, OPTIONS, None, lambda: pytest.fail("updated"))
    assert metrics["equal_groups"] == 1


def test_kl_pulls_on_equal_groups_too(network, groups):
    reference = network.snapshot()
    own = stir(network, seed=1).snapshot()
    metrics = learn(network, list(map(levelled, groups)), GRPO, TrainOptions(kl=1, pattern_weight=0), reference, dict)
    assert metrics["kl"] > 0
    assert gradient(network.model).norm() > 0
    assert all(torch.equal(own[name], weight) for name, weight in network.weights().items())


def test_the_pattern_term_moves_probability_into_the_pattern(network, groups):
    def inside():
        (sample,) = samples_of(groups[0][0])
        bare = replace(sample, draws=tuple(replace(draw, support=None) for draw in sample.draws))
        return float((plain_logprobs(stock(network), bare) - plain_logprobs(stock(network), sample)).sum().detach())

    before, optimizer = inside(), torch.optim.Adam(network.trainable.values(), 1e-2)
    learn(network, groups, GRPO, TrainOptions(pattern_weight=100), None, lambda: optimizer.step() or {})
    assert inside() > before + 0.1


def test_imitation_is_cross_entropy_over_the_whole_vocabulary(network):
    episodes, model = arena(Echo).play([Task(1), Task(2, level=2)], expert, ""), stock(network)
    metrics = imitate(network, episodes)
    samples = [sample for episode in episodes for sample in samples_of(network.chat.transcribe(episode))]
    loss = -torch.cat([plain_logprobs(model, sample) for sample in samples]).mean()
    loss.backward()
    assert metrics == {"loss": pytest.approx(loss.item(), abs=1e-4), "tokens": 6}
    assert torch.allclose(gradient(network.model), gradient(model), atol=1e-5)
