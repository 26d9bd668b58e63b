"""The model that a run started from: the reference for KL, and the base of a LoRA adapter.

A checkpoint holds its fingerprint, and not its weights.
"""

from argparse import Namespace
from typing import Any

import torch

from trierl.core.errors import UserError
from trierl.data.tasks import Task
from trierl.model import lora, sharding
from trierl.model.policy import Policy
from trierl.training.policies import load_start, starting_model


class _Fingerprinted:
    def __init__(self, args: Namespace, policy: Policy) -> None:
        self._source = starting_model(args)
        named = policy.model.named_parameters()
        weights = (
            sharding.whole(weight.detach()).cpu()
            for name, weight in named
            if not lora.is_adapter_weight(name)
        )
        self._norms = torch.stack([weight.norm(dtype=torch.float64) for weight in weights])

    def state_dict(self) -> dict[str, Any]:
        return {"norms": self._norms}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = state["norms"]
        if saved.shape != self._norms.shape or not saved.allclose(self._norms, rtol=1e-7):
            raise UserError(
                f"--resume: {self._source} is no longer the model that the run started from: pass "
                "that model as --sft_model_path (in SFT, as --model_name)"
            )


class Reference(_Fingerprinted):
    """Its `policy` is the frozen model that KL is measured from."""

    def __init__(self, args: Namespace, task: Task, policy: Policy) -> None:
        """`policy` is as `prepare` returned it. On a resume only LoRA's is still the start."""
        if args.resume and not lora.has_lora(policy.model):
            policy = load_start(args, task)
        super().__init__(args, policy)
        self.policy = policy.frozen_copy()


class AdapterState(_Fingerprinted):
    """What resumes a LoRA run exactly: merged weights cannot be taken apart again."""

    def __init__(self, args: Namespace, policy: Policy) -> None:
        super().__init__(args, policy)
        self._model = policy.model

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "weights": lora.adapter_weights(self._model)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for name, weight in lora.adapter_weights(self._model).items():  # views of the live weights
            weight.copy_(state["weights"][name])
