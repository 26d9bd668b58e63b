"""A pretend GPU, which runs the product's CUDA branches on a CPU, with real values.

    with pretend_gpu(T4) as gpu:
        run_script("sft_train.py", "--device cuda ...")

It finds tensors on the wrong device, waits for the host inside a CUDA graph, graphs that read stale
memory, and bf16 on a GPU that has none. It rounds as TF32 does if that is on, and can crash for
good. It says nothing of speed or memory. It does not run torch.compile, Triton, a second process or
CUDA's own kernels, and its autocast is the CPU's.

tensors.py says where each tensor is, runtime.py stands in for `torch.cuda`, and kernels.py for the
Triton kernels.
"""

from contextlib import contextmanager

import pytest
import torch

from tests.pretend_gpu import kernels, runtime
from tests.pretend_gpu.state import A100, GPU, T4
from tests.pretend_gpu.tensors import Calls, Operations
from trierl.engine import triton_launch

__all__ = ["A100", "T4", "pretend_gpu"]


@contextmanager
def pretend_gpu(card):
    """Faults fail the test at the end, as the product would catch some of them and fall back."""
    if torch.cuda.is_available():
        pytest.skip("test_gpu.py does this for real")
    pytest.importorskip("triton")  # without it, the product would choose the plain kernels
    gpu = GPU(card)
    with pytest.MonkeyPatch.context() as patch:
        runtime.install(gpu, patch)
        patch.setattr(triton_launch, "launch", kernels.launch)
        patch.setattr("trierl.engine.layers.COMPILE", "left out")  # Dynamo refuses dispatch modes
        patch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # other threads would not be in the modes
        with Operations(gpu), Calls(gpu):
            yield gpu
    assert not gpu.faults, "\n".join(gpu.faults)
