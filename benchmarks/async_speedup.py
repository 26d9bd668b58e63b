"""Steps per second of grpo_countdown.py at staleness 2, against its synchronous loop.

    python benchmarks/async_speedup.py --sft_model_path checkpoints/countdown_sft

Each loop runs with the plain reward, and with one that waits, in each step, for as long as the
synchronous loop's update took. Other flags go to the script.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import trierl
from trierl.cli.parser import Parser
from trierl.config import at_least

PROMPTS, GROUP, WORKERS = 32, 8, 16
WARM_UP, STALENESS = 5, 2
SLOW_TASK = """
import dataclasses, time, trierl

countdown = trierl.load_task("countdown")

def reward(row, completion):
    time.sleep({seconds})
    return countdown.reward(row, completion)

TASK = dataclasses.replace(countdown, source=__file__, reward=reward)
"""


def time_steps(task: str, staleness: int, steps: int, words: list[str]) -> dict[str, float]:
    """Mean seconds of each phase, without the steps that fill and drain the worker's queue."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "config": trierl.bundled("examples/countdown_preset.yaml"),
            "task": task,
            "max_staleness": staleness,
            "max_steps": WARM_UP + steps + STALENESS,
            "batch_size": PROMPTS,
            "num_samples_per_prompt": GROUP,
            "reward_workers": WORKERS,
            "eval_interval": 0,
            "save_interval": 0,
            "report_to": "none",
            "output_dir": folder,
        }
        script = trierl.bundled("grpo_countdown.py")
        command = [
            sys.executable,
            str(script),
            *words,
            *(f"--{k}={x}" for k, x in settings.items()),
        ]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise trierl.UserError(result.stderr.splitlines()[-1].removeprefix("error: "))
        lines = (Path(folder) / "metrics.jsonl").read_text().splitlines()[WARM_UP:-STALENESS]
    log = [json.loads(line) for line in lines]
    phases = ("step", "sample", "reward", "update", "trainer_idle")
    return {phase: fmean(line[f"time/{phase}"] for line in log) for phase in phases}


def compare(name: str, task: str, steps: int, words: list[str]) -> float:
    """Print both loops' timings, and return the seconds of a synchronous update."""
    timings = {lag: time_steps(task, lag, steps, words) for lag in (0, STALENESS)}
    for lag, seconds in timings.items():
        print(f"{name}, staleness {lag}:", ", ".join(f"{k} {x:.3f} s" for k, x in seconds.items()))
    print(f"{name}: {timings[0]['step'] / timings[STALENESS]['step']:.2f} times the steps a second")
    return timings[0]["update"]


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--steps", type=at_least(1), default=40, help="timed steps of each")
    args, words = parser.parse_known_args()
    update_seconds = compare("plain reward", "countdown", args.steps, words)
    with tempfile.TemporaryDirectory() as folder:
        task = Path(folder) / "slow.py"
        task.write_text(SLOW_TASK.format(seconds=update_seconds * WORKERS / (PROMPTS * GROUP)))
        compare("slow reward", str(task), args.steps, words)


if __name__ == "__main__":
    trierl.run_script(main)
