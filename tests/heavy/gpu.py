"""On whatever GPU there is, with nothing to download. `.ci/gpu` runs this."""

import pytest
import torch
from tiny import assert_plain_gradient, load, random_tree, requests, save_tiny, stir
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


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize(("family", "changes"), [("llama", {}), ("mistral", {"sliding_window": 12})])
def test_gradients_and_sampling(precision, family, changes, tmp_path):
    network = stir(load(save_tiny(tmp_path, family, **WIDE, **changes), precision, lora_rank=2))
    assert network.shares and network._fused == has_kernel(network.device, getattr(torch, precision))
    if network.scaler:
        network.scaler.update(new_scale=8.0)
    assert_plain_gradient(network, random_tree(1), TOLERANCES[precision])
    prompts = [(5, 6, 7), (5, 6, 8, 9)] * 4
    drawn = Sampler(network).sample(requests(prompts), Sampling(30, 1.0, 0.9))
    samples = [
        Sample(
            (*prompt, *(draw.token for draw in draws)),
            tuple(range(len(prompt), len(prompt) + len(draws))),
            tuple(draws),
        )
        for prompt, draws in zip(prompts, drawn, strict=True)
    ]
    sampled = torch.tensor([draw.logprob for draws in drawn for draw in draws])
    assert (score(network, samples, 1.0) - sampled).abs().mean() < TOLERANCES[precision]


@pytest.mark.parametrize(
    "more", [{}, {"algorithm": "ppo"}, {"precision": "float16"}, {"quantize": "nf4"}, {"offload": True}], ids=str
)
def test_a_run_learns_resumes_and_exports(more, quick, tmp_path):
    options = quick | {"model": save_tiny(tmp_path / "base", **WIDE), "eval_episodes": 30, "learning_rate": 1e-4} | more
    drillyard.train(Echo, **options, warm_start=60, warm_learning_rate=0.02)
    assert drillyard.resume(quick["out"], 6)["gain"]["reward"] > 0
    drillyard.export(quick["out"], out=tmp_path / "merged")
