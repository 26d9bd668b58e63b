"""AdamW with gradient clipping and a cosine schedule."""

import math

import torch

from trierl.core.errors import UserError
from trierl.model.policy import Policy


def cosine_schedule(step: int, total_steps: int, warmup_steps: int = 0) -> float:
    """The share of the peak learning rate at `step`, counting from 1."""
    if step <= warmup_steps:
        return step / warmup_steps
    return 0.5 * (1 + math.cos(math.pi * (step - 1 - warmup_steps) / (total_steps - warmup_steps)))


class Optimizer:
    def __init__(self, policy: Policy, *, grad_clip: float, weight_decay: float) -> None:
        self.policy = policy
        self.grad_clip = grad_clip
        self.weight_decay = weight_decay
        self.weights = [weight for weight in policy.model.parameters() if weight.requires_grad]
        self.adamw = torch.optim.AdamW(self.weights, fused=True)

    def step(self, learning_rate: float) -> float:
        """Apply and clear the accumulated gradient. Returns its norm before clipping."""
        for weight in self.weights:
            # Samples left out for their zero advantage would have given zeros, and momentum moves.
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        norm = torch.nn.utils.get_total_norm([w.grad for w in self.weights if w.grad is not None])
        if not norm.isfinite():
            raise UserError(
                "the gradient is not finite, so it was not applied: lower --learning_rate"
            )
        if 0 < self.grad_clip < norm:
            torch.nn.utils.clip_grads_with_norm_(self.weights, self.grad_clip, norm)
        self.adamw.param_groups[0].update(lr=learning_rate, weight_decay=self.weight_decay)
        self.adamw.step()
        self.adamw.zero_grad()
        self.policy.version += 1
        return norm.item()
