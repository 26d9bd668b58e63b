"""Flag groups that scripts share. A group's keyword arguments are the script's own defaults."""

import argparse
import math
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trierl.core.errors import UserError, note
from trierl.model.critic import CRITIC_MODES, VALUE_HEADS
from trierl.model.presets import PRESETS
from trierl.training.parser import Parser as Parser
from trierl.training.parsing import default_output_dir
from trierl.training.parsing import parse_training as parse_training


def _ranged(kind: type, expected: str, is_valid: Callable[[Any], bool]) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            if math.isfinite(value := kind(text)) and is_valid(value):
                return value
        except (ValueError, OverflowError):
            pass
        raise argparse.ArgumentTypeError(f"expected {expected}, got {text!r}")

    return convert


def at_least(minimum: int, why: str = "") -> Callable[[str], int]:
    expected = f"a whole number of at least {minimum}" + (f" ({why})" if why else "")
    return _ranged(int, expected, lambda value: minimum <= value < 2**63)


positive = _ranged(float, "a number above 0", lambda value: value > 0)
number = _ranged(float, "a number", lambda value: True)
non_negative = _ranged(float, "a number of at least 0", lambda value: value >= 0)
fraction = _ranged(float, "a number from 0 to 1", lambda value: 0 <= value <= 1)


def _top_k(text: str) -> int:
    expected = "0, or a whole number of at least 2 (one candidate gives no gradient)"
    return _ranged(int, expected, lambda value: value == 0 or value >= 2)(text)


def _check_whitening(args: Namespace) -> None:
    if args.whiten and args.batch_size * args.num_samples_per_prompt == 1:
        raise UserError(
            "whitening a single sample removes its reward: raise --batch_size, or pass --no-whiten"
        )


# fmt: off
def add_model(
    parser: ArgumentParser, *, model_name: str | None, token_budget: int | None = None
) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--model_name", default=model_name,
        help=f"hub id, folder or preset ({', '.join(PRESETS)}); also the model that a raw .pt fits")
    add("--device", default="auto", help="cuda, cuda:N, mps or cpu; auto takes the first there is")
    add("--precision", default="auto", choices=["auto", "fp32", "bf16"],
        help="of compute, as trained weights are fp32; auto is bf16 on a CUDA GPU that has it")
    add("--packing", default="trie", choices=["trie", "none"],
        help="trie runs each shared prefix once; none is the plain padded path")
    add("--token_budget", type=at_least(1), default=token_budget,
        help="positions per micro-batch, and a sixteenth of the KV cache; it changes memory, not "
             "the gradient"
             + ("" if token_budget else " (default: by free memory on CUDA, else 512 to 1024)"))


def add_data(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("data").add_argument
    add("--data", "--data_split_path",
        help="rows as text lines, CSV, JSON or JSONL, a JSON object with train, dev and test, or "
             "hf:NAME for a `datasets` data set (default: what the checkpoint was trained on, "
             "else the task's own)")
    add("--split_seed", type=at_least(0),
        help="seed of the train, dev and test split (default: the checkpoint's, else 0)")
    add("--max_new_tokens", type=at_least(1),
        help="completion limit (default: the task's, raised to fit its longest solution)")


def add_task(parser: ArgumentParser) -> None:
    parser.add_argument("--task", help="a bundled task or FILE.py (default: this script's own)")


def add_custom_task(parser: ArgumentParser) -> None:
    about = "What is not given is as it was for the checkpoint, if there is one."
    add = parser.add_argument_group("data and reward of the task `custom`", about).add_argument
    add("--prompt_column", help="column of the prompt (default: recognised by name)")
    add("--answer_column", help="column of the answer, or a.b inside one (default: recognised)")
    add("--prompt_template",
        help="the prompt, with columns in braces, as in 'Translate {text}' (default: none)")
    add("--system_prompt", help="system message for every row (default: the row's own, if any)")
    add("--chat_template", choices=["auto", "none"],
        help="auto uses the model's, if it has one (default: auto)")
    add("--reward", nargs="+", action="extend",
        help="exact, number, contains, regex, regex:PATTERN or FILE.py:FUNCTION; several are "
             "summed, and the first says what is correct (default: exact)")
    add("--reward_weights", nargs="+", type=number, help="one for each reward (default: all 1)")
    add("--reward_input", choices=["auto", "text", "chat"],
        help="whether a TRL-style function gets strings or messages; auto is messages when the "
             "data or --system_prompt has them (default: auto)")
    add("--correct_reward", type=number,
        help="what the first reward pays for a correct answer (default: 1)")


def add_memory(parser: Parser, *, lora_learning_rate: float | None = None) -> None:
    """`lora_learning_rate` is the default of --learning_rate under LoRA."""
    add = parser.add_argument_group("LoRA and memory").add_argument
    rate = f"; --learning_rate then defaults to {lora_learning_rate}" if lora_learning_rate else ""
    add("--lora_rank", type=at_least(0), default=0,
        help=f"train adapters of this rank; 0 trains every weight{rate}")
    add("--lora_alpha", type=positive,
        help="adapters are scaled by this over the rank (default: 2 x rank)")
    add("--lora_targets", nargs="+", default=[],
        help="names of the layers to adapt (default: every linear layer but the output)")
    add("--gradient_checkpointing", action=argparse.BooleanOptionalAction,
        help="keep no activations, and run each layer again in the backward pass (default: only "
             "if the update would not fit without it)")
    parser.fixed += ["lora_rank", "lora_alpha", "lora_targets"]
    parser.lora_learning_rate = lora_learning_rate


def add_sampling(
    parser: ArgumentParser, *, sft_model_path: str | None = None, temperature: float = 1.0,
    top_k: int | None = None,
) -> None:
    """`sft_model_path` is a file to start from when it exists and the flag is not given.

    --top_k is declared only for a script that gives it a default, and so passes it to `sample`.
    """
    add = parser.add_argument_group("starting point and sampling").add_argument
    fallback = f"{sft_model_path} if it exists, else " if sft_model_path else ""
    add("--sft_model_path",
        default=sft_model_path if sft_model_path and Path(sft_model_path).is_file() else None,
        help="run folder, transformers folder, hub id or raw .pt to start from "
             f"(default: {fallback}--model_name)")
    add("--temperature", type=positive, default=temperature,
        help="of sampling, and of the log-probs that are trained")
    if top_k is not None:
        add("--top_k", type=_top_k, default=top_k,
            help="draw and score each token among the k likeliest; 0 is among all")


def add_reward_calls(parser: ArgumentParser, *, workers: int = 1, timeout: float = 0.0) -> None:
    add = parser.add_argument_group("slow rewards").add_argument
    add("--reward_workers", type=at_least(1), default=workers,
        help="calls of the reward at a time, in threads")
    add("--reward_timeout", type=non_negative, default=timeout,
        help="a call that takes more seconds ends the run, with a checkpoint; 0 is no limit")


def add_rollouts(parser: ArgumentParser, *, max_staleness: int) -> None:
    """The flags of `Rollouts`, and of the decoupled loss that stale samples need."""
    add = parser.add_argument_group("asynchronous rollouts").add_argument
    add("--max_staleness", type=_ranged(int, "a whole number from 0 to 64", lambda x: 0 <= x <= 64),
        default=max_staleness,
        help="steps by which a worker's samples lag training; 0 samples and trains in turn")
    add("--max_behaviour_weight", default=5.0,
        type=_ranged(float, "a number above 1", lambda value: value > 1),
        help="drop a stale token that has become this many times as likely")
    add("--rollout_device", help="the worker's device (default: --device)")
    add("--rollout_timeout", type=positive, default=3600.0,
        help="seconds to wait for the worker before ending the run, with a checkpoint")


def _add_critic(
    parser: Parser, add: Callable[..., Any], value_coef: float, value_head_lr_scale: float
) -> None:
    parser.fixed.append("critic")
    add("--critic", choices=CRITIC_MODES, default="shared",
        help="none, a value head on the policy, or one on its own copy of the model")
    add("--value_coef", type=non_negative, default=value_coef, help="weight of the value loss")
    add("--value_head_lr_scale", type=positive, default=value_head_lr_scale,
        help="the value head's learning rate, as a multiple of --learning_rate")


def add_critic(parser: Parser, *, value_coef: float, value_head_lr_scale: float = 10.0) -> None:
    """For a script that does not call `add_ppo`."""
    add = parser.add_argument_group("critic").add_argument
    _add_critic(parser, add, value_coef, value_head_lr_scale)
    add("--value_head", choices=VALUE_HEADS, default="linear", help="mlp has one hidden layer")
    parser.fixed.append("value_head")


def add_environment(parser: Parser, *, curriculum: str = "off") -> None:
    parser.fixed.append("curriculum")
    add = parser.add_argument_group("environment").add_argument
    add("--env", "--task", dest="task",
        help="a bundled environment or FILE.py (default: this script's own)")
    add("--reflect_model_path",
        help="a frozen model whose comment on each observation the policy reads (default: the "
             "starting model's, if it had one; '' is none)")
    add("--curriculum", choices=["off", "steps", "success"], default=curriculum,
        help="what begins the environment's next stage; off trains on the last alone")
    add("--stage_steps", nargs="+", type=at_least(2),
        help="steps: the first step of each stage but the first")
    add("--stage_thresholds", nargs="+", type=fraction,
        help="success: the rate that ends each stage but the last (default: 0.8 each)")


def _add_clip(add: Callable[..., Any], low: float, high: float) -> None:
    add("--clip_low", type=fraction, default=low, help="the ratio is clipped at 1 - this")
    add("--clip_high", type=non_negative, default=high, help="and at 1 + this")


def add_grpo(parser: ArgumentParser, *, ppo_epochs: int, clip: tuple[float, float] | None) -> None:
    """With no `clip`, the script declares --clip_low and --clip_high itself."""
    add = parser.add_argument_group("GRPO").add_argument
    add("--num_samples_per_prompt", default=8, help="group size",
        type=at_least(2, "a sample is judged against the rest of its group"))
    add("--ppo_epochs", type=at_least(1), default=ppo_epochs, help="passes over a step's samples")
    if clip:
        _add_clip(add, *clip)


def add_ppo(
    parser: Parser, *, minibatch_size: int, ppo_epochs: int, value_coef: float,
    kl_coef: float, kl_control: str = "fixed", entropy_coef: float = 0.0,
    value_head_lr_scale: float = 10.0,
) -> None:
    parser.checks.append(_check_whitening)
    add = parser.add_argument_group("PPO").add_argument
    add("--num_samples_per_prompt", type=at_least(1), default=1, help="samples of each prompt")
    add("--ppo_epochs", type=at_least(1), default=ppo_epochs, help="passes over a step's samples")
    add("--minibatch_size", type=at_least(1), default=minibatch_size,
        help="most samples per update")
    _add_clip(add, 0.2, 0.2)
    add("--stop_kl", type=positive, help="end a step's updates at the first minibatch whose KL "
        "from the old policy, per token, is above this (default: never)")
    add("--entropy_coef", type=non_negative, default=entropy_coef, help="weight of the bonus")
    add("--whiten", action=argparse.BooleanOptionalAction, default=True,
        help="give a step's advantages mean 0 and variance 1")
    add("--gamma", type=fraction, default=1.0, help="discount per token")
    add("--gae_lambda", type=fraction, default=0.95, help="of GAE; 1 is used with no critic")
    _add_critic(parser, add, value_coef, value_head_lr_scale)
    add("--value_clip", type=non_negative, default=0.2,
        help="how far a value gains from moving in one step; 0 is no limit")
    add("--kl_coef", type=non_negative, default=kl_coef,
        help="cost in reward per nat of KL from the starting model; if adaptive, its first value")
    add("--kl_control", choices=["fixed", "adaptive"], default=kl_control, help="of --kl_coef")
    add("--kl_target", type=positive, default=6.0, help="adaptive: nats per completion to aim at")
    add("--kl_horizon", type=at_least(1), default=10_000,
        help="adaptive: samples over which --kl_coef changes by up to a fifth")
    add("--dev_decoding", choices=["sampled", "greedy"], default="sampled",
        help="of the dev accuracy that chooses best/")


def add_optimizer(
    parser: ArgumentParser, *, batch_size: int, learning_rate: float, num_epochs: int | None = None,
    max_steps: int | None = None, lr_schedule: str | None = None, seed: int = 0,
) -> None:
    add = parser.add_argument_group("optimization").add_argument
    add("--batch_size", type=at_least(1), default=batch_size, help="prompts per step")
    add("--learning_rate", type=positive, default=learning_rate, help="peak of the schedule")
    if lr_schedule is not None:
        add("--lr_schedule", choices=["cosine", "constant"], default=lr_schedule,
            help="after the warm-up")
    add("--num_epochs", type=at_least(1), default=num_epochs, help="passes over the training rows")
    add("--max_steps", type=at_least(1), default=max_steps,
        help="number of steps" + ("" if max_steps else " (default: from --num_epochs)"))
    add("--warmup_steps", type=at_least(0), default=0, help="steps of linear warm-up")
    add("--grad_clip", type=non_negative, default=1.0, help="largest gradient norm; 0 is no limit")
    add("--weight_decay", type=non_negative, default=0.01, help="of AdamW")
    add("--seed", type=at_least(0), default=seed, help="of data order, sampling and new weights")


def add_run(
    parser: ArgumentParser, *, wandb_project: str, interval: int = 100, report_to: str = "wandb"
) -> None:
    """`interval` is the default number of steps between saves, and between evaluations."""
    add = parser.add_argument_group("run").add_argument
    add("--output_dir",
        help=f"run folder (default: {default_output_dir(parser)}, numbered if taken)")
    add("--resume", action="store_true",
        help="continue the run in --output_dir from its last checkpoint, with its saved flags")
    add("--overwrite", action="store_true", help="replace a run in --output_dir, and --save_path")
    add("--save_interval", type=at_least(0), default=interval,
        help="steps between checkpoints; 0 saves only at the end")
    add("--keep_checkpoints", type=at_least(1), default=2, help="how many of the latest to keep")
    add("--save_path", help="also write the weights to this file at each save, as a raw state dict")
    add("--eval_interval", type=at_least(0), default=interval,
        help="steps between evaluations on dev, which choose best/; 0 is none")
    add("--eval_limit", type=at_least(1), default=256, help="dev rows per evaluation")
    add("--stop_at_accuracy", type=fraction,
        help="end the run at the first evaluation on dev that reaches this (default: never)")
    add("--report_to", default=report_to, choices=["wandb", "tensorboard", "none"],
        help="where metrics go besides metrics.jsonl; wandb is skipped unless you are logged in")
    add("--wandb_project", default=wandb_project, help="wandb project")
    add("--wandb_run_name", help="wandb run name (default: the run folder's)")
# fmt: on


def use_task_defaults(parser: ArgumentParser, defaults: Mapping[str, Any]) -> None:
    if unknown := defaults.keys() - vars(parser.parse_args([])).keys():
        raise UserError(f"the task has a default for --{min(unknown)}, which is not a flag")
    parser.set_defaults(**defaults)
    words = parser.with_config() if isinstance(parser, Parser) else sys.argv
    given = {word.partition("=")[0] for word in words}
    if used := [f"--{flag} {x}" for flag, x in defaults.items() if f"--{flag}" not in given]:
        note(f"the task's defaults: {' '.join(used)}")
