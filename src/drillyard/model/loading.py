"""From a model's name or folder to a network."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from httpx2 import TransportError
from huggingface_hub import get_hf_file_metadata, hf_hub_url
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
)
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

MEMORY = {"bfloat16": 1.0, "float32": 0.7}  # gigabytes; either way the default model then trains within 4
ROUTERS = {"gate", "router"}  # of mixture-of-experts layers


def load_network(source: str, options: ModelOptions, lora_rank: int | None = None, seed: int = 0) -> Network:
    """Load a model, or an adapter with its base.

    `lora_rank` says what trains: nothing if None, every weight if 0, else the source's own adapter or a new one.
    """
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    folder = Path(source)
    base = _base_of(folder) or source
    adapted = base != source
    precision = best_precision() if options.precision == "auto" else options.precision
    try:
        local = {"local_files_only": _is_offline(base)}
        hub: dict[str, Any] = local | {"trust_remote_code": options.trust_remote_code}
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            base, dtype=getattr(torch, precision), adapter_kwargs=local, output_loading_info=True, **hub
        )
        model, missing = loaded[0], sorted(loaded[1]["missing_keys"])
        if missing:  # transformers fills them in at random
            raise InputError(f"The model '{base}' lacks the weights {missing[0]}. Give a whole causal language model.")
        own_tokenizer = (folder / "tokenizer_config.json").is_file()
        tokenizer = AutoTokenizer.from_pretrained(source if own_tokenizer else base, **hub)
        if adapted:
            model = PeftModel.from_pretrained(model, source, is_trainable=bool(lora_rank))
    except (OSError, ValueError, SafetensorError) as error:
        raise _explain(base, error) from error

    if lora_rank is None:
        model.requires_grad_(False)
    elif lora_rank == 0:
        model = (model.merge_and_unload() if adapted else model).requires_grad_(True)
    elif not adapted:
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            model = get_peft_model(model, _lora_config(model, lora_rank))

    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or options.context
    stops = model.generation_config.eos_token_id
    chat = Chat(tokenizer, min(limit, options.context), stops if isinstance(stops, list) else [stops])
    return Network(model, chat, options.memory or MEMORY[precision])


def _base_of(folder: Path) -> str | None:
    """The base model, where the folder holds an adapter."""
    if not (config := folder / "adapter_config.json").is_file():
        return None
    if not any(folder.glob("adapter_model.*")):
        raise InputError(f"The adapter in {folder} has no weights: adapter_model.safetensors is missing.")
    try:
        return str(json.loads(config.read_bytes())["base_model_name_or_path"])
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{config} is damaged: it must be JSON that names base_model_name_or_path.") from None


def _is_offline(name: str) -> bool:
    """Ask the Hub once. Left to itself, transformers retries each missing file for half a minute."""
    if not Path(name).is_dir():
        try:
            get_hf_file_metadata(hf_hub_url(name, "config.json"))
        except (TransportError, OfflineModeIsEnabled):
            return True
        except HfHubHTTPError:  # it answers, and loading meets the same refusal unless the model is cached
            pass
    return False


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
        if isinstance(cause, LocalEntryNotFoundError) and _is_offline(name):
            return DrillyardError(
                f"The model '{name}' is not cached, and the Hugging Face Hub cannot be reached. "
                "Check the name and the network, or give a model folder."
            )
        if isinstance(cause, HfHubHTTPError):
            status = cause.response.status_code
            kind = InputError if status in (401, 403, 404) else DrillyardError
            return kind(f"The Hub refuses the model '{name}' with status {status}. Check the name, and your access.")
        if isinstance(cause, OSError) and cause.errno:
            return cause
        cause = cause.__cause__ or cause.__context__
    if "trust_remote_code" in str(error):
        return InputError(f"The model '{name}' comes with its own code. If you trust it, pass --trust-remote-code.")
    if "backend tokenizer" in str(error):
        return InputError(f"The model '{name}' has no tokenizer that can be read. Save its tokenizer.json beside it.")
    return InputError(f"The model '{name}' cannot be loaded. {summary(error)}")
