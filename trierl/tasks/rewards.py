"""Every reward is called from here: built in, a plain function, or TRL's kind, async or not."""

import asyncio
import copy
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from statistics import fmean
from typing import Any

import torch

from trierl.core import in_memory
from trierl.core.batch import Sample
from trierl.core.chat import Chat
from trierl.core.errors import UserError, summarize, warn
from trierl.core.trajectory import Reply
from trierl.data.files import Row
from trierl.data.shapes import Shape, as_in_file, without_untrimmed
from trierl.tasks.calls import IN_TURN, Calls, EventLoop, Overdue
from trierl.tasks.code_files import CodeFiles, spec_file, spec_module
from trierl.tasks.matching import NAMES, built_in, suggest_reward
from trierl.tasks.scores import Scores, call, fault, finite_reward, raised, texts_of, thread_hint


def answer_rules(specs: Sequence[str]) -> dict[str, Any]:
    """The fields of `Shape` that make every row's answer one that these rewards can judge."""
    rewards = {spec: x for spec in specs if (x := built_in(spec)) and x.needs_answer}

    def check_answer(answer: str) -> None:
        for spec, reward in rewards.items():
            if not reward.can_judge(answer):
                advice = "math" if spec == "number" else suggest_reward([answer])
                raise ValueError(
                    f"--reward {spec} cannot judge the answer {answer!r:.60}: mend the row, or "
                    f"use --reward {advice}"
                )

    return {"needs_answer": bool(rewards), "check_answer": check_answer}


class RewardSet:
    """A weighted sum of rewards. The first one that is not None says whether an answer is right."""

    def __init__(
        self,
        specs: Sequence[str],  # as --reward takes them
        weights: Sequence[float],
        shape: Shape | None,
        *,
        as_chat: str = "auto",
        files: CodeFiles | None = None,
    ) -> None:
        if weights and len(weights) != len(specs):
            raise UserError(f"--reward_weights has {len(weights)} numbers for {len(specs)} rewards")
        self.specs, self.shape, self._as_chat = list(specs), shape, as_chat
        if as_chat == "auto" and any(spec.startswith("trl.") for spec in specs):
            self._as_chat = "chat"  # TRL's own rewards take nothing else
        self.progress = 0, 0  # the steps finished and in all, for functions that follow them
        self._weights = list(weights) or [1.0] * len(specs)
        self.loop = EventLoop()
        self._prompt: Callable[[Row], str] = shape.prompt if shape else str
        self._built_in: list[Callable[..., Any]] = []
        self._files = files or CodeFiles()
        self._functions: dict[str, Callable[..., Any]] = {}
        for number, spec in enumerate(specs, 1):
            is_function = spec_file(spec) or spec_module(spec) or spec.startswith(in_memory.PREFIX)
            name = spec.rpartition(":")[2] if is_function else spec.partition(":")[0]
            name = f"{name}_{number}" if name in self._functions else name
            self._functions[name] = self._load(spec)

    @classmethod
    def of(cls, function: Callable[..., Any], prompt: Callable[[Row], str]) -> "RewardSet":
        """A task's own reward, and the function that makes its prompts."""
        rewards = cls([], [], None)
        rewards._prompt = prompt
        return rewards.add({"reward": function})

    def add(self, functions: Mapping[str, Callable[..., Any]]) -> "RewardSet":
        """More rewards, each with a weight of 1."""
        for name, function in functions.items():
            self._functions[f"{name}_2" if name in self._functions else name] = function
            self._weights.append(1.0)
        return self

    @property
    def names(self) -> list[str]:
        return list(self._functions)

    @property
    def pays_bare_answers_only(self) -> bool:
        """If so, room for more than reasoning and the answer earns nothing."""
        return self.specs == ["exact"]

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
        paid = [
            self._pay_lists(function, rows, completions, calls, logged, extras)
            if self._takes_lists(function)
            else self._pay_each(function, rows, self._texts(function, completions), calls)
            for function in self._functions.values()
        ]
        parts = torch.tensor(paid, dtype=torch.float64)  # [functions, completions]
        is_given = parts.isfinite()
        weighted = parts * parts.new_tensor(self._weights)[:, None]
        total = torch.where(is_given.any(0), weighted.nansum(0), math.nan)
        first = parts.gather(0, is_given.byte().argmax(0, keepdim=True))[0]
        metrics = {f"logged/{name}": fmean(values) for name, values in logged.items()}
        for name, part in zip(self._functions, parts, strict=True):
            is_only_own = self.names == ["reward"] and not self.specs  # which is train/reward
            if not is_only_own and part.isfinite().any():
                metrics[f"reward/{name}"] = part.nanmean().item()
        named = [dict(zip(self._functions, x, strict=True)) for x in zip(*paid, strict=True)]
        return Scores(total, first >= correct_reward, metrics, dict(extras), named)

    def _load(self, spec: str) -> Callable[..., Any]:
        if (found := built_in(spec)) and (shape := self.shape):

            def reward(row: Row, completion: str) -> float:
                answers = shape.answers(row) if found.needs_answer else []
                return float(any(found.matches(completion, answer) for answer in answers or [""]))

            reward.__name__ = spec.partition(":")[0]
            self._built_in.append(reward)
            return reward
        function = self._files.load(spec, "reward", f"{NAMES}, ")
        if next(iter(_parameters(function)), "") in ("completion", "response", "text"):
            raise UserError(
                f"--reward {spec}: write it as f(row, completion), or with lists as "
                "f(completions, answer, **kwargs)"
            )
        if list(_parameters(function))[:2] == ["prompt", "completion"]:
            warn(
                f"--reward {spec}: its first argument is the whole row, a dict, and not the prompt"
            )
        return function

    def _texts(
        self, function: Callable[..., Any], completions: Sequence[Sample | str]
    ) -> list[str]:
        """A built-in reward is shown that a completion began inside the prompt's <think>."""
        if function not in self._built_in:
            return texts_of(completions)
        return [
            x.written if isinstance(x, Reply) else x if isinstance(x, str) else x.opening + x.text
            for x in completions
        ]

    def _takes_lists(self, function: Callable[..., Any]) -> bool:
        """Is it TRL's kind, which gets all the completions at once, by keyword?"""
        parameters = _parameters(function)
        first, lists = next(iter(parameters), ""), {"completions", "completion_ids"}
        if not self.specs:  # a task's own takes (row, completion), under any names
            return first in {"prompts", *lists} and not lists.isdisjoint(parameters)
        is_per_row = list(parameters)[:2] == ["row", "completion"]
        return not is_per_row and (_takes_any(parameters) or not lists.isdisjoint(parameters))

    def _pay_each(
        self, function: Callable[..., Any], rows: Sequence[Row], texts: list[str], calls: Calls
    ) -> list[float]:
        """Call f(row, completion) on each pair. Calls of an async function all wait together."""

        rows = [without_untrimmed(row) for row in rows]

        async def result_of(index: int) -> Any:
            try:
                return await results[index]
            except (Exception, SystemExit) as error:
                raise raised(function, rows[index], error, texts[index]) from error

        async def finish(index: int) -> None:
            waiting = asyncio.ensure_future(result_of(index))
            if not (await asyncio.wait([waiting], timeout=calls.timeout or None))[0]:
                waiting.cancel()
                raise Overdue(index, calls.timeout)
            results[index] = waiting.result()

        async def finish_all(places: list[int]) -> None:
            for error in await asyncio.gather(*map(finish, places), return_exceptions=True):
                if error:
                    raise error

        try:
            results = calls.run(
                [partial(call, function, *x) for x in zip(rows, texts, strict=True)]
            )
            if places := [i for i, result in enumerate(results) if hasattr(result, "__await__")]:
                self.loop.wait_for(finish_all(places))
        except Overdue as error:
            raise fault(function, rows[error.index], str(error)) from None
        return [finite_reward(function, *pair) for pair in zip(rows, results, strict=True)]

    def _pay_lists(
        self,
        function: Callable[..., Any],
        rows: Sequence[Row],
        completions: Sequence[Sample | str],
        calls: Calls,
        logged: dict[str, list[float]],
        extras: dict[str, list[Any]],
    ) -> list[float]:
        from transformers import TrainerState  # here, as it imports peft, which takes a while

        # As TRL gives them: without special tokens.
        plain = [getattr(completion, "plain_text", None) for completion in completions]
        texts = [x if p is None else p for x, p in zip(texts_of(completions), plain, strict=True)]
        parameters = _parameters(function)
        takes_any = _takes_any(parameters)
        state = TrainerState(global_step=self.progress[0], max_steps=self.progress[1])

        def ask(part: slice, extras: dict[str, list[Any]]) -> Any:
            offered = {
                **self._keywords(rows[part], completions[part], texts[part]),
                "trainer_state": state,
                "log_metric": lambda name, value: logged[name].append(float(value)),
                "log_extra": lambda column, values: extras.setdefault(column, []).extend(values),
            }
            result = function(**{k: v for k, v in offered.items() if takes_any or k in parameters})
            return self.loop.wait_for(result) if inspect.isawaitable(result) else result

        def pay(part: slice) -> tuple[list[float], dict[str, list[Any]]]:
            own_extras: dict[str, list[Any]] = {}
            try:
                result = ask(part, own_extras)
            except (Exception, SystemExit) as error:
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

    def _keywords(
        self, rows: Sequence[Row], completions: Sequence[Sample | str], texts: list[str]
    ) -> dict[str, Any]:
        """What TRL passes. As there, a prompt of messages gets its completion as a message."""
        rows = copy.deepcopy(rows)  # the function may change what it is given
        untrimmed = [as_in_file(row) for row in rows]
        names = dict.fromkeys(key for row in untrimmed for key in row)
        columns = {name: [row.get(name) for row in untrimmed] for name in names}
        shape, rendered = self.shape, [self._prompt(row) for row in rows]
        has_messages = any(isinstance(x, Chat) and x.uses_template for x in rendered)
        prompts: list[Any] = list(map(str, rendered))
        if shape:  # its prompts are all chats, and may have been plain text in the data
            as_read = [shape.prompt_as_read(row) for row in rows]
            has_messages = bool(shape.system_prompt) or any(isinstance(p, list) for p in as_read)
            prompts = [
                x if isinstance(x, str) else p for x, p in zip(as_read, prompts, strict=True)
            ]
        replies: list[Any] = texts[:]
        if self._as_chat == "chat" or (self._as_chat == "auto" and has_messages):
            prompts = [getattr(prompt, "messages", prompt) for prompt in rendered]
            replies = [[{"role": "assistant", "content": text}] for text in texts]
        live: dict[str, Any] = {}
        if episodes := [x for x in completions if isinstance(x, Reply)]:
            if self._as_chat != "text":
                prompts = [copy.deepcopy(episode.prompt_messages) for episode in episodes]
                replies = [copy.deepcopy(episode.messages) for episode in episodes]
            if episodes[0].environment is not None:
                live["environments"] = [episode.environment for episode in episodes]
        answers = [shape.answer(row) for row in rows] if shape else []
        return {
            **({"answer": answers, "solution": answers} if any(answers) else {}),
            **{key.lower(): values for key, values in columns.items()},
            **columns,
            **({"answer": answers} if shape and shape.answer_column else {}),
            **live,
            "prompts": prompts,
            "completions": replies,
            "completion_ids": [
                [] if isinstance(c, str) else list(c.completion_ids) for c in completions
            ],
        }


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # some built-in functions have no signature
        return {}


def _takes_any(parameters: Mapping[str, inspect.Parameter]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def _checked(function: Callable[..., Any], rows: Sequence[Row], result: Any) -> list[float]:
    rewards = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(rewards, list | tuple) or len(rewards) != len(rows):
        got = f"{len(rewards)} rewards" if isinstance(rewards, list | tuple) else f"{rewards!r:.60}"
        raise fault(function, rows[0], f"returned {got} for a list of {len(rows)} completions")
    return [
        math.nan if reward is None else finite_reward(function, row, reward)
        for row, reward in zip(rows, rewards, strict=True)
    ]


def _hint(error: BaseException) -> str:
    if isinstance(error, TypeError) and "string indices" in str(error):
        return "; if it expects messages, pass --reward_input chat"
    if isinstance(error, TypeError | KeyError) and "'answer'" in str(error):
        return "; name the answer's column with --answer_column"
    return thread_hint(error)


def _raises(ask: Callable[..., Any], index: int, like: BaseException) -> bool:
    try:
        ask(slice(index, index + 1), {})
    except (Exception, SystemExit) as error:
        return type(error) is type(like)
    return False
