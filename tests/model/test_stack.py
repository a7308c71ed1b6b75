import pytest
import torch
from tiny import assert_plain_gradient, load, played, random_tree, save_tiny, stir
from toys import Echo, arena

from drillyard import Task
from drillyard.model import kernels, stack
from drillyard.model.sampler import Sampler
from drillyard.model.scoring import score
from drillyard.policies.local import LocalPolicy
from drillyard.records import Sampling


@pytest.mark.parametrize(
    ("family", "changes", "targets"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, None),
        ("llama", {}, "k_proj,up_proj"),
        ("mistral", {"sliding_window": 12}, None),
        ("llama", {"sliding_window": 12}, None),
        ("qwen2", {}, None),
        ("qwen3", {"head_dim": 16, "use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1}, None),
    ],
)
@pytest.mark.parametrize("limit", [0, kernels.PACK_LIMIT])
def test_the_stack_gives_transformers_own_gradient(family, changes, targets, limit, tmp_path, monkeypatch):
    from safetensors.torch import load_file, save_file

    monkeypatch.setattr(kernels, "PACK_LIMIT", limit)
    file = save_tiny(tmp_path, family, **changes) / "model.safetensors"
    # Norms start at one and biases at zero, where leaving them out would not show.
    save_file(
        {
            name: weight + 0.2 * torch.randn_like(weight) * (weight.ndim == 1)
            for name, weight in load_file(file).items()
        },
        file,
    )
    network = stir(load(tmp_path, lora_rank=2, lora_targets=targets))
    assert network.stack
    assert_plain_gradient(network, random_tree(1, longest=150))


@pytest.mark.parametrize("saved", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("scale", [1e-7, 1, 1e6])
def test_packed_weights_lose_nothing_to_sixteen_bits(saved, scale, monkeypatch):
    monkeypatch.setattr(kernels, "_prefers_mkl", lambda: True)
    torch.manual_seed(0)
    layer, rows, onto = torch.nn.Linear(40, 24, bias=False), torch.randn(5, 40), torch.randn(5, 24) * scale
    layer.weight.data = (layer.weight.data * scale).to(saved).float()
    output, _ = kernels.Projection([layer], pack=True).forward(rows, onto)
    assert (output - layer(rows) - onto).abs().max() < 2e-6 * scale


def test_a_stack_that_disagrees_is_named_and_not_used(model, monkeypatch, caplog):
    monkeypatch.setattr(stack, "_rotated", lambda rows, *_: rows.clone())
    network = stir(load(model, lora_rank=2))
    assert network.stack is None and "slower code" in caplog.text
    assert_plain_gradient(network, random_tree(1))


def test_large_scores_survive_sixteen_bits(tmp_path):
    from safetensors.torch import load_file, save_file

    weights = load_file(file := save_tiny(tmp_path, "qwen2", rope_theta=1e12) / "model.safetensors")
    for name in [name for name in weights if name.endswith(("q_proj.bias", "k_proj.bias"))]:
        weights[name].view(-1, 8)[:, 3] = 32  # which hardly turns with the position
        weights[name.replace("bias", "weight")].view(-1, 8, 32)[:, 3] = 0
    save_file(weights, file)
    exact, rounded = (score(load(tmp_path, precision), random_tree(1), 1.0) for precision in ("float32", "bfloat16"))
    assert (exact - rounded).abs().max() < 0.03


@pytest.fixture
def passes(monkeypatch):
    """How many nodes each forward pass of a layer has."""
    plain, sizes = stack._Layer.forward, []
    monkeypatch.setattr(
        stack._Layer, "forward", lambda self, rows, *rest: sizes.append(len(rows)) or plain(self, rows, *rest)
    )
    return sizes


@pytest.mark.parametrize("count", [2, 4])
def test_the_backward_pass_reuses_what_the_sampler_computed(network, passes, count):
    samples = played(network)
    passes.clear()
    assert_plain_gradient(network, samples[-count:])
    assert passes == []


def test_a_recording_outlasts_other_weights_that_were_borrowed(network, passes):
    samples = played(network)
    own = score(network, samples, 1.0)
    with network.using({name: 2 * weight for name, weight in network.weights().items()}):
        assert not torch.allclose(score(network, samples, 1.0), own)
    passes.clear()
    assert_plain_gradient(network, samples)
    assert passes == []


def test_dropout_runs_without_the_stack_and_within_a_smaller_budget(network):
    budget = network.forest_budget
    with network.dropout(0.1, 0):
        assert network.stack is None and network.forest_budget < budget / 2


def test_only_what_the_sampler_left_out_is_computed(network, passes):
    samples = played(network, "[a-z]{2}~")
    passes.clear()
    assert_plain_gradient(network, samples)
    assert 0 < max(passes) <= 2 * len(samples)


@pytest.mark.parametrize("cause", ["weights", "budget", "cache"])
def test_what_no_longer_holds_is_computed_again(network, passes, cause):
    network.forest_budget = 60 if cause == "budget" else 10_000
    network.cache_budget = 60 if cause == "cache" else 10_000
    samples = played(network)
    if cause == "weights":
        stir(network, 1)
    passes.clear()
    assert_plain_gradient(network, samples)
    assert passes


def test_episodes_that_outgrow_the_cache_wait_their_turn_and_end_the_same(network, computed):
    class Long(Echo):
        max_turns, action_pattern = 12, "[a-z]{3}"

        def reset(self, task):
            return f"{super().reset(task)} {task.seed}"

    def play(budget):
        network.cache_budget, sampler = budget, Sampler(network)
        computed.clear()
        episodes = arena(Long).play([Task(seed // 2) for seed in range(12)], LocalPolicy(sampler, Sampling(4, 1.0)), "")
        return [[turn.reply.text for turn in episode.turns] for episode in episodes], sum(computed)

    (expected, least), (replies, needed) = play(10_000), play(700)
    assert replies == expected
    assert 2 * 700 < least < needed < 2 * least
