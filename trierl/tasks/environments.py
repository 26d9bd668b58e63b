"""A user's environment, which follows Gymnasium's `reset` and `step`, and the checks on it."""

import inspect
import math
import numbers
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from trierl.chat.renderer import LABELS
from trierl.core.errors import UserError, summarize
from trierl.core.secrets import masked_output
from trierl.core.trie import Tokens
from trierl.data.files import Row


def action_menu(actions: Sequence[str]) -> str:
    """The end of a turn's prompt. With no actions to choose from, the action is free text."""
    listed = ", ".join(f"{label} {name}" for label, name in zip(LABELS, actions, strict=False))
    return f"Actions: {listed}\nChoice:\n" if actions else "Action:\n"


def keep_first_and_latest(turns: list[Tokens]) -> list[Tokens]:
    """Shorten a history that is too long, by dropping its second turn. The first has the rules."""
    return turns if len(turns) <= 2 else [turns[0], *turns[2:]]


@dataclass(frozen=True)
class Environment:
    """See `environment_task`."""

    make: Callable[[], Any]
    stages: Sequence[str] = ()
    history: bool = True
    max_turns: int = 100
    reward_scale: float = 1.0
    shorten: Callable[[list[Tokens]], list[Tokens]] = keep_first_and_latest


class Game:
    """One episode's environment. Whatever goes wrong in it is reported with the episode so far.

    The environment is closed when the episode ends or fails. Use the game in a `with` block, so
    that it is also closed when something else fails.
    """

    observation: str
    info: Mapping[str, Any]

    def __init__(self, environment: Environment, row: Row, stage: int, seed: int) -> None:
        self.row, self._max_turns = row, environment.max_turns
        self.taken: list[str] = []
        self.actions: list[str] = []  # the valid ones; empty for free text
        self.terminated = self.truncated = False
        self._is_open = False
        options = {name: value for name, value in row.items() if name != "seed"}
        if environment.stages:
            options["stage"] = environment.stages[stage]
        with self.reporting():
            self.env = environment.make()
            if isinstance(self.env, AbstractContextManager):
                self.env.__enter__()
            self._is_open = True
            given = {"options": options} if options else {}
            parameters = inspect.signature(self.env.reset).parameters.values()
            if any(x.name == "seed" or x.kind is x.VAR_KEYWORD for x in parameters):
                given["seed"] = row.get("seed", seed)
            result = self.env.reset(**given)
            self._observe(*_unpack(result, "observation, info"))

    def __enter__(self) -> "Game":
        return self

    def __exit__(self, *error: Any) -> None:
        with suppress(Exception):  # an episode is left open only by an error, which this would hide
            self._close(*error)

    def _close(self, kind: Any = None, error: Any = None, trace: Any = None) -> None:
        was_open, self._is_open = self._is_open, False
        if was_open and isinstance(self.env, AbstractContextManager):
            self.env.__exit__(kind, error, trace)  # Gymnasium's calls `close`
        elif was_open and hasattr(self.env, "close"):
            self.env.close()

    @property
    def is_over(self) -> bool:
        return self.terminated or self.truncated

    def step(self, action: str) -> float:
        self.taken.append(action)
        with self.reporting():
            result = _unpack(
                self.env.step(action), "observation, reward, terminated, truncated, info"
            )
            observation, reward, terminated, truncated, info = result
            if not isinstance(reward, numbers.Real) or not math.isfinite(reward):
                raise UserError(f"returned the reward {reward!r:.60}, not a finite number")
            self.terminated = bool(terminated)  # which outranks a time limit on the same turn
            self.truncated = not terminated and bool(
                truncated or len(self.taken) == self._max_turns
            )
            self._observe(observation, info)
        if self.is_over:
            with self.reporting("close"):
                self._close()
        return float(reward)

    def names(self, key: str) -> list[str]:
        """The list of actions under `key` in the latest info, which may give one as plain text."""
        found = self.info.get(key)
        found = [] if found is None else [found] if isinstance(found, str) else found
        if not isinstance(found, list | tuple) or not all(isinstance(x, str) for x in found):
            raise UserError(f"gave info[{key!r}] as {found!r:.60}, not a list of texts")
        return list(found)

    def _observe(self, observation: Any, info: Any) -> None:
        if not isinstance(observation, str):
            raise UserError(f"returned the observation {observation!r:.60}, not text")
        if not isinstance(info, Mapping):
            raise UserError(f"returned the info {info!r:.60}, not a dict")
        self.observation = masked_output(observation)
        self.info = dict(info)  # a copy, as it is read after closing
        if "actions" in info:
            self.actions = self.names("actions")
        if len(self.actions) > len(LABELS):
            raise UserError(f"offers over {len(LABELS)} actions: offer fewer, or take free text")
        if not self.actions and info.get("actions") is not None and not self.is_over:
            raise UserError("offers no action: end the episode, or give None for free text")

    @contextmanager
    def reporting(self, method: str | None = None) -> Iterator[None]:
        method = method or ("step" if self.taken else "reset")
        try:
            yield
        except Exception as error:
            self.__exit__(type(error), error, error.__traceback__)
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = (
                "" if frame.filename == __file__ else f" ({frame.filename}, line {frame.lineno})"
            )
            problem = error if isinstance(error, UserError) else f"raised {summarize(error)}{place}"
            so_far = f", after the actions {self.taken!r:.1000}" if self.taken else ""
            raise UserError(
                f"in the episode from {self.row!r:.200}{so_far}, the environment's "
                f"`{method}` {problem}"
            ) from error


def _unpack(result: Any, names: str) -> Sequence[Any]:
    if not isinstance(result, tuple | list) or len(result) != len(names.split()):
        raise UserError(f"returned {result!r:.80}, where Gymnasium returns ({names})")
    return result
