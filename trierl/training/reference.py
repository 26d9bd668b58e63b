"""The frozen model that KL is measured from."""

from argparse import Namespace

import torch
from torch import Tensor

from trierl.core.errors import UserError
from trierl.data.tasks import Task
from trierl.model.policy import Policy
from trierl.training.setup import policy_from_flags, starting_model


class Reference:
    """The run's starting model. A checkpoint holds its fingerprint, and not its weights."""

    def __init__(self, args: Namespace, task: Task, policy: Policy) -> None:
        """`policy` is as `prepare` returned it, which on a resume is no longer the start."""
        self._source = starting_model(args)
        if args.resume:
            try:
                policy = policy_from_flags(args, task, self._source)
            except UserError as error:
                raise UserError(
                    f"--resume needs the model that the run started from: {error}"
                ) from error
        self.policy = policy.frozen_copy()
        weights = (weight.detach().cpu() for weight in policy.model.parameters())
        self._norms = torch.stack([weight.norm(dtype=torch.float64) for weight in weights])

    def state_dict(self) -> dict[str, Tensor]:
        return {"norms": self._norms}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        saved = state["norms"]
        if saved.shape != self._norms.shape or not saved.allclose(self._norms, rtol=1e-7):
            raise UserError(
                f"--resume: {self._source} is no longer the model that the run started from, which "
                "KL is measured against: pass that model as --sft_model_path"
            )
