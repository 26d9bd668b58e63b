"""Time steps of grpo_tools.py against TRL's GRPOTrainer, and with a slow tool.

    pip install -e ".[trl]"
    python benchmarks/tools.py CHECKPOINT
    python benchmarks/tools.py CHECKPOINT --slow_tool

CHECKPOINT has had SFT on the task `tools`, so that it calls them. Both sides run that task's
environment on its questions of four turns. The reward is random, so no episode is left out.
"""

import json
import random
import sys
import tempfile
import time
from argparse import Namespace
from dataclasses import replace
from functools import wraps
from pathlib import Path
from statistics import fmean
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs from a plain clone too

import torch
from measuring import Result, Trial, measure, table
from workloads import GROUP, Shape

import trierl
from trierl.cli.parser import Parser
from trierl.config import at_least
from trierl.core.extras import require

BUNDLED = trierl.load_task("tools")
BundledStaff: Any = BUNDLED.toolbox.environment
MAX_TURNS, TOOL_SECONDS, LEARNING_RATE = 4, 0.2, 1e-7  # the model must stay as it is
PADDING = " Be exact."


class Staff(BundledStaff):
    def reset(self, facts: str, **row: Any) -> None:  # as text, which `datasets` leaves alone
        super().reset(json.loads(facts))


class SlowStaff(Staff):
    @wraps(Staff.look_up)
    def look_up(self, **arguments: Any) -> Any:
        time.sleep(TOOL_SECONDS)
        return super().look_up(**arguments)

    @wraps(Staff.calculate)
    def calculate(self, **arguments: Any) -> Any:
        time.sleep(TOOL_SECONDS)
        return super().calculate(**arguments)


def noise(completions: list[Any], **columns: Any) -> list[float]:
    return [random.random() for _ in completions]


def parse_flags() -> Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("checkpoint", help="from sft_train.py --task tools")
    add("--slow_tool", action="store_true", help="compare an instant tool with a slow one")
    add("--batch_size", type=at_least(1), help="prompts a step (default: 2, or 8 for --slow_tool)")
    add("--prompt_tokens", type=at_least(0), default=500, help="a system prompt pads to this")
    add("--steps", type=at_least(1), default=2, help="timed steps, after one that is not")
    add("--trl_micro_batch", type=at_least(1), default=2, help="episodes per backward pass")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="of both sides")
    return parser.parse_args()


def write_work(folder: Path, checkpoint: str, count: int, prompt_tokens: int) -> int:
    """Write model/ and rows.json, and return the length of the first prompt."""
    policy = trierl.load_policy(checkpoint, device="cpu")
    policy.model.save_pretrained(folder / "model")
    policy.tokenizer.save_pretrained(folder / "model")
    task = replace(BUNDLED, prompt=lambda row: row["messages"])
    test = trierl.load_splits(BUNDLED).test
    rows = [row for row in test if len(sum(row["paths"], [])) == 4][:count]  # noqa: RUF017

    def messages(row: trierl.Row, repeats: int) -> list[dict[str, str]]:
        system = [{"role": "system", "content": (PADDING * repeats).strip()}] * bool(repeats)
        return [*system, {"role": "user", "content": row["question"]}]

    def length(repeats: int) -> int:
        return len(policy.encode(task.prompts([{"messages": messages(rows[0], repeats)}]))[0])

    repeats = next(n for n in range(prompt_tokens + 1) if length(n) >= prompt_tokens)
    train = [{"prompt": messages(x, repeats), "facts": json.dumps(x["staff"])} for x in rows]
    (folder / "rows.json").write_text(json.dumps({"train": train}))
    return length(repeats)


def run_trierl(trial: Trial, environment: str = "Staff") -> Result:
    result = trierl.train(
        sft_model_path=trial.folder / "model",
        data=trial.folder / "rows.json",
        environment=f"{__file__}:{environment}",
        reward=f"{__file__}:noise",
        output_dir=trial.folder / "run",
        overwrite=True,
        device=trial.device,
        precision=trial.precision,
        max_steps=trial.all_steps,
        batch_size=trial.shape.prompts,
        max_new_tokens=trial.shape.completion_tokens,
        max_turns=MAX_TURNS,
        tool_workers=256 if environment == "SlowStaff" else None,  # so that its waits overlap
        learning_rate=LEARNING_RATE,
        eval_interval=0,
        log_samples="all",
        report_to="none",
    )
    logged = map(json.loads, (result.output_dir / "samples.jsonl").read_text().splitlines())
    distinct = {(x["step"], x["group"], json.dumps(x["messages"])) for x in logged}
    return {
        "seconds": [step["time/step"] for step in result.metrics],
        "phases": {x: [step[f"time/{x}"] for step in result.metrics] for x in ("sample", "update")},
        "turns": fmean(step["train/turns"] for step in result.metrics),
        "distinct": len(distinct) / trial.all_steps / trial.shape.prompts,
    }


def run_trl(trial: Trial, micro_batch: int) -> Result:
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    step_ends: list[float] = []
    turns: list[int] = []

    class Clock(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            if trial.device == "cuda":
                torch.cuda.synchronize()
            step_ends.append(time.perf_counter())

        on_train_begin = on_step_end

    def reward(completions: list[Any], **columns: Any) -> list[float]:
        turns.extend(sum(x["role"] == "assistant" for x in own) for own in completions)
        return noise(completions)

    config = GRPOConfig(
        output_dir=str(trial.folder / "trl"),
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=trial.shape.prompts * GROUP // micro_batch,
        num_generations=GROUP,
        max_steps=trial.all_steps,
        max_completion_length=MAX_TURNS * trial.shape.completion_tokens + 64,  # results count too
        max_tool_calling_iterations=MAX_TURNS - 1,
        learning_rate=LEARNING_RATE,
        loss_type="grpo",
        cache_implementation="static" if trial.device == "cpu" else None,
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
        bf16=False,
        use_cpu=trial.device == "cpu",
        save_strategy="no",
        report_to="none",
    )
    rows = json.loads((trial.folder / "rows.json").read_text())["train"]
    GRPOTrainer(
        model=AutoModelForCausalLM.from_pretrained(trial.folder / "model", dtype=torch.float32),
        processing_class=AutoTokenizer.from_pretrained(trial.folder / "model", padding_side="left"),
        reward_funcs=reward,
        environment_factory=Staff,
        args=config,
        train_dataset=Dataset.from_list(rows),
        callbacks=[Clock()],
    ).train()
    seconds = torch.tensor(step_ends, dtype=torch.float64).diff().tolist()
    return {"seconds": seconds, "turns": fmean(turns)}


def main() -> None:
    args = parse_flags()
    if not args.slow_tool:
        require("trl", "this benchmark")
    prompts = args.batch_size or (8 if args.slow_tool else 2)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        length = write_work(folder, args.checkpoint, prompts * (args.steps + 1), args.prompt_tokens)
        shape = Shape(prompts, length, BUNDLED.max_new_tokens)
        trial = Trial(folder, "tools", shape, args.device, args.steps, warmup_steps=1)
        sides = {"trierl": measure(run_trierl, trial)}
        if args.slow_tool:
            sides["slow_tool"] = measure(run_trierl, trial, environment="SlowStaff")
        else:
            sides["trl"] = measure(run_trl, trial, micro_batch=args.trl_micro_batch)
    ours, other = (side["seconds_per_step"] for side in sides.values())
    figures = {"extra_seconds": other - ours} if args.slow_tool else {"speedup": other / ours}
    figures |= {
        "prompt_tokens": length,
        "distinct_episodes_in_a_group": sides["trierl"]["distinct"],
    }
    figures |= {f"turns_of_{name}": side["turns"] for name, side in sides.items()}
    print(table(sides, figures))


if __name__ == "__main__":
    trierl.run_script(main)
