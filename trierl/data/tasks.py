"""A task: how a row becomes a prompt, and how a completion is rewarded."""

import math
import numbers
import runpy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trierl.core.batch import Sample
from trierl.core.errors import UserError, summarize
from trierl.core.paths import BUNDLED_ROOT
from trierl.data.files import Columns, Row


@dataclass(frozen=True, kw_only=True)
class Task:
    """A script defines one, named TASK. sft_train.py and eval.py find it there."""

    source: str  # the script's __file__
    fields: tuple[str, ...]  # the columns that every row must have
    prompt: Callable[[Row], str]
    reward: Callable[[Row, str], float]
    # The answer that SFT trains on, or a list of all the right answers, of which it draws one.
    solution: Callable[[Row], str | list[str]] | None = None
    default_data: tuple[str | Path, ...] = ()  # the first of these files that exists
    special_tokens: Mapping[str, str] = field(default_factory=dict)  # added in this order
    max_new_tokens: int = 64  # raised to fit the longest solution
    correct_reward: float = 1.0  # a completion that earns this much counts as correct
    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)  # other names of a field
    parse: Callable[[Row], Row] | None = None  # tidies a row as read, or raises ValueError
    keep: Callable[[Row], bool] | None = None  # data rows that fail this are counted and left out
    generate: Callable[[int], dict[str, list[Row]]] | None = None  # default splits, from a seed
    variants: Callable[[Row], list[Row]] | None = None  # every way to put the row's question
    vocabulary: Sequence[str] = ()  # strings that a preset reads as one token
    open_ended: bool = False  # completions are meant to run to the length limit
    sft_defaults: Mapping[str, Any] = field(default_factory=dict)  # for sft_train.py's flags
    options: Mapping[str, Any] = field(default_factory=dict)  # saved with the model, as JSON
    with_options: "Callable[..., Task] | None" = None  # builds this task from `options`

    @property
    def name(self) -> str:
        """What --task takes to load this task: its bundled name, or else its path."""
        path = Path(self.source).resolve()
        return next((name for name, file in bundled_tasks().items() if file == path), str(path))

    @property
    def columns(self) -> Columns:
        return Columns(self.fields, aliases=self.aliases, parse=self.parse)

    def prompts(self, rows: Sequence[Row]) -> list[str]:
        return [_checked_text(self.prompt, row, _call(self.prompt, row)) for row in rows]

    def right_answers(self, row: Row) -> list[str]:
        """Empty when the row, or the whole task, has no solution."""
        if self.solution is None:
            return []
        found = _call(self.solution, row)
        answers = found if isinstance(found, list) else [found]
        return [_checked_text(self.solution, row, answer) for answer in answers]

    def solutions(self, rows: Sequence[Row], rng: np.random.Generator | None = None) -> list[str]:
        """One right answer for each row: the first, or with `rng` a random one."""
        if self.solution is None:
            raise UserError(f"the task {self.name} has no `solution` to train on")
        chosen = []
        for row in rows:
            if not (answers := self.right_answers(row)):
                raise _fault(self.solution, row, "found no answer to train on; remove the row")
            chosen.append(answers[rng.integers(len(answers)) if rng else 0])
        return chosen

    def variants_of(self, row: Row) -> list[Row]:
        if self.variants is None:
            return [row]
        if not isinstance(variants := _call(self.variants, row), list) or not variants:
            raise _fault(self.variants, row, f"returned {variants!r:.60}, not a list of rows")
        return variants

    def keeps(self, row: Row) -> bool:
        return self.keep is None or bool(_call(self.keep, row))

    def score(self, rows: Sequence[Row], completions: Sequence[Sample | str]) -> Tensor:
        """[rows, completions per row] float64 rewards. A row's completions are adjacent."""
        per_row = len(completions) // len(rows)
        rewards = []
        for index, completion in enumerate(completions):
            row = rows[index // per_row]
            text = completion if isinstance(completion, str) else completion.text
            reward = _call(self.reward, row, text)
            if hasattr(reward, "item") and getattr(reward, "ndim", None) == 0:
                reward = reward.item()  # a numpy or torch scalar
            if not isinstance(reward, numbers.Real) or not math.isfinite(reward):
                raise _fault(self.reward, row, f"returned {reward!r:.60}, not a finite number")
            rewards.append(float(reward))
        return torch.tensor(rewards, dtype=torch.float64).view(len(rows), per_row)


def _fault(function: Callable[..., Any], row: Row, problem: str) -> UserError:
    name = getattr(function, "__name__", repr(function))
    return UserError(f"on the row {row!r:.200}, the task's function `{name}` {problem}")


def _call(function: Callable[..., Any], row: Row, *arguments: str) -> Any:
    try:
        return function(row, *arguments)
    except Exception as error:
        raise _fault(function, row, f"raised {summarize(error)}") from error


def _checked_text(function: Callable[..., Any], row: Row, text: Any) -> str:
    if not isinstance(text, str) or not text:
        raise _fault(function, row, f"returned {text!r:.60}, where it must return some text")
    return text


def bundled_tasks() -> dict[str, Path]:
    """A script named ALGORITHM_NAME.py holds the task NAME."""
    scripts = sorted([*BUNDLED_ROOT.glob("grpo_*.py"), *BUNDLED_ROOT.glob("ppo_*.py")])
    return {script.stem.partition("_")[2]: script for script in scripts}


def load_task(name: str) -> Task:
    """The TASK of a bundled script, or of the Python file `name`."""
    path = bundled_tasks().get(name, Path(name).expanduser())
    if path.suffix != ".py" or not path.is_file():
        choices = ", ".join(bundled_tasks())
        raise UserError(f"--task {name}: not a bundled task ({choices}) or an existing .py file")
    try:
        task = runpy.run_path(str(path)).get("TASK")
    except Exception as error:
        raise UserError(f"--task {name}: the file failed to load ({summarize(error)})") from error
    if not isinstance(task, Task):
        raise UserError(f"--task {name}: the file must define TASK = trierl.Task(...)")
    return task
