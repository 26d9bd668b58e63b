"""The policies of a run: the one that it trains, the one it started from, and those it scores."""

import gc
import zlib
from dataclasses import replace

from trierl.config import EvalConfig, ModelConfig, TrainConfig
from trierl.core import ranks
from trierl.core.errors import UserError, check_ranks_agree, note
from trierl.core.run_folder import read_origin
from trierl.engine.layers import decoder_layers
from trierl.engine.precision import is_before_ampere
from trierl.model.building import add_adapter, build_policy, is_sharded
from trierl.model.cpu import keep_freed_memory
from trierl.model.devices import choose_device, choose_precision
from trierl.model.lora import has_lora
from trierl.model.policy import Policy
from trierl.model.quantization import is_quantized
from trierl.model.samplers import attach_sampler, check_sampler, uses_external_sampler
from trierl.rollouts.rollout import player_of
from trierl.run.start import Start
from trierl.tasks.task import Task


def policy_to_train(config: TrainConfig, task: Task, start: Start) -> Policy:
    """With its adapter, shards, gradient checkpointing and reflection model, as configured."""
    source = start.source
    if config.lora_rank:  # on a resume, the run then restores the adapter
        policy = _load_start(config, task, is_sharded(config), frozen=True)
        add_adapter(config, policy, config.seed)
    else:
        policy = build_policy(config, task, source, stay_on_cpu=is_sharded(config))
    policy.loaded_from, policy.start_checksum = source, start.first_checksum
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
    player_of(task).equip(config, _sharded_if_asked(config, policy), start.origin)
    return policy


def policy_to_score(config: ModelConfig, task: Task, source: str) -> Policy:
    check_sampler(config)
    if config.load_in_4bit or choose_device(config.device).type == "cuda":
        gc.collect()  # the last model may be held by another library's cycles, as 4-bit layers are
    own = config = _at_the_runs_resolution(config, source)
    if uses_external_sampler(config) and not is_sharded(config):  # which has the GPU's only copy
        precision = choose_precision(config.precision, choose_device(config.device))
        own = replace(config, device="cpu", precision=precision, packing="none", kernels="plain")
    policy = build_policy(own, task, source, stay_on_cpu=is_sharded(config), frozen=True)
    player_of(task).equip(config, _sharded_if_asked(config, policy), read_origin(source))
    attach_sampler(config, policy)
    return policy


def _at_the_runs_resolution(config: ModelConfig, source: str) -> ModelConfig:
    """A model from elsewhere sees images as the runs beside it do, so that they compare fairly."""
    limits = {read_origin(name).max_image_tokens for name in config.part(EvalConfig).checkpoints}
    limit = max(filter(None, limits), default=None)
    if not limit or config.max_image_tokens or read_origin(source).task:
        return config
    note(f"{source} is scored with --max_image_tokens {limit}, as the runs were trained")
    return replace(config, max_image_tokens=limit)


def starting_policy(config: TrainConfig, task: Task, policy: Policy) -> Policy:
    """A policy with the weights that the run began with. `policy` is as `setup` returned it."""
    if not config.resume or has_lora(policy.model):  # an adapter is restored later, by the run
        return policy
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
