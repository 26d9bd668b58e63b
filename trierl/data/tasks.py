"""A task: how a row becomes a prompt, and how a completion is rewarded."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trierl.core import ranks
from trierl.core.batch import Sample
from trierl.core.chat import Chat, Message, read_messages
from trierl.core.errors import SharedError, UserError, together, warn
from trierl.core.paths import BUNDLED_ROOT
from trierl.data.calls import IN_TURN, Calls
from trierl.data.code_files import run_file
from trierl.data.environments import Environment
from trierl.data.files import Columns, Row
from trierl.data.rewards import RewardSet
from trierl.data.scores import Scores, call, fault, reward_each, texts_of
from trierl.data.shapes import Shape
from trierl.data.task_checks import check_definition


@dataclass(frozen=True, kw_only=True)
class Task:
    """A script defines one, named TASK. sft_train.py and eval.py find it there."""

    source: str  # the script's __file__
    fields: tuple[str, ...]  # the columns that every row must have
    prompt: Callable[[Row], str | list[Message]]  # exact text, or messages for the chat template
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
    # The default rows, or their train, dev and test lists, from the split's seed.
    generate: Callable[[int], list[Row] | dict[str, list[Row]]] | None = None
    variants: Callable[[Row], list[Row]] | None = None  # every way to put the row's question
    vocabulary: Sequence[str] = ()  # strings that a preset reads as one token
    open_ended: bool = False  # completions are meant to run to the length limit
    sft_defaults: Mapping[str, Any] = field(default_factory=dict)  # for sft_train.py's flags
    options: Mapping[str, Any] = field(default_factory=dict)  # saved with the model, as JSON
    with_options: "Callable[..., Task] | None" = None  # builds this task from `options`
    shape: Shape | None = None  # finds the prompt and answer, in place of fixed `fields`
    question: Callable[[Row], object] | None = None  # equal for rows that a split keeps together
    slow_solution: bool = False  # its length is then judged from a few rows, and not from all
    reward_calls: Calls = IN_TURN  # set by --reward_workers and --reward_timeout
    env: Environment | None = None  # of a multi-turn task; see `environment_task`

    def __post_init__(self) -> None:
        for name in ("fields", "default_data"):  # as ("word") is a string, and not a tuple
            if isinstance(value := getattr(self, name), str | Path):
                object.__setattr__(self, name, (value,) if value else ())
        if isinstance(self.vocabulary, Iterator):  # it is read more than once
            object.__setattr__(self, "vocabulary", tuple(self.vocabulary))

    @property
    def environment(self) -> Environment:
        if self.env is None and self.options.get("role") == "reflection":
            raise UserError(
                "the starting model is a reflection model: pass it as --reflect_model_path"
            )
        if self.env is None:
            raise UserError(f"the task {self.name} has one turn, and is not an environment")
        return self.env

    @property
    def name(self) -> str:
        """What --task takes to load this task: its bundled name, or else its path."""
        path = Path(self.source).resolve()
        return next((name for name, file in bundled_tasks().items() if file == path), str(path))

    @property
    def columns(self) -> Columns:
        if self.shape:
            return Columns((), parse=self.shape.check, is_header=self.shape.is_header)
        return Columns(self.fields, aliases=self.aliases, parse=self.parse)

    def prompts(self, rows: Sequence[Row]) -> list[str]:
        return [self._prompt_of(row) for row in rows]

    def _prompt_of(self, row: Row) -> str:
        prompt = call(self.prompt, row)
        try:
            return (
                Chat(read_messages(prompt))
                if isinstance(prompt, list)
                else _checked_text(self.prompt, row, prompt)
            )
        except ValueError as error:
            raise fault(self.prompt, row, f"returned no usable prompt: {error}") from error

    def right_answers(self, row: Row) -> list[str]:
        """Empty when the row, or the whole task, has no solution."""
        if self.solution is None:
            return []
        found = call(self.solution, row)
        answers = found if isinstance(found, list) else [found]
        return [_checked_text(self.solution, row, answer) for answer in answers]

    def solutions(self, rows: Sequence[Row], rng: np.random.Generator | None = None) -> list[str]:
        """One right answer for each row: the first, or with `rng` a random one."""
        if self.solution is None:
            raise UserError(f"the task {self.name} has no `solution` to train on")
        chosen = []
        for row in rows:
            if not (answers := self.right_answers(row)):
                raise fault(
                    self.solution, row, "found no answer to train on; mend or remove the row"
                )
            chosen.append(answers[rng.integers(len(answers)) if rng else 0])
        return chosen

    def check_solutions(self, rows: Sequence[Row]) -> None:
        """Before SFT: every row has a solution, and the task's own reward accepts a few of them."""
        pairs = list(zip(rows, self.solutions(rows), strict=True))[:8]
        if self.shape:  # its reward is chosen later, by flags
            return
        with suppress(UserError):  # SFT needs no reward, and evaluation reports a broken one
            for row, answer in pairs:
                if not (scores := self._assess([row], [answer])).correct.item():
                    warn(
                        f"on the row {row!r:.200}, the task's solution {answer!r:.200} earns "
                        f"{scores.rewards.item():g}, and is not correct: check its `solution`, "
                        "`reward` and `correct_reward`"
                    )
                    return

    def variants_of(self, row: Row) -> list[Row]:
        if self.variants is None:
            return [row]
        if not isinstance(variants := call(self.variants, row), list) or not variants:
            raise fault(self.variants, row, f"returned {variants!r:.60}, not a list of rows")
        return variants

    def draw_variants(self, rows: Sequence[Row], rng: np.random.Generator) -> list[Row]:
        return [ways[rng.integers(len(ways))] for ways in map(self.variants_of, rows)]

    def keeps(self, row: Row) -> bool:
        return self.keep is None or bool(call(self.keep, row))

    def score(self, rows: Sequence[Row], completions: Sequence[Sample | str]) -> Tensor:
        """[rows, completions per row] float64 rewards. A row's completions are adjacent."""
        rewards = self.assess(rows, completions).rewards
        if unscored := rewards.isnan().any(dim=1).nonzero()[:, 0].tolist():
            raise SharedError(
                f"on the row {rows[unscored[0]]!r:.200}, every reward is None, which only "
                "grpo_custom.py can skip"
            )
        return rewards

    def assess(self, rows: Sequence[Row], completions: Sequence[Sample | str]) -> Scores:
        """`score`, with verdicts and what the rewards logged, and NaN where they all gave None.

        Under torchrun each rank scores a share of the rows, and all get the whole result.
        """
        if ranks.count() == 1:
            return self._assess(rows, completions)
        own, size = ranks.share(len(rows)), len(completions) // len(rows)
        share = rows[own], completions[own.start * size : own.stop * size]
        parts = together(lambda: self._assess(*share).to_record() if rows[own] else None)
        return Scores.from_records(parts)

    def tell_reward_the_step(self, finished: int, total: int) -> None:
        if isinstance(self.reward, RewardSet):
            self.reward.state.global_step, self.reward.state.max_steps = finished, total

    def _assess(self, rows: Sequence[Row], completions: Sequence[Sample | str]) -> Scores:
        own_rows = [row for row in rows for _ in range(len(completions) // len(rows))]
        if isinstance(self.reward, RewardSet):
            flat = self.reward.assess(own_rows, completions, self.correct_reward, self.reward_calls)
        else:
            paid = reward_each(self.reward, own_rows, texts_of(completions), self.reward_calls)
            rewards = torch.tensor(paid, dtype=torch.float64)
            flat = Scores(rewards, rewards >= self.correct_reward)
        shape = len(rows), -1
        return replace(flat, rewards=flat.rewards.view(shape), correct=flat.correct.view(shape))


def _checked_text(function: Callable[..., Any], row: Row, text: Any) -> str:
    if not isinstance(text, str) or not text:
        raise fault(function, row, f"returned {text!r:.60}, where it must return some text")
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
    task = run_file(path, f"--task {name}").get("TASK")
    if not isinstance(task, Task):
        raise UserError(
            f"--task {name}: the file must define TASK = trierl.Task(...), or "
            "for an environment TASK = trierl.environment_task(__file__, YourClass)"
        )
    check_definition(task)
    if not Path(task.source).is_file():
        warn(f"--task {name}: set source=__file__, or eval.py will not find the task by itself")
    return task
