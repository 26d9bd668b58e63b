"""Attention over a trie for bf16 on a CPU, where SDPA is no faster than in fp32.

Plain products are, on blocks whose scores stay in the processor's cache. Both passes are operators,
which torch.compile calls as they are.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trierl.core.trie import Indices, Trie
from trierl.engine.attention import WIDTH_MULTIPLE, AttentionSpec, TwoWay, shifted_scores
from trierl.engine.trie_attention import BLOCK_NODES, block_mask, cut_blocks

# A block with up to this many keys keeps its weights for the backward pass. A deeper one makes them
# again, so memory does not grow with the square of the length.
KEPT_WIDTH = 512


class ProductLayout(NamedTuple):
    """Blocks of BLOCK_NODES queries. Tensors are flat, so one compiled graph serves any trie."""

    queries: Tensor  # [blocks * BLOCK_NODES] places among the queries; spares repeat the last
    own_keys: Tensor  # their nodes
    keys: Tensor  # [blocks * widest] the nodes that each block sees, and then padding
    widths: Tensor  # [1 + blocks] the widest, and then each block's
    kept_keys: Tensor  # only its length counts: the widths of the blocks that keep their weights
    masks: dict[int | None, Tensor]  # [blocks * BLOCK_NODES * widest] for each size of window

    def attend(
        self,
        spec: AttentionSpec,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Any = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        layout = [*self[:5], self.masks[spec.window]]
        return _attend(query, key, value, layout, spec.scale, torch.is_grad_enabled())[0]


def product_layout(
    trie: Trie,
    specs: Sequence[AttentionSpec],
    new: Indices | None = None,  # the nodes that have queries, when the others are in a cache
    two_way: TwoWay | None = None,
) -> ProductLayout:
    (queries,), (keys,) = cut_blocks(trie, new, BLOCK_NODES, WIDTH_MULTIPLE, two_way)
    counts = np.count_nonzero(keys[2], axis=1)  # only padding has no subtree
    widths = -(-counts // WIDTH_MULTIPLE) * WIDTH_MULTIPLE
    kept = np.zeros(max(2, widths[widths <= KEPT_WIDTH].sum()), dtype=np.int8)  # 0 or 1 recompiles
    arrays = queries[0], queries[1], keys[0], np.append(keys.shape[2], widths), kept
    blocks = torch.from_numpy(queries), torch.from_numpy(keys)
    masks = {
        window: block_mask(*blocks, window, two_way, torch.bfloat16).flatten().clone()
        for window in {spec.window for spec in specs}
    }
    return ProductLayout._make([*(torch.from_numpy(x.flatten()) for x in arrays), masks])


def _to_blocks(states: Tensor, kv_heads: int) -> Tensor:
    """[blocks * BLOCK_NODES, heads, D] to [blocks, kv_heads, heads / kv_heads * BLOCK_NODES, D]."""
    by_head = states.unflatten(0, (-1, BLOCK_NODES)).transpose(1, 2)
    return by_head.reshape(len(by_head), kv_heads, -1, states.shape[2])


def _from_blocks(blocks: list[Tensor], count: int) -> Tensor:
    """The first `count` rows of what `_to_blocks` was given."""
    by_node = [block.view(-1, BLOCK_NODES, block.shape[2]).transpose(0, 1) for block in blocks]
    by_node[-1] = by_node[-1][: count - (len(blocks) - 1) * BLOCK_NODES]
    return torch.cat(by_node).contiguous()


class _Block(NamedTuple):
    """Its states are by head: [kv_heads, queries or keys, D]."""

    nodes: Tensor  # of its keys
    queries: Tensor
    keys: Tensor
    values: Tensor
    own_scores: Tensor
    mask: Tensor
    kept: Tensor | None  # the place for its weights

    def weights(self, scale: float) -> Tensor:
        scores = shifted_scores(self.queries, self.keys, self.own_scores, self.mask, scale)
        return torch.softmax(scores, -1, out=self.kept)


def _blocks(
    query: Tensor, key: Tensor, value: Tensor, layout: list[Tensor], kept: Tensor
) -> Iterator[_Block]:
    places, own_keys, nodes, sizes, _, masks = layout
    widest, *widths = sizes.tolist()
    heads, kv_heads = query.shape[1], key.shape[1]
    query = query.index_select(0, places)
    products = query.unflatten(1, (kv_heads, -1)) * key.index_select(0, own_keys)[:, :, None]
    own_scores = _to_blocks(products.flatten(1, 2).sum(2, keepdim=True), kv_heads)
    key, value = (x.transpose(0, 1).contiguous() for x in (key, value))
    blocks = zip(
        _to_blocks(query, kv_heads),
        own_scores.unflatten(2, (-1, BLOCK_NODES)),
        nodes.view(-1, widest),
        masks.view(-1, BLOCK_NODES, widest),
        widths,
        strict=True,
    )
    for queries, own, padded, mask, width in blocks:
        seen, place = padded[:width], None
        if len(kept) and width <= KEPT_WIDTH:
            size = heads * BLOCK_NODES * width
            place, kept = kept[:size].view(kv_heads, -1, width), kept[size:]
        keys, values = key.index_select(1, seen), value.index_select(1, seen)
        yield _Block(seen, queries, keys, values, own, mask[:, :width], place)


def _room_for_weights(query: Tensor, layout: list[Tensor], keeps: bool) -> Tensor:
    return query.new_empty(query.shape[1] * BLOCK_NODES * layout[4].shape[0] if keeps else 0)


@torch.library.custom_op("trierl::product_attention", mutates_args=())
def _attend(
    query: Tensor, key: Tensor, value: Tensor, layout: list[Tensor], scale: float, keeps: bool
) -> tuple[Tensor, Tensor]:
    """The output, and the weights that are kept for the backward pass."""
    kept = _room_for_weights(query, layout, keeps)
    blocks = _blocks(query, key, value, layout, kept)
    return _from_blocks([x.weights(scale).bmm(x.values) for x in blocks], len(query)), kept


@torch.library.custom_op("trierl::product_attention_backward", mutates_args=())
def _gradients(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: list[Tensor],
    kept: Tensor,
    upstream: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    spares = len(layout[0]) - len(upstream)
    upstreams = _to_blocks(torch.nn.functional.pad(upstream, (0, 0, 0, 0, 0, spares)), key.shape[1])
    of_queries = []
    of_key, of_value = (x.new_zeros(x.shape, dtype=torch.float32) for x in (key, value))
    for of_output, block in zip(upstreams, _blocks(query, key, value, layout, kept), strict=True):
        weights = block.weights(scale) if block.kept is None else block.kept
        of_weights = of_output.bmm(block.values.mT)
        of_scores = torch._softmax_backward_data(of_weights, weights, -1, weights.dtype)
        of_queries.append(of_scores.bmm(block.keys))
        of_key.index_add_(0, block.nodes, _by_node(of_scores.mT.bmm(block.queries)))
        of_value.index_add_(0, block.nodes, _by_node(weights.mT.bmm(of_output)))
    of_query = _from_blocks(of_queries, len(query))
    return of_query.mul_(scale), of_key.mul_(scale).to(key.dtype), of_value.to(value.dtype)


def _by_node(by_head: Tensor) -> Tensor:
    return by_head.transpose(0, 1).to(torch.float32, memory_format=torch.contiguous_format)


@_attend.register_fake
def _outputs(
    query: Tensor, key: Tensor, value: Tensor, layout: list[Tensor], scale: float, keeps: bool
) -> tuple[Tensor, Tensor]:
    output = query.new_empty(*query.shape[:2], value.shape[2])
    return output, _room_for_weights(query, layout, keeps)


@_gradients.register_fake
def _like_states(*inputs: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in inputs[:3])


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    *states, layout, ctx.scale, _ = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*states, output[1], *layout)


def _backward(ctx: Any, upstream: Tensor, unused: None) -> tuple[Any, ...]:
    query, key, value, kept, *layout = ctx.saved_tensors
    gradients = _gradients(query, key, value, layout, kept, upstream, ctx.scale)
    return *gradients, [None] * len(layout), None, None


_attend.register_autograd(_backward, setup_context=_save)
