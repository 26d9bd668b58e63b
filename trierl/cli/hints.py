"""Help with flags that are repeated, have no effect, are misspelt, or belong elsewhere."""

import argparse
import difflib
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import takewhile
from typing import Any

from trierl.config import BaseConfig, CustomTaskConfig, ToolConfig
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
# Groups of flags that some scripts lack, and the RL script that has each.
SCRIPT_WITH: dict[type[BaseConfig], str] = {
    CustomTaskConfig: "grpo_custom",
    ToolConfig: "grpo_tools",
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


def warn_of_repeated_flags(parser: argparse.ArgumentParser, words: Sequence[str]) -> None:
    """argparse keeps the last value in silence, where the user may have meant all of them."""
    words = list(takewhile(lambda word: word != "--", words))
    given: dict[str, list[str]] = defaultdict(list)
    for place, word in enumerate(words):
        flag, has_value, value = word.partition("=")
        action = parser._option_string_actions.get(flag)
        if not isinstance(action, argparse._StoreAction):  # a switch, or one that collects values
            continue
        if not has_value:
            following = list(takewhile(lambda x: not x.startswith("--"), words[place + 1 :]))
            value = " ".join(following if action.nargs in ("+", "*") else following[:1])
        given[action.option_strings[0]].append(value)
    for flag, (*earlier, last) in given.items():
        dropped = [f"{x!r:.60}" for x in dict.fromkeys(earlier) if x != last]
        if dropped:
            warn(f"{flag} is repeated: only {last!r:.60} is used, and not {' or '.join(dropped)}")


def suggestion(name: str, known: Collection[str], dashes: str = "") -> str:
    """Advice on a flag, key or keyword that is not among the `known` ones."""
    ours = TRL_NAMES.get(name, name)
    if ours != name and ours in known:
        return f"TRL's {name} is {dashes}{ours} here (docs/migrating.md says how they differ)"
    for group, script in SCRIPT_WITH.items():
        if ours in group.flag_names() and ours not in known:
            return (
                f"this script has no {dashes}{ours}, and {script}.py does: run that, or copy it "
                f"with `trierl copy {script}`"
            )
    close = difflib.get_close_matches(name, known, n=1)
    return f"did you mean {dashes}{close[0]}?" if close else "--help lists the flags"
