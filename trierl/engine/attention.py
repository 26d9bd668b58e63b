"""Our attention function, registered with transformers.

The model's own layers run once per trie node. Only attention needs to know how the nodes are
related. It learns that from a `Layout`, a tuple of tensors that is passed to each layer.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, PreTrainedModel

from trierl.core.trie import Indices
from trierl.engine.precision import autocast

# Not cuDNN's, which builds a slow plan for each new shape, and our shapes seldom repeat.
SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# The tensors that layers pass on to attention, and that it has no use for.
IGNORED_INPUTS = ("position_ids", "cache_position")
WIDTH_MULTIPLE = 32  # of keys. Each new shape costs a CPU new kernels, and new memory


class Unsupported(Exception):
    """Its message says why a trie would give other results than the stock model."""


class AttentionSpec(NamedTuple):
    """The shape and settings of one layer's attention."""

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    scale: float
    window: int | None
    softcap: float | None
    has_sinks: bool = False

    @property
    def is_plain(self) -> bool:
        """Does its softmax stay the same if a query's scores all shift?"""
        return not (self.softcap or self.has_sinks)


class TwoWay(NamedTuple):
    """Runs of a trie's nodes that also see the nodes after them, as an image's do in Gemma."""

    last: Indices  # [nodes] the last node of its run, or else the node itself
    only_in_windows: bool  # layers with no sliding window stay causal


class Layout(Protocol):
    """Which keys each node sees in one forward pass. A forward pass never changes it."""

    def attend(
        self,
        spec: AttentionSpec,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Any,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """States are [nodes, heads or kv_heads, D]. `kv_cache` is this layer's part, if any.

        `sinks` has a score for each head, which takes a share of the softmax and has no value.
        """


def layout_attention(
    module: torch.nn.Module,
    query: Tensor,  # [1, heads, nodes, D]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: Layout,
    kv_cache: Any = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,  # gpt-oss's attention sinks
    **others: Any,
) -> tuple[Tensor, None]:
    # Leaving one out may change only long sequences, which the start-up check does not run.
    for name, given in {"attention_mask": attention_mask, **others}.items():
        if isinstance(given, Tensor) and name not in IGNORED_INPUTS:
            raise Unsupported(f"its attention takes an input of its own ({name})")
    sizes = query.shape[1], key.shape[1], key.shape[3], value.shape[3]
    sinks = () if s_aux is None else (s_aux.float(),)
    scale = scaling or query.shape[3] ** -0.5
    spec = AttentionSpec(*sizes, scale, sliding_window, softcap, s_aux is not None)
    # Under autocast, rotary embedding and 4-bit layers may leave these in fp32.
    kind = value.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else value.dtype
    query, key, value = (x.squeeze(0).transpose(0, 1).to(dtype) for x in (query, key, value))
    return layout.attend(spec, query, key, value, kv_cache, *sinks).contiguous()[None], None


# With no mask function under this name, transformers builds no mask of its own.
AttentionInterface.register("trie", layout_attention)


@contextmanager
def attention_named(model: PreTrainedModel, name: str) -> Iterator[None]:
    """In here, the language model attends with this function. A vision tower keeps its own."""
    whole: Any = model.config
    if (before := whole._attn_implementation) == name:
        yield
        return
    text = whole.get_text_config()
    text_before = text._attn_implementation
    # A plain name would be handed down to every part.
    whole._attn_implementation, text._attn_implementation = {"": name}, name
    try:
        yield
    finally:
        whole._attn_implementation, text._attn_implementation = {"": before}, text_before


@contextmanager
def computing(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """The precision and the stock attention kernels of every forward pass."""
    with autocast(device, dtype), sdpa_kernel(SDPA_BACKENDS):
        yield


def compute_dtype(model: PreTrainedModel) -> torch.dtype:
    """The type of the model's matrix products, here and now."""
    kind = model.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else model.dtype


def softcapped(scores: Tensor, cap: float | None) -> Tensor:
    return cap * torch.tanh(scores / cap) if cap else scores


def shifted_scores(
    query: Tensor, keys: Tensor, own_scores: Tensor, mask: Tensor, scale: float
) -> Tensor:
    """[batch, queries, keys] masked scores from a bf16 product, for a softmax.

    Some models' scores are in the thousands, where bf16 steps by 8. So a query's score with its own
    key is taken off inside the product, before that rounds. The softmax is the same.
    """
    shifts = torch.sub(mask, own_scores, alpha=scale).view(*query.shape[:2], -1)
    return shifts.baddbmm_(query, keys.mT, alpha=scale)


def masked_attention(
    spec: AttentionSpec,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    sinks: Tensor | None,
) -> Tensor:
    """[batch, kv_heads, rows, D] states, under an additive mask.

    Query heads that share a key head come as extra rows, so keys are never repeated.
    """
    if not spec.softcap and sinks is None:
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(query, key, value, mask, scale=spec.scale)
    scores = softcapped(query @ key.mT * spec.scale, spec.softcap) + mask
    if sinks is None:
        return scores.float().softmax(-1).to(value.dtype) @ value
    by_row = sinks[:, None].expand(-1, query.shape[2] * spec.kv_heads // spec.heads)
    column = by_row.reshape(spec.kv_heads, -1, 1).expand(len(query), -1, -1, -1)
    return torch.cat([scores.float(), column], -1).softmax(-1)[..., :-1].to(value.dtype) @ value
