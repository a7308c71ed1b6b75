import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import gradient, load, plain_logprobs, save_tiny, stir, stock
from torch.utils._python_dispatch import TorchDispatchMode

from drillyard.model import scoring
from drillyard.model.scoring import Sample, score
from drillyard.records import Draw


def random_tree(seed, count=6, longest=40):
    """Samples that branch from each other at random places. Some are equal, and some share nothing."""
    rng, rows, samples = random.Random(seed), [()], []
    for _ in range(count):
        stem = rng.choice(rows)
        ids = stem[: rng.randint(0, len(stem))] + tuple(rng.choices(range(3, 9), k=rng.randint(2, longest)))
        rows.append(ids := stem if stem and rng.random() < 0.15 else ids)
        positions = tuple(sorted(rng.sample(range(1, len(ids)), min(len(ids) - 1, 5))))
        samples.append(Sample(ids, positions, tuple(Draw(ids[position]) for position in positions)))
    return samples


def assert_plain_gradient(network, samples, tolerance=1e-4):
    """The loss is not linear, so sharing a node's loss as well as its state would show."""
    weights = torch.randn(sum(len(sample.draws) for sample in samples), generator=torch.Generator().manual_seed(0))
    logprobs = score(network, samples, 0.8, lambda scores: weights[scores.number] * (scores.logprob + 5) ** 2)
    model = stock(network)
    model.zero_grad()
    expected = torch.cat([plain_logprobs(model, sample, 0.8) for sample in samples])
    (weights * (expected + 5) ** 2).sum().backward()
    fast, plain = gradient(network.model), gradient(model)
    assert (logprobs - expected).abs().max() < tolerance
    assert 0 < (fast - plain).norm() + 1e-30 < tolerance * plain.norm()


@given(seed=st.integers(0, 10**6), budget=st.sampled_from([1, 60, 10_000]))
def test_forest_gradients_equal_plain_ones_however_the_batch_is_split(network, seed, budget):
    network.forest_budget = budget
    assert_plain_gradient(network, random_tree(seed))


def test_long_branches_and_many_chunks_of_logits(network, monkeypatch):
    monkeypatch.setattr(scoring, "CELLS", 3 * network.vocabulary)
    assert_plain_gradient(network, random_tree(1, longest=400))


def test_bfloat16_gradients_are_near_plain_ones(model):
    network = stir(load(model, precision="bfloat16", lora_rank=4))
    assert_plain_gradient(network, random_tree(2), tolerance=0.08)


def test_full_fine_tuning_gradients(model):
    assert_plain_gradient(load(model, full=True), random_tree(3))


@pytest.mark.parametrize(
    ("family", "changes", "shares"),
    [
        ("qwen3", {"head_dim": 16}, True),
        ("mistral", {"sliding_window": 12}, True),
        (
            "gemma3_text",
            {"head_dim": 8, "sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
            True,
        ),
        ("gpt2", {}, True),
        ("granitemoe", {"num_local_experts": 2, "logits_scaling": 3.0}, True),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, False),
    ],
)
def test_other_architectures(tmp_path, family, changes, shares):
    folder = str(save_tiny(tmp_path, family, **changes))
    network = stir(load(folder, lora_rank=2))
    assert network.shares == shares
    assert not any("router" in name for name in network.trainable)
    assert_plain_gradient(network, random_tree(4))


def test_logits_do_not_grow_with_the_batch(network, monkeypatch):
    class Largest(TorchDispatchMode):
        rows = 0

        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (network.vocabulary,):
                self.rows = max(self.rows, result.numel() // network.vocabulary)
            return result

    monkeypatch.setattr(scoring, "CELLS", 40 * network.vocabulary)
    with Largest() as largest:
        logprobs = score(network, random_tree(5, count=100), 1.0, lambda scores: -scores.logprob)
    assert len(logprobs) > 400
    assert largest.rows == 40
