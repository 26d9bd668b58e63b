"""Supervised fine-tuning on a task's reference solutions: the starting point for RL.

    python sft_train.py --task name_reversal --output_dir checkpoints/sft

The loss is the mean over the batch's answer tokens, end-of-text included. Prompts are not trained.
A task may have its own defaults for these flags: `--task NAME --help` shows them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import trierl
from trierl.config import CustomTaskConfig, ToolConfig, TrainConfig, flag

load_task = cache(trierl.load_task)  # a task's file runs once
ROLES = "policy", "reflection"


@dataclass(frozen=True)
class Config(TrainConfig, CustomTaskConfig, ToolConfig):
    role: str = flag("policy", "which model to train, in an environment", ROLES, fixed=True)
    spell_answers: bool | None = flag(
        None, "write answers with a token for each character", unset="as --model_name was trained"
    )
    all_turns: bool = flag(False, "also train the assistant's turns in a `prompt` column")
    task: str = "name_reversal"
    model_name: str | None = "HuggingFaceTB/SmolLM2-135M"
    learning_rate: float = 5e-5
    save_interval: int = 500
    eval_interval: int = 500
    wandb_project: str = "sft"
    lora_learning_rate = 3e-4


def defaults_of(task: str) -> Mapping[str, Any]:
    return load_task(task).sft_defaults


def parse_flags(argv: list[str] | None = None) -> Config:
    return trierl.parse_config(Config, __doc__, argv, task_defaults=defaults_of)


def main(args: Config | None = None) -> None:
    args = args or parse_flags()
    task = trierl.with_settings(args, load_task(args.task), for_sft=True)
    task = trierl.in_role(task, args.role)
    args, splits, policy = trierl.setup(args, task, multi_turn=True)
    if not task.is_multi_turn:
        task.check_solutions(splits.train)
    optimizer = trierl.Optimizer.from_config(args, policy)

    with trierl.TrainingRun(args, task, splits, optimizer) as run:
        while not run.is_finished:
            step = run.step + 1
            rows = run.rows(step)
            rng = trierl.generator(args.seed, "solutions", step)  # picks among right answers

            # A sample for each turn to train on: its prompt, and the answer that should follow.
            samples = trierl.demonstrate(policy, task, rows, rng, args.token_limit)
            answer_tokens = sum(len(sample.completion_ids) for sample in samples)

            for batch in policy.pack(samples):  # micro-batches, whose gradients add up
                logprobs = policy.logprobs(batch)  # [T] answer tokens
                loss = -logprobs.sum() / answer_tokens
                loss.backward()
                run.log_sum(loss=loss)

            run.log(grad_norm=optimizer.step(run.learning_rate))
            run.end_step()  # logs, and when due evaluates and saves


if __name__ == "__main__":
    trierl.run_script(main)
