import platform
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, Operations, assert_matches_stock, stock_logprobs, tiny_model

import trierl
from trierl.engine import cpu_linear
from trierl.model import lora
from trierl.model.presets import character_tokenizer


@pytest.mark.skipif(not cpu_linear.IS_AVAILABLE, reason="it applies to x86 alone")
@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("adapter", [False, True])
def test_large_layers_through_onednn_match_the_stock_model(adapter, recomputes):
    sizes = {"intermediate_size": 2048, "vocab_size": 2048, "initializer_range": 0.05}
    model = tiny_model("llama", mlp_bias=True, **sizes)
    torch.nn.init.normal_(model.model.layers[0].mlp.up_proj.bias, std=0.1)
    policy = trierl.Policy(model, character_tokenizer(), gradient_checkpointing=recomputes)
    if adapter:
        lora.add_lora(model, 2, 4, [], 0)
    with Operations() as operations:
        drawn = trierl.sample(policy.frozen_copy(), ["ab"], max_new_tokens=5, samples_per_prompt=3)
        assert_matches_stock(policy, drawn)
    assert "_linear_pointwise" in operations.names
    for sample in drawn:
        assert sample.logprobs == pytest.approx(stock_logprobs(model, sample).tolist(), abs=2e-5)


PAGE_FAULTS = """
import resource, runpy, torch
runpy.run_path({!r})["keep_freed_memory"]()
def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    torch.ones(2**24)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
print(faults(), min(faults() for _ in range(20)))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it applies to glibc alone")
@pytest.mark.parametrize("own_setting", [False, True])
def test_freed_memory_is_used_again_unless_the_allocator_is_tuned(own_setting, monkeypatch):
    if own_setting:
        monkeypatch.setenv("MALLOC_ARENA_MAX", "2")
    code = PAGE_FAULTS.format(str(ROOT / "trierl/model/cpu.py"))
    first, later = map(int, subprocess.check_output([sys.executable, "-c", code]).split())
    assert (later < first / 20) != own_setting
