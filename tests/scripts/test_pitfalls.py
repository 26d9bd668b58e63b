"""Faults that RL trainers are known for, each through every script that it could be in.

The formulas' worked values are in test_algorithms.py and test_ppo_formulas.py, and the checkers' in
test_24game.py and test_countdown.py. Every script is also killed in test_faults.py, and run on two
ranks in test_ranks.py.
"""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from tokenizers.processors import TemplateProcessing

import trierl
from tests.every_script import (
    GROUPED,
    ONE_TURN,
    RL,
    SFT,
    TOKEN_PPO,
    TOOLS,
    TRAINING,
    flags_of,
    state_of,
    train,
    write_model,
    write_task,
)
from tests.helpers import (
    CUSTOM,
    TAXI,
    assert_same_run,
    error_of,
    fixed_policy,
    read_jsonl,
    run_script,
    tiny_model,
    weights_of,
)
from trierl.model.presets import character_tokenizer

A, B, END = 64, 65, 256  # token ids
WITH_REFERENCE = [CUSTOM, TOOLS, *TOKEN_PPO]


@pytest.fixture
def packed(monkeypatch):
    """For each call of `Policy.pack`, the samples that it was given and its batches."""
    calls, pack = [], trierl.Policy.pack

    def watched(policy, samples, keep=None):
        calls.append((samples, pack(policy, samples, keep)))
        return calls[-1][1]

    monkeypatch.setattr(trierl.Policy, "pack", watched)
    return calls


def reference_kl(line):
    return line.get("train/reference_kl", line.get("train/reference_token_kl"))


@pytest.mark.parametrize("script", RL)
def test_temperature_is_the_same_in_sampler_policy_and_reference(script, packed):
    write_model(fixed_policy({A: 1.0, END: 0.0}).model)
    write_task(script, reward="len(text)")
    (line,) = train(script, "--temperature 0.5", "--kl_coef 0.1" * (script in WITH_REFERENCE))
    recorded = {
        (token, round(logprob, 5))
        for sample in packed[-1][0]
        for token, logprob in zip(sample.completion_ids, sample.logprobs, strict=True)
    }
    assert recorded == {(A, -0.12693), (END, -2.12693)}
    assert line["train/kl"] < 1e-7
    assert script not in WITH_REFERENCE or abs(reference_kl(line)) < 1e-5


@pytest.mark.parametrize("packing", ["trie", "none"])
@pytest.mark.parametrize("script", RL)
def test_dropout_uneven_rows_and_saved_settings_leave_the_first_ratio_at_one(script, packing):
    train(script, run="plain")
    saved = {"do_sample": True, "top_k": 1, "top_p": 0.1, "repetition_penalty": 5.0}
    Path("model/generation_config.json").write_text(json.dumps({**saved, "min_new_tokens": 4}))
    (line,) = train(script, "--packing", packing)
    assert read_jsonl("run/samples.jsonl") == read_jsonl("plain/samples.jsonl")
    assert line["train/grad_norm"] > 0
    assert line["train/kl"] < 1e-7
    assert line["train/clip_fraction"] == 0
    assert abs(reference_kl(line) or 0) < 1e-4


@pytest.mark.parametrize("script", TOKEN_PPO)
def test_under_top_k_the_first_ratio_is_one_and_later_ones_are_finite(script):
    (first,) = train(script, "--top_k 3", run="first")
    (later,) = train(script, "--top_k 3 --ppo_epochs 4 --learning_rate 0.1")
    assert first["train/kl"] < 1e-7 < later["train/kl"] < math.inf


@pytest.mark.parametrize("script", TRAINING)
def test_impossible_sampling_is_refused_before_any_step(script, capsys):
    def error(*flags, **task):
        write_task(script, **task)
        message = error_of(capsys, script, *flags_of(script, *flags))
        assert not list(Path("run").glob("checkpoint-*"))
        return message

    write_model()
    assert "the model's context" in error(prompt="row['name'] + 'x' * 600")
    if script not in (TAXI, TOOLS):  # whose prompts always have the actions or the tools
        assert "must return some text" in error(prompt="''")
    if script != SFT:
        assert "--temperature" in error("--temperature 0")
    if script in GROUPED:
        assert "rest of its group" in error("--num_samples_per_prompt 1")
    if script in TOKEN_PPO:
        assert "single sample" in error("--batch_size 1")


@pytest.mark.parametrize("stop", [END, 106])
@pytest.mark.parametrize("script", TRAINING)
def test_any_stop_token_ends_a_sample_and_is_trained_though_it_is_the_pad(script, stop, packed):
    write_model(fixed_policy({A: 0.0, B: 0.0, stop: 0.5}, stop_ids=(105, stop)).model)
    (line,) = train(script, "--max_new_tokens 40")
    last = END if script == SFT else stop
    assert packed[-1][1]
    for batch in packed[-1][1]:
        assert len(batch.targets) == sum(len(sample.text) + 1 for sample in batch.samples)
        assert (batch.targets == last).sum() == len(batch.samples)
        assert {sample.stop_reason for sample in batch.samples} == {"stop"}
    assert line.get("train/truncated_share", 0) == 0


@pytest.mark.slow
@pytest.mark.parametrize("script", RL)
def test_bf16_sampling_reaches_all_of_a_large_vocabulary(script, packed):
    model = tiny_model("gpt2", vocab_size=150_000, hidden_size=4, initializer_range=1e-3)
    write_model(model)
    train(script, "--precision bf16 --max_new_tokens 20")
    tokens = [token for sample in packed[-1][0] for token in sample.completion_ids]
    assert {token // 30_000 for token in tokens} == set(range(5))
    assert len(set(tokens)) > 0.95 * len(tokens)


@pytest.mark.parametrize("script", TRAINING)
def test_mixed_precision_keeps_steps_that_bf16_would_round_away(script):
    train(script, "--precision bf16 --learning_rate 1e-5 --weight_decay 0")
    name = "transformer.h.0.mlp.c_fc.weight"
    before, after = weights_of("model")[name], weights_of("run/final")[name]
    assert (after - before).abs()[before.abs() > 0.02].median() == pytest.approx(1e-5, rel=0.02)
    moments = state_of("run/checkpoint-1")["optimizer"]["state"].values()
    assert {x.dtype for moment in moments for x in moment.values()} == {torch.float32}


def test_bf16_rounding_does_not_trip_gspos_narrow_clip():
    (line,) = train(CUSTOM, "--precision bf16 --algorithm gspo")
    assert line["train/kl"] > 1e-6  # the sampler does round differently
    assert line["train/clip_fraction"] == 0


@pytest.mark.parametrize("script", ONE_TURN)
def test_special_tokens_appear_as_often_as_the_chat_template_says(script, packed):
    tokenizer = character_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    start = tokenizer.bos_token_id
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", start)]
    )
    tokenizer.chat_template = "<s>{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    write_model(tiny_model("gpt2", vocab_size=258), tokenizer)
    write_task(script, prompt="[{'role': 'user', 'content': row['name']}]")
    train(script)
    counts = {(x.prompt_ids.count(start), x.prompt_ids.count(END)) for x in packed[-1][0]}
    assert counts == {(1, 1)}


@pytest.mark.parametrize("script", RL)
def test_equal_rewards_and_cut_off_samples_give_a_warning_that_names_a_flag(script, capsys):
    write_model(fixed_policy({A: 0.0, B: 0.0}).model)
    write_task(script, reward="0.35")
    (line,) = train(script)
    said = capsys.readouterr().err
    assert "raise --max_new_tokens" in said
    assert "nothing is learned" in said
    assert script not in GROUPED or line["train/grad_norm"] == 0


@pytest.mark.parametrize("script", TRAINING)
def test_the_micro_batch_size_changes_no_gradient(script):
    def gradient(budget):
        train(script, f"--token_budget {budget}", run=budget)
        moments = state_of(f"{budget}/checkpoint-1")["optimizer"]["state"].values()
        return torch.cat([moment["exp_avg"].flatten() for moment in moments])

    stops = [END, *range(94, 160)]  # for uneven lengths. None is ASCII, which a tool call needs
    write_model(tiny_model("gpt2", eos_token_id=stops))
    small, large = gradient("1"), gradient("4096")
    assert 0 < (small - large).norm() < 1e-4 * large.norm()


@pytest.mark.parametrize("script", RL)
def test_a_log_ratio_of_200_gives_a_finite_loss_and_gradient(script, monkeypatch):
    outputs = trierl.Policy.outputs

    def shifted(policy, batch, **options):
        result = outputs(policy, batch, **options)
        return result._replace(logprobs=result.logprobs + 200 * result.logprobs.requires_grad)

    monkeypatch.setattr(trierl.Policy, "outputs", shifted)
    (line,) = train(script)
    assert line["train/kl"] > 1e6
    assert all(map(math.isfinite, line.values()))


def test_a_step_whose_samples_are_all_masked_is_zero():
    write_model(fixed_policy({A: 0.0, B: 0.0}).model)
    (line,) = train(CUSTOM, "--algorithm dapo --mask_truncated --kl_coef 0.1")
    assert (line["train/loss"], line["train/grad_norm"]) == (0, 0)


@pytest.mark.parametrize("script", WITH_REFERENCE)
def test_the_reference_is_in_the_gradient(script):
    flags = "--max_steps 2 --learning_rate 1e-2 --kl_coef"
    weak, strong = (train(script, flags, x, run=x)[1]["train/grad_norm"] for x in ("1e-6", "1"))
    assert abs(weak - strong) > 1e-3 * weak


@pytest.mark.parametrize("script", WITH_REFERENCE)
def test_lora_from_an_sft_adapter_starts_at_no_kl_and_keeps_its_reference(script):
    lora = "--lora_rank 2 --learning_rate 1e-2 --max_steps 3 --eval_interval 3 --save_interval 2"
    train(SFT, lora, run="sft")
    write_task(script)
    lines = train(script, lora, "--kl_coef 0.1 --sft_model_path sft/final/adapter", run="straight")
    assert abs(reference_kl(lines[0])) < 1e-5 < abs(reference_kl(lines[2]))
    shutil.copytree("straight", "run", ignore=shutil.ignore_patterns("checkpoint-3", "final"))
    run_script(script, "--resume --output_dir run")
    assert_same_run(Path("run"), Path("straight"))


@pytest.mark.parametrize("fault", ["1 / 0", "float('nan')", "[1, 1]"])
@pytest.mark.parametrize("script", RL)
def test_a_broken_reward_is_named_with_its_row_and_progress_is_saved(script, fault, capsys):
    write_model()
    is_late = "any(len(x.read_text().splitlines()) > 1 for x in Path().glob('run/metrics.jsonl'))"
    write_task(script, reward=f"{fault} if {is_late} else len(text) % 2")
    error = error_of(capsys, script, *flags_of(script, "--max_steps 5"))
    assert ("`step`" if script == TAXI else "`reward`") in error
    assert "{'name': " in error
    assert [path.name for path in Path("run").glob("checkpoint-*")] == ["checkpoint-2"]


@pytest.mark.parametrize(
    ("task", "row", "answer"),
    [
        ("name_reversal", {"name": "emma"}, "amme\n\n"),
        ("24game", {"numbers": [4, 8, 9, 3]}, "8 + 4 = 12,\n9 + 3 = 12,\r\n12 + 12 = 24\n"),
        ("countdown", {"numbers": [3, 3, 8, 8], "target": 24}, "<answer>\n8/(3-\n8/3)</answer>\n"),
        ("target_word", {"text": "Well"}, "\nI liked\nit\n"),
        ("custom", {"question": "2 + 2?", "answer": "4"}, "\n4\r\n"),
    ],
)
def test_line_breaks_leave_a_right_answer_right(task, row, answer):
    assert trierl.load_task(task).assess([row], [answer]).correct.all()


@pytest.mark.parametrize("script", TRAINING)
def test_repeated_prompts_are_never_on_two_sides(script, monkeypatch):
    seen, setup = [], trierl.setup
    monkeypatch.setattr(trierl, "setup", lambda *a, **k: seen.append(setup(*a, **k)) or seen[0])
    Path("names.txt").write_text("".join(f"name{n % 30}\n" for n in range(200)))
    train(script, "--data names.txt")
    splits = seen[0][1]
    assert (len(splits.train), len(splits.dev), len(splits.test)) == (24, 3, 3)
    assert len({row["name"] for row in splits.all}) == 30
