"""Help with flags: those that have no effect in a run, and those that are TRL's or misspelt."""

import difflib
from collections.abc import Callable, Collection, Mapping
from typing import Any

from trierl.core.errors import warn

TRL_NAMES = {
    "model_name_or_path": "model_name",
    "model": "model_name",
    "dataset_name": "data",
    "train_dataset": "data",
    "eval_dataset": "eval_data",
    "reward_funcs": "reward",
    "environment_factory": "environment",
    "max_tool_calling_iterations": "max_turns",
    "use_vllm": "sampler",
    "vllm_tensor_parallel_size": "sampler_gpus",
    "num_generations": "num_samples_per_prompt",
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "batch_size",
    "num_train_epochs": "num_epochs",
    "num_iterations": "ppo_epochs",
    "max_completion_length": "max_new_tokens",
    "beta": "kl_coef",
    "epsilon": "clip_low",
    "epsilon_high": "clip_high",
    "loss_type": "algorithm",
    "mask_truncated_completions": "mask_truncated",
    "lr_scheduler_type": "lr_schedule",
    "max_grad_norm": "grad_clip",
    "bf16": "precision",
    "use_peft": "lora_rank",
    "peft_config": "lora_rank",
    "lora_r": "lora_rank",
    "lora_target_modules": "lora_targets",
    "save_steps": "save_interval",
    "eval_steps": "eval_interval",
    "save_total_limit": "keep_checkpoints",
    "resume_from_checkpoint": "resume",
    "log_completions": "log_samples",
    "run_name": "wandb_run_name",
}
# Flags, what they need to have any effect, and whether a run's flags have that.
NEEDS: list[tuple[str, str, Callable[[Mapping[str, Any]], Any]]] = [
    ("lora_alpha lora_targets continue_adapter", "--lora_rank", lambda x: x.get("lora_rank", 1)),
    (
        "rollout_timeout",
        "--max_staleness or --rollout_device",
        lambda x: x.get("max_staleness", 1) or x.get("rollout_device"),
    ),
    ("max_sampler_gap", "--sampler vllm", lambda x: x.get("sampler") != "builtin"),
    ("kl_target kl_horizon", "--kl_control adaptive", lambda x: x.get("kl_control") != "fixed"),
    (
        "value_coef value_clip value_head value_head_lr_scale gae_lambda",
        "a --critic",
        lambda x: x.get("critic") != "off",
    ),
    ("wandb_project wandb_run_name", "--report_to wandb", lambda x: x["report_to"] == "wandb"),
    ("eval_limit best_metric dev_decoding", "an --eval_interval", lambda x: x["eval_interval"]),
    ("num_epochs", "--max_steps to be left out", lambda x: not x.get("max_steps")),
    ("cuda_graphs", "fused --kernels", lambda x: x.get("kernels") != "plain"),
    (
        "correct_scale incorrect_scale",
        "--algorithm baseline",
        lambda x: x.get("algorithm") != "ppo",
    ),
    ("stage_share", "a --curriculum", lambda x: x.get("curriculum") != "off"),
    ("ppo_epochs", "--algorithm ppo", lambda x: x.get("trainer") != "pg"),
]


def warn_of_idle_flags(flags: Mapping[str, Any], given: Collection[str]) -> None:
    for names, need, has_it in NEEDS:
        for name in names.split():
            if name in given and not has_it(flags):
                warn(f"--{name} has no effect in this run: it needs {need}")


def suggestion(name: str, known: Collection[str], dashes: str = "") -> str:
    if (ours := TRL_NAMES.get(name)) in known:
        return f"TRL's {name} is {dashes}{ours} here (docs/migrating.md says how they differ)"
    close = difflib.get_close_matches(name, known, n=1)
    return f"did you mean {dashes}{close[0]}?" if close else "--help lists the flags"
