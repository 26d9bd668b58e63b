"""`trierl inspect` on real runs, on stored ones, and on those that a kill has cut short."""

import json
import random
import re
import runpy
import zipfile
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch

import trierl
from tests.every_script import GROUPED, INSTRUCTIONS, train, write_task
from tests.helpers import COUNTDOWN, CUSTOM, GRPO, ROOT, WORD, read_jsonl
from tests.inspect.test_inspect_checks import write_run
from trierl.cli.launcher import launch
from trierl.core.batch import Batch

ARCHIVES = sorted(ROOT.glob("tests/stored/*.zip"))
NANO = {"report_to": "none", "batch_size": 8, "eval_interval": 20, "eval_limit": 50}


@pytest.fixture
def inspect(capsys, monkeypatch):
    def printed(*words):
        monkeypatch.setenv("COLUMNS", "120")
        capsys.readouterr()
        launch(["inspect", *map(str, words)])
        return capsys.readouterr().out

    return printed


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def trained_from_sft(name, shown, rows, sft_steps, **how):
    """RL on `rows`, from a gpt-nano that has had a little SFT on `shown`."""
    sft = {"script": "sft_train", "task": "custom", "model_name": "gpt-nano", "batch_size": 16}
    sft |= {"max_steps": sft_steps, "learning_rate": 3e-3, "eval_interval": 0}
    trierl.train(**NANO | sft, data=shown, output_dir="sft")
    start = {"sft_model_path": "sft", "learning_rate": 1e-3, "test_limit": 0}
    metrics = trierl.train(**NANO, **start, **how, data=rows, output_dir=name).metrics
    assert metrics[-1]["train/avg_reward"] > metrics[0]["train/reward"] + 0.25


@pytest.mark.slow
def test_a_real_run_that_games_its_reward_is_flagged(inspect):
    rng = random.Random(0)
    rows = [{"prompt": f"Quiz {n}: ", "answer": rng.choice("ABCD")} for n in range(1000)]
    guesses = [rng.sample("ABCD", rng.choice([1, 1, 1, 1, 1, 2, 3])) for _ in rows]
    shown = [{**row, "answer": " or ".join(own)} for row, own in zip(rows, guesses, strict=True)]

    def mentions(row, completion):
        return float(row["answer"] in completion.split())

    how = {"reward": mentions, "max_new_tokens": 20, "max_steps": 60, "sft_steps": 150}
    trained_from_sft("quiz", shown, rows, **how)
    assert "WARNING (lists of guesses)" in inspect("quiz", "--report", "run.html")
    trierl.evaluate("quiz", data=rows, reward=mentions, num_samples=0, limit=10, report="eval.html")
    assert all("Warning (lists of guesses)" in Page(x).text for x in ("run.html", "eval.html"))


@pytest.mark.slow
@pytest.mark.parametrize("labels", ["ABCD", "NNNNNNNNNY"])
def test_a_real_run_that_learns_short_answers_is_not_flagged(labels, inspect):
    answers = random.Random(0).choices(labels, k=1000)
    rows = [{"prompt": f"{n:03} {answer}", "answer": answer} for n, answer in enumerate(answers)]
    how = {"reward": "exact", "max_new_tokens": 2, "max_steps": 80, "sft_steps": 45}
    trained_from_sft("honest", rows, rows, **how, num_samples_per_prompt=16)
    printed = inspect("honest")
    assert "Nothing looks wrong" in printed and "WARNING" not in printed


@pytest.mark.slow
def test_the_benchmark_finds_a_real_fall_and_passes_a_healthy_run(capsys, monkeypatch):
    cases = ["--cases", "learns", "rate-ruinous", "--seeds", "0"]
    monkeypatch.setattr("sys.argv", ["inspect_checks.py", "runs", *cases])
    runpy.run_path(str(ROOT / "benchmarks/inspect_checks.py"), run_name="__main__")
    said = capsys.readouterr()
    healthy, ruined = said.out.splitlines()[-2:]
    assert healthy.split() == ["learns", "no", "warning", "1"]
    assert "fell (1)" in re.split(", |  +", ruined)
    assert "the reward has fallen" in said.err


@pytest.mark.slow
@pytest.mark.parametrize("script", [x for x in GROUPED if x != INSTRUCTIONS])
def test_the_logged_advantages_are_those_in_the_loss(script, monkeypatch, inspect):
    spread, per_token = [], Batch.per_token

    def watched(batch, values):
        spread.append(values.flatten().tolist())
        return per_token(batch, values)

    monkeypatch.setattr(Batch, "per_token", watched)
    # None of these is the reward less its group's mean.
    algorithm = {GRPO: "--algorithm maxrl", COUNTDOWN: ""}.get(script, "--algorithm reinforce_pp")
    train(script, algorithm, "--log_samples all")
    lines = read_jsonl("run/samples.jsonl")
    turns = [sum(x["role"] == "assistant" for x in line.get("messages", [])) or 1 for line in lines]
    logged = torch.tensor([x["advantage"] for x in lines]).repeat_interleave(torch.tensor(turns))
    assert logged.any() and logged.tolist() == pytest.approx(spread[0], abs=1e-6)
    assert f"advantage {lines[0]['advantage']:+.2f}" in inspect("run")


def test_samples_that_were_dropped_or_masked_have_no_advantage(inspect):
    write_task(CUSTOM, reward="len(row['name']) % 2 and sum(text.encode()) % 3")
    train(CUSTOM, "--resample_rounds 1 --log_samples all")
    lines = read_jsonl("run/samples.jsonl")
    has_signal = [len({x["reward"] for x in lines if x["group"] == n}) > 1 for n in range(6)]
    assert {*has_signal} == {True, False}
    assert [x["advantage"] is not None for x in lines] == [has_signal[x["group"]] for x in lines]
    assert [x.get("solution") for x in lines[:5]] == ["ab", None, None, None, "ab"]

    train(CUSTOM, "--mask_truncated --log_samples all", run="masked")
    lines = read_jsonl("masked/samples.jsonl")
    assert all((x["advantage"] is None) == (x["stop_reason"] == "length") for x in lines)
    assert "not trained on, cut off" in inspect("masked")


def test_a_script_that_logs_no_advantages_is_shown_none(inspect):
    train(WORD, "--num_samples_per_prompt 4")
    printed = inspect("run")
    assert "did not log the advantages" in printed and "from group mean" in printed
    assert ", advantage" not in printed


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.stem)
def test_stored_runs_are_read_whole(archive, inspect):
    with zipfile.ZipFile(archive) as stored:
        stored.extractall()
    runs = [path.parent for path in Path().glob("*/run.json")]
    assert len(runs) >= 4
    for run in runs:
        printed = inspect(run / "final", "--report", "a.html", "--overwrite")
        assert "4 steps, finished" in printed and "WARNING" not in printed
        assert ("Step 4, " in Page("a.html").text) == (run.name != "sft_train")


def graded(rng, step):
    parts = [{"maths": x, "style": None} for x in (1, 0, 0)]
    own = {"prompt": f"Q{step}", "completion": f"A{step}"}
    return [{**own, "reward": x["maths"], "parts": x} for x in parts]


def test_early_and_late_samples_stand_side_by_side(inspect):
    write_run(lambda _, step: {"train/entropy": 61 - step}, graded)
    printed = re.sub(" +", " ", inspect("run"))
    assert "Step 1, 3 samples, mean reward 0.333 │ Step 60, 3 samples" in printed
    assert "reward 0 (maths 0), -0.33 from group mean, 2 times │ reward 0" in printed
    assert "Entropy per token 55.5 10.5 █" in printed
    assert "A20 │ A30" in re.sub(" +", " ", inspect("run", "--steps", 20, 30))


def test_a_run_cut_off_at_any_byte_can_be_inspected(inspect):
    run = write_run(group=graded, steps=3)
    for log in (run / "samples.jsonl", run / "metrics.jsonl"):
        whole = log.read_bytes()
        for size in range(len(whole), -1, -23):
            log.write_bytes(whole[:size])
            printed = inspect(run)
            assert "not finished" in printed and "WARNING" not in printed
        log.unlink()
    assert "0 steps" in inspect(run)


def test_a_half_written_group_is_left_out_and_damage_is_reported(inspect):
    log = write_run(group=graded) / "samples.jsonl"
    log.write_bytes(b'\xff\n[1]\n{"step": 1}\n' + log.read_bytes()[:-20])
    printed = inspect("run")
    assert "Step 59, 3 samples" in printed and "could not be read: 3." in printed


def test_text_stays_text_in_the_terminal_and_on_the_page(inspect):
    markup = "</pre><script>alert(1)</script><img src=x>[/b]:smile:{{7*7}}"
    nasty = f"\x1b[2J\x9b\u202e\ud800\r\nWARNING {markup}"

    def group(rng, step):
        own = {"prompt": f"{step}{nasty}", "solution": f"{nasty}{step}", "source": nasty}
        return [{**own, "completion": nasty, "reward": 1, "parts": {nasty: 1}}]

    names = [f"train/reward/source/{nasty}", f"reward/{nasty}", "reward/b"]
    write_run(lambda _, step: dict.fromkeys(names, step), group)
    printed = inspect("run", "--report", "a.html")
    assert all(line.isprintable() for line in printed.split("\n"))
    assert r"WARNING (one answer, in \x1b[2J\x9b\u202e\ud800\r\nWARNING" in printed
    assert "[/b]:smile:" in printed
    page = Page("a.html")
    assert page.tags.isdisjoint({"script", "img"}) and page.text.count(markup) > 10
    assert "Curves by source" in page.text


def test_wide_characters_keep_the_columns_straight(inspect):
    write_run(group=lambda *_: [{"prompt": "Q", "completion": "天" * 500, "reward": 0}], steps=2)
    lines = [line.partition("│")[0] for line in inspect("run").splitlines() if "│" in line]
    assert {len(line) + line.count("天") for line in lines} == {60}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "required: run"),
        ("missing", "missing: no such folder"),
        (".", r"not a run folder \(no run.json\); it holds newer, run"),
        ("newer", "written by a newer trierl"),
        ("run --steps 1 61", "--steps 61: no samples of it, in a run of 60 steps"),
        ("run --report run/run.json", "exists: pass --overwrite"),
        ("run --report missing/a.html", "a folder that exists"),
    ],
)
def test_a_wrong_command_is_one_error(words, message, inspect):
    write_run(group=graded)
    Path("newer").mkdir()
    Path("newer/run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(trierl.UserError, match=message):
        inspect(*words.split())
