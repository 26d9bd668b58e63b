"""Run the GPU tests, and then time GRPO steps against TRL, the most important row first.

    pip install -e ".[dev,trl]"
    python benchmarks/gpu.py
    python benchmarks/gpu.py --only plan --gpu_gb 24    # the memory plans, with no GPU
    python benchmarks/gpu.py --device cpu --tiny         # only to try the command

It needs no network: the models have real sizes and random weights. So samples share their prompts
and nothing else, all run to their length limit, and no advantage is zero. Without TRL, the baseline
is --packing none, which is `generate` and a padded update.
"""

import json
import os
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs from a plain clone too

import torch
import transformers
import workloads
from against_trl import run_trl
from measuring import Result, Trial, measure, run_command, run_trierl
from workloads import GROUP, SHAPES, Shape

import trierl
from trierl.cli.parser import Parser
from trierl.config import positive
from trierl.core.extras import require
from trierl.model.devices import choose_device, choose_precision
from trierl.model.memory_plan import Job, ModelSize, plan_memory

TESTS = Path(__file__).resolve().parents[1] / "tests"
MATHS = Shape(32, 128, 512)
TINY = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "vocab_size": 500,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
FIGURES = [
    *("seconds_per_step", "seconds_per_phase", "peak_memory_gb", "uses_trie", "kernels"),
    *("sampler_gap", "prompt_tokens", "completion_tokens", "no_signal_share"),
]


@dataclass(frozen=True)
class Row:
    model: str  # as `workloads.model_config` takes it
    shape: Shape
    steps: int  # timed
    target: str
    trl_micro_batch: int = 0  # 0 runs no baseline
    lora_rank: int = 0
    against_vllm: bool = False  # TRL samples with vLLM too


ROWS = {
    "maths": Row("0.5B", MATHS, 2, "6 times TRL", trl_micro_batch=16),
    "names": Row("135M", SHAPES["names"], 8, "5 times TRL", trl_micro_batch=128),
    "images": Row(
        workloads.VISION_MODEL,
        replace(SHAPES["images"], prompts=32),
        4,
        "none",
        trl_micro_batch=64,
        lora_rank=workloads.LORA_RANK,
    ),
    "lora": Row("7B", MATHS, 1, "8,000 sampled tokens a second on an H100", lora_rank=16),
    "hybrid": Row("Qwen3.5-0.8B", Shape(32, 100, 64), 1, "2 times TRL", trl_micro_batch=8),
}
if find_spec("vllm"):
    ROWS["vllm"] = Row(
        "0.5B", Shape(32, 512, 256), 2, "1.5 times TRL with vLLM", 16, against_vllm=True
    )


def parse_flags() -> Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--device", default="cuda", choices=["cuda", "cpu"], help="of the tests and the timings")
    add("--rows", nargs="+", choices=ROWS, default=[*ROWS], help="to time")
    add("--only", choices=["tests", "benchmark", "plan"], help="(default: tests, then benchmark)")
    add("--minutes", type=positive, default=7.75, help="whatever runs then is ended")
    add("--gpu_gb", type=positive, default=24.0, help="the memory that --only plan assumes")
    add("--tiny", action="store_true", help="shrink every model and shape")
    add("--json", action="store_true", help="print one JSON object for each result")
    return parser.parse_args()


def print_plans(gigabytes: float) -> None:
    job = Job(gigabytes * 1e9, is_cuda=True, precision="bf16", prompt_tokens=128, new_tokens=1024)
    adapted = replace(job, lora_rank=16)
    for title, own in [
        ("0.5B, all weights", job),
        ("7B, LoRA", adapted),
        ("7B, LoRA in 4 bits", replace(adapted, load_in_4bit=True)),
    ]:
        with torch.device("meta"):
            config = workloads.model_config(title.partition(",")[0])
            model = transformers.AutoModelForCausalLM.from_config(config)
        plan = plan_memory(ModelSize.of(model), own)
        print(f"{title}: {plan.describe() if plan.fits else 'does not fit'}")


def fewest_layers(row: Row, usual: int) -> int:
    """A hybrid's fourth layer is its first that attends."""
    return 4 if row.model in workloads.HYBRIDS else usual


@contextmanager
def trial_of(args: Namespace, row: Row, deadline: float, **sizes: int) -> Iterator[Trial]:
    shape, steps, warmup_steps = row.shape, row.steps, 2 if row.steps > 2 else 1
    if args.tiny:
        sizes, steps, warmup_steps = {**TINY, "num_hidden_layers": fewest_layers(row, 1)}, 1, 0
        shape = replace(shape, prompts=2, prompt_tokens=13, completion_tokens=10)
    config = workloads.model_config(row.model, **sizes)
    precision = choose_precision("auto", torch.device(args.device))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        workloads.write_random_workload(folder, config, shape)
        how = args.device, steps, warmup_steps, precision
        trial = Trial(folder, workloads.__file__, shape, *how, random_weights=True)
        yield replace(trial, deadline=deadline, lora_rank=row.lora_rank)


def fill_compiler_cache(args: Namespace, row: Row, deadline: float) -> None:
    """A few layers compile the graphs that all of them use, while the tests run."""
    small = replace(row, shape=replace(row.shape, prompts=2, completion_tokens=4))
    with trial_of(args, small, deadline, num_hidden_layers=fewest_layers(row, 2)) as trial:
        measure(run_trierl, replace(trial, steps=1, warmup_steps=0), flags=["--token_budget=2048"])


def with_weight_files(trial: Trial) -> Trial:
    """TRL's vLLM loads the model from its folder."""
    config = transformers.AutoConfig.from_pretrained(trial.folder / "model")
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(trial.folder / "model")
    return replace(trial, random_weights=False)


def time_row(args: Namespace, name: str, deadline: float, report: Callable[..., None]) -> None:
    row = ROWS[name]

    def summary(side: Result) -> Result:
        tokens = trial.shape.prompts * GROUP * trial.shape.completion_tokens
        rate = tokens / side["seconds_per_phase"]["sample"]
        return {"sampled_tokens_per_second": rate, **{x: side[x] for x in FIGURES if x in side}}

    with trial_of(args, row, deadline) as trial:
        ours = measure(run_trierl, trial)
        report(row=name, side="trierl", **summary(ours), target=row.target)
        if find_spec("vllm"):
            with_vllm = measure(run_trierl, trial, flags=["--sampler=vllm"])
            report(row=name, side="trierl_vllm", **summary(with_vllm))
        if not row.trl_micro_batch:
            return
        micro_batch = min(row.trl_micro_batch, trial.shape.prompts * GROUP)
        if row.against_vllm and find_spec("vllm") and find_spec("trl"):
            on_vllm = {"use_vllm": True, "vllm_enable_sleep_mode": True}
            theirs = measure(run_trl, with_weight_files(trial), micro_batch=micro_batch, **on_vllm)
            speedup = theirs["seconds_per_step"] / with_vllm["seconds_per_step"]
            report(row=name, side="trl_vllm", **summary(theirs), our_speedup=speedup)
            return
        if find_spec("trl"):
            side, theirs = "trl", measure(run_trl, trial, micro_batch=micro_batch)
        else:
            side, theirs = "packing_none", measure(run_trierl, trial, flags=["--packing=none"])
        speedup = theirs["seconds_per_step"] / ours["seconds_per_step"]
        report(row=name, side=side, **summary(theirs), our_speedup=speedup)


def run_tests(args: Namespace, deadline: float) -> None:
    require("pytest", "the GPU tests")
    workers = ["-n", "8"] if args.device == "cuda" and find_spec("xdist") else []
    chosen = (
        "gpu or test_kernels or fused_draw or fused_logprobs or fused_kernels"
        if args.device == "cuda"
        else "skips_the_blocks"
    )
    words = TESTS, "-q", "--tb=short", "-k", f"({chosen}) and not (compiles_for or on_a_cpu)"
    # At most half the time, so that the first row is always reached.
    run_command("-m", "pytest", *words, *workers, timeout=(deadline - time.time()) / 2)


def main() -> None:
    args = parse_flags()
    if args.only == "plan":
        return print_plans(args.gpu_gb)
    choose_device(args.device)
    os.environ["HF_HUB_OFFLINE"] = "1"
    start, problems = time.time(), []
    deadline, rows = start + 60 * args.minutes, [] if args.only == "tests" else args.rows

    def report(**figures: Any) -> None:
        rounded = json.loads(json.dumps(figures), parse_float=lambda x: float(f"{float(x):.4g}"))
        lines = (f"  {name}: {value}" for name, value in rounded.items())
        print(json.dumps(figures) if args.json else "\n".join(lines).strip(), flush=True)

    def attempt(part: str, work: Callable[..., None], *given: Any) -> None:
        """Time on a GPU is dear, so a part that fails does not cost the rest."""
        try:
            work(*given)
        except trierl.UserError as error:
            problems.append(f"{part}: {error}")

    with ThreadPoolExecutor() as pool:
        for name in rows if args.device == "cuda" else ():
            pool.submit(attempt, name, fill_compiler_cache, args, ROWS[name], deadline)
        if args.only != "benchmark":
            attempt("tests", run_tests, args, deadline)
            report(tests="failed" if any(x.startswith("tests") for x in problems) else "passed")
    for name in rows:
        attempt(name, time_row, args, name, deadline, report)
    report(
        device=torch.cuda.get_device_name() if args.device == "cuda" else "cpu",
        torch=torch.__version__,
        transformers=transformers.__version__,
        minutes=(time.time() - start) / 60,
    )
    if problems:
        raise trierl.UserError("; ".join(problems))


if __name__ == "__main__":
    trierl.run_script(main)
