import platform
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, stock_logprobs, tiny_model

import trierl
from trierl.model.presets import character_tokenizer


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="it applies to MKL alone")
@pytest.mark.parametrize("samples", [3, 200])
def test_a_frozen_copy_keeps_large_layers_column_major_and_follows_the_policy(samples):
    model = tiny_model("llama", intermediate_size=2048, mlp_bias=True, initializer_range=0.05)
    policy = trierl.Policy(model, character_tokenizer())
    frozen = policy.frozen_copy()
    for weight in model.model.layers[0].mlp.up_proj.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    frozen.copy_from(policy)
    drawn = trierl.sample(frozen, ["ab"], max_new_tokens=5, samples_per_prompt=samples)
    assert frozen.model.model.layers[0].mlp.up_proj.weight.stride() == (1, 2048)
    for sample in drawn[:10]:
        expected = stock_logprobs(model, sample).tolist()
        assert sample.logprobs == pytest.approx(expected, abs=2e-5)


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
