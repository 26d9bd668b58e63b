"""`torch.cuda`, its graphs and its autocast."""

from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils import checkpoint
from torch.utils._python_dispatch import _disable_current_modes

from tests.pretend_gpu.tensors import Calls, run, tensors_in


class Graph:
    """It repeats the operations that it recorded, on the same memory, and runs no Python."""

    def __init__(self, gpu):
        self.gpu, self.recording = gpu, []

    def replay(self):
        self.gpu.operations["replay"] += 1
        as_recorded = torch.autocast("cpu", enabled=False)
        with torch._C.DisableTorchFunction(), _disable_current_modes(), as_recorded:
            for operation, args, kwargs, outputs in self.recording:
                for old, new in zip(outputs, tensors_in(run(operation, args, kwargs)), strict=True):
                    old.copy_(new)

    def pool(self):
        return 0, 1


@contextmanager
def capturing(graph, *args, **kwargs):
    graph.gpu.recording = graph.recording
    try:
        yield
    finally:
        graph.gpu.recording = None


def _nothing(*args, **kwargs):
    return None


def _no_context(*args, **kwargs):
    return nullcontext()


def install(gpu, patch):
    card = gpu.card
    stand_ins = {
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_name": lambda device=None: card.name,
        "get_device_capability": lambda device=None: card.capability,
        "get_device_properties": lambda device=None: card,
        "mem_get_info": lambda device=None: (card.total_memory, card.total_memory),
        "memory_reserved": lambda device=None: 0,
        "memory_allocated": lambda device=None: 0,
        "max_memory_reserved": lambda device=None: 0,
        "synchronize": gpu.check_alive,
        "Stream": lambda device=None: SimpleNamespace(synchronize=_nothing),
        "stream": _no_context,
        "device": _no_context,
        "CUDAGraph": partial(Graph, gpu),
        "graph": capturing,
        "is_current_stream_capturing": lambda: gpu.recording is not None,
        "get_sync_debug_mode": lambda: gpu.sync_debug_mode,
        "set_sync_debug_mode": partial(setattr, gpu, "sync_debug_mode"),
    }
    for name, stand_in in stand_ins.items():
        patch.setattr(torch.cuda, name, stand_in)
    patch.setattr(torch.accelerator, "synchronize", _nothing)
    patch.setattr(torch._C, "_cuda_clearCublasWorkspaces", _nothing, raising=False)
    _use_the_cpus_autocast(patch)

    # Gradient checkpointing would compare a device that it read inside `Calls` with one outside.
    checks = checkpoint._allowed_determinism_checks_to_fns
    patch.setitem(checks, "default", lambda x: {"shape": x.shape, "dtype": x.dtype})

    run_backward = torch.autograd._engine_run_backward

    def backward_with_devices(*args, **kwargs):
        with Calls(gpu):  # which torch leaves for as long as it handles `backward`
            return run_backward(*args, **kwargs)

    patch.setattr(torch.autograd, "_engine_run_backward", backward_with_devices)


def _use_the_cpus_autocast(patch):
    def real(kind):
        return "cpu" if kind == "cuda" else kind

    start = torch.autocast.__init__
    is_enabled, get_dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
    patch.setattr(
        torch.autocast,
        "__init__",
        lambda self, device_type, *args, **kwargs: start(self, real(device_type), *args, **kwargs),
    )
    patch.setattr(torch, "is_autocast_enabled", lambda kind="cuda": is_enabled(real(kind)))
    patch.setattr(torch, "get_autocast_dtype", lambda kind: get_dtype(real(kind)))
