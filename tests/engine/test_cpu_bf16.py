"""A CPU's paths in bf16, each against the plain path in fp32."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import trierl
from tests.engine.test_cpu import needs_bf16, relative_error, save_model_for_bf16
from tests.helpers import (
    GRPO,
    Operations,
    assert_same_run,
    fixed_policy,
    packed_logprobs,
    random_samples,
    run_script,
    stock_logprobs,
    tiny_model,
    values_and_gradient,
)
from tests.vision_models import picture, save_vision_model
from trierl.chat.messages import Chat
from trierl.core.image_store import add_image
from trierl.core.trie import build_trie
from trierl.engine import bag_attention, cpu_logits, kernels, layers
from trierl.engine.attention import AttentionSpec, TwoWay
from trierl.engine.bag_attention import BagLayout, similar_widths
from trierl.engine.cpu_linear import CACHED_KERNELS
from trierl.engine.kernels import CPU_COMPILE
from trierl.engine.kv_cache import KVCache, LayerCache
from trierl.engine.logprobs import OutputLayer
from trierl.engine.paged_attention import GatherLayout
from trierl.engine.product_attention import product_layout
from trierl.engine.trie_attention import trie_layout
from trierl.model import lora
from trierl.model.presets import character_tokenizer

CPU = torch.device("cpu")
SPECS = [
    AttentionSpec(9, 3, 64, 64, 0.125, None, None),
    AttentionSpec(4, 4, 8, 8, 0.3, 40, None),
    AttentionSpec(2, 1, 24, 16, 0.2, 5, None),
]


@pytest.fixture(autouse=True)
def without_triton(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


def random_states(spec, count, offset=0.0):
    """An offset makes scores large, as the biases of Qwen2.5's first layer do."""
    query = torch.randn(count, spec.heads, spec.key_size)
    key = torch.randn(count, spec.kv_heads, spec.key_size)
    if offset:
        query[..., 0] = key[..., 0] = offset
    return [x.bfloat16() for x in (query, key, torch.randn(count, spec.kv_heads, spec.value_size))]


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize(("sequences", "offset"), [(1, 0), (12, 0), (12, 100)])
@pytest.mark.parametrize("splits", [False, True])
def test_decoding_matches_gathered_attention(spec, sequences, offset, splits, monkeypatch):
    monkeypatch.setattr(bag_attention, "SPLIT_COST", 0 if splits else 10**9)
    torch.manual_seed(0)
    rng, width = np.random.default_rng(0), 150
    table = rng.permutation(sequences * width).reshape(sequences, width)
    positions = rng.integers(width, size=sequences)
    _, *cached = random_states(spec, table.size, offset)
    for states in cached:
        states[table[np.arange(width) >= positions[:, None]]] = torch.nan  # never written
    new, exact_cache = random_states(spec, sequences, offset), [x.float() for x in cached]

    ours = BagLayout(table, positions).attend(spec, *new, LayerCache(*cached))
    plain = GatherLayout(torch.from_numpy(table), torch.from_numpy(positions))
    exact = plain.attend(spec, *(x.float() for x in new), LayerCache(*exact_cache))
    assert max(map(relative_error, ours, exact)) < 0.02
    stored = [x.float() for x in cached]
    torch.testing.assert_close(stored, exact_cache, rtol=0, atol=0, equal_nan=True)


def test_short_sequences_are_not_padded_to_a_long_one():
    def parts(widths, most=10**9):
        return [part.tolist() for part in similar_widths(np.array(widths), most)]

    assert parts([32, 4096, 64, 32]) == [[1], [0, 2, 3]]
    assert parts([96, 128, 96]) == [[0, 1, 2]]
    assert parts([96, 128, 96], most=256) == [[0, 1], [2]]
    assert parts([96, 128], most=1) == [[1], [0]]


def attention_and_gradients(layout, spec, states, dtype):
    states = [x.to(dtype).requires_grad_() for x in map(torch.Tensor.detach, states)]
    output = layout.attend(spec, *states, None)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return output.detach(), *torch.autograd.grad(output, states, upstream.bfloat16().to(dtype))


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("longest", [3, 30, 200])
@pytest.mark.parametrize("how", ["whole", "cached", "two_way", "two_way_in_windows"])
def test_trie_attention_matches_sdpa_in_values_and_gradients(spec, longest, how, monkeypatch):
    monkeypatch.setattr("trierl.engine.product_attention.KEPT_WIDTH", 128)  # some blocks are wider
    torch.manual_seed(0)
    trie = build_trie([x.input_ids for x in random_samples(longest, count=10, longest=longest)])
    query, key, value = random_states(spec, len(trie))
    new = two_way = None
    if how == "cached":
        new = np.flatnonzero(trie.positions >= longest // 3)
        query = query[new]
    elif how != "whole":
        last, run = np.arange(len(trie)), max(trie.paths, key=len)
        run = run[: np.count_nonzero(run == run[0] + np.arange(len(run)))]  # until its first jump
        last[run] = run[-1]
        two_way = TwoWay(last, only_in_windows=how == "two_way_in_windows")
    states = query, key, value
    fast = product_layout(trie, [spec], new, two_way)
    plain = trie_layout(trie, [spec], torch.float32, CPU, new, two_way)
    ours = attention_and_gradients(fast, spec, states, torch.bfloat16)
    exact = attention_and_gradients(plain, spec, states, torch.float32)
    assert max(map(relative_error, ours, exact)) < 0.02


def test_trie_attention_does_not_round_large_scores():
    torch.manual_seed(0)
    spec, trie = SPECS[0], build_trie([(0,) * 100, (0,) * 40 + (1,) * 60])
    states = random_states(spec, len(trie), offset=100)
    fast, plain = product_layout(trie, [spec]), trie_layout(trie, [spec], torch.float32, CPU)
    output, _, *of_cached = attention_and_gradients(fast, spec, states, torch.bfloat16)
    exact, _, *exact_of_cached = attention_and_gradients(plain, spec, states, torch.float32)
    assert max(map(relative_error, [output, *of_cached], [exact, *exact_of_cached])) < 0.02


@needs_bf16
@pytest.mark.parametrize("vocabulary", [8192, 8192 + 37])
@pytest.mark.parametrize("is_packed", [False, True])
def test_the_largest_logits_are_exact_and_the_rest_are_near(vocabulary, is_packed):
    torch.manual_seed(0)
    hidden, weight = torch.randn(5, 32), torch.randn(vocabulary, 32) / 2
    hidden[:, 0], weight[:, 0] = 1, -100  # as GPT-2's are: bf16 steps by 0.5 there
    weight[-1, 1:] = hidden[0, 1:] / 2  # the last token is a row's likeliest
    head = OutputLayer(weight, None, None, narrow=weight.bfloat16())
    ours, exact = (head.packed() if is_packed else head).logits(hidden), hidden @ weight.T
    largest = exact.topk(cpu_logits.EXACT_TOKENS // 2)
    assert largest.indices[0, 0] == vocabulary - 1
    torch.testing.assert_close(ours.gather(1, largest.indices), largest.values, atol=1e-4, rtol=0)
    assert (ours - exact).abs().mean() < 0.03


@needs_bf16
def test_a_large_vocabulary_does_not_round_large_logits():
    policy = fixed_policy({1: -100.0, 9000: -100.2}, vocab_size=9001, precision="bf16")
    drawn = trierl.sample(policy, ["a"], max_new_tokens=1, samples_per_prompt=16)
    assert {x.completion_ids for x in drawn} == {(1,), (9000,)}
    exact = torch.cat([stock_logprobs(policy.model, x) for x in drawn])
    assert [x.logprobs[0] for x in drawn] == pytest.approx(exact.tolist(), abs=1e-4)
    torch.testing.assert_close(packed_logprobs(policy, drawn), exact, atol=1e-4, rtol=0)


def bf16_policy(kind="llama", adapter=False, **options):
    model = tiny_model(kind, initializer_range=0.05, vocab_size=8200)
    policy = trierl.Policy(model, character_tokenizer(), precision="bf16", **options)
    if adapter:
        lora.add_lora(model, 2, 4, [], 0)
        for weight in lora.adapter_weights(model).values():
            weight.normal_(std=0.1)
    return policy


def assert_near_stock(policy, samples, tolerance=0.02):
    stock = torch.cat([stock_logprobs(policy.model, x) for x in samples])
    exact, exact_gradient = values_and_gradient(policy, stock)
    logprobs, gradient = values_and_gradient(policy, packed_logprobs(policy, samples))
    torch.testing.assert_close(logprobs, exact, atol=tolerance, rtol=0)
    assert relative_error(gradient, exact_gradient) < 0.03
    return exact


@pytest.mark.parametrize(
    ("kind", "by_products"),
    [
        *((kind, True) for kind in ("gpt2", "mistral", "gemma3_text", "lfm2", "qwen3_5_text")),
        *((kind, False) for kind in ("gemma2", "gpt_oss")),  # a softcap, and sinks
    ],
)
def test_a_family_samples_and_trains_as_the_stock_model(kind, by_products):
    policy = bf16_policy(kind, gradient_checkpointing=kind == "mistral")
    with Operations() as operations:
        drawn = trierl.sample(policy, ["ab", "c" * 60], max_new_tokens=10, samples_per_prompt=2)
    assert ("product_attention" in operations.names) == by_products
    assert any("embedding_bag" in name for name in operations.names) == by_products
    sampled = torch.tensor([x for sample in drawn for x in sample.logprobs])
    tolerance = 0.05 if kind == "gpt_oss" else 0.02  # rounding may change a token's experts
    exact = assert_near_stock(policy, drawn, tolerance)
    torch.testing.assert_close(sampled, exact, atol=tolerance, rtol=0)


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("kind", ["qwen2", "gpt2", "lfm2"])
def test_adapters_are_added_inside_their_products(kind, recomputes):
    policy = bf16_policy(kind, adapter=True, gradient_checkpointing=recomputes)
    with Operations() as operations:
        assert_near_stock(policy, random_samples(0, count=6))
    adds = operations.names.count("addmm_")
    assert bool(adds) == (kind != "gpt2")  # whose Conv1D layers stay with peft


def test_a_later_turn_reads_the_cached_one():
    policy, params = bf16_policy(), trierl.SamplingParams(4, stop_token_ids=())
    sampler = policy.sampler(KVCache())
    first = sampler.generate([(1,) * 70, (2, 3)], params)
    for sample in sampler.generate(
        [x.prompt_ids + x.completion_ids + (5, 6) for x in first], params
    ):
        exact = stock_logprobs(policy.model, sample).tolist()
        assert sample.logprobs == pytest.approx(exact, abs=0.02)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_images_sample_and_train_as_in_fp32(family, built_once):
    folder = str(built_once(f"sees-{family}", lambda folder: save_vision_model(family, folder)))
    policy, exact = (trierl.load_policy(folder, precision=x) for x in ("bf16", "fp32"))
    texts = [f"{add_image(picture(number))}What?" for number in range(2)]
    prompts = policy.encode([Chat([{"role": "user", "content": text}]) for text in texts])
    drawn = policy.sampler().generate(prompts, trierl.SamplingParams(5, stop_token_ids=()))
    assert policy.vision.runs_on_trie
    ours, expected = (values_and_gradient(x, packed_logprobs(x, drawn)) for x in (policy, exact))
    sampled = torch.tensor([x for sample in drawn for x in sample.logprobs])
    torch.testing.assert_close((ours[0], sampled), (expected[0], expected[0]), atol=0.05, rtol=0)
    assert relative_error(ours[1], expected[1]) < 0.05


KERNELS_MADE = """
import torch, trierl
weight = torch.ones(256, 256, dtype=torch.bfloat16)
for rows in [*range(32, 432), 431, 32]:
    torch.ones(rows, 256, dtype=torch.bfloat16) @ weight
"""


@needs_bf16
@pytest.mark.slow
def test_the_kernels_of_old_shapes_are_not_kept(monkeypatch):
    for name in CACHED_KERNELS:
        monkeypatch.delenv(name)
    monkeypatch.setenv("ONEDNN_VERBOSE", "profile_create")
    printed = subprocess.check_output([sys.executable, "-c", KERNELS_MADE], text=True)
    assert printed.count("create:cache_miss,cpu,matmul") == 401  # the oldest is made again


# Compiled layers


@pytest.fixture
def counter(monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setattr(layers, "BACKEND", counting := CompileCounterWithBackend("aot_eager"))
    return counting


@needs_bf16
def test_auto_compiles_once_a_run_is_long_and_a_resume_at_once(monkeypatch):
    monkeypatch.setattr(kernels, "UPDATES_BEFORE_COMPILING", 2)
    first, resumed, plain = (
        trierl.Optimizer(bf16_policy(kernels=mode), grad_clip=0, weight_decay=0)
        for mode in ("auto", "auto", "plain")
    )
    for expected in ([], [CPU_COMPILE], [CPU_COMPILE]):
        first.step(0.0)
        plain.step(0.0)
        assert (first.policy.kernels.parts, plain.policy.kernels.parts) == (expected, [])
    resumed.load_state_dict(first.adamw.state_dict())
    assert resumed.policy.kernels.parts == [CPU_COMPILE]


@needs_bf16
def test_with_no_compiler_only_fused_warns(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    for mode in ("auto", "fused"):
        found = bf16_policy(kernels=mode).kernels
        found.count_updates(10**6)
        assert not found.parts
        assert ("need a C++ compiler" in capsys.readouterr().err) == (mode == "fused")


@needs_bf16
@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"kind": "mistral", "adapter": True, "gradient_checkpointing": True}, {"kind": "lfm2"}],
    ids=str,
)
def test_one_graph_trains_any_trie_as_the_stock_model(options, counter):
    policy = bf16_policy(kernels="fused", **options)
    trierl.sample(policy, ["ab"], max_new_tokens=2)
    assert not counter.frame_count
    for longest in (30, 3, 100):
        assert_near_stock(policy, random_samples(longest, count=6, longest=longest))
    assert (policy.kernels.parts, counter.frame_count) == ([CPU_COMPILE], 1)


@needs_bf16
@pytest.mark.slow
def test_a_resume_that_compiles_on_another_batch_is_exact(monkeypatch, capsys):
    monkeypatch.setattr(kernels, "UPDATES_BEFORE_COMPILING", 1)
    flags = save_model_for_bf16(monkeypatch), "--model_name model --lr_schedule constant"
    torch._dynamo.reset()
    layers._announce.cache_clear()
    with torch.compiler.config.patch(force_disable_caches=True):
        run_script(
            GRPO, *flags, "--max_steps 3 --ppo_epochs 1 --eval_interval 1 --output_dir whole"
        )
        run_script(GRPO, *flags, "--max_steps 2 --ppo_epochs 1 --eval_interval 1 --output_dir run")
        torch._dynamo.reset()
        run_script(GRPO, "--resume --max_steps 3 --output_dir run")
    printed = capsys.readouterr().err
    assert "compiling the layers for training" in printed and "going on without" not in printed
    assert_same_run(Path("whole"), Path("run"))
