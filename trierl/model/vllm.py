"""Giving a policy vLLM as its sampler: its devices, its memory, and a first check."""

import copy
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from trierl.config import ModelConfig, RLConfig, SamplingConfig
from trierl.core import ranks
from trierl.core.errors import UserError, note, together
from trierl.core.extras import require
from trierl.engine.limits import free_bytes
from trierl.engine.vllm_sampler import LOWEST_TEMPERATURE, VLLMClient, VLLMSampler
from trierl.model.devices import choose_device
from trierl.model.memory_plan import EXTERNAL_SHARE
from trierl.model.policy import Policy
from trierl.model.sampler_gap import check_gap_at_start

NAME = VLLMSampler.name
NO_IMAGES = "--sampler vllm takes text alone: use the built-in sampler"
HYBRID_SEQUENCES = 256  # at once; each holds a recurrent state, which is far larger than a token
# Starting takes a minute, so a command keeps vLLM for as long as its models have one shape.
_running: dict[str, VLLMClient] = {}


@contextmanager
def closing() -> Iterator[None]:
    """End any vLLM that is started in here."""
    try:
        yield
    finally:
        _end()


def _end() -> None:
    while _running:
        _running.popitem()[1].close()


def uses_vllm(config: ModelConfig) -> bool:
    return config.part(SamplingConfig).sampler == "vllm"


def vllm_device(config: ModelConfig) -> torch.device:
    """The first of its devices. With a worker, only the main rank has them."""
    if named := config.part(RLConfig).rollout_device:
        if ranks.is_main():
            return choose_device(named, flag="--rollout_device")
        # The other ranks must gather the same weights, and a CPU is sent one more.
        return torch.device("meta" if torch.cuda.is_available() and named != "cpu" else "cpu")
    return choose_device(config.device)


def check(config: ModelConfig) -> None:
    """Refuse what it cannot serve, before anything is loaded."""
    own, rl = config.part(SamplingConfig), config.part(RLConfig)
    if not uses_vllm(config):
        if own.sampler_gpus > 1:
            raise UserError("--sampler_gpus needs --sampler vllm")
        return
    is_training, has_its_own = isinstance(config, RLConfig), bool(rl.rollout_device)
    for is_wrong, problem in [
        (config.load_in_4bit, "does not serve --load_in_4bit"),
        (
            own.temperature < LOWEST_TEMPERATURE,
            f"needs a --temperature of {LOWEST_TEMPERATURE} or more",
        ),
        (
            is_training and own.top_p < 1,
            "gives log-probs after --top_p that training cannot match: use --top_k",
        ),
        (
            own.sampler_gpus > 1 and not has_its_own and (is_training or ranks.count() > 1),
            "needs GPUs of its own for --sampler_gpus: name the first with --rollout_device",
        ),
        (sys.platform != "linux", "needs Linux"),
    ]:
        if is_wrong:
            raise UserError(f"--sampler vllm {problem}")
    require("vllm", "--sampler vllm")
    together(lambda: _check_devices(config, own.sampler_gpus))


def _check_devices(config: ModelConfig, gpus: int) -> None:
    device, trainer = vllm_device(config), choose_device(config.device)
    if device.type == "mps":
        raise UserError("--sampler vllm does not run on mps")
    if device.type != "cuda" or not ranks.is_main():
        return
    own = range(device.index or 0, (device.index or 0) + gpus)
    if own.stop > (count := torch.cuda.device_count()):
        raise UserError(f"--sampler_gpus {gpus} from {device} on: this machine has {count} GPUs")
    first, local = trainer.index or 0, int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    is_taken = trainer.type == "cuda" and {*own} & {*range(first, first + local)}
    if config.part(RLConfig).has_worker and is_taken:
        raise UserError(
            "--sampler vllm needs GPUs of its own to sample during training: name the first with "
            "--rollout_device, or drop that and pass --max_staleness 0"
        )


def attach(config: ModelConfig, policy: Policy, tokens: int = 0) -> None:
    """Start vLLM, and check that it computes what the policy does. A sample may have `tokens`."""
    is_shared, device = config.part(RLConfig).has_worker, vllm_device(config)

    def start() -> None:
        client = _client(config, policy, device) if ranks.is_main() or not is_shared else None
        policy.use_sampler(VLLMSampler(client, policy.tokenizer, device, is_shared=is_shared))
        if client and tokens > (fits := client.context_length or tokens):
            raise UserError(
                f"vLLM has memory for samples of {fits:,} tokens, and one may have {tokens:,}: "
                "lower --max_new_tokens, or give it more GPUs with --sampler_gpus"
            )

    together(start)
    _refuse_images(policy)
    check_gap_at_start(config, policy)


def _refuse_images(policy: Policy) -> None:
    if policy.image_processor:
        policy.image_processor.refusal = NO_IMAGES


def address_of(policy: Policy) -> dict[str, Any]:
    """What another process needs to `connect` to the policy's vLLM."""
    sampler: Any = policy.external_sampler
    return {"address": sampler.client.address, "context_length": sampler.client.context_length}


def connect(policy: Policy, device: torch.device, address: str, context_length: int) -> None:
    """Give the policy a vLLM that another process has started."""
    client = VLLMClient(address, policy.dtype)
    client.context_length = context_length
    policy.use_sampler(VLLMSampler(client, policy.tokenizer, device, is_shared=True))
    _refuse_images(policy)


def _is_hybrid(model: PreTrainedModel) -> bool:
    """Has it layers with a recurrent state, such as Mamba's or a short convolution's?"""
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    has_such_layer = not {"conv", "linear_attention", "mamba"}.isdisjoint(kinds)
    return has_such_layer or getattr(model, "_is_stateful", False)


def _client(config: ModelConfig, policy: Policy, device: torch.device) -> VLLMClient:
    shape = copy.deepcopy(policy.model.config)
    shape.architectures = [type(policy.model).__name__.removeprefix("FSDP")]
    shape.name_or_path, shape.dtype = "", policy.dtype
    if device.type == "cpu":  # there, a tied output layer would keep its first weights for good
        shape.tie_word_embeddings = shape.get_text_config().tie_word_embeddings = False
    key = json.dumps(shape.to_dict(), default=str, sort_keys=True)
    if key in _running and not _running[key].is_closed:
        return _running[key]
    _end()
    settings, variables = _settings(config, policy, device)
    start = partial(VLLMClient.start, shape, shape.dtype, settings, variables)
    note("starting vLLM")
    try:
        _running[key] = start(policy.processor_files)
    except UserError as error:
        # How many states fit is known only once vLLM has measured its memory.
        if not (fit := re.search(r"available Mamba cache blocks \(([1-9]\d*)\)", str(error))):
            raise
        settings["max_num_seqs"] = int(fit[1])
        note(f"starting vLLM again, for the {fit[1]} samples at once that it has memory for")
        _running[key] = start(policy.processor_files)
    return _running[key]


def _settings(
    config: ModelConfig, policy: Policy, device: torch.device
) -> tuple[dict[str, Any], dict[str, str]]:
    """The arguments of `vllm.LLM`, and variables for its environment."""
    gpus, variables = config.part(SamplingConfig).sampler_gpus, {}
    settings: dict[str, Any] = {"tensor_parallel_size": gpus, "seed": config.seed % 2**32}
    settings["max_model_len"] = -1  # the model's context, or as much of it as fits
    settings["enable_prefix_caching"] = True
    settings["enforce_eager"] = (
        device.type == "cpu" or config.kernels == "plain" or not config.cuda_graphs
    )
    if hasattr(policy.model.config, "vision_config"):  # prompts are text, so it needs no tower
        settings["language_model_only"] = True
    if _is_hybrid(policy.model):
        settings["max_num_seqs"] = HYBRID_SEQUENCES
        settings["enable_prefix_caching"] = device.type != "cpu"  # which needs chunked prefill
    if device.type == "cpu":  # there, a seeded prompt that is prefilled in two parts crashes it
        settings["enable_chunked_prefill"] = False
        settings["max_num_batched_tokens"] = max(4096, policy.context_length or 0)
    if device.type == "cuda":
        every = ",".join(map(str, range(torch.cuda.device_count())))
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", every).split(",")
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(visible[device.index or 0 :][:gpus])
        settings["enable_sleep_mode"] = not config.part(RLConfig).has_worker
        torch.cuda.empty_cache()
        plan = policy.memory_plan if settings["enable_sleep_mode"] else None
        to_come = plan.held_while_sampling - plan.weights if plan else 0  # such as Adam's moments
        share = (free_bytes(device) - to_come) / torch.cuda.mem_get_info(device)[1]
        settings["gpu_memory_utilization"] = EXTERNAL_SHARE * share
    return settings, variables
