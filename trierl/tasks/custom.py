"""A task made from flags: the user's own columns and rewards."""

from collections.abc import Sequence
from functools import partial

from trierl.core.errors import UserError
from trierl.data.shapes import PLACEHOLDER, Shape
from trierl.tasks.rewards import RewardSet, absolute_reward, needs_answer
from trierl.tasks.task import Task


def custom_task(
    source: str = "",
    *,
    prompt_column: str = "",
    answer_column: str = "",
    prompt_template: str = "",
    system_prompt: str = "",
    chat_template: str = "auto",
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
    specs = [absolute_reward(spec) for spec in reward]
    columns = {
        "prompt_column": prompt_column,
        "answer_column": answer_column,
        "prompt_template": prompt_template,
        "system_prompt": system_prompt,
        "chat_template": chat_template,
    }
    shape = Shape(**columns, needs_answer=needs_answer(specs))
    return Task(
        source=source,
        shape=shape,
        prompt=shape.prompt,
        solution=lambda row: shape.answer(row) or [],
        reward=RewardSet(specs, reward_weights, shape, as_chat=reward_input),
        correct_reward=correct_reward,
        max_new_tokens=16,
        options={
            **columns,
            "reward": specs,
            "reward_weights": list(reward_weights),
            "reward_input": reward_input,
            "correct_reward": float(correct_reward),
        },
        with_options=partial(custom_task, source),
    )
