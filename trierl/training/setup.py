"""From flags to data and a model, with every check that can be made before training."""

import zlib
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import torch

from trierl.core import ranks
from trierl.core.errors import SharedError, UserError, note, warn
from trierl.core.run_folder import RUN_FILE, list_checkpoints, read_origin, read_record
from trierl.data.files import Row
from trierl.data.options import REWARD_FLAGS, apply_options, has_option_flags, with_reward_flags
from trierl.data.splits import Splits, load_splits
from trierl.data.tasks import Task, load_task
from trierl.episodes.reflection import REFLECTION_TOKENS, Reflector
from trierl.model import lora
from trierl.model.loading import choose_device, load_policy
from trierl.model.policy import Policy
from trierl.model.recompute import recomputable_layers
from trierl.model.sampling import check_prompts
from trierl.training.lifecycle import check_destination

PER_MACHINE_FLAGS = (
    *("data", "task", "model_name", "sft_model_path", "reflect_model_path"),
    *("output_dir", "save_path", "device", "rollout_device", "token_budget"),
)


def starting_model(args: Namespace) -> str:
    return getattr(args, "sft_model_path", None) or args.model_name


def _latest_model(args: Namespace) -> str:
    checkpoints = list_checkpoints(Path(args.output_dir)) if args.resume else []
    return str(checkpoints[-1]) if checkpoints else starting_model(args)


def configure_task(args: Namespace, task: Task, *, for_sft: bool = False) -> Task:
    """The task with the options that the flags give, or else that its model has."""
    source, defaults = _latest_model(args), task.options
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
    check_destination(args, starting_model(args))
    if getattr(args, "rollout_device", None) and "rollout_timeout" in args:
        choose_device(args.rollout_device, flag="--rollout_device")
    source = _latest_model(args)
    origin = read_origin(source)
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
        _check_same_work(output_dir, task, splits)
    elif origin.data_hash not in (None, splits.hash):
        if origin.task != task.name:
            note(f"{source} was trained on the task {origin.task}; other prompts split differently")
        warn(
            f"{source} was trained on another split, so it may have seen these dev and test rows; "
            f"it had --data {origin.data} --split_seed {origin.split_seed}"
        )

    policy = _trained_policy(args, task, stay_on_cpu=_is_sharded(args))
    if ranks.count() > 1:
        _check_ranks_agree(args, splits, policy, origin.step)
    policy = _place(args, policy)
    _add_reflector(args, task, policy, source)
    if _has_memory_flags(args) and args.gradient_checkpointing:
        if not recomputable_layers(policy.model):
            raise UserError(f"--gradient_checkpointing: {source} does not support it")
        policy.gradient_checkpointing = True
    args.max_new_tokens = fit_max_new_tokens(policy, task, splits.all, args.max_new_tokens)
    path = "trie" if policy.uses_trie else "padded"
    if ranks.count() > 1:
        path += f", {'sharded over' if policy.shards else 'on each of'} {ranks.count()} ranks"
    note(f"model: {source} ({policy.device}, {'bf16' if policy.bf16 else 'fp32'}, {path})")
    if getattr(args, "fsdp", False) and not policy.shards:
        note("--fsdp does nothing in one process: start several with torchrun")

    # Recorded so that a resume works from any folder.
    args.data = splits.source
    for flag in ("sft_model_path", "model_name", "save_path", "task", "reflect_model_path"):
        value = getattr(args, flag, None)
        if value and (flag == "save_path" or Path(value).exists()):
            setattr(args, flag, str(Path(value).expanduser().resolve()))
    return splits, policy


def sampling_policy(args: Namespace, task: Task) -> Policy:
    """A frozen policy of the shape that `prepare` gave, for a process that is sent its weights."""
    policy = _trained_policy(args, task, stay_on_cpu=True).frozen_copy()
    for weight in policy.model.parameters() if policy.bf16 else ():  # LoRA's base is still fp32
        weight.data = weight.data.bfloat16()
    torch.nn.Module.to(policy.model, policy.device)
    return policy


def _has_memory_flags(args: Namespace) -> bool:
    return "lora_targets" in args  # from `flags.add_memory`, and not a script's own


def _is_sharded(args: Namespace) -> bool:
    return ranks.count() > 1 and getattr(args, "fsdp", False)


def _place(args: Namespace, policy: Policy) -> Policy:
    if _is_sharded(args):
        policy.shard()
    return policy


def _trained_policy(args: Namespace, task: Task, *, stay_on_cpu: bool) -> Policy:
    if not (_has_memory_flags(args) and (rank := args.lora_rank)):
        return _load(args, task, _latest_model(args), stay_on_cpu)
    policy = _load_start(args, task, stay_on_cpu)  # on a resume, the run then restores the adapter
    lora.add_lora(policy.model, rank, args.lora_alpha or 2 * rank, args.lora_targets, args.seed)
    return policy


def load_start(args: Namespace, task: Task) -> Policy:
    return _place(args, _load_start(args, task, _is_sharded(args)))


def _load_start(args: Namespace, task: Task, stay_on_cpu: bool) -> Policy:
    try:
        return _load(args, task, starting_model(args), stay_on_cpu)
    except UserError as error:
        if not args.resume:
            raise
        raise UserError(f"--resume needs the model that the run started from: {error}") from error


def policy_from_flags(args: Namespace, task: Task, source: str) -> Policy:
    policy = _place(args, _load(args, task, source, _is_sharded(args)))
    _add_reflector(args, task, policy, source)
    return policy


def _add_reflector(args: Namespace, task: Task, policy: Policy, source: str) -> None:
    """The one of --reflect_model_path, or else the one that `source` was trained with."""
    if task.env is None or "reflect_model_path" not in args:
        return
    given = args.reflect_model_path
    if not (path := read_origin(source).reflect_model_path if given is None else given):
        return
    try:
        origin, frozen = read_origin(path), _load(args, task, path, False).frozen_copy()
    except UserError as error:
        raise UserError(f"--reflect_model_path: {error}") from error
    if origin.task_options == {"role": "policy"}:
        raise UserError(
            f"--reflect_model_path {path} is a policy: train one with --role reflection"
        )
    path = str(Path(path).expanduser().resolve()) if Path(path).expanduser().exists() else path
    policy.reflect = Reflector(frozen, path, origin.max_new_tokens or REFLECTION_TOKENS)


def _load(args: Namespace, task: Task, source: str, stay_on_cpu: bool) -> Policy:
    return load_policy(
        source,
        model_name=args.model_name or read_origin(source).model_name,
        special_tokens=task.special_tokens,
        seed=args.seed,
        device=args.device,
        precision=args.precision,
        packing=args.packing,
        token_budget=args.token_budget,
        temperature=getattr(args, "temperature", 1.0),
        vocabulary=task.vocabulary,
        stay_on_cpu=stay_on_cpu,
    )


def fit_max_new_tokens(
    policy: Policy, task: Task, rows: list[Row], requested: int | None, default_floor: int = 0
) -> int:
    """The completion limit, once every prompt is known to leave room for it."""
    limit = requested or max(task.max_new_tokens, default_floor)
    if task.env:  # its prompts are checked as they come
        return limit
    solved = rows[:: max(1, len(rows) // 50)] if task.slow_solution else rows
    if longest := [max(found, key=len) for found in map(task.right_answers, solved) if found]:
        lengths = [len(ids) + 1 for ids in policy.encode(longest)]
        if requested is None:
            limit = max(limit, *lengths)
        elif too_long := sum(length - 1 > limit for length in lengths):
            warn(f"--max_new_tokens {limit} cuts off {too_long} of {len(solved)} right answers")
    prompts = task.prompts(rows)
    check_prompts(policy, prompts, policy.encode(prompts), limit)
    return limit


def _check_ranks_agree(args: Namespace, splits: Splits, policy: Policy, step: int | None) -> None:
    """Each machine has its own command line and files. Paths and devices may differ among them."""
    ends = (weight.detach().flatten()[-64:].cpu().numpy() for weight in policy.model.parameters())
    own = {
        "the rows of --data": splits.hash[:8],
        "the step of their model": step,
        "their model's weights": zlib.crc32(b"".join(end.tobytes() for end in ends)),
        **{
            f"--{flag}": x
            for flag, x in vars(args).items()
            if flag not in PER_MACHINE_FLAGS and isinstance(x, str | int | float | None)
        },
    }
    first, *others = ranks.gather(own)
    for rank, other in enumerate(others, 1):
        for name in (name for name in first if first[name] != other.get(name)):
            raise SharedError(
                f"ranks 0 and {rank} differ in {name} ({first[name]} and {other.get(name)}): give "
                "every machine the same flags and files, and a shared --output_dir"
            )


def _check_same_work(output_dir: Path, task: Task, splits: Splits) -> None:
    record = read_record(output_dir / RUN_FILE)
    if record.get("task") != task.name:
        raise UserError(
            f"--resume: {output_dir} ran the task {record.get('task')}, not {task.name}"
        )
    if record.get("data_hash") != splits.hash:
        raise UserError(
            f"--resume: the rows or the split of {splits.source} differ from those {output_dir} "
            "was trained on; restore them, or start a new run from that folder's model"
        )
