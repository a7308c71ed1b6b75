"""A trained model in the formats that other programs read. Each is loaded again, and held to the model."""

import copy
import io
import json
import shutil
from collections.abc import Sequence
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import torch
from peft import AutoPeftModelForCausalLM
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from drillyard.errors import DrillyardError, InputError
from drillyard.model import gguf_file
from drillyard.model.agents import write_agents
from drillyard.model.chat import BREAK, Chat
from drillyard.model.forest import Forest
from drillyard.model.hub import OWN_CODE, base_of, fetching
from drillyard.model.layout import as_go, as_jinja, find_layout, jinja_string
from drillyard.model.loading import load_model, load_network
from drillyard.options import ExportOptions, ModelOptions
from drillyard.records import Episode, Message

GGUF = "model.gguf"
TOLERANCE = {"float32": 1e-3, "float16": 0.02, "bfloat16": 0.15}  # of a position's logits, relative to their spread
LAST = 16  # positions of a conversation that are compared
WHOLE = ("adapter_*", "*.json", "**/*.jinja", "*.safetensors", "*.model", "*.txt")  # of a weights folder


class Exporter:
    """`system` and `tools` are those of training, and `samples` are conversations to compare on."""

    def __init__(self, source: Path, chat: Chat, system: str, tools: Sequence[Message], options: ExportOptions) -> None:
        self._source, self._chat, self._system, self._tools, self._options = source, chat, system, tools, options
        self._base = base_of(source) or str(source)
        self._exact = ModelOptions(
            precision="float32", device="cpu", cache_dir=options.cache_dir, trust_remote_code=options.trust_remote_code
        )
        self._is_gguf = options.format in ("gguf", "ollama")
        self.dtype = options.dtype or ("float16" if self._is_gguf else "float32")
        if options.format == "adapter" and (options.dtype or not base_of(source)):
            raise InputError(
                "Only a run that trained an adapter has one, and it stays in float32. Use --format merged."
            )
        if self._is_gguf and self.dtype == "bfloat16":
            raise InputError("GGUF is written in float16 or float32. Change --dtype.")
        if options.agent and not self._is_gguf:
            raise InputError("--agent is for gguf and ollama. The other formats keep every agent.")
        with fetching(self._base, self._exact) as hub:
            self._config = AutoConfig.from_pretrained(self._base, **hub)
        if not options.format == "adapter" and getattr(self._config, "quantization_config", None):
            raise InputError(
                f"{self._base} is quantised, and a merge needs the original weights. Use --format adapter."
            )
        if self._is_gguf:
            gguf_file.require_convertible(self._config, chat)
            self._layout = find_layout(chat, system, tools)

    def write(self, folder: Path, samples: Sequence[Episode]) -> float:
        """Returns the largest difference in logits between what was written and the model."""
        prompts = [self._chat.prompt(sample, 1) for sample in samples]
        if self._is_gguf:
            self._require_same_prompts(samples, [prompt.text for prompt in prompts])
        agents = [self._chat.playing(agent).prompt(samples[0], 1) for agent in self._chat.agents]
        rows = [prompt.ids for prompt in [*prompts, *agents[:20]]]
        expected = self._logits(rows)
        if self._options.format == "adapter":
            for file in {file for pattern in WHOLE for file in self._source.glob(pattern) if not file.is_symlink()}:
                (target := folder / file.relative_to(self._source)).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, target)
        else:
            self._merge(folder)
        if not self._is_gguf and self._vocabulary(folder) != self._chat.tokenizer.get_vocab():
            raise DrillyardError("The exported tokenizer differs from the run's, so nothing was written.")
        model, gaps = self._reloaded(folder), []
        with torch.inference_mode():
            for ids, logits in zip(rows, expected, strict=True):
                found = model(input_ids=torch.tensor([ids]), use_cache=False, logits_to_keep=LAST).logits[0]
                gaps.append(((found - logits).std(1) / logits.std(1)).max())
        if not (gap := float(torch.stack(gaps).max())) <= TOLERANCE[self.dtype]:
            raise DrillyardError(
                f"The export's logits differ from the run's by {gap:.1%}, so nothing was written. Try --dtype float32."
            )
        return gap

    @torch.inference_mode()
    def _logits(self, rows: Sequence[Sequence[int]]) -> list[Tensor]:
        """As training and evaluation compute them."""
        network, forests = load_network(str(self._source), self._exact, self._chat), [Forest() for _ in rows]
        return [
            network.logits(network.hidden(forest, [forest.grow(ids)])[-LAST:])
            for forest, ids in zip(forests, rows, strict=True)
        ]

    def _merge(self, folder: Path) -> None:
        """Into the base model's own weights, in float32: an adapter's changes are too fine for bfloat16."""
        model = load_model(str(self._source), self._exact, self._chat)
        model = model.merge_and_unload() if base_of(self._source) else model
        if self._is_gguf:
            gguf_file.write_gguf(folder / GGUF, model, self._chat, as_jinja(self._layout), self.dtype == "float16")
            if self._options.format == "ollama":
                (folder / "Modelfile").write_text(self._modelfile(), encoding="utf-8")
            return
        model.generation_config.eos_token_id = sorted(self._chat.stops)
        model.to(getattr(torch, self.dtype)).save_pretrained(folder)
        tokenizer = copy.copy(self._chat.tokenizer)
        defaults = "".join(
            f"{{% set {name} = {name} | default({str(value).lower()}) %}}"
            for name, value in self._chat.dialect.switch.items()
        )
        if self._system:
            system = f"[{{'role': 'system', 'content': {jinja_string(self._system)}}}]"
            defaults += (
                f"{{% if messages[0]['role'] != 'system' %}}{{% set messages = {system} + messages %}}{{% endif %}}"
            )
        defaults += self._chat.dialect.preamble() if self._tools else ""
        own = tokenizer.chat_template
        tokenizer.chat_template = (
            defaults + own if isinstance(own, str) else {name: defaults + text for name, text in own.items()}
        )
        tokenizer.save_pretrained(folder)
        write_agents(folder, self._chat.agents, self._chat.agent)

    def _modelfile(self) -> str:
        """Greedy, as the run was evaluated."""
        stops = [
            f"PARAMETER stop {json.dumps(self._chat.decode([stop]), ensure_ascii=False)}"
            for stop in sorted(self._chat.stops)
        ]
        settings = ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
        return "\n".join([f"FROM ./{GGUF}", f'TEMPLATE """{as_go(self._layout)}"""', *stops, *settings, ""])

    def _require_same_prompts(self, samples: Sequence[Episode], texts: Sequence[str]) -> None:
        for sample, text in zip(samples, texts, strict=True):
            written = self._chat.tokenizer.apply_chat_template(
                sample.messages(), chat_template=as_jinja(self._layout), tokenize=False, add_generation_prompt=True
            )
            if written.split() != text.replace(BREAK, "").split():  # some templates trim each message
                raise InputError(
                    "This model's chat template cannot be written for Ollama or llama.cpp. Use --format merged."
                )

    def _vocabulary(self, folder: Path) -> dict[str, int]:
        return dict(
            AutoTokenizer.from_pretrained(folder, trust_remote_code=self._options.trust_remote_code).get_vocab()
        )

    def _reloaded(self, folder: Path) -> Any:
        """By transformers and PEFT alone."""
        exact: dict[str, Any] = OWN_CODE | {"dtype": torch.float32}
        with fetching(self._base, self._exact) as hub:
            if self._options.format == "adapter":
                return AutoPeftModelForCausalLM.from_pretrained(folder, **exact, **hub).eval()
            if not self._is_gguf:
                return AutoModelForCausalLM.from_pretrained(folder, **exact, **hub)
            config = AutoConfig.from_pretrained(folder, gguf_file=GGUF)
            for name in self._config.to_dict().keys() & {"rope_parameters", "head_dim"}:  # its reader passes over these
                setattr(config, name, getattr(self._config, name))
            with redirect_stderr(io.StringIO()):  # its progress bar has no switch
                return AutoModelForCausalLM.from_pretrained(folder, gguf_file=GGUF, config=config, **exact)
