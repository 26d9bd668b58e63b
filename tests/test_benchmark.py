import json
import runpy
import shlex
import shutil
import subprocess
import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

import pytest
import torch

from tests.helpers import ROOT, command, weights_of
from trierl import UserError
from trierl.core.algorithms import ALGORITHMS

needs_trl = pytest.mark.skipif(not find_spec("trl"), reason="needs TRL, from the dev extra")


def json_of(script, *flags):
    argv = [sys.executable, *command(script, *flags, "--json")]
    return json.loads(subprocess.run(argv, stdout=subprocess.PIPE, check=True).stdout)


@pytest.fixture
def import_benchmark(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")  # `measure` sets it, and this sets it back
    return import_module


@pytest.mark.slow
@needs_trl
def test_both_sides_do_the_same_work(sft_run, import_benchmark, monkeypatch, capfd):
    flags = "--steps 3 --device cpu --precision fp32 --no_breakdown --json --sft_model_path"
    monkeypatch.setattr("sys.argv", command("benchmarks/against_trl.py", flags, sft_run))
    import_benchmark("against_trl").main()
    result = json.loads(capfd.readouterr().out)
    ours, theirs = result["trierl"], result["trl"]
    assert [len(side[key]) for side in (ours, theirs) for key in ("seconds", "rewards")] == [4] * 4
    assert min(ours["rewards"]) > 0
    assert fmean(ours["rewards"]) == pytest.approx(fmean(theirs["rewards"]), abs=0.1)
    for side in (ours, theirs):
        assert side["seconds_per_step"] == pytest.approx(fmean(side["seconds"][1:]))  # no warm-up
        assert min(side["seconds_per_phase"].values()) > 0
        assert sum(side["seconds_per_phase"].values()) <= side["seconds_per_step"] * (1 + 1e-9)


@pytest.mark.parametrize(
    ("has_bf16", "precisions", "ratios"),
    [
        (True, ["bf16", "fp32"], [6, 0.25, 0.2, 3.5, 1.5]),
        (False, ["fp32", "fp32"], [3, 0.5, 0.1, 2.5, 1.25]),
    ],
)
def test_the_ratios_are_between_each_sides_faster_precision(
    has_bf16, precisions, ratios, import_benchmark, monkeypatch
):
    benchmark = import_benchmark("against_trl")
    seconds_and_gigabytes = {
        "ours": {"bf16": (2, 2), "fp32": (4, 4)},
        "trl": {"bf16": (20, 5), "fp32": (12, 8)},
        "flags": {"bf16": (7, 1), "fp32": (10, 1)},  # ours, with --packing none
        "skip": {"bf16": (3, 1), "fp32": (5, 1)},  # ours, with no sample left out
    }

    def measure(side, trial, **options):
        name = "trl" if side is benchmark.run_trl else next(iter(options), "ours")
        seconds, gigabytes = seconds_and_gigabytes[name][trial.precision]
        own = {"needed_gflop": [999, 30, 50], "no_signal_share": [0.5] * 3}
        figures = {"seconds_per_step": seconds, "peak_memory_gb": gigabytes}
        return {"precision": trial.precision, **figures, **own}

    monkeypatch.setattr(benchmark, "measure", measure)
    monkeypatch.setattr(benchmark, "matrix_rate", lambda device, precision: 100)
    monkeypatch.setattr(benchmark, "has_bf16", lambda: has_bf16)
    monkeypatch.setattr("sys.argv", ["against_trl.py", "--device", "cpu"])
    trial = benchmark.Trial(Path(), "", benchmark.SHAPES["names"], "cpu", steps=2, warmup_steps=1)
    found, sides = benchmark.compare(benchmark.parse_flags(), trial, micro_batch=1)
    assert [sides[name]["precision"] for name in ("trierl", "trl")] == precisions
    assert found.pop("matrix_gflops") == 100
    names = "speedup memory_ratio share_of_matrix_rate gain_from_sharing gain_from_skipping"
    assert found == pytest.approx(dict(zip(names.split(), ratios, strict=True)))


@needs_trl
def test_gradients_equal_trls(import_benchmark):
    benchmark = import_benchmark("gradients_against_trl")
    results = benchmark.compare(benchmark.CASES)
    with_no_peer = ALGORITHMS.keys() - {name.partition(",")[0] for name in results}
    assert with_no_peer == {"maxrl", "reinforce_pp"}
    for name, result in results.items():
        assert result.first < 1e-5 and result.second < 1e-5, name
        assert result.clipped_share > 0, name  # or else the clip was not compared


@needs_trl
def test_the_comparison_with_trl_notices_another_clip(import_benchmark, monkeypatch, capsys):
    benchmark = import_benchmark("gradients_against_trl")
    cases = {"grpo": ("--algorithm grpo --clip_high 0.1", {"loss_type": "grpo"})}
    monkeypatch.setattr(benchmark, "CASES", cases)
    monkeypatch.setattr("sys.argv", ["gradients_against_trl.py"])
    with pytest.raises(UserError, match="a gradient differs from TRL's"):
        benchmark.main()
    _, first, second, _ = capsys.readouterr().out.splitlines()[-1].split()
    assert float(first) < 1e-5 and float(second) > 1e-2  # every ratio is 1 in the first update


@pytest.mark.slow
def test_the_gpu_command_runs_on_a_cpu():
    words = command("benchmarks/gpu.py", "--device cpu --tiny --json --rows maths lora")
    lines = subprocess.check_output([sys.executable, *words]).splitlines()
    tests, ours, baseline, adapted, about = map(json.loads, lines)
    assert (tests, about["device"], adapted["row"]) == ({"tests": "passed"}, "cpu", "lora")
    assert baseline["side"] == ("trl" if find_spec("trl") else "packing_none")
    for side in [ours, adapted] if find_spec("trl") else [ours, adapted, baseline]:
        assert (side["prompt_tokens"], side["completion_tokens"]) == (13, 10)
        assert side["no_signal_share"] == [0]


def test_the_gpu_commands_figures_have_their_worked_values(import_benchmark, monkeypatch):
    benchmark, lines = import_benchmark("gpu"), []

    def measure(side, trial, **options):
        is_ours = side is benchmark.run_trierl and not options
        step, sampling = (2, 0.5) if is_ours else (10, 8)
        return {"seconds_per_step": step, "seconds_per_phase": {"sample": sampling}}

    monkeypatch.setattr(benchmark, "measure", measure)
    monkeypatch.setattr("sys.argv", ["gpu.py", "--device", "cpu", "--tiny"])
    benchmark.time_row(benchmark.parse_flags(), "maths", 0, lambda **line: lines.append(line))
    ours, baseline = lines[0], lines[-1]
    assert ours["sampled_tokens_per_second"] == 320  # 2 prompts x 8 samples x 10 tokens, in 0.5 s
    assert (baseline["sampled_tokens_per_second"], baseline["our_speedup"]) == (20, 5)


@pytest.mark.slow
def test_the_overhead_is_a_share_of_the_step(sft_run):
    result = json_of(
        "benchmarks/scaling.py", "--check overhead --steps 2 --sft_model_path", sft_run
    )
    side = result["trierl"]
    assert len(side["model_seconds"]) == len(side["seconds"]) == 3
    for in_model, whole in zip(side["model_seconds"], side["seconds"], strict=True):
        assert 0 < in_model < whole
    inside = sum(side["model_seconds"][1:]) / sum(side["seconds"][1:])  # without the warm-up
    assert result["share_outside_model"] == pytest.approx(1 - inside)


@pytest.mark.slow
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
