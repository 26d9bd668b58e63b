"""The one form in which a task holds a reward, whichever way its function was written."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from trierl.calls.batch import IN_TURN, Calls, Job, Outcomes
from trierl.calls.processes import own_cores
from trierl.calls.time_limit import Stopped
from trierl.core.batch import Sample
from trierl.core.errors import UserError, warn
from trierl.core.image_store import without_marks
from trierl.data.files import Row
from trierl.data.shapes import Shape
from trierl.data.values import as_in_file, without_untrimmed
from trierl.rewards.attempt import Attempt
from trierl.rewards.built_in import BuiltIn
from trierl.rewards.placement import Placement
from trierl.rewards.scores import fault, is_async, raised, reward_or_nan

# This many calls in a row with no answer end the run. They must span several rows, or a run would
# stop at the same bad row after every resume.
MOST_STOPPED_CALLS, MOST_STOPPED_ROWS = 16, 5


@dataclass(frozen=True)
class Request:
    """The samples to score. `rows` has each completion's own row."""

    rows: Sequence[Row]
    completions: Sequence[Sample | str]
    progress: tuple[int, int] = (0, 0)  # the steps finished, and in all

    def part(self, places: Sequence[int]) -> "Request":
        rows = [self.rows[place] for place in places]
        completions = [self.completions[place] for place in places]
        return Request(rows, completions, self.progress)


@dataclass
class Verdicts:
    """What one reward says of a request. Its lists have an entry for each completion."""

    values: list[float]  # NaN where it does not apply, gave None, or was stopped
    is_stopped: list[bool]
    logged: dict[str, list[float]] = field(default_factory=dict)  # any number for each name
    extras: dict[str, list[Any]] = field(default_factory=dict)

    def fill(self, places: Sequence[int], answer: dict[str, Any]) -> None:
        """Take in one call's answer about the completions at `places`."""
        for place, value in zip(places, answer["values"], strict=True):
            self.values[place] = value
        for name, values in answer.get("logged", {}).items():
            self.logged.setdefault(name, []).extend(values)
        for name, values in answer.get("extras", {}).items():
            column = self.extras.setdefault(name, [None] * len(self.values))
            for place, value in zip(places, values, strict=False):
                column[place] = value


@dataclass(kw_only=True)
class Reward:
    """A reward whose function is f(row, completion). The other kinds change how it is asked."""

    name: str
    function: Callable[..., Any]
    weight: float = 1.0
    applies_to: Callable[[Row], bool] | None = None  # it is not called on other rows

    def __post_init__(self) -> None:
        self._stopped_rows: list[Row] = []  # one for each call since the last that answered
        self._has_warned = False
        self._placement: Placement | None = None

    def score(self, request: Request, calls: Calls) -> Verdicts:
        rows = request.rows
        verdicts = Verdicts([math.nan] * len(rows), [False] * len(rows))
        own = [i for i, row in enumerate(rows) if not self.applies_to or self.applies_to(row)]
        if not own:
            return verdicts
        parts = self._split(own, rows, calls)
        jobs = [self._job(request.part(part)) for part in parts]
        with closing(self._run(jobs, request, calls)) as answers:
            for part, answer in zip(parts, answers, strict=True):
                if isinstance(answer, Stopped):
                    self._count_stopped(rows[part[0]], answer)
                    for place in part:
                        verdicts.is_stopped[place] = True
                else:
                    self._stopped_rows.clear()
                    verdicts.fill(part, answer)
        return verdicts

    def close(self) -> None:
        """End any processes that it keeps. They start again if it is used again."""

    def _split(self, places: list[int], rows: Sequence[Row], calls: Calls) -> list[list[int]]:
        """The places of each call's completions."""
        return [[place] for place in places]

    def _job(self, request: Request) -> Job:
        row, text = self._row(request.rows[0]), self._text(request.completions[0])
        return Job(
            call=partial(self.function, row, text),
            check=lambda result: {"values": [reward_or_nan(self.function, row, result)]},
            explain=lambda error: raised(self.function, row, error, text),
        )

    def _row(self, row: Row) -> Row:
        return without_untrimmed(row)

    def _text(self, completion: Sample | str) -> str:
        return completion if isinstance(completion, str) else completion.text

    def _run(self, jobs: Sequence[Job], request: Request, calls: Calls) -> Outcomes:
        if calls.are_in_turn or is_async(self.function):
            return calls.run(jobs, "caller")
        if self._placement is None or self._placement.calls != calls:
            self._placement = Placement(self.name, self.function, calls)
        if self._needs_this_process(request):
            self._placement.keep_in_this_process()
        return self._placement.run(jobs)

    def _needs_this_process(self, request: Request) -> bool:
        return False

    def _count_stopped(self, row: Row, why: Stopped) -> None:
        streak = self._stopped_rows
        streak.append(row)
        advice = "mend it, or raise --reward_timeout"
        if len(streak) >= MOST_STOPPED_CALLS and len({*map(repr, streak)}) >= MOST_STOPPED_ROWS:
            count = len(streak)
            streak.clear()
            raise self._fault(row, f"{why}, and {count} calls in a row have failed: {advice}")
        outcome = f"Such samples go unscored: see failed_share/{self.name} in the metrics"
        if not self._has_warned:
            self._has_warned = True
            warn(f"{self._fault(row, str(why))}. {outcome}")

    def _fault(self, row: Row, problem: str) -> UserError:
        return fault(self.function, without_untrimmed(row), problem)


@dataclass(kw_only=True)
class BuiltInReward(Reward):
    """A rule of built_in.py, which compares a completion with the row's answers or criterion."""

    rule: BuiltIn

    @classmethod
    def of(cls, name: str, rule: BuiltIn, shape: Shape) -> "BuiltInReward":
        def function(row: Row, completion: str, is_cut_off: bool = False) -> float:
            answers = shape.answers(row) if rule.needs_answer or rule.reads_answers else []
            question = _question(shape, row) if rule.reads_question else ""
            attempt = Attempt(completion, question, is_cut_off, answers)
            if rule.criterion:
                return float(rule.matches(attempt, rule.criterion.read(row)))
            return float(any(rule.matches(attempt, answer) for answer in answers or [""]))

        function.__name__ = name
        return cls(name=name, function=function, rule=rule)

    def score(self, request: Request, calls: Calls) -> Verdicts:
        if self.rule.set_time_limit:
            self.rule.set_time_limit(calls.timeout)
        return super().score(request, calls)

    def close(self) -> None:
        if self.rule.close:
            self.rule.close()

    def _job(self, request: Request) -> Job:
        sample = request.completions[0]
        is_cut_off = isinstance(sample, Sample) and sample.stop_reason == "length"
        call = partial(self.function, self._row(request.rows[0]), self._text(sample), is_cut_off)
        return super()._job(request)._replace(call=call)

    def _row(self, row: Row) -> Row:
        """A criterion may be code, whose indentation a table's trimmed cells have lost."""
        return as_in_file(row) if self.rule.criterion else super()._row(row)

    def _text(self, completion: Sample | str) -> str:
        """A rule is shown that a completion began inside the prompt's <think>."""
        return completion if isinstance(completion, str) else completion.as_written()

    def _run(self, jobs: Sequence[Job], request: Request, calls: Calls) -> Outcomes:
        if self.rule.close:  # it waits for processes of its own, which have their own time limit
            workers = calls.workers if calls.workers > 1 else own_cores()
            return Calls(workers).run(jobs, "threads")
        if calls.are_in_turn or not self.rule.may_hang:
            return IN_TURN.run(jobs, "caller")
        return calls.run(jobs, "forks" if calls.can_fork else "threads")


def _question(shape: Shape, row: Row) -> str:
    """What the user asks last, with any template around it, and without images' marks."""
    prompt = shape.prompt_as_read(row)
    if not isinstance(prompt, str):
        prompt = next((x["content"] for x in reversed(prompt) if x["role"] == "user"), "")
    return without_marks(prompt, " ")
