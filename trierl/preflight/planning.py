"""From a config to a memory plan, and from the plan to the policy's settings."""

from dataclasses import replace

from trierl.config import CriticConfig, PPOConfig, RLConfig, TrainConfig
from trierl.core import ranks
from trierl.core.errors import note
from trierl.model.building import is_sharded
from trierl.model.devices import choose_device, choose_precision
from trierl.model.loading import load_skeleton
from trierl.model.memory_plan import Job, MemoryPlan, ModelSize, check_fits, device_bytes
from trierl.model.policy import Policy
from trierl.model.samplers import external_sampler_name
from trierl.rollouts.rollout import player_of
from trierl.run.start import Start
from trierl.tasks.task import Task


class Planner:
    """Made before the model is loaded, when it refuses a run that cannot fit."""

    def __init__(self, config: TrainConfig, task: Task, start: Start) -> None:
        rl, device = config.part(RLConfig), choose_device(config.device)
        external, worker_device = external_sampler_name(config), device
        if rl.rollout_device and not external:
            worker_device = choose_device(rl.rollout_device, flag="--rollout_device")
        self._source = start.source
        sequences = config.batch_size * rl.num_samples_per_prompt
        self._job = Job(
            device_bytes(device),
            is_cuda=device.type == "cuda",
            precision=choose_precision(config.precision, device),
            prompt_tokens=1,
            new_tokens=config.max_new_tokens or task.max_new_tokens,
            samples=isinstance(config, RLConfig) and not external,
            sequences=sequences if player_of(task).has_prompts else None,
            lora_rank=config.lora_rank,
            load_in_4bit=config.load_in_4bit,
            gradient_checkpointing=config.gradient_checkpointing,
            token_budget=config.token_budget,
            has_reference=isinstance(config, PPOConfig) or bool(config.as_flags().get("kl_coef")),
            has_separate_critic=config.part(CriticConfig).critic == "separate",
            shares_with_worker=rl.has_worker
            and not external
            and (worker_device.type, worker_device.index or 0) == (device.type, device.index or 0),
            shards=ranks.count() if is_sharded(config) else 1,
            external_sampler=external,
            sampler_is_apart=rl.has_worker,
        )
        name = config.model_name or start.origin.model_name
        self._size = ModelSize.of(load_skeleton(self._source, name))
        check_fits(self._size, self._job, self._source)

    def apply(self, policy: Policy, prompt_tokens: int, new_tokens: int) -> MemoryPlan:
        """Plan again with the real lengths, and size the policy's work by that."""
        has_images = bool(policy.image_processor and policy.image_processor.is_loaded)
        job = replace(
            self._job, prompt_tokens=prompt_tokens, new_tokens=new_tokens, has_images=has_images
        )
        plan = policy.memory_plan = check_fits(self._size, job, self._source)
        policy.token_budget, policy.merges_lora = plan.token_budget, plan.merges_lora
        if policy.cache_tokens is not None:
            policy.cache_tokens = plan.cache_tokens
        if plan.gradient_checkpointing and not policy.gradient_checkpointing:
            policy.gradient_checkpointing = True
            note("gradient checkpointing is on, as the update would not fit without it")
        return plan
