"""CUDA graphs: work of a fixed shape is recorded once, and then replayed in one launch.

A small model's kernels take less time than Python takes to launch them. Each recording is compared
with the eager work before it is used. If one fails, the model goes on without any, with a warning.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from trierl.core.errors import is_out_of_memory, summarize, warn

T = TypeVar("T")
TOLERANCE = 0.02  # relative; the same kernels run, but some of them add in no fixed order


class Switch:
    """On until a recording fails."""

    def __init__(self, is_on: bool) -> None:
        self.is_on = is_on

    @contextmanager
    def trying(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            self.is_on = False
            warn(f"this model runs without CUDA graphs, and so more slowly: {summarize(error)}")


class Graphs:
    """Whether one model's work is replayed, and what is kept for that between calls."""

    def __init__(self, is_on: bool) -> None:
        self.switch = Switch(is_on)  # apart, so that what is kept need not refer back to this
        self._kept: dict[Any, Any] = {}
        self._weights: list[tuple[int, bool]] = []

    def kept(self, model: PreTrainedModel) -> dict[Any, Any]:
        """A graph holds the weights' addresses, so all is forgotten if they have moved."""
        weights = [(weight.data_ptr(), weight.requires_grad) for weight in model.parameters()]
        if weights != self._weights:
            self._kept, self._weights = {}, weights
        return self._kept

    def forget(self) -> None:
        self._kept.clear()


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _no_cached_casts() -> Iterator[None]:
    """A cast of a weight from outside the graph would be replayed with its old values."""
    before = torch.is_autocast_cache_enabled()
    torch.clear_autocast_cache()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


def rehearse(work: Callable[[], T], device: torch.device) -> T:
    """Run `work` eagerly, on the stream that will record it. It raises if it waits for the GPU."""
    stream, before = _stream(device), torch.cuda.get_sync_debug_mode()
    torch.cuda.synchronize(device)
    with warnings.catch_warnings(), torch.cuda.stream(stream), _no_cached_casts():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            return work()
        finally:
            torch.cuda.set_sync_debug_mode(before)
            stream.synchronize()


def record(work: Callable[[], T], device: torch.device, pool: Any = None) -> tuple[Any, T]:
    """The graph, and the tensors that its replays will fill. Nothing runs yet."""
    graph = torch.cuda.CUDAGraph()
    # Other threads, such as NCCL's, may go on using the GPU meanwhile.
    capturing = torch.cuda.graph(graph, pool, _stream(device), capture_error_mode="thread_local")
    # As torch.compile does: a cuBLAS workspace from outside the graph's pool may be freed under it.
    torch._C._cuda_clearCublasWorkspaces()
    try:
        with torch.cuda.device(device), _no_cached_casts(), capturing:
            return graph, work()
    finally:
        torch._C._cuda_clearCublasWorkspaces()


def check_replay(replayed: Sequence[Tensor], eager: Sequence[Tensor]) -> None:
    for ours, theirs in zip(replayed, eager, strict=True):
        if (ours.float() - theirs.float()).norm().nan_to_num(torch.inf) > (
            TOLERANCE * theirs.float().norm()
        ):
            raise RuntimeError("a replay differs from the eager result")


def round_up(count: int, least: int = 1) -> int:
    """To 1, 2, 3, 4, 6, 8, 12 and so on, so that few shapes need a graph."""
    count = max(count, least)
    step = 1 << max(0, count.bit_length() - 2)
    return -(-count // step) * step
