"""The proximal policy of the decoupled loss (Hilton et al. 2021), which stale samples need."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from trierl.config import RLConfig
from trierl.core import algorithms, ranks
from trierl.core.batch import Batch, Sample
from trierl.model.policy import Policy


class ProximalPolicy:
    """Remembers the log-probs that the policy gave a step's samples before its first update.

    PPO's ratio is then to those, and a weight corrects for the older policy that did the sampling.
    The first training pass supplies them. With `minibatches` that pass includes updates, so stale
    samples get a forward pass of their own.
    """

    def __init__(
        self, policy: Policy, samples: Sequence[Sample], cap: float, *, minibatches: bool = False
    ) -> None:
        self._policy = policy
        self._version = policy.version
        self._cap = cap
        is_stale = any(sample.policy_version != policy.version for sample in samples)
        self.corrects = is_stale or (policy.sampler_rounds and not minibatches)
        if not self.corrects:
            return
        longest = max((len(sample.completion_ids) for sample in samples), default=0)
        self._logprobs = torch.zeros(len(samples), longest, device=policy.device)
        if minibatches:
            with torch.no_grad():
                for batch in policy.pack(samples):
                    self._remember(batch, policy.logprobs(batch))
            self._logprobs = ranks.total(self._logprobs).to(policy.device)

    def decouple(self, batch: Batch, logprobs: Tensor) -> Batch:
        """The batch with proximal `old_logprobs`, and a `behaviour_weight` to multiply the loss by.

        `logprobs` are the current policy's. A fresh token is unchanged, and has a weight of 1.
        """
        if not self.corrects:
            return replace(batch, behaviour_weight=torch.ones_like(batch.old_logprobs))
        if self._policy.version == self._version:
            self._remember(batch, logprobs)
        return self._corrected(batch, batch.select(self._logprobs))

    def decouple_in_place(self, batch: Batch, logprobs: Tensor) -> None:
        """For a batch's first pass: make `logprobs` its proximal ones, and weight `advantages`."""
        corrected = self._corrected(batch, logprobs)
        batch.old_logprobs.copy_(corrected.old_logprobs)
        batch.advantages.mul_(corrected.behaviour_weight)

    def _remember(self, batch: Batch, logprobs: Tensor) -> None:
        self._logprobs[batch.sample_index, batch.token_index] = logprobs.detach()

    def _corrected(self, batch: Batch, proximal: Tensor) -> Batch:
        # If the sampler rounds, no token is fresh: the rounding alone would cross GSPO's clip.
        is_fresh = (batch.versions == self._version) & (not self._policy.sampler_rounds)
        proximal = torch.where(is_fresh, batch.behaviour_logprobs, proximal)
        weight = algorithms.behaviour_weight(proximal, batch.behaviour_logprobs, self._cap)
        return replace(batch, old_logprobs=proximal, behaviour_weight=weight)


def microbatches(
    config: RLConfig, policy: Policy, samples: Sequence[Sample], advantages: Tensor
) -> list[Batch]:
    """`policy.pack` and `ProximalPolicy` in one call, for a loss that is 0 where the advantage is.

    Samples with no advantage are left out. Each batch has its [T] `advantages`, and its first
    `policy.logprobs` corrects them and `old_logprobs` for stale samples.
    """
    proximal = ProximalPolicy(policy, samples, config.max_behaviour_weight)
    return [
        replace(
            batch,
            advantages=batch.per_token(advantages),
            old_logprobs=batch.old_logprobs.clone(),  # as it is changed in place
            on_first_pass=[proximal.decouple_in_place] if proximal.corrects else [],
        )
        for batch in policy.pack(samples, keep=advantages != 0)
    ]
