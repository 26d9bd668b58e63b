"""The completion limit that nobody chose, and the preflight's order, time and advice."""

import json
import math
from pathlib import Path

import pytest

import trierl
from tests.helpers import (
    CUSTOM,
    QUIET,
    eval_json,
    fixed_policy,
    read_jsonl,
    run_script,
    tiny_policy,
)
from trierl.preflight import lengths, probe, reward_checks
from trierl.run.metrics import stall_reasons

RUN = f"--model_name model --data sums.csv --output_dir run --test_limit 0 {QUIET}"
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}:"


@pytest.fixture(autouse=True)
def sums(isolated):
    Path("sums.csv").write_text("question,answer\n" + "".join(f"{n}+0,{n}\n" for n in range(50)))


def save_model(mean_length, template=TEMPLATE):
    """It writes digits and spaces, and stops at each token with a chance of 1 / mean_length."""
    tokenizer = tiny_policy().tokenizer
    logits = {tokenizer.encode(character)[0]: 0.0 for character in "1 "}
    model = fixed_policy({**logits, 256: math.log(2 / (mean_length - 1))}).model
    tokenizer.chat_template = template
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")


def check(*flags):
    run_script(CUSTOM, RUN, "--check", *flags)
    return json.loads(Path("run/preflight.json").read_text())


def test_the_limit_fits_what_the_model_writes_and_is_printed_after_the_data(capsys, monkeypatch):
    save_model(30)
    before_sampling, sample = [], probe.sample

    def watched(*args, **kwargs):
        before_sampling.append(capsys.readouterr().err)
        return sample(*args, **kwargs)

    monkeypatch.setattr(probe, "sample", watched)
    found = check("--reward number")
    assert 64 <= found["max_new_tokens"] <= 128  # nine in ten end within 68 tokens
    assert found["truncated_share"] <= 0.1
    (early,) = before_sampling  # the preflight uses the same samples
    assert all(text in early for text in ("prompt from 'question'", "'0+0:'", "gold 1.0"))
    later = capsys.readouterr().err
    assert f"limit: {found['max_new_tokens']} new tokens (29 of the model's 32 samples" in later
    assert "model reads" not in later

    given = check(f"--reward number --max_new_tokens {found['max_new_tokens']}")
    same = "first_sample", "sampled_accuracy", "truncated_share", "signal_share"
    assert [given[key] for key in same] == [found[key] for key in same]
    assert given["limit_reason"] is None


def test_a_run_keeps_its_limit_and_eval_measures_a_model_that_has_none(capsys, monkeypatch):
    save_model(30)
    flags = "--task custom --data sums.csv --reward number --num_samples 0"
    eval_json(capsys, "model", flags, "--items items.jsonl")
    assert len(read_jsonl("items.jsonl")[0]["completion"]) >= 48  # greedy, it never stops
    run_script(CUSTOM, RUN, "--reward number --max_steps 1 --eval_interval 0")
    limit = json.loads(Path("run/run.json").read_text())["flags"]["max_new_tokens"]
    monkeypatch.setattr(probe, "sample", None)
    run_script(CUSTOM, "--resume --output_dir run --max_steps 2")
    assert json.loads(Path("run/run.json").read_text())["flags"]["max_new_tokens"] == limit > 16
    eval_json(capsys, "run --num_samples 0 --items items.jsonl --overwrite")
    assert len(read_jsonl("items.jsonl")[0]["completion"]) == limit


@pytest.mark.parametrize(
    ("length", "template", "flags", "limit"),
    [
        (30, TEMPLATE, "--reward exact", 16),
        (1e6, TEMPLATE + "<think>", "--reward exact", 48),
        (1e6, TEMPLATE, "--reward number", 48),
        (1e6, None, "--reward number", 32),
        (2, TEMPLATE, "--reward number", 16),
        (30, TEMPLATE, "--reward number --model_name gpt-nano", 16),
    ],
)
def test_the_limit_follows_the_reward_and_the_model(length, template, flags, limit, monkeypatch):
    monkeypatch.setattr(lengths, "CPU_CEILING", 48)
    monkeypatch.setattr(lengths, "BASE_MODEL_LIMIT", 32)
    save_model(length, template)
    assert check(flags)["max_new_tokens"] == limit


@pytest.mark.parametrize(("own", "is_kept"), [({}, False), ({"max_new_tokens": 64}, True)])
def test_a_tasks_own_limit_is_kept(own, is_kept):
    save_model(60)
    rows = [{"n": str(n)} for n in range(20)]
    task = trierl.Task(rows=rows, prompt=lambda row: row["n"], reward=lambda *_: 0.0, **own)
    trierl.train(task=task, model_name="model", check=True, output_dir="run", device="cpu")
    limit = json.loads(Path("run/preflight.json").read_text())["max_new_tokens"]
    assert (limit == 64) == is_kept


@pytest.mark.slow
@pytest.mark.parametrize("packing", ["trie", "none"])
def test_sampling_stops_when_its_time_is_up_and_the_limit_is_not_blamed(packing, monkeypatch):
    monkeypatch.setattr(probe, "SECONDS", 0.0)
    save_model(1e6)
    found = check("--reward number --max_new_tokens 400 --packing", packing)
    assert found["ran_out_of_time"]
    assert len(found["first_sample"]["completion"]) == 1
    assert ["sampling was stopped" in warning for warning in found["warnings"]] == [True]


def test_a_slow_reward_is_asked_about_fewer_rows(monkeypatch):
    save_model(2)
    assert check("--reward number")["reward"]["gold"]["rows"] == 40
    monkeypatch.setattr(reward_checks, "REWARD_SECONDS", 0.0)
    assert check("--reward number")["reward"]["gold"]["rows"] == reward_checks.REWARD_BATCH


def test_samples_that_are_cut_off_come_first_and_are_not_blamed_on_sft():
    save_model(1e6)
    Path("sums.csv").write_text("question,answer\n" + "".join(f"{n}?,7\n" for n in range(50)))
    first, *others = check("--reward number --max_new_tokens 4")["warnings"]
    assert first.endswith("most answers are cut off by the length limit: raise --max_new_tokens")
    assert "another row's answer" in others[-1]
    assert "SFT" not in "".join(others)
    first, second, *_ = check("--reward exact")["warnings"]
    assert "bare answer" in first
    assert "--reward contains" in second
    assert "cut off" not in second  # more room would not help


@pytest.mark.parametrize("has_answers", [False, True])
def test_sft_is_suggested_only_for_data_with_answers(has_answers, capsys):
    save_model(2)
    if not has_answers:
        Path("sums.csv").write_text("question\n" + "".join(f"{n}?\n" for n in range(50)))
    run_script(CUSTOM, RUN, "--reward regex:z --max_steps 1 --eval_interval 0")
    said = [line for line in capsys.readouterr().err.splitlines() if "all wrong" in line]
    assert ["SFT" in line for line in said] == [has_answers] * 2  # before training, and in it


@pytest.mark.parametrize(("cut_off", "cause"), [(1, "are cut off"), (0, "has collapsed")])
def test_equal_openings_that_are_cut_off_are_no_collapse(cut_off, cause):
    figures = {
        "truncated_share": cut_off,
        "no_signal_share": 1,
        "identical_share": 1,
        "accuracy": 0,
    }
    assert cause in stall_reasons(figures, None, has_answers=False)[-1]
