import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import assert_plain_gradient, load, random_tree, stir
from torch.utils._python_dispatch import TorchDispatchMode

from drillyard.model import scoring
from drillyard.model.scoring import score


@given(seed=st.integers(0, 10**6), budget=st.sampled_from([1, 60, 10_000]))
def test_forest_gradients_equal_plain_ones_however_the_batch_is_split(network, seed, budget):
    network.forest_budget = budget
    assert_plain_gradient(network, random_tree(seed))


def test_long_branches_and_many_chunks_of_logits(network, monkeypatch):
    monkeypatch.setattr(scoring, "CELLS", 3 * network.vocabulary)
    assert_plain_gradient(network, random_tree(1, longest=400))


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_bfloat16_gradients_are_near_plain_ones(model, native, checkpointing, monkeypatch):
    if native and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("oneDNN has no bfloat16 on this processor")
    monkeypatch.setattr("drillyard.machine._has_bfloat16", lambda: native)
    monkeypatch.setattr("drillyard.model.kernels.PIECE", 24)
    network = stir(load(model, precision="bfloat16", lora_rank=4, activation_checkpointing=checkpointing))
    assert bool(network.stack) != checkpointing
    assert_plain_gradient(network, random_tree(2), tolerance=0.08)


def test_full_fine_tuning_gradients(model):
    assert_plain_gradient(load(model, full=True), random_tree(3))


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
