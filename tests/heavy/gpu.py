"""On whatever GPU there is, with nothing to download. `.ci/gpu` runs this."""

import pytest
import torch
from tiny import assert_plain_gradient, load, plain_logprobs, played, random_tree, requests, save_tiny, stir, stock
from toys import Echo

import drillyard
from drillyard.model.fused import has_kernel
from drillyard.model.sampler import Sampler
from drillyard.model.scoring import Sample, score
from drillyard.records import Sampling

TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1, "float16": 0.03}
WIDE = {"hidden_size": 128, "intermediate_size": 128, "initializer_range": 0.05}


def test_there_is_a_gpu_and_it_is_chosen(model):
    assert load(model, "auto").device.type != "cpu"


def assert_as_drawn(network, samples, temperature, tolerance):
    drawn = torch.tensor([draw.logprob for sample in samples for draw in sample.draws])
    model = stock(network)
    plain = torch.cat([plain_logprobs(model, sample, temperature) for sample in samples])
    assert (plain - drawn).abs().max() < tolerance


def replies(sampler, prompts, sampling):
    drawn = sampler.sample(requests(prompts), sampling)
    rows = [(*prompt, *(draw.token for draw in draws)) for prompt, draws in zip(prompts, drawn, strict=True)]
    return [
        Sample(ids, tuple(range(len(prompt), len(ids))), tuple(draws))
        for ids, prompt, draws in zip(rows, prompts, drawn, strict=True)
    ]


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {}), ("mistral", {"sliding_window": 12}), ("qwen3", {"head_dim": 32}), ("gpt2", {})],
)
def test_gradients_and_sampling(precision, family, changes, tmp_path):
    network = stir(load(save_tiny(tmp_path, family, **WIDE, **changes), precision, lora_rank=2))
    assert network.shares and network._fused == has_kernel(network.device, getattr(torch, precision))
    assert bool(network.stack) == (family != "gpt2" and network.device.type == "cuda")
    if network.scaler:
        network.scaler.update(new_scale=8.0)
    assert_plain_gradient(network, random_tree(1), TOLERANCES[precision])
    sampler = Sampler(network, records=True)
    for step, pattern in enumerate([None, "[a-z]{2}~~[a-z]", None]):  # the last step replays the first one's graphs
        samples = played(stir(network, step), pattern, sampler)
        assert_as_drawn(network, samples, 0.8, TOLERANCES[precision])
        assert_plain_gradient(network, samples, TOLERANCES[precision])


def test_the_cache_and_the_tape_grow_under_their_graphs(tmp_path):
    network = stir(load(save_tiny(tmp_path, **WIDE), "auto", lora_rank=2))
    samples = replies(
        Sampler(network, records=True), [(5, 6, 7 + row) for row in range(40)], Sampling(150, 0.8, 1, 150)
    )
    assert network.recorder.cache.size > 6000
    assert_as_drawn(network, samples, 0.8, 0.1)
    assert_plain_gradient(network, samples, 0.1)


def test_a_card_that_fills_up_gives_smaller_budgets(tmp_path, caplog):
    sizes = {"hidden_size": 1024, "num_hidden_layers": 8, "num_attention_heads": 8, "num_key_value_heads": 8}
    network = stir(load(save_tiny(tmp_path, **sizes, initializer_range=0.02), "auto", lora_rank=2))
    prompts = [(5, 7 + row, *range(10, 310)) for row in range(100)]
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 9e8) / torch.cuda.mem_get_info()[1])
    try:
        network.cache_budget = network.forest_budget = 40_000
        samples = replies(Sampler(network, records=True), prompts, Sampling(12, 1.0))
        scores = score(network, samples, 1.0, lambda scores: scores.logprob)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "the cache now holds" in caplog.text and "a forest now holds" in caplog.text
    assert (scores - torch.tensor([draw.logprob for sample in samples for draw in sample.draws])).abs().mean() < 0.1


@pytest.mark.parametrize(
    "more", [{}, {"algorithm": "ppo"}, {"precision": "float16"}, {"quantize": "nf4"}, {"offload": True}], ids=str
)
def test_a_run_learns_resumes_and_exports(more, quick, tmp_path):
    options = quick | {"model": save_tiny(tmp_path / "base", **WIDE), "eval_episodes": 30, "learning_rate": 1e-4} | more
    drillyard.train(Echo, **options, warm_start=60, warm_learning_rate=0.02)
    assert drillyard.resume(quick["out"], 6)["gain"]["reward"] > 0
    drillyard.export(quick["out"], out=tmp_path / "merged")
