"""Where a model's files are, and why they cannot be had."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from httpx2 import TransportError
from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, metadata_load
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
)
from safetensors import SafetensorError
from yaml import YAMLError

from drillyard.errors import DrillyardError, InputError, summary
from drillyard.options import ModelOptions

OWN_CODE = {"use_kernels": False}  # by default, transformers downloads compiled layers from the Hub and runs them


@contextmanager
def fetching(name: str, options: ModelOptions) -> Iterator[dict[str, Any]]:
    """Yields the keywords for `from_pretrained`, and puts its errors into a line."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        cache = options.cache_dir and os.path.expanduser(options.cache_dir)
        yield {
            "local_files_only": _is_offline(name),
            "cache_dir": cache,
            "trust_remote_code": options.trust_remote_code,
        }
    except (OSError, ValueError, SafetensorError) as error:
        raise _explain(name, error) from error


def base_of(folder: Path) -> str | None:
    """The base model, where the folder holds an adapter."""
    if not (config := folder / "adapter_config.json").is_file():
        return None
    if not any(folder.glob("adapter_model.safetensors" if in_a_run(folder) else "adapter_model.*")):
        raise InputError(f"The adapter in {folder} has no weights: adapter_model.safetensors is missing.")
    try:
        settings = json.loads(config.read_bytes())
        base = str(settings["base_model_name_or_path"])
    except ValueError, KeyError, TypeError:
        raise InputError(f"{config} is damaged: it must be JSON that names base_model_name_or_path.") from None
    if settings.get("num_virtual_tokens"):
        raise InputError(f"The adapter in {folder} is a learned prompt, which cannot be run here. Give a LoRA adapter.")
    if settings.get("megatron_config"):
        raise InputError(
            f"{config} has megatron_config, for which PEFT would import a module that it names. Remove it."
        )
    return base


def in_a_run(folder: Path) -> bool:
    """A run writes no pickle, so none is read from one."""
    return folder.is_dir() and any((place / "run.json").is_file() for place in (folder / "_").resolve().parents)


def licence_of(name: str, cache: str | None) -> str | None:
    """As the model's own card gives it. None where there is no card to be had."""
    try:
        local = Path(name).is_dir()
        file = (
            Path(name, "README.md")
            if local
            else hf_hub_download(name, "README.md", cache_dir=cache, local_files_only=_is_offline(name))
        )
        licence = (metadata_load(file) or {}).get("license")
    except OSError, ValueError, TransportError, YAMLError:
        return None
    return licence if isinstance(licence, str) else None


def _is_offline(name: str) -> bool:
    """Ask the Hub once. Left to itself, transformers retries each missing file for half a minute."""
    if not Path(name).is_dir():
        try:
            get_hf_file_metadata(hf_hub_url(name, "config.json"))
        except TransportError, OfflineModeIsEnabled:
            return True
        except HfHubHTTPError:  # it answers, and loading meets the same refusal unless the model is cached
            pass
    return False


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
