"""Supervised data for a task with tools: the turns of its written conversations."""

from collections.abc import Mapping, Sequence
from typing import Any

from trierl.chat.messages import Chat, Message, is_trained, read_messages
from trierl.core.batch import Sample
from trierl.core.errors import UserError, summarize, warn
from trierl.data.files import Row
from trierl.model.policy import Policy
from trierl.rewards.scores import call
from trierl.tasks.task import Task


def demonstrated_turns(policy: Policy, task: Task, row: Row) -> list[Sample]:
    """A sample for each of the assistant's turns in the row, but those marked as context."""
    (prompt,) = task.prompts([row])
    assert isinstance(prompt, Chat)
    if task.demonstration is None:
        raise UserError(f"the task {task.name} has tools, so SFT needs its `demonstration`")
    try:
        later = read_messages(call(task.demonstration, row), opens_files=True)
        schemas = {x["function"]["name"]: x["function"] for x in task.toolbox.schemas}
        asked, later = (
            [_with_checked_calls(x, schemas) for x in own] for own in (prompt.messages, later)
        )
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"the row {row!r:.200} is no demonstration ({summarize(error)})") from error
    samples = policy.renderer.demonstration(Chat(asked, options=prompt.options), later)
    turns = [message for message in [*asked, *later][1:] if message["role"] == "assistant"]
    if turns and not any(map(is_trained, turns)):
        raise UserError(f"in the row {row!r:.200}, every turn is marked as not to be trained")
    return [sample for sample, turn in zip(samples, turns, strict=True) if is_trained(turn)]


def _with_checked_calls(message: Message, schemas: Mapping[str, Any]) -> Message:
    """Without the null arguments that `datasets` adds, from the other calls in a column."""
    calls = []
    for made in message.get("tool_calls", []):
        name, given = made["function"]["name"], made["function"]["arguments"]
        if name not in schemas:
            raise ValueError(f"it calls {name!r:.60}, which is not in {[*schemas]}")
        if not isinstance(given, dict):
            raise ValueError("a call's arguments are not a JSON object")
        parameters = schemas[name]["parameters"]
        required = set(parameters.get("required", ()))
        given = {key: x for key, x in given.items() if x is not None or key in required}
        if not required <= given.keys() <= parameters["properties"].keys():
            raise ValueError(f"it gives {name} {[*given]}, not {[*parameters['properties']]}")
        calls.append({**made, "function": {"name": name, "arguments": given}})
    return {**message, "tool_calls": calls} if calls else message


def check_demonstrations(policy: Policy, task: Task, rows: Sequence[Row], limit: int) -> None:
    """Before SFT with tools: each row's turns can be written, and fit the model."""
    longest_turn, context = 0, policy.context_length
    for row in rows:
        for sample in demonstrated_turns(policy, task, row):
            longest_turn = max(longest_turn, len(sample.completion_ids))
            if context and len(sample.input_ids) > context:
                raise UserError(
                    f"the row {row!r:.200} has {len(sample.input_ids):,} tokens with its tools, "
                    f"and the model's context is {context:,}: shorten or remove it"
                )
    demonstration = task.demonstration
    assert demonstration
    if not any("tool_calls" in message for row in rows for message in demonstration(row)):
        warn("no demonstration calls a tool: the prompt's column should be the whole `messages`")
    if longest_turn > limit:
        warn(f"a demonstration's turn has {longest_turn} tokens: raise --max_new_tokens to play it")
