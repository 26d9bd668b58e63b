"""The rollout worker's process. One thread samples while the main one scores the batch before."""

import threading
import time
from argparse import Namespace
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

import torch

from trierl.core.chat import Chat
from trierl.core.errors import UserError, silence, summarize
from trierl.data.options import with_reward_flags
from trierl.data.tasks import Task, load_task
from trierl.model.policy import Policy
from trierl.model.sampling import sample
from trierl.rollouts.link import Channel, WeightSlots
from trierl.training.policies import sampling_policy


def reward_name(task: Task) -> str:
    """Enough to tell whether a script has replaced the reward of its TASK."""
    if isinstance(reward := task.reward, partial):
        given = [
            x for x in (*reward.args, *reward.keywords.values()) if isinstance(x, str | float | int)
        ]
        return f"{reward_name(replace(task, reward=reward.func))}{given}"
    return getattr(reward, "__qualname__", type(reward).__name__) + str(
        getattr(reward, "specs", "")
    )


def _load_task(setup: dict[str, Any], args: Namespace) -> Task:
    task = load_task(setup["task"])
    task = task.with_options(**setup["options"]) if task.with_options else task
    if reward_name(task) != setup["reward"]:
        raise UserError(
            f"the rollout worker scores with the TASK in {task.source}, whose reward is "
            f"{reward_name(task)} and not {setup['reward']}: change TASK, or pass --max_staleness 0"
        )
    return with_reward_flags(replace(task, correct_reward=setup["correct_reward"]), args)


def _sample_jobs(
    channel: Channel, sampled: SimpleQueue, policy: Policy, slots: WeightSlots
) -> None:
    try:
        idle_since = time.perf_counter()
        for job in iter(channel.inbox.get, None):
            start = time.perf_counter()
            slots.read(job["weights_step"])
            policy.version = job["version"]
            prompts = [p if isinstance(p, str) else Chat(*p) for p in job["prompts"]]
            samples = sample(policy, prompts, **job["sampling"]) if prompts else []
            seconds = {"worker_idle": start - idle_since, "sample": time.perf_counter() - start}
            sampled.put((job, samples, seconds))
            idle_since = time.perf_counter()
    except BaseException as error:
        sampled.put(error)


def _serve(channel: Channel, weights_file: int) -> None:
    setup = channel.inbox.get()
    args = Namespace(**setup["flags"])
    torch.set_num_threads(setup["threads"])
    task = _load_task(setup, args)
    policy = sampling_policy(args, task)
    policy.merges_lora = setup["merges_lora"]
    if policy.cache_tokens:  # the trainer's plan, as they may share a GPU
        policy.cache_tokens = setup["cache_tokens"] or policy.cache_tokens
    slots = WeightSlots(weights_file, policy, args.max_staleness + 1)
    if slots.sizes != setup["sizes"]:
        raise UserError(
            "the rollout worker builds its model from the flags, and the script has changed the "
            "model's shape: pass --max_staleness 0"
        )
    sampled: SimpleQueue = SimpleQueue()
    threading.Thread(target=_sample_jobs, args=(channel, sampled, policy, slots)).start()
    reward_error = None  # after one, samples are still sent, for the checkpoint
    # Rewards keep the main thread, as only it may use signals.
    while not isinstance(item := sampled.get(), BaseException):
        job, samples, seconds = item
        start = time.perf_counter()
        task.tell_reward_the_step(job["sampling"]["step"] - 1, job["total_steps"])
        try:
            is_wanted = samples and not reward_error
            scores = task.assess(job["rows"], samples).to_record() if is_wanted else None
        except UserError as error:
            scores, reward_error = None, str(error)
        seconds["reward"] = time.perf_counter() - start
        records = [sample.to_record() for sample in samples]
        channel.send(
            {"samples": records, "scores": scores, "seconds": seconds, "reward_error": reward_error}
        )
    raise item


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
