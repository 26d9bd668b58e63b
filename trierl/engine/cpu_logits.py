"""Logits from a bf16 product on a CPU, which is twice as fast as one in fp32, but rounds them.

Near 20, bf16 steps by 0.125. So a guess at each row's largest logit is taken off inside the
product, and the largest few are then computed again in fp32.
"""

import torch
from torch import Tensor

GUESS_TOKENS = 1024  # a vocabulary starts with its common tokens
EXACT_TOKENS = 16
GROUP = 64  # tokens; searching all of a row for its largest would take as long as the product


def suits(weight: Tensor) -> bool:
    """With a small vocabulary, little would be saved."""
    return len(weight) >= 8 * GUESS_TOKENS


def refined_product(hidden: Tensor, weight: Tensor, narrow: Tensor) -> Tensor:
    """hidden @ weight.T in fp32. `narrow` is the weight in bf16, and may be packed."""
    with torch.autocast("cpu", enabled=False):
        inputs = hidden.bfloat16().contiguous()
        guesses = (inputs @ weight[:GUESS_TOKENS].bfloat16().T).amax(1, keepdim=True)
        shifts = guesses.neg().expand(-1, len(weight)).contiguous()
        shifted = torch.ops.mkldnn._linear_pointwise.binary(inputs, shifts, narrow, None, "add")
        logits = shifted.float().add_(guesses.float())

        tokens = _largest(logits)
        rows = weight.index_select(0, tokens.flatten()).view(*tokens.shape, -1)
        return logits.scatter_(
            1, tokens, torch.linalg.vecdot(rows.float(), hidden.float()[:, None])
        )


def _largest(logits: Tensor) -> Tensor:
    """[rows, EXACT_TOKENS] tokens. They lie in the groups whose own largest are the largest."""
    rows, vocabulary = logits.shape
    groups = vocabulary // GROUP  # group i is every token that leaves i when divided by this
    highest = logits[:, : groups * GROUP].unflatten(1, (GROUP, groups)).amax(1)
    members = highest.topk(EXACT_TOKENS).indices[:, :, None] + torch.arange(GROUP) * groups
    left_over = torch.arange(groups * GROUP, vocabulary).expand(rows, -1)
    candidates = torch.cat([members.flatten(1), left_over], 1)
    return candidates.gather(1, logits.gather(1, candidates).topk(EXACT_TOKENS).indices)
