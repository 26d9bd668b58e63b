"""CPU time to a dev score, with rows in plain epochs and with --choose_by_signal.

python benchmarks/time_to_score.py
python benchmarks/time_to_score.py --cases demo --sides epochs subsample --steps 200

small and large: name reversal on 2,500 and 20,000 rows, of which four in five are too long to
answer. demo: the RL of `trierl demo`. These start from one SFT of gpt-nano. orders: the orders
example, on SmolLM2-135M-Instruct, with four prompts a step.

`subsample` trains on about half the samples, drawn by the size of their advantages. Time is that
of the training steps on one core, without dev scores.
"""

import json
import os
import random
import runpy
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs from a plain clone too

import numpy as np
import torch
from torch import Tensor

import trierl
from trierl import algorithms
from trierl.cli.launcher import DEMO_RL, DEMO_SFT, launch
from trierl.cli.parser import Parser
from trierl.config import at_least

QUIET = "--report_to none --overwrite --save_interval 0"
NAMES = "--sft_model_path names_sft --eval_limit 1000 --eval_interval 20"
DILUTED = f"{DEMO_RL} {NAMES} --learning_rate 2e-4 --lr_schedule constant --max_steps 300"
ORDERS = (
    "grpo_custom --data orders.csv --lora_rank 16 --learning_rate 5e-4 --max_new_tokens 8 "
    "--batch_size 4 --max_steps 40 --eval_interval 10 --eval_limit 64 --test_limit 0 "
    "--reward reward.py:short_answer"
)
CASES = {
    "small": f"{DILUTED} --data 2500.json",
    "large": f"{DILUTED} --data 20000.json",
    "demo": f"{DEMO_RL} {NAMES}",
    "orders": ORDERS,
}
SIDES = {"epochs": "--no-choose_by_signal", "signal": "--choose_by_signal", "subsample": ""}


class Curve(NamedTuple):
    """A run's figures at each dev score."""

    steps: list[int]
    seconds: list[float]
    accuracy: list[float]
    signal_share: float  # over the whole run


def parse_flags() -> Namespace:
    parser = Parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES, help="to run")
    parser.add_argument(
        "--sides", nargs="+", choices=SIDES, default=["epochs", "signal"], help="to compare"
    )
    parser.add_argument("--seeds", type=at_least(1), default=3, help="runs of each side")
    parser.add_argument("--steps", type=at_least(20), help="in place of each case's own number")
    parser.add_argument(
        "--folder",
        type=Path,
        default="checkpoints/time_to_score",
        help="for the runs; those that it already has are not made again",
    )
    return parser.parse_args()


def prepare_names() -> None:
    task = trierl.load_task(str(trierl.bundled("grpo_name_reversal.py")))
    splits = trierl.load_splits(task, "bundled:data/names.txt")
    train = [row["name"] for row in splits.train]
    for count in (2500, 20_000):
        rng = random.Random(0)
        names = set(rng.sample(train, count // 5))
        while len(names) < count:
            joined = rng.choice(train) + rng.choice(train)
            if len(joined) >= 12:  # an answer has at most 10 tokens
                names.add(joined[:12])
        rows = [{"name": name} for name in sorted(names)]
        parts = {"train": rows, "dev": splits.dev, "test": splits.test}
        Path(f"{count}.json").write_text(json.dumps(parts))
    launch(f"{DEMO_SFT} {QUIET} --output_dir names_sft".split())


def prepare_orders() -> None:
    Path("orders.csv").unlink(missing_ok=True)
    runpy.run_path(str(trierl.bundled("examples/make_orders.py")), run_name="__main__")
    Path("reward.py").write_text(trierl.bundled("examples/orders_reward.py").read_text())


def subsampled(advantage: Callable[[Tensor], Tensor], seed: int) -> Callable[[Tensor], Tensor]:
    """Keep a sample with a chance in proportion to its advantage, and divide by that chance."""
    rng = torch.Generator().manual_seed(seed)

    def drawn(rewards: Tensor) -> Tensor:
        advantages = advantage(rewards)
        size = advantages.abs()
        chance = (0.5 * size / size[size > 0].mean()).nan_to_num(0).clamp(max=1)
        is_kept = torch.bernoulli(chance, generator=rng) > 0
        return (advantages / chance).where(is_kept, 0)

    return drawn


def train(command: str, side: str, seed: int, name: str) -> Curve:
    end_step, seconds, began = trierl.TrainingRun.end_step, [], [0.0]
    collect = trierl.Collector.collect

    def timed_collect(*args: Any) -> trierl.Trajectories:
        began[0] = time.process_time()
        return collect(*args)

    def timed_end_step(run: trierl.TrainingRun) -> None:
        seconds.append(time.process_time() - began[0])
        end_step(run)

    with ExitStack() as stack:
        stack.enter_context(patch.object(trierl.Collector, "collect", timed_collect))
        stack.enter_context(patch.object(trierl.TrainingRun, "end_step", timed_end_step))
        if side == "subsample":
            advantage = subsampled(algorithms.mean_normalized, seed)
            stack.enter_context(patch.object(algorithms, "mean_normalized", advantage))
        launch(f"{command} {SIDES[side]} {QUIET} --seed {seed} --output_dir {name}".split())
    log = [json.loads(line) for line in Path(name, "metrics.jsonl").read_text().splitlines()]
    scored = [line for line in log if "dev/accuracy" in line]
    return Curve(
        [0] + [line["step"] for line in scored],
        [0.0] + [sum(seconds[: line["step"]]) for line in scored],
        [log[0]["dev/start_accuracy"]] + [line["dev/accuracy"] for line in scored],
        1 - float(np.mean([line["train/no_signal_share"] for line in log])),
    )


def curve_of(case: str, side: str, seed: int, steps: int | None) -> Curve:
    name = f"{case}-{side}-{seed}-{steps or 'all'}"
    saved = Path(f"{name}.json")
    if not saved.exists():
        command = CASES[case] + (f" --max_steps {steps}" if steps else "")
        saved.write_text(json.dumps(train(command, side, seed, name)))
    return Curve(*json.loads(saved.read_text()))


def report(case: str, curves: dict[str, list[Curve]]) -> None:
    """The target is the first side's mean over its seeds and its last three dev scores."""
    first = next(iter(curves.values()))
    target = np.mean([curve.accuracy[-3:] for curve in first])
    print(f"{case}: from {first[0].accuracy[0]:.1%} to a target of {target:.1%}")
    for side, own in curves.items():
        seconds = np.mean([curve.seconds for curve in own], axis=0)
        reached = np.flatnonzero(np.mean([curve.accuracy for curve in own], axis=0) >= target)
        when = "never"
        if len(reached):
            when = f"in {seconds[reached[0]]:.1f} s, at step {own[0].steps[reached[0]]}"
        ends = ", ".join(f"{curve.accuracy[-1]:.1%}" for curve in own)
        share = np.mean([curve.signal_share for curve in own])
        print(f"  {side}: {when}; ends at {ends} in {seconds[-1]:.1f} s; signal in {share:.0%}")


def main() -> None:
    args = parse_flags()
    if "subsample" in args.sides and "orders" in args.cases:
        raise trierl.UserError("subsample is for MaxRL: give --cases without orders")
    args.folder.mkdir(parents=True, exist_ok=True)
    os.chdir(args.folder)
    torch.set_num_threads(1)
    for case in args.cases:
        if case == "orders":
            prepare_orders()
        elif not Path("names_sft/final").exists():
            prepare_names()
        curves: dict[str, list[Curve]] = {side: [] for side in args.sides}
        for seed in range(args.seeds):  # the sides take turns, as a machine's speed drifts
            for side in args.sides:
                curves[side].append(curve_of(case, side, seed, args.steps))
        report(case, curves)


if __name__ == "__main__":
    trierl.run_script(main)
