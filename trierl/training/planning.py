"""From flags to a memory plan, and from the plan to the policy's settings."""

from argparse import Namespace
from dataclasses import replace

from trierl.core import ranks
from trierl.core.errors import note
from trierl.core.run_folder import read_origin
from trierl.data.tasks import Task
from trierl.model.loading import choose_device, load_skeleton, uses_bf16
from trierl.model.memory_plan import Job, MemoryPlan, ModelSize, check_fits, device_bytes
from trierl.model.policy import Policy
from trierl.training.policies import is_sharded, latest_model, lora_rank


class Planner:
    """Made before the model is loaded, when it refuses a run that cannot fit."""

    def __init__(self, args: Namespace, task: Task) -> None:
        flags, device, self._source = vars(args), choose_device(args.device), latest_model(args)
        has_worker = flags.get("max_staleness") or flags.get("rollout_device")
        worker_device = choose_device(flags.get("rollout_device") or args.device)
        group_size = flags.get("num_samples_per_prompt")
        self._job = Job(
            device_bytes(device),
            is_cuda=device.type == "cuda",
            bf16=uses_bf16(args.precision, device),
            prompt_tokens=1,
            new_tokens=args.max_new_tokens or task.max_new_tokens,
            samples="temperature" in args,
            sequences=None if task.env else args.batch_size * group_size if group_size else None,
            lora_rank=lora_rank(args),
            load_in_4bit=flags.get("load_in_4bit", False),
            gradient_checkpointing=flags.get("gradient_checkpointing"),
            token_budget=args.token_budget,
            has_reference="kl_control" in args or bool(flags.get("kl_coef")),
            has_separate_critic=flags.get("critic") == "separate",
            shares_with_worker=bool(has_worker)
            and (worker_device.type, worker_device.index or 0) == (device.type, device.index or 0),
            shards=ranks.count() if is_sharded(args) else 1,
        )
        name = args.model_name or read_origin(self._source).model_name
        self._size = ModelSize.of(load_skeleton(self._source, name))
        check_fits(self._size, self._job, self._source)

    def apply(self, policy: Policy, prompt_tokens: int, new_tokens: int) -> MemoryPlan:
        """Plan again with the real lengths, and size the policy's work by that."""
        job = replace(self._job, prompt_tokens=prompt_tokens, new_tokens=new_tokens)
        plan = policy.memory_plan = check_fits(self._size, job, self._source)
        policy.token_budget, policy.merges_lora = plan.token_budget, plan.merges_lora
        if policy.cache_tokens is not None:
            policy.cache_tokens = plan.cache_tokens
        if plan.gradient_checkpointing and job.gradient_checkpointing is None:
            policy.gradient_checkpointing = True
            note("gradient checkpointing is on, as the update would not fit without it")
        return plan
