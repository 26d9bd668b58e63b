"""From flags to a policy."""

import zlib
from argparse import Namespace
from pathlib import Path

import torch

from trierl.core import ranks
from trierl.core.errors import UserError, check_ranks_agree
from trierl.core.run_folder import read_origin
from trierl.data.tasks import Task
from trierl.engine.layers import decoder_layers
from trierl.episodes.reflection import REFLECTION_TOKENS, Reflector
from trierl.model import lora
from trierl.model.cpu import keep_freed_memory
from trierl.model.loading import load_policy
from trierl.model.policy import Policy
from trierl.training.damage import newest_whole_checkpoint


def starting_model(args: Namespace) -> str:
    return getattr(args, "sft_model_path", None) or args.model_name


def latest_model(args: Namespace) -> str:
    checkpoint = newest_whole_checkpoint(Path(args.output_dir)) if args.resume else None
    return str(checkpoint or starting_model(args))


def policy_to_train(args: Namespace, task: Task) -> Policy:
    """With its adapter, shards, gradient checkpointing and reflection model, as the flags ask."""
    source = latest_model(args)
    policy = _trained_policy(args, task, stay_on_cpu=is_sharded(args))
    policy.loaded_from = source
    if policy.device.type == "cpu":
        keep_freed_memory()
    if ranks.count() > 1:
        ends = (
            w.detach().flatten()[-64:].float().cpu().numpy().tobytes()
            for w in policy.model.parameters()
        )
        check_ranks_agree({"their model's weights": zlib.crc32(b"".join(ends))})
    if _has_memory_flags(args) and args.gradient_checkpointing:
        if not decoder_layers(policy.model):
            raise UserError(f"--gradient_checkpointing: {source} does not support it")
        policy.gradient_checkpointing = True
    _add_reflector(args, task, _place(args, policy), source)
    return policy


def sampling_policy(args: Namespace, task: Task) -> Policy:
    """A frozen policy of the shape that `prepare` gave, for a process that is sent its weights."""
    policy = _trained_policy(args, task, stay_on_cpu=True).frozen_copy()
    torch.nn.Module.to(policy.model, policy.device)
    return policy


def _has_memory_flags(args: Namespace) -> bool:
    return "lora_targets" in args  # from `flags.add_memory`, and not a script's own


def lora_rank(args: Namespace) -> int:
    return args.lora_rank if _has_memory_flags(args) else 0


def is_sharded(args: Namespace) -> bool:
    return ranks.count() > 1 and getattr(args, "fsdp", False)


def _place(args: Namespace, policy: Policy) -> Policy:
    if is_sharded(args):
        policy.shard()
    return policy


def _trained_policy(args: Namespace, task: Task, *, stay_on_cpu: bool) -> Policy:
    if not (rank := lora_rank(args)):
        return _load(args, task, latest_model(args), stay_on_cpu)
    # On a resume, the run then restores the adapter.
    policy = _load_start(args, task, stay_on_cpu, frozen=True)
    if lora.has_lora(policy.model):
        lora.check_same_shape(policy.model, rank, args.lora_alpha, args.lora_targets)
    else:
        lora.add_lora(policy.model, rank, args.lora_alpha or 2 * rank, args.lora_targets, args.seed)
    return policy


def load_start(args: Namespace, task: Task) -> Policy:
    return _place(args, _load_start(args, task, is_sharded(args)))


def start_on_cpu(args: Namespace, task: Task, bf16: bool) -> Policy:
    """The starting model's weights in bf16 or fp32, whatever this run's precision."""
    changes = {"precision": "bf16" if bf16 else "fp32", "packing": "none"}
    return _load_start(Namespace(**{**vars(args), **changes}), task, True, frozen=True)


def _load_start(args: Namespace, task: Task, stay_on_cpu: bool, frozen: bool = False) -> Policy:
    try:
        return _load(args, task, starting_model(args), stay_on_cpu, frozen)
    except UserError as error:
        if not args.resume:
            raise
        raise UserError(f"--resume needs the model that the run started from: {error}") from error


def policy_from_flags(args: Namespace, task: Task, source: str) -> Policy:
    """A policy to evaluate, and not to train."""
    policy = _place(args, _load(args, task, source, is_sharded(args), frozen=True))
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
        origin, frozen = (
            read_origin(path),
            _load(args, task, path, False, frozen=True).frozen_copy(),
        )
    except UserError as error:
        raise UserError(f"--reflect_model_path: {error}") from error
    if origin.task_options == {"role": "policy"}:
        raise UserError(
            f"--reflect_model_path {path} is a policy: train one with --role reflection"
        )
    path = str(Path(path).expanduser().resolve()) if Path(path).expanduser().exists() else path
    policy.reflect = Reflector(frozen, path, origin.max_new_tokens or REFLECTION_TOKENS)


def _load(
    args: Namespace, task: Task, source: str, stay_on_cpu: bool, frozen: bool = False
) -> Policy:
    if (load_in_4bit := getattr(args, "load_in_4bit", False)) and is_sharded(args):
        raise UserError("--load_in_4bit does not work with --fsdp: drop one of them")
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
        cuda_graphs=getattr(args, "cuda_graphs", True),
        kernels=getattr(args, "kernels", "auto"),
        frozen=frozen,
        load_in_4bit=load_in_4bit,
    )
