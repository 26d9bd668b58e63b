"""The precisions of compute, and which GPUs have them."""

import torch

from trierl.core.errors import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
FP16_OVERFLOW = (
    "the model's outputs are not finite in fp16. Some models' activations pass its limit of "
    "65,504: use --precision fp32, or bf16 on a GPU that has it. If training diverged, lower "
    "--learning_rate"
)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    is_narrow = dtype != torch.float32
    return torch.autocast(device.type, dtype if is_narrow else torch.bfloat16, enabled=is_narrow)


def is_finite(tensor: torch.Tensor) -> bool:
    """Checks the minimum and maximum: a sum can overflow fp16, and a mask would take memory."""
    return not tensor.numel() or bool(torch.stack(tensor.detach().aminmax()).isfinite().all())


def product_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The type whose rounding a matrix product in `dtype` has.

    TF32, which NVIDIA's containers turn on, cuts fp32 factors to as many bits as fp16 has.
    """
    has_tf32 = device.type == "cuda" and not is_before_ampere(device)
    uses_tf32 = has_tf32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return torch.float16 if uses_tf32 and dtype == torch.float32 else dtype


def is_before_ampere(device: torch.device) -> bool:
    """Is it a CUDA GPU such as the T4 or V100? These have no bf16 in hardware."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)


def check_precision(precision: str, device: torch.device) -> None:
    if precision not in DTYPES:
        raise UserError(f"precision must be one of {', '.join(DTYPES)}, and is {precision!r}")
    if precision == "bf16" and is_before_ampere(device):
        name = torch.cuda.get_device_name(device)
        raise UserError(f"--precision bf16: this GPU ({name}) has no bf16; use fp16 or fp32")
