"""A transformers model, run on the nodes of a forest."""

import copy
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from drillyard import team
from drillyard.errors import DrillyardError, InputError, summary
from drillyard.machine import Stopwatch, upload
from drillyard.model import activations, adapters, attention, kernels
from drillyard.model.agents import accelerate_rows, write_agents
from drillyard.model.cache import Cache
from drillyard.model.chat import Chat
from drillyard.model.forest import Branch, Forest
from drillyard.model.fused import has_kernel
from drillyard.model.heap import Heap
from drillyard.model.plan import Plan
from drillyard.model.probe import Probe
from drillyard.model.stack import Stack
from drillyard.model.tape import Recorder

log = logging.getLogger(__name__)
VALUE_HEAD = "value_head.safetensors"


class Network:
    """The weights and their chat format. `memory` is the budget in gigabytes for activations, and for the cache.

    With `recompute`, the backward pass keeps only each layer's input, and computes the layer again. With `offload`,
    those inputs wait in the CPU's memory.
    """

    def __init__(self, model: Any, chat: Chat, memory: float, recompute: bool = False, offload: bool = False) -> None:
        self.model = model.eval()  # dropout would score tokens under another distribution than they were drawn from
        self.chat = chat
        self.version = 0  # counts changes to the weights
        self._lm: Any = model.get_base_model() if hasattr(model, "peft_config") else model
        self.lora_rank: int = getattr(model.peft_config["default"], "r", 0) if self._lm is not model else 0
        self._body, self._head = self._lm.base_model, self._lm.get_output_embeddings()
        self._config = self._lm.config.get_text_config()
        self.vocabulary: int = self._head.weight.shape[0]
        self.trainable: dict[str, nn.Parameter] = {n: p for n, p in model.named_parameters() if p.requires_grad}
        self.device: torch.device = self._lm.device
        self.watch = Stopwatch(self.device)
        self._value_head: nn.Linear | None = None
        self._fused = has_kernel(self.device, self._lm.dtype)
        accelerate_rows(model)
        stacks = Stack.serves(self._body) and not recompute
        self.stack = Stack(self._body, kernels.packs(model)) if stacks else None
        self._projections = kernels.accelerate(model, self._body.layers.modules() if self.stack else ())
        self.recorder = Recorder()
        self._offload = self._drops = False
        self.scaler = torch.GradScaler(self.device.type) if self._lm.dtype == torch.float16 and self.trainable else None
        if self.scaler:  # which starts it, even in a process that never has a loss
            self.scaler.scale(torch.ones(1, device=self.device))
        self.shares = True  # false for a model that cannot run on a forest
        cache_bytes = self._probe()
        self.cache_budget = int(memory * 2**30 / cache_bytes)  # in nodes, as is `forest_budget`
        self._memory = memory
        kept = self._activation_bytes() if self.trainable else cache_bytes
        if recompute:
            kept = 3 * kept / activations.recompute(self._lm)  # one layer with its gradients
            kept += 0 if offload and self.device.type != "cpu" else self._activation_bytes()  # and every layer's input
        self._offload = offload
        self.forest_budget = int(memory * 2**30 / kept)
        self.heap = Heap(1.4 * memory * 2**30)

    def hidden(
        self, forest: Forest, branches: Sequence[Branch], cache: Cache | None = None, tokens: Tensor | None = None
    ) -> Tensor:
        """The last hidden states [nodes, width] of the branches' new nodes, which must be consecutive.

        Older nodes are read from `cache`, and the new ones are added to it. `tokens` are those of the new nodes, where
        only the device knows them yet.
        """
        offload = self._offload and torch.is_grad_enabled()
        with torch.autograd.graph.save_on_cpu(self.device.type == "cuda") if offload else nullcontext():
            return self._hidden(forest, branches, cache, tokens)

    def extend(self, forest: Forest, branches: Sequence[Branch], cache: Cache, tokens: Tensor | None = None) -> Tensor:
        """The same, and the cache keeps those states too."""
        hidden, first = self.hidden(forest, branches, cache, tokens), int(branches[0].path[branches[0].start])
        cache.reserve(first + len(hidden))
        cache.put("hidden", slice(first, first + len(hidden)), hidden)
        return hidden

    def _hidden(self, forest: Forest, branches: Sequence[Branch], cache: Cache | None, tokens: Tensor | None) -> Tensor:
        if cache is None and (reused := self._reused(forest, branches)) is not None:
            return reused
        if torch.is_grad_enabled():  # this pass needs the room
            self.recorder.release()
        if not self.shares:
            rows = [self._tensor([[forest.tokens[node] for node in branch.path]]) for branch in branches]
            states = [self._body(input_ids=row, use_cache=False).last_hidden_state[0] for row in rows]
            return torch.cat([state[branch.start :] for state, branch in zip(states, branches, strict=True)])
        plan = Plan(branches, self.device, cache, self._fused, padded=self._fused and bool(self.stack))
        tokens = self._tensor(forest.tokens[plan.first : plan.first + plan.count]) if tokens is None else tokens
        if cache:
            cache.reserve(plan.end)
        if self.stack:
            return self.stack.hidden(tokens, plan, self.recorder.tape_for(forest, max(plan.end, len(forest))))
        output = self._body(input_ids=tokens[None], position_ids=plan.depths[None], use_cache=False, plan=plan)
        hidden: Tensor = output.last_hidden_state.squeeze(0)
        return hidden

    def _reused(self, forest: Forest, branches: Sequence[Branch]) -> Tensor | None:
        """A whole forest's states from the tape, where the nodes that it lacks still fit."""
        recorder, recorded = self.recorder, self.recorder.forest
        if not (self.stack and recorded):
            return None
        rows = [[forest.tokens[node] for node in branch.path] for branch in branches]
        if len(recorded) + recorded.missing(rows) > min(self.forest_budget, recorder.cache.capacity):
            recorder.stop(recorded)
            return None
        grown = list(map(recorded.grow, rows))
        if new := [branch for branch in grown if len(branch)]:  # such as the last tokens that a pattern forced
            with torch.inference_mode():
                self.extend(recorded, new, recorder.cache)
        if recorder.forest is None:  # their padding did not fit
            return None
        nodes = np.concatenate([there.path[here.start :] for here, there in zip(branches, grown, strict=True)])
        plan = Plan(branches, self.device, fused=self._fused)
        return self.stack.taped(self._tensor(forest.tokens), plan, recorder.tape, self._tensor(nodes))

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 logits [nodes, vocabulary], with any scaling and capping that follows the head."""
        logits: Tensor = self._head(hidden).float()
        scale = (getattr(self._config, "logit_scale", None) or 1) / (getattr(self._config, "logits_scaling", None) or 1)
        if scale != 1:
            logits = logits * scale
        if cap := getattr(self._config, "final_logit_softcapping", None):
            logits = torch.tanh(logits / cap) * cap
        return logits

    def features(self, hidden: Tensor) -> Tensor:
        """What the value head reads [nodes, width]. The width is 0 where there is none."""
        return nn.functional.layer_norm(hidden.float(), hidden.shape[1:]) if self._value_head else hidden[:, :0]

    def values(self, features: Tensor) -> Tensor:
        """What the value head expects to be earned from each node on, or zeros where there is none."""
        if not self._value_head:
            return features.new_zeros(len(features), dtype=torch.float32)
        values: Tensor = self._value_head(features.to(self.device))
        return values.squeeze(1)

    def shift_values(self, change: Tensor) -> None:
        """Add to the value head's weights [width]."""
        assert self._value_head
        self._value_head.weight.data += change.to(self._value_head.weight)

    def add_value_head(self, folder: Path) -> None:
        """That of the model in `folder` if it has one, or else one that starts at 0."""
        self._value_head = nn.Linear(self._head.weight.shape[1], 1, device="meta").to_empty(device=self.device)
        zeros = {name: torch.zeros_like(weight) for name, weight in self._value_head.named_parameters()}
        self._value_head.load_state_dict(load_file(folder / VALUE_HEAD) if (folder / VALUE_HEAD).is_file() else zeros)
        self.trainable |= dict(self._value_head.named_parameters("value_head"))

    def base(self) -> Network:
        """A view of the same weights for use within `without_adapter`. It plays no agent."""
        adapted = self._lm is not self.model
        if getattr(self.model.peft_config["default"], "bias", "none") != "none" if adapted else self.trainable:
            raise InputError(
                "The player 'base' needs frozen weights, which --full and --lora-bias change. Name a model."
            )
        view = copy.copy(self)
        view.chat = self.chat.playing(None)
        return view

    def without_adapter(self) -> AbstractContextManager[None]:
        switch: AbstractContextManager[None] = nullcontext() if self._lm is self.model else self.model.disable_adapter()
        return switch

    def sizes(self) -> dict[str, Any]:
        """How many weights train, of how many, and in which layers."""
        return {
            "trainable": sum(parameter.numel() for parameter in self.trainable.values()),
            "total": self._lm.num_parameters(),
            "layers": adapters.coverage(self.model) if self._lm is not self.model else "the whole model",
        }

    def describe(self) -> str:
        sizes, precision = self.sizes(), str(self._lm.dtype).removeprefix("torch.")
        where = f" on {self.device}" * (self.device.type != "cpu") + f" in {team.size()} processes" * (team.size() > 1)
        precision = "4 bits and " * bool(getattr(self._lm, "is_loaded_in_4bit", False)) + precision
        return f"in {precision}{where}, training {sizes['trainable']:,} weights of {sizes['layers']}"

    def weights(self) -> dict[str, Tensor]:
        """The live trainable tensors."""
        return {name: parameter.detach() for name, parameter in self.trainable.items()}

    def snapshot(self) -> dict[str, Tensor]:
        return {name: weight.clone() for name, weight in self.weights().items()}

    def assign(self, weights: Mapping[str, Tensor]) -> None:
        for name, weight in self.weights().items():
            weight.copy_(weights[name])
        self.changed()

    def changed(self) -> None:
        """Call after any change to the trainable weights."""
        self.version, self.recorder.forest = self.version + 1, None
        for layer in [*self._projections, *(self.stack.projections if self.stack else ())]:
            layer.refresh()

    @contextmanager
    def using(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Run with other values of the trainable weights for a while. What was cached before holds again afterwards."""
        own, before = self.snapshot(), (self.version, self.recorder.forest)
        try:
            self.assign(weights)
            yield
        finally:
            self.assign(own)
            self.version, self.recorder.forest = before

    @contextmanager
    def dropout(self, rate: float, seed: int) -> Iterator[None]:
        """Drop this share of the adapter's inputs for a while."""
        if not rate:
            yield
            return
        stack, self.stack = self.stack, None
        try:
            with (
                adapters.dropping(self.model, rate),
                torch.random.fork_rng([self.device] * (self.device.type == "cuda")),
            ):
                if stack and not self._drops:  # autograd keeps more of a node than the stack does
                    self._drops, self.forest_budget = True, int(self._memory * 2**30 / self._activation_bytes())
                torch.manual_seed(seed)
                yield
        finally:
            self.stack = stack

    def save(self, folder: Path) -> None:
        """Write a plain PEFT adapter, or a whole model after full fine-tuning, with the tokenizer."""
        try:
            self.model.save_pretrained(folder, **({"save_embedding_layers": False} if self.lora_rank else {}))
            self.chat.tokenizer.save_pretrained(folder)
            write_agents(folder, self.chat.agents, self.chat.agent)
            if self._value_head:
                save_file(self._value_head.state_dict(), folder / VALUE_HEAD)
        except Exception as error:  # the tokenizer reports a full disk as a bare Exception
            raise DrillyardError(f"The trained model could not be written. {summary(error)}") from error

    def _tensor(self, values: Any) -> Tensor:
        return upload(values, self.device)

    @torch.no_grad()
    def _probe(self) -> int:
        """Switch to forest attention if it gives the plain logits. Returns the bytes that a cached node takes."""
        probe, stock = Probe(self._lm, self.chat, self.hidden, self.logits), self._lm.config._attn_implementation
        self._lm.set_attn_implementation(attention.NAME)
        if self._fused and (fault := probe.fault()):
            log.warning("Flash attention does not serve this model (%s), so PyTorch's general kernel is used.", fault)
            self._fused = False
        if self.stack and not probe.agrees():
            log.warning("This model's layers differ from their family's, so they run on transformers' slower code.")
            self.stack, self._projections = None, kernels.accelerate(self.model)
        try:
            self.shares = bool(self.stack) or probe.agrees()
        except TypeError:  # the architecture does not hand the plan on to its attention
            self.shares = False
        if not self.shares:
            self._lm.set_attn_implementation(stock)
            if not probe.agrees():
                raise InputError(f"{type(self._lm).__name__} computes its logits in a way that is not supported.")
            log.warning("This model cannot share prefixes, so each row is computed whole, which is much slower.")
        return sum(slot[0].nbytes for slot in probe.cache.slots.values()) + 4 * int(self._config.hidden_size)

    def _activation_bytes(self) -> float:
        """What the backward pass keeps for each node."""
        return self.stack.node_bytes() if self.stack else activations.node_bytes(self.hidden)
