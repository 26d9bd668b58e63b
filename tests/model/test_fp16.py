"""fp16 and its loss scaling, on a CPU. test_pretend_gpu.py runs the scripts as on a T4."""

from pathlib import Path

import pytest
import torch

import trierl
from tests.every_script import SFT, flags_of, state_of, train, write_model, write_task
from tests.helpers import (
    GAME,
    GRPO,
    error_of,
    random_samples,
    run_script,
    tiny_model,
    tiny_policy,
    weights_of,
)
from trierl.model import lora, loss_scaling
from trierl.model.loss_scaling import LossScaler

FP16 = "--precision fp16"


def gradient_of_a_tiny_loss(precision, critic="shared", adapter=False, logits=False, **options):
    """Of the policy and of the critic. One term of the loss uses a weight directly."""
    policy = tiny_policy(precision=precision, token_budget=60, **options)
    if adapter:
        pytest.importorskip("peft")
        lora.add_lora(policy.model, 2, 4, [], 0)
        for weight in lora.adapter_weights(policy.model).values():
            weight.normal_(std=0.1)
    critic = trierl.Critic(policy, critic)
    critic.weight.data.normal_()
    weights = [x for x in (*policy.model.parameters(), *critic.parameters()) if x.requires_grad]
    for batch in policy.pack(random_samples(0, count=6)):
        output = policy.outputs(batch, entropy=True, logits=logits)
        loss = (output.logprobs + output.entropy + critic(batch, output.hidden)).sum()
        if logits:
            loss = loss + output.logits.square().mean(dim=1).sum()
        (1e-8 * (loss + weights[1].square().sum())).backward()
    return [x.grad for x in weights if x.grad is not None]


def worst_error(ours, exact):
    return max((x - y).norm() / y.norm() for x, y in zip(ours, exact, strict=True))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"packing": "none"},
        {"logits": True},
        {"logits": True, "packing": "none"},
        {"critic": "separate", "gradient_checkpointing": True},
        {"critic": "separate", "adapter": True},
    ],
    ids=str,
)
def test_a_gradient_too_small_for_fp16_comes_out_true(options, monkeypatch):
    exact = gradient_of_a_tiny_loss("fp32", **options)
    monkeypatch.setattr(loss_scaling, "FIRST_SCALE", 2.0**22)
    assert worst_error(gradient_of_a_tiny_loss("fp16", **options), exact) < 0.02
    monkeypatch.setattr(loss_scaling, "FIRST_SCALE", 1.0)
    assert worst_error(gradient_of_a_tiny_loss("fp16", **options), exact) > 0.5


def test_passes_in_one_autocast_block_are_scaled_back_once():
    def gradient(precision):
        policy = tiny_policy(precision=precision, token_budget=40)
        with policy.autocast():
            losses = [policy.logprobs(x).mean() for x in policy.pack(random_samples(0, count=6))]
        assert len(losses) > 1
        return torch.autograd.grad(sum(losses), list(policy.model.parameters()))

    assert worst_error(gradient("fp16"), gradient("fp32")) < 0.02


def test_the_scale_falls_at_an_overflow_and_rises_after_good_updates():
    scaler, scales = LossScaler(), []
    for overflowed in [False] * 199 + [True] + [False] * 200:
        scaler.update(overflowed)
        scales.append(scaler.scale)
    assert scales == [4096] * 199 + [2048] * 200 + [4096]
    with pytest.raises(trierl.UserError, match="at any loss scale"):
        for _ in range(20):
            scaler.update(True)


def test_an_overflow_drops_the_update_and_a_resume_keeps_the_scale(monkeypatch):
    monkeypatch.setattr(loss_scaling, "FIRST_SCALE", 2.0**20)
    flags = f"{FP16} --lr_schedule constant --eval_interval 8 --eval_limit 1"
    whole = train(SFT, flags, "--max_steps 8", run="whole")
    skips = [line["train/skipped_updates"] for line in whole]
    assert skips[0] == 1 and skips[-1] == 0
    assert whole[-1]["train/loss_scale"] == 2 ** (20 - sum(skips))
    assert [line["train/grad_norm"] == 0 for line in whole] == skips
    train(SFT, flags, "--eval_interval 0")
    torch.testing.assert_close(weights_of("run/final"), weights_of("model"), rtol=0, atol=0)
    assert not state_of("run/checkpoint-1")["optimizer"]["state"]
    run_script(SFT, "--resume --output_dir run --max_steps 8")
    torch.testing.assert_close(weights_of("run/final"), weights_of("whole/final"), rtol=0, atol=0)
    assert state_of("run/checkpoint-8")["saved"] == state_of("whole/checkpoint-8")["saved"]


@pytest.mark.slow
def test_a_rollout_worker_samples_in_fp16_from_the_trainers_weights():
    metrics = train(GRPO, FP16, "--rollout_device cpu --max_steps 2 --learning_rate 1e-2")
    assert [0 < line["train/sampler_gap"] < 0.005 for line in metrics] == [True] * 2


def test_a_lora_run_resumes_in_any_other_precision():
    pytest.importorskip("peft")
    train(GAME, FP16, "--lora_rank 2")
    for step, precision in enumerate(["bf16", "fp16", "fp32"], 2):
        run_script(GAME, f"--resume --output_dir run --max_steps {step} --precision {precision}")
    assert Path("run/checkpoint-4").is_dir()


@pytest.mark.parametrize(("script", "own"), [(SFT, ""), (GRPO, ""), (SFT, "--lora_rank 2")])
def test_a_model_whose_activations_overflow_is_told_to_use_fp32(script, own, capsys):
    model = tiny_model("llama")
    for weight in model.model.layers[0].mlp.parameters():
        weight.data *= 100
    write_model(model)
    write_task(script)
    message = error_of(capsys, script, *flags_of(script, FP16, own))
    assert "activations pass its limit" in message and "--precision fp32" in message
    assert train(script, own, "--precision fp32", run="exact")[0]["train/grad_norm"] > 0


def test_weights_whose_sum_overflows_fp16_are_not_called_damaged():
    model = tiny_model("llama", hidden_size=128)
    model.model.norm.weight.data.fill_(600)
    model.lm_head.weight.data /= 600
    write_model(model)
    assert trierl.load_policy("model", precision="fp16", device="cpu", frozen=True).uses_trie


def test_the_released_bf16_switch_is_a_precision():
    policy = tiny_policy(bf16=True)
    assert (policy.bf16, policy.precision, policy.loss_scaler) == (True, "bf16", None)
    policy.bf16 = False
    assert policy.dtype == torch.float32
    assert not tiny_policy(precision="fp16").bf16


def test_a_lora_run_saves_weights_whose_sum_overflows_fp16():
    pytest.importorskip("peft")
    model = tiny_model("llama", hidden_size=128)
    model.model.norm.weight.data.fill_(600)
    model.lm_head.weight.data /= 600
    write_model(model)
    train(SFT, FP16, "--lora_rank 2")
    assert weights_of("run/final")["model.norm.weight"].tolist() == [600] * 128
    assert Path("run/checkpoint-1").is_dir()
