"""Quantized weights: a frozen base in 4 bits, and checkpoints that are published in few bits."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel

from trierl.core.errors import UserError
from trierl.core.extras import require
from trierl.engine.layers import language_model

BYTES_PER_WEIGHT = 0.516  # NF4, with an 8-bit scale for every 64 weights
# The formats that transformers can widen as it reads them: gpt-oss's, and Ministral 3's.
DEQUANTIZED = {"mxfp4": "MXFP4", "fp8": "FP8"}


def loading_options(
    dtype: torch.dtype, device: torch.device, kept: list[str] | None = None
) -> dict[str, Any]:
    """For `from_pretrained`, which then quantizes each layer as it reads it.

    It leaves the layers named in `kept` as they are, and by default the output layer.
    """
    require(["bitsandbytes", "peft"], "--load_in_4bit")
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=kept,
    )
    return {"quantization_config": config, "device_map": {"": device}}


def outside_language_model(model: PreTrainedModel) -> list[str]:
    """The linear layers of a multimodal model's towers and projections, and its output layer.

    A tower cannot be quantized: LFM2-VL's casts pixels to its weights' type, which would be uint8.
    """
    own = set(language_model(model).modules())
    return [name for name, x in model.named_modules() if isinstance(x, nn.Linear) and x not in own]


def dequantize_on_loading(config: PreTrainedConfig) -> str | None:
    """Have `config` load a quantized checkpoint as plain weights, and return its format's name.

    None if there is nothing to widen. Any other format is refused here, as transformers would read
    one that it does not know without its scales.
    """
    parts = config, config.get_text_config(decoder=True)
    stored = next(filter(None, (getattr(x, "quantization_config", None) for x in parts)), None)
    if not stored or stored.get("load_in_4bit"):
        return None
    if (method := stored.get("quant_method")) not in DEQUANTIZED:
        raise UserError(
            f"its weights are quantized in a way that cannot be trained here ({method or 'unnamed'}"
            "): use the unquantized model, with --lora_rank and --load_in_4bit if memory is short"
        )
    stored["dequantize"] = True
    return DEQUANTIZED[method]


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
