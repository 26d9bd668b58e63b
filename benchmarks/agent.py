"""Time steps of the task `tools` in the built-in loop, and as an agent on the `openai` client.

    pip install -e ".[agent]"
    python benchmarks/agent.py HuggingFaceTB/SmolLM2-135M-Instruct

The prompt has one worked example, so that a model with no SFT calls the tools now and then. Both
sides draw the same samples. The reward is a hash of the episode, so few are left out of the update.
"""

import json
import runpy
import sys
import tempfile
import zlib
from argparse import Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs from a plain clone too

import trierl
from trierl.cli.parser import Parser
from trierl.config import at_least

LEARNING_RATE = 1e-7  # the model must stay as it is


def parse_flags() -> Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("model", help="a chat model, or a checkpoint from sft_train.py --task tools")
    add("--batch_size", type=at_least(1), default=1, help="prompts a step, each with 8 episodes")
    add("--steps", type=at_least(1), default=2, help="timed steps, after one that is not")
    add("--max_new_tokens", type=at_least(1), default=40, help="in each turn")
    add("--max_turns", type=at_least(1), default=3, help="in each episode")
    return parser.parse_args()


def noise(completion_ids: list[list[int]], completions: Any) -> list[float]:
    return [zlib.crc32(json.dumps(ids).encode()) / 2**32 for ids in completion_ids]


def both_tasks() -> dict[str, trierl.Task]:
    bundled: Any = trierl.load_task("tools")
    *rows, worked = bundled.generate(0)[:200]
    examples = [{"role": "user", "content": worked["question"]}, *bundled.demonstration(worked)]
    agent = runpy.run_path(str(trierl.bundled("examples/openai_agent.py")))["agent"]
    common: dict[str, Any] = {"rows": {"train": rows}, "reward": noise}
    return {
        "built-in": replace(
            bundled,
            prompt=lambda row: [*examples, {"role": "user", "content": row["question"]}],
            **common,
        ),
        "agent": trierl.agent_task(partial(agent, examples=examples), **common),
    }


def main() -> None:
    args, sides = parse_flags(), []
    for name, task in both_tasks().items():
        with tempfile.TemporaryDirectory() as scratch:
            _, *steps = trierl.train(
                task=task,
                sft_model_path=args.model,
                output_dir=Path(scratch, "run"),
                lora_rank=16,
                learning_rate=LEARNING_RATE,
                temperature=0.7,
                max_steps=1 + args.steps,
                batch_size=args.batch_size,
                max_new_tokens=args.max_new_tokens,
                max_turns=args.max_turns,
                eval_interval=0,
                report_to="none",
            ).metrics
        names = "time/step", "time/sample", "train/turns", "train/completion_length"
        means = {key: round(fmean(step[key] for step in steps), 3) for key in names}
        sides.append(means)
        print(name, means)
    ratios = {key: sides[1][key] / sides[0][key] for key in names}
    if abs(ratios["train/completion_length"] - 1) > 0.02:  # rounding may change a rare token
        raise trierl.UserError("the sides wrote different episodes, so the times do not compare")
    print(f"the agent's step takes {ratios['time/step']:.2f} times as long")


if __name__ == "__main__":
    trierl.run_script(main)
