"""The trainer's side of the rollout worker: starting it, talking to it, and ending it."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import fields
from multiprocessing import Pipe
from queue import Empty
from typing import Any

import torch

from trierl.calls.processes import ChildProcess, nameless_file
from trierl.chat.messages import Chat
from trierl.config import RLConfig
from trierl.core.errors import UserError, note
from trierl.data.files import Row, plain_rows
from trierl.model import sharding
from trierl.model.devices import choose_device
from trierl.model.policy import Policy
from trierl.model.samplers import sampler_address
from trierl.rollouts.rollout import player_of
from trierl.rollouts.worker.link import Channel, WeightSlots, changing_weights
from trierl.tasks.task import Task


def _check_possible(task: Task, policy: Policy) -> None:
    if os.name != "posix":
        raise UserError("the rollout worker needs Linux, macOS or WSL: pass --max_staleness 0")
    player_of(task).check_worker(policy)


class WorkerProcess:
    """It runs until `stack` closes. No code is sent to it: it loads the task's file itself."""

    def __init__(self, config: RLConfig, task: Task, policy: Policy, stack: ExitStack) -> None:
        _check_possible(task, policy)
        address = sampler_address(config, policy)
        if policy.external_sampler and not address:
            raise UserError(
                "the rollout worker takes its sampler from --sampler, and the script has given the "
                "policy another: pass --max_staleness 0"
            )
        device = policy.device
        if config.rollout_device:
            device = choose_device(config.rollout_device, flag="--rollout_device")
        threads = torch.get_num_threads()
        if device.type == policy.device.type == "cpu":  # each takes half of the cores
            stack.callback(torch.set_num_threads, threads)
            torch.set_num_threads(max(1, threads // 2))
            threads = max(1, threads - threads // 2)
        stack.callback(os.close, file := nameless_file())
        self._slots = WeightSlots(file, policy, config.max_staleness + 1)
        ours, theirs = Pipe()
        with theirs:
            self._process = ChildProcess("trierl.rollouts.worker.main", [theirs.fileno(), file])
        stack.callback(self._process.end)
        self.channel = Channel(ours)
        settings = {own.name: getattr(config, own.name) for own in fields(RLConfig)}
        settings |= {"device": str(device), "precision": policy.precision}
        setup = {
            "config": settings,
            "threads": threads,
            "sampler": address,
            "model": (not config.lora_rank and policy.loaded_from) or config.starting_model,
            "reflect_model_path": getattr(policy.reflect, "source", None),
            "cache_tokens": policy.cache_tokens,
            "merges_lora": policy.merges_lora,
            "sizes": self._slots.sizes,
            "task": task.name if task.is_as_defined else None,
            "options": dict(task.options),
            "sources": list(task.sources),
            "tool_limits": player_of(task).limits,
            "task_fields": {
                "correct_reward": task.correct_reward,
                "special_tokens": dict(task.special_tokens or {}),
                "vocabulary": list(task.vocabulary),
            },
        }
        self.channel.send(plain_rows([setup])[0])
        work = "samples and scores" if task.is_as_defined else "samples, and this process scores"
        note(f"rollout worker: on {device}, {config.max_staleness} steps ahead; it {work}")

    def send_weights(self, step: int) -> None:
        self._slots.write(step)  # whatever last used this slot has been trained on

    def send_job(self, rows: Sequence[Row], prompts: Sequence[str], **job: Any) -> None:
        plain = [p.__reduce__()[1] if isinstance(p, Chat) else p for p in prompts]
        self.channel.send({"rows": rows, "prompts": plain, **job})

    def receive(self, timeout: float, last_moment: Callable[[], float]) -> dict[str, Any]:
        """The next rollout. A worker that has failed, died or hung is a UserError."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            # Polled too, as a process forked by a reward keeps a dead worker's channel open.
            is_dead = self._process.is_dead
            try:
                message = self.channel.inbox.get(timeout=0.5)
            except Empty:
                if time.monotonic() > last_moment():
                    raise UserError("told to stop before the worker had finished") from None
                if not is_dead:
                    continue
                message = None
            if message is None:
                raise UserError(f"the rollout worker died ({self._process.cause_of_death()})")
            if "error" in message:
                raise UserError(message["error"])
            return message
        raise UserError(
            f"the rollout worker sent nothing for {timeout:g} s: it hangs, or needs a longer "
            "--rollout_timeout"
        )


class NoWorker:
    """For the other ranks, when the main rank's worker samples for all of them."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def send_weights(self, step: int) -> None:
        for weight in changing_weights(self._policy):
            sharding.whole(weight)  # under FSDP, every rank takes part in gathering each

    def send_job(self, *work: Any, **job: Any) -> None:
        pass

    def receive(self, *limits: Any) -> dict[str, Any]:
        return {"records": [], "scores": None, "seconds": {}, "reward_error": None}
