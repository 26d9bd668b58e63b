"""Compiles every Triton kernel for a GPU architecture, with no GPU, and prints its shared memory.

It is a process of its own, as the other tests import the kernels for Triton's interpreter.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from trierl.engine import fused_attention, triton_kernels
from trierl.engine.attention import AttentionSpec

TYPES = {torch.bfloat16: "bf16", torch.float32: "fp32", torch.int32: "i32", torch.int64: "i64"}
CASES = [  # head size, type, window, softcap
    (64, torch.bfloat16, None, None),
    (80, torch.bfloat16, 9, None),
    (256, torch.bfloat16, 9, 30.0),
    (16, torch.float32, None, None),
]
shared = {}


def compile_launch(name, grid, *args, num_warps, num_stages, **constants):
    """It stands in for a launch, so the types and options are those that the product passes."""
    kernel = getattr(triton_kernels, name)
    types = [
        f"*{TYPES[x.dtype]}" if torch.is_tensor(x) else "i32" if isinstance(x, int) else "fp32"
        for x in args
    ]
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    aligned = {(i,): [["tt.divisibility", 16]] for i, x in enumerate(args) if torch.is_tensor(x)}
    compiled = triton.compile(
        ASTSource(kernel, signature, constants, aligned),
        target=GPUTarget("cuda", int(sys.argv[1]), 32),
        options={"num_warps": num_warps, "num_stages": num_stages},
    )
    assert compiled.asm["cubin"]
    shared[f"{name} {constants['D']}"] = compiled.metadata.shared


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
