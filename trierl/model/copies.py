"""Copies of a model that share whatever never changes."""

import copy
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from trierl.model import lora


def copy_model(
    model: PreTrainedModel, dtype: torch.dtype | None, trainable: bool
) -> PreTrainedModel:
    """With LoRA only the adapters are copied. Buffers keep their type."""
    copies: dict[int, Any] = {}
    for name, weight in model.named_parameters():
        if lora.has_lora(model) and not lora.is_adapter_weight(name):
            copies.update({id(x): x for x in (weight, getattr(weight, "quant_state", weight))})
            continue
        copies[id(weight)] = nn.Parameter(
            weight.detach().to(dtype=dtype, copy=True), trainable and weight.requires_grad
        )
    return copy.deepcopy(model, copies)
