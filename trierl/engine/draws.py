"""Choosing tokens from logits, on the device and with no wait for the host."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trierl.engine.logprobs import log_distribution
from trierl.engine.sampler import SamplingParams

CDF_BLOCK = 256


class Drawn(NamedTuple):
    """One token for each sequence."""

    tokens: Tensor  # [sequences]
    logprobs: Tensor
    entropies: Tensor
    candidates: Tensor  # [sequences, k] that it was drawn from; k is 0 when that is all tokens


def draw(
    logits: Tensor,  # [rows, vocabulary]
    rows: Tensor,  # [sequences] each one's row, which those with the same tokens so far may share
    params: SamplingParams,
    uniforms: Tensor | None,  # [sequences]; None takes the likeliest token
    choices: Tensor | None = None,  # [sequences, k] to choose among; -1 is padding
) -> Drawn:
    candidates = rows.new_empty(len(rows), 0)
    if choices is not None:
        logits = logits[rows[:, None], choices].masked_fill(choices < 0, -torch.inf)
        candidates, rows = choices, torch.arange(len(rows), device=rows.device)
    elif 0 < params.top_k < logits.shape[1]:
        # In token order, so that rounding between two near-equal logits changes no draw.
        kept = logits.topk(params.top_k).indices.sort().values
        candidates, logits = kept[rows], logits.gather(1, kept)

    logprobs = log_distribution(logits, params.temperature)
    probabilities = logprobs.exp()
    if uniforms is None:
        chosen = logprobs.argmax(1)[rows]
    else:
        chosen = _inverse_cdf(_nucleus(probabilities, params.top_p), rows, uniforms)
    tokens = candidates.gather(1, chosen[:, None])[:, 0] if candidates.shape[1] else chosen
    entropies = -probabilities.mul_(logprobs).nansum(1)
    return Drawn(tokens, logprobs[rows, chosen], entropies[rows], candidates)


def _nucleus(probabilities: Tensor, top_p: float) -> Tensor:
    """Zero all but the fewest likeliest tokens that add up to `top_p`, and their equals."""
    if top_p == 1:
        return probabilities
    ordered = probabilities.sort(descending=True).values
    is_inside = ordered.cumsum(1) - ordered < top_p
    least = ordered.masked_fill(~is_inside, 1).amin(1, keepdim=True)
    return probabilities.masked_fill(probabilities < least, 0)


def _inverse_cdf(weights: Tensor, rows: Tensor, uniforms: Tensor) -> Tensor:
    """A block of the vocabulary, then a token in it: a running sum over all of it is slow."""
    if weights.shape[1] <= 2 * CDF_BLOCK:
        return _search(weights[rows], uniforms[:, None])[0]
    if spare := -weights.shape[1] % CDF_BLOCK:
        weights = F.pad(weights, (0, spare))
    blocks = weights.unflatten(1, (-1, CDF_BLOCK))
    block, within = _search(blocks.sum(2)[rows], uniforms[:, None])
    return block * CDF_BLOCK + _search(blocks[rows, block], within)[0]


def _search(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The entry where each row's running sum reaches that share of its total, and how far in."""
    # An entry with no weight is never found, whatever the rounding.
    sums = weights.cumsum(1).masked_fill_(weights == 0, -1)
    targets = shares * sums.amax(1, keepdim=True)
    found = (sums >= targets).byte().argmax(1, keepdim=True)
    within = 1 - (sums.gather(1, found) - targets) / weights.gather(1, found)
    return found[:, 0], within.clamp(0, 1)
