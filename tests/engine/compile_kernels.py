"""Compiles every Triton kernel for a GPU architecture, with no GPU, and prints what it takes.

It is a process of its own, as the other tests import the kernels for Triton's interpreter.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from trierl.engine import fused_attention, triton_kernels, triton_launch
from trierl.engine.attention import AttentionSpec
from trierl.engine.fused_draw import fused_draw
from trierl.engine.fused_logprobs import FusedScorer

ARCHITECTURE, SHARED_BYTES = map(int, sys.argv[1:])
CASES = [  # head size, type, window, softcap
    (64, torch.bfloat16, None, None),
    (80, torch.bfloat16, 9, None),
    (256, torch.bfloat16, 9, 30.0),
    (16, torch.float32, None, None),
]
if ARCHITECTURE == 89:  # the blocks of sm_80, of which these are the largest, in less memory
    CASES = CASES[1:3]
if ARCHITECTURE == 75:
    CASES = [(128, torch.float16, 9, 30.0), (128, torch.float32, None, None)]
found = {}


def compile_launch(name, grid, *args, **options):
    """All of a launch but the run, so the types and options are those that the product passes."""
    compiled = getattr(triton_kernels, name).warmup(*args, grid=grid, **options)
    assert compiled.asm["cubin"]
    facts = {"shared": compiled.metadata.shared, "tensor_cores": "mma" in compiled.asm["ptx"]}
    found[f"{name} {options.get('D')} {args[0].dtype}"] = facts


no_gpu = SimpleNamespace(
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
    get_current_target=lambda: GPUTarget("cuda", ARCHITECTURE, 32),
)
triton.runtime.driver.set_active(no_gpu)
triton_launch.launch = compile_launch
gpu, block_size = torch.device("cuda"), fused_attention.block_size
fused_attention.block_size = lambda size, dtype, device: block_size(size, dtype, gpu)
torch.cuda.get_device_capability = lambda device: divmod(ARCHITECTURE, 10)
torch.cuda.get_device_properties = lambda device: SimpleNamespace(
    shared_memory_per_block_optin=SHARED_BYTES
)
for size, dtype, window, softcap in CASES:
    spec = AttentionSpec(14, 2, size, size, 0.1, window, softcap)
    states = [torch.zeros(3, heads, size, dtype=dtype, requires_grad=True) for heads in (14, 2, 2)]
    trie = fused_attention.Trie(*[torch.arange(3).numpy()] * 3, [])
    layout = fused_attention.fused_trie_layout(trie, [spec], dtype, torch.device("cpu"))
    layout.attend(spec, *states).sum().backward()
    decoding = fused_attention.FusedDecodeLayout(torch.zeros(3, 256).int(), torch.zeros(3).long())
    sinks = [torch.zeros(14)] * (size == 80)
    decoding.attend(spec, *(x.detach() for x in states), torch.zeros(2).long(), *sinks)
fused_draw(torch.zeros(1, 151_936), torch.zeros(1), 1.0, None)
scorer = FusedScorer(torch.zeros(1).long(), torch.zeros(1).long(), 1.0, None, True)
scorer.slopes(torch.zeros(1, 151_936), scorer.scores(torch.zeros(1, 151_936)), torch.float16)
print(json.dumps(found))
