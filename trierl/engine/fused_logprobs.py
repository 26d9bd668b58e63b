"""Log-probs, entropies and their gradient from one Triton kernel, with no copy of the logits."""

from typing import NamedTuple

import torch
from torch import Tensor

from trierl.engine import triton_launch

BLOCK = 4096


class FusedScorer(NamedTuple):
    """What `PlainScorer` gives, up to rounding, for tokens drawn from the whole vocabulary."""

    rows: Tensor  # [T] which logits are each token's own, in ascending order
    targets: Tensor
    temperature: float
    softcap: float | None
    entropy: bool

    def scores(self, logits: Tensor) -> Tensor:
        scores = logits.new_empty(2, len(self.rows))
        self._launch(logits, scores, None)
        if not self.entropy:
            scores[1] = 0
        return scores

    def slopes(self, logits: Tensor, upstream: Tensor, dtype: torch.dtype) -> Tensor:
        if not self.entropy:
            upstream = torch.stack([upstream[0], torch.zeros_like(upstream[1])])
        slopes = logits.new_empty(logits.shape, dtype=dtype)
        self._launch(logits, upstream.contiguous(), slopes)
        return slopes

    def _launch(self, logits: Tensor, per_token: Tensor, slopes: Tensor | None) -> None:
        rows, vocabulary = logits.shape
        offsets = torch.searchsorted(self.rows, torch.arange(rows + 1, device=logits.device))
        tensors = logits.contiguous(), offsets, self.targets, per_token, slopes
        settings = len(self.rows), vocabulary, float(self.temperature), float(self.softcap or 0)
        triton_launch.launch(
            "logprobs_kernel", (rows,), *tensors, *settings, BLOCK=BLOCK, num_warps=8
        )
