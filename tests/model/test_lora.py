import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import trierl
from tests.helpers import (
    EXACT,
    GAME,
    GRPO,
    QUIET,
    WORD,
    assert_same_run,
    error_of,
    packed_logprobs,
    random_samples,
    read_jsonl,
    run_script,
    stock_logprobs,
    tiny_policy,
    weights_of,
)
from tests.model.test_policy import assert_matches_stock
from trierl.core.run_folder import Origin
from trierl.model import lora
from trierl.run.checkpoints import save_model

peft = pytest.importorskip("peft")


def adapted(kind="llama", **options):
    policy = tiny_policy(kind, **options)
    lora.add_lora(policy.model, rank=2, alpha=4, targets=[], seed=0)
    for weight in lora.adapter_weights(policy.model).values():
        weight.normal_(std=0.1)
    return policy


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("packing", ["trie", "none"])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2"])
def test_lora_matches_the_stock_forward_pass(kind, packing, recomputes):
    policy = adapted(kind, packing=packing, gradient_checkpointing=recomputes)
    assert_matches_stock(policy, random_samples(0, count=8))


@pytest.mark.parametrize("kind", EXACT)
def test_gradient_checkpointing_keeps_the_gradient_and_fewer_activations(kind):
    policy, samples, kept = tiny_policy(kind), random_samples(1, count=8), []
    for policy.gradient_checkpointing in (False, True):
        kept.append(0)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(kept.pop() + 1), id):
            packed_logprobs(policy, samples)
    assert kept[1] < kept[0] / 2
    assert_matches_stock(policy, samples)


@pytest.mark.parametrize("bf16", [False, True])
def test_copies_share_the_base_weights_and_keep_their_own_adapters(bf16):
    policy, samples = adapted(bf16=bf16), random_samples(0, count=4)
    frozen, critic = policy.frozen_copy(), trierl.Critic(policy, "separate")
    own = {weight.data_ptr() for weight in policy.model.parameters()}
    for model in (frozen.model, critic.body):
        assert all((w.data_ptr() in own) != (".lora_" in n) for n, w in model.named_parameters())
    assert all(".lora_" in name or name in ("weight", "bias") for name in critic.state_dict())
    before = packed_logprobs(frozen, samples)
    packed_logprobs(policy, samples).sum().backward()
    trierl.Optimizer(policy, grad_clip=1, weight_decay=0.1).step(0.05)
    assert torch.equal(packed_logprobs(frozen, samples), before)
    frozen.copy_from(policy)
    assert torch.equal(packed_logprobs(frozen, samples), packed_logprobs(policy, samples))


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_the_merged_model_and_the_adapter_both_load_elsewhere(kind):
    base, sample = tiny_policy(kind), random_samples(0)[0]
    save_model(Path("base"), base, Origin())
    policy = trierl.load_policy("base", device="cpu")
    lora.add_lora(policy.model, rank=2, alpha=4, targets=[], seed=0)
    for weight in lora.adapter_weights(policy.model).values():
        weight.normal_(std=0.1)
    save_model(Path("tuned"), policy, Origin())
    assert weights_of("tuned").keys() == weights_of("base").keys()
    expected = stock_logprobs(policy.model, sample)
    assert (expected - stock_logprobs(base.model, sample)).abs().max() > 0.1
    reopened = trierl.load_policy("tuned/adapter", device="cpu")
    assert not lora.has_lora(reopened.model)
    for model in (
        AutoModelForCausalLM.from_pretrained("tuned"),
        peft.AutoPeftModelForCausalLM.from_pretrained("tuned/adapter"),
        reopened.model,
    ):
        torch.testing.assert_close(stock_logprobs(model, sample), expected, atol=2e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "options"),
    [
        ("sft_train.py", "--task 24game --warmup_steps 0"),
        (GRPO, "--task 24game"),
        (GAME, "--critic separate --gradient_checkpointing"),
        (WORD, "--task 24game"),
        ("grpo_custom.py", "--task 24game --kl_coef 0.1 --test_limit 0"),
    ],
)
def test_every_script_trains_an_adapter_and_resumes_exactly(game_sft, script, options):
    start = "--model_name" if script == "sft_train.py" else "--sft_model_path"
    flags = "--lora_rank 2 --max_steps 3 --batch_size 8 --save_interval 2 --learning_rate 1e-3"
    run_script(script, start, game_sft, flags, options, QUIET, "--output_dir straight")
    shutil.copytree("straight", "run")
    for name in ("checkpoint-3", "final", "best"):
        shutil.rmtree(f"run/{name}")
    run_script(script, "--resume --output_dir run")
    assert_same_run(Path("run"), Path("straight"))
    before, after = weights_of(game_sft / "best"), weights_of("run/final")
    changed = {name.split(".", 3)[-1] for name in before if not before[name].equal(after[name])}
    assert changed == {
        f"{x}.weight" for x in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
    }


def test_rl_from_an_sft_adapter_starts_at_no_kl(game_sft, capsys):
    flags = ["--lora_rank 2 --max_steps 2 --batch_size 8 --learning_rate 1e-2", QUIET]
    shutil.copytree(game_sft, "base")
    run_script(
        "sft_train.py", "--task 24game --model_name base --warmup_steps 0 --output_dir sft", *flags
    )
    data = "--data", game_sft.parent / "hands.txt"
    run_script(GAME, "--sft_model_path sft/final/adapter --output_dir rl", *data, *flags)
    first, second = (line["train/reference_kl"] for line in read_jsonl("rl/metrics.jsonl"))
    assert abs(first) < 1e-5 < abs(second)

    resume = "--resume --output_dir sft --max_steps 3"
    assert "--lora_rank 2, which cannot" in error_of(
        capsys, "sft_train.py", resume, "--lora_rank 4"
    )
    shutil.rmtree("base")
    shutil.copytree("sft/final", "base")
    assert "is no longer the model" in error_of(capsys, "sft_train.py", resume)


@pytest.mark.parametrize("target", ["nothing", "lm_head"])
def test_bad_targets(target, capsys):
    flags = "--model_name gpt-nano --lora_rank 2 --lora_targets"
    assert "--lora_targets" in error_of(capsys, WORD, flags, target, QUIET)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_lora_and_checkpointing_on_a_gpu():
    flags = (
        "--model_name gpt-nano --target_regex [0-4] --max_new_tokens 5 --batch_size 32 "
        "--lora_rank 8 --learning_rate 1e-2 --gradient_checkpointing --critic separate "
        "--report_to none"
    )
    run_script(WORD, flags, "--max_steps 6 --output_dir run")
    run_script(WORD, "--resume --output_dir run --max_steps 12")
    metrics = read_jsonl("run/metrics.jsonl")
    assert metrics[0]["train/reference_kl"] == pytest.approx(0, abs=0.02)
    assert metrics[-1]["train/reward"] > metrics[0]["train/reward"] + 2
