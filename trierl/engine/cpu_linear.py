"""Large linear layers on an x86 CPU, through oneDNN.

In fp32 torch uses MKL, which is slow on a few rows, and does not use AVX-512 on AMD's CPUs. In bf16
it uses oneDNN, but lays each weight out again for every product, and so for every decoded token.
"""

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

LARGE_WEIGHT = 2**16  # below this, the call costs more than it saves
IS_AVAILABLE = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
FEW_ROWS = range(4, 33)  # for which a product is faster with the weight on the left
PACKED_BYTES = 2**31  # at most, of the copies that decoding makes
# oneDNN and torch each keep a kernel for the last 1,024 shapes, and a trie's size seldom repeats.
# That took gigabytes. They read these once, at the first product, so they are set on import.
CACHED_KERNELS = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "256", "LRU_CACHE_CAPACITY": "64"}
for _name, _count in CACHED_KERNELS.items():
    os.environ.setdefault(_name, _count)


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


class Packed(NamedTuple):
    """A linear layer's weights in bf16, for products with no gradient."""

    layer: nn.Linear
    weight: Tensor
    bias: Tensor | None

    def product(self, inputs: Tensor) -> Tensor:
        return product(inputs.bfloat16(), self.weight, self.bias)


def pack_in_bf16(layers: Iterable[Any]) -> list[Packed]:
    """As many of these layers as PACKED_BYTES holds."""
    packed, room = [], PACKED_BYTES
    for layer in layers:
        room -= 2 * layer.weight.numel()
        if room >= 0 and not _has_hooks(layer):
            bias = None if layer.bias is None else layer.bias.detach().bfloat16()
            packed.append(Packed(layer, pack(layer.weight.bfloat16()), bias))
    return packed


def _has_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks)


def call_linear(layer: Any, inputs: Tensor, is_hybrid: bool = False) -> Tensor:
    """What calling the layer gives."""
    if _has_hooks(layer) or not suits(inputs, layer.weight):
        return layer._call_impl(inputs)
    plain = decoding_product if is_hybrid else product
    outputs = (_Product.apply if torch.is_grad_enabled() else plain)(inputs, layer.weight)
    return outputs if layer.bias is None else outputs + layer.bias


def plain_adapters(module: nn.Module) -> list[nn.Module]:
    """peft's LoRA layers that only add B @ A to a linear layer, with nothing hooked on to them."""
    layers: list[Any] = [x for x in module.modules() if hasattr(x, "lora_variant")]
    return [
        x
        for x in layers
        if type(x.base_layer) is nn.Linear and list(x.lora_A) == x.active_adapters == ["default"]
        if not (x.lora_variant or x.merged or x.disable_adapters or x.lora_bias["default"])
        if not any(map(_has_hooks, x.modules()))
        if not x.training and not hasattr(x, "parameter_name")  # no dropout, and no fused experts
    ]


def call_adapted(layer: Any, inputs: Tensor) -> Tensor:
    """What calling one of those gives under autocast.

    peft casts the inputs to fp32 and back, and scales and adds in passes of their own.
    """
    rows = inputs.flatten(0, -2).bfloat16()
    narrow = layer.lora_A["default"](rows) * layer.scaling["default"]
    outputs = layer.base_layer(rows).addmm_(narrow, layer.lora_B["default"].weight.bfloat16().T)
    return outputs.view(*inputs.shape[:-1], -1)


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
