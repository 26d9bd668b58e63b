"""What --device and --precision mean on this machine."""

import torch

from trierl.core import ranks
from trierl.core.errors import UserError
from trierl.engine.precision import check_precision, is_before_ampere
from trierl.model.torch_build import check_torch_build


def choose_device(name: str = "auto", *, flag: str = "--device") -> torch.device:
    """Under torchrun, the named GPU is that of a machine's first rank, and the others follow."""
    counts = {"cuda": torch.cuda.device_count(), "mps": torch.mps.device_count(), "cpu": 1}
    if name == "auto":
        usable = counts if ranks.count() == 1 else ("cuda", "cpu")
        name = next(kind for kind in usable if counts[kind])
    kind, _, index = name.partition(":")
    if kind not in counts or (index and not index.isdecimal()):
        raise UserError(f"{flag} {name}: expected auto, cpu, mps, cuda or cuda:N")
    if ranks.count() > 1 and kind == "mps":
        raise UserError(f"{flag} mps does not work under torchrun")
    if ranks.count() > 1 and kind == "cuda":
        index = str(int(index or 0) + ranks.local_rank())
    if int(index or 0) >= counts[kind]:
        need = ", and each rank needs its own" if ranks.local_rank() else ""
        raise UserError(f"{flag} {name}: this machine has {counts[kind]} {kind} devices{need}")
    device = torch.device(kind, int(index)) if index else torch.device(kind)
    if kind == "cuda" and torch.version.cuda:  # AMD's GPUs are named cuda too
        check_torch_build(device, flag)
    return device


def choose_precision(name: str, device: torch.device) -> str:
    """fp32, bf16 or fp16: what --precision means on this device."""
    if name != "auto":
        check_precision(name, device)
        return name
    if device.type == "cuda":
        return "fp16" if is_before_ampere(device) else "bf16"
    return "fp32"
