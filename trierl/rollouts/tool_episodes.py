"""A policy plays episodes with tools. Those whose calls have returned take their next turn."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from trierl.core.batch import Sample
from trierl.core.chat import Chat
from trierl.core.errors import UserError, join_shares
from trierl.core.seeds import generator
from trierl.core.trajectory import Trajectory
from trierl.core.trie import Tokens
from trierl.data.files import Row, plain_rows
from trierl.engine.kv_cache import KVCache
from trierl.model.policy import Policy
from trierl.model.sampling import complete, sampling_from
from trierl.rollouts.conversation import Conversation
from trierl.rollouts.tool_calls import ToolRunner
from trierl.tasks.task import Task
from trierl.tasks.tools import Tools

# Calls that return within this many seconds take their next turn as one batch. So with quick tools,
# batches do not depend on timing, and a run repeats bit for bit.
BATCH_WAIT = 0.3
POLL = 0.05


def token_limit(policy: Policy, tools: Tools) -> int:
    return min(tools.max_episode_tokens, policy.context_length or tools.max_episode_tokens)


def check_first_turn(
    policy: Policy, tools: Tools, prompt: str, length: int, new_tokens: int
) -> None:
    if isinstance(prompt, Chat) and prompt.messages[-1]["role"] == "assistant":
        raise UserError(f"with tools, the prompt {prompt[:80]!r} cannot end with the assistant")
    if length + new_tokens > (limit := token_limit(policy, tools)):
        raise UserError(
            f"the prompt {prompt[:80]!r} ({length} tokens with its tools) and {new_tokens} new "
            f"tokens exceed an episode's {limit}: lower --max_new_tokens, or if the model's "
            "context allows, raise --max_episode_tokens"
        )


def play_with_tools(
    policy: Policy,
    task: Task,
    rows: Sequence[Row],
    prompts: Sequence[str],
    *,
    samples_per_prompt: int,
    max_new_tokens: int,
    greedy: bool,
    top_k: int,
    top_p: float,
    seed: int,
    step: int,
    first_index: int,
    is_scored: bool = True,
) -> list[Trajectory]:
    """Episodes, scored where they are played, as a reward may ask their environments."""
    own, size = policy.sampling_share(len(rows)), samples_per_prompt
    starts = [pair for pair in zip(rows[own], prompts[own], strict=True) for _ in range(size)]
    first = first_index + own.start * size
    streams = [generator(seed, "episode", step, first + i) for i in range(len(starts))]
    kv_cache = KVCache()  # kept between turns, so that each runs only what is new

    def sample_turns(fast: Policy, contexts: dict[int, Tokens]) -> list[Sample]:
        uniforms: list[np.ndarray] = [streams[i].random(max_new_tokens, "f4") for i in contexts]
        how: dict[str, Any] = {"top_k": top_k, "top_p": top_p, "kv_cache": kv_cache}
        draw = None if greedy else uniforms.__getitem__
        return complete(fast, list(contexts.values()), max_new_tokens, draw, **how)

    def play(fast: Policy) -> list[Trajectory]:
        episodes = _play(fast, task, starts, max_new_tokens, partial(sample_turns, fast))
        kv_cache.clear()
        if is_scored and episodes:
            _score(task, episodes)
        return [episode.trajectory for episode in episodes]

    with sampling_from(policy) as fast:
        return join_shares(partial(play, fast), Trajectory)


def _play(
    policy: Policy,
    task: Task,
    starts: Sequence[tuple[Row, str]],
    max_new_tokens: int,
    sample_turns: Callable[[dict[int, Tokens]], list[Sample]],
) -> list[Conversation]:
    tools, renderer, episodes = task.toolbox, policy.renderer, []
    slots = threading.Semaphore(tools.tool_workers or 1)
    with task.reward_set.loop.running() as loop, ExitStack() as stack:
        for row, prompt in starts:
            stack.callback((runner := ToolRunner(tools, loop, slots)).close)
            episodes.append(Conversation(row, prompt, renderer, tools, runner))
        newest = episodes
        while any(episode.pending for episode in episodes):
            contexts = {}
            for index in _wait_for_results(episodes, newest):
                if not (episode := episodes[index]).take_results():
                    continue
                if not episode.trajectory.turns:
                    check_first_turn(
                        policy, tools, episode.prompt, len(episode.context), max_new_tokens
                    )
                if len(episode.context) + max_new_tokens > token_limit(policy, tools):
                    episode.end("max_episode_tokens")
                else:
                    contexts[index] = episode.context
            newest = [episodes[index] for index in contexts]
            for episode, sample in zip(newest, sample_turns(contexts), strict=True):
                episode.take_turn(sample)
    return episodes


def _wait_for_results(episodes: list[Conversation], newest: list[Conversation]) -> list[int]:
    """The episodes whose calls have returned or run out of time. There is at least one."""
    wait([episode.pending for episode in newest if episode.pending], BATCH_WAIT)
    pending = {index: x.pending for index, x in enumerate(episodes) if x.pending}
    while not (
        ready := [i for i, x in pending.items() if x.done() or episodes[i].runner.is_overdue]
    ):
        if wait(pending.values(), POLL, FIRST_COMPLETED).done:
            wait(pending.values(), POLL)  # others that began with it are about to return
    return ready


def _score(task: Task, episodes: list[Conversation]) -> None:
    rows, replies = [x.trajectory.row for x in episodes], [x.reply() for x in episodes]
    scores = task.reward_set.assess(rows, replies, task.correct_reward, task.reward_calls)
    extras = plain_rows([scores.extras])[0]
    for index, trajectory in enumerate(episode.trajectory for episode in episodes):
        trajectory.turns[-1].reward = scores.rewards[index].item()
        trajectory.success = bool(scores.correct[index])
        trajectory.reward_parts, trajectory.metrics = scores.parts[index], scores.metrics
        trajectory.extra = {name: x[index] for name, x in extras.items() if index < len(x)}
