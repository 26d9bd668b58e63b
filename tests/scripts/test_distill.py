"""examples/distill.py"""

import os
from pathlib import Path

import pytest
import torch

import trierl
from tests.helpers import QUIET, error_of, read_jsonl, run_script, stock_logprobs

DISTILL = "examples/distill.py"
STUDENT = f"{QUIET} --model_name gpt-nano --eval_interval 0 --output_dir run"


def test_the_gradient_is_that_of_the_stock_models(monkeypatch, sft_run, names):
    seen, pack, step = {}, trierl.Policy.pack, trierl.Optimizer.step

    def keep_samples(policy, samples):
        seen["samples"] = samples
        return pack(policy, samples)

    def compare(optimizer, lr):
        student, teacher = optimizer.policy.model, trierl.load_policy(str(sft_run)).model
        ours, theirs = (
            torch.cat([stock_logprobs(model, x) for x in seen["samples"]])
            for model in (student, teacher)
        )
        loss = ((ours - theirs).detach() * ours).mean()
        seen["expected"] = torch.autograd.grad(loss, optimizer.weights)
        seen["found"] = tuple(weight.grad.clone() for weight in optimizer.weights)
        return step(optimizer, lr)

    monkeypatch.setattr(trierl.Policy, "pack", keep_samples)
    monkeypatch.setattr(trierl.Optimizer, "step", compare)
    flags = "--max_steps 1 --batch_size 6 --num_samples_per_prompt 2 --token_budget 80"
    run_script(DISTILL, STUDENT, flags, "--teacher", sft_run, "--data", names)
    torch.testing.assert_close(seen["found"], seen["expected"], rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_the_student_nears_its_teacher(sft_run, names):
    flags = "--max_steps 60 --batch_size 32 --learning_rate 3e-3 --lr_schedule constant"
    run_script(DISTILL, STUDENT, flags, "--teacher", sft_run, "--data", names)
    kl = [line["train/teacher_kl"] for line in read_jsonl("run/metrics.jsonl")]
    assert 0 < sum(kl[-5:]) < 0.8 * sum(kl[:5])


def test_equal_rewards_bring_no_warning_and_the_teacher_is_recorded_in_full(sft_run, names, capsys):
    flags = "--max_steps 2 --batch_size 4 --teacher"
    run_script(DISTILL, STUDENT, flags, os.path.relpath(sft_run), "--data", names)
    assert [line["train/reward"] for line in read_jsonl("run/metrics.jsonl")] == [0, 0]
    assert "nothing is learned" not in capsys.readouterr().err
    assert f'"teacher": "{sft_run.resolve()}"' in Path("run/run.json").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "is needed"),
        ("--teacher other", "other tokens"),
        ("--teacher gpt-nano", "random weights"),
    ],
)
def test_a_missing_or_unsuited_teacher_is_refused(flags, cause, capsys):
    other = trierl.load_policy("gpt-nano", vocabulary=["ab"])
    for part in (other.model, other.tokenizer):
        part.save_pretrained("other")
    assert cause in error_of(capsys, DISTILL, STUDENT, flags)
