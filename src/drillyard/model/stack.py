"""Decoder layers of Llama's layout, forward and backward, in few operations and without autograd.

So what the sampler computes can be kept for the backward pass, and a reward step needs no second forward pass. Any
other model runs on transformers' own layers, against which the probe at load checks these too.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from drillyard.model import attention, kernels
from drillyard.model.plan import Plan
from drillyard.model.tape import Activations, Tape

FAMILIES = {f"transformers.models.{name}.modeling_{name}" for name in ("llama", "mistral", "qwen2", "qwen3")}
Rotation = tuple[Tensor, Tensor]  # the cosines and signed sines of the rotary embedding [nodes, 1, width]


class _Norm:
    def __init__(self, weight: Tensor, epsilon: float) -> None:
        self._weight, self._epsilon = weight.detach(), torch.tensor(epsilon, device=weight.device)
        self._fused = partial(nn.functional.rms_norm, normalized_shape=weight.shape[-1:], eps=epsilon)

    def forward(self, rows: Tensor) -> Tensor:
        if rows.is_cpu:  # where PyTorch's own is many operations in float32
            return (rows * self._scale(rows)).mul_(self._weight)
        return self._fused(rows, weight=self._weight) if self._weight.ndim == 1 else self._fused(rows) * self._weight

    def backward(self, rows: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The output again, and the way from its gradient, which is used up, to that of the rows."""
        scale = self._scale(rows)
        unit = rows * scale

        def back(gradient: Tensor) -> Tensor:
            along = (gradient.mul_(self._weight) * unit).mean(-1, keepdim=True)
            return gradient.sub_(unit.mul_(along)).mul_(scale)

        return unit * self._weight, back

    def _scale(self, rows: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(rows, dim=-1, keepdim=True, dtype=torch.float32)
        return torch.addcmul(self._epsilon, length, length, value=1 / rows.shape[-1]).rsqrt_().to(rows.dtype)


def _linears(layer: Any) -> list[list[nn.Module]]:
    own, mlp = layer.self_attn, layer.mlp
    return [[own.q_proj, own.k_proj, own.v_proj], [own.o_proj], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]]


class _Layer:
    def __init__(self, layer: Any, pack: bool) -> None:
        self._module = own = layer.self_attn
        self.projections = [kernels.projection(linears, pack) for linears in _linears(layer)]
        norms = layer.input_layernorm, layer.post_attention_layernorm
        self._first, self._second = (_Norm(norm.weight, norm.variance_epsilon) for norm in norms)
        self._counts = own.config.num_attention_heads, own.config.num_key_value_heads
        self._window = attention.window_of(own)
        self._by_head = None
        if hasattr(own, "q_norm"):
            weights = [
                norm.weight.expand(n, -1) for norm, n in zip((own.q_norm, own.k_norm), self._counts, strict=True)
            ]
            self._by_head = _Norm(torch.cat(weights), own.q_norm.variance_epsilon)

    def forward(
        self, states: Tensor, rotation: Rotation, plan: Plan, keep: Callable[[Activations], None] | None
    ) -> Tensor:
        into, out, up, down = self.projections
        heads, first = into.forward(self._first.forward(states))
        query, key, value = self._positioned(heads, rotation)
        key, value = attention.remembered(self._module, key, value, plan)
        attended = attention.forward(query, key, value, plan, self._window).flatten(1)
        middle, second = out.forward(attended, states)
        wide, third = up.forward(self._second.forward(middle))
        gate, gated = wide.chunk(2, 1)
        output, fourth = down.forward(nn.functional.silu(gate).mul_(gated), middle)
        if keep:
            keep(Activations(states, heads, attended, middle, wide, torch.cat([first, second, third, fourth], 1)))
        return output

    def backward(
        self, gradient: Tensor, kept: Activations, rotation: Rotation, plan: Plan
    ) -> tuple[Tensor, list[Tensor]]:
        """The gradients of the states and of the factors."""
        into, out, up, down = self.projections
        first, second, third, fourth = kept.narrow.split([each.rank for each in self.projections], 1)
        gate, gated = kept.wide.chunk(2, 1)
        opened = nn.functional.silu(gate)
        to_inner, to_down = down.backward([gradient], opened * gated, fourth)
        to_wide = torch.ops.aten.silu_backward(to_inner * gated, gate), opened.mul_(to_inner)
        normed, back = self._second.backward(kept.middle)
        to_normed, to_up = up.backward(to_wide, normed, third)
        gradient = back(to_normed).add_(gradient)

        to_attended, to_out = out.backward([gradient], kept.attended, second)
        query, key, value = self._positioned(kept.heads, rotation)
        to_query, to_key, to_value = attention.backward(
            to_attended.view(query.shape), query, key, value, plan, self._window
        )
        to_pairs = _rotated(torch.cat([to_query.mul_(self._module.scaling), to_key], 1), rotation, -1)
        if self._by_head:
            to_pairs = self._by_head.backward(self._parted(kept.heads)[0])[1](to_pairs)
        to_heads = [part.flatten(1) for part in (*to_pairs.split(self._counts, 1), to_value)]
        normed, back = self._first.backward(kept.states)
        to_normed, to_into = into.backward(to_heads, normed, first)
        return back(to_normed).add_(gradient), [*to_into, *to_out, *to_up, *to_down]

    def _parted(self, heads: Tensor) -> Sequence[Tensor]:
        """Queries and keys together, and values."""
        return heads.view(len(heads), -1, self._module.head_dim).tensor_split([sum(self._counts)], 1)

    def _positioned(self, heads: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        pairs, value = self._parted(heads)
        pairs = _rotated(self._by_head.forward(pairs) if self._by_head else pairs, rotation, 1)
        query, key = pairs.tensor_split(self._counts[:1], 1)
        return query.mul_(self._module.scaling), key, value


def _rotated(rows: Tensor, rotation: Rotation, direction: int) -> Tensor:
    return (rows * rotation[0]).addcmul_(rows.roll(rows.shape[2] // 2, 2), rotation[1], value=direction)


class Stack:
    """All the layers, from the embeddings to the last norm."""

    def __init__(self, body: Any, pack: bool) -> None:
        self._body, self._layers = body, [_Layer(layer, pack) for layer in body.layers]
        self.projections = [projection for layer in self._layers for projection in layer.projections]

    @staticmethod
    def serves(body: Any) -> bool:
        """Only an adapter's factors may train in the layers."""
        return (
            type(body).__module__ in FAMILIES
            and body.config.hidden_act == "silu"
            and (body.device.type == "cuda" or kernels.has_kernels(body))
            and all(kernels.projects(linear) for layer in body.layers for part in _linears(layer) for linear in part)
            and all(".lora_" in name for name, weight in body.layers.named_parameters() if weight.requires_grad)
        )

    def hidden(self, tokens: Tensor, plan: Plan, tape: Tape | None = None) -> Tensor:
        """The last hidden states [nodes, width]. With a `tape`, the nodes are added to it."""

        def layers() -> Tensor:
            output: Tensor = states.detach()
            for number, layer in enumerate(self._layers):
                keep = partial(tape.add, number, plan.places) if tape else kept.append if learns else None
                output = layer.forward(output, rotation, plan, keep)
            if tape:
                tape.put("output", plan.places, output)
            return output

        if plan.padded:
            tokens = nn.functional.pad(tokens, (0, len(plan.depths) - plan.count))
        states, kept, learns = self._body.embed_tokens(tokens), list[Activations](), torch.is_grad_enabled()
        rotation = self._rotation(states, plan.depths)
        with torch.no_grad():
            output = self._replayed(layers, [states, *rotation], plan, tape) if plan.padded else layers()
        return self._linked(states, output, rotation, plan, lambda layer: kept.pop())

    def taped(self, tokens: Tensor, plan: Plan, tape: Tape, nodes: Tensor) -> Tensor:
        """The same, from these `nodes` of the tape."""
        states, output = self._body.embed_tokens(tokens), tape.slots["output"].index_select(0, nodes)
        rotation = self._rotation(states, plan.depths)
        return self._linked(states, output, rotation, plan, partial(tape.activations, nodes=nodes))

    def _replayed(self, layers: Callable[[], Tensor], inputs: list[Tensor], plan: Plan, tape: Tape | None) -> Tensor:
        assert plan.cache and plan.paths and isinstance(plan.places, Tensor)
        for projection in self.projections:
            projection.joined()
        kind = len(plan.places), len(plan.paths.nodes), *plan.paths.longest, tape and tape.size
        inputs = [*inputs, plan.places, plan.paths.nodes, *plan.paths.starts]
        return plan.cache.graphs.run(kind, layers, inputs)[: plan.count]

    def node_bytes(self) -> int:
        """What the backward pass needs of a node."""
        attended = sum(layer.self_attn.o_proj.in_features for layer in self._body.layers)
        return int(
            self._body.norm.weight.element_size()
            * (attended + sum(part.width + part.rank for part in self.projections))
        )

    def _linked(
        self, states: Tensor, output: Tensor, rotation: Rotation, plan: Plan, kept: Callable[[int], Activations]
    ) -> Tensor:
        """`kept` is called for each layer, from the last to the first."""

        def backward(gradient: Tensor) -> list[Tensor]:
            to_factors: list[Tensor] = []
            for number in reversed(range(len(self._layers))):
                gradient, own = self._layers[number].backward(gradient, kept(number), rotation, plan)
                to_factors[:0] = own
            return [gradient, *to_factors]

        if torch.is_grad_enabled():
            link: Any = _Link.apply
            output = link(output, backward, states, *(each for part in self.projections for each in part.factors))
        hidden: Tensor = self._body.norm(output)
        return hidden

    def _rotation(self, states: Tensor, depths: Tensor) -> Rotation:
        cosines, sines = (part[0, :, None] for part in self._body.rotary_emb(states, depths[None]))
        sines[..., : sines.shape[2] // 2].neg_()
        return cosines, sines


class _Link(torch.autograd.Function):
    """Ties an output that was computed elsewhere to its inputs."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, backward: Callable[[Tensor], list[Tensor]], *inputs: Tensor) -> Tensor:
        ctx.back = backward
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.back(gradients[0].contiguous())
