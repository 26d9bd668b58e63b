"""A frozen base in 4 bits, through bitsandbytes."""

from typing import Any

import torch
from torch import Tensor
from transformers import BitsAndBytesConfig, PreTrainedModel

from trierl.core.extras import require

BYTES_PER_WEIGHT = 0.516  # NF4, with an 8-bit scale for every 64 weights


def loading_options(dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """For `from_pretrained`, which then quantizes each layer as it reads it."""
    require("bitsandbytes", "--load_in_4bit")
    require("peft", "--load_in_4bit")
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    return {"quantization_config": config, "device_map": {"": device}}


def keep_trainable(model: PreTrainedModel) -> None:
    """On some CPUs, bitsandbytes repacks weights at first use into a form that has no gradient."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False


def is_quantized(model: PreTrainedModel) -> bool:
    return getattr(model, "is_loaded_in_4bit", False)


def dequantized(weight: Any) -> Tensor:
    """The values that the model computes with. Any other weight is returned as it is."""
    if not hasattr(weight, "quant_state"):
        return weight.detach()
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(weight.data, weight.quant_state)
