"""The check that a compiled layer gives the outputs and gradients of the eager one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from trierl.engine.fused_attention import FusedDecodeLayout
from trierl.engine.kernels import check_close, tolerance_of
from trierl.engine.precision import product_dtype

NOISE_SHARE = 0.01  # of all the weights' gradient. A smaller part may be 0 but for rounding


def check_layer(
    layer: nn.Module,
    compiled: Callable[..., Any],
    dtype: torch.dtype,
    args: tuple,
    kwargs: dict[str, Any],
) -> None:
    """Raise if what the layer adds to any one row differs, or the gradient of any one weight.

    In one norm over them all, a few huge rows or weights would hide every other.
    """
    dtype = product_dtype(dtype, args[0].device)
    hidden = args[0].detach().clone().requires_grad_(args[0].requires_grad)
    # Any will do, if the weights' gradients stay within fp16.
    upstream = hidden.detach().cos() * hidden.shape[1] ** -0.5

    def results(run: Callable[..., Any]) -> tuple[Tensor, list[Tensor]]:
        output = tree_leaves(run(hidden, *args[1:], **kwargs))[0]
        if not output.requires_grad:
            return output, []
        inputs = [x for x in (hidden, *layer.parameters()) if x.requires_grad]
        with torch.autocast(hidden.device.type, enabled=False):
            slopes = torch.autograd.grad(
                output, inputs, upstream.to(output), materialize_grads=True
            )
        return output.detach(), list(slopes)

    with _without_zero_matrices(layer):
        (ours, our_slopes), (plain, slopes) = results(compiled), results(layer._call_impl)
    layout = kwargs["layout"]
    # A decoded token follows a prompt, so only padding is at position 0.
    real = layout.positions > 0 if isinstance(layout, FusedDecodeLayout) else slice(None)
    _check_added(ours[0, real], plain[0, real], hidden.detach()[0, real], dtype)
    if slopes and hidden.requires_grad:
        _check_added(our_slopes.pop(0).ravel(), slopes.pop(0).ravel(), upstream.ravel(), dtype)
    total = sum(slope.float().norm().item() ** 2 for slope in slopes) ** 0.5
    for our_slope, slope in zip(our_slopes, slopes, strict=True):
        check_close(our_slope, slope, dtype, floor=tolerance_of(dtype) * NOISE_SHARE * total)


def _check_added(ours: Tensor, plain: Tensor, residual: Tensor, dtype: torch.dtype) -> None:
    """Compare what was added to each row of `residual`. Each entry may be off by its rounding."""
    eps, plain, residual = torch.finfo(plain.dtype).eps, plain.float(), residual.float()
    rounding = 2 * eps * torch.maximum(plain.abs(), residual.abs())
    gaps = ((ours.float() - plain).abs() - rounding).clamp(min=0).norm(dim=-1)
    worst = (gaps / (plain - residual).norm(dim=-1).clamp(min=1e-20)).max().item()
    if not worst <= tolerance_of(dtype):
        raise RuntimeError(f"a layer is off from the plain path by {worst:.2g} of what it adds")


@contextmanager
def _without_zero_matrices(layer: nn.Module) -> Iterator[None]:
    """LoRA's B starts as zeros, which would hide the adapter's output and A's gradient."""
    rng = torch.Generator().manual_seed(0)
    zeros = [
        (module, name, weight)
        for module in layer.modules()
        for name, weight in module.named_parameters(recurse=False)
        if weight.dim() == 2 and weight.is_floating_point() and not weight.any()
    ]
    try:
        for module, name, weight in zeros:
            # A new tensor, as autocast keeps its cast of a weight whatever is written to it.
            values = torch.randn(weight.shape, generator=rng) * len(weight) ** -0.5
            setattr(module, name, nn.Parameter(values.to(weight), weight.requires_grad))
        yield
    finally:
        for module, name, weight in zeros:
            setattr(module, name, weight)
