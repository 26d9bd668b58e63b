"""A vision tower in bf16 on an x86 CPU, where stock attention and GELU take over half its time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.activations import GELUTanh

from trierl.engine.layers import calling

SCORES_AT_ONCE = 2**20  # so that they stay in the processor's cache


@contextmanager
def tuned_tower(model: nn.Module) -> Iterator[None]:
    """For forward passes with no gradient, under autocast."""
    # SigLIP's, which SmolVLM, Gemma 3 and LFM2-VL have.
    mlps: list[Any] = [
        module
        for module in model.modules()
        if isinstance(getattr(module, "activation_fn", None), GELUTanh)
        if type(getattr(module, "fc1", None)) is nn.Linear
    ]

    def call_mlp(number: int, hidden: Tensor) -> Tensor:
        first, second = mlps[number].fc1, mlps[number].fc2
        inputs = (x.bfloat16() for x in (hidden, first.weight, first.bias))
        return second(torch.ops.mkldnn._linear_pointwise.default(*inputs, "gelu", [], "tanh"))

    with _AttentionByProducts(), calling(mlps, call_mlp):
        yield


class _AttentionByProducts(TorchFunctionMode):
    """SDPA is no faster in bf16 than in fp32. Plain products are, and round as "eager" does."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        run = _attend if func is F.scaled_dot_product_attention else func
        return run(*args, **kwargs or {})


def _attend(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **how: Any) -> Tensor:
    """[batch, heads, tokens, D] states."""
    others = [*rest, *(x for name, x in how.items() if name != "scale")]  # such as a mask
    is_plain = not any(torch.is_tensor(x) or x for x in others)
    if not is_plain or query.shape[2] * key.shape[2] < SCORES_AT_ONCE // 16:
        return F.scaled_dot_product_attention(query, key, value, *rest, **how)
    scaled = query * (how.get("scale") or query.shape[3] ** -0.5)
    heads = zip(*(x.flatten(0, 1).contiguous() for x in (scaled, key, value)), strict=True)
    rows = max(1, SCORES_AT_ONCE // key.shape[2])
    outputs = [(part @ k.T).softmax(-1) @ v for q, k, v in heads for part in q.split(rows)]
    return torch.cat(outputs).view(*query.shape[:3], -1)
