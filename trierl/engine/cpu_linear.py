"""Large linear layers on an x86 CPU, through oneDNN.

In fp32 torch uses MKL, which is slow on a few rows, and does not use AVX-512 on AMD's CPUs. In bf16
it uses oneDNN, but lays each weight out again for every product, and so for every decoded token.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

LARGE_WEIGHT = 2**16  # below this, the call costs more than it saves
IS_AVAILABLE = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
FEW_ROWS = range(4, 33)  # for which a product is faster with the weight on the left
PACKED_BYTES = 2**31  # at most, of the copies that decoding makes


def has_bf16() -> bool:
    """Does this CPU multiply in bf16 in hardware?"""
    found = torch.cpu.get_capabilities()
    return IS_AVAILABLE and bool(found.get("avx512_bf16") or found.get("amx_bf16"))


def large_linears(module: nn.Module) -> list[nn.Linear]:
    layers = (x for x in module.modules() if type(x) is nn.Linear)
    return [x for x in layers if IS_AVAILABLE and x.weight.numel() >= LARGE_WEIGHT]


def suits(inputs: Tensor, weight: Tensor) -> bool:
    is_fp32 = inputs.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_large = weight.numel() >= LARGE_WEIGHT and inputs.numel() > 0
    return IS_AVAILABLE and inputs.is_cpu and is_fp32 and is_large


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """inputs @ weight.T + bias, with no gradient. The weight may be packed."""
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def decoding_product(inputs: Tensor, weight: Tensor) -> Tensor:
    """`product` in fp32. With a few rows, oneDNN lays out the inputs again, and not the weight.

    It may round differently, so only hybrid models use it: other models' runs repeat bit for bit.
    """
    rows = inputs.flatten(0, -2)
    if len(rows) not in FEW_ROWS:
        return product(inputs, weight)
    return product(weight, rows).T.contiguous().view(*inputs.shape[:-1], -1)


def pack(weight: Tensor) -> Tensor:
    """A copy in the layout that oneDNN multiplies from, for about 16 rows at a time."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 16)


def pack_in_bf16(layers: Iterable[Any]) -> dict[nn.Module, Tensor]:
    """The packed weights of as many of these layers as PACKED_BYTES holds."""
    packed, room = {}, PACKED_BYTES
    for layer in layers:
        if (room := room - 2 * layer.weight.numel()) >= 0 and not _has_hooks(layer):
            packed[layer] = pack(layer.weight.bfloat16())
    return packed


def _has_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks)


def call_linear(
    layer: Any, inputs: Tensor, packed: Tensor | None = None, is_hybrid: bool = False
) -> Tensor:
    """What calling the layer gives. With its `packed` weight, that has no gradient."""
    if packed is not None:
        bias = None if layer.bias is None else layer.bias.bfloat16()
        return product(inputs.bfloat16(), packed, bias)
    if _has_hooks(layer) or not suits(inputs, layer.weight):
        return layer._call_impl(inputs)
    plain = decoding_product if is_hybrid else product
    outputs = (_Product.apply if torch.is_grad_enabled() else plain)(inputs, layer.weight)
    return outputs if layer.bias is None else outputs + layer.bias


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        return product(inputs, weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (inputs, weight), (for_inputs, for_weight) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            product(upstream, weight.T) if for_inputs else None,
            product(upstream.flatten(0, -2).T, inputs.flatten(0, -2).T) if for_weight else None,
        )
