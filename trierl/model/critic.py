"""The critic: the value of the text that comes before each completion token."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trierl.core import ranks
from trierl.core.batch import Batch, Sample
from trierl.core.seeds import generator
from trierl.model.policy import Policy

CRITIC_MODES = ("off", "shared", "separate")
VALUE_HEADS = ("linear", "mlp")
MLP_WIDTH = 256


class Critic(nn.Module):
    """A head on the policy's last hidden state, or on that of its own copy of the model.

    When it is off, every value is 0. The policy is never changed, so it saves as a stock model.
    """

    def __init__(self, policy: Policy, mode: str, head: str = "linear") -> None:
        super().__init__()
        if mode not in CRITIC_MODES:
            raise ValueError(f"the critic's mode is {mode!r}, not one of {CRITIC_MODES}")
        if head not in VALUE_HEADS:
            raise ValueError(f"the critic's head is {head!r}, not one of {VALUE_HEADS}")
        self.mode, self._is_mlp = mode, head == "mlp"
        self._backbone = policy
        if mode == "separate":
            self._backbone = policy.trainable_copy()
            self.body = self._backbone.model.base_model
        if mode != "off":
            width = policy.model.get_output_embeddings().weight.shape[1]
            if self._is_mlp:
                drawn = generator(0, "value head").normal(0, width**-0.5, (width, MLP_WIDTH))
                self.inner_weight = nn.Parameter(torch.tensor(drawn).float().to(policy.device))
                self.inner_bias = nn.Parameter(torch.zeros(MLP_WIDTH, device=policy.device))
                width = MLP_WIDTH
            # From zero: random values would be noise in the first advantages.
            self.weight = nn.Parameter(torch.zeros(width, device=policy.device))
            self.bias = nn.Parameter(torch.zeros((), device=policy.device))

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Without the base weights that a LoRA critic shares with the policy, or their scales."""
        frozen = {name for name, weight in self.named_parameters() if not weight.requires_grad}
        state = super().state_dict(*args, **kwargs)
        return {k: v for k, v in state.items() if k not in frozen and ".weight." not in k}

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
            return self._head(policy_hidden.float())
        return self._head(self._backbone.hidden_states(batch).float())

    @torch.no_grad()
    def first_values(self, samples: Sequence[Sample]) -> Tensor:
        """[samples] on the CPU: the value of each prompt, before any token of its completion."""
        values = torch.zeros(len(samples), device=self._backbone.device)
        if self.mode == "off" or not samples:
            return values.cpu()
        prompts = [Sample(sample.prompt_ids, sample.completion_ids[:1]) for sample in samples]
        for batch in self._backbone.pack(prompts):
            values[batch.sample_index] = self(batch)
        return ranks.total(values)

    def _head(self, hidden: Tensor) -> Tensor:
        if self._is_mlp:  # normalised, as some models' last states have huge entries
            hidden = nn.functional.layer_norm(hidden, hidden.shape[1:])
            hidden = (hidden @ self.inner_weight + self.inner_bias).relu()
        return hidden @ self.weight + self.bias
