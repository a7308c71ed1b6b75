"""A whole model as one GGUF file, written with llama.cpp's own `gguf` library."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from drillyard.errors import InputError
from drillyard.model.chat import Chat

ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen2": gguf.MODEL_ARCH.QWEN2, "qwen3": gguf.MODEL_ARCH.QWEN3}
WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp knows each way to split text by a name. A way is its steps: a pattern, or the name of a built-in one.
SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (WORDS % r"\p{N}",): "qwen2",
    (WORDS % r"\p{N}{1,3}",): "llama-bpe",
}


def require_convertible(config: Any, chat: Chat) -> None:
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")
    plain = rope in ("default", "llama3") and set(getattr(config, "layer_types", None) or ()) <= {"full_attention"}
    if config.model_type not in ARCHITECTURES or not plain or not _splitter(chat):
        raise InputError(
            f"GGUF is written for Llama, SmolLM and Qwen models with byte-level tokenizers, and this is a "
            f"'{config.model_type}' that differs. Give --format merged to llama.cpp's convert_hf_to_gguf.py."
        )


def write_gguf(file: Path, model: Any, chat: Chat, template: str, half: bool) -> None:
    config, architecture = model.config, ARCHITECTURES[model.config.model_type]
    writer = gguf.GGUFWriter(file, gguf.MODEL_ARCH_NAMES[architecture])
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16 if half else gguf.LlamaFileType.ALL_F32)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_rope_dimension_count(width)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    _add_tokenizer(writer, chat, config.vocab_size)
    writer.add_chat_template(template)
    for name, tensor in _tensors(model, architecture, width):
        writer.add_tensor(name, (tensor.half() if half and tensor.ndim > 1 else tensor).contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(model: Any, architecture: gguf.MODEL_ARCH, width: int) -> Iterator[tuple[str, Tensor]]:
    names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
    for name, parameter in model.named_parameters():  # a tied head is left out, and llama.cpp ties it again
        tensor = parameter.detach()
        if architecture == gguf.MODEL_ARCH.LLAMA and name.split(".")[-2] in ("q_proj", "k_proj"):
            # Its rotation pairs neighbours, where transformers pairs the two halves of a head.
            tensor = tensor.unflatten(0, (-1, 2, width // 2)).transpose(1, 2).flatten(0, 2)
        yield str(names.get_name(name, try_suffixes=(".weight", ".bias"))), tensor
    if model.config.rope_parameters.get("rope_type") == "llama3":
        unscaled = model.config.rope_parameters["rope_theta"] ** (-torch.arange(0, width, 2) / width)
        yield "rope_freqs.weight", unscaled / model.base_model.rotary_emb.inv_freq


def _add_tokenizer(writer: gguf.GGUFWriter, chat: Chat, size: int) -> None:
    tokenizer, kinds = chat.tokenizer, gguf.TokenType
    spelled = {id: token for token, id in tokenizer.get_vocab().items()}
    added = {
        id: kinds.CONTROL if own.special else kinds.USER_DEFINED for id, own in tokenizer.added_tokens_decoder.items()
    }
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(str(_splitter(chat)))
    writer.add_token_list([spelled.get(id, f"[PAD{id}]") for id in range(size)])
    writer.add_token_types([added.get(id, kinds.NORMAL if id in spelled else kinds.UNUSED) for id in range(size)])
    writer.add_token_merges([" ".join(pair) for pair in _spec(chat)["model"]["merges"]])
    writer.add_bos_token_id(chat.terminator if tokenizer.bos_token_id is None else tokenizer.bos_token_id)
    writer.add_eos_token_id(chat.terminator)
    writer.add_eot_token_id(max(chat.stops - {chat.terminator}, default=chat.terminator))
    writer.add_add_bos_token(False)  # the template spells it


def _splitter(chat: Chat) -> str | None:
    spec = _spec(chat)
    splitter = spec["pre_tokenizer"] or {}
    steps = [step for step in splitter.get("pretokenizers", [splitter]) if step.get("use_regex", True)]
    if spec["model"]["type"] != "BPE" or any(step.get("add_prefix_space") for step in steps):
        return None
    return SPLITTERS.get(tuple(step.get("pattern", {}).get("Regex", step.get("type")) for step in steps))


def _spec(chat: Chat) -> Any:
    return json.loads(chat.tokenizer.backend_tokenizer.to_str())
