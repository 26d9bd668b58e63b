"""The rewards that --reward names: built in, or functions from the user's files, TRL's way too."""

import asyncio
import copy
import inspect
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from trierl.core.batch import Sample
from trierl.core.errors import UserError, summarize
from trierl.data.calls import IN_TURN, Calls, Overdue
from trierl.data.code_files import run_file
from trierl.data.files import Row
from trierl.data.matching import built_in
from trierl.data.scores import Scores, fault, finite_reward, reward_each, texts_of, thread_hint
from trierl.data.shapes import Shape


def reward_file(spec: str) -> Path | None:
    """The file of a FILE.py:FUNCTION reward."""
    path, found, _ = spec.rpartition(".py:")
    return Path(path + ".py") if found and not spec.startswith("regex:") else None


def absolute_reward(spec: str) -> str:
    path = reward_file(spec)
    return f"{path.expanduser().resolve()}:{spec.rpartition(':')[2]}" if path else spec


def needs_answer(specs: Sequence[str]) -> bool:
    return any(matcher[1] for matcher in map(built_in, specs) if matcher)


class RewardSet:
    """A weighted sum of rewards. The first one that is not None says whether an answer is right."""

    def __init__(
        self, specs: Sequence[str], weights: Sequence[float], shape: Shape, *, as_chat: str = "auto"
    ) -> None:
        if weights and len(weights) != len(specs):
            raise UserError(f"--reward_weights has {len(weights)} numbers for {len(specs)} rewards")
        self.specs, self.shape, self._as_chat = list(specs), shape, as_chat
        from transformers import TrainerState  # here, as it imports peft, which takes a while

        self.state = TrainerState()  # a run keeps its step here, for functions that follow it
        self._weights = torch.tensor(list(weights) or [1.0] * len(specs), dtype=torch.float64)
        self._loop_lock = threading.Lock()
        self._files: dict[Path, dict[str, Any]] = {}
        self._functions: dict[str, Callable[..., Any]] = {}
        for number, spec in enumerate(specs, 1):
            name = spec.rpartition(":")[2] if reward_file(spec) else spec.partition(":")[0]
            self._functions[f"{name}_{number}" if name in self._functions else name] = self._load(
                spec
            )

    def __call__(self, row: Row, completion: str) -> float:
        return self.assess([row], [completion], 1.0).rewards.item()

    def assess(
        self,
        rows: Sequence[Row],
        completions: Sequence[Sample | str],
        correct_reward: float,
        calls: Calls = IN_TURN,
    ) -> Scores:
        """Flat scores, where `rows` has each completion's own row."""
        logged: dict[str, list[float]] = defaultdict(list)
        extras: dict[str, list[Any]] = defaultdict(list)
        parts = torch.tensor(
            [
                self._run(function, rows, completions, calls, logged, extras)
                for function in self._functions.values()
            ],
            dtype=torch.float64,
        )  # [functions, completions]
        is_given = parts.isfinite()
        total = torch.where(is_given.any(0), (parts * self._weights[:, None]).nansum(0), math.nan)
        first = parts.gather(0, is_given.byte().argmax(0, keepdim=True))[0]
        metrics = {f"logged/{name}": fmean(values) for name, values in logged.items()}
        for name, part in zip(self._functions, parts, strict=True):
            if part.isfinite().any():
                metrics[f"reward/{name}"] = part.nanmean().item()
        return Scores(total, first >= correct_reward, metrics, dict(extras))

    def _load(self, spec: str) -> Callable[..., Any]:
        if found := built_in(spec):

            def reward(row: Row, completion: str) -> float:
                return float(found[0](completion, self.shape.answer(row) or ""))

            reward.__name__ = spec.partition(":")[0]
            return reward
        if (path := reward_file(spec)) is None:
            raise UserError(
                f"--reward {spec}: expected exact, number, contains, regex, regex:PATTERN or "
                "FILE.py:FUNCTION"
            )
        if path not in self._files:
            if not path.is_file():
                raise UserError(f"--reward {spec}: no such file")
            self._files[path] = run_file(path, f"--reward {spec}")
        if not callable(function := self._files[path].get(spec.rpartition(":")[2])):
            raise UserError(f"--reward {spec}: the file has no such function")
        if next(iter(inspect.signature(function).parameters), "") in (
            "completion",
            "response",
            "text",
        ):
            raise UserError(
                f"--reward {spec}: write it as f(row, completion), or with lists as "
                "f(completions, answer, **kwargs)"
            )
        return function

    def _run(
        self,
        function: Callable[..., Any],
        rows: Sequence[Row],
        completions: Sequence[Sample | str],
        calls: Calls,
        logged: dict[str, list[float]],
        extras: dict[str, list[Any]],
    ) -> list[float]:
        texts = texts_of(completions)
        parameters = inspect.signature(function).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        if not takes_any and parameters.keys().isdisjoint({"completions", "completion_ids"}):
            return reward_each(function, rows, texts, calls)

        def ask(part: slice, extras: dict[str, list[Any]]) -> Any:
            offered = {
                **self._keywords(rows[part], completions[part], texts[part]),
                "trainer_state": self.state,
                "log_metric": lambda name, value: logged[name].append(float(value)),
                "log_extra": lambda column, values: extras.setdefault(column, []).extend(values),
            }
            result = function(**{k: v for k, v in offered.items() if takes_any or k in parameters})
            if not inspect.isawaitable(result):
                return result
            with self._loop_lock:
                return self._loop.run_until_complete(result)

        def pay(part: slice) -> tuple[list[float], dict[str, list[Any]]]:
            own_extras: dict[str, list[Any]] = {}
            try:
                result = ask(part, own_extras)
            except Exception as error:
                # A function sees many rows, so the row is found by asking one at a time.
                places = range(len(rows))[part]
                at = next((i for i in places if _raises(ask, i, error)), places[0])
                problem = f"raised {summarize(error)}{_hint(error)}"
                raise fault(function, rows[at], problem) from error
            return _checked(function, rows[part], result), own_extras

        # Concurrent calls get a row's completions each. An async function overlaps its own waits.
        is_split = calls.workers > 1 and not inspect.iscoroutinefunction(function)
        starts = [i for i in range(1, len(rows)) if is_split and rows[i] is not rows[i - 1]]
        parts = [slice(*ends) for ends in pairwise([0, *starts, len(rows)])]
        try:
            results = calls.run([partial(pay, part) for part in parts])
        except Overdue as error:
            raise fault(function, rows[parts[error.index].start], str(error)) from None
        for _, own_extras in results:
            for column, values in own_extras.items():
                extras[column].extend(values)
        return [reward for rewards, _ in results for reward in rewards]

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.new_event_loop()  # one for the run, as clients and locks bind to theirs

    def _keywords(
        self, rows: Sequence[Row], completions: Sequence[Sample | str], texts: list[str]
    ) -> dict[str, Any]:
        """What TRL passes. As there, a prompt of messages gets its completion as a message."""
        rows = copy.deepcopy(rows)  # the function may change what it is given
        columns = {
            key: [row.get(key) for row in rows] for key in dict.fromkeys(k for r in rows for k in r)
        }
        prompts: list[Any] = [self.shape.prompt_as_read(row) for row in rows]
        has_messages = self.shape.system_prompt or any(isinstance(p, list) for p in prompts)
        replies: list[Any] = texts[:]
        if self._as_chat == "chat" or (self._as_chat == "auto" and has_messages):
            prompts = [self.shape.prompt(row).messages for row in rows]
            replies = [[{"role": "assistant", "content": text}] for text in texts]
        else:
            prompts = [
                p if isinstance(p, str) else str(self.shape.prompt(r))
                for p, r in zip(prompts, rows, strict=True)
            ]
        answers = [self.shape.answer(row) for row in rows]
        return {
            **({"answer": answers} if any(answers) else {}),
            **{key.lower(): values for key, values in columns.items()},
            **columns,
            **({"answer": answers} if self.shape.answer_column else {}),
            "prompts": prompts,
            "completions": replies,
            "completion_ids": [
                [] if isinstance(c, str) else list(c.completion_ids) for c in completions
            ],
        }


def _checked(function: Callable[..., Any], rows: Sequence[Row], result: Any) -> list[float]:
    rewards = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(rewards, list | tuple) or len(rewards) != len(rows):
        got = f"{len(rewards)} rewards" if isinstance(rewards, list | tuple) else f"{rewards!r:.60}"
        raise fault(function, rows[0], f"returned {got} for a list of {len(rows)} completions")
    return [
        math.nan if reward is None else finite_reward(function, row, reward)
        for row, reward in zip(rows, rewards, strict=True)
    ]


def _hint(error: Exception) -> str:
    if isinstance(error, TypeError) and "string indices" in str(error):
        return "; if it expects messages, pass --reward_input chat"
    if isinstance(error, TypeError | KeyError) and "'answer'" in str(error):
        return "; name the answer's column with --answer_column"
    return thread_hint(error)


def _raises(ask: Callable[..., Any], index: int, like: Exception) -> bool:
    try:
        ask(slice(index, index + 1), {})
    except Exception as error:
        return type(error) is type(like)
    return False
