"""A task: how a row becomes a prompt, and how a completion is rewarded."""

import copy
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import InitVar, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
from torch import Tensor

from trierl.calls.batch import IN_TURN, Calls
from trierl.chat.image_parts import with_slots_filled
from trierl.chat.messages import Chat, Message, read_messages
from trierl.core import in_memory, ranks
from trierl.core.batch import Sample
from trierl.core.errors import UserError, together, warn
from trierl.core.image_store import SLOT, digests_in
from trierl.core.migrations import is_of_custom_task
from trierl.core.paths import BUNDLED_ROOT
from trierl.core.run_folder import Origin
from trierl.data.choices import parsed_cell
from trierl.data.file_lists import named_files
from trierl.data.files import Columns, Row
from trierl.data.images import ImageColumns
from trierl.data.objects import GivenRows
from trierl.data.shapes import Shape
from trierl.rewards.reward_set import RewardSet
from trierl.rewards.scores import Scores, call, check_scored, fault
from trierl.tasks.environments import Environment
from trierl.tasks.sources import naming_source
from trierl.tasks.tools import Tools

T = TypeVar("T")
OWN_IMAGES = ImageColumns(needs_file=True)  # in the rows of a task with its own `prompt`


class DefaultLimit(int):
    """A completion limit that nobody chose, which is raised to fit what the model writes."""


@dataclass(frozen=True, kw_only=True)
class Task:
    """Rows, a prompt, a reward, and perhaps a solution. The other fields are optional.

    A script or a task file names it TASK, so that sft_train.py and eval.py find it there.
    """

    # A list of dicts, a data file, or a function from the split's seed to rows. --data replaces it.
    rows: InitVar[Any] = None
    prompt: Callable[[Row], str | list[Message]]  # exact text, or messages for the chat template
    reward: Callable[..., Any]  # f(row, completion), or one of TRL's kind; either may be async
    # The answer that SFT trains on, or a list of all the right answers, of which it draws one.
    solution: Callable[[Row], str | list[str]] | None = None

    # Tools
    tools: Tools | Sequence[Callable[..., Any]] | None = None  # that the model may call
    demonstration: Callable[[Row], list[Message]] | None = None  # what follows the prompt, for SFT

    # Completions
    max_new_tokens: int = DefaultLimit(64)  # any limit is raised to fit the longest solution
    correct_reward: float = 1.0  # a completion that earns this much counts as correct
    open_ended: bool = False  # completions are meant to run to the length limit
    slow_solution: bool = False  # the limit is then fitted to a few rows' solutions, not to all
    env: Environment | None = None  # of a multi-turn task; see `environment_task`

    # Reading and splitting rows
    fields: tuple[str, ...] = ()  # the columns that every row must have
    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)  # other names of a field
    shape: Shape | None = None  # finds the prompt and answer columns, in place of fixed `fields`
    parse: Callable[[Row], Row] | None = None  # tidies a row as read, or raises ValueError
    keep: Callable[[Row], bool] | None = None  # rows that fail this are counted and left out
    variants: Callable[[Row], list[Row]] | None = None  # every way to put the row's question
    question: Callable[[Row], object] | None = None  # equal for rows that a split keeps together
    # What the function `rows` used to make. A model that was trained on those rows keeps them.
    earlier_rows: Callable[[int], list[Row] | dict[str, list[Row]]] | None = None

    # The model
    special_tokens: Mapping[str, str] = field(default_factory=dict)  # added in this order
    vocabulary: Sequence[str] = ()  # strings that a preset reads as one token
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # a row's own come first
    # Start a plain-text prompt as the tokenizer would, with its BOS token. None: unless bundled.
    adds_bos: bool | None = None
    # Solutions are written a token per character. None: as its checkpoint was trained.
    spell_answers: bool | None = None
    sft_defaults: Mapping[str, Any] = field(default_factory=dict)  # for sft_train.py's flags

    # Settings that a checkpoint records, and the function that builds this task from them
    options: Mapping[str, Any] = field(default_factory=dict)
    with_options: "Callable[..., Task] | None" = None

    # Filled in for you
    source: str = ""  # the file that defines it
    default_data: tuple[str | Path, ...] = ()  # from `rows`: the first of these files that exists
    generate: Callable[[int], list[Row] | dict[str, list[Row]]] | None = None  # from `rows`
    date: str | None = None  # the day that chat templates print, so that it never changes in a run
    reward_calls: Calls = IN_TURN  # from --reward_workers and --reward_timeout
    as_defined: tuple = field(default=(), compare=False, repr=False)  # see `is_as_defined`
    reward_set: Any = field(default=None, compare=False, repr=False)  # calls `reward`
    # These are fields of a mixture, and empty in any other task.
    sources = cast("Mapping[str, Task]", {})
    weights = cast("Mapping[str, float] | None", None)

    def __post_init__(self, rows: Any) -> None:
        own = vars(self)  # as it is frozen
        is_files = isinstance(rows, tuple) and all(isinstance(x, str | Path) for x in rows)
        if is_files or isinstance(rows, str | Path):
            own["default_data"] = rows
        elif rows is not None:
            own["generate"] = rows if callable(rows) else GivenRows(rows, self.columns)
        for name in ("fields", "default_data"):  # as ("word") is a string, and not a tuple
            if isinstance(own[name], str | Path):
                own[name] = (own[name],) if own[name] else ()
        if isinstance(self.vocabulary, Iterator):  # it is read more than once
            own["vocabulary"] = tuple(self.vocabulary)
        others = {}
        if self.tools:
            own["tools"] = self.tools if isinstance(self.tools, Tools) else Tools(self.tools)
            others = {} if isinstance(self.reward, RewardSet) else self.toolbox.rewards()
        own["reward_set"] = self.reward
        if not isinstance(self.reward, RewardSet):
            # A copy's method, as a cycle would keep the task and its reward alive once dropped.
            prompt = copy.copy(self)._prompt_of
            own["reward_set"] = RewardSet.of(self.reward, prompt).add(others)

    def close(self) -> None:
        """End its rewards' processes now, and not when it is dropped. It can still be used."""
        self.reward_set.close()

    @property
    def toolbox(self) -> Tools:
        assert isinstance(self.tools, Tools), "the task has no tools"
        return self.tools

    @property
    def interaction(self) -> str:
        """The kind of task, which names its `Player`."""
        if self.env:
            return "environment"
        return self.toolbox.interaction if self.tools else "one turn"

    @property
    def is_multi_turn(self) -> bool:
        return self.interaction != "one turn"

    @property
    def code(self) -> tuple:
        """What an episode runs."""
        tools = (*self.toolbox.functions, self.toolbox.environment) if self.tools else ()
        return self.reward, self.env, *tools

    @property
    def code_specs(self) -> list[str]:
        """Its rewards, tools and environment, where flags have named them."""
        options = self.options if self.shape else {}
        named = [*options.get("tools", ()), options.get("environment"), options.get("agent")]
        return [*self.reward_set.specs, *filter(None, named)]

    @property
    def reward_names(self) -> list[str]:
        return self.reward_set.names

    @property
    def is_as_defined(self) -> bool:
        """Would another process get this same reward, tools and environment by loading `source`?

        Only identity can tell: two closures of one function look alike, and may pay differently.
        """
        is_in_files = not any(spec.startswith(in_memory.PREFIX) for spec in self.code_specs)
        return self.as_defined == self.code and is_in_files

    @property
    def environment(self) -> Environment:
        if self.env:
            return self.env
        if self.options.get("role") == "reflection":
            raise UserError(
                "the starting model is a reflection model: pass it as --reflect_model_path"
            )
        raise UserError(f"the task {self.name} has one turn, and is not an environment")

    @property
    def name(self) -> str:
        """What --task takes to load this task: its bundled name, or else its path."""
        if not self.source:
            return f"{in_memory.PREFIX}task"
        path = Path(self.source).resolve()
        return next((name for name, file in bundled_tasks().items() if file == path), str(path))

    @property
    def columns(self) -> Columns:
        shape = self.shape
        store = self.image_columns.stored if self.image_columns else None
        if shape:
            return Columns((), parse=shape.check, is_header=shape.is_header, store_images=store)
        return Columns(self.fields, aliases=self.aliases, parse=self.parse, store_images=store)

    @property
    def image_columns(self) -> ImageColumns | None:
        return self.shape.images if self.shape else OWN_IMAGES

    @property
    def starts_with_bos(self) -> bool:
        return self.name not in bundled_tasks() if self.adds_bos is None else self.adds_bos

    def prompts(self, rows: Sequence[Row]) -> list[str]:
        with_bos = self.starts_with_bos
        return [self._prompt_of(row, with_bos) for row in rows]

    def _prompt_of(self, row: Row, with_bos: bool = False) -> str:
        prompt = call(self.prompt, row)
        marks = OWN_IMAGES.marks_in(row) if isinstance(row, dict) and not self.shape else []
        try:
            tool_options: dict[str, Any] = {}
            if self.tools:  # the tokenizer has been given the template, with tools added if need be
                tool_options = {"tools": self.toolbox.schemas, "chat_template": None}
            # Tools and images have a place only in a chat template.
            if type(prompt) is str and (
                self.tools or digests_in(prompt) or (marks and SLOT in prompt)
            ):
                prompt = [{"role": "user", "content": prompt}]
            if isinstance(prompt, list):
                prompt = Chat(read_messages(with_slots_filled(prompt, marks), opens_files=True))
            if isinstance(prompt, Chat):
                options = {**self._template_options(row), **tool_options, **prompt.options}
                return Chat(prompt.messages, prompt.uses_template, options)
        except ValueError as error:
            raise fault(self.prompt, row, f"returned no usable prompt: {error}") from error
        text = _checked_text(self.prompt, row, prompt)
        return Chat([{"role": "user", "content": text}], uses_template=False) if with_bos else text

    def _template_options(self, row: Row) -> dict[str, Any]:
        columns = row if isinstance(row, dict) else {}
        own = columns.get("chat_template_kwargs") or {}
        own = json.loads(own) if isinstance(own, str) else own
        if not isinstance(own, dict):
            raise ValueError(f"chat_template_kwargs is {own!r:.60}, not a JSON object")
        tools = parsed_cell(columns.get("tools"))
        has_tools = isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)
        options = {"tools": tools if has_tools and tools else None, "date": self.date}
        given = [*options.items(), *self.chat_template_kwargs.items(), *own.items()]
        return {name: value for name, value in given if value is not None}

    def right_answers(self, row: Row) -> list[str]:
        """Empty when the row, or the whole task, has no solution."""
        if self.solution is None:
            return []
        found = call(self.solution, row)
        answers = found if isinstance(found, list) else [found]
        return [_checked_text(self.solution, row, answer) for answer in answers]

    def has_answers(self, rows: Sequence[Row]) -> bool:
        """Is there anything for SFT to train on?"""
        return any(map(self.right_answers, rows[:20]))

    def solutions(self, rows: Sequence[Row], rng: np.random.Generator | None = None) -> list[str]:
        """One right answer for each row: the first, or with `rng` a random one."""
        if self.solution is None:
            raise UserError(f"the task {self.name} has no `solution` to train on")
        chosen = []
        for row in rows:
            answers = self.right_answers(row)
            if not answers:
                raise fault(
                    self.solution, row, "found no answer to train on; mend or remove the row"
                )
            if digests_in(answers):
                raise fault(self.solution, row, "found an image, and a model writes only text")
            chosen.append(answers[rng.integers(len(answers)) if rng else 0])
        return chosen

    def check_solutions(self, rows: Sequence[Row]) -> None:
        """Before SFT: every row has a solution, and the task's own reward accepts a few of them."""
        pairs = list(zip(rows, self.solutions(rows), strict=True))[:8]
        if self.shape:  # its reward is chosen later, by flags
            return
        with suppress(UserError):  # SFT needs no reward, and evaluation reports a broken one
            for row, answer in pairs:
                scores = self._assess([row], [answer])
                if not scores.correct.item():
                    warn(
                        f"on the row {row!r:.200}, the task's solution {answer!r:.200} earns "
                        f"{scores.rewards.item():g}, and is not correct: check its `solution`, "
                        "`reward` and `correct_reward`"
                    )
                    return

    def variants_of(self, row: Row) -> list[Row]:
        if self.variants is None:
            return [row]
        variants = call(self.variants, row)
        if not isinstance(variants, list) or not variants:
            raise fault(self.variants, row, f"returned {variants!r:.60}, not a list of rows")
        return variants

    def draw_variants(self, rows: Sequence[Row], rng: np.random.Generator) -> list[Row]:
        return [ways[rng.integers(len(ways))] for ways in map(self.variants_of, rows)]

    def keeps(self, row: Row) -> bool:
        return self.keep is None or bool(call(self.keep, row))

    def score(self, rows: Sequence[Row], completions: Sequence[Sample | str]) -> Tensor:
        """[rows, completions per row] float64 rewards. A row's completions are adjacent."""
        rewards = self.assess(rows, completions).rewards
        check_scored(rows, rewards)
        return rewards

    def assess(self, rows: Sequence[Row], completions: Sequence[Sample | str]) -> Scores:
        """`score`, with verdicts and what the rewards logged, and NaN where a sample is unscored.

        Under torchrun each rank scores a share of the rows, and all get the whole result.
        """
        if ranks.count() == 1:
            return self._assess(rows, completions)
        own, size = ranks.share(len(rows)), len(completions) // len(rows)
        share = rows[own], completions[own.start * size : own.stop * size]
        parts = together(lambda: self._assess(*share).to_record() if rows[own] else None)
        return Scores.from_records(parts)

    def tell_reward_the_step(self, finished: int, total: int) -> None:
        self.reward_set.progress = finished, total

    def _assess(self, rows: Sequence[Row], completions: Sequence[Sample | str]) -> Scores:
        own_rows = [row for row in rows for _ in range(len(completions) // len(rows))]
        flat = self.reward_set.assess(own_rows, completions, self.correct_reward, self.reward_calls)
        shape = len(rows), -1
        return replace(flat, rewards=flat.rewards.view(shape), correct=flat.correct.view(shape))

    # By source. `Mixture` overrides these: any other task is its own only source, with no name.

    @property
    def parts(self) -> "Mapping[str, Task]":
        return self.sources or {"": self}

    def places(self, rows: Sequence[Row]) -> dict[str, list[int]]:
        """Where each source's rows are. A source with none may be left out."""
        return {"": list(range(len(rows)))}

    def split(self, rows: Sequence[Row]) -> dict[str, list[Row]]:
        """Each source's rows, as that source knows them."""
        return {"": list(rows)}

    def map_rows(
        self, rows: Sequence[Row], work: Callable[[str, list[Row], list[int]], Sequence[T]]
    ) -> list[T]:
        """A result for each row. `work` gets a source's name, its rows, and their places."""
        results: dict[int, T] = {}
        own_rows = self.split(rows)
        for name, places in self.places(rows).items():
            with naming_source(name):
                results.update(zip(places, work(name, own_rows[name], places), strict=True))
        return [results[place] for place in range(len(rows))]

    def weights_for(self, train: Sequence[Row]) -> dict[str, float]:
        """The weight of each source that is trained on. By default, its number of rows."""
        return {"": len(train)}

    def read_row(self, item: Any, read: "Callable[[Task, Any], Row]") -> Row:
        """The row that `read` makes of the item, given the source that the item is for."""
        return read(self, item)

    def files_of_sources(self, data: Any, eval_data: str | None) -> dict[str, Any]:
        """What each source reads under --data. None stands for its own rows."""
        if named_files(data):
            raise UserError("--data has several files, and this script takes one: see docs/data.md")
        return {"": data}

    def check_can_be_mixed(self, name: str) -> None:
        if self.env:
            raise UserError(
                f"the source {name} is an environment with `reset` and `step`, which cannot be "
                "mixed: train on it alone, with ppo_taxi.py"
            )

    def with_weights(self, weights: Sequence[float]) -> "Task":
        """The task under --data_weights."""
        raise UserError("--data_weights needs several files in --data, or a --task that is mixed")

    def with_trained_limits(self, limits: Mapping[str, int]) -> "Task":
        """With the completion limit that each source had when the models to score were trained."""
        return self

    def trained_limit(self, name: str, highest: int) -> int:
        """That of one source. `highest` is the one that the models recorded for the whole task."""
        return highest

    def joined_limit(self, limits: Mapping[str, int]) -> int:
        """Each source's completion limit, as one value for `max_new_tokens`."""
        return limits[""]

    @property
    def _has_own_data(self) -> bool:
        return bool(self.default_data or self.generate)

    def is_task_of(self, origin: Origin) -> bool:
        """Was that model trained on it? With no rows, `custom_task` is one task in any script."""
        is_custom = is_of_custom_task(self.options) and not self._has_own_data
        return origin.names_task(self.name) or (is_custom and origin.is_custom)

    def data_to_inherit(self, recorded: str | None, is_same_task: bool) -> str | None:
        """The data that a checkpoint records. Another task's is a guess, if this one has none."""
        return recorded if is_same_task or not self._has_own_data else None


def _checked_text(function: Callable[..., Any], row: Row, text: Any) -> str:
    if not isinstance(text, str) or not text:
        raise fault(function, row, f"returned {text!r:.60}, where it must return some text")
    return text


@cache
def bundled_tasks() -> dict[str, Path]:
    """A script named ALGORITHM_NAME.py holds the task NAME."""
    scripts = sorted([*BUNDLED_ROOT.glob("grpo_*.py"), *BUNDLED_ROOT.glob("ppo_*.py")])
    return {script.stem.partition("_")[2]: script for script in scripts}
