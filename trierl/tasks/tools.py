"""The tools of a task, by TRL's contract: typed functions, and the methods of an environment."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from trierl.core.errors import UserError, summarize
from trierl.tasks.tool_arguments import Arguments

LIMITS = (
    "max_turns",
    "max_episode_tokens",
    "max_result_characters",
    "tool_timeout",
    "tool_workers",
)
DEFAULT_WORKERS = 256  # for async tools and for agents


@dataclass(frozen=True)
class Tools:
    """What the model may call, and the limits of an episode. Each limit is also a flag.

    `environment` makes an object for each episode. Its `reset(**row)` may return text to add to
    the prompt, its `get_reward()` is optional, and its other public methods are tools. If it is a
    context manager, it is entered before `reset`, and exited after the rewards.
    """

    interaction: ClassVar[str] = "tools"  # which names its `Player`
    functions: Sequence[Callable[..., Any]] = ()
    environment: Callable[[], Any] | None = None
    max_turns: int = 8
    max_episode_tokens: int = 8192
    max_result_characters: int = 4000
    tool_timeout: float = 60.0
    tool_workers: int | None = None  # None: plain functions one at a time, and others at once

    @property
    def limits(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in LIMITS}

    @cached_property
    def environment_class(self) -> type | None:
        if self.environment is None or isinstance(self.environment, type):
            return self.environment
        try:
            made = self.environment()  # a factory's class is known only by calling it
        except Exception as error:
            raise UserError(f"--environment cannot be made ({summarize(error)})") from error
        _release(made)
        return type(made)

    @cached_property
    def _methods(self) -> dict[str, Callable[..., Any]]:
        kind = self.environment_class
        if kind is None:
            return {}
        if not hasattr(kind, "reset"):
            raise UserError(f"--environment {kind.__name__}: it needs a method reset(self, **row)")
        members = inspect.getmembers(kind, inspect.isfunction)
        return {k: x for k, x in members if k[0] != "_" and k not in ("reset", "get_reward")}

    @cached_property
    def _arguments(self) -> dict[str, Arguments]:
        """By the tool's name."""
        arguments = [Arguments(function) for function in (*self.functions, *self._methods.values())]
        names = [x.schema["function"]["name"] for x in arguments]
        repeated = [name for name in names if names.count(name) > 1]
        if repeated:
            raise UserError(f"two tools are named {repeated[0]}: rename one, or pass --tools none")
        if not names:
            raise UserError("there is no tool: give --tools, or the environment a public method")
        return dict(zip(names, arguments, strict=True))

    @cached_property
    def schemas(self) -> list[dict[str, Any]]:
        """As a chat template takes them."""
        return [arguments.schema for arguments in self._arguments.values()]

    def bound(self, environment: Any) -> dict[str, Callable[..., Any]]:
        """All that an episode can call, by name."""
        methods = [getattr(environment, name) for name in self._methods]
        return dict(zip(self._arguments, [*self.functions, *methods], strict=True))

    def check_arguments(
        self, name: str, function: Callable[..., Any], arguments: Any
    ) -> dict[str, Any]:
        """The arguments, as the tool's own types. A TypeError tells the model what is wrong."""
        return self._arguments[name].converted(function, arguments)

    def rewards(self) -> dict[str, Callable[..., Any]]:
        """The environment's own reward, if it has one, as a function of TRL's kind."""
        kind = self.environment_class
        if kind is None or not hasattr(kind, "get_reward"):
            return {}

        def get_reward(completions: Any, environments: Sequence[Any]) -> list[Any]:
            return [environment.get_reward() for environment in environments]

        async def await_reward(completions: Any, environments: Sequence[Any]) -> list[Any]:
            return await asyncio.gather(*get_reward(completions, environments))

        is_async = inspect.iscoroutinefunction(kind.get_reward)
        return {kind.__name__: await_reward if is_async else get_reward}


def _release(environment: Any) -> None:
    """Free whatever an environment that will not be played took when it was made."""

    async def enter_and_exit() -> None:
        async with environment:
            pass

    with suppress(Exception):  # its exit may count on a `reset`
        if isinstance(environment, AbstractContextManager):
            with environment:
                pass
        elif isinstance(environment, AbstractAsyncContextManager):
            with ThreadPoolExecutor(1) as thread:  # a notebook's own thread has a loop running
                thread.submit(asyncio.run, enter_and_exit()).result()
