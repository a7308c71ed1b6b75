"""Which layers a LoRA adapter covers, and which rows of the embeddings train with it."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from drillyard.errors import InputError, unknown
from drillyard.options import TuningOptions

ROUTERS = {"gate", "router"}  # of mixture-of-experts layers


def new_adapter(model: Any, options: TuningOptions, tokens: list[int]) -> Any:
    """By default it covers every linear layer but the head and any routers."""
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
        and module is not model.get_output_embeddings()
        and not ROUTERS & set(name.split("."))
    }
    experts = _fused_experts(model) if options.lora_targets else []
    if targets := options.lora_targets:
        names = [*layers, *experts]
        for target in targets:
            if not any(f".{target}." in f".{name}." for name in names):
                if ROUTERS & set(target.split(".")):
                    raise InputError(
                        f"'{target}' is a router, and routers stay frozen. Leave it out of --lora-targets."
                    )
                raise unknown("LoRA target", target, dict.fromkeys(name.rpartition(".")[2] for name in names))
        chosen = {name for name in names if any(f".{target}." in f".{name}." for target in targets)}
        layers, experts = {name: layers[name] for name in layers if name in chosen}, sorted(chosen & set(experts))
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora_rank,
        lora_alpha=options.lora_alpha or 2 * options.lora_rank,
        bias=options.lora_bias,
        target_modules=list(layers),
        target_parameters=experts or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in layers.values()),
        trainable_token_indices=_token_rows(model, tokens),
    )
    return get_peft_model(model, config)


@torch.no_grad()
def with_more_tokens(adapted: Any, tokens: list[int]) -> Any:
    """The same adapter, with trainable rows for these tokens too. PEFT cannot add them in place."""
    config = deepcopy(adapted.peft_config["default"])
    if not isinstance(config, LoraConfig):
        raise InputError("Agent tokens can be added only to a LoRA adapter. Merge this one, or train with --full.")
    own = config.trainable_token_indices or []
    before = {name: weight.clone() for name, weight in adapted.named_parameters() if weight.requires_grad}
    model = adapted.unload()
    config.trainable_token_indices = _token_rows(
        model, [*(next(iter(own.values())) if isinstance(own, dict) else own), *tokens]
    )
    adapted = get_peft_model(model, config)
    parameters = dict(adapted.named_parameters())
    for name, weight in before.items():
        parameters[name][: len(weight)] = weight
    return adapted


@contextmanager
def dropping(model: Any, rate: float) -> Iterator[None]:
    """Drop this share of the adapter's inputs for a while."""
    holders = [layer.lora_dropout for layer in model.modules() if isinstance(layer, LoraLayer)]
    model.peft_config["default"].lora_dropout = rate
    for holder in holders:
        holder["default"] = nn.Dropout(rate)
        holder.train()
    try:
        yield
    finally:
        for holder in holders:
            holder.eval()


def coverage(model: Any) -> str:
    """What an adapter trains, in words."""
    trains = [name for name, weight in model.named_parameters() if weight.requires_grad]
    layers = dict.fromkeys(
        name.replace(".base_layer", "").split(".lora_")[0].rpartition(".")[2] for name in trains if ".lora_" in name
    )
    text = f"LoRA on {', '.join(layers)}"
    text += ", with biases" * any(name.endswith(".bias") for name in trains)
    text += ", with the agents' token rows" * any("trainable_tokens" in name for name in trains)
    frozen = "experts" not in layers and _fused_experts(model)
    return text + ("; routers and fused experts stay frozen (see --lora-targets)" if frozen else "")


def _fused_experts(model: nn.Module) -> list[str]:
    """Weights that stack all of a layer's experts. They are no linear layers, and PEFT rebuilds them on every pass."""
    return [name for name, weight in model.named_parameters() if weight.ndim == 3 and "experts" in name.split(".")]


def _token_rows(model: Any, tokens: list[int]) -> Any:
    """An untied head has new rows of its own. Unless they are saved too, each reload would draw them at random."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    if not tokens or ends[0].weight is ends[1].weight:
        return tokens or None
    return {name: tokens for name, module in model.named_modules() if module in ends}
