"""The critic: the value of the text that comes before each completion token."""

from typing import Any

import torch
from torch import Tensor, nn

from trierl.core.batch import Batch
from trierl.model.policy import Policy

CRITIC_MODES = ("off", "shared", "separate")


class Critic(nn.Module):
    """A linear head on the policy's last hidden state, or on that of its own copy of the model.

    When it is off, every value is 0. The policy is never changed, so it saves as a stock model.
    """

    def __init__(self, policy: Policy, mode: str) -> None:
        super().__init__()
        if mode not in CRITIC_MODES:
            raise ValueError(f"the critic's mode is {mode!r}, not one of {CRITIC_MODES}")
        self.mode = mode
        self._backbone = policy
        if mode == "separate":
            self._backbone = policy.trainable_copy()
            self.body = self._backbone.model.base_model
        if mode != "off":
            # From zero: random values would be noise in the first advantages.
            width = policy.model.get_output_embeddings().weight.shape[1]
            self.weight = nn.Parameter(torch.zeros(width, device=policy.device))
            self.bias = nn.Parameter(torch.zeros((), device=policy.device))

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Without the base weights that a LoRA critic shares with the policy."""
        frozen = {name for name, weight in self.named_parameters() if not weight.requires_grad}
        return {k: v for k, v in super().state_dict(*args, **kwargs).items() if k not in frozen}

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        frozen = {
            name: weight for name, weight in self.named_parameters() if not weight.requires_grad
        }
        return super().load_state_dict({**frozen, **state_dict}, *args, **kwargs)

    def forward(self, batch: Batch, policy_hidden: Tensor | None = None) -> Tensor:
        """[T] fp32 values. `policy_hidden`, from `Policy.outputs`, saves a shared critic's pass."""
        if self.mode == "off":
            return torch.zeros_like(batch.old_logprobs)
        if self.mode == "shared" and policy_hidden is not None:
            return policy_hidden.float() @ self.weight + self.bias
        return self._backbone.hidden_states(batch).float() @ self.weight + self.bias
