"""Copies of a model that share whatever never changes."""

import copy
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from trierl.model import lora
from trierl.model.cpu import decoding_layout


def copy_model(
    model: PreTrainedModel, dtype: torch.dtype | None, trainable: bool
) -> PreTrainedModel:
    """With LoRA only the adapters are copied. Buffers keep their type."""
    linear = {id(layer.weight) for layer in model.modules() if isinstance(layer, nn.Linear)}
    copies: dict[int, Any] = {}
    for name, weight in model.named_parameters():
        if lora.has_lora(model) and not lora.is_adapter_weight(name):
            copies.update({id(x): x for x in (weight, getattr(weight, "quant_state", weight))})
            continue
        values = weight.detach().to(dtype=dtype)
        is_for_decoding = id(weight) in linear and not trainable
        values = decoding_layout(values) if is_for_decoding else values.clone()
        copies[id(weight)] = nn.Parameter(values, trainable)
    return copy.deepcopy(model, copies)
