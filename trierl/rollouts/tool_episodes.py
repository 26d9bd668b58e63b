"""A policy plays episodes with tools. A turn joins the running batch once its calls return."""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from functools import partial

import numpy as np

from trierl.chat.messages import Chat
from trierl.core.errors import UserError, join_shares
from trierl.core.seeds import generator
from trierl.core.trajectory import Reply, Trajectory
from trierl.data.files import Row, plain_rows
from trierl.engine.sampler import SamplingParams
from trierl.model.completions import Completions
from trierl.model.policy import Policy
from trierl.model.sampling import sampling_from
from trierl.rollouts.tools.episode import Conversation
from trierl.rollouts.tools.runner import ToolRunner, exiting_environments
from trierl.tasks.task import Task
from trierl.tasks.tools import Tools

# Sampling runs in rounds of this many tokens, or until no turn is left. The calls of the turns that
# end in one round run during the next, and their episodes then join the batch in one prefill.
ROUND_TOKENS = 24
# A call that is due is given this many seconds more. So with quick tools, batches do not depend on
# timing, and a run repeats bit for bit.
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
    params = SamplingParams(
        max_new_tokens, policy.temperature, top_k, top_p, stop_token_ids=tuple(policy.stop_ids)
    )

    def next_uniforms(index: int) -> np.ndarray | None:
        return None if greedy else streams[index].random(max_new_tokens, "f4")

    def play(fast: Policy) -> list[Trajectory]:
        with exiting_environments(task.toolbox, task.reward_set.loop.running) as runners:
            with Completions(fast, params) as turns:
                episodes = _play(fast, task, starts, max_new_tokens, turns, next_uniforms, runners)
            if is_scored and episodes:
                replies = [episode.reply() for episode in episodes]
                score_episodes(task, [episode.trajectory for episode in episodes], replies)
        return [episode.trajectory for episode in episodes]

    with sampling_from(policy) as fast:
        return join_shares(partial(play, fast), Trajectory)


def _play(
    policy: Policy,
    task: Task,
    starts: Sequence[tuple[Row, str]],
    max_new_tokens: int,
    turns: Completions,
    next_uniforms: Callable[[int], np.ndarray | None],
    runners: list[ToolRunner],  # each episode's is added
) -> list[Conversation]:
    tools, renderer, episodes = task.toolbox, policy.renderer, []
    slots = threading.Semaphore(tools.tool_workers or 1)
    with task.reward_set.loop.running() as loop, ExitStack() as stack:
        for row, prompt in starts:
            stack.callback((runner := ToolRunner(tools, loop, slots)).close)
            runners.append(runner)
            episodes.append(Conversation(row, prompt, renderer, tools, runner))
        calls = _Calls(episodes, tools.tool_workers)
        while turns.unfinished or any(episode.pending for episode in episodes):
            for index in calls.returned(is_sampling=turns.unfinished > 0):
                if not (episode := episodes[index]).take_results():
                    continue
                if not episode.trajectory.turns:
                    check_first_turn(
                        policy, tools, episode.prompt, len(episode.context), max_new_tokens
                    )
                if len(episode.context) + max_new_tokens > token_limit(policy, tools):
                    episode.end("max_episode_tokens")
                else:
                    turns.submit(index, episode.context, next_uniforms(index))
            for index, sample in turns.run(ROUND_TOKENS).items():
                episodes[index].take_turn(sample)
    return episodes


class _Calls:
    """Says, before each round, which episodes have their calls' results and take another turn."""

    def __init__(self, episodes: list[Conversation], workers: int) -> None:
        self._episodes, self._workers = episodes, workers or 1
        self._started: set[Future] = set()  # those that were pending before the last round
        self._late: set[Future] = set()  # those that have been waited for in vain

    def returned(self, is_sampling: bool) -> list[int]:
        """The episodes whose calls have returned or run out of time.

        While turns are being sampled, new calls are left for one round. Otherwise this waits until
        there is an episode to return.
        """
        pending = {index: x.pending for index, x in enumerate(self._episodes) if x.pending}
        due = {i: x for i, x in pending.items() if x in self._started or not is_sampling}
        self._started = set(pending.values())
        # Once a call has been late the run cannot repeat exactly, and sampling waits for no more.
        if not (is_sampling and self._late):
            queue_length = math.ceil(len(pending) / self._workers)  # for each worker
            self._late |= wait({*due.values()} - self._late, BATCH_WAIT * queue_length).not_done
        while not (ready := self._ready(due)) and not is_sampling:
            if wait(due.values(), POLL, FIRST_COMPLETED).done:
                wait(due.values(), POLL)  # others that began with it are about to return
        return ready

    def _ready(self, due: dict[int, Future]) -> list[int]:
        return [i for i, x in due.items() if x.done() or self._episodes[i].runner.is_overdue]


def score_episodes(task: Task, episodes: Sequence[Trajectory], replies: Sequence[Reply]) -> None:
    rows = [episode.row for episode in episodes]
    scores = task.reward_set.assess(rows, replies, task.correct_reward, task.reward_calls)
    extras = plain_rows([scores.extras])[0]
    for index, trajectory in enumerate(episodes):
        trajectory.turns[-1].reward = scores.rewards[index].item()
        trajectory.success = bool(scores.correct[index])
        trajectory.reward_parts, trajectory.metrics = scores.parts[index], scores.metrics
        trajectory.extra = {name: x[index] for name, x in extras.items() if index < len(x)}
