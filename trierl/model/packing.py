"""Cutting a step's samples into micro-batches, and sharing them out among the ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trierl.core import ranks
from trierl.core.batch import Batch, Sample, build_batch
from trierl.core.trie import cut_between_branches, cut_by_budget, cut_evenly


def pack(
    samples: Sequence[Sample],
    keep: Tensor | None,
    token_budget: int,
    uses_trie: bool,
    device: torch.device,
) -> list[Batch]:
    """This rank's batches of the samples, or of those where `keep` is true."""
    kept = range(len(samples)) if keep is None else keep.flatten().nonzero()[:, 0].tolist()
    if ranks.count() > 1:
        shares = cut_evenly([samples[index].input_ids for index in kept], ranks.count())
        kept = [kept[place] for place in shares[ranks.rank()]]

    # An episode may have both free text and labels from a menu, which cannot share a batch.
    free = [index for index in kept if samples[index].candidates is None]
    restricted = [index for index in kept if samples[index].candidates is not None]
    batches = []
    for indices in (free, restricted):
        inputs = [samples[index].input_ids for index in indices]
        if uses_trie:
            groups = cut_between_branches(inputs, token_budget)
        else:
            groups = cut_by_budget(inputs, token_budget, share_prefixes=False)
        for group in groups:
            members = [indices[place] for place in group]
            batches.append(build_batch(samples, members, uses_trie, device))
    return batches
