"""From a config and a task to its data and its model, with the preflight on the way."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from trierl.config import CustomTaskConfig, RLConfig, TrainConfig
from trierl.core import ranks
from trierl.core.errors import MissingColumn, UserError, check_ranks_agree, note, on_main, warn
from trierl.core.garbage import rare_full_gc
from trierl.core.local_paths import refuse_hidden
from trierl.model.policy import Policy
from trierl.model.quantization import is_quantized
from trierl.model.samplers import attach_sampler, check_sampler
from trierl.preflight.checks import Preflight
from trierl.preflight.image_checks import check_can_see
from trierl.preflight.overview import describe_training
from trierl.preflight.planning import Planner
from trierl.preflight.task_choice import inherited_data
from trierl.rollouts.rollout import player_of
from trierl.run.changes import check_same_work
from trierl.run.dev import check_best_metric
from trierl.run.lifecycle import check_destination, check_unused
from trierl.run.policies import policy_to_train
from trierl.run.rescoring import rescore_if_changed
from trierl.run.sources import (
    check_length_penalty,
    note_sources,
    with_resumed_limits,
)
from trierl.run.start import Start, resolve_start, with_precision, with_start
from trierl.tasks.splits import Splits, load_splits
from trierl.tasks.task import Task
from trierl.tasks.trained_rows import seen_by, unseen_rows

Config = TypeVar("Config", bound=TrainConfig)
PATH_FLAGS = ("sft_model_path", "model_name", "save_path", "task", "reflect_model_path", "teacher")
PER_MACHINE_FLAGS = (
    *PATH_FLAGS,
    "data",
    "eval_data",
    "output_dir",
    "device",
    "rollout_device",
    "token_budget",
)


@rare_full_gc()
def setup(
    config: Config,
    task: Task,
    *,
    multi_turn: bool = False,
    preflight: bool = False,
    stop_on_check: bool = True,
) -> tuple[Config, Splits, Policy]:
    """Load the data and the policy to train. Returns the config with its open settings filled in.

    `multi_turn` says that the script can train on an environment. Before a new RL run, cheap tricks
    are tried on the reward. Under --check, this then prints the memory plan and exits.

    With `preflight`, the data and the model's samples are checked too, and it does not exit.
    A script that clears `stop_on_check` gets none of this, and can call `run_preflight` later.
    """
    player = player_of(task)
    player.check_script(config, multi_turn)
    on_main(lambda: check_unused(Path(config.output_dir)))
    start = resolve_start(config)
    _check_flags(config, task, start)
    as_given = config
    config = _with_task_options(with_start(config, start), task)

    splits = _load_splits(config, task, start)
    _check_ranks_have_same_run(config, splits, start)
    config = with_resumed_limits(config, start)

    check_can_see(config, task, splits, start.source)
    config = with_precision(config, start)
    planner = Planner(config, task, start)  # refuses a model that cannot fit, before it is loaded
    rescore_if_changed(config, task, splits, start)
    policy = policy_to_train(config, task, start)
    _warn_of_unused_template_variables(task, policy)

    longest_prompt, limit = player.fit_lengths(policy, splits.all, config.max_new_tokens)
    if not isinstance(config, RLConfig):
        player.check_demonstrations(policy, splits.train, limit)
    new_tokens = player.episode_tokens(policy, longest_prompt, limit)
    plan = planner.apply(policy, longest_prompt, new_tokens)
    note(f"model: {start.source} ({_describe(policy)})")
    note(describe_training(as_given, task, start, splits.source))
    checks = Preflight(config, task, splits, policy) if isinstance(config, RLConfig) else None
    is_checked = (preflight or stop_on_check) and (config.check or not start.is_resume)
    if checks:
        if is_checked:
            checks.check_inputs(is_full=preflight)
        limit = checks.settle_limit(longest_prompt, limit)
        measured_tokens = player.episode_tokens(policy, longest_prompt, limit)
        if measured_tokens != new_tokens:
            plan = planner.apply(policy, longest_prompt, measured_tokens)
    note_sources(task, splits, limit)
    check_length_penalty(config, limit)
    # In a mixture, the longest prompt and the highest limit may be of different sources.
    attach_sampler(
        config, policy, min(longest_prompt + limit, policy.context_length or sys.maxsize)
    )

    if config.fsdp and not policy.shards:
        note("--fsdp does nothing in one process: start several with torchrun")
    if checks and is_checked and preflight:
        checks.check_model(limit)
    elif config.check and stop_on_check:
        note(plan.describe())
        raise SystemExit(0)
    return _as_recorded(config, splits, limit), splits, policy


def _check_flags(config: TrainConfig, task: Task, start: Start) -> None:
    """The checks that need neither the data nor the model."""
    check_destination(config, start.recorded_flags.get("save_path"))
    check_best_metric(config, task)
    check_sampler(config)
    if isinstance(config, RLConfig):
        player_of(task).check_start(start.source, start.origin)


def _with_task_options(config: Config, task: Task) -> Config:
    """The config with the columns and rewards that the task uses, so that run.json has them."""
    is_custom = all(source.shape for source in task.parts.values())
    if is_custom and isinstance(config, CustomTaskConfig):
        return replace(config, **task.options)
    return config


def _check_ranks_have_same_run(config: TrainConfig, splits: Splits, start: Start) -> None:
    """Under torchrun, each machine has its own command line and files."""
    own = {f"--{k}": x for k, x in config.as_flags().items() if k not in PER_MACHINE_FLAGS}
    plain = {name: x for name, x in own.items() if isinstance(x, str | int | float | None)}
    work = {"the rows of --data": splits.hash[:8], "their step": start.origin.step}
    check_ranks_agree(work | plain)


def _warn_of_unused_template_variables(task: Task, policy: Policy) -> None:
    for name in task.chat_template_kwargs.keys() - {"chat_template"}:
        if name not in str(policy.tokenizer.chat_template):
            warn(f"--chat_template_kwargs: the model's template has no variable {name!r}")


def _load_splits(config: TrainConfig, task: Task, start: Start) -> Splits:
    """The rows of --data, or else those that the model was trained on."""
    origin = start.origin
    inherited = inherited_data(task, origin)
    eval_data = config.eval_data or (origin.eval_data if inherited and not config.data else None)
    data, seed = config.data or inherited, config.split_seed or 0
    refuse_hidden(data=data, eval_data=eval_data)
    try:
        splits = load_splits(task, data, seed, eval_data=eval_data, known_hash=origin.data_hash)
    except MissingColumn as error:
        if task.shape or config.task or not isinstance(config, RLConfig):
            raise
        raise UserError(
            f"{error}. This script has a task of its own: for other data and rewards, run "
            "grpo_custom.py, or copy it with `trierl copy grpo_custom`"
        ) from error
    if not splits.train:
        why = ", as each question is also among the dev or test rows" if splits.overlapping else ""
        raise UserError(f"{splits.source}: there are no train rows{why}")
    splits = _without_seen_rows(task, splits, start)
    splits = replace(splits, train=splits.train[: config.train_limit])
    task.weights_for(splits.train)  # which refuses a source that has a weight and no rows
    if config.stop_at_accuracy is not None and not (config.eval_interval and splits.dev):
        raise UserError("--stop_at_accuracy needs dev rows, and an --eval_interval above 0")
    if start.record:
        check_same_work(config, start.record, task, splits)
    return splits


def _without_seen_rows(task: Task, splits: Splits, start: Start) -> Splits:
    """Dev and test lose the questions that the starting model was trained on."""
    source, origin = start.source, start.origin
    if start.is_resume and origin.trained_questions is None:  # it keeps the rows that it began with
        return replace(splits, seen_before=None)
    seen = seen_by(task, origin, splits)
    if seen is None:
        warn(
            f"{source} has no record of its training rows, and their file has changed or gone, so "
            f"it may have seen these dev and test rows; it had --data {origin.data}"
        )
        return replace(splits, seen_before=None)
    dev = unseen_rows(task, splits.dev, seen)
    test = unseen_rows(task, splits.test, seen)
    count = len(splits.dev) + len(splits.test) - len(dev) - len(test)
    if count:
        note(f"{count:,} dev and test rows are left out, as {source} was trained on them")
    return replace(splits, dev=dev, test=test, seen_before=seen)


def _describe(policy: Policy) -> str:
    facts = [str(policy.device), policy.precision]
    facts += ["trie" if policy.uses_trie else "padded", *policy.kernels.parts]
    if is_quantized(policy.model):
        facts.append("4-bit base")
    if ranks.count() > 1:
        facts.append(f"{'sharded over' if policy.shards else 'on each of'} {ranks.count()} ranks")
    return ", ".join(facts)


def _as_recorded(config: Config, splits: Splits, limit: int) -> Config:
    """The config that run.json gets. Paths are absolute, so that a resume works from any folder."""
    given = {flag: getattr(config, flag) for flag in PATH_FLAGS if getattr(config, flag, None)}
    paths: dict[str, Any] = {
        flag: str(Path(path).expanduser().resolve())
        for flag, path in given.items()
        if flag == "save_path" or Path(path).exists()
    }
    return replace(
        config, data=splits.source, eval_data=splits.eval_source, max_new_tokens=limit, **paths
    )
