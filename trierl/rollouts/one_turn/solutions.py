"""Supervised data for a task of one turn, whose rows may still hold whole conversations."""

from collections.abc import Sequence

import numpy as np

from trierl.chat.messages import Chat, Message, is_trained, reply_of, split_prefill
from trierl.core.batch import Sample
from trierl.core.errors import UserError
from trierl.data.files import Row
from trierl.data.shapes import Shape
from trierl.model.policy import Policy
from trierl.tasks.task import Task


def written_solutions(
    policy: Policy, task: Task, rows: Sequence[Row], rng: np.random.Generator | None = None
) -> list[Sample]:
    """A sample for each row's answer. In a chat, one for each earlier turn comes first."""
    prompts, answers = task.prompts(rows), task.solutions(rows, rng)
    plain = policy.written_samples(prompts, answers, task.spell_answers)
    if not task.shape:
        return plain
    samples = []
    for row, prompt, sample in zip(rows, prompts, plain, strict=True):
        assert isinstance(prompt, Chat)
        later = messages_after_prompt(task.shape, row)
        messages = [*prompt.messages, *later]
        for place in earlier_turns(task.shape, row, prompt, later):
            samples.append(_written_turn(policy, task, prompt, messages[: place + 1]))
        if is_more_than_text(later):
            sample = _written_turn(policy, task, prompt, messages)
        samples.append(sample)
    return samples


def messages_after_prompt(shape: Shape, row: Row) -> list[Message]:
    """Where the row gives its answer as messages, those. The last one is the answer itself."""
    return shape.answer_messages(row) if shape.is_strict else []


def is_more_than_text(later: Sequence[Message]) -> bool:
    """Does the answer have a tool call, or other messages between it and the prompt?"""
    return len(later) > 1 or any("tool_calls" in message for message in later)


def earlier_turns(shape: Shape, row: Row, prompt: Chat, later: Sequence[Message]) -> list[int]:
    """The places of the assistant's turns before the answer that SFT trains too."""
    before, _ = split_prefill([*prompt.messages, *later[:-1]])
    roles = [message["role"] for message in before]
    places = [
        place
        for place, message in enumerate(before)
        if roles[place] == "assistant" and is_trained(message) and "user" in roles[:place]
    ]
    if not places or shape.trains_prompt_turns(row):
        return places
    if shape.reader_version < 3:
        return []
    return [place for place in places if place >= len(prompt.messages)]


def _written_turn(policy: Policy, task: Task, prompt: Chat, messages: list[Message]) -> Sample:
    """The last message as the answer to those before it, in the template that `prompt` has."""
    *before, turn = messages
    context = Chat(before, prompt.uses_template, prompt.options)
    if "tool_calls" not in turn:
        return policy.written_samples([context], [reply_of(turn)], task.spell_answers)[0]
    if prompt.uses_template and policy.tokenizer.chat_template:
        sample = policy.renderer.demonstration(context, [turn])[-1]
        if all(call["function"]["name"] in sample.text for call in turn["tool_calls"]):
            return sample
    raise UserError(
        f"the row with the prompt {prompt[:80]!r} has a tool call to train on, and the model has "
        "no chat template that writes one: pass --tools, or a --chat_template that does"
    )
