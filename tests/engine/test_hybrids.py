"""Models with convolutions, the delta rule, Mamba-2 or attention sinks, on the fast path."""

import math
import threading
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoConfig, AutoModelForImageTextToText

import trierl
from tests.chat.templates import TOOL_TEMPLATES, chat_tokenizer
from tests.engine.test_decoding import as_on_a_gpu
from tests.every_script import flags_of, train, write_model
from tests.helpers import (
    CUSTOM,
    GRPO,
    LLAMA_SHAPE,
    assert_logits_match_stock,
    assert_matches_stock,
    assert_same_run,
    assert_same_samples,
    packed_logprobs,
    random_samples,
    run_script,
    stock_logprobs,
    tiny_model,
    values_and_gradient,
    watch_preemptions,
    watch_widths,
)
from tests.model.test_shipping import FAMILIES as PUBLISHED
from tests.pretend_gpu import A100, T4, pretend_gpu
from tests.pretend_gpu.kernels import launch
from tests.rollouts.test_tool_episodes import task_with, tool
from tests.run.test_faults import RESUME, logged_steps, start, wait_until
from trierl import Sample, SamplingParams
from trierl.chat.tool_templates import supply_tool_templates
from trierl.core.trie import build_trie
from trierl.engine.hybrid import layouts
from trierl.engine.hybrid.delta_rule import DeltaRule
from trierl.engine.hybrid.hooks import bytes_per_state
from trierl.engine.kernels import COMPILE, DECODE, GRAPHS, TRIE
from trierl.engine.kv_cache import KVCache, bytes_per_token
from trierl.engine.scheduler import Scheduler
from trierl.model import lora
from trierl.model.memory_plan import Job, ModelSize, plan_memory
from trierl.model.presets import character_tokenizer

DELTA = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MAIN = {
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3},
    "qwen3_5_text": DELTA,
    "granitemoehybrid": {
        "layer_types": ["linear_attention", "full_attention"],
        "num_local_experts": 0,
        "shared_intermediate_size": 48,
        "mamba_n_heads": 4,
        "mamba_d_state": 6,
        "mamba_chunk_size": 8,
        "logits_scaling": 1.5,
    },
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 9},
}
FAMILIES = {
    **MAIN,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1, **EXPERTS},
    "qwen3_5_moe_text": {**DELTA, **EXPERTS, "shared_expert_intermediate_size": 16},
    "qwen3_next": {**DELTA, **EXPERTS, "shared_expert_intermediate_size": 16},
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "mlp", "full_attention", "linear_attention"],
        "num_hidden_layers": 4,
        "mamba_num_heads": 4,
        "mamba_head_dim": 8,
        "n_groups": 2,
        "ssm_state_size": 6,
        "chunk_size": 8,
        "time_step_limit": (0.02, math.inf),
    },
}
HYBRIDS = [kind for kind in MAIN if kind != "gpt_oss"]


def quick(values, *chosen):
    """The others are for `make test-slow`."""
    return [x if x in chosen else pytest.param(x, marks=pytest.mark.slow) for x in values]


def model_of(kind, **overrides):
    """Its states decay slowly and its sinks are strong, so that a wrong one shows."""
    model = tiny_model(kind, **{**LLAMA_SHAPE, **FAMILIES[kind], **overrides})
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data = torch.linspace(-5, -1, len(weight))
        elif name.endswith("sinks"):
            weight.data = torch.linspace(-1, 3, len(weight))
    return model


def policy_of(kind, every=20, device="cpu", **options):
    """Its samples end at many lengths."""
    model = model_of(kind).to(device)
    model.generation_config.eos_token_id = list(range(0, 256, every))
    policy = trierl.Policy(model, character_tokenizer(), **options)
    assert policy.uses_trie
    return policy


@cache
def shared_policy(kind):
    """For tests that change nothing of it."""
    return policy_of(kind)


@torch.no_grad()
def assert_sampled_as_stock(model, samples, tolerance=1e-4):
    for sample in samples:
        expected = stock_logprobs(model, sample).tolist()
        assert sample.logprobs == pytest.approx(expected, abs=tolerance)


@pytest.fixture(params=["cpu", "gpu"])
def schedule(request, monkeypatch):
    if request.param == "gpu":
        as_on_a_gpu(monkeypatch)
    return request.param


# Training


@pytest.mark.parametrize("min_saving", quick([0, 6, 64], 6))
@pytest.mark.parametrize("kind", quick(FAMILIES, *MAIN))
def test_a_trie_has_the_stock_log_probs_and_gradients(kind, min_saving, monkeypatch):
    monkeypatch.setattr(layouts, "MIN_SAVING", min_saving)
    monkeypatch.setattr(layouts, "MAX_ROWS", 3)
    assert_matches_stock(shared_policy(kind), random_samples(min_saving, count=8))


@pytest.mark.slow
@pytest.mark.parametrize("kind", MAIN)
def test_long_sequences_of_several_chunks(kind):
    assert_matches_stock(policy_of(kind, token_budget=5000), random_samples(7, 8, longest=200))


@pytest.mark.parametrize("kind", quick(HYBRIDS, "lfm2"))
def test_forks_at_every_place_in_a_convolutions_window(kind, monkeypatch):
    monkeypatch.setattr(layouts, "MIN_SAVING", 0)
    trunk = tuple(range(10, 17))
    rows = [(*trunk[:length], length, 3, 4) for length in range(8)]
    assert_matches_stock(shared_policy(kind), [Sample(row[:1], row[1:]) for row in rows])


@pytest.mark.parametrize("kind", quick(MAIN, "qwen3_5_text"))
def test_lora_with_gradient_checkpointing(kind, monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.setattr(layouts, "MIN_SAVING", 3)
    policy = policy_of(kind, gradient_checkpointing=True)
    lora.add_lora(policy.model, rank=2, alpha=4, targets=[], seed=0)
    for weight in lora.adapter_weights(policy.model).values():
        weight.normal_(std=0.1)
    assert_matches_stock(policy, random_samples(0, count=4))
    for policy.merges_lora in (False, True):
        assert_sampled_as_stock(policy.model, trierl.sample(policy, ["ab"], max_new_tokens=4))


def test_qwen3_5_as_it_is_published_with_a_vision_tower():
    settings, _ = PUBLISHED["qwen3_5"]
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model("qwen3_5", **settings))
    policy = trierl.Policy(model, character_tokenizer())
    assert policy.uses_trie and len(ModelSize.of(model).states) == 2
    assert_matches_stock(policy, [Sample((1,), (2,))])  # one node, as a rank with no work runs
    assert_sampled_as_stock(model, trierl.sample(policy, ["ab", "c"], max_new_tokens=3))


def test_a_prompt_is_scanned_once_and_a_short_shared_part_once_for_each_branch():
    def scanned(rows):
        layout = layouts.scan_layout(build_trie(rows), torch.device("cpu"))
        return [sum(int(x.is_real.sum()) for x in level.stacks) for level in layout.levels]

    assert scanned([(0,) * 100 + (n,) * 5 for n in range(1, 9)]) == [100, 8 * 5]
    assert scanned([(0,) * 100 + (1, 1, n) for n in (1, 2)] + [(0,) * 100 + (2,)]) == [100, 7]


@pytest.mark.parametrize("seed", range(10))
def test_a_scan_does_a_bounded_amount_of_extra_work(seed):
    rows = [sample.input_ids for sample in random_samples(seed, count=40, longest=300)]
    layout = layouts.scan_layout(trie := build_trie(rows), torch.device("cpu"))
    stacks = [stack for level in layout.levels for stack in level.stacks]
    assert sum(x.is_real.sum() for x in stacks) < len(trie) + layouts.MIN_SAVING * len(rows)
    assert layout.input_rows[layout.output_rows].tolist() == list(range(len(trie)))


def test_another_thread_gets_the_stock_model_meanwhile():
    policy, other, (sample, *_) = policy_of("lfm2"), model_of("lfm2"), random_samples(0)
    expected, found = stock_logprobs(other, sample), []

    def in_another_thread(*unused):
        thread = threading.Thread(target=lambda: found.append(stock_logprobs(other, sample)))
        thread.start()
        thread.join()

    policy.model.model.layers[0].conv.register_forward_pre_hook(in_another_thread)
    packed_logprobs(policy, random_samples(1, count=3))
    assert found[0].equal(expected)


# Sampling


@pytest.mark.parametrize("kind", quick(FAMILIES, "lfm2", "qwen3_5_text"))
def test_samples_that_part_wait_and_are_preempted_have_the_stock_log_probs(
    kind, schedule, monkeypatch
):
    monkeypatch.setattr(Scheduler, "_usual_length", 1)  # so that it admits too many
    monkeypatch.setattr("trierl.engine.limits.BUDGETS_CACHED", 4)
    preempted, policy = watch_preemptions(monkeypatch), policy_of(kind, token_budget=8)
    how = {"max_new_tokens": 10, "samples_per_prompt": 4}
    samples = trierl.sample(policy, ["shared a", "shared b", "c"], **how)
    assert any(preempted)
    assert_sampled_as_stock(policy.model, samples)


@pytest.mark.parametrize("kind", quick(HYBRIDS, "granitemoehybrid"))
def test_equal_samples_share_a_state_until_they_part(kind, monkeypatch):
    monkeypatch.setattr(layouts, "CPU_STATE_BYTES", 1)  # a row at a time
    policy = policy_of(kind, every=256, temperature=0.15)
    widths = watch_widths(policy)
    samples = trierl.sample(policy, ["ab"], max_new_tokens=12, samples_per_prompt=6)
    assert widths[1] < widths[-1]
    for sample in samples:
        expected = stock_logprobs(policy.model, sample, 0.15).tolist()
        assert sample.logprobs == pytest.approx(expected, abs=3e-4)


@pytest.mark.parametrize("seed", quick(range(12), 1))
def test_requests_that_extend_cut_and_repeat_earlier_ones_get_the_stock_log_probs(seed, schedule):
    """They join at any step, in a cache that grows, evicts and pre-empts under them."""
    rng, policy, kept = np.random.default_rng(seed), policy_of(HYBRIDS[seed % 3], 9), KVCache()
    policy.cache_tokens, known = [1, 120, 300, 5000][seed % 4], [(1,)]
    sampler, submitted, samples = policy.sampler(kept), 0, []
    while submitted < 24 or sampler.unfinished:
        if submitted < 24 and rng.random() < 0.5:
            stem = known[rng.integers(len(known))]
            stem = stem[: rng.integers(1, 3 * len(stem) + 1)]
            prompt = stem + tuple(rng.integers(3, size=rng.integers(3)).tolist())
            params = SamplingParams(int(rng.integers(1, 9)), stop_token_ids=tuple(policy.stop_ids))
            sampler.submit(prompt, params, rng.random(params.max_new_tokens, "f4"))
            known, submitted = [*known, prompt], submitted + 1
        else:
            ended = sampler.step().ended.values()
            samples += ended
            known += [x.prompt_ids + x.completion_ids for x in ended]
    assert_sampled_as_stock(policy.model, samples)
    assert kept.blocks.available == kept.blocks.capacity and len(samples) == 24


def test_large_layers_decode_a_few_rows_as_the_stock_model(monkeypatch):
    monkeypatch.setattr("trierl.engine.cpu_linear.LARGE_WEIGHT", 1)
    policy = policy_of("lfm2", every=256)
    samples = trierl.sample(policy, [*"abcdefghi"], max_new_tokens=3)
    assert_sampled_as_stock(policy.model, samples)


def test_a_later_turn_goes_on_from_the_state_that_was_kept(schedule):
    policy = policy_of("qwen3_5_text")
    sampler, widths = policy.sampler(KVCache()), watch_widths(policy)
    prompts = [(n,) * 40 for n in range(4)]
    for _ in range(3):
        widths.clear()
        samples = sampler.generate(prompts, SamplingParams(4))
        prompts = [x.prompt_ids + x.completion_ids + (7, 8) for x in samples]
    assert widths[0] == 4 * 3
    assert_sampled_as_stock(policy.model, samples)


def test_a_turn_that_a_gpu_decoded_past_runs_again_from_its_prompt(monkeypatch):
    as_on_a_gpu(monkeypatch)
    policy, prompt = policy_of("qwen3_5_text"), (5,) * 40
    (whole,) = policy.sampler().generate([prompt], SamplingParams(3))
    sampler, widths = policy.sampler(KVCache()), watch_widths(policy)
    params = SamplingParams(9, stop_token_ids=whole.completion_ids[2:])
    (first,) = sampler.generate([prompt], params)
    widths.clear()
    (second,) = sampler.generate([prompt + first.completion_ids + (7, 8)], params)
    assert (len(first.completion_ids), widths[0]) == (3, 1 + 3 + 2)
    assert_sampled_as_stock(policy.model, [second])


def test_a_prefill_keeps_to_its_limit_when_cached_keys_have_no_state():
    policy = policy_of("lfm2", token_budget=16)
    sampler, widths = policy.sampler(KVCache()), watch_widths(policy)
    prompts = [(n,) * 40 + (9, 9) for n in range(3)]
    sampler.generate(prompts, SamplingParams(1))
    turns = [*((*x, 1) for x in prompts), *((*x[:40], 10) for x in prompts)]
    assert_sampled_as_stock(policy.model, sampler.generate(turns, SamplingParams(1)))
    assert max(widths) <= 4 * 16


def test_a_prompt_runs_once_for_samples_that_wait():
    policy = policy_of("lfm2", token_budget=8)
    widths = watch_widths(policy)
    trierl.sample(policy, ["a" * 60], max_new_tokens=2, samples_per_prompt=30)
    assert widths[0] == 60 and sum(widths[1:]) < 40


@pytest.mark.slow
@pytest.mark.parametrize("kind", MAIN)
def test_tool_episodes_have_the_stock_log_probs_and_gradients(kind, schedule):
    """One token is a whole call, and the model often writes it and then ends its turn."""
    tokenizer = chat_tokenizer(TOOL_TEMPLATES["hermes"])
    tokenizer.add_tokens(['<tool_call>\n{"name": "act", "arguments": {"text": "a"}}\n</tool_call>'])
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096}
    model = model_of(kind, eos_token_id=tokenizer.eos_token_id, tie_word_embeddings=False, **sizes)
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(len(tokenizer)))
    model.lm_head.bias.data[[tokenizer.eos_token_id, -1]] = 8.0
    model.lm_head.weight.data[[tokenizer.eos_token_id, -1]] = 0
    model.config.logits_scaling = model.logits_scaling = 1.0
    policy = trierl.Policy(model, tokenizer, token_budget=4096)
    supply_tool_templates(policy.renderer, "model")
    task, widths = (
        task_with(trierl.Tools([tool(lambda text: text)], max_turns=3)),
        watch_widths(policy),
    )
    samples = trierl.roll_out(
        policy, task, [{"q": "a"}], samples_per_prompt=4, max_new_tokens=6
    ).samples
    assert policy.uses_trie and len(samples) > 4
    assert sum(widths) < 2 * len(build_trie([x.input_ids for x in samples]))
    assert_sampled_as_stock(model, samples)
    assert_matches_stock(policy, samples)


# The start-up check


def reason_for_falling_back(model, capsys):
    policy = trierl.Policy(model, character_tokenizer())
    assert not policy.uses_trie
    assert_sampled_as_stock(model, trierl.sample(policy, ["ab"], max_new_tokens=2))
    return capsys.readouterr().err


def test_a_recurrence_of_another_kind_falls_back_and_says_so(capsys):
    mamba1 = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 4}
    said = reason_for_falling_back(tiny_model("jamba", **mamba1), capsys)
    assert "its linear_attention layers are of a kind that cannot run a trie" in said


@pytest.mark.parametrize(
    ("method", "spoil", "reason"),
    [
        ("scan", torch.zeros_like, "going on from a state differs"),
        ("scan", torch.detach, "the gradient through a state differs"),
        ("step", torch.zeros_like, "decoding differs"),
    ],
)
def test_a_kernel_that_mishandles_states_is_found(method, spoil, reason, monkeypatch, capsys):
    sound = getattr(DeltaRule, method)
    monkeypatch.setattr(DeltaRule, method, lambda x, state, *rest: sound(x, spoil(state), *rest))
    assert reason in reason_for_falling_back(model_of("qwen3_5_text"), capsys)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FAMILIES)
def test_bf16_weights_pass_the_check_and_stay_near_fp32(kind):
    exact, samples = shared_policy(kind), random_samples(0, count=6)
    assert trierl.Policy(model_of(kind).bfloat16(), character_tokenizer(), bf16=True).uses_trie
    policy = policy_of(kind, bf16=True)
    ours, expected = (values_and_gradient(x, packed_logprobs(x, samples)) for x in (policy, exact))
    assert (ours[0] - expected[0]).abs().mean() < 0.06
    assert torch.cosine_similarity(ours[1], expected[1], 0) > 0.9


# Memory


@pytest.mark.parametrize("kind", quick(FAMILIES, *HYBRIDS))
def test_the_plan_counts_the_keys_and_states_that_the_sampler_holds(kind):
    policy = shared_policy(kind)
    size, runner = ModelSize.of(policy.model), policy.runner
    assert sorted(size.states) == sorted(x for layer in runner.state_specs.values() for x in layer)
    token_bytes = bytes_per_token(runner.specs, torch.float32)
    assert 0 <= 4 * size.layers * size.kv_width - token_bytes < 4 * size.layers
    plan = plan_memory(size, Job(1e9, False, "fp32", 4, 4))
    assert plan.state == bytes_per_state(runner.state_specs.values(), torch.float32)
    assert ("each with a state of" in plan.describe()) == (kind != "gpt_oss")


def test_keys_and_states_together_keep_to_the_cache_that_was_planned():
    policy, kept = policy_of("qwen3_5_text"), KVCache()
    policy.cache_tokens, runner = 600, policy.runner
    policy.sampler(kept).generate([(n,) * 30 for n in range(40)], SamplingParams(2))
    token_bytes = bytes_per_token(runner.specs, torch.float32)
    unused = 2 * bytes_per_state(runner.state_specs.values(), torch.float32) + token_bytes
    assert 300 * token_bytes < kept.nbytes - unused <= 600 * token_bytes


@pytest.mark.slow
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("kind", HYBRIDS)
def test_the_estimate_covers_what_the_update_keeps(kind, bf16):
    """In the published models' proportions."""
    sizes = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 448}
    sizes |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_num_key_heads": 4}
    sizes |= {"shared_intermediate_size": 448, "num_experts_per_tok": 0, "block_multiple_of": 8}
    model = model_of(kind, **sizes)
    policy = trierl.Policy(model, character_tokenizer(), bf16=bf16)

    def kept(tokens):
        saved, (batch,) = {}, policy.pack([Sample((1,) * tokens, (2,))])

        def note(tensor):
            saved[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
            return tensor.detach()  # or an output would keep its own graph alive

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            hidden = policy.hidden_states(batch)
        assert hidden.requires_grad
        # What was saved for a result that the model drops has been freed, and is not kept.
        return sum(size for storage, size in saved.items() if not storage.expired())

    estimate = ModelSize.of(model).activation_bytes(2 if bf16 else 4, recomputes=False)
    assert estimate / 2 < (kept(20) - kept(10)) / 10 < estimate


# The fused kernels, and whole runs


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_5_text"])
def test_the_fused_kernels_give_the_stock_results(kind):
    """On a GPU if there is one, and otherwise in Triton's interpreter."""
    pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    policy = policy_of(kind, device=device, kernels="fused")
    ours = packed_logprobs(policy, samples := random_samples(0, count=3, longest=12))
    stock = torch.cat([stock_logprobs(policy.model, sample) for sample in samples])
    close = {"atol": 2e-5 if device == "cpu" else 5e-3, "rtol": 1e-4}  # a GPU's scan may use TF32
    torch.testing.assert_close(*(values_and_gradient(policy, x) for x in (ours, stock)), **close)
    samples = trierl.sample(policy, ["ab"], max_new_tokens=3, samples_per_prompt=2)
    assert_sampled_as_stock(policy.model, samples, 5 * close["atol"])
    assert {DECODE, TRIE} <= {*policy.kernels.parts}
    assert device == "cpu" or COMPILE in policy.kernels


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_5_text"])
def test_the_layers_that_attend_compile(kind, monkeypatch):
    pytest.importorskip("triton")
    torch._dynamo.reset()
    monkeypatch.setattr("trierl.engine.layers.BACKEND", "aot_eager")
    monkeypatch.setattr("trierl.engine.triton_launch.launch", launch)
    policy = policy_of(kind)
    policy.kernels.parts += [DECODE, TRIE, COMPILE]
    assert_matches_stock(policy, random_samples(0, count=3))
    assert_sampled_as_stock(policy.model, trierl.sample(policy, ["ab"], max_new_tokens=3))
    assert COMPILE in policy.kernels


@pytest.mark.parametrize("kind", quick(MAIN, "lfm2"))
def test_turns_under_cuda_graphs_on_a_pretend_gpu(kind, capsys):
    """The second batch is larger, so the states move while graphs of the first exist."""
    plain, params = shared_policy(kind), SamplingParams(20, stop_token_ids=tuple(range(0, 256, 9)))
    with pretend_gpu(A100) as gpu:
        policy = policy_of(kind, device="cuda")
        policy.kernels.parts.remove(COMPILE)
        sampler, prompts, turns = policy.sampler(KVCache()), [(1, 2, 3)] * 2, []
        for turn in range(2):
            uniforms = np.random.default_rng(turn).random((4, 20), "f4").__getitem__
            turns.append((prompts, uniforms, sampler.generate(prompts, params, uniforms)))
            prompts = [x.prompt_ids + x.completion_ids for x in turns[-1][2]] * 2
    if kind != "gpt_oss":  # whose experts wait for the host
        assert GRAPHS in policy.kernels and gpu.operations["replay"]
        assert "going on with" not in capsys.readouterr().err
    for prompts, uniforms, samples in turns:
        assert_same_samples(samples, plain.sampler().generate(prompts, params, uniforms))


@pytest.mark.slow
@pytest.mark.parametrize("card", [T4, A100], ids=["T4", "A100"])
@pytest.mark.parametrize("kind", MAIN)
def test_a_script_trains_on_a_pretend_gpu(kind, card, capsys, monkeypatch):
    monkeypatch.setattr("trierl.model.loss_scaling.FIRST_SCALE", 64.0)  # the weights are wide
    write_model(model_of(kind))
    own = "--lora_rank 2 --gradient_checkpointing" * (card is T4)
    with pretend_gpu(card):
        metrics = train(CUSTOM, "--device cuda --batch_size 2 --max_steps 2 --test_limit 0", own)
    said = capsys.readouterr().err
    assert ", trie" in said and (kind == "gpt_oss" or "going on with" not in said)
    for line in metrics:
        assert line["train/grad_norm"] > 0
        assert line["train/sampler_gap"] < (0.005 if card is T4 else 0.04)


@pytest.mark.slow
@pytest.mark.parametrize("kind", MAIN)
def test_the_sampler_gap_is_rounding_and_a_killed_run_resumes_exactly(kind):
    write_model(model_of(kind))
    flags = "--max_steps 8 --save_interval 2 --eval_interval 4 --learning_rate 1e-3 --batch_size 2"
    metrics = train(GRPO, flags, run="straight")
    assert max(line.get("train/sampler_gap", 0) for line in metrics) < 1e-5
    process = start(GRPO, *flags_of(GRPO, flags))
    wait_until(process, lambda: logged_steps() >= 3)
    process.kill()
    process.join()
    assert process.exitcode and not Path("run/final").exists()
    run_script(GRPO, RESUME)
    assert_same_run(Path("run"), Path("straight"))


def test_logits_that_are_asked_for_have_granites_scale():
    assert_logits_match_stock(shared_policy("granitemoehybrid"), random_samples(0, count=4))
