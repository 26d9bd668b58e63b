import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch

import trierl
from tests.helpers import (
    GRPO,
    QUIET,
    ROOT,
    error_of,
    eval_json,
    read_jsonl,
    rows_for_step,
    run_script,
    stock_logprobs,
    weights_of,
)

script = runpy.run_path(str(ROOT / GRPO))
TASK = script["TASK"]


@pytest.mark.parametrize(
    ("name", "completion", "expected"),
    [
        ("emma", "amme", 1),
        ("emma", " amme\n. and more", 1),
        ("emma", "ammee", 0),
        ("emma", "Amme", 0),
        ("emma", "am<|pad|>me", 0),
        ("emma", "", 0),
        ("Zoë", "ëoZ", 1),
        ("St. John", "nhoJ .tS. more", 1),
    ],
)
def test_reward(name, completion, expected):
    assert TASK.reward({"name": name}, completion) == expected


def test_advantages_use_the_groups_mean_and_the_batchs_spread():
    rewards = torch.tensor([[1.0, 0, 0, 0], [1, 1, 1, 1]], dtype=torch.float64)
    expected = [[1.448858, -0.482953, -0.482953, -0.482953], [0, 0, 0, 0]]
    assert script["group_advantages"](rewards).tolist() == [
        pytest.approx(x, 1e-5) for x in expected
    ]


@pytest.mark.parametrize("group", [3, 7, 8])
@pytest.mark.parametrize("value", [0.35, 0.1])
def test_equal_rewards_have_exactly_no_advantage(group, value):
    rewards = torch.full((2, group), value, dtype=torch.float64)
    assert not script["group_advantages"](rewards).any()


@pytest.mark.parametrize("policy_loss", [script["policy_loss"], trierl.ppo.policy_loss])
def test_clipping_stops_the_gradient_only_past_the_bound_the_advantage_pushes_towards(policy_loss):
    ratio = torch.tensor([0.5, 1.5, 3.0, 0.5, 1.5, 3.0], requires_grad=True)
    loss, is_clipped = policy_loss(ratio.log(), torch.tensor([1.0, 1, 1, -1, -1, -1]), 0.2, 1.0)
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([-0.5, -1.5, -2, 0.8, 1.5, 3])
    assert ratio.grad.tolist() == pytest.approx([-1, -1, 0, 0, 1, 1])
    assert is_clipped.tolist() == [False, False, True, True, False, False]


@pytest.mark.parametrize(
    ("flags", "script_to_copy"),
    [
        ("--data sums.csv --reward exact", "grpo_custom"),
        ("--reward_funcs exact", "grpo_custom"),
        ("--prompt_column question", "grpo_custom"),
        ("--tools tools.py:search", "grpo_tools"),
    ],
)
def test_a_copy_says_which_script_has_a_flag_that_it_lacks(flags, script_to_copy, capsys):
    copy = Path(shutil.copy(ROOT / GRPO, "mine.py")).resolve()
    error = error_of(capsys, copy, "--model_name gpt-nano", flags)
    assert f"`trierl copy {script_to_copy}`" in error


@pytest.mark.parametrize(
    ("file", "text"),
    [("sums.csv", "question,answer\n1+1,2\n"), ("sums.jsonl", '{"question": "1+1", "answer": 2}')],
)
def test_a_copy_says_which_script_reads_other_columns(file, text, capsys):
    copy = Path(shutil.copy(ROOT / GRPO, "mine.py")).resolve()
    Path(file).write_text(text)
    error = error_of(capsys, copy, "--model_name gpt-nano --data", file)
    assert file in error and "`trierl copy grpo_custom`" in error


@pytest.fixture(scope="module")
def textbook_step(sft_run, names):
    """One GRPO step with nothing shared or left out: every sample alone through the stock model."""
    policy = trierl.load_policy(str(sft_run), device="cpu", packing="none", temperature=0.5)
    rows = rows_for_step(trierl.load_splits(TASK, names).train, 16, seed=0, step=1)
    samples = trierl.sample(
        policy, TASK.prompts(rows), max_new_tokens=10, samples_per_prompt=4, step=1
    )
    rewards = TASK.score(rows, samples)
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std() + 1e-4)).flatten()
    assert 0 < advantages.count_nonzero() < len(samples)
    old = [stock_logprobs(policy.model, sample, 0.5).detach() for sample in samples]
    adamw = torch.optim.AdamW(policy.model.parameters(), lr=1e-3)
    losses, norms = [], []
    for _ in range(3):
        loss = 0
        for sample, old_logprobs, advantage in zip(samples, old, advantages.tolist(), strict=True):
            ratio = (stock_logprobs(policy.model, sample, 0.5) - old_logprobs).exp()
            loss -= torch.min(ratio * advantage, ratio.clamp(0.8, 2) * advantage).mean() / len(old)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(policy.model.parameters(), 1.0).item())
        adamw.step()
        adamw.zero_grad()
    return policy.model.state_dict(), sum(losses) / 3, sum(norms) / 3


@pytest.mark.parametrize("path", ["", "--token_budget 50", "--packing none"])
def test_the_scripts_step_is_the_textbook_step(sft_run, textbook_step, path):
    flags = "--max_steps 1 --num_samples_per_prompt 4 --learning_rate 1e-3 --output_dir run"
    run_script(GRPO, "--sft_model_path", sft_run, flags, path, "--temperature 0.5", QUIET)
    expected, loss, norm = textbook_step
    (metrics,) = read_jsonl("run/metrics.jsonl")
    assert metrics["train/clip_fraction"] > 0
    assert metrics["train/loss"] == pytest.approx(loss, abs=1e-5)
    assert metrics["train/grad_norm"] == pytest.approx(norm, rel=1e-3)
    for name, weight in weights_of("run/final").items():
        # A key bias has no effect, so its gradient is rounding noise, which Adam magnifies.
        if "c_attn.bias" not in name:
            assert (weight - expected[name]).abs().mean() < 1e-6, name


def test_sft_loss_is_the_mean_over_answer_tokens(sft_run, names):
    flags = "--max_steps 1 --token_budget 60 --output_dir run"
    run_script("sft_train.py", "--model_name", sft_run, flags, QUIET)
    policy = trierl.load_policy(str(sft_run), device="cpu")
    rows = rows_for_step(trierl.load_splits(TASK, names).train, 16, seed=0, step=1)
    samples = policy.written_samples(TASK.prompts(rows), TASK.solutions(rows))
    expected = -torch.cat([stock_logprobs(policy.model, sample) for sample in samples]).mean()
    assert read_jsonl("run/metrics.jsonl")[0]["train/loss"] == pytest.approx(expected.item(), 1e-5)


@pytest.mark.slow
def test_grpo_learns_on_held_out_names(sft_run, capsys):
    flags = "--max_steps 250 --learning_rate 5e-4 --warmup_steps 20 --ppo_epochs 1 --output_dir run"
    run_script(GRPO, "--sft_model_path", sft_run, flags, QUIET)
    before, after = eval_json(capsys, sft_run, "run/final")
    assert after["difference_ci95"][0] > 0
    assert after["sampled_accuracy"] > before["sampled_accuracy"] + 0.1


def test_the_original_command_line_and_files(sft_run, names):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from trierl.model.presets import build_preset

    for part in build_preset("gpt-nano"):
        part.save_pretrained("base")

    def as_the_original_loads(path):
        tokenizer = AutoTokenizer.from_pretrained("base")
        tokenizer.add_special_tokens(dict(TASK.special_tokens))
        model = AutoModelForCausalLM.from_pretrained("base")
        model.resize_token_embeddings(len(tokenizer))
        model.load_state_dict(torch.load(path, weights_only=True))
        assert tokenizer.convert_tokens_to_ids(["<|pad|>", "<|startoftext|>", "<|sep|>"]) == [
            257,
            258,
            259,
        ]
        return model.state_dict()

    torch.save(AutoModelForCausalLM.from_pretrained(sft_run / "final").state_dict(), "model_sft.pt")
    words = names.read_text().split()
    split = {"train": words[:40], "dev": words[40:50], "test": words[50:60]}
    Path("names_split.json").write_text(json.dumps(split))
    run_script(
        GRPO,
        "--model_name base --batch_size 16 --learning_rate 1e-5 --num_epochs 2 --ppo_epochs 3",
        "--num_samples_per_prompt 8 --grad_clip 1.0 --save_interval 100 --save_path out/rl.pt",
        "--wandb_project name-reversal-rl --wandb_run_name mine",
        QUIET,
    )
    run = Path("checkpoints/grpo_name_reversal")
    written, start = as_the_original_loads("out/rl.pt"), as_the_original_loads("model_sft.pt")
    for name, weight in weights_of(run / "final").items():
        assert torch.equal(weight, written[name])
        assert 0 < (weight - start[name]).abs().max() < 1e-3
    info = json.loads(Path("out/latest_checkpoint_info.json").read_text())
    assert (info["epoch"], info["step"], info["ppo_epochs"]) == (1, 6, 3)
    assert [Path(info[key]).name for key in ("model_name", "sft_model_path")] == [
        "base",
        "model_sft.pt",
    ]
    first, second = read_jsonl(run / "metrics.jsonl")[:2]
    average = 0.9 * first["train/reward"] + 0.1 * second["train/reward"]
    assert (first["train/lr"], second["train/avg_reward"]) == pytest.approx((1e-5, average))
