"""A task that the user's own agent plays, by calling the model as it would call OpenAI's."""

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from trierl.core.errors import UserError, warn
from trierl.data.files import Row
from trierl.rewards.reward_set import RewardSet
from trierl.tasks.questions import whole_row
from trierl.tasks.task import Task
from trierl.tasks.tools import LIMITS, Tools


@dataclass(frozen=True)
class Agent(Tools):
    """The one function in `functions` plays whole episodes, within the limits of `Tools`."""

    interaction: ClassVar[str] = "agent"
    returns_reward: bool = True  # if not, it returns text for the task's rewards to judge
    warned_of: set[str] = field(default_factory=set, compare=False, repr=False)

    def __post_init__(self) -> None:
        try:
            inspect.signature(self.function).bind("client", "row")
        except (TypeError, ValueError) as error:
            raise UserError(f"the agent must be a function f(client, row): {error}") from error
        # The Agents SDK's tracing sends episodes to OpenAI. The user can still turn it on.
        os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "true")
        if self.tool_workers == 0:
            raise UserError("--tool_workers 0: an agent cannot run on the thread that samples")

    @property
    def function(self) -> Callable[..., Any]:
        return self.functions[0]

    @property
    def schemas(self) -> list[dict[str, Any]]:
        """None is known beforehand, as each request brings its own."""
        return []

    def rewards(self) -> dict[str, Callable[..., Any]]:
        return {"agent": _returned_reward} if self.returns_reward else {}

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned_of:
            self.warned_of.add(topic)
            warn(message)


def _returned_reward(row: Row, returned: str) -> float:
    return float(returned)


def agent_task(
    agent: Callable[..., Any], *, reward: Callable[..., Any] | None = None, **fields: Any
) -> Task:
    """`agent(client, row)` returns an episode's reward, or text for `reward` to judge.

    `fields` are those of `Task`, such as `rows`, and the limits of `Tools`, such as `max_turns`.
    """
    limits = {name: fields.pop(name) for name in LIMITS if name in fields}
    tools = Agent([agent], returns_reward=reward is None, **limits)
    defaults: dict[str, Any] = {"prompt": whole_row, "question": whole_row, "max_new_tokens": 512}
    reward = reward or RewardSet([], [], None).add(tools.rewards())
    return Task(reward=reward, tools=tools, **defaults | fields)
