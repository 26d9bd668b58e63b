"""The player of conversations in which the model calls tools."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from trierl.chat.messages import Message, transcript
from trierl.config import ToolConfig
from trierl.core.batch import Sample
from trierl.core.curriculum import Stages
from trierl.core.errors import UserError, inert, join_shares, note
from trierl.core.trajectory import (
    CALL_OUTCOMES,
    STOP_REASONS,
    Reply,
    Trajectories,
    Trajectory,
    error_rate,
)
from trierl.data.files import Row
from trierl.model.policy import Policy
from trierl.model.sampling import check_prompts, sampling_from
from trierl.rollouts import driver
from trierl.rollouts.driver import Driver, Schedule
from trierl.rollouts.episode_images import share_images
from trierl.rollouts.items import Item
from trierl.rollouts.player import Log, Player, RolloutOptions, add_scores, in_parts
from trierl.rollouts.tools.demonstrations import check_demonstrations, demonstrated_turns
from trierl.rollouts.tools.episode import ToolEpisode, check_first_turn
from trierl.rollouts.tools.runner import tool_runners
from trierl.tasks.task import Task

NO_CALLS = (
    "the model calls no tool: ask for calls in --system_prompt, or start from a model that has "
    "been trained to make them"
)
FAILING_CALLS = "nearly all tool calls fail: read their errors in samples.jsonl"


class Start(NamedTuple):
    row: Row
    prompt: str
    place: int  # among all ranks' episodes, which decides its random numbers


class ToolPlayer(Player):
    shown_characters = 20_000  # so that every schema is seen

    def play(
        self,
        policy: Policy,
        rows: Sequence[Row],
        prompts: Sequence[str],
        options: RolloutOptions,
        stage: Stages = -1,
    ) -> Trajectories:
        episodes = self._episodes(policy, rows, prompts, options)
        return Trajectories(episodes, options.samples_per_prompt)

    def _episodes(
        self,
        policy: Policy,
        rows: Sequence[Row],
        prompts: Sequence[str],
        options: RolloutOptions,
        is_scored: bool = True,
    ) -> list[Trajectory]:
        """They are scored on the rank that plays them, as a reward may ask their environments."""
        size = options.samples_per_prompt
        own_rows = range(len(rows))[policy.sampling_share(len(rows))]
        starts = [
            Start(rows[i], prompts[i], place)
            for i in own_rows
            for place in range(i * size, (i + 1) * size)
        ]
        with sampling_from(policy) as fast:
            episodes = join_shares(lambda: self._play(fast, starts, options, is_scored), Trajectory)
        share_images(episodes)
        return episodes

    def _play(
        self, policy: Policy, starts: list[Start], options: RolloutOptions, is_scored: bool
    ) -> list[Trajectory]:
        tools = self.task.toolbox
        settings = tools, policy.renderer, options.params(policy), self._token_limit(policy)
        calls_per_worker = math.ceil(len(starts) / (tools.tool_workers or 1))
        schedule = Schedule(
            keeps_cache=True,
            round_tokens=driver.ROUND_TOKENS,
            calls_overlap=True,
            most_wait=driver.BATCH_WAIT * calls_per_worker,
        )
        with tool_runners(tools, len(starts)) as runners:
            episodes = []
            for (row, prompt, place), runner in zip(starts, runners, strict=True):
                stream = None if options.greedy else options.stream(place)
                episodes.append(ToolEpisode(row, prompt, *settings, stream, runner))
            Driver(policy, schedule).play(episodes)
            trajectories = [episode.trajectory for episode in episodes]
            if is_scored:
                self._score(trajectories, [episode.reply() for episode in episodes])
        return trajectories

    def _score(self, episodes: Sequence[Trajectory], replies: Sequence[Reply]) -> None:
        """Each episode keeps what the rewards logged, as that must travel with it between ranks."""
        if not episodes:
            return
        task = self.task
        rows = [episode.row for episode in episodes]
        scores = task.reward_set.assess(rows, replies, task.correct_reward, task.reward_calls)
        add_scores(Trajectories(episodes), scores.with_logs_per_sample())

    def _token_limit(self, policy: Policy) -> int:
        """Of a whole episode."""
        most = self.task.toolbox.max_episode_tokens
        return min(most, policy.context_length or most)

    def demonstrate(
        self, policy: Policy, rows: Sequence[Row], rng: np.random.Generator, max_new_tokens: int
    ) -> list[Sample]:
        return [turn for row in rows for turn in demonstrated_turns(policy, self.task, row)]

    def check_script(self, config: Any, multi_turn: bool) -> None:
        if not isinstance(config, ToolConfig):
            raise UserError(
                f"the task {self.task.name} has tools: train it with grpo_tools.py --task"
            )

    def preflight(self, policy: Policy, row: Row, limit: int) -> dict[str, Any]:
        """Its tools and rewards may be slow or cost money, so one episode is all."""
        episode = self.ask(policy, row, limit)
        note(episode.format_answer("one episode"))
        warnings = [] if episode.call_outcomes else [f"in one episode, {NO_CALLS}"]
        if episode.stop_reason == "tool_timeout":
            warnings.append(
                "in one episode, a tool ran out of time: mend it, or raise --tool_timeout"
            )
        schemas = self.task.toolbox.schemas
        return {"tools": schemas, "episode": asdict(episode), "warnings": warnings}

    def fit_lengths(
        self, policy: Policy, rows: list[Row], requested: int | None
    ) -> tuple[int, int]:
        limit, longest_prompt = int(requested or self.task.max_new_tokens), 1
        for prompts in map(self.prompts, in_parts(rows)):
            encoded = policy.encode(prompts)
            for prompt, ids in zip(prompts, encoded, strict=True):
                check_first_turn(prompt, len(ids), limit, self._token_limit(policy))
            check_prompts(policy, prompts, encoded, limit)
            longest_prompt = max(longest_prompt, *map(len, encoded))
        return longest_prompt, limit

    def episode_tokens(self, policy: Policy, longest_prompt: int, limit: int) -> int:
        """The lengths of the tools' results are not known beforehand."""
        tools = self.task.toolbox
        return min(self._token_limit(policy) - longest_prompt, limit * tools.max_turns)

    def check_demonstrations(self, policy: Policy, rows: Sequence[Row], limit: int) -> None:
        check_demonstrations(policy, self.task, rows, limit)

    def check_worker(self, policy: Policy) -> None:
        if not self.task.is_as_defined:
            raise UserError(
                "the rollout worker loads tools and their rewards from files, and these are Python "
                "objects: name them as FILE.py:NAME, or pass --max_staleness 0"
            )

    @property
    def limits(self) -> dict[str, Any]:
        return self.task.toolbox.limits

    def with_limits(self, limits: Mapping[str, Any] | None) -> Task:
        return replace(self.task, tools=replace(self.task.toolbox, **limits or {}))

    def log(self, log: Log, trajectories: Trajectories) -> None:
        episodes, count = trajectories, len(trajectories)
        log.log_completions(episodes, shown=("stop_reason", "messages", "call_outcomes"))
        outcomes = [outcome for episode in episodes for outcome in episode.call_outcomes]
        log.log(
            turns=len(episodes.samples) / count,
            tool_calls=len(outcomes) / count,
            tool_error_rate=error_rate(outcomes),
        )
        for outcome in CALL_OUTCOMES:
            log.log_as(f"calls/{outcome}", outcomes.count(outcome) / count)
        signs = {NO_CALLS: not outcomes, FAILING_CALLS: error_rate(outcomes) > 0.9}
        log.warn_if_lasting(signs | self._log_endings(log, episodes, STOP_REASONS))

    def _log_endings(
        self, log: Log, episodes: Trajectories, reasons: Sequence[str]
    ) -> dict[str, bool]:
        """Log stop reasons and the rewards' metrics. Returns the signs for `warn_if_lasting`."""
        stops, count = Counter(episode.stop_reason for episode in episodes), len(episodes)
        for reason in reasons:
            log.log_as(f"stop/{reason}", stops[reason] / count)
        for name in dict.fromkeys(name for episode in episodes for name in episode.metrics):
            log.log_as(name, fmean(x.metrics[name] for x in episodes if name in x.metrics))
        return {
            f"most episodes are ended by --{flag}: raise it": stops[flag] > count / 2
            for flag in ("max_turns", "max_episode_tokens", "tool_timeout")
        }

    def ask(self, policy: Policy, row: Row, max_new_tokens: int) -> "ConversationItem":
        """A question with no answer is scored only by an environment."""
        task = self.task
        has_no_key = task.shape is not None and not task.right_answers(row)
        needs_key = task.shape is not None and (task.shape.needs_answer or len(row) == 1)
        is_scored = not (has_no_key and needs_key)
        options = RolloutOptions(max_new_tokens, greedy=True)
        (episode,) = self._episodes(policy, [row], self.prompts([row]), options, is_scored)
        item = self.item(episode)
        return item if is_scored else replace(item, reward=None)

    def check_can_score_text(self) -> None:
        if self.task.toolbox.environment:
            super().check_can_score_text()

    def item(self, trajectory: Trajectory) -> "ConversationItem":
        return ConversationItem(
            **vars(super().item(trajectory)),
            messages=trajectory.messages,
            call_outcomes=trajectory.call_outcomes,
            stop_reason=trajectory.stop_reason,
        )


@dataclass
class ConversationItem(Item):
    """`completion` is the greedy episode's last turn."""

    messages: list[Message] = field(default_factory=list)  # all that follows the prompt
    call_outcomes: list[str] = field(default_factory=list)
    stop_reason: str = "stop"

    @classmethod
    def summarize(cls, items: Sequence[Any]) -> dict[str, Any]:
        outcomes = [outcome for item in items for outcome in item.call_outcomes]
        return {
            "tool_calls": len(outcomes) / len(items),
            "tool_error_rate": error_rate(outcomes),
            "call_outcomes": dict(Counter(outcomes)),
            "stop_reasons": dict(Counter(item.stop_reason for item in items)),
        }

    @classmethod
    def format_examples(cls, name: str, items: Sequence[Item]) -> str:
        return "\n\n".join(item.format_answer(name) for item in items)

    def format_turns(self, width: int) -> list[str]:
        lines = [inert(entry).replace("\n", "\\n") for entry in transcript(self.messages)]
        if self.stop_reason != "stop":
            lines.append(f"ended by {self.stop_reason}")
        return [f"    {line[:width]}{'...' * (len(line) > width)}" for line in lines]
