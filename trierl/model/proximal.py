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
        self._policy, self._version, self._cap = policy, policy.version, cap
        self._logprobs: Tensor | None = None  # [samples, tokens]; None is as they were sampled
        is_stale = any(sample.policy_version != policy.version for sample in samples)
        if is_stale or (policy.sampler_rounds and not minibatches):
            longest = max((len(sample.completion_ids) for sample in samples), default=0)
            self._logprobs = torch.zeros(len(samples), longest, device=policy.device)
        if self._logprobs is not None and minibatches:
            with torch.no_grad():
                for batch in policy.pack(samples):
                    self._logprobs[batch.sample_index, batch.token_index] = policy.logprobs(batch)
            self._logprobs = ranks.total(self._logprobs).to(policy.device)

    def decouple(self, batch: Batch, logprobs: Tensor) -> Batch:
        """The batch with proximal `old_logprobs`, and a `behaviour_weight` to multiply the loss by.

        `logprobs` are the current policy's. A fresh token is unchanged, and has a weight of 1.
        """
        if self._logprobs is None:
            return replace(batch, behaviour_weight=torch.ones_like(batch.old_logprobs))
        if self._policy.version == self._version:
            self._logprobs[batch.sample_index, batch.token_index] = logprobs.detach()
        proximal, rounds = batch.select(self._logprobs), self._policy.sampler_rounds
        return algorithms.decouple(batch, proximal, self._version, self._cap, bf16=rounds)[0]


def microbatches(
    config: RLConfig, policy: Policy, samples: Sequence[Sample], advantages: Tensor
) -> list[Batch]:
    """`policy.pack` for a loss that is 0 where the advantage is. Each batch has its `advantages`.

    Samples with no advantage are left out, so use `policy.pack` if you add a KL or entropy term.
    A batch can be trained as if the policy had just sampled it. Where it had not (stale samples,
    or a sampler that rounds), the batch's first `policy.logprobs` applies the decoupled loss:
    it replaces `old_logprobs` with the proximal ones, and weights `advantages`.
    """
    version, rounds = policy.version, policy.sampler_rounds

    def decouple(batch: Batch, logprobs: Tensor) -> None:
        cap = config.max_behaviour_weight
        decoupled, weight = algorithms.decouple(batch, logprobs, version, cap, bf16=rounds)
        batch.old_logprobs.copy_(decoupled.old_logprobs)
        batch.advantages.mul_(weight)

    is_stale = any(sample.policy_version != version for sample in samples)
    hooks = (decouple,) if is_stale or rounds else ()
    return [
        replace(batch, advantages=batch.per_token(advantages), on_first_pass=[*hooks])
        for batch in policy.pack(samples, keep=advantages != 0)
    ]
