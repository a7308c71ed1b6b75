"""The code for GPUs, as far as a CPU can run it. tests/heavy/gpu.py needs a real one."""

import json
from itertools import pairwise

import pytest
import torch
from tiny import assert_plain_gradient, load, played, random_tree, requests, save_tiny, stir
from torch.nn.attention.bias import causal_lower_right
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from toys import Echo

import drillyard
from drillyard import DrillyardError, InputError
from drillyard.model import fused, sizing
from drillyard.model import network as networks
from drillyard.model.graphs import Graphs
from drillyard.model.loading import load_chat, load_model
from drillyard.model.sampler import Sampler
from drillyard.model.scoring import Sample, score
from drillyard.options import TrainOptions
from drillyard.records import Sampling

PROMPTS = [(5, 6, 7), (5, 6, 7), (5, 6, 8, 9), (4,)]
aten = torch.ops.aten


def flash(query, key, value, query_starts, key_starts, most_queries, most_keys, *_, scale, window_size_left=None, **__):
    """What flash attention documents: the mask is aligned to the last key."""
    outputs = []
    for queries, keys in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        q, k, v = (rows[slice(*span)].transpose(0, 1) for rows, span in ((query, queries), (key, keys), (value, keys)))
        assert q.shape[1] <= most_queries and k.shape[1] <= most_keys
        mask = causal_lower_right(q.shape[1], k.shape[1])._materialize()
        mask = mask if window_size_left is None else mask.triu(k.shape[1] - q.shape[1] - window_size_left)
        outputs.append(torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True))
    return torch.cat(outputs, 1).transpose(0, 1), None, None, None


def flash_backward(gradient, query, key, value, output, totals, *rest, **settings):
    with torch.enable_grad():
        inputs = [each.clone().requires_grad_() for each in (query, key, value)]
        return torch.autograd.grad(flash(*inputs, *rest, **settings)[0], inputs, gradient)


@pytest.fixture
def captures(monkeypatch):
    """A graph stands in as the first call's closure, which is as blind as a graph to all but its inputs."""
    works = []
    monkeypatch.setattr(networks, "has_kernel", lambda *_: True)
    monkeypatch.setattr(fused, "_forward", flash)
    monkeypatch.setattr(fused, "_backward", flash_backward)
    monkeypatch.setattr(Graphs, "_captured", lambda self, work: works.append(work) or work)
    return works


@pytest.mark.parametrize(("family", "changes"), [("llama", {}), ("mistral", {"sliding_window": 12}), ("gpt2", {})])
def test_branches_as_sequences_of_a_flash_kernel(family, changes, tmp_path, captures):
    network = stir(load(save_tiny(tmp_path, family, **changes), lora_rank=2))
    assert network._fused
    assert_plain_gradient(network, random_tree(1))


@pytest.mark.parametrize("budget", [70, 10_000])
@pytest.mark.parametrize("pattern", [None, "[a-z]{2}~~[a-z]"])
def test_graphs_serve_step_after_step(model, captures, pattern, budget):
    network, counts = load(model, lora_rank=2), []
    network.forest_budget, sampler = budget, Sampler(network, records=True)
    for step in range(3):
        samples = played(stir(network, step), pattern, sampler)
        drawn = [draw.logprob for sample in samples for draw in sample.draws]
        assert_plain_gradient(network, samples)
        assert score(network, samples, 0.8).tolist() == pytest.approx(drawn, abs=1e-4)
        counts.append(len(captures))
    assert network._fused and counts[0] > 1 and (counts[0] == counts[2]) == (budget > 70)


def test_a_flash_kernel_that_fails_is_named_and_not_used(model, monkeypatch, caplog):
    monkeypatch.setattr(networks, "has_kernel", lambda *_: True)
    assert_plain_gradient(stir(load(model, lora_rank=2)), random_tree(1))
    assert "Flash attention does not serve" in caplog.text


@pytest.mark.parametrize("sampling", [Sampling(20), Sampling(20, 1.0), Sampling(20, 0.7, 0.8, 3)])
@pytest.mark.parametrize("pattern", [None, "[a-z ]{1,9}"])
def test_drawing_ahead_gives_the_same_replies_and_leaves_a_sound_cache(network, sampling, pattern):
    network.chat.stops |= set(range(10, 60))  # so that replies end at all sorts of places
    plain, ahead = Sampler(network), Sampler(network)
    ahead.ahead, prompts = 8, PROMPTS
    for _ in range(2):
        expected, drawn = (sampler.sample(requests(prompts, pattern), sampling) for sampler in (plain, ahead))
        flat = [[draw for draws in replies for draw in draws] for replies in (expected, drawn)]
        assert [(draw.token, draw.support) for draw in flat[0]] == [(draw.token, draw.support) for draw in flat[1]]
        assert [draw.logprob for draw in flat[0]] == pytest.approx([draw.logprob for draw in flat[1]], abs=1e-4)
        prompts = [(*prompt, *(draw.token for draw in draws), 7) for prompt, draws in zip(prompts, drawn, strict=True)]


class Elsewhere(TorchDispatchMode):
    """Lets the meta device pass for a GPU. What is fetched from it is ones, and each fetch is a wait."""

    waits = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        places = {
            each.device.type for each in tree_leaves((arguments, keywords)) if torch.is_tensor(each) and each.ndim
        }
        indexes = function in (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)
        assert len(places) < 2 or (indexes and arguments[0].is_meta), f"{function} mixes devices"
        if function is aten._local_scalar_dense.default and arguments[0].is_meta:
            self.waits += 1
            return True
        if function is aten._to_copy.default and arguments[0].is_meta and keywords.get("device") == torch.device("cpu"):
            self.waits += 1
            return torch.ones(arguments[0].shape, dtype=arguments[0].dtype)
        return function(*arguments, **keywords)


@pytest.mark.parametrize("stack", [False, True])
def test_no_tensor_is_on_the_wrong_device_and_decoding_seldom_waits(model, monkeypatch, stack):
    monkeypatch.setattr(networks.Stack, "serves", lambda body: stack)
    options = TrainOptions(precision="float32", lora_rank=2)
    weights = load_model(model, options, chat := load_chat(model, options, 100)).to("meta")
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda device: None)
    monkeypatch.setattr(networks.Network, "_activation_bytes", lambda self: 1000)
    monkeypatch.setattr(Sampler, "_sample", torch.no_grad()(Sampler._sample.__wrapped__))
    with Elsewhere() as device:
        network, device.waits = networks.Network(weights, chat, 0.01), 0
        assert [len(draws) for draws in Sampler(network).sample(requests(PROMPTS), Sampling(32, 1.0))] == [32] * 4
        assert device.waits <= 3 * 32 / 8
        drawn = Sampler(network).sample(requests(PROMPTS, "[a-z]{5}"), Sampling(1, 1.0, 0.9))
        network.add_value_head(sizing.Path(model))
        samples = [Sample((5, 6, 7), (2,), tuple(drawn[0])), *random_tree(0)]
        score(network, samples, 0.9, lambda scores: scores.logprob + scores.allowed + scores.value)
    assert all(weight.grad.is_meta for weight in network.trainable.values())


def test_float16_scales_the_loss_and_resumes(model, quick):
    network = stir(load(model, precision="float16", lora_rank=4))
    network.scaler.update(new_scale=8.0)
    assert_plain_gradient(network, random_tree(2), tolerance=0.02)
    drillyard.train(Echo, **quick | {"precision": "float16"}, warm_start=6)
    assert drillyard.resume(quick["out"], 5)["skipped_steps"] < 11


def test_running_out_of_memory_halves_the_forest_and_gives_the_same_gradient(network, monkeypatch, caplog):
    def hidden(forest, branches, *rest):
        calls.append(len(forest))
        if len(calls) > 1 and len(forest) > most:  # after some of the gradient is there
            torch.empty(2**60, dtype=torch.uint8)
        return plain(forest, branches, *rest)

    plain, calls, most, network.forest_budget = network.hidden, [], 90, 200
    monkeypatch.setattr(network, "hidden", hidden)
    assert_plain_gradient(network, random_tree(3, count=20, longest=20) + random_tree(5, count=20, longest=20))
    assert network.forest_budget <= 100 and "Memory ran out" in caplog.text
    most = 1
    with pytest.raises(DrillyardError, match="alone does not fit"):
        score(network, random_tree(3), 1.0)


def test_offloading_changes_no_gradient(model):
    assert_plain_gradient(stir(load(model, lora_rank=2, offload=True)), random_tree(1))


def test_four_bits_train_and_merge_into_the_original_weights(quick, tmp_path):
    base = save_tiny(tmp_path / "base", hidden_size=64, intermediate_size=128)
    network = stir(load(base, lora_rank=2, quantize="nf4"))
    assert {weight.dtype for name, weight in network.model.named_parameters() if "base_layer" in name} == {torch.uint8}
    assert_plain_gradient(network, random_tree(1))
    report = drillyard.train(
        Echo, **quick | {"model": base, "steps": 1}, warm_start=30, warm_learning_rate=0.02, quantize="nf4"
    )
    assert report["after"]["reward"] > report["before"]["reward"]
    assert drillyard.export(quick["out"], out=tmp_path / "merged")["difference"] < 1e-3
    assert "quantization_config" not in json.loads((tmp_path / "merged/config.json").read_text())


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_read(model, tmp_path, monkeypatch):
    folder = save_tiny(tmp_path)
    sizes = {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28, "num_attention_heads": 24}
    sizes |= {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 128256, "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | sizes))
    monkeypatch.setattr(sizing, "room_on", lambda device: 6e9)
    with pytest.raises(InputError, match=r"weights take 6\.4 and their training 0\.5.*pass --quantize nf4"):
        load(folder, "bfloat16", lora_rank=16)


def test_dropout_reaches_an_adapter_on_four_bits(tmp_path):
    network = stir(load(save_tiny(tmp_path, hidden_size=64, intermediate_size=128), lora_rank=2, quantize="nf4"))
    with network.dropout(0.5, 0):
        dropped = score(network, random_tree(1), 1.0)
    assert not torch.allclose(dropped, score(network, random_tree(1), 1.0))
