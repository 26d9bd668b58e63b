"""A step's samples as [samples, tokens] tables, which is the shape that advantages need."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trierl.core import ranks
from trierl.core.batch import Batch, Sample
from trierl.model.critic import Critic
from trierl.model.policy import Policy


@dataclass(frozen=True)
class Rollout:
    """Tables on the CPU, 0 past each completion's end. `Batch.select` reads a batch's share."""

    mask: Tensor  # true at completion tokens
    kl: Tensor  # log-prob as sampled, minus the reference's; a row's sum estimates its KL
    values: Tensor  # the critic's, before any update

    @property
    def mean_kl(self) -> float:
        """In nats per completion."""
        return self.kl.sum(dim=1).mean().item()


@torch.no_grad()
def measure_rollout(
    samples: Sequence[Sample], reference: Policy, critic: Critic | None = None
) -> Rollout:
    """Run the reference and the critic once over samples that `sample` returned."""
    batches = reference.pack(samples)
    mask = pad_sequence([torch.ones(len(s.completion_ids)) for s in samples], batch_first=True) > 0

    def tabulate(per_token: Callable[[Batch], Tensor]) -> Tensor:
        table = torch.zeros(mask.shape, device=reference.device)
        for batch in batches:
            assert batch.token_index is not None
            table[batch.sample_index, batch.token_index] = per_token(batch)
        return ranks.total(table)

    kl = tabulate(lambda batch: batch.old_logprobs - reference.logprobs(batch))
    return Rollout(mask, kl, torch.zeros(mask.shape) if critic is None else tabulate(critic))
