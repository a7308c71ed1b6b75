"""From a model's name or folder to a network."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import GatedRepoError, HFValidationError, LocalEntryNotFoundError, RepositoryNotFoundError
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors import SafetensorError
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from drillyard.errors import DrillyardError, InputError, summary
from drillyard.model.chat import Chat
from drillyard.model.kernels import best_precision
from drillyard.model.network import Network
from drillyard.options import ModelOptions

ROUTERS = {"gate", "router"}  # of mixture-of-experts layers


def load_network(source: str, options: ModelOptions, lora_rank: int | None = None, seed: int = 0) -> Network:
    """Load a model, or an adapter with its base.

    `lora_rank` says what trains: nothing if None, every weight if 0, else the source's own adapter or a new one.
    """
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    adapter = Path(source) / "adapter_config.json"
    base = json.loads(adapter.read_text())["base_model_name_or_path"] if adapter.is_file() else source
    precision = best_precision() if options.precision == "auto" else options.precision
    trust = options.trust_remote_code
    try:
        model: Any = AutoModelForCausalLM.from_pretrained(
            base, dtype=getattr(torch, precision), trust_remote_code=trust
        )
        own_tokenizer = (Path(source) / "tokenizer_config.json").is_file()
        tokenizer = AutoTokenizer.from_pretrained(source if own_tokenizer else base, trust_remote_code=trust)
        if adapter.is_file():
            model = PeftModel.from_pretrained(model, source, is_trainable=bool(lora_rank))
    except (OSError, ValueError, SafetensorError) as error:
        raise _explain(base, error) from error

    if lora_rank is None:
        model.requires_grad_(False)
    elif lora_rank == 0:
        model = (model.merge_and_unload() if adapter.is_file() else model).requires_grad_(True)
    elif not adapter.is_file():
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            model = get_peft_model(model, _lora_config(model, lora_rank))

    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or options.context
    stops = model.generation_config.eos_token_id
    chat = Chat(tokenizer, min(limit, options.context), stops if isinstance(stops, list) else [stops])
    return Network(model, chat, options.memory)


def _lora_config(model: Any, rank: int) -> LoraConfig:
    """LoRA on every linear layer but the head and any routers."""
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
        and module is not model.get_output_embeddings()
        and not ROUTERS & set(name.split("."))
    }
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=2 * rank,
        target_modules=list(layers),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in layers.values()),
    )


def _explain(name: str, error: BaseException) -> Exception:
    """The cause behind transformers' own long message."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, GatedRepoError):
            return InputError(f"The model '{name}' is gated. Accept its terms on the Hub and run `hf auth login`.")
        if isinstance(cause, RepositoryNotFoundError | HFValidationError):
            return InputError(
                f"Unknown model '{name}': it is neither a folder nor a model that you can see on the Hub."
            )
        if isinstance(cause, LocalEntryNotFoundError):
            return DrillyardError(
                f"The model '{name}' is not cached, and the Hugging Face Hub cannot be reached. "
                "Check the name and the network, or give a model folder."
            )
        if isinstance(cause, OSError) and cause.errno:
            return cause
        cause = cause.__cause__ or cause.__context__
    if "trust_remote_code" in str(error):
        return InputError(f"The model '{name}' comes with its own code. If you trust it, pass --trust-remote-code.")
    return InputError(f"The model '{name}' cannot be loaded. {summary(error)}")
