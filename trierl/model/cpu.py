"""Two settings that make a CPU's steps faster. docs/speed.md says by how much."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from malloc.h
FEW_ROWS = 128
LARGE_WEIGHT = 2**16


def keep_freed_memory() -> None:
    """Otherwise glibc returns each large tensor to the system, which clears the next one's pages.

    It holds for the whole process, so a user's own settings for the allocator come first.
    """
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)


def _weight_first(layer: nn.Linear, inputs: Tensor) -> Tensor:
    rows = inputs.flatten(0, -2)
    if len(rows) > FEW_ROWS:
        return F.linear(inputs, layer.weight, layer.bias)
    outputs = layer.weight.mm(rows.T).T.contiguous().view(*inputs.shape[:-1], -1)
    return outputs if layer.bias is None else outputs.add_(layer.bias)


@contextmanager
def few_rows(model: nn.Module) -> Iterator[None]:
    """For decoding. MKL multiplies a large weight by a few rows faster with the weight first."""
    layers = [
        layer
        for layer in (model.modules() if torch.backends.mkl.is_available() else ())
        if type(layer) is nn.Linear and "forward" not in vars(layer)
        if layer.weight.is_cpu and layer.weight.numel() >= LARGE_WEIGHT
    ]
    for layer in layers:
        vars(layer)["forward"] = partial(_weight_first, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]
