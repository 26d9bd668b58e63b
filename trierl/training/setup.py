"""From flags to data and a model, with every check that can be made before training."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from trierl.core import ranks
from trierl.core.errors import UserError, check_ranks_agree, note, on_main, warn
from trierl.core.run_folder import RUN_FILE, read_origin, read_record
from trierl.data.files import Row
from trierl.data.options import REWARD_FLAGS, apply_options, has_option_flags, with_reward_flags
from trierl.data.splits import Splits, load_splits
from trierl.data.tasks import Task, load_task
from trierl.model.loading import choose_device
from trierl.model.policy import Policy
from trierl.model.quantization import is_quantized
from trierl.model.sampling import check_prompts
from trierl.training.changes import check_same_work
from trierl.training.lifecycle import check_destination, check_unused
from trierl.training.planning import Planner
from trierl.training.policies import latest_model, policy_to_train
from trierl.training.policies import load_start as load_start
from trierl.training.policies import policy_from_flags as policy_from_flags
from trierl.training.policies import starting_model as starting_model

T = TypeVar("T")
PER_MACHINE_FLAGS = (
    *("data", "task", "model_name", "sft_model_path", "reflect_model_path"),
    *("output_dir", "save_path", "device", "rollout_device", "token_budget"),
)


def configure_task(args: Namespace, task: Task, *, for_sft: bool = False) -> Task:
    """The task with the options that the flags give, or else that its model has."""
    source, defaults = latest_model(args), task.options
    task = apply_options(task, args, {source: read_origin(source)})
    if task.shape and has_option_flags(args):
        vars(args).update(task.options)  # so that run.json says what was used
    if task.shape and for_sft and all(task.options[x] == defaults[x] for x in REWARD_FLAGS):
        # Unrecorded, as nobody chose it: the model can then be scored beside any later run.
        task = replace(
            task, options={k: v for k, v in task.options.items() if k not in REWARD_FLAGS}
        )
    return task


def chosen_task(args: Namespace, own: Task) -> Task:
    """The task of --task, or else the script's own."""
    return configure_task(args, load_task(args.task)) if args.task else with_reward_flags(own, args)


def prepare(args: Namespace, task: Task, *, multi_turn: bool = False) -> tuple[Splits, Policy]:
    """Load the data and the policy to train, and fill in the flags whose defaults need them.

    `multi_turn` says that the script can train on an environment.
    """
    if task.env and not multi_turn:
        raise UserError(
            f"the task {task.name} takes several turns: train it with ppo_taxi.py --env"
        )
    output_dir = Path(args.output_dir)
    on_main(lambda: check_unused(output_dir))
    check_destination(args, starting_model(args))
    if getattr(args, "rollout_device", None) and "rollout_timeout" in args:
        choose_device(args.rollout_device, flag="--rollout_device")
    source = latest_model(args)
    origin = read_origin(source)
    if task.env and origin.task_options == {"role": "reflection"} and "sft_model_path" in args:
        raise UserError(f"{source} is a reflection model: pass it as --reflect_model_path")
    if args.split_seed is None:
        args.split_seed = origin.split_seed or 0
    # Another task's data may not suit this one, but is the best guess when it has none of its own.
    has_own_data = task.default_data or task.generate
    inherited = origin.data if origin.task == task.name or not has_own_data else None
    splits = load_splits(task, args.data or inherited, args.split_seed)
    if not splits.train:
        raise UserError(f"{splits.source}: there are no train rows")
    if args.stop_at_accuracy is not None and not (args.eval_interval and splits.dev):
        raise UserError("--stop_at_accuracy needs dev rows, and an --eval_interval above 0")
    if args.resume:
        check_same_work(args, read_record(output_dir / RUN_FILE), task, splits)
    elif origin.data_hash not in (None, splits.hash):
        if origin.task != task.name:
            note(f"{source} was trained on the task {origin.task}; other prompts split differently")
        warn(
            f"{source} was trained on another split, so it may have seen these dev and test rows; "
            f"it had --data {origin.data} --split_seed {origin.split_seed}"
        )

    # Each machine has its own command line and files.
    own = {f"--{k}": x for k, x in vars(args).items() if k not in PER_MACHINE_FLAGS}
    plain = {name: x for name, x in own.items() if isinstance(x, str | int | float | None)}
    check_ranks_agree({"the rows of --data": splits.hash[:8], "their step": origin.step, **plain})
    planner = Planner(args, task)
    policy = policy_to_train(args, task)
    longest_prompt, args.max_new_tokens = _fit_lengths(
        policy, task, splits.all, args.max_new_tokens
    )
    plan = planner.apply(policy, longest_prompt, args.max_new_tokens)
    path = ", ".join(["trie" if policy.uses_trie else "padded", *policy.kernels.parts])
    if is_quantized(policy.model):
        path += ", 4-bit base"
    if ranks.count() > 1:
        path += f", {'sharded over' if policy.shards else 'on each of'} {ranks.count()} ranks"
    note(f"model: {source} ({policy.device}, {'bf16' if policy.bf16 else 'fp32'}, {path})")
    if getattr(args, "fsdp", False) and not policy.shards:
        note("--fsdp does nothing in one process: start several with torchrun")
    if "plan_only" in args:
        note(plan.describe())
        raise SystemExit(0)

    # Recorded so that a resume works from any folder.
    args.data = splits.source
    for flag in ("sft_model_path", "model_name", "save_path", "task", "reflect_model_path"):
        value = getattr(args, flag, None)
        if value and (flag == "save_path" or Path(value).exists()):
            setattr(args, flag, str(Path(value).expanduser().resolve()))
    return splits, policy


def fit_max_new_tokens(
    policy: Policy, task: Task, rows: list[Row], requested: int | None, default_floor: int = 0
) -> int:
    """The completion limit, once every prompt is known to leave room for it."""
    return _fit_lengths(policy, task, rows, requested, default_floor)[1]


def _fit_lengths(
    policy: Policy, task: Task, rows: list[Row], requested: int | None, default_floor: int = 0
) -> tuple[int, int]:
    """The longest prompt, and the completion limit."""
    limit, longest_prompt = requested or max(task.max_new_tokens, default_floor), 1
    if task.env:  # its prompts are checked as they come
        return longest_prompt, limit
    solved = rows[:: max(1, len(rows) // 50)] if task.slow_solution else rows
    if longest := [max(found, key=len) for found in map(task.right_answers, solved) if found]:
        lengths = [len(ids) + 1 for part in _in_parts(longest) for ids in policy.encode(part)]
        if requested is None:
            limit = max(limit, *lengths)
        elif too_long := sum(length - 1 > limit for length in lengths):
            warn(f"--max_new_tokens {limit} cuts off {too_long} of {len(solved)} right answers")
    for prompts in map(task.prompts, _in_parts(rows)):
        check_prompts(policy, prompts, encoded := policy.encode(prompts), limit)
        longest_prompt = max(longest_prompt, *map(len, encoded))
    return longest_prompt, limit


def _in_parts(items: list[T]) -> Iterator[list[T]]:
    """A tokenizer's output is many times the size of its text."""
    return (items[start : start + 1024] for start in range(0, len(items), 1024))
