"""Rewards written for TRL, which take lists of completions and columns by keyword."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from trierl.calls.batch import Calls, Job
from trierl.calls.event_loop import LOOP
from trierl.chat.image_parts import as_parts
from trierl.chat.messages import Chat
from trierl.core.errors import UserError, summarize
from trierl.core.image_store import digests_in, with_pil_images
from trierl.core.secrets import masked_output
from trierl.core.trajectory import Reply
from trierl.data.files import Row
from trierl.data.shapes import Shape
from trierl.data.values import as_in_file
from trierl.rewards.adapter import Request, Reward
from trierl.rewards.scores import fault, is_async, reward_or_nan, texts_of, thread_hint


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (ValueError, TypeError):  # a built-in function, or no function: `check_definition` says
        return {}


def takes_any_keyword(parameters: Mapping[str, inspect.Parameter]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


@dataclass(kw_only=True)
class TRLReward(Reward):
    """Its function gets many completions in one call, and returns a list."""

    prompt: Callable[[Row], str]
    shape: Shape | None = None
    as_chat: str = "auto"  # as --reward_input takes it

    def __post_init__(self) -> None:
        super().__post_init__()
        parameters = parameters_of(self.function)
        self._named, self._takes_any = set(parameters), takes_any_keyword(parameters)

    def _takes(self, keyword: str) -> bool:
        return self._takes_any or keyword in self._named

    def _split(self, places: list[int], rows: Sequence[Row], calls: Calls) -> list[list[int]]:
        """One call, or one for each row: they can then overlap, and a hang costs a single row."""
        overlaps = calls.workers > 1 and not is_async(self.function)  # which does so by itself
        if not (overlaps or calls.timeout):
            return [places]
        return [list(own) for _, own in groupby(places, key=lambda place: id(rows[place]))]

    def _needs_this_process(self, request: Request) -> bool:
        """Live environments hold files, sockets and processes."""
        is_live = getattr(request.completions[0], "environment", None) is not None
        return is_live and self._takes("environments")

    def _job(self, request: Request) -> Job:
        from transformers import TrainerState  # here, as it imports peft, which takes a while

        state = TrainerState(global_step=request.progress[0], max_steps=request.progress[1])
        logged: dict[str, list[float]] = {}
        extras: dict[str, list[Any]] = {}

        def log_extra(column: str, values: Sequence[Any]) -> None:
            safe = [masked_output(str(x)) if isinstance(x, str | Exception) else x for x in values]
            extras.setdefault(column, []).extend(safe)

        def ask(part: Request) -> Any:
            offered = {
                **self._keywords(part),
                "trainer_state": state,
                "log_metric": lambda name, x: logged.setdefault(name, []).append(float(x)),
                "log_extra": log_extra,
            }
            return self.function(**{k: x for k, x in offered.items() if self._takes(k)})

        def call() -> Any:
            nonlocal logged, extras
            logged, extras = {}, {}  # a job may be run again, to compare
            return ask(request)

        def check(result: Any) -> dict[str, Any]:
            values = _checked(self.function, request.rows, result)
            return {"values": values, "logged": logged, "extras": extras}

        def explain(error: BaseException) -> UserError:
            row = _row_that_raises(ask, request, type(error))
            return fault(self.function, row, f"raised {summarize(error)}{_hint(error)}")

        return Job(call, check, explain)

    def _keywords(self, request: Request) -> dict[str, Any]:
        """What TRL passes. As there, a prompt of messages gets its completion as a message."""
        rows = copy.deepcopy(request.rows)  # the function may change what it is given
        completions = request.completions
        # As TRL gives them: without special tokens.
        plain = [getattr(completion, "plain_text", None) for completion in completions]
        texts = [x if p is None else p for x, p in zip(texts_of(completions), plain, strict=True)]
        untrimmed = [as_in_file(row) for row in rows]
        names = dict.fromkeys(key for row in untrimmed for key in row)
        columns = {name: [row.get(name) for row in untrimmed] for name in names}
        if digests_in(untrimmed):
            columns = with_pil_images(columns)
        shape, rendered = self.shape, [self.prompt(row) for row in rows]
        has_messages = any(isinstance(x, Chat) and x.uses_template for x in rendered)
        prompts: list[Any] = list(map(str, rendered))
        if shape:  # its prompts are all chats, and may have been plain text in the data
            as_read = [shape.prompt_as_read(row) for row in rows]
            has_messages = bool(shape.system_prompt) or any(isinstance(p, list) for p in as_read)
            prompts = [
                x if isinstance(x, str) else p for x, p in zip(as_read, prompts, strict=True)
            ]
        replies: list[Any] = texts[:]
        if self.as_chat == "chat" or (self.as_chat == "auto" and has_messages):
            prompts = [getattr(prompt, "messages", prompt) for prompt in rendered]
            replies = [[{"role": "assistant", "content": text}] for text in texts]
        live: dict[str, Any] = {}
        if episodes := [x for x in completions if isinstance(x, Reply)]:
            if self.as_chat != "text":
                prompts = [copy.deepcopy(episode.prompt_messages) for episode in episodes]
                replies = [copy.deepcopy(episode.messages) for episode in episodes]
                for message in (x for own in replies for x in own if x["role"] == "tool"):
                    if digests_in(message["content"]):
                        message["content"] = as_parts(message["content"])
            if episodes[0].environment is not None:
                live["environments"] = [episode.environment for episode in episodes]
        if digests_in(prompts):
            prompts = list(map(_with_image_parts, prompts))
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


def _with_image_parts(messages: Any) -> Any:
    """With images, TRL makes each message's content a list of parts."""
    if isinstance(messages, str):
        return with_pil_images(messages)
    return [{**message, "content": as_parts(message["content"])} for message in messages]


def _checked(function: Callable[..., Any], rows: Sequence[Row], result: Any) -> list[float]:
    rewards = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(rewards, list | tuple) or len(rewards) != len(rows):
        got = f"{len(rewards)} rewards" if isinstance(rewards, list | tuple) else f"{rewards!r:.60}"
        raise fault(function, rows[0], f"returned {got} for a list of {len(rows)} completions")
    return [reward_or_nan(function, *pair) for pair in zip(rows, rewards, strict=True)]


def _hint(error: BaseException) -> str:
    if isinstance(error, TypeError) and "string indices" in str(error):
        return "; if it expects messages, pass --reward_input chat"
    if isinstance(error, TypeError | KeyError) and "'answer'" in str(error):
        return "; name the answer's column with --answer_column"
    return thread_hint(error)


def _row_that_raises(ask: Callable[[Request], Any], request: Request, kind: type) -> Row:
    """A call may cover many rows, so the one to blame is found by asking about one at a time."""
    rows = request.rows
    for place, row in enumerate(rows) if any(row is not rows[0] for row in rows) else ():
        try:
            if inspect.isawaitable(result := ask(request.part([place]))):
                LOOP.wait_for(result)
        except (Exception, SystemExit) as error:
            if type(error) is kind:
                return row
    return rows[0]
