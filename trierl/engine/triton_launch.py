"""Launching a Triton kernel by name, and the shared memory that a launch may use."""

from typing import Any

import torch

CONSUMER_SHARED_BYTES = 99 * 1024  # of sm_86 and sm_89, the least since Ampere


def launch(name: str, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    from trierl.engine import triton_kernels  # Triton is there only where it is needed

    with torch.cuda.device_of(args[0]):  # Triton launches on the current GPU
        getattr(triton_kernels, name)[grid](*args, **options)


def shared_bytes(device: torch.device) -> int:
    """For one program. No more than a consumer GPU's, so all GPUs since Ampere run alike."""
    if device.type != "cuda":
        return CONSUMER_SHARED_BYTES
    card = torch.cuda.get_device_properties(device)
    has = getattr(card, "shared_memory_per_block_optin", 0) or card.shared_memory_per_block  # AMD's
    return min(has, CONSUMER_SHARED_BYTES)
