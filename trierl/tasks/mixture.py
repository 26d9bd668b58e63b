"""A task made of other tasks, its sources. Its rows are {"source": NAME, "row": ROW}."""

import math
import numbers
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any

import torch

from trierl.calls.batch import IN_TURN
from trierl.core import in_memory
from trierl.core.batch import Sample
from trierl.core.errors import UserError
from trierl.data.file_lists import as_text, named_files
from trierl.data.files import Columns, Row
from trierl.rewards.scores import Scores
from trierl.tasks.sources import SourceLimits, naming_source, tagged
from trierl.tasks.task import Task
from trierl.tasks.tools import LIMITS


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
        task.check_can_be_mixed(name)


def _check_same(what: str, sources: Mapping[str, Task], value: Callable[..., Any]) -> None:
    first = next(iter(sources), "")
    for name, task in sources.items():
        if value(task) != value(sources[first]):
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


@dataclass(frozen=True, kw_only=True)
class Mixture(Task):
    """What `mixture` returns. It hands each row to the source that it came from."""

    sources: Mapping[str, Task] = field()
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
        return {name: [rows[i]["row"] for i in own] for name, own in self.places(rows).items()}

    def weights_for(self, train: Sequence[Row]) -> dict[str, float]:
        counts = {name: len(own) for name, own in self.places(train).items()}
        weights = {name: x for name, x in (self.weights or counts).items() if x}
        empty = [name for name in weights if name not in counts]
        if empty:
            raise UserError(
                f"the source {empty[0]} has no train rows: give it some, or a weight of 0"
            )
        return weights

    def read_row(self, item: Any, read: Callable[[Task, Any], Row]) -> Row:
        name = item.get("source") if isinstance(item, dict) else None
        if not isinstance(name, str) or name not in self.sources:
            raise ValueError(f"a mixture needs the row's `source`: {' or '.join(self.sources)}")
        own = {key: value for key, value in item.items() if key != "source"}
        return tagged(name, [read(self.sources[name], own)])[0]

    # Settings by source

    def files_of_sources(self, data: Any, eval_data: str | None) -> dict[str, Any]:
        if eval_data:
            raise UserError(
                "--eval_data is for one source: in a mixture, give a source a JSON file with its "
                "own train, dev and test rows"
            )
        files = named_files(data) or self.files
        if data and not (named_files(data) and files.keys() <= self.sources.keys()):
            raise UserError(
                f"--data {data}: the task is a mixture, and its sources "
                f"({', '.join(self.sources)}) have their own rows"
            )
        return {name: files.get(name) for name in self.sources}

    def check_can_be_mixed(self, name: str) -> None:
        raise UserError(f"the source {name} is a mixture: list its sources in the outer one")

    def with_weights(self, weights: Sequence[float]) -> "Mixture":
        if len(weights) != len(self.sources):
            raise UserError(
                f"--data_weights needs {len(self.sources)} numbers, for {', '.join(self.sources)}"
            )
        return replace(self, weights=dict(zip(self.sources, weights, strict=True)))

    def with_trained_limits(self, limits: Mapping[str, int]) -> "Mixture":
        return replace(self, trained_limits=limits)

    def trained_limit(self, name: str, highest: int) -> int:
        """A model that was trained on one file of this task has that limit for every file."""
        return self.trained_limits.get(name, 0) if self.trained_limits else highest

    def joined_limit(self, limits: Mapping[str, int]) -> int:
        return SourceLimits(limits)

    def data_to_inherit(self, recorded: str | None, is_same_task: bool) -> str | None:
        """Only the files of its own sources."""
        files = (named_files(recorded) or {}) if is_same_task else {}
        own = {name: file for name, file in files.items() if name in self.sources}
        return as_text(own) if own else None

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
        return self.read_row(row, lambda x, own: x.columns.row(f"source {row['source']}", own))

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
            scores = self.sources[name].assess(own, texts).with_logs_per_sample()
            return [_scores_of_row(scores, index, size) for index in range(len(own))]

        by_row = self.map_rows(rows, assess_source)
        return Scores(
            torch.cat([x.rewards for x in by_row]),
            torch.cat([x.correct for x in by_row]),
            parts=[part for x in by_row for part in x.parts],
            logged=[logged for x in by_row for logged in x.logged],
        )

    def tell_reward_the_step(self, finished: int, total: int) -> None:
        for source in self.sources.values():
            source.tell_reward_the_step(finished, total)

    def close(self) -> None:
        for source in self.sources.values():
            source.close()


def _scores_of_row(scores: Scores, index: int, size: int) -> Scores:
    row = slice(index, index + 1)
    own = slice(index * size, (index + 1) * size)
    parts, logged = scores.parts[own], scores.logged[own]
    return Scores(scores.rewards[row], scores.correct[row], parts=parts, logged=logged)


def repeated(task: Task, names: Collection[str]) -> Task:
    """A mixture with the task as each of these sources, unless it is a mixture already."""
    if not names or task.sources:
        return task
    return mixture(dict.fromkeys(names, task))


def over_files(task: Task, data: object) -> Task:
    """If `data` is several files, a mixture of the task on each. Else the task as it is."""
    files = named_files(data) or {}
    mixed: Any = repeated(task, files)
    if mixed is task:
        return task
    kept = ("source", "options", "date", "adds_bos", "spell_answers", "reward_calls")
    as_defined = mixed.code if task.is_as_defined else ()
    return replace(mixed, files=files, as_defined=as_defined, **{x: getattr(task, x) for x in kept})
