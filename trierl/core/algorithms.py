"""Critic-free algorithms, each as three choices: an advantage, a token loss and a mean.

Rewards are [prompts, group], and NaN where a sample is unscored. Such a sample has no
advantage, and no part in the others' baseline.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from trierl.core import ppo
from trierl.core.batch import Batch
from trierl.core.errors import SharedError


def _centred(rewards: Tensor) -> Tensor:
    # Shifted first, so that equal rewards give exactly 0, with no rounding.
    shifted = rewards - rewards.nan_to_num(-torch.inf).amax(dim=1, keepdim=True)
    return (shifted - shifted.nanmean(dim=1, keepdim=True)).nan_to_num(0)


def _others(rewards: Tensor) -> Tensor:
    """[prompts, 1]: the number of scored samples in each group, less one."""
    return (rewards.isfinite().sum(dim=1, keepdim=True) - 1).clamp(min=1)


def has_signal(rewards: Tensor) -> Tensor:
    """[prompts]: do the group's rewards differ?"""
    return _centred(rewards).any(dim=1)


def fill_unscored(rewards: Tensor) -> Tensor:
    """Rewards with no NaN, for a formula that cannot leave a sample out.

    An unscored sample gets its group's mean. In a group with no score it gets the batch's, or 0.
    """
    highest = rewards.nan_to_num(-torch.inf).amax(dim=1, keepdim=True)
    group_mean = highest + (rewards - highest).nanmean(dim=1, keepdim=True)  # exact if all equal
    filler = group_mean.where(~group_mean.isnan(), rewards.nanmean()).nan_to_num(0)
    return rewards.where(~rewards.isnan(), filler)


def group_centred(rewards: Tensor, lengths: Tensor) -> Tensor:
    return _centred(rewards)


def group_normalized(rewards: Tensor, lengths: Tensor | None = None) -> Tensor:
    centred = _centred(rewards)
    variance = centred.square().sum(dim=1, keepdim=True) / _others(rewards)
    return centred / (variance.sqrt() + 1e-4)


def mean_normalized(rewards: Tensor, lengths: Tensor | None = None) -> Tensor:
    """MaxRL's (reward - mean) / mean: the rarer a success is in its group, the more it counts."""
    lowest = rewards.nan_to_num(0).min()
    if lowest < 0:
        raise SharedError(
            f"--algorithm maxrl divides by a group's mean, so no reward may be below 0, and one is "
            f"{lowest:g}: shift the rewards, or choose another algorithm"
        )
    mean = rewards.nanmean(dim=1, keepdim=True)
    return torch.where(mean > 0, _centred(rewards) / mean, 0)


def leave_one_out(rewards: Tensor, lengths: Tensor) -> Tensor:
    """The reward minus the mean of the rest of its group."""
    return _centred(rewards) * (1 + 1 / _others(rewards))


def batch_whitened(rewards: Tensor, lengths: Tensor) -> Tensor:
    """Mean 0 and variance 1 over all the step's tokens, whatever their prompt."""
    weights = lengths.double() * rewards.isfinite()
    weights = weights / weights.sum().clamp(min=1)
    centred = _centred(rewards.view(1, -1)).view_as(rewards)
    centred = (centred - (weights * centred).sum()) * rewards.isfinite()
    return centred / ((weights * centred.square()).sum() + 1e-8).sqrt()


# A token loss gets [T] log-probs and advantages. It gives [T] losses, and which were clipped.
Loss = tuple[Tensor, Tensor]


def token_clip(batch: Batch, logprobs: Tensor, advantage: Tensor, low: float, high: float) -> Loss:
    return ppo.policy_loss(logprobs - batch.old_logprobs, advantage, low, high)


def mean_ratio_clip(
    batch: Batch, logprobs: Tensor, advantage: Tensor, low: float, high: float
) -> Loss:
    """One ratio for a whole sample: the geometric mean of its tokens'."""
    log_ratio = batch.sample_sum(logprobs - batch.old_logprobs) / batch.sample_length
    return ppo.policy_loss(log_ratio, advantage, low, high)


def sample_ratio_clip(
    batch: Batch, logprobs: Tensor, advantage: Tensor, low: float, high: float
) -> Loss:
    """A whole sample is one action, so its ratio is the product of its tokens'."""
    return ppo.policy_loss(batch.sample_sum(logprobs - batch.old_logprobs), advantage, low, high)


def capped_weight(
    batch: Batch, logprobs: Tensor, advantage: Tensor, low: float, high: float
) -> Loss:
    """The clipped ratio only weights REINFORCE, so no token loses its gradient."""
    ratio = (logprobs - batch.old_logprobs).detach().exp()
    weight = ratio.clamp(1 - low, 1 + high)
    return -weight * advantage * logprobs, weight != ratio


# A mean gives the weight in the loss of each token of each sample. `lengths` is 0 where masked.


def per_sample(lengths: Tensor, limit: int) -> Tensor:
    return (lengths > 0) / (lengths.clamp(min=1) * lengths.numel())


def per_token(lengths: Tensor, limit: int) -> Tensor:
    return (lengths > 0) / lengths.sum().clamp(min=1)


def per_limit(lengths: Tensor, limit: int) -> Tensor:
    return (lengths > 0) / (lengths.numel() * limit)


def overlong_penalty(lengths: Tensor, limit: int, share: float) -> Tensor:
    """From 0 to 1 over the last `share` of the length limit."""
    return (1 - (limit - lengths) / (share * limit)).clamp(min=0) if share else 0 * lengths


def kl_penalty(batch: Batch, logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """k3 times the ratio, without which its gradient is not that of KL(policy || reference)."""
    ratio = (logprobs - batch.old_logprobs).clamp(max=20).exp()
    return ratio * ppo.kl_estimate(reference_logprobs - logprobs)


def behaviour_weight(proximal: Tensor, behaviour: Tensor, cap: float) -> Tensor:
    """The decoupled loss's importance weight, from log-probs. One that is above `cap` becomes 0."""
    weight = (proximal - behaviour).exp()
    return torch.where(weight > cap, 0, weight)


@dataclass(frozen=True)
class Algorithm:
    advantage: Callable[[Tensor, Tensor], Tensor]
    token_loss: Callable[[Batch, Tensor, Tensor, float, float], Loss]
    mean: Callable[[Tensor, int], Tensor]
    clip_low: float = 0.2
    clip_high: float = 0.2
    resample_rounds: int = 0  # dynamic sampling
    overlong_share: float = 0.0  # of the length limit, where the penalty grows
    mask_truncated: bool = False

    def loss(self, batch: Batch, logprobs: Tensor, advantage: Tensor) -> Loss:
        """`token_loss` with this algorithm's clip."""
        return self.token_loss(batch, logprobs, advantage, self.clip_low, self.clip_high)


ALGORITHMS = {
    "grpo": Algorithm(group_normalized, token_clip, per_sample),
    "dr_grpo": Algorithm(group_centred, token_clip, per_limit),
    "dapo": Algorithm(
        group_normalized,
        token_clip,
        per_token,
        clip_high=0.28,
        resample_rounds=3,
        overlong_share=0.2,
    ),
    "rloo": Algorithm(leave_one_out, sample_ratio_clip, per_sample),
    "gspo": Algorithm(group_normalized, mean_ratio_clip, per_sample, clip_low=3e-4, clip_high=4e-4),
    "cispo": Algorithm(group_normalized, capped_weight, per_token, clip_low=1.0, clip_high=4.0),
    "reinforce_pp": Algorithm(batch_whitened, token_clip, per_token),
    "maxrl": Algorithm(mean_normalized, token_clip, per_sample),
}
