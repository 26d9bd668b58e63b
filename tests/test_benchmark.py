import json
import runpy
import shlex
import shutil
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from helpers import ROOT, command, run_script, weights_of

from trierl import UserError
from trierl.engine.cpu_linear import has_bf16


def json_of(script, *flags):
    argv = [sys.executable, *command(script, *flags, "--json")]
    return json.loads(subprocess.run(argv, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.skipif(not find_spec("trl"), reason="needs the trl extra")
def test_both_sides_do_the_same_work(sft_run):
    flags = ["--sft_model_path", sft_run, "--steps 3 --device cpu --no_breakdown"]
    result = json_of("benchmarks/against_trl.py", *flags)
    ours, theirs = result["trierl"], result["trl"]
    assert [len(side[key]) for side in (ours, theirs) for key in ("seconds", "rewards")] == [4] * 4
    assert min(ours["rewards"]) > 0
    assert sum(ours["rewards"]) / 4 == pytest.approx(sum(theirs["rewards"]) / 4, abs=0.1)
    assert result["speedup"] == theirs["seconds_per_step"] / ours["seconds_per_step"]
    for side in (ours, theirs):
        tried = side["seconds_by_precision"]
        assert set(tried) == ({"fp32", "bf16"} if has_bf16() else {"fp32"})
        assert side["seconds_per_step"] == tried[side["precision"]] == min(tried.values())
    assert result["memory_ratio"] == ours["peak_memory_gb"] / theirs["peak_memory_gb"]


def test_gradients_equal_trls(capsys):
    pytest.importorskip("trl")
    run_script("benchmarks/gradients_against_trl.py")  # it fails on a difference over 1e-5
    lines = capsys.readouterr().out.splitlines()[-8:]
    assert all(float(line.split()[-2]) < 1e-5 and line.split()[-1] != "0%" for line in lines)


def test_the_gpu_command_runs_on_a_cpu():
    words = command("benchmarks/gpu.py", "--device cpu --tiny --json --rows maths lora")
    lines = subprocess.check_output([sys.executable, *words]).splitlines()
    tests, ours, baseline, adapted, about = map(json.loads, lines)
    assert (tests, about["device"], adapted["row"]) == ({"tests": "passed"}, "cpu", "lora")
    for side in (ours, adapted, baseline)[: 2 if find_spec("trl") else 3]:
        assert (side["prompt_tokens"], side["completion_tokens"]) == (13, 10)
        assert side["no_signal_share"] == [0]
    assert baseline["our_speedup"] == baseline["seconds_per_step"] / ours["seconds_per_step"]


def test_the_overhead_is_a_share_of_the_step(sft_run):
    result = json_of(
        "benchmarks/scaling.py", "--check overhead --steps 2 --sft_model_path", sft_run
    )
    side = result["trierl"]
    assert len(side["model_seconds"]) == len(side["seconds"]) == 3
    assert 0 < result["share_outside_model"] < 1


def test_a_row_of_the_results_resumes_where_it_was_stopped(names):
    results = runpy.run_path(str(ROOT / "benchmarks/results.py"))
    tiny = "--max_steps 2 --batch_size 2 --eval_interval 0 --save_interval 1"
    recipe = results["Recipe"](
        sft=f"sft_train --model_name gpt-nano {tiny}",
        rl={"grpo": f"grpo_name_reversal {tiny}"},
        control=f"sft_train {tiny}",
        scoring={"limit": 4},
    )
    row = partial(results["run_row"], recipe, Path("row"), [0, 1], ["--data", str(names)])
    assert row().count("accuracy, %") == 3
    before, finished = weights_of("row/grpo-1/final"), Path("row/grpo-0/final").stat()
    for folder in ("final", "checkpoint-2"):
        shutil.rmtree(f"row/grpo-1/{folder}")
    assert row().count("accuracy, %") == 3
    torch.testing.assert_close(weights_of("row/grpo-1/final"), before, rtol=0, atol=0)
    assert Path("row/grpo-0/final").stat().st_mtime_ns == finished.st_mtime_ns
    for seeds, flags in [([0], ["--data", str(names)]), ([0, 1], [])]:
        with pytest.raises(UserError, match="was begun with --seeds 0 1 --data"):
            results["run_row"](recipe, Path("row"), seeds, flags)


def test_a_row_may_start_from_a_model_that_it_does_not_train(sft_run, names):
    results = runpy.run_path(str(ROOT / "benchmarks/results.py"))
    grpo = f"grpo_name_reversal --model_name {sft_run} --max_steps 1 --eval_interval 0"
    scoring = {"limit": 4, "num_samples": 1, "top_k": 50, "reference": str(sft_run)}
    recipe = results["Recipe"](sft="", base=str(sft_run), rl={"grpo": grpo}, scoring=scoring)
    table = results["run_row"](recipe, Path("row"), [0], ["--data", str(names)])
    assert table.index(str(sft_run)) < table.index("row/grpo-0")


def test_the_scripts_accept_every_command_of_the_results():
    for recipe in runpy.run_path(str(ROOT / "benchmarks/results.py"))["ROWS"].values():
        for line in filter(None, [recipe.sft, *recipe.rl.values(), recipe.control, recipe.teacher]):
            script, *flags = shlex.split(line)
            parse = runpy.run_path(str((ROOT / script).with_suffix(".py")))["parse_flags"]
            assert parse([script, *flags, "--model_name", "gpt-nano", "--seed", "7"]).seed == 7
