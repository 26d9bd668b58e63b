"""The layouts that call the Triton kernels, as custom operators that torch.compile can trace."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trierl.core.trie import Indices, Trie
from trierl.engine import triton_launch
from trierl.engine.attention import AttentionSpec
from trierl.engine.kv_cache import LayerCache
from trierl.engine.precision import is_before_ampere

TILES = 6  # of [block, head size], that the backward kernel may hold in shared memory
# Decoding splits the keys of a few long sequences among more programs, or most of a GPU would idle.
BUSY_PROGRAMS, MAX_SPLITS = 512, 16
SPLIT_KEYS = 128  # a split has a multiple of this many, and so whole blocks


class FusedDecodeLayout(NamedTuple):
    """One new token per sequence.

    A layer's `kv_cache` is a row of `cache_addresses`, and not the tensors themselves. So a CUDA
    graph outlives the cache, whose memory the update needs.
    """

    block_table: Tensor  # [sequences, width] int32
    positions: Tensor  # [sequences] of the new token

    def attend(
        self,
        spec: AttentionSpec,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        sinks: Tensor | None = None,
    ) -> Tensor:
        return _decode(query, key, value, kv_cache, *self, sinks, *_settings(spec))


def cache_addresses(layers: Sequence[LayerCache]) -> Tensor:
    """[layers, 2] on the host. The caller keeps the cache alive for as long as they are in use."""
    return torch.tensor([[states.data_ptr() for states in layer] for layer in layers])


class FusedTrieLayout(NamedTuple):
    """The trie, and for each block of queries the blocks of keys that it may see. All int32."""

    query_nodes: Tensor
    positions: Tensor  # [nodes]
    subtree_end: Tensor  # [nodes]
    offsets: Tensor  # block i's part of `key_blocks` is from offsets[i] to offsets[i + 1]
    key_blocks: Tensor
    block: int

    def attend(
        self,
        spec: AttentionSpec,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Any = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        states = (x.contiguous() for x in (query, key, value))
        output, logsumexp = _trie_forward(*states, *self, *_settings(spec))
        if sinks is None:
            return output
        return (output * (logsumexp - sinks).sigmoid()[:, :, None]).to(output.dtype)


def fused_trie_layout(
    trie: Trie,
    specs: Sequence[AttentionSpec],
    dtype: torch.dtype,
    device: torch.device,
    new: Indices | None = None,  # the nodes that have queries, when the others are in a cache
) -> FusedTrieLayout:
    new = np.arange(len(trie)) if new is None else new
    block = block_size(max(spec.key_size for spec in specs), dtype, device)
    key_starts, query_starts = np.arange(0, len(trie), block), np.arange(0, len(new), block)
    first, last = new[query_starts], np.maximum.reduceat(new, query_starts)
    reach = np.maximum.reduceat(trie.subtree_end, key_starts)
    sees = (key_starts <= last[:, None]) & (reach > first[:, None])
    offsets = np.concatenate([[0], sees.sum(1).cumsum()])
    # One entry more, as torch.compile would make a graph of its own for a tensor of length 1.
    key_blocks = np.append(sees.nonzero()[1], 0)
    arrays = new, trie.positions, trie.subtree_end, offsets, key_blocks
    tensors = (torch.as_tensor(x.astype(np.int32), device=device) for x in arrays)
    return FusedTrieLayout._make([*tensors, block])


def _settings(spec: AttentionSpec) -> tuple[float, int, float]:
    return spec.scale, spec.window or 0, float(spec.softcap or 0)


def _padded(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())  # Triton's matrices are powers of two, from 16


def block_size(head_size: int, dtype: torch.dtype, device: torch.device) -> int:
    """Nodes in a block, so that a kernel fits the device's shared memory."""
    # With no tensor cores, as in fp32, products hold 4 bytes an entry and take many registers.
    most, itemsize = (32, 4) if dtype.itemsize == 4 or is_before_ampere(device) else (64, 2)
    fitting = triton_launch.shared_bytes(device) // (TILES * _padded(head_size) * itemsize)
    return max(16, min(most, 1 << fitting.bit_length() >> 1))


def _splits(programs: int, width: int) -> int:
    return max(1, min(BUSY_PROGRAMS // programs, MAX_SPLITS, -(-width // SPLIT_KEYS)))


def kernel_options(
    query: Tensor, key: Tensor, window: int, softcap: float, block: int
) -> dict[str, Any]:
    """What a kernel is compiled for."""
    heads, kv_heads, size = query.shape[1], key.shape[1], key.shape[2]
    shape = {"HEADS": heads, "KV_HEADS": kv_heads, "D": size, "PADDED": _padded(size)}
    launch = {"num_warps": 4 if size <= 64 else 8, "num_stages": 2}
    return {**shape, "WINDOW": window, "SOFTCAP": softcap, "BLOCK": block, **launch}


# fmt: off
@torch.library.custom_op("trierl::decode", mutates_args=())
def _decode(
    query: Tensor, key: Tensor, value: Tensor, addresses: Tensor, block_table: Tensor,
    positions: Tensor, sinks: Tensor | None, scale: float, window: int, softcap: float,
) -> Tensor:
    """It also writes to the cache, which no other operator in the same step reads."""
    query, key, value = (x.contiguous() for x in (query, key, value))
    output, block = torch.empty_like(query), block_size(key.shape[2], key.dtype, key.device)
    (sequences, heads, size), kv_heads = query.shape, key.shape[1]
    splits = _splits(sequences * kv_heads, block_table.shape[1])
    parts, logsumexp = output, None
    if splits > 1:
        parts = query.new_empty(splits, *query.shape, dtype=torch.float32)
        logsumexp = parts.new_empty(splits, sequences, heads)
    triton_launch.launch(
        "decode_kernel", (sequences, kv_heads, splits), query, key, value, parts, addresses,
        block_table, positions, block_table.stride(0), scale, sinks, logsumexp,
        SPLIT_KEYS=SPLIT_KEYS, ROWS=_padded(heads // kv_heads),
        **kernel_options(query, key, window, softcap, block),
    )
    if splits > 1:
        triton_launch.launch(
            "merge_kernel", (sequences * heads,), parts, logsumexp, output, splits,
            D=size, PADDED=_padded(size), MAX_SPLITS=MAX_SPLITS, num_warps=1,
        )
    return output


@torch.library.custom_op("trierl::trie_forward", mutates_args=())
def _trie_forward(
    query: Tensor, key: Tensor, value: Tensor, query_nodes: Tensor, positions: Tensor, ends: Tensor,
    offsets: Tensor, key_blocks: Tensor, block: int, scale: float, window: int, softcap: float,
) -> tuple[Tensor, Tensor]:
    query, key, value = (x.contiguous() for x in (query, key, value))
    output, logsumexp = _forward_outputs(query)
    triton_launch.launch(
        "trie_forward_kernel", (len(offsets) - 1, query.shape[1]), query, key, value, output,
        logsumexp, query_nodes, positions, ends, offsets, key_blocks, len(query), len(key), scale,
        **kernel_options(query, key, window, softcap, block),
    )
    return output, logsumexp


@torch.library.custom_op("trierl::trie_backward", mutates_args=())
def _trie_backward(
    query: Tensor, key: Tensor, value: Tensor, upstream: Tensor, logsumexp: Tensor, delta: Tensor,
    positions: Tensor, ends: Tensor, offsets: Tensor, key_blocks: Tensor, block: int, scale: float,
    window: int, softcap: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients by query head, also those of keys and values."""
    inputs = [x.contiguous() for x in (query, key, value, upstream, logsumexp, delta)]
    gradients = _backward_outputs(query)
    triton_launch.launch(
        "trie_backward_kernel", (len(offsets) - 1, query.shape[1]), *inputs, *gradients, positions,
        ends, offsets, key_blocks, len(key), scale,
        **kernel_options(query, key, window, softcap, block),
    )
    return gradients
# fmt: on


def _like_query(query: Tensor, *unused: Any) -> Tensor:
    return query.new_empty(query.shape)


def _forward_outputs(query: Tensor, *unused: Any) -> tuple[Tensor, Tensor]:
    return _like_query(query), query.new_empty(query.shape[:2], dtype=torch.float32)


def _backward_outputs(query: Tensor, *unused: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _like_query(query), _like_query(query), _like_query(query)


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[4:8])
    ctx.settings = inputs[8:]


def _backward(ctx: Any, upstream: Tensor, of_logsumexp: Tensor) -> tuple[Tensor | None, ...]:
    query, key, value, output, logsumexp, *tables = ctx.saved_tensors
    delta = (upstream.float() * output.float()).sum(2) - of_logsumexp
    of_query, *by_head = _trie_backward(
        query, key, value, upstream, logsumexp, delta, *tables, *ctx.settings
    )
    return of_query, *(x.unflatten(1, (key.shape[1], -1)).sum(2) for x in by_head), *[None] * 9


_decode.register_fake(_like_query)
_trie_forward.register_fake(_forward_outputs)
_trie_backward.register_fake(_backward_outputs)
_trie_forward.register_autograd(_backward, setup_context=_save)
