"""Each family on a tiny config, with a chat template in its own style."""

import random
from dataclasses import replace

import pytest
import torch
from tiny import assert_plain_gradient, load, random_tree, save_tiny, stir

from drillyard import Episode, Task
from drillyard.learners.samples import samples_of
from drillyard.model.sampler import Sampler
from drillyard.model.scoring import score
from drillyard.policies.base import View
from drillyard.policies.local import LocalPolicy
from drillyard.records import Sampling, Turn


def style(opening, closing, assistant="assistant", head="", content="message.content"):
    """`ROLE` stands in the opening. Returns the template, and its control tokens."""
    role = f"{{{{ '{assistant}' if message.role == 'assistant' else message.role }}}}"
    turn = opening.replace("ROLE", role) + f"{{{{ {content} }}}}{closing}"
    cue = f"{{% if add_generation_prompt %}}{opening.replace('ROLE', assistant)}{{% endif %}}"
    markers = [f"<{part.partition('>')[0]}>" for part in (opening + closing).split("<")[1:]]
    specials = [marker.replace("ROLE", name) for marker in markers for name in ("system", "user", assistant)]
    return {
        "template": f"{head}{{% for message in messages %}}{turn}{{% endfor %}}{cue}",
        "specials": sorted(set(specials)),
    }


BOS, TRIMMED = "{{ bos_token }}", "message.content | trim"
MERGED = (
    "{% set first = {'role': 'user', 'content': messages[0].content + '\\n\\n' + messages[1].content} %}"
    "{% set messages = [first] + messages[2:] %}"
)
LLAMA = style("<|start_header_id|>ROLE<|end_header_id|>\n\n", "<|eot_id|>", head=BOS, content=TRIMMED)
CHATML = style("<|im_start|>ROLE\n", "<|im_end|>\n")
GEMMA = style("<start_of_turn>ROLE\n", "<end_of_turn>\n", "model", BOS + MERGED, TRIMMED)
GRANITE = style("<|start_of_role|>ROLE<|end_of_role|>", "<|end_of_text|>\n")
WINDOWED = {"head_dim": 8, "sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
MAMBA = {"layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8}
MAMBA |= {"mamba_chunk_size": 16, "num_local_experts": 2, "shared_intermediate_size": 32}
FAMILIES = {
    "llama": LLAMA,
    "qwen3": CHATML | {"head_dim": 16},
    "mistral": {"sliding_window": 12},
    "gemma3_text": GEMMA | WINDOWED,
    "phimoe": style("<|ROLE|>\n", "<|end|>\n") | {"num_local_experts": 4},
    "granitemoe": GRANITE | {"num_local_experts": 2, "logits_scaling": 3.0},
    "gpt2": {"template": ""},
    "granitemoehybrid": GRANITE | MAMBA,
    "lfm2": CHATML | {"layer_types": ["conv", "full_attention"]},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_forest_equals_plain_rows_in_sampling_and_in_the_gradient(family, tmp_path):
    network = stir(load(save_tiny(tmp_path, family, **FAMILIES[family]), lora_rank=2))
    assert network.shares == (family not in ("granitemoehybrid", "lfm2"))
    assert not any("router" in name for name in network.trainable)
    assert_plain_gradient(network, random_tree(4))

    policy = LocalPolicy(Sampler(network), Sampling(5, 1.0))
    views = [
        View(Episode(Task(0), "Guess my number.", "Your guess?"), None, random.Random(seed), str) for seed in range(3)
    ]
    for _ in range(2):
        turns = [
            (*view.episode.turns, Turn(reply, "Higher.", {})) for view, reply in zip(views, policy(views), strict=True)
        ]
        views = [
            replace(view, episode=replace(view.episode, turns=own)) for view, own in zip(views, turns, strict=True)
        ]
    samples = [sample for view in views for sample in samples_of(view.episode)]
    sampled = torch.tensor([draw.logprob for sample in samples for draw in sample.draws])
    assert (score(network, samples, 1.0) - sampled).abs().max() < 1e-4
    assert_plain_gradient(network, samples)
