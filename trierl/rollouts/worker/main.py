"""The rollout worker's process. One thread samples while the main one scores the batch before."""

import threading
import time
from dataclasses import replace
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

import torch

from trierl.chat.messages import Chat
from trierl.config import RLConfig
from trierl.core.errors import UserError, silence, summarize
from trierl.core.trajectory import Trajectories
from trierl.model.building import add_adapter, build_policy
from trierl.model.policy import Policy
from trierl.model.samplers import connect_sampler
from trierl.rollouts.games.reflection import load_reflector
from trierl.rollouts.player import RolloutOptions
from trierl.rollouts.rollout import player_of
from trierl.rollouts.worker.link import Channel, WeightSlots
from trierl.tasks.loading import load_task
from trierl.tasks.mixture import repeated
from trierl.tasks.options import with_reward_calls
from trierl.tasks.sources import SourceLimits
from trierl.tasks.task import Task


def _load_task(setup: dict[str, Any], config: RLConfig) -> Task:
    """The trainer's task, or where that cannot be loaded, one that only has its tokens."""
    task = load_task(setup["task"]) if setup["task"] else Task(prompt=str, reward=str)
    task = task.with_options(**setup["options"]) if task.with_options else task
    task = player_of(task).with_limits(setup["tool_limits"])
    task = with_reward_calls(replace(task, **setup["task_fields"]), config)
    return repeated(task, setup["sources"])  # for several files, or the stand-in


def _load_policy(setup: dict[str, Any], config: RLConfig, task: Task) -> Policy:
    """A frozen policy of the trainer's shape. Each job says which of its weights to use."""
    device = torch.device(config.device)
    if setup["sampler"]:  # which has the GPUs, so this copy only passes weights on
        config = replace(config, device="cpu", packing="none", kernels="plain")
    policy = build_policy(
        config, task, setup["model"], frozen=True, for_lora=bool(config.lora_rank)
    )
    if config.lora_rank:
        add_adapter(config, policy, config.seed)
        policy = policy.frozen_copy()
    if setup["sampler"]:
        connect_sampler(config, policy, device, setup["sampler"])
    policy.merges_lora = setup["merges_lora"]
    if policy.cache_tokens:  # the trainer's plan, as they may share a GPU
        policy.cache_tokens = setup["cache_tokens"] or policy.cache_tokens
    if setup["reflect_model_path"]:
        policy.reflect = load_reflector(config, task, setup["reflect_model_path"])
    return policy


def _sample_jobs(
    channel: Channel, sampled: SimpleQueue, policy: Policy, task: Task, slots: WeightSlots
) -> None:
    try:
        idle_since = time.perf_counter()
        for job in iter(channel.inbox.get, None):
            start = time.perf_counter()
            rows = job["rows"]
            options = RolloutOptions(**job["options"])
            if job["source_limits"]:
                options = replace(options, max_new_tokens=SourceLimits(job["source_limits"]))
            slots.read(job["weights_step"])
            policy.version = job["version"]
            prompts = [p if isinstance(p, str) else Chat(*p) for p in job["prompts"]]
            made = Trajectories()  # under torchrun, a rank may have no rows
            if rows:
                made = player_of(task).play(policy, rows, prompts, options, job["stage"])
            seconds = {"worker_idle": start - idle_since, "sample": time.perf_counter() - start}
            sampled.put((job, made, seconds))
            idle_since = time.perf_counter()
    except BaseException as error:
        sampled.put(error)


def _serve(channel: Channel, weights_file: int) -> None:
    setup = channel.inbox.get()
    config = RLConfig(**setup["config"])
    torch.set_num_threads(setup["threads"])
    task = _load_task(setup, config)
    player = player_of(task)
    policy = _load_policy(setup, config, task)
    slots = WeightSlots(weights_file, policy, config.max_staleness + 1)
    if slots.sizes != setup["sizes"]:
        raise UserError(
            "the rollout worker builds its model from the flags, and the script has changed the "
            "model's shape: pass --max_staleness 0"
        )
    sampled: SimpleQueue = SimpleQueue()
    threading.Thread(target=_sample_jobs, args=(channel, sampled, policy, task, slots)).start()
    reward_error = None  # after one, samples are still sent, for the checkpoint
    # Rewards keep the main thread, as only it may use signals.
    while True:
        item = sampled.get()
        if isinstance(item, BaseException):
            raise item
        job, made, seconds = item
        scores = None
        start = time.perf_counter()
        task.tell_reward_the_step(job["options"]["step"] - 1, job["total_steps"])
        if made and setup["task"] and not player.scores_while_playing and not reward_error:
            try:
                scores = task.assess(job["rows"], made.samples).to_record()
            except UserError as error:
                reward_error = str(error)
        seconds["reward"] = time.perf_counter() - start
        outcome = {"scores": scores, "seconds": seconds, "reward_error": reward_error}
        channel.send({"records": player.to_records(made), **outcome})


def main(connection: int, weights_file: int) -> None:
    silence()  # the trainer has said it all
    channel = Channel(Connection(connection))
    try:
        _serve(channel, weights_file)
    except UserError as error:
        channel.send({"error": str(error)})
    except BaseException as error:
        channel.send({"error": f"the rollout worker failed ({summarize(error)})"})
    threading.Event().wait()  # until the trainer has read that
