"""One side of a speed benchmark, in a process of its own so that its peak memory is its own."""

import json
import os
import runpy
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from workloads import GROUP, LEARNING_RATE, Shape

import trierl
from trierl.core.trie import build_trie
from trierl.engine import cpu_linear
from trierl.engine.precision import DTYPES
from trierl.engine.probe import runs_on_trie
from trierl.run.metrics import peak_bytes

Result = dict[str, Any]
SCRIPT = "grpo_name_reversal.py"


@dataclass(frozen=True)
class Trial:
    """What every side of a comparison is given."""

    folder: Path  # with model/ and rows.json
    task: str
    shape: Shape
    device: str
    steps: int
    warmup_steps: int
    precision: str = "fp32"
    random_weights: bool = False  # model/ then has a config alone, and nothing is saved
    deadline: float | None = None  # by time.time()
    lora_rank: int = 0  # of adapters on the language model's linear layers

    @property
    def model_class(self) -> Any:
        return AutoModelForImageTextToText if self.shape.has_images else AutoModelForCausalLM

    @property
    def all_steps(self) -> int:
        return self.warmup_steps + self.steps

    def mean(self, per_step: Sequence[float]) -> float:
        return fmean(per_step[self.warmup_steps :])


def measure(side: Callable[..., Result], trial: Trial, **options: Any) -> Result:
    """Call `side` in a new process. It returns `seconds` for each step, and any `phases`."""
    # One GPU for every side: TRL would spread over all that it sees.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    report = trial.folder / "result.json"
    process = get_context("spawn").Process(target=_measure, args=(side, trial, options, report))
    process.start()
    process.join(trial.deadline and max(0, trial.deadline - time.time()))
    if process.is_alive():
        process.kill()
        raise trierl.UserError(f"{side.__name__} ran out of time")
    if process.exitcode:
        raise trierl.UserError(f"{side.__name__} ended with status {process.exitcode}; see above")
    return json.loads(report.read_text())


def _measure(side: Callable[..., Result], trial: Trial, options: Result, report: Path) -> None:
    os.dup2(2, 1)  # stdout is for the benchmark's result
    with _without_weight_files(trial) if trial.random_weights else nullcontext():
        result = side(trial, **options)
    phases = {name: trial.mean(seconds) for name, seconds in result.pop("phases", {}).items()}
    summary = {"seconds_per_step": trial.mean(result["seconds"]), "seconds_per_phase": phases}
    memory = {"peak_memory_gb": peak_bytes(torch.device(trial.device)) / 1e9}
    report.write_text(json.dumps({"precision": trial.precision, **summary, **memory, **result}))


@contextmanager
def _without_weight_files(trial: Trial) -> Iterator[None]:
    """Writing and reading a 7B model would take longer than the steps that are timed."""

    def build(folder: Path, dtype: torch.dtype, **options: Any) -> Any:
        torch.manual_seed(0)
        with torch.device(trial.device):
            model = trial.model_class.from_config(AutoConfig.from_pretrained(folder), dtype=dtype)
        report: dict[str, list[str]] = {"missing_keys": [], "mismatched_keys": []}
        return (model, report) if options.get("output_loading_info") else model

    with (
        patch.object(trial.model_class, "from_pretrained", build),
        patch("trierl.run.checkpoints.save_model"),
    ):
        yield


def _script_flags(trial: Trial) -> list[str]:
    shape = trial.shape
    settings = {
        "task": trial.task,
        "sft_model_path": trial.folder / "model",
        "data": trial.folder / "rows.json",
        "output_dir": trial.folder / "run",
        "device": trial.device,
        "precision": trial.precision,
        "max_steps": trial.all_steps,
        "batch_size": shape.prompts,
        "num_samples_per_prompt": GROUP,
        "ppo_epochs": shape.passes,
        "max_new_tokens": shape.completion_tokens,
        "learning_rate": LEARNING_RATE,
        "lora_rank": trial.lora_rank,
        "eval_interval": 0,
        "report_to": "none",
    }
    return ["--overwrite", *(f"--{flag}={value}" for flag, value in settings.items())]


def _logged_figures(trial: Trial) -> Result:
    lines = (trial.folder / "run/metrics.jsonl").read_text().splitlines()
    steps = [json.loads(line) for line in lines]
    return {
        "seconds": [step["time/step"] for step in steps],
        "phases": {
            x: [step[f"time/{x}"] for step in steps] for x in ("sample", "reward", "update")
        },
        "sampler_gap": max(step.get("train/sampler_gap", 0) for step in steps),
        "rewards": [step["train/reward"] for step in steps],
        "no_signal_share": [step["train/no_signal_share"] for step in steps],
        "completion_lengths": [step["train/completion_length"] for step in steps],
        "peak_memory_by_step": [step["time/peak_memory_gb"] for step in steps],
    }


def drop_our_environment() -> None:
    """For a side that is not ours, before its first product. Importing trierl has set these."""
    for name in cpu_linear.CACHED_KERNELS:
        os.environ.pop(name, None)


def run_checkout(trial: Trial, *, checkout: Path) -> Result:
    """The script and the package of another checkout, such as the last release."""
    drop_our_environment()
    os.environ["PYTHONPATH"] = str(checkout)  # this process is the side's own
    run_command(checkout / SCRIPT, *_script_flags(trial))
    figures = _logged_figures(trial)
    return {**figures, "peak_memory_gb": max(figures["peak_memory_by_step"])}


def run_trierl(trial: Trial, *, skip: bool = True, flags: Sequence[str] = ()) -> Result:
    """grpo_name_reversal.py as users run it. Without `skip`, zero advantages are run too."""
    script, pack, seen = str(trierl.bundled(SCRIPT)), trierl.Policy.pack, []

    def watched_pack(policy: trierl.Policy, samples: Any, keep: Any = None) -> list[trierl.Batch]:
        batches = pack(policy, samples, keep if skip else None)
        seen.append((policy, samples, [sample for batch in batches for sample in batch.samples]))
        return batches

    sys.argv = [script, *_script_flags(trial), *flags]
    with patch.object(trierl.Policy, "pack", watched_pack):
        runpy.run_path(script, run_name="__main__")
    # An update is three products with each weight, or two with a frozen one.
    products = (2 if trial.lora_rank else 3) * trial.shape.passes
    return {
        **_logged_figures(trial),
        "uses_trie": runs_on_trie(seen[-1][0].runner, [x.prompt_ids for x in seen[-1][1]]),
        "kernels": seen[-1][0].kernels.parts,
        "prompt_tokens": fmean(len(x.prompt_ids) for _, drawn, _ in seen for x in drawn),
        "completion_tokens": fmean(len(x.completion_ids) for _, drawn, _ in seen for x in drawn),
        "needed_gflop": [
            _forward_gflop(policy, drawn) + products * _forward_gflop(policy, trained)
            for policy, drawn, trained in seen
        ],
    }


def _forward_gflop(policy: trierl.Policy, samples: Sequence[trierl.Sample]) -> float:
    """In products with weights, if each distinct prefix runs once. Attention is not counted."""
    if not samples:
        return 0.0
    trie = build_trie([sample.input_ids for sample in samples])
    paths = zip(trie.paths, samples, strict=True)
    predicting = {node for path, x in paths for node in path[-len(x.completion_ids) :].tolist()}
    layers = [x for x in policy.model.base_model.modules() if not isinstance(x, torch.nn.Embedding)]
    body = sum(w.numel() for x in layers for w in x.parameters(recurse=False) if w.dim() > 1)
    head = policy.model.get_output_embeddings().weight.numel()
    return 2 * (body * len(trie) + head * len(predicting)) / 1e9


def matrix_rate(device: str, precision: str) -> float:
    """This machine's best GFLOP/s on a large product."""
    size = 8192 if device == "cuda" else 2048
    matrix, seconds = torch.randn(size, size, device=device, dtype=DTYPES[precision]), []
    for _ in range(6):
        start = time.perf_counter()
        is_ours = cpu_linear.suits(matrix, matrix)
        (cpu_linear.product(matrix, matrix) if is_ours else matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds) / 1e9


def run_command(*words: str | Path, timeout: float | None = None) -> None:
    try:
        subprocess.run([sys.executable, *words], stdout=sys.stderr, timeout=timeout, check=True)
    except subprocess.SubprocessError as error:
        ending = "ran out of time" if isinstance(error, subprocess.TimeoutExpired) else "failed"
        raise trierl.UserError(f"python {words[0]} {words[1]} {ending}; see above") from None


def table(sides: Mapping[str, Result], figures: Mapping[str, float]) -> str:
    lines = [f"{'':18}{'s/step':>8}{'GB':>7}  seconds by phase"]
    for name, side in sides.items():
        phases = ", ".join(f"{x} {time:.3f}" for x, time in side["seconds_per_phase"].items())
        figures_of_side = f"{side['seconds_per_step']:8.3f}{side['peak_memory_gb']:7.2f}"
        lines += [f"{name:14}{side['precision']}{figures_of_side}  {phases}"]
    lines += [f"{name.replace('_', ' ')}: {figure:.2f}" for name, figure in figures.items()]
    return "\n".join(lines)
