"""A run's logs, read back. The run may be finished, under way or killed."""

import json
import math
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import BaseModel, FiniteFloat

from trierl.chat.messages import transcript
from trierl.core.errors import UserError
from trierl.core.run_folder import RUN_FILE, read_record

Curve = list[tuple[float, float]]  # (step, value)
BY_SOURCE = "/source/"  # as in train/reward/source/maths
MOST_EARLY_STEPS, FEWEST_LATE_STEPS, MOST_LATE_STEPS = 10, 20, 50


class LoggedSample(BaseModel):
    """A line of samples.jsonl. Earlier releases wrote only some of the optional keys."""

    step: int
    prompt: str
    completion: str
    reward: FiniteFloat | None
    stop_reason: str = "stop"
    correct: bool | None = None
    solution: str | None = None
    advantage: float | None = None
    parts: dict[str, float | None] = {}
    messages: list[dict[str, Any]] = []
    group: int | None = None
    source: str | None = None

    @property
    def entries(self) -> list[str]:
        """The completion, or with tools each entry of the whole conversation."""
        return transcript(self.messages) if self.messages else [self.completion]


@dataclass
class Group:
    """The samples of one prompt in one step."""

    step: int
    prompt: str
    source: str | None
    samples: list[LoggedSample] = field(default_factory=list)

    @property
    def solution(self) -> str | None:
        return self.samples[0].solution

    @property
    def rewards(self) -> list[float]:
        """Of the samples that were scored."""
        return [sample.reward for sample in self.samples if sample.reward is not None]

    @property
    def has_advantages(self) -> bool:
        """Did the script log those that it trained on?"""
        return "advantage" in self.samples[0].model_fields_set


@dataclass(frozen=True)
class RunLogs:
    """The curves of a run or of one of its sources, and the groups of its first and last steps."""

    folder: Path
    record: dict[str, Any]  # run.json
    curves: dict[str, Curve]
    early_steps: range
    late_steps: range
    groups: list[Group]
    damaged_lines: int
    source: str | None = None

    @property
    def steps(self) -> int:
        return self.late_steps.stop - 1

    @property
    def flags(self) -> dict[str, Any]:
        return self.record.get("flags", {})

    @property
    def early_groups(self) -> list[Group]:
        return [group for group in self.groups if group.step in self.early_steps]

    @property
    def late_groups(self) -> list[Group]:
        return [group for group in self.groups if group.step in self.late_steps]

    def values(self, metric: str, steps: range) -> list[float]:
        return [value for step, value in self.curves.get(metric, []) if int(step) in steps]

    def late_mean(self, metric: str) -> float | None:
        values = self.values(metric, self.late_steps)
        return fmean(values) if values else None

    @property
    def sources(self) -> list[str]:
        """The names of a mixture's sources. None for one source's own logs."""
        named = {name.partition(BY_SOURCE)[2] for name in self.curves}
        named |= {group.source or "" for group in self.groups}
        return [] if self.source else sorted(named - {""})

    def of_source(self, source: str) -> "RunLogs":
        """That source's groups, and its metrics under their plain names."""
        suffix = BY_SOURCE + source
        curves = {k.removesuffix(suffix): x for k, x in self.curves.items() if k.endswith(suffix)}
        groups = [group for group in self.groups if group.source == source]
        return replace(self, curves=curves, groups=groups, source=source)

    def each_source(self) -> list["RunLogs"]:
        """A mixture's logs by source, or else just these."""
        return [self.of_source(source) for source in self.sources] or [self]


def find_run(name: str) -> Path:
    """The run folder that `name` is, or that holds it, as for RUN/best."""
    path = Path(name).expanduser()
    if not path.exists():
        raise UserError(f"{name}: no such folder")
    for folder in (path, path.parent):
        if (folder / RUN_FILE).is_file():
            return folder
    inside = [str(file.parent) for file in sorted(path.glob(f"*/{RUN_FILE}"))]
    advice = f"; it holds {', '.join(inside[:5])}" if inside else ""
    raise UserError(f"{name}: not a run folder (no {RUN_FILE}){advice}")


def read_logs(folder: Path, more_steps: Sequence[int] = ()) -> RunLogs:
    """Of the samples, only those of the first steps, the last steps and `more_steps` are kept."""
    record = read_record(folder / RUN_FILE)
    curves, damaged_metrics = read_curves(folder)
    steps = int(max((step for curve in curves.values() for step, _ in curve), default=0))
    # Few early steps, as a model may change fast. More late ones, for a steady mean.
    early = min(MOST_EARLY_STEPS, max(1, steps // 2))
    late = min(max(FEWEST_LATE_STEPS, steps // 4), MOST_LATE_STEPS, (steps + 1) // 2)
    early_steps, late_steps = range(1, early + 1), range(steps - late + 1, steps + 1)
    wanted = {*early_steps, *late_steps, *more_steps}
    groups, damaged_samples = _read_groups(folder / "samples.jsonl", wanted)
    damaged = damaged_metrics + damaged_samples
    return RunLogs(folder, record, curves, early_steps, late_steps, groups, damaged)


def read_curves(folder: Path) -> tuple[dict[str, Curve], int]:
    """Each metric by step, and the number of damaged lines. A last line may just be unfinished."""
    curves: dict[str, Curve] = {}
    path, damaged = folder / "metrics.jsonl", 0
    for line in path.read_bytes().splitlines(keepends=True) if path.is_file() else []:
        try:
            record = json.loads(line)
            step = int(record.pop("step"))
        except (ValueError, KeyError, TypeError, AttributeError):
            damaged += line.endswith(b"\n") and not line.isspace()
            continue
        for name, value in record.items():
            if isinstance(value, int | float) and math.isfinite(value):
                curves.setdefault(name, []).append((step, value))
    for start in [name for name in curves if name.startswith("dev/start_")]:
        name = start.replace("start_", "", 1)
        curves[name] = [(0, curves.pop(start)[0][1]), *curves.get(name, [])]
    return curves, damaged


def _read_groups(path: Path, steps: Container[int]) -> tuple[list[Group], int]:
    """The groups of these steps, and the number of damaged lines."""
    if not path.is_file():
        return [], 0
    groups: dict[tuple, Group] = {}
    damaged, unfinished_step = 0, None
    with path.open("rb") as file:
        for line in file:
            start = re.match(rb'\{"step": (\d+),', line)  # a long run's file is too big to parse
            if line.isspace() or (start and int(start[1]) not in steps):
                continue
            try:
                sample = LoggedSample.model_validate(json.loads(line))
            except ValueError:
                damaged += line.endswith(b"\n")
                if start and not line.endswith(b"\n"):  # its group lacks some samples
                    unfinished_step = int(start[1])
                continue
            if sample.step in steps:
                key = sample.step, sample.prompt, sample.source
                groups.setdefault((*key, sample.group), Group(*key)).samples.append(sample)
    return [group for group in groups.values() if group.step != unfinished_step], damaged
