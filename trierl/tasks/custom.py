"""A task made from flags: the user's own columns and rewards."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from trierl.calls.code_files import CodeFiles, absolute_spec
from trierl.chat.messages import AS_STORED, Chat
from trierl.core.errors import UserError
from trierl.data.columns import READER_VERSION, Row
from trierl.data.files import read_text
from trierl.data.shape_options import PLACEHOLDER
from trierl.data.shapes import Shape
from trierl.rewards.reward_set import RewardSet, answer_rules
from trierl.tasks.agents import Agent
from trierl.tasks.questions import whole_row
from trierl.tasks.task import DefaultLimit, Task
from trierl.tasks.tools import Tools


def _template_variables(text: str) -> dict[str, Any]:
    try:
        if isinstance(variables := json.loads(text or "{}"), dict):
            if quoted := [
                k for k, x in variables.items() if x in ("true", "false", "True", "False")
            ]:
                raise UserError(f"--chat_template_kwargs: give {quoted[0]} true or false, unquoted")
            return variables
    except ValueError:
        pass
    raise UserError(
        f"--chat_template_kwargs {text!r:.60}: expected a JSON object, such as "
        """'{"enable_thinking": false}'"""
    )


def _answer_options(answer_column: str) -> dict[str, Any]:
    """COLUMN:any and COLUMN:all say how an answer that is a list is meant."""
    column, _, meaning = answer_column.rpartition(":")
    if column and meaning in ("any", "all"):
        return {"answer_column": column, "list_answer": meaning}
    return {}


def _prompt_as_stored(shape: Shape, row: Row) -> Chat:
    """For --reader_version 1: the chat template's output is taken unchecked, as it is."""
    chat = shape.prompt(row)
    return Chat(chat.messages, chat.uses_template, {AS_STORED: True})


def custom_task(
    source: str = "",
    *,
    rows: Any = None,
    prompt_column: str = "",
    answer_column: str = "",
    prompt_template: str = "",
    system_prompt: str = "",
    chat_template: str = "auto",
    chat_template_kwargs: str = "",
    reward: Sequence[str] | None = None,
    reward_weights: Sequence[float] = (),
    reward_input: str = "auto",
    correct_reward: float = 1.0,
    tools: Sequence[str] = (),
    environment: str = "",
    reader_version: int = READER_VERSION,
    agent: str = "",
    reward_column: str = "",
    image_column: str = "",
) -> Task:
    """`source` and `rows` are those of `Task`. Each other argument is the flag of its name."""
    is_default_reward = reward is None  # then a run chooses one, once it has the data
    reward = ["exact"] if reward is None else reward
    if prompt_template and not any(PLACEHOLDER.findall(prompt_template)):
        raise UserError("--prompt_template names no column: write one in braces, as in {question}")
    if prompt_template and prompt_column:
        raise UserError("give --prompt_column or --prompt_template, not both")
    if reader_version not in range(1, READER_VERSION + 1):
        raise UserError(f"--reader_version {reader_version}: this trierl has 1 to {READER_VERSION}")
    template_options = _template_variables(chat_template_kwargs)
    if chat_template not in ("auto", "none"):
        path = Path(chat_template).expanduser().resolve()
        try:
            text = read_text(path, "Jinja", reader_version=reader_version)
        except UserError as error:
            raise UserError(f"--chat_template takes auto, none or a file: {error}") from error
        chat_template = str(path)
        template_options["chat_template"] = text
    files = CodeFiles()
    toolbox: Tools | None = None
    named: dict[str, Any] = {}
    tools = [spec for spec in tools if spec != "none"]
    if agent := "" if agent == "none" else absolute_spec(agent):
        unused: dict[str, Any] = {
            "tools": tools,
            "environment": environment,
            "system_prompt": system_prompt,
        }
        unused |= {
            "prompt_template": prompt_template,
            "chat_template none": chat_template == "none",
        }
        for flag in filter(unused.get, unused):
            raise UserError(
                f"an agent makes its own messages and calls: drop --{flag}, or pass --agent none"
            )
        toolbox = Agent([files.load(agent, "agent")], returns_reward=not reward)
        named = {"agent": agent}
    elif tools or environment:
        if chat_template == "none":
            raise UserError("tools need a chat template: drop --chat_template none")
        tools, environment = [*map(absolute_spec, tools)], absolute_spec(environment)
        make = files.load(environment, "environment") if environment else None
        toolbox = Tools([files.load(spec, "tools") for spec in tools], make)
        named = {"tools": tools, "environment": environment}
    own_rewards = toolbox.rewards() if toolbox else {}
    specs = [absolute_spec(spec) for spec in reward] or ([] if own_rewards else ["exact"])
    columns: dict[str, Any] = {
        "prompt_column": prompt_column,
        "answer_column": answer_column,
        "prompt_template": prompt_template,
        "system_prompt": system_prompt,
        "chat_template": chat_template,
    }
    # These are recorded only if they are set, so that stored runs' options stay the same.
    optional = {"reward_column": reward_column, "image_column": image_column}
    columns |= {name: column for name, column in optional.items() if column}
    reads_whole_row = bool(environment or agent)
    uses: dict[str, Any] = {"has_tools": bool(toolbox), "has_environment": reads_whole_row}
    uses["compares_numbers"] = not {"number", "math"}.isdisjoint(specs)
    read_as = columns | _answer_options(answer_column)
    shape = Shape(
        **read_as, **answer_rules(specs, reward_column), **uses, reader_version=reader_version
    )
    rewards = RewardSet(specs, reward_weights, shape, as_chat=reward_input, files=files)
    rewards.is_default = is_default_reward
    return Task(
        source=source,
        rows=rows,
        shape=shape,
        prompt=shape.prompt if shape.is_strict or toolbox else partial(_prompt_as_stored, shape),
        solution=shape.solutions,
        reward=rewards.add(own_rewards),
        tools=toolbox,
        demonstration=shape.demonstration if toolbox else None,
        question=whole_row if reads_whole_row else None,
        correct_reward=correct_reward,
        max_new_tokens=512 if toolbox else DefaultLimit(16),
        chat_template_kwargs=template_options,
        options={
            **columns,
            **named,
            "chat_template_kwargs": chat_template_kwargs,
            "reward": specs,
            "reward_weights": list(reward_weights),
            "reward_input": reward_input,
            "correct_reward": float(correct_reward),
            "reader_version": reader_version,
        },
        with_options=partial(custom_task, source, rows=rows),
    )
