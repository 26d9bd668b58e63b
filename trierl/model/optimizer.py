"""AdamW with gradient clipping, and learning-rate schedules."""

import math
from typing import Any

import torch

from trierl.config import CriticConfig, OptimizerConfig
from trierl.core import ranks
from trierl.core.errors import SharedError, UserError, is_out_of_memory
from trierl.model import sharding
from trierl.model.critic import Critic
from trierl.model.dither import dither
from trierl.model.policy import Policy


def cosine_schedule(step: int, total_steps: int, warmup_steps: int = 0) -> float:
    """The share of the peak learning rate at `step`, counting from 1."""
    if step <= warmup_steps:
        return step / warmup_steps
    return 0.5 * (1 + math.cos(math.pi * (step - 1 - warmup_steps) / (total_steps - warmup_steps)))


def scheduled_lr(config: OptimizerConfig, step: int, total_steps: int) -> float:
    """The learning rate of a step, counting from 1: a linear warm-up, then --lr_schedule."""
    if config.lr_schedule == "constant" and step > config.warmup_steps:
        return config.learning_rate
    if config.lr_schedule == "linear" and step > config.warmup_steps:
        return config.learning_rate * (total_steps - step + 1) / (total_steps - config.warmup_steps)
    return config.learning_rate * cosine_schedule(step, total_steps, config.warmup_steps)


class Optimizer:
    """Trains the policy, and its critic if it has one.

    A new value head has further to go than trained weights, so its learning rate is
    `value_head_lr_scale` times theirs. A separate critic's gradient is clipped by itself.
    """

    def __init__(
        self,
        policy: Policy,
        *,
        grad_clip: float,
        weight_decay: float,
        critic: Critic | None = None,
        value_head_lr_scale: float = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        epsilon: float = 1e-8,
    ) -> None:
        self.policy = policy
        self.grad_clip = grad_clip
        self._settings = {"betas": betas, "eps": epsilon}
        self.weight_decay = weight_decay
        self.learning_rate = 0.0  # of the latest update
        self.weights = [weight for weight in policy.model.parameters() if weight.requires_grad]
        self._clipped_together = [self.weights]
        groups, self._lr_scales = [self.weights], [1.0]
        if critic is not None and critic.mode != "off":
            head = list(critic.parameters(recurse=False))
            groups.append(head)
            self._lr_scales.append(value_head_lr_scale)
            if critic.mode == "shared":
                self._clipped_together = [self.weights + head]
            else:
                groups.append([w for w in critic.body.parameters() if w.requires_grad])
                self._lr_scales.append(1.0)
                self._clipped_together.append(head + groups[-1])
        self.adamw = torch.optim.AdamW([{"params": group} for group in groups], fused=True)

    @classmethod
    def from_config(
        cls, config: OptimizerConfig, policy: Policy, critic: Critic | None = None
    ) -> "Optimizer":
        return cls(
            policy,
            grad_clip=config.grad_clip,
            weight_decay=config.weight_decay,
            critic=critic,
            betas=(config.adam_beta1, config.adam_beta2),
            epsilon=config.adam_epsilon,
            value_head_lr_scale=config.part(CriticConfig).value_head_lr_scale,
        )

    def step(self, learning_rate: float) -> float:
        """Apply and clear the accumulated gradient. Returns the policy's norm before clipping.

        Under torchrun the gradient is the sum of those of the ranks. In fp16, one that has
        overflowed is dropped, the loss scale is lowered, and the norm is given as 0.
        """
        self.learning_rate = learning_rate
        norms = [self._clip(weights) for weights in self._clipped_together]
        overflowed = not all(map(math.isfinite, norms))
        if self.policy.loss_scaler:
            self.policy.loss_scaler.update(overflowed)
        elif overflowed:
            raise SharedError(
                "the gradient is not finite, so it was not applied: lower --learning_rate"
            )
        if overflowed:
            self.policy.meter.skipped_updates += 1
        else:
            self._apply(learning_rate)
        self.discard()
        self.policy.version += 1
        self._count_updates()
        return 0.0 if overflowed else norms[0]

    def _apply(self, learning_rate: float) -> None:
        if not self.adamw.state:  # the run's first update
            dither(self.policy)
        for group, scale in zip(self.adamw.param_groups, self._lr_scales, strict=True):
            group.update(self._settings, lr=learning_rate * scale, weight_decay=self.weight_decay)
        try:
            self.adamw.step()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(  # smaller micro-batches would not help
                "the device is out of memory for AdamW's state: use --lora_rank, --fsdp or a "
                "smaller model"
            ) from error

    def discard(self) -> None:
        """Clear the accumulated gradient without applying it."""
        self.adamw.zero_grad()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """AdamW's whole state, of which a rank under FSDP keeps its slices."""
        weights = dict(enumerate(w for group in self.adamw.param_groups for w in group["params"]))
        moments = {
            index: {name: sharding.cut_like(x, weights.get(index)) for name, x in saved.items()}
            for index, saved in state["state"].items()
        }
        self.adamw.load_state_dict({**state, "state": moments})
        self._count_updates()

    def _count_updates(self) -> None:
        """Tell the kernels, some of which wait until a run has proved long."""
        state = next(iter(self.adamw.state.values()), None)
        if state and state["step"].is_cpu:
            self.policy.kernels.count_updates(int(state["step"]))

    def _clip(self, weights: list[torch.nn.Parameter]) -> float:
        for weight in weights:
            # Samples left out for their zero advantage would have given zeros, and momentum moves.
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        whole = [gradient for gradient in gradients if not sharding.is_shard(gradient)]
        ranks.sum_in_place(whole)  # FSDP has summed its own
        norm = torch.nn.utils.get_total_norm(whole)
        if slices := [sharding.local(x) for x in gradients if sharding.is_shard(x)]:
            squares = ranks.total(torch.nn.utils.get_total_norm(slices).square())
            norm = (squares + norm.cpu().square()).sqrt()
        if 0 < self.grad_clip < norm < math.inf:
            scale = (self.grad_clip / (norm + 1e-6)).clamp(max=1.0)
            torch._foreach_mul_([*whole, *slices], scale.item())
        return norm.item()
