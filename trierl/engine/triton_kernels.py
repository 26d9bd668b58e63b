"""The Triton kernels: flash attention on the paged cache and on a trie, draws and log-probs.

States are contiguous [nodes, heads, D]. PADDED is D rounded up to a power of two, and a WINDOW or
SOFTCAP of 0 is none. Importing this file needs Triton.
"""

from typing import TypeAlias

import triton
import triton.language as tl

Pointer: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor
HIDDEN = tl.constexpr(-1e30)  # finite, so that a row that has seen no key yet makes no NaN


@triton.jit
def _dot(left: Block, right: Block) -> Block:
    return tl.dot(left.to(right.dtype), right, input_precision="ieee")  # fp32 is not cut to TF32


@triton.jit
def _capped(scores: Block, cap: tl.float32) -> Block:
    return cap * (2 * tl.sigmoid(2 * scores / cap) - 1)  # tanh


@triton.jit
def _softcapped(scores: Block, SOFTCAP: tl.constexpr) -> Block:
    if SOFTCAP > 0:
        scores = _capped(scores, SOFTCAP)
    return scores


@triton.jit
def _rows(
    states: Pointer, rows: Block, is_real: Block, D: tl.constexpr, PADDED: tl.constexpr
) -> tuple:
    """Pointers to these rows of a [rows, D] matrix, and their mask."""
    columns = tl.arange(0, PADDED)[None, :]
    return states + rows[:, None].to(tl.int64) * D + columns, is_real[:, None] & (columns < D)


@triton.jit
def _load(
    states: Pointer, rows: Block, is_real: Block, D: tl.constexpr, PADDED: tl.constexpr
) -> Block:
    pointers, mask = _rows(states, rows, is_real, D, PADDED)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def _store(
    states: Pointer, rows: Block, is_real: Block, new: Block, D: tl.constexpr, PADDED: tl.constexpr
) -> None:
    pointers, mask = _rows(states, rows, is_real, D, PADDED)
    tl.store(pointers, new.to(states.dtype.element_ty), mask=mask)


@triton.jit
def _softmax_step(
    scores: Block, visible: Block, values: Block, highest: Block, total: Block, result: Block
) -> tuple:
    """Add a block of keys to an online softmax: its running maximum, sum and weighted values."""
    scores = tl.where(visible, scores, HIDDEN)
    higher = tl.maximum(highest, tl.max(scores, 1))
    weights = tl.where(visible, tl.exp(scores - higher[:, None]), 0.0)
    shrink = tl.exp(highest - higher)
    result = result * shrink[:, None] + _dot(weights, values)
    return higher, total * shrink + tl.sum(weights, 1), result


# fmt: off
@triton.jit(do_not_specialize=["width"])
def decode_kernel(
    query: Pointer, key: Pointer, value: Pointer, output: Pointer, addresses: Pointer,
    block_table: Pointer, positions: Pointer, width: tl.int32, scale: tl.float32, sinks: Pointer,
    logsumexp: Pointer, SPLIT_KEYS: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, PADDED: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:
    """For one sequence, key head and split of its keys: attend to those slots.

    The first split also stores the new key and value, and attends to them and to the sinks.
    `output` is [splits, sequences, heads, D], and with several splits `logsumexp` weighs them.
    """
    sequence, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    cached_keys = tl.multiple_of(tl.load(addresses).to(key.dtype), 16)
    cached_values = tl.multiple_of(tl.load(addresses + 1).to(value.dtype), 16)
    slots, position = block_table + sequence * width, tl.load(positions + sequence).to(tl.int32)

    one = tl.zeros([1], tl.int32)
    own, new = one + sequence * KV_HEADS + kv_head, one + tl.load(slots + position) * KV_HEADS
    new_key = _load(key, own, one == 0, D, PADDED)
    new_value = _load(value, own, one == 0, D, PADDED)
    is_first = one + split == 0
    _store(cached_keys, new + kv_head, is_first, new_key, D, PADDED)
    _store(cached_values, new + kv_head, is_first, new_value, D, PADDED)

    # The query heads that share this key head are the rows. The softmax starts from the new key.
    is_head = tl.arange(0, ROWS) < HEADS // KV_HEADS
    heads = sequence * HEADS + kv_head * (HEADS // KV_HEADS) + tl.arange(0, ROWS)
    queries = _load(query, heads, is_head, D, PADDED)
    own_scores = tl.sum(queries.to(tl.float32) * new_key.to(tl.float32), 1)
    highest = tl.where(split == 0, _softcapped(own_scores * scale, SOFTCAP), HIDDEN)
    total = tl.zeros([ROWS], tl.float32) + (split == 0).to(tl.float32)
    result = total[:, None] * new_value.to(tl.float32)
    first = tl.maximum(position + 1 - WINDOW, 0) if WINDOW > 0 else 0
    span = tl.cdiv(position - first, tl.num_programs(2) * SPLIT_KEYS) * SPLIT_KEYS
    first += split * span
    for start in range(first, tl.minimum(first + span, position), BLOCK):
        places = start + tl.arange(0, BLOCK)
        is_past = places < position
        rows = tl.load(slots + places, mask=is_past, other=0) * KV_HEADS + kv_head
        keys = _load(cached_keys, rows, is_past, D, PADDED)
        values = _load(cached_values, rows, is_past, D, PADDED)
        scores = _softcapped(_dot(queries, tl.trans(keys)) * scale, SOFTCAP)
        highest, total, result = _softmax_step(
            scores, is_past[None, :], values, highest, total, result
        )
    if sinks is not None:
        own_sinks = tl.load(sinks + heads - sequence * HEADS, mask=is_head, other=0.0)
        own_sinks = tl.where(split == 0, own_sinks, HIDDEN)
        higher = tl.maximum(highest, own_sinks)
        shrink = tl.exp(highest - higher)
        total = total * shrink + tl.exp(own_sinks - higher)
        highest, result = higher, result * shrink[:, None]
    total = tl.where(total == 0, 1.0, total)  # in a split with no keys
    heads += split * tl.num_programs(0) * HEADS
    _store(output, heads, is_head, result / total[:, None], D, PADDED)
    if logsumexp is not None:
        tl.store(logsumexp + heads, highest + tl.log(total), mask=is_head)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    parts: Pointer, logsumexp: Pointer, output: Pointer, splits: tl.int32,
    D: tl.constexpr, PADDED: tl.constexpr, MAX_SPLITS: tl.constexpr,
) -> None:
    """For one sequence and head: the mean of its splits' outputs, by their share of the softmax."""
    row, is_split = tl.program_id(0), tl.arange(0, MAX_SPLITS) < splits
    rows = tl.arange(0, MAX_SPLITS) * tl.num_programs(0) + row
    scores = tl.load(logsumexp + rows, mask=is_split, other=HIDDEN)
    weights = tl.exp(scores - tl.max(scores, 0))
    result = tl.sum(weights[:, None] * _load(parts, rows, is_split, D, PADDED), 0)
    one = tl.zeros([1], tl.int32)
    _store(output, one + row, one == 0, result[None, :] / tl.sum(weights, 0), D, PADDED)


@triton.jit
def _visible(
    nodes: Block, keys: Block, positions: Pointer, ends: Pointer, count: tl.int32,
    WINDOW: tl.constexpr,
) -> Block:
    """[queries, keys]: in depth-first order, node i sees node j when j <= i < ends[j]."""
    end = tl.load(ends + keys, mask=keys < count, other=0)
    visible = (keys[None, :] <= nodes[:, None]) & (nodes[:, None] < end[None, :])
    if WINDOW > 0:
        own = tl.load(positions + nodes, mask=nodes < count, other=0)
        theirs = tl.load(positions + keys, mask=keys < count, other=0)
        visible = visible & (own[:, None] < theirs[None, :] + WINDOW)
    return visible


@triton.jit(do_not_specialize=["query_count", "count"])
def trie_forward_kernel(
    query: Pointer, key: Pointer, value: Pointer, output: Pointer, logsumexp: Pointer,
    query_nodes: Pointer, positions: Pointer, ends: Pointer, offsets: Pointer, key_blocks: Pointer,
    query_count: tl.int32, count: tl.int32, scale: tl.float32,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, PADDED: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """For one head and block of queries: attend to the blocks of keys that are listed for it."""
    block, head = tl.program_id(0), tl.program_id(1)
    places = block * BLOCK + tl.arange(0, BLOCK)
    rows, is_query = places * HEADS + head, places < query_count
    nodes = tl.load(query_nodes + places, mask=is_query, other=count)
    queries = _load(query, rows, is_query, D, PADDED)
    highest, total = tl.full([BLOCK], HIDDEN, tl.float32), tl.zeros([BLOCK], tl.float32)
    result = tl.zeros([BLOCK, PADDED], tl.float32)
    for entry in range(tl.load(offsets + block), tl.load(offsets + block + 1)):
        seen = tl.load(key_blocks + entry) * BLOCK + tl.arange(0, BLOCK)
        kv_rows = seen * KV_HEADS + head // (HEADS // KV_HEADS)
        keys = _load(key, kv_rows, seen < count, D, PADDED)
        values = _load(value, kv_rows, seen < count, D, PADDED)
        scores = _softcapped(_dot(queries, tl.trans(keys)) * scale, SOFTCAP)
        visible = _visible(nodes, seen, positions, ends, count, WINDOW)
        highest, total, result = _softmax_step(scores, visible, values, highest, total, result)
    total = tl.where(is_query, total, 1.0)
    _store(output, rows, is_query, result / total[:, None], D, PADDED)
    tl.store(logsumexp + rows, highest + tl.log(total), mask=is_query)


@triton.jit
def _slopes(
    queries: Block, keys: Block, values: Block, upstream: Block, logsumexp: Block, delta: Block,
    visible: Block, scale: tl.float32, SOFTCAP: tl.constexpr,
) -> tuple:
    """[queries, keys] attention weights, and the gradient of the dot products under them."""
    scores = _softcapped(_dot(queries, tl.trans(keys)) * scale, SOFTCAP)
    weights = tl.exp(tl.where(visible, scores - logsumexp[:, None], HIDDEN))
    slopes = weights * (_dot(upstream, tl.trans(values)) - delta[:, None]) * scale
    if SOFTCAP > 0:
        slopes = slopes * (1 - (scores / SOFTCAP) * (scores / SOFTCAP))
    return weights, slopes


@triton.jit(do_not_specialize=["count"])
def trie_backward_kernel(
    query: Pointer, key: Pointer, value: Pointer, upstream: Pointer, logsumexp: Pointer,
    delta: Pointer, of_query: Pointer, of_key: Pointer, of_value: Pointer, positions: Pointer,
    ends: Pointer, offsets: Pointer, key_blocks: Pointer, count: tl.int32, scale: tl.float32,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, PADDED: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """For one head and block of nodes: the gradients of its keys and values, then of its queries.

    Each is written by one program, with no atomics, so the result repeats exactly.
    """
    block, head = tl.program_id(0), tl.program_id(1)
    own, kv_head = block * BLOCK + tl.arange(0, BLOCK), head // (HEADS // KV_HEADS)
    own_rows, is_own = own * HEADS + head, own < count

    own_keys = _load(key, own * KV_HEADS + kv_head, is_own, D, PADDED)
    own_values = _load(value, own * KV_HEADS + kv_head, is_own, D, PADDED)
    key_sum = tl.zeros([BLOCK, PADDED], tl.float32)
    value_sum = tl.zeros([BLOCK, PADDED], tl.float32)
    for start in range(block * BLOCK, tl.max(tl.load(ends + own, mask=is_own, other=0)), BLOCK):
        below = start + tl.arange(0, BLOCK)
        rows, is_below = below * HEADS + head, below < count
        queries = _load(query, rows, is_below, D, PADDED)
        incoming = _load(upstream, rows, is_below, D, PADDED)
        weights, slopes = _slopes(
            queries, own_keys, own_values, incoming,
            tl.load(logsumexp + rows, mask=is_below, other=0.0),
            tl.load(delta + rows, mask=is_below, other=0.0),
            _visible(below, own, positions, ends, count, WINDOW), scale, SOFTCAP,
        )
        key_sum += _dot(tl.trans(slopes), queries)
        value_sum += _dot(tl.trans(weights), incoming)
    _store(of_key, own_rows, is_own, key_sum, D, PADDED)
    _store(of_value, own_rows, is_own, value_sum, D, PADDED)

    own_queries = _load(query, own_rows, is_own, D, PADDED)
    own_incoming = _load(upstream, own_rows, is_own, D, PADDED)
    own_logsumexp = tl.load(logsumexp + own_rows, mask=is_own, other=0.0)
    own_delta = tl.load(delta + own_rows, mask=is_own, other=0.0)
    query_sum = tl.zeros([BLOCK, PADDED], tl.float32)
    for entry in range(tl.load(offsets + block), tl.load(offsets + block + 1)):
        seen = tl.load(key_blocks + entry) * BLOCK + tl.arange(0, BLOCK)
        keys = _load(key, seen * KV_HEADS + kv_head, seen < count, D, PADDED)
        values = _load(value, seen * KV_HEADS + kv_head, seen < count, D, PADDED)
        _, slopes = _slopes(
            own_queries, keys, values, own_incoming, own_logsumexp, own_delta,
            _visible(own, seen, positions, ends, count, WINDOW), scale, SOFTCAP,
        )
        query_sum += _dot(slopes, keys)
    _store(of_query, own_rows, is_own, query_sum, D, PADDED)
# fmt: on


@triton.jit
def _scores(
    logits: Pointer,
    block: tl.int32,
    vocabulary: tl.int32,
    temperature: tl.float32,
    softcap: tl.float32,
    BLOCK: tl.constexpr,
) -> Block:
    """One block of a row's logits, as the softmax takes them. A NaN stays one."""
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    scores = tl.load(logits + tokens, mask=tokens < vocabulary, other=0.0)
    if softcap > 0:
        scores = _capped(scores, softcap)
    scores = scores / temperature
    return tl.where((tokens >= vocabulary) | (scores < HIDDEN), HIDDEN, scores)


@triton.jit
def _entry(values: Block, index: tl.int32, SIZE: tl.constexpr) -> Block:
    return tl.sum(tl.where(tl.arange(0, SIZE) == index, values, 0.0), 0)


@triton.jit
def _choose(weights: Block, scores: Block, share: tl.float32, SIZE: tl.constexpr) -> tuple:
    """The entry where the running sum reaches that share of the total, and how far in.

    A negative share takes the first of the highest scores.
    """
    sums = tl.where(weights > 0, tl.cumsum(weights, 0), -1.0)  # no weight is never found
    target = share * tl.max(sums, 0)
    is_found = tl.where(share < 0, scores == tl.max(scores, 0), sums >= target)
    found = tl.min(tl.where(is_found, tl.arange(0, SIZE), SIZE - 1), 0)
    within = 1 - (_entry(sums, found, SIZE) - target) / _entry(weights, found, SIZE)
    return found, tl.where(share < 0, share, tl.minimum(tl.maximum(within, 0.0), 1.0))


# fmt: off
@triton.jit
def draw_kernel(
    logits: Pointer, uniforms: Pointer, tokens: Pointer, logprobs: Pointer, entropies: Pointer,
    vocabulary: tl.int32, temperature: tl.float32, softcap: tl.float32,
    BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:
    """For one sequence: weigh each block of the vocabulary, then choose a block and its token."""
    row = tl.program_id(0)
    own = logits + row.to(tl.int64) * vocabulary
    # Each block's highest score, and relative to that, its sums of weight and of weight * score.
    highs = tl.full([BLOCKS], HIDDEN, tl.float32)
    sums, moments = tl.zeros([BLOCKS], tl.float32), tl.zeros([BLOCKS], tl.float32)
    for block in range(tl.cdiv(vocabulary, BLOCK)):
        scores = _scores(own, block, vocabulary, temperature, softcap, BLOCK)
        high = tl.max(scores, 0)
        weights, is_block = tl.exp(scores - high), tl.arange(0, BLOCKS) == block
        highs = tl.where(is_block, high, highs)
        sums = tl.where(is_block, tl.sum(weights, 0), sums)
        moments = tl.where(is_block, tl.sum(weights * (scores - high), 0), moments)
    highest = tl.max(highs, 0)
    shrink = tl.exp(highs - highest)
    total = tl.sum(shrink * sums, 0)
    mean_score = tl.sum(shrink * (moments + sums * (highs - highest)), 0) / total

    chosen, within = _choose(shrink * sums, highs, tl.load(uniforms + row), BLOCKS)
    relative = _scores(own, chosen, vocabulary, temperature, softcap, BLOCK) - highest
    place, _ = _choose(tl.exp(relative), relative, within, BLOCK)
    # With NaN logits nothing is found, and the next step must still get a real token.
    tl.store(tokens + row, tl.minimum(chosen * BLOCK + place, vocabulary - 1))
    tl.store(logprobs + row, _entry(relative, place, BLOCK) - tl.log(total))
    tl.store(entropies + row, tl.log(total) - mean_score)
# fmt: on


# fmt: off
@triton.jit(do_not_specialize=["count"])
def logprobs_kernel(
    logits: Pointer, offsets: Pointer, targets: Pointer, per_token: Pointer, slopes: Pointer,
    count: tl.int32, vocabulary: tl.int32, temperature: tl.float32, softcap: tl.float32,
    BLOCK: tl.constexpr,
) -> None:
    """For one row of logits, which predicts the tokens from offsets[row] to offsets[row + 1].

    With no `slopes`, it writes their log-probs and entropies to `per_token`, [2, count].
    With them, it reads the gradients of those there, and writes the gradient of the row.
    """
    row = tl.program_id(0)
    start = row.to(tl.int64) * vocabulary
    first, end = tl.load(offsets + row), tl.load(offsets + row + 1)
    # An online softmax: the highest score, and relative to it, sums of weight and weight * score.
    highest = tl.full([], HIDDEN, tl.float32)
    total, moment = tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    for block in range(tl.cdiv(vocabulary, BLOCK)):
        scores = _scores(logits + start, block, vocabulary, temperature, softcap, BLOCK)
        higher = tl.maximum(highest, tl.max(scores, 0))
        weights, shrink = tl.exp(scores - higher), tl.exp(highest - higher)
        moment = shrink * moment + shrink * total * (highest - higher)
        moment += tl.sum(weights * (scores - higher), 0)
        total = shrink * total + tl.sum(weights, 0)
        highest = higher
    mean_score = moment / total

    if slopes is None:
        for token in range(first, end):
            target = tl.load(targets + token)
            own = _scores(logits + start, target, vocabulary, temperature, softcap, 1)
            tl.store(per_token + token, tl.sum(own, 0) - highest - tl.log(total))
            tl.store(per_token + count + token, tl.log(total) - mean_score)
    else:
        of_logprobs, of_entropy = tl.zeros([], tl.float32), tl.zeros([], tl.float32)
        for token in range(first, end):
            of_logprobs += tl.load(per_token + token)
            of_entropy += tl.load(per_token + count + token)
        for block in range(tl.cdiv(vocabulary, BLOCK)):
            columns = block * BLOCK + tl.arange(0, BLOCK)
            scores = _scores(logits + start, block, vocabulary, temperature, softcap, BLOCK)
            probabilities = tl.exp(scores - highest) / total
            slope = -probabilities * of_logprobs
            slope -= probabilities * (scores - highest - mean_score) * of_entropy
            # In fp32, as a likely token's two terms nearly cancel.
            for token in range(first, end):
                is_target = columns == tl.load(targets + token).to(tl.int32)
                slope += tl.where(is_target, tl.load(per_token + token), 0.0)
            if softcap > 0:
                tanh = tl.maximum(scores * temperature / softcap, -1.0)
                slope *= 1 - tanh * tanh
            slope = (slope / temperature).to(slopes.dtype.element_ty)
            tl.store(slopes + start + columns, slope, mask=columns < vocabulary)
# fmt: on
