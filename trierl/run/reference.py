"""The model that a run started from: the reference for KL, and the base of a LoRA adapter.

A checkpoint holds its fingerprint, and not its weights.
"""

from typing import Any

import torch
from torch import Tensor

from trierl.config import TrainConfig
from trierl.core.errors import UserError
from trierl.engine.precision import DTYPES
from trierl.model import lora, sharding
from trierl.model.policy import Policy
from trierl.model.quantization import dequantized
from trierl.run.policies import start_on_cpu, starting_policy
from trierl.tasks.task import Task

NORM_ELEMENTS = 2**24


def _norms(policy: Policy) -> Tensor:
    named = policy.model.named_parameters()
    weights = (weight for name, weight in named if not lora.is_adapter_weight(name))
    return torch.stack([_norm(sharding.whole(dequantized(weight))).cpu() for weight in weights])


def _norm(weight: Tensor) -> Tensor:
    """In fp64. A GPU does this itself, and in parts, as each is first copied to fp64."""
    weight = weight if weight.is_cuda else weight.cpu()  # MPS has no fp64
    parts = weight.flatten().split(NORM_ELEMENTS)
    return torch.stack([part.norm(dtype=torch.float64) for part in parts]).norm()


class _Fingerprinted:
    def __init__(self, config: TrainConfig, task: Task, policy: Policy) -> None:
        self._config, self._task, self._source = config, task, config.starting_model
        self._norms = _norms(policy)
        self._precision = next((k for k, x in DTYPES.items() if x == policy.model.dtype), "fp32")

    def state_dict(self) -> dict[str, Any]:
        return {
            "norms": self._norms,
            "bf16": self._precision == "bf16",
            "fp16": self._precision == "fp16",
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved, norms = state["norms"], self._norms
        precision = next((name for name in DTYPES if state.get(name)), "fp32")
        if precision != self._precision:  # rounding changes the norms, so compare like with like
            norms = _norms(start_on_cpu(self._config, self._task, precision))
        if saved.shape != norms.shape or not saved.allclose(norms, rtol=1e-7):
            raise UserError(
                f"--resume: {self._source} is no longer the model that the run started from: pass "
                "that model as --sft_model_path (in SFT, as --model_name)"
            )


class ReferenceModel(_Fingerprinted):
    """Its `policy` is the frozen model that KL is measured from."""

    def __init__(self, config: TrainConfig, task: Task, policy: Policy) -> None:
        """`policy` is as `setup` returned it."""
        policy = starting_policy(config, task, policy)
        super().__init__(config, task, policy)
        self.policy = policy.frozen_copy()


class AdapterState(_Fingerprinted):
    """What resumes a LoRA run exactly: merged weights cannot be taken apart again."""

    def __init__(self, config: TrainConfig, task: Task, policy: Policy) -> None:
        super().__init__(config, task, policy)
        self._model = policy.model

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "weights": lora.adapter_weights(self._model)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for name, weight in lora.adapter_weights(self._model).items():  # views of the live weights
            weight.copy_(state["weights"][name])
