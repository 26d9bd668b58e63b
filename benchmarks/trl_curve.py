"""Train name reversal in TRL's GRPOTrainer for some minutes, and log its dev accuracy as we do.

    python benchmarks/trl_curve.py checkpoints/sft --output_dir checkpoints/TRL
    python benchmarks/plot_curves.py checkpoints/grpo checkpoints/TRL --minutes 20 --output x.png

It runs on one core, in bf16. Its minutes are the processor's, without the dev scores.
"""

import json
import sys
import time
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs from a plain clone too

import torch
import workloads
from against_trl import TRL_MICRO_BATCH, run_trl
from measuring import Trial, drop_our_environment
from transformers import TrainerCallback

import trierl
from trierl.cli.parser import Parser
from trierl.config import at_least
from trierl.core.extras import require
from trierl.core.run_folder import read_origin

MOST_STEPS = 1000


def parse_flags() -> Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("sft_model_path")
    add("--output_dir", type=Path, default="checkpoints/TRL", help="a new folder")
    add("--minutes", type=float, default=20, help="of training")
    add("--learning_rate", type=float, default=3e-5, help="constant, after three steps")
    add("--max_new_tokens", type=at_least(1), default=16, help="in an answer")
    add("--eval_interval", type=at_least(1), default=10, help="steps between dev scores")
    add("--eval_limit", type=at_least(1), default=500, help="dev names")
    return parser.parse_args()


class Curve(TrainerCallback):
    """Writes metrics.jsonl, and stops the run when its time is up."""

    def __init__(self, flags: Namespace) -> None:
        self.flags, self.seconds, self.began = flags, 0.0, 0.0
        self.line = {"dev/start_accuracy": self.dev_accuracy(flags.sft_model_path)}

    def dev_accuracy(self, model: str | Path) -> float:
        start = read_origin(self.flags.sft_model_path)
        summary = trierl.evaluate(
            str(model),
            task="name_reversal",
            data=start.data,
            split_seed=start.split_seed,
            split="dev",
            limit=self.flags.eval_limit,
            max_new_tokens=self.flags.max_new_tokens,
            num_samples=0,
        )
        return summary["accuracy"]

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.process_time()

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        seconds, folder = time.process_time() - self.began, self.flags.output_dir
        self.seconds += seconds
        control.should_training_stop = self.seconds >= 60 * self.flags.minutes
        self.line |= {"step": state.global_step, "time/step": seconds}
        if control.should_training_stop or state.global_step % self.flags.eval_interval == 0:
            parts["model"].save_pretrained(folder / "latest")
            parts["processing_class"].save_pretrained(folder / "latest")
            self.line["dev/accuracy"] = self.dev_accuracy(folder / "latest")
        with (folder / "metrics.jsonl").open("a") as log:
            print(json.dumps(self.line), file=log)
        self.line = {}


def main() -> None:
    args = parse_flags()
    require("trl", "this benchmark")
    if args.output_dir.exists():
        raise trierl.UserError(f"--output_dir {args.output_dir} exists: choose a new one")
    args.output_dir.mkdir(parents=True)
    drop_our_environment()
    torch.set_num_threads(1)
    workloads.write_names(args.output_dir, args.sft_model_path, "train")
    shape = replace(workloads.SHAPES["names"], passes=1, completion_tokens=args.max_new_tokens)
    run_trl(
        Trial(args.output_dir, "name_reversal", shape, "cpu", MOST_STEPS, 0, "bf16"),
        micro_batch=TRL_MICRO_BATCH["names"],
        callbacks=(Curve(args),),
        data_seed=1,  # as in our preset: seed 0 would begin with the names that SFT has just seen
        cache_implementation="static",
        learning_rate=args.learning_rate,
        lr_scheduler_type="constant_with_warmup",
        warmup_steps=3,
        adam_beta2=0.99,
    )


if __name__ == "__main__":
    trierl.run_script(main)
