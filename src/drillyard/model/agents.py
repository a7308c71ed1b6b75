"""Agent tokens: their spelling, their rows in the embeddings, and the file that names them beside an adapter."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn

from drillyard.errors import InputError

FILE = "agents.json"


def read_agents(folder: Path) -> tuple[dict[str, str], str | None]:
    """Each agent's token, and the agent that the model was last trained to play, if one."""
    try:
        saved = json.loads((folder / FILE).read_bytes()) if (folder / FILE).is_file() else {"tokens": {}}
        return dict(saved["tokens"]), saved.get("default")
    except ValueError, KeyError, TypeError:
        raise InputError(f"{folder / FILE} is damaged: it must be JSON that lists the agents' tokens.") from None


def write_agents(folder: Path, tokens: Mapping[str, str], default: str | None) -> None:
    if tokens:
        (folder / FILE).write_text(json.dumps({"tokens": tokens, "default": default}, indent=2) + "\n")


def add_tokens(
    tokenizer: Any, known: Mapping[str, str], names: Iterable[str], prefix: str, suffix: str
) -> dict[str, str]:
    """Give each new agent a token, and return those of all agents."""
    new = {name: f"{prefix}{name}{suffix}" for name in sorted(names) if name not in known}
    vocabulary, advice = tokenizer.get_vocab(), "Rename the agent, or change --agent-prefix or --agent-suffix."
    markers = [token for token in tokenizer.get_added_vocab() if token.strip()]
    for name, token in new.items():
        if token in vocabulary or len(token) < 2:
            raise InputError(f"The agent '{name}' would get the token {token}, which the model already has. {advice}")
        if token in tokenizer.apply_chat_template(
            [{"role": "user", "content": ""}], tokenize=False, add_generation_prompt=True
        ):
            raise InputError(
                f"The agent '{name}' would get the token {token}, which the chat template spells. {advice}"
            )
        for other in (*markers, *new.values()):
            if other != token and (other in token or token in other):
                raise InputError(f"The token of the agent '{name}', {token}, clashes with {other}. {advice}")
    tokenizer.add_tokens(list(new.values()), special_tokens=True)
    return {**known, **new}


@torch.no_grad()
def make_room(model: Any, size: int, new: list[int]) -> None:
    """Grow the embeddings to `size` where they are smaller, and start the rows of the `new` tokens.

    Each starts as a random token of the usual size. At the mean, where resizing puts them, agents would look alike.
    """
    if size > model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(size)
    if new:
        weight = model.get_input_embeddings().weight
        spread, mean = torch.std_mean(weight[: min(new) : 8].float(), 0)
        weight[new] = (mean + spread * torch.randn(len(new), len(mean)).to(mean.device)).to(weight.dtype)


class _TokenRows:
    """The forward pass of an embedding or a head of which a few rows train. PEFT's own copies the whole matrix."""

    def __init__(self, layer: Any) -> None:
        self._layer, self._base, self._rows = layer, layer.base_layer, layer.trainable_tokens_delta["default"]
        self._ids = torch.tensor(layer.token_indices["default"], device=self._rows.device)
        self._base.weight.data[self._ids] = 0  # the trained rows stand in for these, so they can simply be added

    def __call__(self, inputs: Tensor) -> Tensor:
        output: Tensor = self._base(inputs)
        if self._layer.disable_adapters:
            return output
        rows = self._rows.to(output.dtype)
        if isinstance(self._base, nn.Linear):
            return output.index_add_(-1, self._ids, nn.functional.linear(inputs, rows))
        own, scale = (inputs[..., None] == self._ids).to(rows.dtype) @ rows, self._layer._get_embed_scale()
        return output.add(own if scale is None else own * scale.to(rows.dtype))


def accelerate_rows(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, TrainableTokensLayer):
            module.forward = _TokenRows(module)  # type: ignore[method-assign, assignment]
