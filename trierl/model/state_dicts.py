"""Reading .pt files of plain tensors, and checking that a raw state dict fits a model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from trierl.core.errors import UserError


def read_tensors(path: str | Path, *, mmap: bool = False) -> Any:
    """`torch.load` that runs no code, and names the file when it fails."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except Exception as error:  # a damaged file can fail anywhere in the unpickler
        raise UserError(
            f"{path}: damaged, or not a torch file of plain tensors ({type(error).__name__})"
        ) from error


def read_state_dict(path: str) -> dict[str, torch.Tensor]:
    weights = read_tensors(path)
    if not isinstance(weights, dict) or not all(map(torch.is_tensor, weights.values())):
        raise UserError(
            f"{path}: not a raw state dict; save one with torch.save(model.state_dict())"
        )
    return weights


def describe_mismatch(model: PreTrainedModel, weights: Mapping[str, torch.Tensor]) -> str | None:
    """Why the weights do not fit the model, or None if they do."""
    expected = model.state_dict()
    missing = [name for name, _ in model.named_parameters() if name not in weights]
    if missing:
        return f"it lacks {len(missing)} of that model's weights, such as {missing[0]}"
    for name, weight in weights.items():
        if name not in expected:
            return f"that model has no weight named {name}"
        if weight.shape != expected[name].shape:
            return (
                f"{name} is {list(weight.shape)}, and that model's is {list(expected[name].shape)}"
            )
    return None
