"""The inputs of a fused decoding step, kept at fixed addresses, and CUDA graphs of that step.

A small model's kernels take less time than Python takes to launch them. A graph launches them all
at once.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from trierl.engine.fused_attention import FusedDecodeLayout, cache_addresses
from trierl.engine.kernels import GRAPHS, Kernels, check_close
from trierl.engine.kv_cache import KVCache
from trierl.engine.scheduler import Decode

MIN_BATCH = 8
Forward = Callable[[Tensor, Tensor, FusedDecodeLayout, Tensor], Tensor]


def padded_size(count: int) -> int:
    """A power of two, so that few sizes need a graph."""
    return max(MIN_BATCH, 1 << (count - 1).bit_length())


class DecodeGraphs:
    """A batch is padded with rows that sit at position 0 of slot 0."""

    def __init__(self, kernels: Kernels, device: torch.device) -> None:
        self._kernels, self._device = kernels, device
        self._allocate(0, 0, 0)
        self._facts: Any = None

    def _allocate(self, rows: int, width: int, layers: int) -> None:
        self._graphs: dict[int, tuple[Any, Tensor]] = {}  # by batch size, with the output
        self._pool = None
        with self._device:
            self._tokens, self._positions = (torch.zeros(rows, dtype=torch.long) for _ in range(2))
            self._block_table = torch.zeros(rows, width, dtype=torch.int32)
            self._addresses = torch.zeros(layers, 2, dtype=torch.long)

    def prepare(self, rows: int, width: int, kv_cache: KVCache, facts: Any) -> None:
        """Get ready for batches up to this size. Graphs are dropped if `facts` have changed."""
        most_rows, widest = self._block_table.shape
        if rows > most_rows or width > widest or facts != self._facts:
            sizes = padded_size(max(rows, most_rows)), padded_size(max(width, widest))
            self._allocate(*sizes, len(kv_cache.layers))
            self._facts = facts
        self._addresses.copy_(cache_addresses(kv_cache.layers))

    def load(self, batch: Decode) -> None:
        rows, width = batch.block_table.shape
        self._block_table[:rows, :width] = torch.from_numpy(batch.block_table).int()
        self._block_table[rows:, 0] = 0
        self._positions.zero_()[:rows] = torch.from_numpy(batch.positions)

    def step(self, forward: Forward, tokens: Tensor, dtype: torch.dtype) -> Tensor:
        """Run one token of each loaded row. The hidden states hold until the next step."""
        rows, size = len(tokens), padded_size(len(tokens))
        self._tokens[:rows] = tokens

        def run() -> Tensor:
            # No views, as torch.compile would guard on the shape of a view's base.
            positions = self._positions[:size].clone()
            layout = FusedDecodeLayout(self._block_table[:size].detach(), positions)
            return forward(self._tokens[:size], positions, layout, self._addresses)

        if GRAPHS in self._kernels and size not in self._graphs:
            with self._kernels.trying(GRAPHS):
                self._capture(size, run, rows, dtype)
        if size in self._graphs:
            graph, hidden = self._graphs[size]
            graph.replay()
        else:
            hidden = run()
        self._positions[:rows] += 1
        return hidden[:rows]

    def _capture(self, size: int, run: Callable[[], Tensor], rows: int, dtype: torch.dtype) -> None:
        """Running a step again only stores the same keys again."""
        with _no_cached_casts():
            eager = run()  # compiles, which waits for the GPU
            warm_up(run, self._device)
            graph, hidden = capture(run, self._device, self._pool)
        graph.replay()
        check_close(hidden[:rows], eager[:rows], dtype)
        self._graphs[size], self._pool = (graph, hidden), graph.pool()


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


def warm_up(run: Callable[[], Tensor], device: torch.device) -> None:
    """Run on the stream that will capture. It raises if the host waits, as a graph cannot."""
    stream, before = _stream(device), torch.cuda.get_sync_debug_mode()
    torch.cuda.synchronize(device)
    with warnings.catch_warnings(), torch.cuda.stream(stream):
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode(before)
            stream.synchronize()


def capture(run: Callable[[], Tensor], device: torch.device, pool: Any) -> tuple[Any, Tensor]:
    """The graph, and the tensor that its replays will fill. Nothing runs yet."""
    graph = torch.cuda.CUDAGraph()
    # Other threads, such as NCCL's, may go on using the GPU meanwhile.
    capturing = torch.cuda.graph(graph, pool, _stream(device), capture_error_mode="thread_local")
    # As torch.compile does: a cuBLAS workspace from outside the graph's pool may be freed under it.
    torch._C._cuda_clearCublasWorkspaces()
    try:
        with torch.cuda.device(device), capturing:
            return graph, run()
    finally:
        torch._C._cuda_clearCublasWorkspaces()
