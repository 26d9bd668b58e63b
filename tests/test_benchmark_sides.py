"""The maths shape of against_trl.py, and another checkout as a side."""

import json
import shutil
from importlib import import_module

import pytest

import trierl
from tests.helpers import ROOT, command


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")  # `measure` sets it, and this sets it back
    return import_module("against_trl")


def test_maths_has_distinct_problems_and_a_model_that_may_stop(benchmark, monkeypatch, tmp_path):
    monkeypatch.setattr("sys.argv", ["against_trl.py", "--shape=maths", "--model_name=gpt-nano"])
    trial = benchmark.prepare_trial(benchmark.parse_flags(), tmp_path)
    rows = json.loads((tmp_path / "rows.json").read_text())["train"]
    assert (trial.shape.prompts, trial.shape.completion_tokens, trial.lora_rank) == (8, 512, 16)
    assert len({row["prompt"][0]["content"] for row in rows}) == len(rows) == 128
    assert benchmark.trl_row(benchmark.workloads.TASK, rows[0])["prompt"] == rows[0]["prompt"]
    saved, stock = (trierl.load_policy(str(x)) for x in (tmp_path / "model", "gpt-nano"))
    assert saved.stop_ids == stock.stop_ids


def test_a_folder_that_is_no_checkout_is_refused(benchmark, monkeypatch, tmp_path):
    monkeypatch.setattr("sys.argv", ["against_trl.py", f"--checkout={tmp_path}"])
    with pytest.raises(trierl.UserError, match="it has no grpo_name_reversal"):
        benchmark.parse_flags()


@pytest.mark.slow
def test_a_checkout_runs_its_own_package_on_the_same_rows(
    benchmark, sft_run, monkeypatch, tmp_path, capfd
):
    other = tmp_path / "other"
    shutil.copytree(ROOT / "trierl", other / "trierl")
    shutil.copytree(ROOT / "data", other / "data")
    for name in (benchmark.SCRIPT, "pyproject.toml"):
        shutil.copy(ROOT / name, other)
    with (other / "trierl/__init__.py").open("a") as file:
        file.write("print('the other package')\n")
    flags = "--steps 1 --device cpu --precision fp32 --no_breakdown --no_trl --json --checkout"
    words = flags, other, "--sft_model_path", sft_run
    monkeypatch.setattr("sys.argv", command("benchmarks/against_trl.py", *words))
    benchmark.main()
    printed = capfd.readouterr()
    result = json.loads(printed.out)
    ours, theirs = result["trierl"], result["checkout"]
    assert "the other package" in printed.err
    assert ours["rewards"] == theirs["rewards"]
    assert result["speedup_over_checkout"] == theirs["seconds_per_step"] / ours["seconds_per_step"]
