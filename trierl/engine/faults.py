"""Failures after which a process cannot use its GPU again, so that no fallback would run."""

import re

import torch

from trierl.core.errors import UserError, summarize

# CUDA reports a kernel's fault at some later call, and then at every call.
FATAL = re.compile(
    "illegal memory access|illegal instruction|misaligned address|unspecified launch failure"
)


class GPUFault(UserError):
    """No fallback catches it."""


def gpu_fault(what: str, error: BaseException, flag: str = "--kernels plain") -> GPUFault:
    return GPUFault(
        f"{what} ({summarize(error)}), and this process cannot use the GPU again: start a new "
        f"one with {flag}, and with --resume if the run has a checkpoint"
    )


def explain_fault(error: RuntimeError) -> str | None:
    """The message for an error that reports a kernel's fault. None for any other."""
    return str(gpu_fault("a kernel failed", error)) if FATAL.search(str(error)) else None


def check_gpu_survived(device: torch.device, what: str, flag: str = "--kernels plain") -> None:
    """Call this after an error, before going on in another way."""
    if device.type != "cuda":
        return
    try:
        torch.cuda.synchronize(device)
    except RuntimeError as error:
        raise gpu_fault(f"{what} failed", error, flag) from error
