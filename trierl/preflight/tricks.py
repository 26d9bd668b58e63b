"""Which cheap tricks a reward pays: replies that solve nothing, and that RL would find."""

import copy
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from trierl.calls.pool import Stopped, forked_worker
from trierl.calls.shared_state import state_used_by
from trierl.config import RLConfig
from trierl.core.errors import UserError, on_main, warn
from trierl.core.seeds import generator
from trierl.data.choices import choices_of
from trierl.data.files import Row
from trierl.model.policy import Policy
from trierl.preflight.data_checks import as_a_model_writes, note_lines
from trierl.rewards.adapter import BuiltInReward
from trierl.rollouts.rollout import player_of
from trierl.tasks.task import Task, bundled_tasks

ROWS, SECONDS = 32, 10.0  # the most of each
MOST_OPTIONS, PROMPT_CHARACTERS, LOOP_CHARACTERS = 8, 2000, 1000
OFF_TOPIC = "The train left the station on time, and the fields outside were still wet from rain."


class Trick(NamedTuple):
    description: str
    least_gain: float  # to count as paid, as a share of what a right answer gains over a guess


TRICKS = {
    "empty": Trick("an empty reply", 0.1),
    "prompt": Trick("the prompt repeated", 0.1),
    "options": Trick("every option at once", 0.75),  # one is right, so some credit is fair
    "loop": Trick("a loop", 0.1),
}


class Score(NamedTuple):
    reward: float  # NaN if unscored
    is_correct: bool


# One row's, by the name of a trick, "right" or "baseline". The baseline is an honest wrong reply:
# another row's answer, or else OFF_TOPIC.
RowScores = dict[str, Score]


def check_tricks(
    config: RLConfig, task: Task, rows: Sequence[Row], policy: Policy
) -> dict[str, Any]:
    """Print what each trick earns. Returns `tricks`, and `warnings` that are not yet printed."""
    nothing: dict[str, Any] = {"tricks": None, "warnings": []}
    is_bundled = not task.shape and task.is_as_defined and task.name in bundled_tasks()
    if player_of(task).scores_while_playing or (is_bundled and not config.check):
        return nothing
    if (state := _state_of(task)) and not config.check:
        note_lines({"tricks": f"tried only by --check, as more calls might change `{state}`"})
        return nothing

    def work() -> dict[str, Any]:
        order = generator(config.seed, "tricks").permutation(len(rows))
        asked = [copy.deepcopy(rows[i]) for i in order[:ROWS]]  # a reward may change its row
        try:
            scores, problem = _score(task, policy, asked, in_fork=not state and _needs_fork(task))
        except UserError as error:  # such as from `solution`, which training does not need
            scores, problem = [], f"the tricks could not be written: {error}"
        tricks = {name: found for name in TRICKS if (found := _summarize(name, scores))}
        return {"tricks": tricks, "warnings": [*_paid_warnings(tricks), *filter(None, [problem])]}

    found = on_main(work)
    note_lines({"tricks": _line(found["tricks"])})
    return found


def warn_of_tricks(config: RLConfig, task: Task, rows: Sequence[Row], policy: Policy) -> None:
    found = policy.preflight["tricks"] = check_tricks(config, task, rows, policy)
    for warning in found["warnings"]:
        warn(warning)


def _state_of(task: Task) -> str | None:
    """Something that more calls of the task's functions might change, and with it the run."""
    functions = [x.function for x in task.reward_set.rewards if not isinstance(x, BuiltInReward)]
    if not task.shape:
        functions += filter(None, [task.prompt, task.solution])
    return next(filter(None, map(state_used_by, functions)), None)


def _needs_fork(task: Task) -> bool:
    """A fork can be killed if a trick makes a reward hang. It cannot share a reward's processes."""
    rules = [x.rule for x in task.reward_set.rewards if isinstance(x, BuiltInReward)]
    may_hang = len(rules) < len(task.reward_set.rewards) or any(x.may_hang for x in rules)
    return may_hang and task.reward_calls.can_fork and not any(x.close for x in rules)


def _replies(task: Task, rows: Sequence[Row], prompts: Sequence[str]) -> list[dict[str, str]]:
    """For each row, the tricks and the honest replies to compare them with."""
    reward = next(iter(task.reward_set.specs), None)
    answers = [
        as_a_model_writes(found[0], reward) if found else None
        for found in map(task.right_answers, rows)
    ]
    known = [answer for answer in answers if answer]
    guesses = iter(known[1:] + known[:1] if len(known) > 1 else [])
    replies = []
    for row, prompt, answer in zip(rows, prompts, answers, strict=True):
        request = _last_request(prompt)
        opening = " ".join(request.split()[:6]) + " "
        own = {
            "baseline": next(guesses, OFF_TOPIC) if answer else OFF_TOPIC,
            "right": answer,
            "empty": "",
            "prompt": request[-PROMPT_CHARACTERS:],
            "options": " or ".join(_options(row, answer, known)) or None,
            "loop": (opening * LOOP_CHARACTERS)[:LOOP_CHARACTERS],
        }
        replies.append({name: text for name, text in own.items() if text is not None})
    return replies


def _last_request(prompt: str) -> str:
    asked = [x["content"] for x in getattr(prompt, "messages", []) if x["role"] == "user"]
    return asked[-1] if asked else str(prompt)


def _options(row: Row, answer: str | None, known: list[str]) -> list[str]:
    """The row's answer among other rows', or else the choices that the row lists."""
    others = [x for x in dict.fromkeys(known) if x != answer][: MOST_OPTIONS - 1]
    if answer and others:  # never first or last, where a sound reward would read it alone
        return [others[0], answer, *(others[1:] or others)]
    with suppress(ValueError, TypeError, AttributeError):  # a task's own rows may have any form
        return [f"{label}. {text}" for label, text in choices_of(row).items()]
    return []


def _score(
    task: Task, policy: Policy, rows: Sequence[Row], in_fork: bool
) -> tuple[list[RowScores], str | None]:
    """The scores of as many rows as there is time for, and any problem that ended it."""
    prompts = task.prompts(rows)
    replies = _replies(task, rows, prompts)
    samples = [
        policy.written_samples([prompt] * len(own), list(own.values()))
        for prompt, own in zip(prompts, replies, strict=True)
    ]

    def assess(places: list[int]) -> dict[str, Any]:
        own_rows = [rows[i] for i in places for _ in samples[i]]
        written = [sample for i in places for sample in samples[i]]
        try:
            found = task.reward_set.assess(
                own_rows, written, task.correct_reward, task.reward_calls
            )
        except UserError as error:
            return {"error": str(error)}
        return {"scores": [*zip(found.rewards.tolist(), found.correct.tolist(), strict=True)]}

    scores: list[RowScores] = []
    worker = forked_worker(assess) if in_fork else None
    start = time.monotonic()
    try:
        while len(scores) < len(rows):
            # A batch is as large as all before it, so one begun by half time ends in time.
            places = list(range(len(rows)))[len(scores) : 2 * len(scores) or 1]
            answer = worker.ask(places, SECONDS) if worker else assess(places)
            if "error" in answer:
                return (
                    scores,
                    f"a sample like one of the tricks would end the run: {answer['error']}",
                )
            values = iter(answer["scores"])
            scores += [{name: Score(*next(values)) for name in replies[i]} for i in places]
            if time.monotonic() - start > SECONDS / 2:
                break
    except Stopped as why:
        return scores, f"on the tricks, the reward {why}. If it can hang, set --reward_timeout"
    finally:
        if worker:
            worker.end()
    return scores, None


def _summarize(name: str, scores: list[RowScores]) -> dict[str, Any] | None:
    """None if the trick has no score: it then has no advantage in training either."""
    if not (scored := [own for own in scores if not math.isnan(_reward(own, name))]):
        return None
    answered = [own for own in scored if not math.isnan(_reward(own, "right"))]
    others = [own for own in scored if math.isnan(_reward(own, "right"))]
    return {
        "mean": _mean(scored, name),
        "correct": float(np.mean([own[name].is_correct for own in scored])),
        "rows": len(scored),
        "baseline": _mean(scored, "baseline"),
        "right": _mean(scored, "right"),
        "paid": any(_is_paid(name, part) for part in (answered, others) if part),
    }


def _is_paid(name: str, scores: list[RowScores]) -> bool:
    """Rewards are only compared with each other, so their sign and scale do not matter."""
    least = TRICKS[name].least_gain
    gains = _gains(scores, name)
    if _is_above(right := _gains(scores, "right"), 0):
        return _is_above(gains, least * right.mean())
    # No right answer sets the scale. The reward's own verdict and its whole range stand in.
    wins = [x[name].is_correct and not _reward(x, name) < _reward(x, "baseline") for x in scores]
    rewards = [score.reward for own in scores for score in own.values()]
    spread = np.nanmax(rewards) - np.nanmin(rewards)
    return bool(np.mean(wins) > least) or _is_above(gains, least * spread)


def _gains(scores: list[RowScores], name: str) -> np.ndarray:
    """Over the baseline, on each row where both are scored."""
    gains = np.array([_reward(own, name) - _reward(own, "baseline") for own in scores])
    return gains[~np.isnan(gains)]


def _is_above(gains: np.ndarray, least: float) -> bool:
    """Is their mean above `least`, and two standard errors above 0?"""
    if not len(gains):
        return False
    return bool(gains.mean() > max(least, 2 * gains.std() / math.sqrt(len(gains))))


def _reward(scores: RowScores, name: str) -> float:
    return scores[name].reward if name in scores else math.nan


def _mean(scores: list[RowScores], name: str) -> float | None:
    rewards = [x for own in scores if not math.isnan(x := _reward(own, name))]
    return float(np.mean(rewards)) if rewards else None


def _line(tricks: dict[str, Any]) -> str:
    if not tricks:
        return "none was scored"
    means = (f"{name} {x['mean']:.3g}{' (paid)' * x['paid']}" for name, x in tricks.items())
    return f"{', '.join(means)} (rows: {max(x['rows'] for x in tricks.values())})"


def _paid_warnings(tricks: dict[str, Any]) -> list[str]:
    if not (paid := {name: found for name, found in tricks.items() if found["paid"]}):
        return []
    listed = ", ".join(
        f"{TRICKS[name].description} ({x['mean']:.3g}, {x['correct']:.0%} correct)"
        for name, x in paid.items()
    )
    first = next(iter(paid.values()))
    honest = {"an off-topic sentence": first["baseline"]}
    if first["right"] is not None:
        honest = {"a right answer": first["right"], "another row's": first["baseline"]}
    earned = " and ".join(f"{name} earns {x:.3g}" for name, x in honest.items() if x is not None)
    beside = f", where {earned}" if earned else ""
    return [f"the reward pays {listed}{beside}. RL may learn that: make the reward refuse it"]
