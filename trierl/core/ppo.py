"""PPO's formulas. A table is [samples, tokens], and its `mask` marks the trained tokens."""

from typing import Any

import torch
from torch import Tensor


def token_rewards(scores: Tensor, penalties: Tensor, mask: Tensor) -> Tensor:
    """Each token pays its penalty, and a sample's last token also earns the sample's score."""
    is_last = mask & (mask.cumsum(dim=1) == mask.sum(dim=1, keepdim=True))
    return torch.where(mask, is_last * scores.reshape(-1, 1).to(penalties) - penalties, 0)


def gae(
    rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """Generalized advantage estimates, and the returns that the critic is fitted to.

    The episode ends after a sample's last trained token. Untrained tokens are skipped.
    """
    advantages = torch.zeros_like(values)
    next_value = next_advantage = values.new_zeros(len(values))
    for t in reversed(range(values.shape[1])):
        td_error = rewards[:, t] + gamma * next_value - values[:, t]
        advantages[:, t] = torch.where(mask[:, t], td_error + gamma * lam * next_advantage, 0)
        next_value = torch.where(mask[:, t], values[:, t], next_value)
        next_advantage = torch.where(mask[:, t], advantages[:, t], next_advantage)
    return advantages, torch.where(mask, advantages + values, 0)


def whiten(table: Tensor, mask: Tensor) -> Tensor:
    """Mean 0 and variance 1 over the trained tokens. Equal entries give exactly 0."""
    variance, mean = torch.var_mean(table[mask], correction=0)
    return torch.where(mask, (table - mean) / (variance + 1e-8).sqrt(), 0)


def explained_variance(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float) -> float:
    """The share of the discounted returns' variance that the critic's values explain.

    It uses the actual returns, as GAE's returns are partly made of the values themselves.
    """
    errors, returns = gae(rewards, values, mask, gamma, lam=1.0)
    spread = returns[mask].var(correction=0)
    return 1 - (errors[mask].var(correction=0) / spread).item() if spread > 1e-8 else 0.0


def policy_loss(
    log_ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> tuple[Tensor, Tensor]:
    """The clipped loss of each token, and whether the clip stopped its gradient."""
    ratio = log_ratio.clamp(max=20).exp()  # stays finite
    unclipped = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - clip_low, 1 + clip_high)
    return torch.maximum(unclipped, clipped), clipped > unclipped


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """Half the squared error of each token, with PPO's value clipping unless `clip` is 0."""
    clipped = values.clamp(old_values - clip, old_values + clip) if clip else values
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)


def kl_estimate(log_ratio: Tensor) -> Tensor:
    """k3, an estimate of KL(p || q) that is never negative, from log(q / p) at samples of p."""
    log_ratio = log_ratio.clamp(max=20)
    return log_ratio.expm1() - log_ratio


class KLController:
    """The KL penalty's coefficient, steered towards a target KL as in Ziegler et al. (2019)."""

    def __init__(self, initial: float, target: float, horizon: int, *, adaptive: bool) -> None:
        self.initial, self.target, self.horizon, self.adaptive = initial, target, horizon, adaptive
        self.scale = 1.0  # kept apart from `initial`, so that a resume can change that

    @classmethod
    def from_config(cls, config: Any) -> "KLController":
        """From the kl_ fields of a `PPOConfig`."""
        adaptive = config.kl_control == "adaptive"
        return cls(config.kl_coef, config.kl_target, config.kl_horizon, adaptive=adaptive)

    @property
    def coefficient(self) -> float:
        return self.initial * (self.scale if self.adaptive else 1.0)

    def update(self, kl: float, samples: int) -> None:
        if self.adaptive:
            error = min(max(kl / self.target - 1, -0.2), 0.2)
            self.scale *= 1 + error * min(samples / self.horizon, 1)  # stays positive

    def state_dict(self) -> dict[str, float]:
        return {"scale": self.scale}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.scale = state["scale"]
