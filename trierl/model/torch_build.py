"""Whether the installed torch can run on this machine's NVIDIA GPU, and which build can."""

import re
import warnings
from importlib.util import find_spec

import torch
from packaging.version import Version

from trierl.core.errors import UserError, summarize

# The build for CUDA 12.6 runs on any driver for CUDA 12, and on GPUs from Maxwell to Hopper.
# Those for CUDA 13 need a driver for it, and run on GPUs from Turing on.
OLDER_BUILD, NEWER_BUILD = "cu126", "cu130"
MAXWELL, HOPPER = (5, 0), (9, 0)
NEWEST_KNOWN = Version("2.14.1")  # of the releases that have both builds


def check_torch_build(device: torch.device, flag: str) -> None:
    """torch counts GPUs without starting CUDA, so it also counts those that it cannot use."""
    problem = _driver_problem() or _kernel_problem(device)
    if problem:
        raise UserError(f"{problem}. {flag} cpu does without the GPU")


def _driver_problem() -> str | None:
    try:
        with warnings.catch_warnings():
            # `_kernel_problem` says this, and only of the GPU that is used.
            warnings.filterwarnings("ignore", r"\s*(Found GPU|.* with CUDA capability)")
            torch.cuda.init()
    except RuntimeError as error:
        found = re.search(r"too old \(found version (\d+)\)", str(error))
        if not found:
            return f"CUDA does not start ({summarize(error)}): check the driver with nvidia-smi"
        major, minor = divmod(int(found[1]) // 10, 100)  # 12040 is 12.4
        problem = (
            f"the NVIDIA driver is for CUDA {major}.{minor}, and this torch is built for "
            f"{torch.version.cuda}: update the driver"
        )
        if major == 12 and not str(torch.version.cuda).startswith("12."):
            return f"{problem}, or on a GPU before Blackwell run {_install_command(OLDER_BUILD)}"
        return problem
    return None


def _kernel_problem(device: torch.device) -> str | None:
    capability = torch.cuda.get_device_capability(device)
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    for kind, major, minor in targets:
        # Machine code (sm) runs within its major version. PTX (compute) runs on any later GPU.
        is_old_enough = (int(major), int(minor)) <= capability
        if is_old_enough and (kind == "compute" or int(major) == capability[0]):
            return None
    if not targets:  # the build does not say
        return None
    problem = f"this torch has no kernels for the {torch.cuda.get_device_name(device)}"
    if capability < MAXWELL:
        return problem
    build = OLDER_BUILD if capability <= HOPPER else NEWER_BUILD
    return f"{problem}: run {_install_command(build)}"


def _install_command(build: str) -> str:
    version = min(Version(Version(torch.__version__).base_version), NEWEST_KNOWN)
    # transformers imports torchvision if it is there, and one from another build raises.
    packages = f"torch=={version} torchvision" if find_spec("torchvision") else f"torch=={version}"
    index = f"https://download.pytorch.org/whl/{build}"
    return f"`pip install --force-reinstall {packages} --index-url {index}`"
