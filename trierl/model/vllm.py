"""Giving a policy vLLM as its sampler: its devices, its memory, and a first check."""

import copy
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from trierl.config import ModelConfig, RLConfig, SamplingConfig
from trierl.core import ranks
from trierl.core.errors import SharedError, UserError, note, together
from trierl.core.extras import require
from trierl.engine.limits import free_bytes
from trierl.engine.vllm_sampler import LOWEST_TEMPERATURE, VLLMClient, VLLMSampler
from trierl.model.loading import choose_device
from trierl.model.memory_plan import VLLM_SHARE
from trierl.model.policy import Policy
from trierl.model.sampling import sample

GAP_CAUSES = (
    "vLLM's version of this model differs from transformers', or some weights did not reach it. "
    "Try --sampler builtin; if only rounding is to blame, --precision fp32 or a higher "
    "--max_sampler_gap will do"
)
PROBES = ["Once upon a time", "1, 2, 3,", "def main():", "The answer is"]
# Starting takes a minute, so a command keeps vLLM for as long as its models have one shape.
_running: dict[str, VLLMClient] = {}


@contextmanager
def ending_vllm() -> Iterator[None]:
    try:
        yield
    finally:
        _end()


def _end() -> None:
    while _running:
        _running.popitem()[1].cleanup.close()


def uses_vllm(config: ModelConfig) -> bool:
    return config.part(SamplingConfig).sampler == "vllm"


def gap_limit(config: ModelConfig, policy: Policy) -> float:
    return config.part(SamplingConfig).max_sampler_gap or (
        0.01 if policy.precision == "fp32" else 0.2
    )


def vllm_device(config: ModelConfig) -> torch.device:
    """The first of its devices. With a worker, only the main rank has them."""
    if named := config.part(RLConfig).rollout_device:
        if ranks.is_main():
            return choose_device(named, flag="--rollout_device")
        # The other ranks must gather the same weights, and a CPU is sent one more.
        return torch.device("meta" if torch.cuda.is_available() and named != "cpu" else "cpu")
    return choose_device(config.device)


def check_vllm(config: ModelConfig) -> None:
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


def attach_vllm(config: ModelConfig, policy: Policy, tokens: int = 0) -> None:
    """Start vLLM, and check that it computes what the policy does. A sample may have `tokens`."""
    is_shared, device = config.part(RLConfig).has_worker, vllm_device(config)

    def start() -> None:
        client = _client(config, policy, device) if ranks.is_main() or not is_shared else None
        policy.vllm = VLLMSampler(client, policy.tokenizer, device, is_shared=is_shared)
        if client and tokens > (fits := client.context_length or tokens):
            raise UserError(
                f"vLLM has memory for samples of {fits:,} tokens, and one may have {tokens:,}: "
                "lower --max_new_tokens, or give it more GPUs with --sampler_gpus"
            )

    together(start)
    samples = sample(policy, PROBES, max_new_tokens=8)
    with torch.no_grad():
        gaps = [policy.logprobs(batch) - batch.old_logprobs for batch in policy.pack(samples)]
    total = sum(ranks.gather(sum(gap.abs().sum().item() for gap in gaps)))
    gap = total / sum(len(x.completion_ids) for x in samples)
    if not gap <= gap_limit(config, policy):
        raise SharedError(f"vLLM's log-probs are {gap:.3g} from the model's own: {GAP_CAUSES}")


def _client(config: ModelConfig, policy: Policy, device: torch.device) -> VLLMClient:
    shape = copy.deepcopy(policy.model.config)
    shape.architectures = [type(policy.model).__name__.removeprefix("FSDP")]
    shape.name_or_path, shape.dtype = "", policy.dtype
    if device.type == "cpu":  # there, a tied output layer would keep its first weights for good
        shape.tie_word_embeddings = shape.get_text_config().tie_word_embeddings = False
    if (key := json.dumps(shape.to_dict(), default=str, sort_keys=True)) in _running:
        return _running[key]
    _end()
    gpus, variables = config.part(SamplingConfig).sampler_gpus, {}
    settings: dict[str, Any] = {"tensor_parallel_size": gpus, "seed": config.seed % 2**32}
    settings["max_model_len"] = -1  # the model's context, or as much of it as fits
    settings["enforce_eager"] = (
        device.type == "cpu" or config.kernels == "plain" or not config.cuda_graphs
    )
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
        settings["gpu_memory_utilization"] = VLLM_SHARE * share
    note("starting vLLM")
    _running[key] = VLLMClient.start(shape, shape.dtype, settings, variables)
    return _running[key]
