"""`trierl.flags`: functions that add a config's fields to a parser, by their released groups."""

import argparse
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import Any, NoReturn

import trierl.config as config
from trierl.cli import parser as cli
from trierl.cli import parsing
from trierl.cli.parsing import use_task_defaults as use_task_defaults
from trierl.config import at_least as at_least
from trierl.config import fraction as fraction
from trierl.config import non_negative as non_negative
from trierl.config import number as number
from trierl.config import positive as positive
from trierl.core import ranks
from trierl.core.errors import exit_with

restart_flags: list[str] = []  # what a script that ran out of memory adds to its command line


class Parser(cli.Parser):
    def _add_last_flags(self) -> None:
        super()._add_last_flags()
        declared = self._option_string_actions
        if "--token_budget" in declared:
            names = "kernels", "cuda_graphs", "load_in_4bit", "fsdp"
            missing = " ".join(name for name in names if f"--{name}" not in declared)
            _add(self, config.ModelConfig, missing)
        if "--resume" in declared and "--check" not in declared:
            about = "check the data and model, print the memory plan, and stop (default: False)"
            unrecorded: dict[str, Any] = {"dest": "plan_only", "default": argparse.SUPPRESS}
            self.add_argument("--check", action="store_true", help=about, **unrecorded)

    def error(self, message: str) -> NoReturn:
        if ranks.count() > 1:
            exit_with(f"{message} (see --help)")
        self.exit(2, f"error: {message} (see --help)\n")


def parse_training(
    parser: ArgumentParser, argv: Sequence[str] | None = None, **options: Any
) -> Namespace:
    words = list(sys.argv[1:] if argv is None else argv)
    if restart_flags:
        words = [*(word for word in words if word != "--overwrite"), *restart_flags]
    return parsing.parse_training(parser, words, **options)


def _add(parser: Any, kind: Any, names: str = "", **defaults: Any) -> None:
    """These fields, and those that are given defaults."""
    group = parser.add_argument_group(kind.__doc__)
    cli.add_flags(parser, group, kind, [*defaults, *names.split()], **defaults)


# fmt: off
def add_model(parser: Any, *, model_name: str | None, token_budget: int | None = None) -> None:
    _add(parser, config.ModelConfig, "device precision packing", model_name=model_name,
         token_budget=token_budget)


def add_data(parser: Any) -> None:
    _add(parser, config.DataConfig, "data split_seed max_new_tokens")


def add_task(parser: Any) -> None:
    _add(parser, config.DataConfig, "task")


def add_custom_task(parser: Any) -> None:
    _add(parser, config.CustomTaskConfig, " ".join(config.CustomTaskConfig.flag_names()))


def add_memory(parser: Any, *, lora_learning_rate: float | None = None) -> None:
    parser.lora_learning_rate = lora_learning_rate
    _add(parser, config.LoRAConfig, "lora_rank lora_alpha lora_targets gradient_checkpointing")


def add_sampling(parser: Any, *, sft_model_path: str | None = None, temperature: float = 1.0,
                 top_k: int | None = None) -> None:
    _add(parser, config.RLConfig, "sft_model_path", temperature=temperature,
         **({} if top_k is None else {"top_k": top_k}))
    if sft_model_path:
        cli.prefer_sft_file(parser, sft_model_path)


def add_reward_calls(parser: Any, *, workers: int = 1, timeout: float = 0.0) -> None:
    _add(parser, config.RewardConfig, reward_workers=workers, reward_timeout=timeout)


def add_rollouts(parser: Any, *, max_staleness: int) -> None:
    _add(parser, config.WorkerConfig, "max_behaviour_weight rollout_device rollout_timeout",
         max_staleness=max_staleness)


def add_critic(parser: Any, *, value_coef: float, value_head_lr_scale: float = 10.0) -> None:
    _add(parser, config.CriticConfig, "critic value_head", value_coef=value_coef,
         value_head_lr_scale=value_head_lr_scale)


def add_environment(parser: Any, *, curriculum: str = "off") -> None:
    _add(parser, config.EnvironmentConfig, "task reflect_model_path stage_steps stage_thresholds",
         curriculum=curriculum)


def add_grpo(parser: Any, *, ppo_epochs: int, clip: tuple[float, float] | None) -> None:
    _add(parser, config.GRPOConfig, "num_samples_per_prompt", ppo_epochs=ppo_epochs)
    if clip:
        _add(parser, config.ClipConfig, clip_low=clip[0], clip_high=clip[1])


def add_ppo(parser: Any, *, minibatch_size: int, ppo_epochs: int, value_coef: float,
            kl_coef: float, kl_control: str = "fixed", entropy_coef: float = 0.0,
            value_head_lr_scale: float = 10.0) -> None:
    parser.checks.append(config.PPOConfig.validate)
    _add(parser, config.PPOConfig, "num_samples_per_prompt clip_low clip_high stop_kl whiten gamma "
         "gae_lambda critic value_clip kl_target kl_horizon", minibatch_size=minibatch_size,
         ppo_epochs=ppo_epochs, value_coef=value_coef, kl_coef=kl_coef, kl_control=kl_control,
         entropy_coef=entropy_coef, value_head_lr_scale=value_head_lr_scale, dev_decoding="sampled")


def add_optimizer(parser: Any, *, batch_size: int, learning_rate: float,
                  num_epochs: int | None = None, max_steps: int | None = None,
                  lr_schedule: str | None = None, seed: int = 0) -> None:
    _add(parser, config.TrainConfig, "warmup_steps grad_clip weight_decay", batch_size=batch_size,
         learning_rate=learning_rate, num_epochs=num_epochs, max_steps=max_steps, seed=seed,
         **({} if lr_schedule is None else {"lr_schedule": lr_schedule}))


def add_run(parser: Any, *, wandb_project: str, interval: int = 100,
            report_to: str = "wandb") -> None:
    _add(parser, config.RunConfig, "output_dir resume overwrite keep_checkpoints save_path "
         "eval_limit stop_at_accuracy wandb_run_name", save_interval=interval,
         eval_interval=interval, report_to=report_to, wandb_project=wandb_project)
