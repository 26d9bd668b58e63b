"""The tools of a task, by TRL's contract: typed functions, and the methods of an environment."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers.utils import get_json_schema

from trierl.core.errors import UserError, summarize

LIMITS = (
    "max_turns",
    "max_episode_tokens",
    "max_result_characters",
    "tool_timeout",
    "tool_workers",
)
JSON_TYPES = {"string": str, "integer": int, "number": int | float, "boolean": bool, "array": list}


@dataclass(frozen=True)
class Tools:
    """What the model may call, and the limits of an episode. Each limit is also a flag.

    `environment` makes an object for each episode. Its `reset(**row)` may return text to add to
    the prompt, its `get_reward()` is optional, and its other public methods are tools.
    """

    functions: Sequence[Callable[..., Any]] = ()
    environment: Callable[[], Any] | None = None
    max_turns: int = 8
    max_episode_tokens: int = 8192
    max_result_characters: int = 4000
    tool_timeout: float = 60.0
    tool_workers: int = 256

    @property
    def limits(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in LIMITS}

    @cached_property
    def environment_class(self) -> type | None:
        if self.environment is None or isinstance(self.environment, type):
            return self.environment
        try:
            return type(self.environment())  # a factory's class is known only by calling it
        except Exception as error:
            raise UserError(f"--environment cannot be made ({summarize(error)})") from error

    @cached_property
    def _methods(self) -> dict[str, Callable[..., Any]]:
        if (kind := self.environment_class) is None:
            return {}
        if not hasattr(kind, "reset"):
            raise UserError(f"--environment {kind.__name__}: it needs a method reset(self, **row)")
        members = inspect.getmembers(kind, inspect.isfunction)
        return {k: x for k, x in members if k[0] != "_" and k not in ("reset", "get_reward")}

    @cached_property
    def schemas(self) -> list[dict[str, Any]]:
        """As a chat template takes them."""
        schemas = [_schema(function) for function in (*self.functions, *self._methods.values())]
        names = [schema["function"]["name"] for schema in schemas]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise UserError(f"two tools are named {repeated[0]}: rename one, or pass --tools none")
        if not names:
            raise UserError("there is no tool: give --tools, or the environment a public method")
        return schemas

    def bound(self, environment: Any) -> dict[str, Callable[..., Any]]:
        """All that an episode can call, by name."""
        methods = [getattr(environment, name) for name in self._methods]
        names = (schema["function"]["name"] for schema in self.schemas)
        return dict(zip(names, [*self.functions, *methods], strict=True))

    def check_arguments(self, name: str, function: Callable[..., Any], arguments: Any) -> None:
        """A TypeError tells the model what is wrong. Unchecked, "3" * 4 would give "3333"."""
        if not isinstance(arguments, dict):
            raise TypeError("the arguments must be a JSON object")
        signature = inspect.signature(function)
        signature.bind(**arguments)
        (schema,) = (x["function"] for x in self.schemas if x["function"]["name"] == name)
        for key, about in schema["parameters"]["properties"].items():
            value, kind = arguments.get(key), JSON_TYPES.get(str(about.get("type")))
            may_be_none = about.get("nullable") or signature.parameters[key].default is None
            if key not in arguments or kind is None or (value is None and may_be_none):
                continue
            if not isinstance(value, kind) or isinstance(value, bool) != (kind is bool):
                raise TypeError(f"{key} must be of type {about['type']}")

    def rewards(self) -> dict[str, Callable[..., Any]]:
        """The environment's own reward, if it has one, as a function of TRL's kind."""
        if (kind := self.environment_class) is None or not hasattr(kind, "get_reward"):
            return {}

        def get_reward(completions: Any, environments: Sequence[Any]) -> list[Any]:
            return [environment.get_reward() for environment in environments]

        async def await_reward(completions: Any, environments: Sequence[Any]) -> list[Any]:
            return await asyncio.gather(*get_reward(completions, environments))

        is_async = inspect.iscoroutinefunction(kind.get_reward)
        return {kind.__name__: await_reward if is_async else get_reward}


def _schema(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return get_json_schema(function)
    except Exception as error:  # transformers has a type of its own for each omission
        raise UserError(
            f"the tool {getattr(function, '__name__', function)!r:.60} must be a function with "
            f"type hints, and a docstring with each argument under `Args:` ({summarize(error)})"
        ) from error
