"""The preflight's cheap half: the data, the prompt and the reward, with no sampling."""

import math
import re
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from tqdm.auto import tqdm

from trierl.config import RLConfig
from trierl.core import ranks
from trierl.core.errors import note
from trierl.core.seeds import generator
from trierl.data.files import Row
from trierl.data.values import UNTRIMMED
from trierl.model.policy import Policy
from trierl.rewards.built_in import suggest_reward
from trierl.rewards.maths.answers import ANNOUNCEMENT, final_parts, visible_answer
from trierl.rollouts.one_turn.row_checks import lost_text_warnings
from trierl.rollouts.rollout import player_of
from trierl.tasks.splits import Splits
from trierl.tasks.task import Task

REWARD_ROWS, REWARD_SECONDS = 200, 15.0  # the most of each
REWARD_BATCH = 20
FINAL_MARK = re.compile(rf"####|\\boxed|\\fbox|{ANNOUNCEMENT}", re.I)  # in a worked solution
MOST_WORDS_TO_MATCH = 30  # a model does not hit on a longer answer word for word


def check_data(config: RLConfig, task: Task, splits: Splits, policy: Policy) -> dict[str, Any]:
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
        "rendered_prompt": policy.tokenizer.decode(list(policy.encode(task.prompts([first]))[0])),
        "suggested_reward": suggested,
        "warnings": [
            *lost_text_warnings(policy, prompts),
            *_unseen_choices(first, prompts[:1000], suggested),
            *_choice_of_reward(task, suggested, answers),
        ],
    }
    note("preflight")
    player = player_of(task)
    note_lines(_data_lines(findings, player.shown_characters))
    if player.scores_while_playing:  # its rewards judge whole episodes
        return findings
    findings["reward"] = _probe_reward(task, splits.train[:REWARD_ROWS], policy, config.seed)
    paid = [
        f"{name} {x['mean'] and round(x['mean'], 2)} ({x['correct']:.0%} correct)"
        for name, x in findings["reward"].items()
        if x
    ]
    note_lines({"mean reward": ", ".join(paid)})
    findings["warnings"] = [
        *_data_warnings(task, splits.as_read, prompts),
        *findings["warnings"],
        *_reward_warnings(task, findings["reward"]),
    ]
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


def _unseen_choices(row: Row, prompts: Sequence[str], suggested: str | None) -> list[str]:
    """Choices in columns of unknown names leave the model with only a letter to guess."""
    if suggested != "choice":
        return []
    for prompt in prompts:
        if all(re.search(rf"(?i)\b{letter}\b", prompt) for letter in "AB"):
            return []
    return [
        "the answers are letters, and no prompt lists choices: if they are among the columns "
        f"{_columns_of(row)}, put them in --prompt_template"
    ]


def _choice_of_reward(task: Task, suggested: str | None, answers: list[str]) -> list[str]:
    first = next(iter(task.reward_set.specs), None)
    if first == "format" and len(task.reward_set.specs) > 1:
        return ["accuracy is that of the first --reward, which is format: list it last"]
    if first in ("exact", "contains") and suggested not in (None, "exact"):
        return [f"these answers suit --reward {suggested}, which accepts other ways to write them"]
    long = sum(len(visible_answer(x).split()) > MOST_WORDS_TO_MATCH for x in answers)
    if first in ("exact", "contains") and long > len(answers) / 2:
        return [
            f"most answers have over {MOST_WORDS_TO_MATCH} words, which --reward {first} wants "
            "word for word: name a column of final answers with --answer_column"
        ]
    return []


def as_a_model_writes(answer: str, reward: str | None) -> str:
    """A completion that gives this answer. The answer itself would match, whatever it holds."""
    if "</answer>" in answer:  # it is a completion already, in a format that may be paid too
        return answer
    if reward == "choice":
        return f"The answer is {answer.strip()}"
    if reward == "contains":
        return f"It is {answer.strip()}, I think."
    if reward not in ("number", "math"):
        return answer
    text = visible_answer(answer)
    parts = final_parts(text, is_reference=True) if FINAL_MARK.search(text) else []
    # Working with no marked result is boxed whole, as nothing says which part is the answer.
    result = ", ".join(parts) or re.sub(r"(?<!\\)\$|\\[()\[\]]", "", text)
    return f"So the answer is $\\boxed{{{result}}}$."


def _probe_reward(task: Task, rows: Sequence[Row], policy: Policy, seed: int) -> dict[str, Any]:
    """What the reward pays for each row's own answer, for nothing, and for another row's answer."""
    answered = [row for row in rows if task.right_answers(row)]
    answered = [answered[i] for i in generator(seed, "preflight").permutation(len(answered))]
    reward = next(iter(task.reward_set.specs), None)
    gold = [as_a_model_writes(x, reward) for x in task.solutions(answered)] if answered else []
    probes = {
        "gold": (answered, gold),
        "empty": (rows, [""] * len(rows)),
        "shuffled": (answered, gold[1:] + gold[:1] if len(gold) > 1 else []),
    }
    return {
        name: _pay(task, policy, asked, texts, name) if texts else None
        for name, (asked, texts) in probes.items()
    }


def _pay(
    task: Task, policy: Policy, rows: Sequence[Row], texts: list[str], name: str
) -> dict[str, Any]:
    """A few rows at a time, so that a slow reward is asked about fewer."""
    parts, end = [], time.monotonic() + REWARD_SECONDS / 3
    starts = range(0, len(rows), REWARD_BATCH)
    is_hidden = None if ranks.is_main() else True
    for start in tqdm(starts, f"reward of {name} answers", leave=False, delay=1, disable=is_hidden):
        own = slice(start, start + REWARD_BATCH)
        written = policy.written_samples(task.prompts(rows[own]), texts[own])
        parts.append(task.assess(rows[own], written))
        if any(ranks.gather(time.monotonic() > end)):
            break
    rewards = torch.cat([part.rewards for part in parts])
    correct = torch.cat([part.correct for part in parts])
    if not rewards.isnan().all():  # an unscored answer is neither right nor wrong
        correct = correct[~rewards.isnan()]
    mean = rewards.nanmean().item()
    return {
        "mean": None if math.isnan(mean) else mean,
        "correct": correct.double().mean().item(),
        "rows": len(correct),
    }


def _reward_warnings(task: Task, reward: dict[str, Any]) -> list[str]:
    gold, empty, shuffled = (
        reward[n] and reward[n]["correct"] for n in ("gold", "empty", "shuffled")
    )
    warnings, paying = [], "--reward" if task.shape else "the task's `reward`"
    rest = ", --answer_column and --correct_reward" if task.shape else " and `solution`"
    if gold is not None and gold < 0.95:
        warnings.append(
            f"only {gold:.0%} of the data's own answers count as correct, given as a model would "
            f"give them: they may be worked solutions, or the reward may want another format. "
            f"Check {paying}{rest}"
        )
    if empty > 0.05:
        warnings.append(f"an empty answer is correct for {empty:.0%} of rows: check {paying}")
    if shuffled is not None and shuffled > 0.6:
        warnings.append(
            f"another row's answer is correct for {shuffled:.0%} of rows: check {paying}"
        )
    return warnings
