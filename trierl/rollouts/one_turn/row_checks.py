"""Does the model read what the rows hold? Checks on prompts, once the tokenizer is known."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from trierl.chat.control_tokens import BREAK
from trierl.chat.messages import Chat
from trierl.core.errors import UserError, warn
from trierl.data.files import Row
from trierl.model.policy import Policy
from trierl.rollouts.one_turn.solutions import (
    earlier_turns,
    is_more_than_text,
    messages_after_prompt,
    written_solutions,
)
from trierl.tasks.task import Task


def lost_text_warnings(policy: Policy, prompts: Sequence[str]) -> list[str]:
    """A sentence for each kind of text that is in a prompt's messages, and not in its tokens.

    A template goes by roles and keys, so one prompt is rendered for each pattern of those.
    """
    counts: Counter[str] = Counter()
    lost: dict[tuple[str, ...], set[str]] = {}
    for prompt in prompts:
        if not isinstance(prompt, Chat):
            continue
        texts = [(kind, text.strip()) for kind, text in _texts(prompt) if text.strip()]
        pattern = tuple(kind for kind, _ in texts)
        if pattern not in lost:
            rendered = policy.renderer.render(prompt)
            lost[pattern] = {kind for kind, text in texts if not _is_shown(text, rendered)}
        if lost[pattern]:
            counts.update(sorted(lost[pattern]))
    return [
        f"in {count:,} of {len(prompts):,} prompts, the model does not read {kind}: if it should, "
        "pass a --chat_template that shows it"
        for kind, count in counts.most_common()
    ]


def _texts(prompt: Chat) -> Iterator[tuple[str, str]]:
    """Each text beside the messages' contents, which the renderer checks, after its name."""
    for message in prompt.messages:
        own = f"a message of the role {message['role']}"
        for key in ("reasoning_content", "thinking", "name"):
            if key in message and (key, message["role"]) != ("name", "tool"):  # its call has that
                yield f"the {key} of {own}", str(message[key])
        for call in message.get("tool_calls", []):
            function = call.get("function") if isinstance(call, dict) else call
            yield from (("all of a tool call", text) for text in _strings_in(function))


def _strings_in(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        inner = value.values() if isinstance(value, dict) else value
        return [text for x in inner for text in _strings_in(x)]
    return [value] if isinstance(value, str) else []


def _is_shown(text: str, rendered: str) -> bool:
    """As it is, or as a template writes it in JSON or in Python."""
    text = text.replace(BREAK, "")
    rendered = rendered.replace(BREAK, "")
    escaped = json.dumps(text, ensure_ascii=False), json.dumps(text), repr(text)
    return text in rendered or any(x[1:-1] in rendered for x in escaped)


def check_sft_rows(policy: Policy, task: Task, rows: Sequence[Row]) -> None:
    """Before SFT on a task of one turn: say what is not read, or refuse a row."""
    prompts = task.prompts(rows)
    for warning in lost_text_warnings(policy, prompts):
        warn(warning)
    shape = task.shape
    if not shape:
        return
    for row, prompt in zip(rows, prompts, strict=True):
        assert isinstance(prompt, Chat)
        later = messages_after_prompt(shape, row)
        if is_more_than_text(later) or earlier_turns(shape, row, prompt, later):
            _check_turns(policy, task, row)
    _warn_of_joined_words(policy, task, rows[:100])


def _check_turns(policy: Policy, task: Task, row: Row) -> None:
    longest = max(len(sample.input_ids) for sample in written_solutions(policy, task, [row]))
    if (context := policy.context_length) and longest > context:
        raise UserError(
            f"the row {row!r:.200} has {longest:,} tokens, and the model's context is "
            f"{context:,}: shorten or remove it"
        )


def _warn_of_joined_words(policy: Policy, task: Task, rows: Sequence[Row]) -> None:
    """In plain text, nothing stands between a prompt and its answer."""
    for row, prompt in zip(rows, task.prompts(rows), strict=True):
        end = re.search(r" ([A-Za-z]+)\Z", policy.renderer.render(prompt)[-100:])
        start = re.match(r"[A-Za-z]+", next(iter(task.right_answers(row)), ""))
        if end and start:
            warn(
                f"the answer follows the prompt with no space, as in {end[1] + start[0]!r:.60}: "
                "start it with one (in a table, inside quotes and with --chat_template none)"
            )
            return
