"""Which fused parts are in use. Each is compared with the plain path, and dropped if it fails."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec

import torch
from torch import Tensor

from trierl.core.errors import UserError, is_out_of_memory, summarize, warn
from trierl.core.trie import build_trie
from trierl.engine.attention import AttentionSpec, Layout, softcapped
from trierl.engine.cpu_linear import has_bf16
from trierl.engine.draws import draw
from trierl.engine.faults import GPUFault, check_gpu_survived
from trierl.engine.fused_attention import (
    SPLIT_KEYS,
    FusedDecodeLayout,
    cache_addresses,
    fused_trie_layout,
)
from trierl.engine.fused_draw import BLOCK, GREEDY, fused_draw
from trierl.engine.fused_logprobs import FusedScorer
from trierl.engine.kv_cache import LayerCache
from trierl.engine.logprobs import PlainScorer
from trierl.engine.paged_attention import GatherLayout
from trierl.engine.precision import is_before_ampere, product_dtype
from trierl.engine.sampler import SamplingParams
from trierl.engine.trie_attention import trie_layout

MODES = ("auto", "fused", "plain")
DECODE, TRIE = "fused decode attention", "fused trie attention"
DRAW, LOGPROBS = "fused token draws", "fused log-probs"
COMPILE, GRAPHS = "compiled layers", "CUDA graphs"
CPU_COMPILE = "compiled training layers"
# Compiling takes a CPU half a minute, and saves a tenth of an update. So short runs go without.
UPDATES_BEFORE_COMPILING = 50


class Kernels:
    """A policy and its copies share one, so a part that fails is reported once."""

    def __init__(
        self, *parts: str, device: torch.device | None = None, later: Sequence[str] = ()
    ) -> None:
        self.parts = list(parts)
        self._later = later  # the parts that only a long run repays
        self._device = device or torch.device("cpu")

    def __contains__(self, part: str) -> bool:
        return part in self.parts

    def count_updates(self, updates: int) -> None:
        """By the run's updates so far, and not by the clock, so that a resume computes the same."""
        if updates >= UPDATES_BEFORE_COMPILING:
            self.parts += self._later
            self._later = ()

    @contextmanager
    def trying(self, part: str, *kinds: type[Exception]) -> Iterator[None]:
        """Drop `part` on an error of these kinds, or of any: compilers each have their own."""
        caught = kinds or (Exception,)
        try:
            yield
        except caught as error:
            if is_out_of_memory(error) or isinstance(error, GPUFault):
                raise
            check_gpu_survived(self._device, part)
            self.parts.remove(part)
            warn(f"going on without {part}, and so more slowly: {summarize(error)}")


def choose_kernels(
    mode: str,
    cuda_graphs: bool,
    specs: Sequence[AttentionSpec],
    dtype: torch.dtype,
    device: torch.device,
) -> Kernels:
    """The kernels are checked here. Compiled layers and graphs are checked when they are made."""
    if mode not in MODES:
        raise UserError(f"kernels must be one of {', '.join(MODES)}, and is {mode!r}")
    is_cuda = device.type == "cuda"
    is_bf16_cpu = device.type == "cpu" and dtype == torch.bfloat16
    is_interpreted = mode == "fused" and os.environ.get("TRITON_INTERPRET") == "1"
    if mode != "plain" and specs and is_bf16_cpu and not is_interpreted:
        return _cpu_kernels(mode, specs)
    if mode == "plain" or (mode == "auto" and not (is_cuda and specs)):
        return Kernels()
    obstacle = _obstacle(specs, device)
    if obstacle:
        warn(f"going on with --kernels plain: {obstacle}")
        return Kernels()
    attention = {DECODE: _check_decode, TRIE: _check_trie}
    if dtype != torch.float32 and is_before_ampere(device):
        del attention[TRIE]  # there Triton uses no tensor cores, and SDPA does
    parts = [*attention, DRAW, LOGPROBS]
    if is_cuda:
        parts += [COMPILE, GRAPHS] if cuda_graphs else [COMPILE]
    kernels = Kernels(*parts, device=device)
    for part, check in attention.items():
        with kernels.trying(part), torch.autocast(device.type, enabled=False):
            for spec in {spec._replace(scale=spec.key_size**-0.5) for spec in specs}:
                check(spec, dtype, device)
    with kernels.trying(DRAW):
        _check_draw(device)
    with kernels.trying(LOGPROBS):
        _check_logprobs(dtype, device)
    if DECODE not in kernels:  # these are parts of its step
        kernels.parts = [part for part in kernels.parts if part not in (DRAW, GRAPHS)]
    return kernels


def _cpu_kernels(mode: str, specs: Sequence[AttentionSpec]) -> Kernels:
    """In bf16. Decoding is not compiled, as torch.compile cannot take oneDNN's packed weights."""
    obstacle = None
    if not has_bf16():
        obstacle = "this CPU has no bf16 in hardware"
    elif not all(spec.is_plain for spec in specs):
        obstacle = "a CPU does not compile layers with a softcap or attention sinks"
    elif not shutil.which(os.environ.get("CXX", "g++")):
        obstacle = "compiled layers need a C++ compiler (g++)"
    if not obstacle:
        return Kernels(CPU_COMPILE) if mode == "fused" else Kernels(later=[CPU_COMPILE])
    if mode == "fused":
        warn(f"going on with --kernels plain: {obstacle}")
    return Kernels()


def _obstacle(specs: Sequence[AttentionSpec], device: torch.device) -> str | None:
    if not specs:
        return "the fused kernels do not run padded batches (--packing none)"
    if not find_spec("triton"):
        return "the fused kernels need Triton (pip install triton)"
    if device.type != "cuda" and (device.type, os.environ.get("TRITON_INTERPRET")) != ("cpu", "1"):
        return "the fused kernels need a CUDA GPU, or a CPU and TRITON_INTERPRET=1"
    if any(spec.key_size != spec.value_size for spec in specs):
        return "the fused kernels need keys and values of one size"
    return None


def tolerance_of(dtype: torch.dtype) -> float:
    """The share of a result's norm that computing in `dtype` may explain."""
    return 1e-3 if dtype == torch.float32 else 0.05


def check_close(fused: Tensor, plain: Tensor, dtype: torch.dtype, floor: float = 0.0) -> None:
    """Raise if they differ by more than computing in `dtype` explains, plus `floor`."""
    gap, size = (fused.float() - plain.float()).norm().item(), plain.float().norm().item()
    if not gap <= tolerance_of(dtype) * size + floor:
        raise RuntimeError(f"it is off from the plain path by {gap / (size or 1):.2g} of its norm")


def _random_states(
    spec: AttentionSpec, nodes: int, dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    """Queries, keys and values. The process's random state is left as it was."""
    rng, heads = torch.Generator().manual_seed(nodes), (spec.heads, spec.kv_heads, spec.kv_heads)
    return [torch.randn(nodes, x, spec.key_size, generator=rng).to(device, dtype) for x in heads]


def _sinks(spec: AttentionSpec, device: torch.device) -> list[Tensor]:
    """If the layer has them, sinks that take a fair share of the softmax."""
    return [torch.linspace(1, 4, spec.heads, device=device)] * spec.has_sinks


def _check_decode(spec: AttentionSpec, dtype: torch.dtype, device: torch.device) -> None:
    for width in (SPLIT_KEYS // 2 + 6, 3 * SPLIT_KEYS // 2):  # whole, and in two splits
        _check_decode_at(width, spec, dtype, device)


def _check_decode_at(
    width: int, spec: AttentionSpec, dtype: torch.dtype, device: torch.device
) -> None:
    slots = 2 * width + 1
    table = torch.arange(1, slots, device=device).view(2, width)
    positions = torch.tensor([width - 1, 3], device=device)
    query, key, value = _random_states(spec, 2, dtype, device)
    caches = [LayerCache(*_random_states(spec, slots, dtype, device)[1:]) for _ in range(2)]
    addresses = cache_addresses(caches[:1])[0].to(device)
    inputs, sinks = (spec, query, key, value), _sinks(spec, device)
    fused = FusedDecodeLayout(table.int(), positions).attend(*inputs, addresses, *sinks)
    plain = GatherLayout(table, positions).attend(*inputs, caches[1], *sinks)
    check_close(fused, plain, product_dtype(dtype, device))
    if not all(map(torch.equal, *caches)):
        raise RuntimeError("it stores other keys than the plain path")


def _check_draw(device: torch.device) -> None:
    """Few tokens have any weight, so that rounding does not decide between two of them."""
    rng, params = torch.Generator().manual_seed(0), SamplingParams(1, temperature=0.7)
    logits = (8 * torch.randn(3, 2 * BLOCK + 16, generator=rng)).to(device)
    rows = torch.arange(3, device=device)
    for uniforms, cap in [(torch.tensor([0.1, 0.5, 0.9], device=device), 40.0), (None, None)]:
        shares = torch.full((3,), GREEDY, device=device) if uniforms is None else uniforms
        fused = fused_draw(logits, shares, params.temperature, cap)
        plain = draw(softcapped(logits, cap), rows, params, uniforms)
        if not fused.tokens.equal(plain.tokens):
            raise RuntimeError("it draws other tokens than the plain path")
        check_close(fused.logprobs, plain.logprobs, torch.float32)
        check_close(fused.entropies, plain.entropies, torch.float32)


def _check_logprobs(dtype: torch.dtype, device: torch.device) -> None:
    rng = torch.Generator().manual_seed(0)
    logits = (8 * torch.randn(2, 2 * BLOCK + 16, generator=rng)).to(device)
    upstream = torch.randn(2, 3, generator=rng).to(device)
    rows, targets = (
        torch.tensor([0, 0, 1], device=device),
        torch.tensor([5, BLOCK, 5], device=device),
    )
    fused, plain = (kind(rows, targets, 0.7, 40.0, True) for kind in (FusedScorer, PlainScorer))
    for ours, theirs in zip(fused.scores(logits), plain.scores(logits), strict=True):
        check_close(ours, theirs, torch.float32)
    check_close(fused.slopes(logits, upstream, dtype), plain.slopes(logits, upstream, dtype), dtype)


@torch.enable_grad()
def _check_trie(spec: AttentionSpec, dtype: torch.dtype, device: torch.device) -> None:
    trie = build_trie([(0,) * 30, (0,) * 20 + (1,) * 30, (1,) * 10])
    states = [*_random_states(spec, len(trie), dtype, device), *_sinks(spec, device)]
    query, key, value, *sinks = (x.requires_grad_() for x in states)

    def run(layout: Layout) -> list[Tensor]:
        output = layout.attend(spec, query, key, value, None, *sinks)
        return [output.detach(), *torch.autograd.grad(output, states, query.detach())]

    results = (run(make(trie, [spec], dtype, device)) for make in (fused_trie_layout, trie_layout))
    for fused, plain in zip(*results, strict=True):
        check_close(fused, plain, product_dtype(dtype, device))
