"""The Triton kernels in torch, as Triton's interpreter is slow and has no bf16.

Each takes the arguments of the kernel of its name. The product's own checks compare them with the
plain path whenever a model is loaded.
"""

import ctypes

import torch

from trierl.engine.attention import softcapped


def launch(name, grid, *args, **options):
    with torch._C.DisableTorchFunction(), torch.autocast("cpu", enabled=False), torch.no_grad():
        globals()[name](*args, **options)


def _by_head(states, heads):
    """[..., nodes, heads or kv_heads, D] to [..., heads, nodes, D], in fp32."""
    return states.float().transpose(-3, -2).repeat_interleave(heads // states.shape[-2], -3)


def _scores(query, key, visible, scale, softcap):
    heads = query.shape[-2]
    products = _by_head(query, heads) @ _by_head(key, heads).mT * scale
    return softcapped(products, softcap).masked_fill(~visible, -torch.inf)


def _visible(nodes, positions, ends, window):
    nodes, keys = nodes.long()[:, None], torch.arange(len(ends))
    visible = (keys <= nodes) & (nodes < ends)
    return visible & (positions[nodes] < positions + window) if window else visible


# fmt: off
def trie_forward_kernel(
    query, key, value, output, logsumexp, nodes, positions, ends, offsets, key_blocks, query_count,
    count, scale, *, HEADS, WINDOW, SOFTCAP, **unused,
):
    scores = _scores(query, key, _visible(nodes, positions, ends, WINDOW), scale, SOFTCAP)
    output.copy_((scores.softmax(-1) @ _by_head(value, HEADS)).transpose(0, 1))
    logsumexp.copy_(scores.logsumexp(-1).T)


def trie_backward_kernel(
    query, key, value, upstream, logsumexp, delta, of_query, of_key, of_value, positions, ends,
    offsets, key_blocks, count, scale, *, HEADS, WINDOW, SOFTCAP, **unused,
):
    visible = _visible(torch.arange(count), positions, ends, WINDOW)
    scores = _scores(query, key, visible, scale, SOFTCAP)
    query, key, value, upstream = (_by_head(x, HEADS) for x in (query, key, value, upstream))
    weights = (scores - logsumexp.T[..., None]).exp()
    slopes = weights * (upstream @ value.mT - delta.T[..., None]) * scale
    if SOFTCAP:
        slopes *= torch.where(visible, 1 - (scores / SOFTCAP) ** 2, 0)
    of_query.copy_((slopes @ key).transpose(0, 1))
    of_key.copy_((slopes.mT @ query).transpose(0, 1))
    of_value.copy_((weights.mT @ upstream).transpose(0, 1))


def decode_kernel(
    query, key, value, output, addresses, block_table, positions, width, scale, sinks, logsumexp,
    *, HEADS, WINDOW, SOFTCAP, **unused,
):
    """Every split gives the whole result."""
    if logsumexp is not None:
        logsumexp.zero_()
    distances = positions[:, None] - torch.arange(positions.max() + 1)
    visible = (distances >= 0) & (distances < (WINDOW or width))
    new = block_table.long().gather(1, positions[:, None])
    slots = torch.where(visible, block_table[:, : visible.shape[1]], new)  # others may hold NaN
    keys, values = (_cache_at(address, int(slots.max()) + 1, key) for address in addresses.tolist())
    keys[new[:, 0]], values[new[:, 0]] = key, value
    scores = _scores(query[:, None], keys[slots], visible[:, None, None], scale, SOFTCAP)
    output.copy_((scores.softmax(-1) @ _by_head(values[slots], HEADS))[:, :, 0])
    if sinks is not None:
        output.mul_((scores.logsumexp(-1) - sinks[:, None]).sigmoid())


def merge_kernel(parts, logsumexp, output, splits, **unused):
    output.copy_((parts * logsumexp.softmax(0)[..., None]).sum(0))


def draw_kernel(
    logits, uniforms, tokens, logprobs, entropies, vocabulary, temperature, softcap, **unused
):
    distribution = (softcapped(logits, softcap) / temperature).log_softmax(1)
    sums = distribution.exp().cumsum(1)
    drawn = (sums >= uniforms[:, None] * sums[:, -1:]).byte().argmax(1)
    tokens.copy_(torch.where(uniforms < 0, distribution.argmax(1), drawn))
    logprobs.copy_(distribution.gather(1, tokens[:, None])[:, 0])
    entropies.copy_(-(distribution.exp() * distribution).sum(1))


def logprobs_kernel(
    logits, offsets, targets, per_token, slopes, count, vocabulary, temperature, softcap, **unused
):
    rows, capped = torch.repeat_interleave(offsets.diff()), softcapped(logits, softcap)
    distribution = (capped / temperature).log_softmax(1)[rows]
    entropies = -(distribution.exp() * distribution).sum(1, keepdim=True)
    if slopes is None:
        per_token.copy_(torch.cat([distribution.gather(1, targets[:, None]), entropies], 1).T)
        return
    of_logprobs, of_entropies = per_token[:, :, None]
    by_token = -distribution.exp() * (of_logprobs + of_entropies * (distribution + entropies))
    by_token.scatter_add_(1, targets[:, None], of_logprobs)
    by_row = torch.zeros_like(logits).index_add(0, rows, by_token) / temperature
    slopes.copy_(by_row * (1 - (capped / softcap) ** 2) if softcap else by_row)
# fmt: on


def _cache_at(address, slots, like):
    memory = (ctypes.c_char * (slots * like[0].nbytes)).from_address(address)
    return torch.frombuffer(memory, dtype=like.dtype).view(slots, *like.shape[1:])
