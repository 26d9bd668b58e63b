"""The Triton kernels: on a GPU if there is one, and else in Triton's interpreter."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import trierl
from tests.every_script import train
from tests.helpers import (
    EXACT,
    GRPO,
    ROOT,
    assert_matches_stock,
    assert_same_samples,
    random_samples,
    read_jsonl,
    stopping_policy,
    tiny_model,
    watch_preemptions,
    weights_of,
)
from trierl.core.trie import build_trie
from trierl.engine import fused_attention, kernels, triton_launch
from trierl.engine.attention import AttentionSpec
from trierl.engine.kernels import DECODE, TRIE
from trierl.engine.kv_cache import KVCache, LayerCache
from trierl.engine.paged_attention import GatherLayout
from trierl.engine.precision import is_before_ampere
from trierl.engine.scheduler import Scheduler
from trierl.model.presets import character_tokenizer

pytest.importorskip("triton")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HAS_BF16 = DEVICE.type == "cuda" and not is_before_ampere(DEVICE)  # the interpreter has none
NARROW = torch.bfloat16 if HAS_BF16 else torch.float16


@pytest.fixture(autouse=True)
def without_compiling(monkeypatch):
    """On a GPU, each tiny model would take seconds. test_gpu.py covers compiled layers."""
    monkeypatch.setattr("trierl.engine.layers.COMPILE", "left out")


@pytest.fixture
def unchecked(monkeypatch):
    """The interpreter is slow, and these tests make a stricter check than that at start-up."""
    for name in ("_check_decode", "_check_trie", "_check_draw"):
        monkeypatch.setattr(kernels, name, lambda *args: None)


def random_case(seed):
    """Any five seeds in a row have each head size."""
    rng = np.random.default_rng(seed)
    size, (heads, kv_heads) = [64, 80, 128, 256, 8][seed % 5], [(2, 2), (3, 1), (4, 2)][seed % 3]
    window, softcap = [None, 1, 7, 40][seed % 4], [None, 2.0][seed // 2 % 2]
    spec = AttentionSpec(heads, kv_heads, size, size, size**-0.5, window, softcap)
    dtype, tolerance = (NARROW, 0.06) if seed >= 10 else (torch.float32, 5e-5)
    return rng, spec, dtype, {"atol": tolerance, "rtol": tolerance}


def random_states(spec, nodes, dtype):
    heads = spec.heads, spec.kv_heads, spec.kv_heads
    return [torch.randn(nodes, x, spec.key_size).to(DEVICE, dtype) for x in heads]


def textbook_attention(spec, query, key, value):
    """The oracle: the last len(query) positions of one sequence, in float64."""
    key, value = (
        x.double().repeat_interleave(spec.heads // spec.kv_heads, 1) for x in (key, value)
    )
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) * spec.scale
    scores = spec.softcap * (scores / spec.softcap).tanh() if spec.softcap else scores
    positions = torch.arange(len(key), device=DEVICE)
    distances = positions[-len(query) :, None] - positions
    hidden = (distances < 0) | (distances >= (spec.window or len(key)))
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(2), value)


@pytest.mark.parametrize("seed", range(15))
def test_decode_attention_reads_any_block_table_and_stores_the_new_token(seed):
    rng, spec, dtype, close = random_case(seed)
    width = 100 if seed % 7 % 2 else 300  # whose keys are split in three
    positions = torch.tensor([0, 64, rng.integers(width), width - 1], device=DEVICE)
    table = torch.tensor(1 + rng.permutation(4 * width).reshape(4, width), device=DEVICE)
    table[2, : min(positions[1:3])] = table[1, : min(positions[1:3])]  # a shared prefix
    cache = LayerCache(*random_states(spec, 4 * width + 1, dtype)[1:])
    states = random_states(spec, 4, dtype)
    for row, position in enumerate(positions):
        cache.keys[table[row, position:]] = cache.values[table[row, position:]] = torch.nan
    addresses = fused_attention.cache_addresses([cache])[0].to(DEVICE)
    output = fused_attention.FusedDecodeLayout(table.int(), positions).attend(
        spec, *states, addresses
    )
    for row, position in enumerate(positions):
        keys, values = (x[table[row, : position + 1]] for x in cache)
        assert keys[-1].equal(states[1][row]) and values[-1].equal(states[2][row])
        expected = textbook_attention(spec, states[0][row, None], keys, values)
        torch.testing.assert_close(output[row].double(), expected[0], **close)


@pytest.mark.parametrize("sink", [2.0, 200.0])
def test_decode_attention_in_splits_counts_a_sink_once(sink):
    spec = AttentionSpec(2, 1, 16, 16, 0.25, None, None, has_sinks=True)
    table = torch.arange(1, 601, device=DEVICE).view(2, 300)
    positions, sinks = torch.tensor([299, 5], device=DEVICE), torch.tensor([sink, 0], device=DEVICE)
    cache = LayerCache(*random_states(spec, 601, torch.float32)[1:])
    states = random_states(spec, 2, torch.float32)
    addresses = fused_attention.cache_addresses([cache])[0].to(DEVICE)
    layout = fused_attention.FusedDecodeLayout(table.int(), positions)
    fused = layout.attend(spec, *states, addresses, sinks)
    plain = GatherLayout(table, positions).attend(spec, *states, cache, sinks)
    torch.testing.assert_close(fused, plain, atol=5e-5, rtol=5e-5)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(15))
def test_trie_attention_has_the_values_and_gradients_of_each_sequence_alone(seed):
    rng, spec, dtype, close = random_case(seed)
    trie = build_trie([x.input_ids for x in random_samples(seed, count=4, longest=50)])
    states = [x.requires_grad_() for x in random_states(spec, len(trie), dtype)]
    expected = torch.zeros(states[0].shape, dtype=torch.float64, device=DEVICE)
    for path in trie.paths:
        expected[path] = textbook_attention(spec, *(x[path].double() for x in states))
    output = fused_attention.fused_trie_layout(trie, [spec], dtype, DEVICE).attend(spec, *states)
    upstream = torch.randn_like(output)
    ours, theirs = (torch.autograd.grad((x * upstream).sum(), states) for x in (output, expected))
    torch.testing.assert_close((output, *ours), (expected.to(dtype), *theirs), **close)

    new = np.sort(rng.choice(len(trie), size=len(trie) // 2, replace=False))  # as in a prefill
    layout = fused_attention.fused_trie_layout(trie, [spec], dtype, DEVICE, new)
    output = layout.attend(spec, states[0][new], *states[1:])
    torch.testing.assert_close(output.double(), expected[new], **close)


def test_trie_attention_skips_the_blocks_of_other_branches():
    trie = build_trie([(0,) * 128 + (i,) * 512 for i in range(1, 33)])
    spec = AttentionSpec(2, 1, 64, 64, 1.0, None, None)
    layout = fused_attention.fused_trie_layout(trie, [spec], torch.bfloat16, torch.device("cpu"))
    assert (layout.block, layout.offsets.diff().max()) == (64, (128 + 512) / 64)


@pytest.mark.slow
@pytest.mark.parametrize("kind", EXACT if DEVICE.type == "cuda" else ["gpt2", "qwen3", "gemma2"])
def test_a_model_on_the_fused_kernels_matches_the_stock_one(kind, unchecked):
    fused, plain = (stopping_policy(kind, device=DEVICE, kernels=x) for x in ("fused", "plain"))
    assert_matches_stock(fused, random_samples(0, count=4))
    prompts, how = (
        ["a shared start", "a shared end"],
        {"max_new_tokens": 4, "samples_per_prompt": 2},
    )
    assert_same_samples(*(trierl.sample(x, prompts, **how) for x in (fused, plain)))
    assert {DECODE, TRIE} <= {*fused.kernels.parts}


def test_preemption_refills_and_turns_on_the_fused_kernels(unchecked, monkeypatch):
    monkeypatch.setattr("trierl.engine.builtin.LOOKAHEAD", 3)
    monkeypatch.setattr("trierl.engine.graphs.MIN_BATCH", 2)
    monkeypatch.setattr(Scheduler, "_usual_length", 1)  # so that it admits too many
    model = tiny_model("mistral", num_hidden_layers=1, num_key_value_heads=1).to(DEVICE)
    fused, plain = (
        trierl.Policy(model, character_tokenizer(), kernels=x) for x in kernels.MODES[1:]
    )
    fused.cache_tokens, cache, preempted = 30, KVCache(), watch_preemptions(monkeypatch)
    params = trierl.SamplingParams(16, stop_token_ids=tuple(range(0, 256, 5)))
    prompts, rng = [(1, 2, 3)] * 6 + [(1, 2, 4)] * 6, np.random.default_rng(0)
    for _ in range(2):
        uniforms = rng.random((len(prompts), 16), "f4").__getitem__
        samples = fused.sampler(cache).generate(prompts, params, uniforms)
        assert_same_samples(samples, plain.sampler().generate(prompts, params, uniforms))
        prompts = [x.prompt_ids + x.completion_ids for x in samples[-3:]]
    assert any(preempted)


@pytest.mark.slow
def test_a_script_on_the_fused_kernels_gives_the_samples_and_weights_of_the_plain(monkeypatch):
    launched, launch = [], triton_launch.launch

    def watched(name, *args, **options):
        launched.append(name)
        launch(name, *args, **options)

    monkeypatch.setattr(triton_launch, "launch", watched)
    flags = f"--device {DEVICE} --precision fp32 --batch_size 2 --max_steps 2 --max_new_tokens 3"
    train(GRPO, flags, "--kernels plain", run="plain")
    assert not launched
    metrics = train(GRPO, flags, "--kernels fused", run="fused")
    used = set(launched) - {"merge_kernel"}  # which only long sequences need
    assert min(launched.count(name) for name in used) > 4 and len(used) == 5
    assert all(line["train/grad_norm"] > 0 and line["train/sampler_gap"] < 1e-5 for line in metrics)
    assert read_jsonl("fused/samples.jsonl") == read_jsonl("plain/samples.jsonl")
    start, fused, plain = (
        torch.cat([x.flatten() for x in weights_of(folder).values()])
        for folder in ("model", "fused/final", "plain/final")
    )
    assert (fused - plain).norm() < 0.01 * (plain - start).norm()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["raises", "differs"])
@pytest.mark.parametrize("kernel", ["decode_kernel", "trie_backward_kernel"])
def test_a_kernel_that_fails_its_check_is_dropped_in_one_line(kernel, fault, monkeypatch, capsys):
    launch = triton_launch.launch

    def faulty(name, grid, *args, **options):
        if name == kernel and fault == "raises":
            raise RuntimeError("Failed to find C compiler\nand so on")
        scaled = [1.1 * x if name == kernel and isinstance(x, float) else x for x in args]
        launch(name, grid, *scaled, **options)

    monkeypatch.setattr(triton_launch, "launch", faulty)
    model = tiny_model("llama", num_attention_heads=2, num_key_value_heads=1).to(DEVICE)
    fused, plain = (
        trierl.Policy(model, character_tokenizer(), kernels=x) for x in kernels.MODES[1:]
    )
    dropped, kept = (DECODE, TRIE) if kernel == "decode_kernel" else (TRIE, DECODE)
    assert (dropped in fused.kernels, kept in fused.kernels) == (False, True)
    assert_same_samples(*(trierl.sample(x, ["ab"], max_new_tokens=3) for x in (fused, plain)))
    assert_matches_stock(fused, random_samples(0, count=2))
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"warning: going on without {dropped}")
    assert ("C compiler" if fault == "raises" else "off from the plain path") in line


@pytest.mark.parametrize("missing", ["Triton", "TRITON_INTERPRET"])
def test_fused_kernels_that_cannot_run_here_say_so(missing, monkeypatch, capsys):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    if missing == "Triton":
        monkeypatch.setattr(kernels, "find_spec", lambda name: None)
    assert stopping_policy(kernels="fused").kernels.parts == []
    (line,) = capsys.readouterr().err.splitlines()
    assert missing in line


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "kilobytes", "cases"), [(75, 64, 2), (80, 99, 4), (89, 99, 2), (90, 227, 4)]
)
def test_every_kernel_compiles_for_a_gpu(architecture, kilobytes, cases, tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    words = [
        sys.executable,
        ROOT / "tests/engine/compile_kernels.py",
        str(architecture),
        str(kilobytes * 1024),
    ]
    found = json.loads(subprocess.check_output(words, env={**environment, "PYTHONPATH": str(ROOT)}))
    assert len(found) == 4 * cases + 2 - (architecture == 75)  # its two cases merge alike
    assert max(kernel["shared"] for kernel in found.values()) <= kilobytes * 1024
    # Should Triton use a T4's tensor cores again, its kernel may be the better way to train there.
    assert any(kernel["tensor_cores"] for kernel in found.values()) == (architecture >= 80)
