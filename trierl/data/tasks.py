"""A task: how a row becomes a prompt, and how a completion is rewarded."""

import math
import numbers
import runpy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trierl.core.batch import Sample
from trierl.core.errors import UserError, summarize
from trierl.core.paths import BUNDLED_ROOT
from trierl.data.files import Row


@dataclass(frozen=True, kw_only=True)
class Task:
    """A script defines one, named TASK. sft_train.py and eval.py find it there."""

    source: str  # the script's __file__
    fields: tuple[str, ...]  # the columns that every row must have
    prompt: Callable[[Row], str]
    reward: Callable[[Row, str], float]
    solution: Callable[[Row], str] | None = None  # the answer that SFT trains on
    default_data: tuple[str | Path, ...] = ()  # the first of these files that exists
    special_tokens: Mapping[str, str] = field(default_factory=dict)  # added in this order
    max_new_tokens: int = 64  # raised to fit the longest solution
    correct_reward: float = 1.0  # a completion that earns this much counts as correct

    @property
    def name(self) -> str:
        """What --task takes to load this task: its bundled name, or else its path."""
        path = Path(self.source).resolve()
        return next((name for name, file in bundled_tasks().items() if file == path), str(path))

    def prompts(self, rows: Sequence[Row]) -> list[str]:
        return [_text_from(self.prompt, row) for row in rows]

    def solutions(self, rows: Sequence[Row]) -> list[str]:
        if self.solution is None:
            raise UserError(f"the task {self.name} has no `solution` to train on")
        return [_text_from(self.solution, row) for row in rows]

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


def _text_from(function: Callable[[Row], str], row: Row) -> str:
    text = _call(function, row)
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
