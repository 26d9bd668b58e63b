"""The player of the user's own agent, which calls the model through an HTTP server."""

import math
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import wait
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from trierl.calls.call import Call
from trierl.calls.processes import free_file_handles
from trierl.chat.messages import Message
from trierl.config import RLConfig, ToolConfig
from trierl.core.errors import UserError, inert, note
from trierl.core.extras import require
from trierl.core.trajectory import AGENT_STOP_REASONS, Trajectories, Trajectory
from trierl.data.files import Row
from trierl.model.policy import Policy
from trierl.rewards.scores import is_async
from trierl.rollouts import driver
from trierl.rollouts.driver import Driver, Schedule
from trierl.rollouts.player import Log, Player, RolloutOptions
from trierl.rollouts.tools.player import ConversationItem, Start, ToolPlayer
from trierl.tasks.agents import Agent
from trierl.tasks.task import Task
from trierl.tasks.tools import DEFAULT_WORKERS

if TYPE_CHECKING:
    from trierl.rollouts.agents.conversation import Conversation

PARALLEL_WAIT = 0.01  # seconds, for requests that an agent has sent together
FILES_PER_EPISODE = 8  # two for each request, and a few for the agent's own use
SPARE_FILES = 32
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
        episodes = super()._episodes(policy, rows, prompts, options, is_scored)
        size = options.samples_per_prompt if options.samples_per_prompt > 1 else len(episodes)
        for group in Trajectories(episodes, max(1, size)).groups:
            _score_failures(group)
        return episodes

    def _play(
        self, policy: Policy, starts: list[Start], options: RolloutOptions, is_scored: bool
    ) -> list[Trajectory]:
        played = self._play_once(policy, starts, options, shares_loop=True)
        unplayed = [start for start in starts if start.place not in played]
        if unplayed:
            self._agent.warn_once("blocked", BLOCKED)
            played |= self._play_once(policy, unplayed, options, shares_loop=False)

        conversations = [played[start.place] for start in starts]
        trajectories = [conversation.trajectory for conversation in conversations]
        if any(trajectory.turns for trajectory in trajectories):
            for conversation in conversations:
                conversation.blame_cache()
        for trajectory in trajectories:  # unscored, unless the agent has answered
            trajectory.reward_parts = dict.fromkeys(self.task.reward_set.names, math.nan)
            if trajectory.turns:
                trajectory.turns[-1].reward = math.nan
        answered = [x for x in conversations if x.answer is not None and is_scored]
        self._score([x.trajectory for x in answered], [x.reply() for x in answered])
        return trajectories

    def _play_once(
        self, policy: Policy, starts: list[Start], options: RolloutOptions, shares_loop: bool
    ) -> dict[int, "Conversation"]:
        """By place. Episodes that another agent has held up are left out."""
        # Here, as they import the extra's packages.
        from trierl.rollouts.agents.conversation import Conversation
        from trierl.rollouts.agents.episode import AgentEpisode, own_loop, shared_loop
        from trierl.rollouts.agents.server import AgentServer

        agent = self._agent
        settings = agent, policy.renderer, options.params(policy), self._token_limit(policy)
        at_once = self._episodes_at_once(len(starts))
        schedule = Schedule(
            keeps_cache=True,
            round_tokens=driver.ROUND_TOKENS,
            at_once=at_once,
            quiet_wait=PARALLEL_WAIT,
        )
        turns = Driver(policy, schedule)
        episodes: dict[int, AgentEpisode] = {}
        with ExitStack() as stack:
            server = stack.enter_context(AgentServer(policy.renderer.can_see).listening())
            loop = None
            if shares_loop and is_async(agent.function):
                loop = stack.enter_context(shared_loop(at_once))
            for row, prompt, place in starts:
                if not shares_loop:
                    loop = stack.enter_context(own_loop())
                stream = None if options.greedy else options.stream(place)
                conversation = Conversation(row, prompt, *settings, stream)
                episodes[place] = AgentEpisode(agent, conversation, server, turns, loop)
            stack.callback(self._stop_agents, [x.call for x in episodes.values()])
            turns.play(list(episodes.values()))
        if shares_loop:
            episodes = {place: x for place, x in episodes.items() if not x.was_held_up}
        return {place: episode.finish() for place, episode in episodes.items()}

    def _episodes_at_once(self, count: int) -> int:
        wanted = max(1, min(count, self._agent.tool_workers or DEFAULT_WORKERS))
        free = free_file_handles(wanted * FILES_PER_EPISODE + SPARE_FILES)
        possible = (free - SPARE_FILES) // FILES_PER_EPISODE
        if possible < 1:
            raise UserError(
                f"only {free} more files can be opened, too few for an agent: raise `ulimit -n`"
            )
        if possible < wanted:
            message = f"`ulimit -n` leaves room for {possible} episodes at once, and not {wanted}"
            self._agent.warn_once("files", message)
        return min(wanted, possible)

    def _stop_agents(self, calls: list[Call]) -> None:
        for call in calls:
            call.stop()
        wait(calls)
        left = sum(call.is_abandoned for call in calls)
        if left:
            self._agent.warn_once(
                "left",
                f"{left} agents hang in a call that cannot be interrupted, and each keeps a thread "
                "until it returns: give that call a time limit",
            )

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
        limit = int(requested or self.task.max_new_tokens)
        most = self._token_limit(policy)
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
                episode.stop_reason,
                f"on the row {episode.row!r:.200}, {episode.extra['error']}. Such episodes are "
                f"counted as {episode.stop_reason}",
            )

    def item(self, trajectory: Trajectory) -> AgentItem:
        self._warn_of_failures([trajectory])
        return AgentItem(**vars(super().item(trajectory)), error=trajectory.extra.get("error"))


def _require_packages() -> None:
    require(["openai", "aiohttp"], "an agent")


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
