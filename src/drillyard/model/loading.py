"""From a model's name or folder to its chat format, and to a network."""

import importlib.util
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from drillyard import team
from drillyard.errors import InputError, unknown
from drillyard.machine import best_precision, find_device
from drillyard.model import adapters, agents
from drillyard.model.chat import Chat, ensure_template
from drillyard.model.dialect import Dialect
from drillyard.model.hub import OWN_CODE, base_of, fetching, in_a_run
from drillyard.model.network import Network
from drillyard.model.sizing import require_room, room_on
from drillyard.options import ModelOptions, ReplyOptions, SftOptions, TuningOptions

SHARE = 0.3  # of what a GPU has free once the weights are there: the budget for activations, and that for the cache
SHAPE = ("lora_rank", "r"), ("lora_alpha", "lora_alpha"), ("lora_bias", "bias"), ("lora_targets", "target_modules")


def load_player(source: str, options: ReplyOptions, suggested: str | None = None) -> Network:
    """A model that plays the agent of the options, or else the `suggested` one if it has that, or else its own."""
    chat = load_chat(source, options, options.context)
    return load_network(source, options, choose_agent(chat, options.agent, suggested))


def choose_agent(chat: Chat, chosen: str | None, suggested: str | None = None) -> Chat:
    own = chat.agent or (next(iter(chat.agents)) if len(chat.agents) == 1 else None)
    agent = chosen or (suggested if suggested in chat.agents else own)
    if chosen and not chat.agents:
        raise InputError("This model has no agents. Leave out --agent, or train one that has with `drillyard sft`.")
    if chat.agents and not agent:
        raise InputError(f"This model plays several agents. Choose one with --agent: {', '.join(chat.agents)}.")
    if agent and agent not in chat.agents:
        raise unknown("agent", agent, chat.agents)
    return chat.playing(agent)


def load_chat(
    source: str, options: ModelOptions, context: int, names: Iterable[str] = (), spelling: tuple[str, str] = ("", "")
) -> Chat:
    """No weights are read. Each agent in `names` gets a token, between the two parts of `spelling`, if it has none."""
    folder = Path(source)
    base = base_of(folder) or source
    with fetching(base, options) as hub:
        config = AutoConfig.from_pretrained(base, **hub)
        tokenizer = AutoTokenizer.from_pretrained(
            source if (folder / "tokenizer_config.json").is_file() else base, **hub
        )
    ensure_template(tokenizer)
    known, default = agents.read_agents(folder)
    tokens = agents.add_tokens(tokenizer, known, names, *spelling)
    limit = getattr(config.get_text_config(), "max_position_embeddings", None) or context
    return Chat(tokenizer, min(limit, context), tokens, Dialect(tokenizer, config, options.thinking)).playing(default)


def precision_of(options: ModelOptions) -> str:
    """Updates to weights that are kept in bfloat16 are lost to rounding. An adapter's own are kept in float32."""
    own = isinstance(options, TuningOptions) and (options.full or options.lora_bias != "none")
    if own and (options.precision in ("bfloat16", "float16") or options.quantize):
        kind = options.quantize or options.precision
        raise InputError(f"Updates to {kind} weights are lost to rounding. Use --full or --lora-bias in float32.")
    if options.precision != "auto":
        return options.precision
    return "float32" if own else best_precision(find_device(options.device))


def settings_of(options: TuningOptions, network: Network) -> dict[str, Any]:
    """The options with what the machine and the model decided, so that a saved config repeats the run."""
    settings = dict(options) | {"precision": precision_of(options), "agent": network.chat.agent or options.agent}
    if base_of(Path(options.model)):  # the adapter that goes on training has its own shape
        settings |= dict.fromkeys(dict(SHAPE)) | {"lora_rank": network.lora_rank or None}
    return settings | {"cache_dir": options.cache_dir and os.path.abspath(os.path.expanduser(options.cache_dir))}


def load_network(source: str, options: ModelOptions, chat: Chat) -> Network:
    model, tuning = load_model(source, options, chat), options if isinstance(options, TuningOptions) else None
    if tuning:
        team.require_same("loss scaling, so choose one --precision", model.dtype == torch.float16)
    memory, offload = options.memory or _usual_memory(model, options), bool(tuning and tuning.offload)
    return Network(model, chat, memory, offload or bool(tuning and tuning.activation_checkpointing), offload)


def _usual_memory(model: Any, options: ModelOptions) -> float:
    """In gigabytes. A step whose tape fits needs no second forward pass, so float32 gets more where there is more."""
    room = room_on(model.device) / 2**30
    if model.device.type != "cpu":
        return SHARE * room
    if isinstance(options, SftOptions):
        return 1.5
    spare = room / team.size() - model.get_memory_footprint() / 2**30
    return min(max(spare / 10, 0.7), 2.0) if model.dtype == torch.float32 else 1.0


def load_model(source: str, options: ModelOptions, chat: Chat) -> Any:
    """Load a model, or an adapter with its base. Only with TuningOptions does anything train."""
    base, precision, device = base_of(Path(source)) or source, precision_of(options), find_device(options.device)
    tuning = options if isinstance(options, TuningOptions) else None
    known, _ = agents.read_agents(Path(source))
    new = chat.tokenizer.convert_tokens_to_ids([token for name, token in chat.agents.items() if name not in known])
    with torch.random.fork_rng(devices=[]):
        with fetching(base, options) as hub:
            require_room(AutoConfig.from_pretrained(base, **hub), options, precision, device)
            more = OWN_CODE | (_in_four_bits(precision, device) if options.quantize else {})
            more |= {"use_safetensors": True} if in_a_run(Path(base)) else {}
            where = {key: hub[key] for key in ("local_files_only", "cache_dir")}
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                base, dtype=getattr(torch, precision), adapter_kwargs=where, output_loading_info=True, **hub, **more
            )
            model, missing = loaded[0], sorted(loaded[1]["missing_keys"])
            if missing:  # transformers fills them in at random
                raise InputError(
                    f"The model '{base}' lacks the weights {missing[0]}. Give a whole causal language model."
                )
            for layer in model.modules() if options.quantize else ():
                # Or bitsandbytes would repack the layer at the first sampling, in a form that has no gradient.
                layer.support_avx512bf16_for_cpu = False
            torch.manual_seed(options.seed)
            if chat.agents:
                agents.make_room(model, len(chat.tokenizer), new)
            if base != source:
                model = PeftModel.from_pretrained(model, source, is_trainable=bool(tuning), torch_device="cpu")
        model = _tuned(model, tuning, new) if tuning else model.requires_grad_(False)

    stops = model.generation_config.eos_token_id
    chat.stops |= set(stops if isinstance(stops, list) else [stops]) - {None}
    return model.to(device)


def _in_four_bits(precision: str, device: torch.device) -> dict[str, Any]:
    if not importlib.util.find_spec("bitsandbytes"):
        raise InputError("The option 'quantize' needs its package. Run: pip install bitsandbytes")
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=precision)
    return {"quantization_config": settings, "device_map": {"": device}}


def _tuned(model: Any, options: TuningOptions, new: list[int]) -> Any:
    adapted = isinstance(model, PeftModel)
    if options.full:
        return (model.merge_and_unload() if adapted else model).requires_grad_(True)
    if not adapted:
        return adapters.new_adapter(model, options, new)
    for option, key in SHAPE:
        if option in options.model_fields_set and getattr(options, option) != (
            own := getattr(model.peft_config["default"], key, None)
        ):
            shape = f"of rank {own}" if key == "r" else "with a shape of its own"
            raise InputError(
                f"The model is an adapter {shape}, which goes on training. Leave out --{option.replace('_', '-')}."
            )
    model = adapters.with_more_tokens(model, new) if new else model
    if any(weight.requires_grad and weight.dtype != torch.float32 for weight in model.parameters()):
        raise InputError("This adapter trains some of the model's own weights. Pass --precision float32.")
    return model
