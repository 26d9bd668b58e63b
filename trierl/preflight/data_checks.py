"""The preflight's look at the data: its columns, and what the model will read."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from trierl.core.errors import note
from trierl.core.image_store import digests_in
from trierl.data.files import Row
from trierl.data.values import UNTRIMMED
from trierl.model.policy import Policy
from trierl.rewards.built_in import suggest_reward
from trierl.rewards.maths.answers import visible_answer
from trierl.rollouts.one_turn.row_checks import lost_text_warnings
from trierl.rollouts.rollout import player_of
from trierl.tasks.splits import Splits
from trierl.tasks.task import Task

MOST_WORDS_TO_MATCH = 30  # a model does not hit on a longer answer word for word


def check_data(task: Task, splits: Splits, policy: Policy) -> dict[str, Any]:
    """Print each finding as it comes. The warnings are returned with them, and not printed."""
    shape, first = task.shape, splits.as_read[0]
    examples = [
        {
            "prompt": shape.prompt_as_read(row) if shape else task.prompts([row])[0],
            "answer": next(iter(task.right_answers(row)), None),
        }
        for row in splits.as_read[:3]
    ]
    answers = [x.strip() for row in splits.as_read[:1000] for x in task.right_answers(row)]
    prompts = task.prompts(splits.as_read)
    suggested = suggest_reward(answers) if shape and answers else None
    findings: dict[str, Any] = {
        "data": splits.source,
        "rows": len(splits.as_read),
        "splits": {name: len(getattr(splits, name)) for name in ("train", "dev", "test")},
        "columns": shape.describe(first) if shape else {"fields": ", ".join(task.fields)},
        "all_columns": _columns_of(first),
        "examples": examples,
        "rendered_prompt": policy.renderer.decode(list(policy.encode(task.prompts([first]))[0])),
        "suggested_reward": suggested,
        "warnings": [
            *lost_text_warnings(policy, prompts),
            *_unseen_images(task, splits.as_read, prompts),
            *_unseen_choices(first, prompts[:1000], suggested),
            *_choice_of_reward(task, suggested, answers),
        ],
    }
    note("preflight")
    player = player_of(task)
    note_lines(_data_lines(findings, player.shown_characters))
    if not player.scores_while_playing:
        findings["warnings"] = _data_warnings(task, splits.as_read, prompts) + findings["warnings"]
    return findings


def note_lines(lines: dict[str, str]) -> None:
    note("\n".join(f"  {name:12}{text}" for name, text in lines.items() if text))


def _data_lines(found: dict[str, Any], prompt_characters: int) -> dict[str, str]:
    """repr() keeps line breaks and terminal escapes in the data inert."""
    return {
        "rows": f"{found['rows']:,} read, with the columns {found['all_columns']!r:.300}",
        "columns": ", ".join(
            f"{role} from {name!r}" for role, name in found["columns"].items() if name
        ),
        "model reads": repr(found["rendered_prompt"])[:prompt_characters],
        "its answer": f"{found['examples'][0]['answer']!r:.300}",
    }


def _columns_of(row: Any) -> list[str]:
    names = row if isinstance(row, dict) else []  # a task may generate other things
    return [name for name in names if name != UNTRIMMED]


def _data_warnings(task: Task, rows: Sequence[Row], prompts: Sequence[str]) -> list[str]:
    counts, answers = Counter(prompts), defaultdict(set)
    for prompt, row in zip(prompts, rows, strict=True):
        if counts[prompt] > 1:
            answers[prompt].add(tuple(task.right_answers(row)))
    if (unsettled := sum(len(found) > 1 for found in answers.values())) <= len(counts) / 20:
        return []
    return [
        f"{unsettled:,} of {len(counts):,} prompts come with several answers: if the model needs "
        f"another of the columns {_columns_of(rows[0])}, put it in --prompt_template"
    ]


def _unseen_images(task: Task, rows: Sequence[Row], prompts: Sequence[str]) -> list[str]:
    """Tools may show images later, so this is about tasks of one turn."""
    if task.is_multi_turn or any(map(digests_in, prompts)) or not digests_in(list(rows[:1000])):
        return []
    return [
        'the rows hold images, and no prompt shows one: put row["image"] in the task\'s `prompt`'
    ]


def _unseen_choices(row: Row, prompts: Sequence[str], suggested: str | None) -> list[str]:
    """Choices in columns of unknown names leave the model with only a letter to guess."""
    if suggested != "choice":
        return []
    for prompt in prompts:
        if digests_in(prompt):  # the image may list them
            return []
        if all(re.search(rf"(?i)\b{letter}\b", prompt) for letter in "AB"):
            return []
    return [
        "the answers are letters, and no prompt lists choices: if they are among the columns "
        f"{_columns_of(row)}, put them in --prompt_template"
    ]


def _choice_of_reward(task: Task, suggested: str | None, answers: list[str]) -> list[str]:
    first = task.reward_set.main_spec
    if first in ("exact", "contains") and suggested not in (None, "exact"):
        return [f"these answers suit --reward {suggested}, which accepts other ways to write them"]
    long = sum(len(visible_answer(x).split()) > MOST_WORDS_TO_MATCH for x in answers)
    if first in ("exact", "contains") and long > len(answers) / 2:
        return [
            f"most answers have over {MOST_WORDS_TO_MATCH} words, which --reward {first} wants "
            "word for word: name a column of final answers with --answer_column"
        ]
    return []
