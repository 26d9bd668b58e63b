"""Compiles every Triton kernel for a GPU architecture, with no GPU, and prints its shared memory.

It is a process of its own, as the other tests import the kernels for Triton's interpreter.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from trierl.engine import fused_attention, triton_kernels
from trierl.engine.attention import AttentionSpec

CASES = [  # head size, type, window, softcap
    (64, torch.bfloat16, None, None),
    (80, torch.bfloat16, 9, None),
    (256, torch.bfloat16, 9, 30.0),
    (16, torch.float32, None, None),
]
shared = {}


def compile_launch(name, grid, *args, **options):
    """All of a launch but the run, so the types and options are those that the product passes."""
    compiled = getattr(triton_kernels, name).warmup(*args, grid=grid, **options)
    assert compiled.asm["cubin"]
    shared[f"{name} {options['D']}"] = compiled.metadata.shared


no_gpu = SimpleNamespace(
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
    get_current_target=lambda: GPUTarget("cuda", int(sys.argv[1]), 32),
)
triton.runtime.driver.set_active(no_gpu)
fused_attention._launch = compile_launch
for size, dtype, window, softcap in CASES:
    spec = AttentionSpec(14, 2, size, size, 0.1, window, softcap)
    states = [torch.zeros(3, heads, size, dtype=dtype, requires_grad=True) for heads in (14, 2, 2)]
    trie = fused_attention.Trie(*[torch.arange(3).numpy()] * 3, [])
    layout = fused_attention.fused_trie_layout(trie, [spec], dtype, torch.device("cpu"))
    layout.attend(spec, *states).sum().backward()
    decoding = fused_attention.FusedDecodeLayout(torch.zeros(3, 8).int(), torch.zeros(3).long())
    decoding.attend(spec, *(x.detach() for x in states), torch.zeros(2).long())
print(json.dumps(shared))
