"""Time steps of grpo_tools.py when one episode in eight is ten times as long as the rest.

    python benchmarks/long_episodes.py
    python benchmarks/long_episodes.py --against ../an_earlier_checkout

It first teaches gpt-nano this file's task. An episode is four short calls, unless a result tells
the model to ramble: that turn then runs to the token limit. The long turn is the second, third or
fourth in equal shares.
"""

import json
import subprocess
import sys
import tempfile
from itertools import count
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs from a plain clone too

import trierl
from trierl.cli.parser import Parser
from trierl.config import at_least

ROOT = Path(__file__).resolve().parents[1]
TURNS, GO_ON, RAMBLE, FILLER = 4, "Go on.", "Ramble.", " and so on"
REMARK = "ABCDEFGHIJKLMNOP"  # before each call, so that a short turn has about 20 tokens
episode_numbers = count()


class Errand:
    def reset(self, **row: Any) -> None:
        self.number, self.calls = next(episode_numbers), 0
        is_long = self.number % 8 == 0
        self.calls_before_rambling = 1 + self.number // 8 % (TURNS - 1) if is_long else None

    def walk(self) -> str:
        """Take a step."""
        self.calls += 1
        order = RAMBLE if self.calls == self.calls_before_rambling else GO_ON
        return f"{self.number % 100:02} {order}"  # with a number, so that episodes differ

    def get_reward(self) -> float:
        return self.number % 5  # so that every episode is trained


def demonstration(row: trierl.Row) -> list[trierl.Row]:
    """Its ramble is as likely to end at any token, so at a low temperature it never does."""
    rng, messages = Random(row["id"]), []
    for order in [GO_ON] * rng.randrange(TURNS) + [RAMBLE]:
        call, result = trierl.tool_turn("walk", {}, f"{rng.randrange(100):02} {order}")
        messages += [{**call, "content": REMARK}, result]
    length = 1 + min(200, int(rng.expovariate(1 / 15)))
    return [*messages, {"role": "assistant", "content": FILLER * length}]


TASK = trierl.Task(
    rows=[{"id": number} for number in range(1000)],
    prompt=lambda row: f"Errand {row['id']:03}.",
    reward=lambda row, completion: 0.0,
    demonstration=demonstration,
    tools=trierl.Tools(environment=Errand, max_turns=TURNS),
    vocabulary=[GO_ON, RAMBLE, FILLER, "Errand "],
    max_new_tokens=256,
)


class Run(NamedTuple):
    step_seconds: float
    sample_seconds: float
    episodes: list[dict[str, Any]]


def run_script(checkout: Path, script: str, output: Path, flags: str) -> None:
    """A script imports the package that lies beside it."""
    command: list[str | Path] = [
        sys.executable,
        checkout / script,
        "--task",
        __file__,
        "--output_dir",
        output,
    ]
    command += [*flags.split(), "--eval_interval=0", "--report_to=none"]
    if subprocess.run(command, stdout=sys.stderr, cwd=output.parent, check=False).returncode:
        raise trierl.UserError(f"{checkout / script} failed; see above")


def time_steps(checkout: Path, output: Path, steps: int, limit: int) -> Run:
    flags = f"--sft_model_path sft --max_steps {steps + 1} --max_new_tokens {limit} --test_limit 0"
    flags += " --temperature 0.1 --learning_rate 1e-5 --log_samples all"
    flags += " --tool_workers 0"  # so that episodes are numbered in order
    run_script(checkout, "grpo_tools.py", output, flags)
    metrics, episodes = (
        [json.loads(line) for line in (output / name).read_text().splitlines()]
        for name in ("metrics.jsonl", "samples.jsonl")
    )
    whole, sampling = (fmean(step[f"time/{x}"] for step in metrics[1:]) for x in ("step", "sample"))
    return Run(whole, sampling, episodes)


def short_turn_tokens(checkpoint: Path) -> int:
    policy = trierl.load_policy(str(checkpoint), device="cpu")
    first, *_ = trierl.demonstrate(policy, TASK, [{"id": 0}], trierl.generator(0, "demo"), 256)
    return len(first.completion_ids)


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--against", type=Path, help="another checkout, to time and compare")
    parser.add_argument("--steps", type=at_least(1), default=2, help="timed, after one that is not")
    args = parser.parse_args()
    checkouts = {"this": ROOT} | ({"other": args.against.resolve()} if args.against else {})
    with tempfile.TemporaryDirectory() as scratch:
        folder, oldest = Path(scratch), [*checkouts.values()][-1]
        flags = "--model_name gpt-nano --max_steps 300 --batch_size 8 --learning_rate 5e-3"
        run_script(oldest, "sft_train.py", folder / "sft", flags)
        # A long episode has on average half of its short turns before its long one.
        limit = short_turn_tokens(folder / "sft") * (10 * TURNS - TURNS // 2)
        runs = {k: time_steps(x, folder / k, args.steps, limit) for k, x in checkouts.items()}

    ours = runs["this"]
    long_share = fmean(episode["stop_reason"] == "length" for episode in ours.episodes)
    full_share = fmean(episode["stop_reason"] == "max_turns" for episode in ours.episodes)
    print(f"episodes with a turn of {limit} tokens: {long_share:.3f}, short: {full_share:.3f}")
    for name, run in runs.items():
        print(f"{name:6}{run.step_seconds:7.3f} s a step, {run.sample_seconds:.3f} to sample")
    other = runs.get("other")
    if other:
        print(f"speedup: {other.step_seconds / ours.step_seconds:.2f}")
        print(f"same episodes: {ours.episodes == other.episodes}")


if __name__ == "__main__":
    trierl.run_script(main)
