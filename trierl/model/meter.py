"""What a policy and its copies have measured during a step, for the run to log."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trierl.core.batch import Batch


@dataclass
class Meter:
    sampled_tokens: int = 0
    sampling_seconds: float = 0.0
    skipped_updates: int = 0  # whose gradient overflowed fp16
    # Over the trained tokens that today's weights sampled. They stay on the device until logged.
    gap_sum: Tensor | float = 0.0
    fresh_tokens: Tensor | int = 0

    def reset(self) -> None:
        vars(self).update(vars(Meter()))

    def add_gap(self, batch: Batch, logprobs: Tensor, version: int) -> None:
        """Note how far the trainer's log-probs are from the sampler's, under the same weights."""
        if len(batch.versions) == len(logprobs):
            is_fresh = (batch.versions == version) & ~batch.old_logprobs.isnan()
            gaps = (logprobs.detach() - batch.old_logprobs).abs()
            self.gap_sum = self.gap_sum + torch.where(is_fresh, gaps, 0).sum()
            self.fresh_tokens = self.fresh_tokens + is_fresh.sum()
