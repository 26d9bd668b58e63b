"""The player of the user's own agent, which calls the model through an HTTP server."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from trierl.chat.messages import Message
from trierl.config import RLConfig, ToolConfig
from trierl.core.errors import UserError, inert, join_shares, note
from trierl.core.extras import require
from trierl.core.seeds import generator
from trierl.core.trajectory import AGENT_STOP_REASONS, Trajectories, Trajectory
from trierl.data.files import Row
from trierl.engine.sampler import SamplingParams
from trierl.model.completions import Completions
from trierl.model.policy import Policy
from trierl.model.sampling import sampling_from
from trierl.rewards.scores import is_async
from trierl.rollouts.player import Log, Player, RolloutOptions
from trierl.rollouts.tool_episodes import score_episodes, token_limit
from trierl.rollouts.tools.player import ConversationItem, ToolPlayer
from trierl.tasks.agents import Agent
from trierl.tasks.task import Task

PLANNED_PROMPT_TOKENS = 1024
BLOCKED = (
    "an async agent has blocked the event loop, so the unfinished episodes start again, each on a "
    "loop of its own: put its blocking call in `asyncio.to_thread`, or make it a plain function"
)
MOSTLY_FAILS = "most of the agent's episodes fail: read their errors in samples.jsonl"


@dataclass
class AgentItem(ConversationItem):
    """`messages` are the replies, and what each later request added or changed."""

    error: str | None = None

    @classmethod
    def summarize(cls, items: Sequence[Any]) -> dict[str, Any]:
        return {
            "failed_share": sum(item.error is not None for item in items) / len(items),
            "stop_reasons": dict(Counter(item.stop_reason for item in items)),
        }

    def format_turns(self, width: int) -> list[str]:
        error = [f"    {inert(self.error)}"] if self.error else []
        return super().format_turns(width) + error


class AgentPlayer(ToolPlayer):
    has_prompts = False

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        assert isinstance(task.tools, Agent)
        self._agent = task.tools

    def _episodes(
        self,
        policy: Policy,
        rows: Sequence[Row],
        prompts: Sequence[str],
        options: RolloutOptions,
        is_scored: bool = True,
    ) -> list[Trajectory]:
        _require_packages()
        with sampling_from(policy) as fast:
            episodes = join_shares(
                lambda: self._play_share(fast, rows, prompts, options, is_scored), Trajectory
            )
        size = options.samples_per_prompt if options.samples_per_prompt > 1 else len(episodes)
        for group in Trajectories(episodes, max(1, size)).groups:
            _score_failures(group)
        return episodes

    def _play_share(
        self,
        policy: Policy,
        rows: Sequence[Row],
        prompts: Sequence[str],
        options: RolloutOptions,
        is_scored: bool,
    ) -> list[Trajectory]:
        # Here, as they import the extra's packages.
        from trierl.rollouts.agent_batch import AgentBatch
        from trierl.rollouts.agents.episode import AgentEpisode

        agent, renderer, size = self._agent, policy.renderer, options.samples_per_prompt
        draws = options.max_new_tokens, policy.temperature, options.top_k, options.top_p
        params = SamplingParams(*draws, stop_token_ids=tuple(policy.stop_ids))
        limit = token_limit(policy, agent)

        def new_episode(index: int) -> AgentEpisode:
            place, row = options.first_index + index, index // size
            draws = generator(options.seed, "episode", options.step, place)
            stream = None if options.greedy else draws
            return AgentEpisode(rows[row], prompts[row], agent, renderer, params, limit, stream)

        own = range(len(rows))[policy.sampling_share(len(rows))]
        episodes: dict[int, AgentEpisode] = {}
        unplayed = list(range(own.start * size, own.stop * size))
        shares_loop = is_async(agent.function)
        while unplayed:
            episodes |= (new := {index: new_episode(index) for index in unplayed})
            with Completions(policy, params) as turns:
                unplayed = AgentBatch(agent, new, turns, shares_loop).play()
            if unplayed:
                agent.warn_once("blocked", BLOCKED)
                shares_loop = False

        answered = [x for x in episodes.values() if x.answer is not None and is_scored]
        for episode in episodes.values():
            episode.trajectory.reward_parts = dict.fromkeys(self.task.reward_set.names, math.nan)
            if episode.trajectory.turns:
                episode.trajectory.turns[-1].reward = math.nan
        if answered:
            replies = [episode.reply() for episode in answered]
            score_episodes(self.task, [episode.trajectory for episode in answered], replies)
        return [episode.trajectory for episode in episodes.values()]

    @property
    def can_demonstrate(self) -> bool:
        return True  # so that `check_script` gives the reason why not

    def check_script(self, config: Any, multi_turn: bool) -> None:
        if not isinstance(config, RLConfig):
            raise UserError(
                "an agent is trained by RL alone: use grpo_tools.py, or for SFT on its "
                "conversations pass --agent none"
            )
        if not isinstance(config, ToolConfig):
            raise UserError(f"the task {self.task.name} has an agent: use grpo_tools.py --task")
        if config.max_result_characters:
            raise UserError("--max_result_characters is for --tools: an agent runs its own tools")
        _require_packages()

    def preflight(self, policy: Policy, row: Row, limit: int) -> dict[str, Any]:
        """One episode. A fault that the model's replies cannot explain is an error."""
        episode = self.ask(policy, row, limit)
        assert isinstance(episode, AgentItem)
        if episode.stop_reason in ("bad_request", "bad_return"):
            raise UserError(f"on the row {row!r:.200}, {episode.error}")
        note(episode.format_answer("one episode"))
        # Training goes on after this, as the fault may lie in one row. --check does not.
        failure = None if episode.messages else f"on the row {row!r:.200}, {episode.error}"
        return {"episode": asdict(episode), "failure": failure, "warnings": []}

    def fit_lengths(
        self, policy: Policy, rows: list[Row], requested: int | None
    ) -> tuple[int, int]:
        """No prompt is known, so memory is planned for a guess at the longest."""
        limit, most = int(requested or self.task.max_new_tokens), token_limit(policy, self._agent)
        if limit >= most:
            raise UserError(
                f"{limit} new tokens leave no room for a prompt in an episode's {most}: lower "
                "--max_new_tokens, or if the model's context allows, raise --max_episode_tokens"
            )
        return min(most - limit, PLANNED_PROMPT_TOKENS), limit

    def check_worker(self, policy: Policy) -> None:
        if not self.task.is_as_defined:
            raise UserError(
                "the rollout worker loads the agent and its rewards from files, and these are "
                "Python objects: name them as FILE.py:NAME, or pass --max_staleness 0"
            )

    def check_can_score_text(self) -> None:
        if self._agent.returns_reward:
            Player.check_can_score_text(self)

    def log(self, log: Log, trajectories: Trajectories) -> None:
        count = len(trajectories)
        self._warn_of_failures(trajectories)
        log.log_completions(trajectories, shown=("stop_reason", "messages"))
        failures = sum("error" in episode.extra for episode in trajectories)
        log.log(
            turns=len(trajectories.samples) / count,
            tool_calls=sum(_count_calls(episode.messages) for episode in trajectories) / count,
            failed_share=failures / count,
        )
        signs = self._log_endings(log, trajectories, AGENT_STOP_REASONS)
        log.warn_if_lasting({**signs, MOSTLY_FAILS: failures > count / 2})

    def _warn_of_failures(self, episodes: Sequence[Trajectory]) -> None:
        for episode in (episode for episode in episodes if "error" in episode.extra):
            self._agent.warn_once(
                reason := episode.stop_reason,
                f"on the row {episode.row!r:.200}, {episode.extra['error']}. Such episodes are "
                f"counted as {reason}",
            )

    def _item(self, episode: Trajectory) -> AgentItem:
        self._warn_of_failures([episode])
        return AgentItem(**vars(super()._item(episode)), error=episode.extra.get("error"))


def _require_packages() -> None:
    for package in ("openai", "aiohttp"):
        require(package, "an agent")


def _count_calls(messages: Sequence[Message]) -> int:
    """An agent that edits its history may send a call again."""
    calls = (call for message in messages for call in message.get("tool_calls", []))
    return len({str(call.get("id")) for call in calls})


def _score_failures(group: Sequence[Trajectory]) -> None:
    """A failed episode earns 0, or the group's lowest reward if that is less.

    If it were left unscored, the model could dodge a low reward by making the agent raise. It stays
    unscored only if the model had no turn in it, or no other episode has a score.
    """
    scores = [x.total_reward for x in group if not math.isnan(x.total_reward)]
    for episode in group:
        if scores and episode.turns and "error" in episode.extra:
            episode.turns[-1].reward = min(0.0, *scores)
            episode.reward_parts = dict.fromkeys(episode.reward_parts, 0.0)
