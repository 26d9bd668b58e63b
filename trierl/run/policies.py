"""The policies of a run: the one that it trains, the one it started from, and those it scores."""

import gc
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from trierl.config import ModelConfig, ReflectionConfig, TrainConfig
from trierl.core import ranks
from trierl.core.errors import UserError, check_ranks_agree, note
from trierl.core.lineage import find_model, weights_checksum
from trierl.core.run_folder import locate_model, read_origin
from trierl.engine.layers import decoder_layers
from trierl.engine.precision import is_before_ampere
from trierl.model.building import add_adapter, build_policy, is_sharded
from trierl.model.cpu import keep_freed_memory
from trierl.model.loading import choose_device, choose_precision
from trierl.model.policy import Policy
from trierl.model.quantization import is_quantized
from trierl.model.vllm import attach_vllm, check_vllm, uses_vllm
from trierl.rollouts.reflection import load_reflector
from trierl.run.damage import newest_whole_checkpoint
from trierl.tasks.task import Task

Config = TypeVar("Config", bound=TrainConfig)


def latest_model(config: TrainConfig) -> str:
    checkpoint = newest_whole_checkpoint(Path(config.output_dir)) if config.resume else None
    return str(checkpoint or config.starting_model)


def with_moved_start(config: Config) -> Config:
    """On a resume, the config with the starting model where it now is, if that can be found."""
    if not config.resume or (latest := latest_model(config)) == config.starting_model:
        return config
    try:
        checksum = read_origin(latest).start_checksum
        start = find_model(config.starting_model, checksum, Path(config.output_dir))
    except UserError:  # a run that needs it says so
        return config
    flag = "sft_model_path" if getattr(config, "sft_model_path", None) else "model_name"
    changes: dict[str, Any] = {flag: start}
    return replace(config, **changes)


def policy_to_train(config: TrainConfig, task: Task) -> Policy:
    """With its adapter, shards, gradient checkpointing and reflection model, as configured."""
    source = latest_model(config)
    if config.lora_rank:  # on a resume, the run then restores the adapter
        policy = _load_start(config, task, is_sharded(config), frozen=True)
        add_adapter(config, policy, config.seed)
    else:
        policy = build_policy(config, task, source, stay_on_cpu=is_sharded(config))
    policy.loaded_from, policy.start_checksum = source, read_origin(source).start_checksum
    if source == config.starting_model:
        policy.start_checksum = weights_checksum(locate_model(source))
    if is_quantized(policy.model) and not config.lora_rank:
        raise UserError(
            f"{source} is stored in 4 bits, which cannot be trained: pass --lora_rank 16"
        )
    if getattr(policy.model.config.get_text_config(), "router_aux_loss_coef", 0):
        note("the router's load-balancing loss, which the model's config has, is not applied")
    if policy.device.type == "cpu":
        keep_freed_memory()
    if ranks.count() > 1:
        ends = (
            w.detach().flatten()[-64:].float().cpu().numpy().tobytes()
            for w in policy.model.parameters()
        )
        check_ranks_agree({"their model's weights": zlib.crc32(b"".join(ends))})
    if config.gradient_checkpointing:
        if not decoder_layers(policy.model):
            raise UserError(f"--gradient_checkpointing: {source} does not support it")
        policy.gradient_checkpointing = True
    _add_reflector(config, task, _sharded_if_asked(config, policy), source)
    return policy


def policy_to_score(config: ModelConfig, task: Task, source: str) -> Policy:
    check_vllm(config)
    if config.load_in_4bit or choose_device(config.device).type == "cuda":
        gc.collect()  # the last model may be held by another library's cycles, as 4-bit layers are
    own = config
    if uses_vllm(config) and not is_sharded(config):  # vLLM has the GPU's only copy
        precision = choose_precision(config.precision, choose_device(config.device))
        own = replace(config, device="cpu", precision=precision, packing="none", kernels="plain")
    policy = build_policy(own, task, source, stay_on_cpu=is_sharded(config), frozen=True)
    _add_reflector(config, task, _sharded_if_asked(config, policy), source)
    if uses_vllm(config):
        attach_vllm(config, policy)
    return policy


def load_start(config: TrainConfig, task: Task) -> Policy:
    return _sharded_if_asked(config, _load_start(config, task, is_sharded(config)))


def start_on_cpu(config: TrainConfig, task: Task, precision: str) -> Policy:
    """The starting model's weights in that precision, whatever this run's."""
    config = replace(config, precision=precision, packing="none", kernels="plain")
    if precision == "bf16" and is_before_ampere(choose_device(config.device)):
        config = replace(config, device="cpu")
    return _load_start(config, task, True, frozen=True)


def _load_start(config: TrainConfig, task: Task, stay_on_cpu: bool, frozen: bool = False) -> Policy:
    try:
        source = config.starting_model
        return build_policy(
            config, task, source, stay_on_cpu=stay_on_cpu, frozen=frozen, for_lora=frozen
        )
    except UserError as error:
        if not config.resume:
            raise
        raise UserError(f"--resume needs the model that the run started from: {error}") from error


def _sharded_if_asked(config: ModelConfig, policy: Policy) -> Policy:
    if is_sharded(config):
        policy.shard()
    return policy


def _add_reflector(config: ModelConfig, task: Task, policy: Policy, source: str) -> None:
    """The one of --reflect_model_path, or else the one that `source` was trained with."""
    if task.env and isinstance(config, ReflectionConfig):
        given = config.reflect_model_path
        if path := read_origin(source).reflect_model_path if given is None else given:
            policy.reflect = load_reflector(config, task, path)
