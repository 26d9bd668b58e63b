"""Large fp32 linear layers on an x86 CPU, through oneDNN.

torch uses MKL for these, which is slow on a few rows, and does not use AVX-512 on AMD's CPUs.
"""

from typing import Any

import torch
from torch import Tensor, nn

LARGE_WEIGHT = 2**16  # below this, the call costs more than it saves
IS_AVAILABLE = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


def large_linears(module: nn.Module) -> list[nn.Module]:
    layers = (x for x in module.modules() if type(x) is nn.Linear)
    return [x for x in layers if IS_AVAILABLE and x.weight.numel() >= LARGE_WEIGHT]


def suits(inputs: Tensor, weight: Tensor) -> bool:
    is_fp32 = inputs.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_large = weight.numel() >= LARGE_WEIGHT and inputs.numel() > 0
    return IS_AVAILABLE and inputs.is_cpu and is_fp32 and is_large


def product(inputs: Tensor, weight: Tensor) -> Tensor:
    """inputs @ weight.T, with no gradient."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")


def call_linear(layer: Any, inputs: Tensor) -> Tensor:
    """What calling the layer gives."""
    if layer._forward_hooks or layer._forward_pre_hooks or not suits(inputs, layer.weight):
        return layer._call_impl(inputs)
    outputs = (_Product.apply if torch.is_grad_enabled() else product)(inputs, layer.weight)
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
