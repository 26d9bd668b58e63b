"""The inputs of a fused decoding step, kept at fixed addresses, and CUDA graphs of that step.

A small model's kernels take less time than Python takes to launch them. A graph launches them all
at once.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from trierl.core.errors import is_out_of_memory
from trierl.engine.draws import Drawn
from trierl.engine.faults import gpu_fault
from trierl.engine.fused_attention import FusedDecodeLayout, cache_addresses
from trierl.engine.fused_draw import GREEDY, fused_draw
from trierl.engine.hybrid.layouts import StepLayout
from trierl.engine.hybrid.state_manager import EMPTY, SPARE
from trierl.engine.kernels import GRAPHS, Kernels, check_close
from trierl.engine.kv_cache import KVCache
from trierl.engine.logprobs import OutputLayer
from trierl.engine.precision import product_dtype
from trierl.engine.scheduler import Decode

MIN_BATCH = 8
Forward = Callable[..., Tensor]  # `ModelRunner.forward`
Step = Callable[[], list[Tensor]]


def padded_size(count: int) -> int:
    """A power of two, so that few sizes need a graph."""
    return max(MIN_BATCH, 1 << (count - 1).bit_length())


class DecodeGraphs:
    """A batch is padded with rows that sit at position 0 of slot 0."""

    def __init__(self, kernels: Kernels, device: torch.device) -> None:
        self._kernels, self._device = kernels, device
        self._allocate(0, 0, 0)
        self._weights: list[int] = []
        self._dtype: torch.dtype | None = None
        self._pools: list[tuple[int, int]] = []  # the address and length of each pool of states

    def _allocate(self, rows: int, width: int, layers: int) -> None:
        self._graphs: dict[tuple, tuple[Any, list[Tensor]]] = {}  # each with its outputs
        self._pool = None
        with self._device:
            self._tokens, self._positions = (torch.zeros(rows, dtype=torch.long) for _ in range(2))
            self._sources, self._targets = (torch.zeros(rows, dtype=torch.long) for _ in range(2))
            self._rotary_shifts = torch.zeros(rows, dtype=torch.long)
            self._block_table = torch.zeros(rows, width, dtype=torch.int32)
            self._uniforms = torch.zeros(rows, dtype=torch.float32)
            self._addresses = torch.zeros(layers, 2, dtype=torch.long)

    def prepare(
        self, rows: int, width: int, kv_cache: KVCache, weights: list[int], dtype: torch.dtype
    ) -> None:
        """Get ready for batches up to this size. A graph holds the addresses in `weights`.

        It holds those of a hybrid model's states too, so it does not outlive them.
        """
        pools = [(x.data_ptr(), len(x)) for layer in kv_cache.state_pools.values() for x in layer]
        has_moved = (weights, dtype, pools) != (self._weights, self._dtype, self._pools)
        most_rows, widest = self._block_table.shape
        if rows > most_rows or width > widest or has_moved:
            sizes = padded_size(max(rows, most_rows)), padded_size(max(width, widest))
            self._allocate(*sizes, len(kv_cache.layers))
            self._weights, self._dtype, self._pools = weights, dtype, pools
        self._addresses.copy_(cache_addresses(kv_cache.layers))

    def load(self, batch: Decode) -> None:
        rows, width = batch.block_table.shape
        self._block_table[:rows, :width] = torch.from_numpy(batch.block_table).int()
        self._block_table[rows:, 0] = 0
        self._positions.zero_()[:rows] = torch.from_numpy(batch.positions)
        self._rotary_shifts.zero_()[:rows] = torch.as_tensor(batch.rotary_shifts)
        if batch.state_slots is not None:
            self._sources.fill_(EMPTY)[:rows] = torch.from_numpy(batch.state_slots[0])
            self._targets.fill_(SPARE)[:rows] = torch.from_numpy(batch.state_slots[1])

    def step(self, forward: Forward, tokens: Tensor, dtype: torch.dtype) -> Tensor:
        """Run one token of each loaded row. The hidden states hold until the next step."""
        return self._step(forward, tokens, dtype, None, lambda hidden: [])[0]

    def step_and_draw(
        self,
        forward: Forward,
        tokens: Tensor,
        head: OutputLayer,
        temperature: float,
        uniforms: Tensor | None,
    ) -> Drawn:
        """`step`, and in the same graph the output layer and the next token's draw."""
        self._uniforms[: len(tokens)] = GREEDY if uniforms is None else uniforms

        def draw(hidden: Tensor) -> Sequence[Tensor]:
            shares = self._uniforms[: len(hidden)]
            return fused_draw(head.linear(hidden), shares, temperature, head.softcap)

        if head.weight.data_ptr() in self._weights:
            _, *drawn = self._step(forward, tokens, head.weight.dtype, temperature, draw)
            return Drawn(*(x.clone() for x in drawn))
        # It is a cast that is made for each call, so a graph would read freed memory.
        return Drawn(*draw(self.step(forward, tokens, head.weight.dtype)))

    def _step(
        self,
        forward: Forward,
        tokens: Tensor,
        dtype: torch.dtype,
        temperature: float | None,  # that `finish` draws at
        finish: Callable[[Tensor], Sequence[Tensor]],
    ) -> list[Tensor]:
        """The hidden states, and then what `finish` makes of them."""
        rows, size = len(tokens), padded_size(len(tokens))
        self._tokens[:rows] = tokens

        def run() -> list[Tensor]:
            # No views, as torch.compile would guard on the shape of a view's base.
            positions = self._positions[:size].clone()
            layout = FusedDecodeLayout(self._block_table[:size].detach(), positions)
            states = StepLayout(self._sources[:size], self._targets[:size]) if self._pools else None
            rotary = positions + self._rotary_shifts[:size]
            hidden = forward(self._tokens[:size], rotary, layout, self._addresses, states=states)
            return [hidden, *finish(hidden)]

        key = size, temperature
        if GRAPHS in self._kernels and key not in self._graphs:
            with self._kernels.trying(GRAPHS), self._storing_no_state():
                self._graphs[key] = self._capture(run, rows, dtype)
        if key in self._graphs:
            graph, outputs = self._graphs[key]
            graph.replay()
        else:
            outputs = run()
        self._positions[:rows] += 1
        if self._pools:
            self._sources[:rows] = self._targets[:rows]
        return [output[:rows] for output in outputs]

    @contextmanager
    def _storing_no_state(self) -> Iterator[None]:
        """A capture runs its step several times, and each would advance a hybrid model's states."""
        targets = self._targets.clone()
        self._targets.fill_(SPARE)
        try:
            yield
        finally:
            self._targets.copy_(targets)

    def _capture(self, run: Step, rows: int, dtype: torch.dtype) -> tuple[Any, list[Tensor]]:
        """Running a step again only stores the same keys again."""
        with _no_cached_casts():
            eager = run()  # compiles, which waits for the GPU
            warm_up(run, self._device)
            graph, outputs = capture(run, self._device, self._pool)
        graph.replay()
        dtype = product_dtype(dtype, self._device)
        check_close(outputs[0][:rows], eager[0][:rows], dtype)
        if len(outputs) > 1:  # by entropy, as rounding may change a token
            ours, plain = (Drawn(*x[1:]).entropies[:rows] for x in (outputs, eager))
            check_close(ours, plain, dtype, floor=1e-4)
        self._pool = graph.pool()
        return graph, outputs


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


def warm_up(run: Step, device: torch.device) -> None:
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


def capture(run: Step, device: torch.device, pool: Any) -> tuple[Any, list[Tensor]]:
    """The graph, and the tensors that its replays will fill. Nothing runs yet."""
    graph = torch.cuda.CUDAGraph()
    # Other threads, such as NCCL's, may go on using the GPU meanwhile.
    capturing = torch.cuda.graph(graph, pool, _stream(device), capture_error_mode="thread_local")
    # As torch.compile does: a cuBLAS workspace from outside the graph's pool may be freed under it.
    torch._C._cuda_clearCublasWorkspaces()
    try:
        with torch.cuda.device(device), capturing:
            return graph, run()
    except Exception as error:
        if is_out_of_memory(error):  # torch has refused an allocation, and the capture ended well
            raise
        # torch may be left with the capture's stream, memory pool and random state in force.
        raise gpu_fault("the capture of a CUDA graph failed", error) from error
    finally:
        torch._C._cuda_clearCublasWorkspaces()
