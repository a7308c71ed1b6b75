"""Fast linear layers for frozen weights, with LoRA folded into one autograd node. A CPU gets prepacked products.

The modules stay PEFT's own and only their `forward` is replaced, so that an adapter saves and loads as usual.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property, partial
from itertools import accumulate, compress, pairwise
from typing import Any, NamedTuple, cast

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn

from drillyard.machine import working_type

PACK_LIMIT = 2**29  # weights. Prepacking keeps a second copy of them, so larger models go without
PIECE = 256  # outputs
FEW = 256  # rows, below which a product's overhead counts for more than its arithmetic
Product = Callable[[Tensor, Tensor | None], Tensor]  # of rows, added to a tensor if there is one


@cache
def _prefers_mkl() -> bool:
    """Whether PyTorch's own float32 product is faster than oneDNN's, other than for few rows on prepacked weights.

    oneDNN leads by AVX-512, which MKL uses only on Intel's chips.
    """
    return torch.backends.mkl.is_available() and not torch.cpu.get_capabilities().get("avx512_f")


def _product(rows: Tensor, weight: Tensor, onto: Tensor | None = None) -> Tensor:
    """rows @ weight.T + onto, for a plain or a prepacked weight [outputs, inputs]."""
    if onto is None:
        return cast(Tensor, torch.ops.mkldnn._linear_pointwise.default(rows, weight, None, "none", [], ""))
    return cast(Tensor, torch.ops.mkldnn._linear_pointwise.binary(rows, onto, weight, None, "add"))


def _prepacked(weight: Tensor) -> Tensor:
    return cast(Tensor, torch.ops.mkldnn._reorder_linear_weight(weight, 64))


def _halved(weight: Tensor) -> Product | None:
    """FBGEMM's float32 product, which reads its weights in 16 bits. Most models' lose nothing in them."""
    rounding = torch.finfo(weight.dtype).eps * weight.abs().max()
    if torch.backends.quantized.engine != "x86" or (weight.half() - weight).abs_().max() > rounding:
        return None
    packed = torch.ops.quantized.linear_prepack_fp16(weight, None)
    return lambda rows, onto: _beside([torch.ops.quantized.linear_dynamic_fp16.default(rows, packed)], onto)


class _Adapted(NamedTuple):
    """A layer with LoRA factors, and where it stands among a projection's layers, ranks and outputs."""

    layer: Any
    number: int
    ranks: slice
    outputs: slice


class Projection:
    """Frozen linear layers that read the same rows, as one product, with the LoRA factors of those that have any."""

    def __init__(self, layers: Sequence[Any], pack: bool) -> None:
        bases: list[Any] = [layer.base_layer if isinstance(layer, LoraLinear) else layer for layer in layers]
        ranks = [layer.r["default"] if isinstance(layer, LoraLinear) else 0 for layer in layers]
        widths = [len(base.weight) for base in bases]
        self._whole = None if bases[0].weight.is_cpu else torch.cat([base.weight.detach() for base in bases])
        for base, part in zip(bases, () if self._whole is None else self._whole.split(widths), strict=False):
            base.weight.data = part  # so a GPU holds no second copy
        self._weights: list[Tensor] = [base.weight.detach() for base in bases]
        self._pack, self._mkl = pack, self._weights[0].dtype == torch.float32 and _prefers_mkl()
        self._bias = None if bases[0].bias is None else torch.cat([base.bias.detach() for base in bases])
        places = map(_Adapted, layers, range(len(layers)), _spans(ranks), _spans(widths), strict=True)
        self._adapted = list(compress(places, ranks))
        self.factors = [part["default"].weight for own, *_ in self._adapted for part in (own.lora_A, own.lora_B)]
        self.rank, self.width = sum(ranks), sum(widths)
        zeros = partial(self._weights[0].new_zeros, dtype=working_type(self._weights[0]))
        self._joined = zeros(self.rank, self._weights[0].shape[1]), zeros(self.width, self.rank)
        self._stale = True

    def refresh(self) -> None:
        """Needed after every change to the factors."""
        self._stale = True
        vars(self).pop("_packed_factors", None)

    def joined(self) -> tuple[Tensor, Tensor]:
        """All the first factors [ranks, inputs], and the second ones along a diagonal [outputs, ranks].

        They keep their addresses, which a GPU's graphs know.
        """
        if self._stale:
            with torch.inference_mode():
                for layer, _, ranks, outputs in self._adapted:
                    self._joined[0][ranks] = layer.lora_A["default"].weight
                    torch.mul(
                        layer.lora_B["default"].weight, layer.scaling["default"], out=self._joined[1][outputs, ranks]
                    )
            self._stale = False
        return self._joined

    @cached_property
    def _packed(self) -> Product:
        """With few rows, the time goes to reading the weights."""
        weight = torch.cat(self._weights)
        if self._mkl and (product := _halved(weight)):
            return product
        packed = _prepacked(weight)
        return lambda rows, onto: _product(rows, packed, onto)

    @cached_property
    def _packed_factors(self) -> tuple[Tensor, Tensor]:
        return _prepacked(self.joined()[0]), _prepacked(self.joined()[1])

    def forward(self, rows: Tensor, onto: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The output, added to `onto`, and the rows after the first factors."""
        output = self._frozen(rows, onto)
        if self._bias is not None:
            output += self._bias
        if not self._adapted or self._adapted[0].layer._disable_adapters:
            return output, rows[:, :0]
        if self._whole is None and len(rows) < FEW and not self._mkl:
            narrow = _product(rows, self._packed_factors[0])
            return _product(narrow, self._packed_factors[1], output), narrow
        down, up = self.joined()
        narrow = torch.mm(rows, down.T)
        return output.addmm_(narrow, up.T), narrow

    def backward(self, gradients: Sequence[Tensor], rows: Tensor, narrow: Tensor) -> tuple[Tensor, list[Tensor]]:
        """From the gradient of each layer's output, those of the rows and of the factors."""
        parts = [part.contiguous() for part in gradients]
        to_rows = self._frozen_back(parts)
        if not self._adapted:
            return to_rows, []
        down, up = self.joined()
        to_narrow = torch.cat([parts[own.number] @ up[own.outputs, own.ranks] for own in self._adapted], 1)
        to_down, to_factors = (to_narrow.T @ rows).float(), []
        for layer, number, ranks, _ in self._adapted:
            to_factors += [to_down[ranks], (narrow[:, ranks].T @ parts[number]).T.float() * layer.scaling["default"]]
        return to_rows.addmm_(to_narrow, down), to_factors

    def _frozen(self, rows: Tensor, onto: Tensor | None) -> Tensor:
        if self._whole is not None:
            return torch.mm(rows, self._whole.T) if onto is None else torch.addmm(onto, rows, self._whole.T)
        stock = self._mkl and len(rows) >= FEW
        if self._pack and not stock:
            return self._packed(rows, onto)
        multiply = nn.functional.linear if stock else _product
        return _beside([multiply(rows, weight) for weight in self._weights], onto)

    def _frozen_back(self, parts: Sequence[Tensor]) -> Tensor:
        # PyTorch sends bfloat16 products to oneDNN by itself, but float32 ones to MKL.
        stock, to_rows = parts[0].dtype != torch.float32 or (self._mkl and len(parts[0]) >= FEW), None
        for part, weight in zip(parts, self._weights, strict=True):
            if stock or not part.is_cpu:
                to_rows = part @ weight if to_rows is None else to_rows.addmm_(part, weight)
            else:
                to_rows = _product(part, weight.T, to_rows)
        assert to_rows is not None
        return to_rows


class _Widened(Projection):
    """For bfloat16 on a CPU that cannot multiply it. The weights become float32 a piece at a time, in its cache."""

    def forward(self, rows: Tensor, onto: Tensor | None = None) -> tuple[Tensor, Tensor]:
        output, narrow = super().forward(rows.float(), onto)
        return output.to(rows.dtype), narrow.to(rows.dtype)

    def backward(self, gradients: Sequence[Tensor], rows: Tensor, narrow: Tensor) -> tuple[Tensor, list[Tensor]]:
        to_rows, to_factors = super().backward([part.float() for part in gradients], rows.float(), narrow.float())
        return to_rows.to(rows.dtype), to_factors

    def _frozen(self, rows: Tensor, onto: Tensor | None) -> Tensor:
        return _beside([rows @ piece.float().T for weight in self._weights for piece in weight.split(PIECE)], onto)

    def _frozen_back(self, parts: Sequence[Tensor]) -> Tensor:
        to_rows = parts[0].new_zeros(len(parts[0]), self._weights[0].shape[1])
        for part, weight in zip(parts, self._weights, strict=True):
            for own, piece in zip(part.split(PIECE, 1), weight.split(PIECE), strict=True):
                to_rows.addmm_(own, piece.float())
        return to_rows


def projection(layers: Sequence[Any], pack: bool) -> Projection:
    weight = layers[0].weight
    return (Projection if working_type(weight) == weight.dtype else _Widened)(layers, pack)


def _beside(parts: list[Tensor], onto: Tensor | None) -> Tensor:
    output = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
    return output if onto is None else output.add_(onto)


def _spans(sizes: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def _linear(layer: Any, projection: Projection, states: Tensor) -> Tensor:
    """In place of a layer's own forward pass."""
    if projection.factors and layer.lora_dropout.training:
        return LoraLinear.forward(layer, states)
    rows = states.reshape(-1, states.shape[-1])
    differentiable: Any = _Linear.apply
    output: Tensor = (
        differentiable(projection, rows, *projection.factors)
        if torch.is_grad_enabled()
        else projection.forward(rows)[0]
    )
    return output if states.ndim == 2 else output.view(*states.shape[:-1], -1)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projection: Projection, rows: Tensor, *factors: Tensor) -> Tensor:
        output, narrow = projection.forward(rows)
        ctx.projection = projection
        ctx.save_for_backward(rows if factors else rows.new_empty(0), narrow if factors else rows.new_empty(0))
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        to_rows, to_factors = ctx.projection.backward(gradients, *ctx.saved_tensors)
        return None, to_rows, *to_factors


def has_kernels(model: nn.Module) -> bool:
    """Whether this build of PyTorch has oneDNN's products for the model's processor and precision."""
    weight = next(model.parameters())
    if not (weight.is_cpu and torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx2")):
        return False
    return weight.dtype in (torch.float32, torch.bfloat16)


def packs(model: nn.Module) -> bool:
    return sum(parameter.numel() for parameter in model.parameters()) <= PACK_LIMIT


def projects(module: Any) -> bool:
    """Whether a `Projection` can stand in for it."""
    if type(module) is LoraLinear and not module.lora_variant and not module.lora_bias["default"]:
        module = module.base_layer
    return type(module) is nn.Linear and not any(parameter.requires_grad for parameter in module.parameters())


def accelerate(model: nn.Module, but: Iterable[nn.Module] = ()) -> list[Projection]:
    """Give every frozen linear layer the fast forward pass, where there are kernels for it."""
    if not has_kernels(model):
        return []
    layers = [module for module in model.modules() if projects(module)]
    left = {*but, *(layer.base_layer for layer in layers if isinstance(layer, LoraLinear))}
    pack = packs(model)
    projections = {layer: projection([layer], pack) for layer in layers if layer not in left}
    for layer, own in projections.items():
        layer.forward = partial(_linear, layer, own)
    return list(projections.values())
