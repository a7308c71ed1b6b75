"""Fast linear layers for frozen weights on a CPU: oneDNN's prepacked product, with LoRA folded into one autograd node.

The modules stay PEFT's own and only their `forward` is replaced, so that an adapter saves and loads as usual.
"""

import math
from functools import cache
from typing import Any, Literal

import torch
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn

PACK_LIMIT = 2**30  # prepacking keeps a second copy of the weights, so larger models go without


def best_precision(device: torch.device) -> Literal["float32", "bfloat16", "float16"]:
    """bfloat16 where the device multiplies it natively. Elsewhere it is slow."""
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.get_device_capability(device)[0] >= 8 else "float16"
    if device.type != "cpu":
        return "bfloat16" if device.type == "mps" and torch.backends.mps.is_macos_or_newer(14, 0) else "float32"
    capabilities = torch.cpu.get_capabilities()
    return "bfloat16" if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else "float32"


@cache
def _stock_from() -> float:
    """From how many rows PyTorch's own float32 product, MKL's, is faster than oneDNN's.

    oneDNN leads by prepacking, which counts for few rows, and by AVX-512, which MKL uses only on Intel's chips.
    """
    return 256 if torch.backends.mkl.is_available() and not torch.cpu.get_capabilities().get("avx512_f") else math.inf


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")
    return product


class FastLinear:
    """The forward pass of a frozen linear layer, with its LoRA factors if it has any."""

    def __init__(self, layer: Any, pack: bool) -> None:
        adapted = isinstance(layer, LoraLinear)
        base = layer.base_layer if adapted else layer
        self.weight, self.bias = base.weight.detach(), base.bias
        self.packed = torch.ops.mkldnn._reorder_linear_weight(self.weight, 64) if pack else self.weight
        self.factors = (layer.lora_A["default"].weight, layer.lora_B["default"].weight) if adapted else ()
        self.scale: float = layer.scaling["default"] if adapted else 0.0
        self._layer, self._dropout = layer, layer.lora_dropout if adapted else None
        self.refresh()

    def refresh(self) -> None:
        """Copy the float32 factors into the working precision. Needed after every change to them."""
        if self.factors:
            down, up = (factor.detach() for factor in self.factors)
            self.down = down.to(self.weight.dtype).T  # [inputs, rank]
            self.up = (up * self.scale).to(self.weight.dtype).T  # [rank, outputs]

    def __call__(self, states: Tensor) -> Tensor:
        if self._dropout is not None and self._dropout.training:
            return LoraLinear.forward(self._layer, states)
        rows = states.reshape(-1, states.shape[-1])
        differentiable: Any = _Linear.apply
        output: Tensor = differentiable(self, rows, *self.factors) if torch.is_grad_enabled() else self.compute(rows)[0]
        return output if states.ndim == 2 else output.view(*states.shape[:-1], -1)

    def compute(self, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        """The output, and the rows after the first factor."""
        if len(rows) >= _stock_from():
            output = nn.functional.linear(rows, self.weight, self.bias)
        else:
            output = _product(rows, self.packed, self.bias)
        if not self.factors or self._layer._disable_adapters:
            return output, None
        narrow = torch.mm(rows, self.down)
        return output.addmm_(narrow, self.up), narrow


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: FastLinear, rows: Tensor, *factors: Tensor) -> Tensor:
        output, narrow = layer.compute(rows)
        ctx.layer = layer
        if factors:
            ctx.save_for_backward(rows, narrow)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        layer, gradient = ctx.layer, gradients[0].contiguous()
        # PyTorch sends bfloat16 products to oneDNN by itself, but float32 ones to MKL.
        stock = gradient.dtype != torch.float32 or len(gradient) >= _stock_from()
        to_rows = gradient @ layer.weight if stock else _product(gradient, layer.weight.T)
        if not layer.factors:
            return None, to_rows
        rows, narrow = ctx.saved_tensors
        to_narrow = gradient @ layer.up.T
        to_down, to_up = to_narrow.T @ rows, gradient.T @ narrow
        return None, to_rows.addmm_(to_narrow, layer.down.T), to_down.float(), to_up.float() * layer.scale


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


def accelerate(model: nn.Module) -> list[FastLinear]:
    """Give every frozen linear layer the fast forward pass, where this build of PyTorch has it for the processor."""
    for module in model.modules():
        if isinstance(module, TrainableTokensLayer):
            module.forward = _TokenRows(module)  # type: ignore[method-assign, assignment]
    if next(model.parameters()).device.type != "cpu" or next(model.parameters()).dtype == torch.float16:
        return []
    if not (torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx2")):
        return []
    if next(model.parameters()).dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return []
    pack = sum(parameter.nbytes for parameter in model.parameters()) <= PACK_LIMIT
    layers = []
    covered = {module.base_layer for module in model.modules() if _is_plain_lora(module)}
    for module in model.modules():
        if _is_frozen(module.base_layer if _is_plain_lora(module) else module) and module not in covered:
            layers.append(FastLinear(module, pack))
            module.forward = layers[-1]
    return layers


def _is_frozen(module: Any) -> bool:
    return type(module) is nn.Linear and not any(parameter.requires_grad for parameter in module.parameters())


def _is_plain_lora(module: nn.Module) -> bool:
    return type(module) is LoraLinear and not module.lora_variant and not module.lora_bias["default"]
