"""A task made of other tasks, its sources. Its rows are {"source": NAME, "row": ROW}."""

import math
import numbers
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any, TypeVar

import torch

from trierl.calls.batch import IN_TURN
from trierl.core import in_memory
from trierl.core.batch import Sample
from trierl.core.errors import UserError
from trierl.data.file_lists import as_text, named_files
from trierl.data.files import Columns, Row, plain_rows
from trierl.rewards.scores import Scores
from trierl.tasks.task import Task
from trierl.tasks.tools import LIMITS

T = TypeVar("T")


def mixture(sources: Mapping[str, Task], weights: Mapping[str, float] | None = None) -> "Mixture":
    """One task from several, each with its own rows, prompt, reward and length limit.

    `weights` are the sources' shares of the training rows. With none, every row counts the same.
    """
    _check_sources(sources)
    tasks = list(sources.values())
    with_tools = {name: task for name, task in sources.items() if task.tools}
    for limit in LIMITS:
        _check_same(limit, with_tools, attrgetter(f"toolbox.{limit}"))
    _check_same("chat template", sources, lambda x: x.chat_template_kwargs.get("chat_template"))
    special_tokens = {role: x for task in tasks for role, x in (task.special_tokens or {}).items()}
    for role in special_tokens:
        having = {name: x for name, x in sources.items() if role in (x.special_tokens or {})}
        _check_same(role, having, lambda task, role=role: task.special_tokens[role])
    sources = dict(sources)
    # These fields are for the code that builds the model, which serves every source.
    return Mixture(
        sources=sources,
        weights=weights,
        prompt=partial(_prompt, sources),
        reward=partial(_reward, sources),
        variants=partial(_variants, sources) if all(task.variants for task in tasks) else None,
        tools=next((task.tools for task in with_tools.values()), None),
        max_new_tokens=max(task.max_new_tokens for task in tasks),
        correct_reward=tasks[0].correct_reward,
        special_tokens=special_tokens,
        vocabulary=[*dict.fromkeys(chain.from_iterable(task.vocabulary for task in tasks))],
        chat_template_kwargs={k: x for task in tasks for k, x in task.chat_template_kwargs.items()},
    )


def _check_sources(sources: Any) -> None:
    if not isinstance(sources, Mapping) or not sources:
        raise UserError(f'mixture takes a dict such as {{"maths": task}}, and got {sources!r:.60}')
    for name, task in sources.items():
        if not isinstance(name, str) or not re.fullmatch(r"[\w.+ -]+", name):
            raise UserError(
                f"the source {name!r:.60} needs a name of letters, digits, spaces and . + - _"
            )
        if not isinstance(task, Task):
            raise UserError(f"the source {name} must be a trierl.Task, and is {task!r:.60}")
        if isinstance(task, Mixture):
            raise UserError(f"the source {name} is a mixture: list its sources in the outer one")
        if task.env:
            raise UserError(
                f"the source {name} is an environment with `reset` and `step`, which cannot be "
                "mixed: train on it alone, with ppo_taxi.py"
            )


def _check_same(what: str, sources: Mapping[str, Task], value: Callable[..., Any]) -> None:
    for name, task in sources.items():
        if value(task) != value(sources[first := next(iter(sources))]):
            raise UserError(f"the sources {first} and {name} must have the same {what}")


def _check_weights(weights: Any, names: Sequence[str]) -> None:
    if not isinstance(weights, Mapping) or set(weights) != set(names):
        raise UserError(
            f"the mixture's weights are {weights!r:.80}: give a dict with a number for each of "
            f"{', '.join(names)}"
        )
    for name, weight in weights.items():
        if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
            raise UserError(f"the weight of {name} is {weight!r:.60}, not a number of at least 0")
    if not any(weights.values()):
        raise UserError("every source has a weight of 0, so there is nothing to train on")


def _prompt(sources: Mapping[str, Task], row: Row) -> Any:
    return sources[row["source"]].prompt(row["row"])


def _reward(sources: Mapping[str, Task], row: Row, completion: str) -> float | None:
    reward = sources[row["source"]].reward_set(row["row"], completion)
    return None if math.isnan(reward) else reward


def _variants(sources: Mapping[str, Task], row: Row) -> list[Row]:
    return tagged(row["source"], sources[row["source"]].variants_of(row["row"]))


def tagged(name: str, rows: Iterable[Row]) -> list[Row]:
    """A source's rows as the mixture's. They stay whole, as they may have a `source` column."""
    return [{"source": name, "row": row} for row in rows]


def metric_of_source(metric: str, name: str) -> str:
    return f"{metric}/source/{name}"


@contextmanager
def naming_source(name: str) -> Iterator[None]:
    """A user's error in the block says which source it is about."""
    try:
        yield
    except UserError as error:
        if not str(error).startswith(prefix := f"source {name}: "):
            error.args = (prefix + str(error),)
        raise


class SourceLimits(int):
    """A completion limit for each source. As a number it is the largest of them."""

    by_source: dict[str, int]

    def __new__(cls, by_source: Mapping[str, int]) -> "SourceLimits":
        limits = super().__new__(cls, max(by_source.values()))
        limits.by_source = {name: int(limit) for name, limit in by_source.items()}
        return limits

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)  # a saved file must open with `weights_only`


def limit_of(limit: Any, name: str) -> Any:
    """A source's part of `SourceLimits`. A plain number, or None, holds for every source."""
    return limit.by_source[name] if isinstance(limit, SourceLimits) else limit


@dataclass(frozen=True, kw_only=True)
class Mixture(Task):
    """What `mixture` returns. It hands each row to the source that it came from."""

    sources: Mapping[str, Task]
    weights: Mapping[str, float] | None = None
    files: Mapping[str, str] = field(default_factory=dict)  # if made from --data: each source's
    trained_limits: Mapping[str, int] = field(default_factory=dict)  # of the models to score

    def __post_init__(self, rows: Any) -> None:
        own = [getattr(function, "func", None) for function in (self.prompt, self.reward)]
        if rows is not None or own != [_prompt, _reward]:
            raise UserError("a mixture has no rows, prompt or reward of its own: change a source's")
        super().__post_init__(None)
        if self.weights is not None:
            _check_weights(self.weights, list(self.sources))
            vars(self)["weights"] = {name: float(self.weights[name]) for name in self.sources}
        vars(self)["sources"] = {name: self._settled(x) for name, x in self.sources.items()}

    def _settled(self, source: Task) -> Task:
        """With the settings that flags and checkpoints have given the mixture."""
        changes: dict[str, Any] = {"date": source.date or self.date}
        if self.reward_calls != IN_TURN:
            changes["reward_calls"] = self.reward_calls
        if self.spell_answers is not None and not source.is_multi_turn:
            changes["spell_answers"] = self.spell_answers
        if source.tools:
            changes["tools"] = replace(source.toolbox, **self.toolbox.limits)
        return replace(source, **changes)

    # Rows by source

    def places(self, rows: Sequence[Row]) -> dict[str, list[int]]:
        """Where each source's rows are. A source with none is left out."""
        places: dict[str, list[int]] = {name: [] for name in self.sources}
        for place, row in enumerate(rows):
            name = row.get("source") if isinstance(row, dict) and "row" in row else None
            if not isinstance(name, str) or name not in places:
                raise UserError(
                    f'a row of a mixture is {{"source": NAME, "row": ROW}} with one of the names '
                    f"{', '.join(self.sources)}, and this is {row!r:.200}"
                )
            places[name].append(place)
        return {name: own for name, own in places.items() if own}

    def split(self, rows: Sequence[Row]) -> dict[str, list[Row]]:
        """Each source's rows, as that source knows them."""
        return {name: [rows[i]["row"] for i in own] for name, own in self.places(rows).items()}

    def map_rows(
        self, rows: Sequence[Row], work: Callable[[str, list[Row], list[int]], Sequence[T]]
    ) -> list[T]:
        """A result for each row. `work` gets a source's name, its rows, and their places."""
        results: dict[int, T] = {}
        for name, places in self.places(rows).items():
            with naming_source(name):
                own = work(name, [rows[place]["row"] for place in places], places)
            results.update(zip(places, own, strict=True))
        return [results[place] for place in range(len(rows))]

    def weights_for(self, train: Sequence[Row]) -> dict[str, float]:
        """The weight of each source that is trained on. By default, its number of rows."""
        counts = {name: len(own) for name, own in self.places(train).items()}
        weights = {name: x for name, x in (self.weights or counts).items() if x}
        if empty := [name for name in weights if name not in counts]:
            raise UserError(
                f"the source {empty[0]} has no train rows: give it some, or a weight of 0"
            )
        return weights

    # What a task does

    @property
    def interaction(self) -> str:
        return "mixture"

    @property
    def is_multi_turn(self) -> bool:
        return any(source.is_multi_turn for source in self.sources.values())

    @property
    def name(self) -> str:
        return super().name if self.source or self.files else f"{in_memory.PREFIX}mixture"

    @property
    def code(self) -> tuple:
        return tuple((name, x.correct_reward, x.code) for name, x in self.sources.items())

    @property
    def code_specs(self) -> list[str]:
        return [*dict.fromkeys(spec for x in self.sources.values() for spec in x.code_specs)]

    @property
    def reward_names(self) -> list[str]:
        """Those of the sources, if they all have the same."""
        first, *others = (source.reward_names for source in self.sources.values())
        return first if all(names == first for names in others) else []

    @property
    def columns(self) -> Columns:
        """Of a file whose rows each name their source, beside that source's own columns."""
        return Columns((), parse=self._parse)

    def _parse(self, row: Row) -> Row:
        name = self.source_named_by(row)
        own = {key: value for key, value in row.items() if key != "source"}
        return tagged(name, [self.sources[name].columns.row(f"source {name}", own)])[0]

    def source_named_by(self, row: Any) -> str:
        name = row.get("source") if isinstance(row, dict) else None
        if not isinstance(name, str) or name not in self.sources:
            raise ValueError(f"a mixture needs the row's `source`: {' or '.join(self.sources)}")
        return name

    def prompts(self, rows: Sequence[Row]) -> list[str]:
        return self.map_rows(rows, lambda name, own, _: self.sources[name].prompts(own))

    def right_answers(self, row: Row) -> list[str]:
        with naming_source(row["source"]):
            return self.sources[row["source"]].right_answers(row["row"])

    def solutions(self, rows: Sequence[Row], rng: Any = None) -> list[str]:
        return self.map_rows(rows, lambda name, own, _: self.sources[name].solutions(own, rng))

    def check_solutions(self, rows: Sequence[Row]) -> None:
        trained = self.weights_for(rows)
        for name, own in self.split(rows).items():
            if name in trained and not self.sources[name].is_multi_turn:
                with naming_source(name):
                    self.sources[name].check_solutions(own)

    def variants_of(self, row: Row) -> list[Row]:
        with naming_source(row["source"]):
            return _variants(self.sources, row)

    def assess(self, rows: Sequence[Row], completions: Sequence[Sample | str]) -> Scores:
        """Each source's rewards see only its rows. What they log goes with each sample."""
        size = len(completions) // len(rows)

        def assess_source(name: str, own: list[Row], places: list[int]) -> list[Scores]:
            texts = [x for place in places for x in completions[place * size : (place + 1) * size]]
            scores = self.sources[name].assess(own, texts)
            return [_scores_of_row(scores, index, size) for index in range(len(own))]

        by_row = self.map_rows(rows, assess_source)
        return Scores(
            torch.cat([x.rewards for x in by_row]),
            torch.cat([x.correct for x in by_row]),
            parts=[part for x in by_row for part in x.parts],
            logged=plain_rows([logged for x in by_row for logged in x.logged]),
        )

    def tell_reward_the_step(self, finished: int, total: int) -> None:
        for source in self.sources.values():
            source.tell_reward_the_step(finished, total)

    def close(self) -> None:
        for source in self.sources.values():
            source.close()


def _scores_of_row(scores: Scores, index: int, size: int) -> Scores:
    own = range(index * size, (index + 1) * size)
    extras = [{k: column[i] for k, column in scores.extras.items() if i < len(column)} for i in own]
    return Scores(
        scores.rewards[index : index + 1],
        scores.correct[index : index + 1],
        parts=scores.parts[own.start : own.stop],
        logged=[{"metrics": scores.metrics, "extra": extra} for extra in extras],
    )


def over_files(task: Task, data: object) -> Task:
    """If `data` is several files, a mixture of the task on each. Else the task as it is."""
    if isinstance(task, Mixture) or not (files := named_files(data)):
        return task
    kept = ("source", "options", "date", "adds_bos", "spell_answers", "reward_calls")
    mixed = mixture(dict.fromkeys(files, task))
    as_defined = mixed.code if task.is_as_defined else ()
    return replace(mixed, files=files, as_defined=as_defined, **{x: getattr(task, x) for x in kept})


def data_to_inherit(task: Task, recorded: str | None) -> str | None:
    """Of the data that a checkpoint records, a mixture takes only that of its own sources."""
    if not isinstance(task, Mixture):
        return recorded
    files = {name: x for name, x in (named_files(recorded) or {}).items() if name in task.sources}
    return as_text(files) if files else None


def with_weights(task: Task, weights: Sequence[float] | None) -> Task:
    """The task under --data_weights."""
    if not weights:
        return task
    if not isinstance(task, Mixture):
        raise UserError("--data_weights needs several files in --data, or a --task that is mixed")
    if len(weights) != len(task.sources):
        raise UserError(
            f"--data_weights needs {len(task.sources)} numbers, for {', '.join(task.sources)}"
        )
    return replace(task, weights=dict(zip(task.sources, weights, strict=True)))
