"""The preflight's look at the reward: what it pays for right, empty and misplaced answers."""

import math
import re
import time
from collections.abc import Sequence
from typing import Any

import torch
from tqdm.auto import tqdm

from trierl.core import ranks
from trierl.core.seeds import generator
from trierl.data.files import Row
from trierl.model.policy import Policy
from trierl.preflight.data_checks import note_lines
from trierl.rewards.maths.answers import ANNOUNCEMENT, final_parts, visible_answer
from trierl.tasks.task import Task

REWARD_ROWS, REWARD_SECONDS = 200, 15.0  # the most of each
REWARD_BATCH = 20
FINAL_MARK = re.compile(rf"####|\\boxed|\\fbox|{ANNOUNCEMENT}", re.I)  # in a worked solution


def check_reward(task: Task, rows: Sequence[Row], policy: Policy, seed: int) -> dict[str, Any]:
    """Print the mean rewards. Returns them as `reward`, with `warnings` that are not printed."""
    found = _probe_reward(task, rows[:REWARD_ROWS], policy, seed)
    paid = [
        f"{name} {x['mean'] and round(x['mean'], 2)} ({x['correct']:.0%} correct)"
        for name, x in found.items()
        if x
    ]
    note_lines({"mean reward": ", ".join(paid)})
    return {"reward": found, "warnings": _reward_warnings(task, found)}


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
    reward = task.reward_set.main_spec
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
