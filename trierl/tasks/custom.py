"""A task made from flags: the user's own columns and rewards."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from trierl.core.errors import UserError
from trierl.data.files import read_text
from trierl.data.shapes import PLACEHOLDER, Shape
from trierl.tasks.rewards import RewardSet, absolute_reward, answer_rules
from trierl.tasks.task import Task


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


def custom_task(
    source: str = "",
    *,
    prompt_column: str = "",
    answer_column: str = "",
    prompt_template: str = "",
    system_prompt: str = "",
    chat_template: str = "auto",
    chat_template_kwargs: str = "",
    reward: Sequence[str] = ("exact",),
    reward_weights: Sequence[float] = (),
    reward_input: str = "auto",
    correct_reward: float = 1.0,
) -> Task:
    """Each argument but `source` means what the flag of its name does."""
    if prompt_template and not any(PLACEHOLDER.findall(prompt_template)):
        raise UserError("--prompt_template names no column: write one in braces, as in {question}")
    if prompt_template and prompt_column:
        raise UserError("give --prompt_column or --prompt_template, not both")
    template_options = _template_variables(chat_template_kwargs)
    if chat_template not in ("auto", "none"):
        path = Path(chat_template).expanduser().resolve()
        try:
            chat_template, template_options["chat_template"] = str(path), read_text(path, "Jinja")
        except UserError as error:
            raise UserError(f"--chat_template takes auto, none or a file: {error}") from error
    specs = [absolute_reward(spec) for spec in reward]
    columns: dict[str, Any] = {
        "prompt_column": prompt_column,
        "answer_column": answer_column,
        "prompt_template": prompt_template,
        "system_prompt": system_prompt,
        "chat_template": chat_template,
    }
    shape = Shape(**columns, **answer_rules(specs))
    return Task(
        source=source,
        shape=shape,
        prompt=shape.prompt,
        solution=shape.answers,
        reward=RewardSet(specs, reward_weights, shape, as_chat=reward_input),
        correct_reward=correct_reward,
        max_new_tokens=16,
        chat_template_kwargs=template_options,
        options={
            **columns,
            "chat_template_kwargs": chat_template_kwargs,
            "reward": specs,
            "reward_weights": list(reward_weights),
            "reward_input": reward_input,
            "correct_reward": float(correct_reward),
        },
        with_options=partial(custom_task, source),
    )
