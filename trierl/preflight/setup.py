"""From a config to a task, its data and a model, with every check that can precede training."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from trierl.config import CustomTaskConfig, RLConfig, ToolConfig, TrainConfig
from trierl.core import ranks
from trierl.core.errors import UserError, check_ranks_agree, note, on_main, warn
from trierl.core.run_folder import Origin
from trierl.model.policy import Policy
from trierl.model.quantization import is_quantized
from trierl.model.samplers import attach_sampler, check_sampler, uses_external_sampler
from trierl.preflight.data_checks import check_data
from trierl.preflight.lengths import describe_limit, measure_limit, needs_measuring
from trierl.preflight.lengths import (
    fit_max_new_tokens as fit_max_new_tokens,  # for copies of eval.py
)
from trierl.preflight.planning import Planner
from trierl.preflight.probe import probe_rows, run_probe
from trierl.preflight.tricks import warn_of_tricks
from trierl.rollouts.rollout import player_of
from trierl.run.changes import check_same_work
from trierl.run.dev import check_best_metric
from trierl.run.lifecycle import check_destination, check_unused
from trierl.run.policies import policy_to_train
from trierl.run.sources import (
    check_length_penalty,
    each_source,
    note_sources,
    with_resumed_limits,
)
from trierl.run.start import Start, resolve_start, with_precision, with_start
from trierl.tasks.mixture import (
    Mixture,
    SourceLimits,
    data_to_inherit,
    limit_of,
    naming_source,
    over_files,
    with_weights,
)
from trierl.tasks.options import REWARD_FLAGS, configured, prompted_as_before, with_reward_calls
from trierl.tasks.splits import Splits, count_trained_on, load_splits
from trierl.tasks.task import Task, load_task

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


def choose_task(config: TrainConfig, own: Task) -> Task:
    """The task of --task, or else the script's own, with the config's settings.

    Given tools, or a checkpoint of the task `custom`, a script that takes tools runs that task.
    """
    start = resolve_start(config)
    if isinstance(config, ToolConfig) and not config.task and not own.shape:
        started_on = start.origin.task
        if config.tools or config.environment or config.agent or started_on == "custom":
            own = load_task("custom")
    if config.task or isinstance(config, CustomTaskConfig):
        return _with_settings(config, load_task(config.task) if config.task else own, start)
    return own_task(config, own, start)


def own_task(config: TrainConfig, task: Task, start: Start) -> Task:
    """A script's own task, which takes no options, prompted as its model was trained."""
    task = with_reward_calls(prompted_as_before(task, {start.source: start.origin}), config)
    return _mixed(config, task, start)


def _mixed(config: TrainConfig, task: Task, start: Start) -> Task:
    """With several files of data, a mixture of the task on each."""
    task = over_files(task, config.data or _inherited_data(task, start.origin))
    return with_weights(task, config.data_weights)


def with_settings(config: TrainConfig, task: Task, *, for_sft: bool = False) -> Task:
    """The task with the options that the config gives, or else that its model was trained with."""
    if for_sft and not player_of(task).can_demonstrate:
        raise UserError(f"--task {config.task} has no `solution` for SFT to train on")
    return _with_settings(config, task, resolve_start(config), for_sft)


def _with_settings(config: TrainConfig, task: Task, start: Start, for_sft: bool = False) -> Task:
    defaults = task.options
    task = configured(task, config, {start.source: start.origin})
    if (spell := getattr(config, "spell_answers", None)) is not None:
        if spell and not player_of(task).can_spell:
            raise UserError(f"--spell_answers is for tasks of one turn, and not {task.name}")
        task = replace(task, spell_answers=spell)
    if task.shape and for_sft and all(task.options[x] in (defaults[x], []) for x in REWARD_FLAGS):
        # Unrecorded, as nobody chose it: the model can then be scored beside any later run.
        task = replace(
            task, options={k: v for k, v in task.options.items() if k not in REWARD_FLAGS}
        )
    return _mixed(config, task, start)


def setup(
    config: Config, task: Task, *, multi_turn: bool = False, stop_on_check: bool = True
) -> tuple[Config, Splits, Policy]:
    """Load the data and the policy to train. Returns the config with its open settings filled in.

    `multi_turn` says that the script can train on an environment. Under --check, this prints the
    memory plan and exits, unless the script has more to check and clears `stop_on_check`.
    """
    player = player_of(task)
    player.check_script(config, multi_turn)
    on_main(lambda: check_unused(Path(config.output_dir)))
    start = resolve_start(config)
    _check_flags(config, task, start)
    config = _with_task_options(with_start(config, start), task)

    splits = _load_splits(config, task, start)
    _check_ranks_have_same_run(config, splits, start)
    config = with_resumed_limits(config, task, start)

    config = with_precision(config, start)
    planner = Planner(config, task, start)  # refuses a model that cannot fit, before it is loaded
    policy = policy_to_train(config, task, start)
    _warn_of_unused_template_variables(task, policy)

    longest_prompt, limit = player.fit_lengths(policy, splits.all, config.max_new_tokens)
    if not isinstance(config, RLConfig):
        player.check_demonstrations(policy, splits.train, limit)
    new_tokens = player.episode_tokens(policy, longest_prompt, limit)
    plan = planner.apply(policy, longest_prompt, new_tokens)
    note(f"model: {start.source} ({_describe(policy)})")
    if isinstance(config, RLConfig):
        shows_data = (config.check or not start.is_resume) and not stop_on_check
        if isinstance(task, Mixture):
            limit = _check_and_measure_sources(config, task, splits, policy, limit, shows_data)
        else:
            lengths = longest_prompt, limit
            limit = _check_and_measure(config, task, splits, policy, lengths, shows_data)
        if (measured := player.episode_tokens(policy, longest_prompt, limit)) != new_tokens:
            plan = planner.apply(policy, longest_prompt, measured)
    if isinstance(task, Mixture):
        note_sources(task, splits, limit)
        check_length_penalty(config, limit)
    # In a mixture, the longest prompt and the highest limit may be of different sources.
    attach_sampler(
        config, policy, min(longest_prompt + limit, policy.context_length or sys.maxsize)
    )

    if config.fsdp and not policy.shards:
        note("--fsdp does nothing in one process: start several with torchrun")
    if stop_on_check and isinstance(config, RLConfig) and (config.check or not start.is_resume):
        _warn_of_tricks(config, task, splits, policy)  # as no preflight follows
    if config.check and stop_on_check:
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
    if isinstance(task, Mixture) and task.files:  # whose sources are all one task
        task = next(iter(task.sources.values()))
    if task.shape and isinstance(config, CustomTaskConfig):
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


def _warn_of_tricks(config: RLConfig, task: Task, splits: Splits, policy: Policy) -> None:
    if not isinstance(task, Mixture):
        warn_of_tricks(config, task, splits.train, policy)
        return
    for name, own, source, rows in each_source(config, task, splits):
        if rows.train:
            note(f"source {name}")
            warn_of_tricks(own, source, rows.train, policy)


def _measures(config: RLConfig, task: Task, policy: Policy) -> bool:
    return not config.max_new_tokens and needs_measuring(policy, task)


def _check_and_measure(
    config: RLConfig,
    task: Task,
    splits: Splits,
    policy: Policy,
    lengths: tuple[int, int],  # the longest prompt, and the limit that fits the solutions
    shows_data: bool,
) -> int:
    """The limit, which is measured if nobody chose it. The data is shown before that."""
    measures = _measures(config, task, policy)
    if player_of(task).has_prompts and (measures or shows_data):
        policy.preflight["data"] = check_data(config, task, splits, policy)
    return _measure_limit(config, task, splits, policy, *lengths) if measures else lengths[1]


def _check_and_measure_sources(
    config: RLConfig, task: Mixture, splits: Splits, policy: Policy, limit: int, shows_data: bool
) -> SourceLimits:
    """Each source's findings are kept for the preflight."""
    limits: dict[str, int] = {name: limit_of(limit, name) for name in task.sources}
    findings: dict[str, dict[str, Any]] = {}
    for name, own, source, rows in each_source(config, task, splits):
        if not (shows_data or _measures(own, source, policy)):
            continue
        note(f"source {name}")
        findings[name] = policy.preflight = {}
        rows = replace(rows, train=rows.train or rows.all)  # it may be there only to be scored
        with naming_source(name):
            lengths = 1, limits[name]
            if _measures(own, source, policy):  # which needs its own longest prompt
                lengths = player_of(source).fit_lengths(policy, rows.all, None)
            limits[name] = _check_and_measure(own, source, rows, policy, lengths, shows_data)
    policy.preflight = {"sources": findings}
    return SourceLimits(limits)


def _measure_limit(
    config: RLConfig, task: Task, splits: Splits, policy: Policy, longest_prompt: int, least: int
) -> int:
    rows, group = probe_rows(config, splits.train, policy), config.num_samples_per_prompt
    draw = partial(run_probe, policy, task, rows, group=group, seed=config.seed)
    limit, reason, probe = measure_limit(policy, task, draw, longest_prompt, least)
    note(describe_limit(limit, reason))
    policy.preflight |= {
        "limit_reason": reason,
        "probe": None if uses_external_sampler(config) else probe,
    }
    return limit


def _inherited_data(task: Task, origin: Origin) -> str | None:
    """What the starting model was trained on, if that suits the task."""
    # Another task's data may not suit this one, but is the best guess when it has none of its own.
    has_own_data = task.default_data or task.generate or isinstance(task, Mixture)
    suits = origin.task == task.name or not has_own_data
    return data_to_inherit(task, origin.data) if suits else None


def _load_splits(config: TrainConfig, task: Task, start: Start) -> Splits:
    """The rows of --data, or else those that the model was trained on."""
    origin = start.origin
    inherited = _inherited_data(task, origin)
    eval_data = config.eval_data or (origin.eval_data if inherited and not config.data else None)
    data, seed = config.data or inherited, config.split_seed or 0
    splits = load_splits(task, data, seed, eval_data=eval_data, known_hash=origin.data_hash)
    if not splits.train:
        raise UserError(f"{splits.source}: there are no train rows")
    splits = replace(splits, train=splits.train[: config.train_limit])
    if isinstance(task, Mixture):
        task.weights_for(splits.train)  # which refuses a source that has a weight and no rows
    if config.stop_at_accuracy is not None and not (config.eval_interval and splits.dev):
        raise UserError("--stop_at_accuracy needs dev rows, and an --eval_interval above 0")
    if start.record:
        check_same_work(config, start.record, task, splits)
    elif origin.data_hash not in (None, splits.hash):
        _warn_of_seen_rows(task, splits, start)
    return splits


def _warn_of_seen_rows(task: Task, splits: Splits, start: Start) -> None:
    """For a model that was trained on another split, which may hold these dev and test rows."""
    source, origin = start.source, start.origin
    if origin.task != task.name:
        note(f"{source} was trained on the task {origin.task}; other prompts split differently")
    held_out = splits.dev + splits.test
    if (count := count_trained_on(task, held_out, origin.split_recipes)) != 0:
        seen = f"has seen {count} of these {len(held_out)}" if count else "may have seen these"
        warn(
            f"{source} was trained on another split, so it {seen} dev and test rows; it had "
            f"--data {origin.data} --split_seed {origin.split_seed}"
        )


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
    given = {flag: path for flag in PATH_FLAGS if (path := getattr(config, flag, None))}
    paths: dict[str, Any] = {
        flag: str(Path(path).expanduser().resolve())
        for flag, path in given.items()
        if flag == "save_path" or Path(path).exists()
    }
    return replace(
        config, data=splits.source, eval_data=splits.eval_source, max_new_tokens=limit, **paths
    )
