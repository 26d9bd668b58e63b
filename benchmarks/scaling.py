"""How a GRPO step's time and memory grow, and how much of a small model's step is not the model.

    python benchmarks/scaling.py --sft_model_path checkpoints/sft --check prompts
    python benchmarks/scaling.py --check length
    python benchmarks/scaling.py --sft_model_path checkpoints/demo/sft --check overhead

prompts   name reversal with 16 prompts a step, and with 160
length    completions of 4,096 tokens, on a new model of a preset's size
overhead  name reversal: the share of a step outside forward, backward and the optimizer
"""

import json
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs from a plain clone too

import torch
import workloads
from measuring import Result, Trial, measure, run_trierl, table
from transformers import GPT2LMHeadModel, PreTrainedModel
from workloads import SHAPES, Shape

import trierl
from trierl.cli.parser import Parser
from trierl.config import at_least
from trierl.engine.logprobs import OutputLayer
from trierl.model.meter import Meter
from trierl.model.presets import PRESETS, build_preset


def parse_flags() -> Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--check", choices=["prompts", "length", "overhead"], default="length", help="see above")
    add("--sft_model_path", help="a name-reversal checkpoint, for prompts and overhead")
    add("--model_name", choices=PRESETS, default="gpt-micro", help="the size, for length")
    add("--max_new_tokens", type=at_least(1), default=4096, help="for length")
    add("--steps", type=at_least(1), help="timed steps (default: 200 for overhead, else 2)")
    add("--json", action="store_true", help="print one JSON object")
    return parser.parse_args()


def run_with_clocks(trial: Trial) -> Result:
    """Adds `model_seconds` for each step: in its modules, backward and the optimizer."""
    seconds, depth = [0.0], 0

    def clocked(work: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            nonlocal depth
            start, depth = time.perf_counter(), depth + 1
            try:
                return work(*args, **kwargs)
            finally:
                depth -= 1
                seconds[-1] += 0 if depth else time.perf_counter() - start

        return run

    def reset(meter: Meter) -> None:  # each step begins with it
        seconds.append(0.0)
        stock_reset(meter)

    stock_reset = Meter.reset
    with (
        patch.object(Meter, "reset", reset),
        patch.object(PreTrainedModel, "__call__", clocked(PreTrainedModel.__call__)),
        patch.object(OutputLayer, "linear", clocked(OutputLayer.linear)),
        patch.object(torch.Tensor, "backward", clocked(torch.Tensor.backward)),
        patch.object(trierl.Optimizer, "step", clocked(trierl.Optimizer.step)),
    ):
        return {**run_trierl(trial), "model_seconds": seconds[1:]}


def run_check(args: Namespace, folder: Path) -> tuple[Result, dict[str, Result]]:
    """The figures, and the sides that they come from."""
    steps = args.steps or (200 if args.check == "overhead" else 2)
    if args.check == "length":
        shape, (model, tokenizer) = Shape(1, 16, args.max_new_tokens), build_preset(args.model_name)
        model.config.n_positions = shape.prompt_tokens + shape.completion_tokens
        workloads.write_workload(folder, GPT2LMHeadModel(model.config), tokenizer, shape)
        side = measure(run_trierl, Trial(folder, workloads.__file__, shape, "cpu", steps, 0))
        return {x: side[x] for x in ("completion_tokens", "peak_memory_gb")}, {"trierl": side}

    if not args.sft_model_path:
        raise trierl.UserError(f"--check {args.check} needs --sft_model_path")
    workloads.write_names(folder, args.sft_model_path, "test")
    trial = Trial(folder, "name_reversal", SHAPES["names"], "cpu", steps, warmup_steps=1)
    if args.check == "overhead":
        side = measure(run_with_clocks, trial)
        share = 1 - trial.mean(side["model_seconds"]) / side["seconds_per_step"]
        return {"share_outside_model": share}, {"trierl": side}
    larger = replace(trial, shape=replace(trial.shape, prompts=10 * trial.shape.prompts))
    few, many = measure(run_trierl, trial), measure(run_trierl, larger)
    ratios = {
        "time_ratio": many["seconds_per_step"] / few["seconds_per_step"],
        "memory_ratio": many["peak_memory_gb"] / few["peak_memory_gb"],
    }
    return ratios, {"16_prompts": few, "160_prompts": many}


def main() -> None:
    args = parse_flags()
    with tempfile.TemporaryDirectory() as folder:
        figures, sides = run_check(args, Path(folder))
    print(json.dumps({**figures, **sides}) if args.json else table(sides, figures))


if __name__ == "__main__":
    trierl.run_script(main)
