"""What only a GPU can show: compiled layers and CUDA graphs, 16 bits, and real memory."""

import json
import warnings
from pathlib import Path

import pytest
import torch

import trierl
from tests.helpers import (
    COUNTDOWN,
    CUSTOM,
    GRPO,
    assert_matches_stock,
    packed_logprobs,
    random_samples,
    read_jsonl,
    run_script,
    stock_logprobs,
    stopping_policy,
    values_and_gradient,
    write_noisy_task,
)
from trierl.engine.kernels import COMPILE, DECODE, DRAW, GRAPHS, LOGPROBS, TRIE
from trierl.engine.precision import is_before_ampere
from trierl.model import lora

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
PROMPTS = ["a shared start", "a shared start, and more", "x"]


def gpu_policy(kind="llama", compiled=False, **options):
    """Compiling takes most of a minute for each model, so only some tests ask for it."""
    policy = stopping_policy(kind, every=40, device="cuda", **options)
    if not compiled and COMPILE in policy.kernels:
        policy.kernels.parts.remove(COMPILE)
    return policy


def assert_sampled_as_stock(policy, tolerance=2e-4, oracle=None):
    samples = trierl.sample(policy, PROMPTS, max_new_tokens=80, samples_per_prompt=6)
    with torch.no_grad():
        expected = torch.cat([stock_logprobs((oracle or policy).model, x) for x in samples]).cpu()
    recorded = torch.tensor([logprob for sample in samples for logprob in sample.logprobs])
    assert (recorded - expected).abs().max() < tolerance


def train_a_little(policy):
    packed_logprobs(policy, random_samples(1)).mean().backward()  # a sum would overflow fp16
    trierl.Optimizer(policy, grad_clip=1, weight_decay=0).step(0.05)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"compiled": True}),
        ("qwen3", {"kernels": "plain"}),
        ("gemma2", {"kernels": "plain"}),
        ("mistral", {"cuda_graphs": False}),
        *((kind, {}) for kind in ("gpt2", "gpt_neox", "gemma2", "gemma3_text")),
    ],
    ids=str,
)
def test_values_gradients_and_samples_follow_the_weights(kind, options, capsys):
    policy = gpu_policy(kind, token_budget=300, **options)
    for _ in range(2):
        assert_matches_stock(policy, random_samples(7, 16, longest=200))
        assert_sampled_as_stock(policy)
        train_a_little(policy)
    assert "going on with" not in capsys.readouterr().err
    assert "compiled" not in options or policy.kernels.parts == [
        DECODE,
        TRIE,
        DRAW,
        LOGPROBS,
        COMPILE,
        GRAPHS,
    ]


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_follow_the_current_weights(precision, kind, capsys):
    if precision == "bf16" and is_before_ampere(torch.device("cuda")):
        pytest.skip("this GPU has no bf16")
    policy = gpu_policy(kind, compiled=kind == "llama", precision=precision, token_budget=40)
    frozen, samples = policy.frozen_copy(), random_samples(2)
    for _ in range(2):
        frozen.copy_from(policy)
        for sampler in (frozen, policy):
            assert_sampled_as_stock(sampler, tolerance=0.3, oracle=policy)
        stock = torch.cat([stock_logprobs(policy.model, sample) for sample in samples])
        ours = values_and_gradient(policy, packed_logprobs(policy, samples))
        for actual, expected in zip(ours, values_and_gradient(policy, stock), strict=True):
            assert (actual - expected).norm() < 0.08 * expected.norm()
        train_a_little(policy)
    assert "going on with" not in capsys.readouterr().err


def test_replays_follow_weights_that_move_and_adapters_that_are_added():
    pytest.importorskip("peft")
    policy = gpu_policy()
    assert_sampled_as_stock(policy)
    for weight in policy.model.parameters():
        weight.data = weight.data * 1.5
    assert_sampled_as_stock(policy)
    lora.add_lora(policy.model, 2, 4, [], 0)
    train_a_little(policy)
    assert_sampled_as_stock(policy)
    assert_matches_stock(policy, random_samples(0))
    assert GRAPHS in policy.kernels


@pytest.mark.parametrize("fault", ["waits for the GPU", "counts on the host", "experts"])
def test_a_model_that_cannot_be_replayed_runs_eagerly_and_says_so(fault, capsys):
    policy = gpu_policy("mixtral" if fault == "experts" else "llama")

    def hook(module, inputs, output):
        if fault == "waits for the GPU":
            output.sum().item()
        return output * (2 if torch.cuda.is_current_stream_capturing() else 1)

    if fault != "experts":
        policy.model.model.norm.register_forward_hook(hook)
    assert_sampled_as_stock(policy)
    said = capsys.readouterr().err.count("without CUDA graphs")
    assert said == (GRAPHS not in policy.kernels)
    assert said or fault == "experts"  # whether these wait depends on transformers' version


def test_the_host_waits_neither_for_each_token_nor_for_each_sample():
    policy = gpu_policy()

    def step():
        samples = trierl.sample(policy, ["a", "b"], max_new_tokens=400, samples_per_prompt=64)
        for batch in policy.pack(
            [trierl.Sample(x.prompt_ids, x.completion_ids[:9]) for x in samples]
        ):
            (policy.logprobs(batch) * batch.per_token(torch.ones(128))).sum().backward()

    policy.model.generation_config.eos_token_id = policy.stop_ids = [999]
    step()
    with warnings.catch_warnings(record=True) as waits:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert 0 < len(waits) < 400  # about nine for each 16 tokens


def test_the_cache_is_given_back_and_its_graphs_are_kept():
    policy = gpu_policy()
    how = {"max_new_tokens": 400, "samples_per_prompt": 256}
    for _ in range(2):  # a capture frees cuBLAS's workspace, and the next prefill takes it again
        trierl.sample(policy, ["a"], **how)
    held, kept = torch.cuda.memory_allocated(), dict(policy.runner._graphs._graphs)
    torch.cuda.reset_peak_memory_stats()
    trierl.sample(policy, ["a"], **how)
    assert torch.cuda.max_memory_allocated() > held + 256 * 400 * 256 > held
    assert torch.cuda.memory_allocated() == held
    assert kept and policy.runner._graphs._graphs == kept


def test_a_run_that_really_runs_out_of_memory_goes_on(capsys):
    write_noisy_task()
    flags = (
        "--task task.py --model_name gpt-mini --max_steps 2 --max_new_tokens 200 --batch_size 32"
    )
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 1e9) / total)
    try:
        run_script(
            GRPO, flags, "--token_budget 50000 --kernels plain --report_to none --output_dir run"
        )
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "out of memory: going on from" in capsys.readouterr().err
    assert json.loads(Path("run/run.json").read_text())["flags"]["token_budget"] < 50000
    assert [line["train/grad_norm"] > 0 for line in read_jsonl("run/metrics.jsonl")] == [True] * 2


@pytest.mark.parametrize(
    ("script", "own"), [(GRPO, ""), (CUSTOM, "--kl_coef 0.1"), (COUNTDOWN, "--max_staleness 0")]
)
def test_scripts_train_resume_and_evaluate(script, own, capsys):
    write_noisy_task()
    flags = "--task task.py --model_name gpt-nano --max_steps 3 --batch_size 4 --report_to none"
    run_script(script, flags, own, "--output_dir run")
    run_script(script, "--resume --max_steps 5 --output_dir run")
    run_script("eval.py", "run --task task.py")
    metrics = read_jsonl("run/metrics.jsonl")
    assert [line["train/grad_norm"] > 0 for line in metrics] == [True] * 5
    assert max(line["train/kl"] for line in metrics) < 0.05
    assert max(line["train/sampler_gap"] for line in metrics) < 0.05
    assert "going on with" not in capsys.readouterr().err
