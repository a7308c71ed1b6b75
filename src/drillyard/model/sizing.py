"""Whether a model will fit, from its config alone."""

from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from drillyard.errors import InputError
from drillyard.options import ModelOptions, TuningOptions

NF4 = 0.5 + 4 / 64  # bytes of a weight, with its block's scale
TRAINED = 20  # bytes of a weight that trains: itself, its gradient, Adam's two moments and the running mean
SPARE = 0.5e9  # the least that is left for activations


class Need(NamedTuple):
    """In bytes."""

    weights: float
    training: float


def estimate(config: Any, options: ModelOptions, precision: str) -> Need:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=options.trust_remote_code)
    head, total = model.get_output_embeddings(), sum(weight.numel() for weight in model.parameters())
    linear = [layer.weight for layer in model.modules() if isinstance(layer, nn.Linear | Conv1D) and layer is not head]
    packed = (
        sum(weight.numel() for weight in linear) if options.quantize or hasattr(config, "quantization_config") else 0
    )
    weights = packed * NF4 + (total - packed) * getattr(torch, precision).itemsize
    if not isinstance(options, TuningOptions):
        return Need(weights, 0)
    if options.full:
        return Need(weights, total * (TRAINED + 4))  # less the weights themselves, and with two passing copies
    return Need(weights, options.lora_rank * sum(sum(weight.shape) for weight in linear) * TRAINED)


def require_room(config: Any, options: ModelOptions, precision: str, device: torch.device) -> None:
    need, room = estimate(config, options, precision), room_on(device)
    if sum(need) + SPARE <= room:
        return
    changes = {
        "leave out --full": isinstance(options, TuningOptions) and options.full,
        "pass --precision bfloat16": precision == "float32",
        "pass --quantize nf4": not options.quantize,
        "choose a smaller model": True,
    }
    raise InputError(
        f"This needs about {(sum(need) + SPARE) / 1e9:.1f} GB, of which the weights take {need.weights / 1e9:.1f} "
        f"and their training {need.training / 1e9:.1f}, but the {device.type} has {room / 1e9:.1f}. "
        f"To fit, {', or '.join(change for change, helps in changes.items() if helps)}."
    )


def room_on(device: torch.device) -> float:
    """Bytes that are free on a GPU. For the processor it is all that there is, since other programs can give way."""
    if device.type == "cuda":
        return (
            torch.cuda.mem_get_info(device)[0]
            + torch.cuda.memory_reserved(device)
            - torch.cuda.memory_allocated(device)
        )
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    limit = Path("/sys/fs/cgroup/memory.max")  # of a container
    own = limit.read_text().strip() if limit.is_file() else ""
    return float(
        min(psutil.virtual_memory().total, int(own) if own.isdigit() else torch.inf) + psutil.swap_memory().total
    )
