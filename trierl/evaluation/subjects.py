"""Which task and rows to evaluate on: what the flags say, else what the checkpoints recorded."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from trierl.config import EvalConfig
from trierl.config.evaluation import DefaultSplit
from trierl.core import in_memory
from trierl.core.errors import UserError, note, warn
from trierl.core.image_store import ImageError, add_image
from trierl.core.lineage import find_model
from trierl.core.local_paths import is_hidden, refuse_hidden
from trierl.core.run_folder import (
    RUN_FILE,
    Origin,
    locate_model,
    may_have_come_with,
    read_origin,
    read_record,
    run_folder_of,
)
from trierl.data.files import Row
from trierl.data.images import NAME
from trierl.data.values import fold
from trierl.rollouts.rollout import player_of
from trierl.tasks.loading import load_task
from trierl.tasks.mixture import over_files
from trierl.tasks.options import OPTION_FLAGS, configured, of_task
from trierl.tasks.reading import GENERATED
from trierl.tasks.splits import Splits, load_splits
from trierl.tasks.task import Task, bundled_tasks
from trierl.tasks.trained_rows import Seen, seen_by, unseen_rows

TRAINED_SHARE = 0.25  # of a file's rows, above which it counts as the one that was trained on


def _recorded(origins: Mapping[str, Origin], flag: str) -> Any:
    values = {getattr(origin, flag) for origin in origins.values()} - {None}
    if len(values) > 1:
        listed = " and ".join(sorted(f"--{flag} {value}" for value in values))
        raise UserError(f"the checkpoints were trained with {listed}; choose one with --{flag}")
    return next(iter(values), None)


def choose_task(requested: str | None, origins: Mapping[str, Origin], fallback: str) -> Task:
    if requested:
        return load_task(requested)
    trained = [origin for origin in origins.values() if origin.task]
    names = {origin.task for origin in trained}
    has_no_one_file = len(names) > 1 or any(map(is_hidden, names))
    if has_no_one_file and all(x.is_custom and x.data != GENERATED for x in trained):
        return load_task("custom")  # their options say all that the scripts do
    name = _recorded(origins, "task")
    refuse_hidden(task=name)
    if name is None:
        note(f"task: {fallback} (no --task was given or recorded)")
    elif name.startswith(in_memory.PREFIX):
        return load_task(name)  # which asks for it
    elif name not in bundled_tasks() and any(may_have_come_with(Path(name), s) for s in origins):
        raise UserError(
            f"the checkpoint names the task file {name!r}, which may have come with it: read "
            "that file, and pass it as --task to run it"
        )
    return load_task(name or fallback)


def task_to_score(config: EvalConfig, origins: Mapping[str, Origin], fallback: str) -> Task:
    is_custom = config.image or any(getattr(config, flag) is not None for flag in OPTION_FLAGS)
    task = choose_task(config.task, origins, "custom" if is_custom else fallback)
    same_task = of_task(origins, task)
    recorded = [origin.reward_timeout or 0 for origin in same_task.values()]
    if any(recorded) and not config.reward_timeout:  # or a reward that hung in training would here
        config = replace(config, reward_timeout=max(recorded))
    task = configured(task, config, origins, config.task_option)
    if config.ask is None and not config.completions:  # these bring their own rows
        task = over_files(task, config.data or _recorded(same_task, "data"))
    trained = [origin.source_limits or {} for origin in same_task.values()]
    names = dict.fromkeys(name for limits in trained for name in limits)
    return task.with_trained_limits({x: max(own.get(x, 0) for own in trained) for x in names})


def with_its_start(checkpoints: list[str]) -> list[str]:
    """A lone RL run, after the model that it started from, so that there is a before."""
    run = run_folder_of(checkpoints[0]) if len(checkpoints) == 1 else None
    flags = read_record(run / RUN_FILE).get("flags", {}) if run else {}
    start = flags.get("sft_model_path") or flags.get("model_name")
    if run and "sft_model_path" in flags and isinstance(start, str):
        start = find_model(start, read_origin(checkpoints[0]).start_checksum, run)
        with suppress(UserError):  # it is gone; without a checksum, find_model does not look
            locate_model(start)
            return [start, *checkpoints]
    return checkpoints


class ChosenRows(list[Row]):
    split: str
    seen_left_out = 0  # rows of the split that a checkpoint was trained on


def choose_rows(config: EvalConfig, task: Task, origins: Mapping[str, Origin]) -> ChosenRows:
    """The rows to score. No checkpoint was trained on them, unless --split is train or all."""
    same_task = of_task(origins, task)
    seed = _recorded(origins, "split_seed") if config.split_seed is None else config.split_seed
    data = config.data or task.data_to_inherit(_recorded(same_task, "data"), is_same_task=True)
    known = next((x.data_hash for x in same_task.values()), None)
    eval_data = getattr(config, "eval_data", None) or (
        None if config.data else _recorded(same_task, "eval_data")
    )
    refuse_hidden(data=data, eval_data=eval_data)
    splits = load_splits(task, data, seed or 0, eval_data=eval_data, known_hash=known)
    seen_by_each = {name: seen_by(task, origin, splits) for name, origin in origins.items()}
    seen = frozenset().union(*filter(None, seen_by_each.values()))
    split = str(config.split)
    is_open = isinstance(config.split, DefaultSplit) and config.data and not splits.has_own_split
    if is_open and not _is_training_file(task, splits, origins, seen):
        split = "all"
        note(f"scoring all of {config.data}, as no checkpoint was trained on it")
    whole: list[Row] = getattr(splits, split)
    if not whole:
        raise UserError(f"{splits.source}: the {split} split is empty; try --split all")

    is_held_out = config.split not in ("train", "all")
    unseen = whole if config.split == "train" else unseen_rows(task, whole, seen)
    count = len(whole) - len(unseen)
    if is_held_out and not unseen:
        raise UserError(
            f"the checkpoints were trained on all {count:,} {split} rows: try --split all"
        )
    if count:
        how = "they are left out" if is_held_out else "they are scored too"
        warn(f"the checkpoints were trained on {count:,} of these {len(whole):,} rows: {how}")
    for name in (name for name, own in seen_by_each.items() if own is None and split != "train"):
        warn(f"{name}'s training rows cannot be rebuilt, so it may have seen some of these rows")
    rows = ChosenRows((unseen if is_held_out else whole)[: config.limit])
    rows.split = split
    rows.seen_left_out = count if is_held_out else 0
    return rows


def _is_training_file(
    task: Task, splits: Splits, origins: Mapping[str, Origin], seen: Seen
) -> bool:
    """Known by its path or, as it may have been renamed, by its rows."""
    if any(origin.data == splits.source for origin in origins.values()):
        return True
    unseen_share = len(unseen_rows(task, splits.all, seen)) / len(splits.all)
    return unseen_share <= 1 - TRAINED_SHARE


def read_question(text: str, task: Task, images: Sequence[str] = ()) -> Row:
    """The row that --ask means: a JSON object, or the value of the task's only field.

    `images` are the files of --image.
    """
    item: Any = text
    with suppress(ValueError, RecursionError):
        parsed = json.loads(text)
        if isinstance(parsed, dict):
            item = parsed
    try:
        marks = [add_image(path) for path in images]
    except ImageError as error:
        raise UserError(f"--image: {error}") from error
    try:
        return task.read_row(item, partial(_question_for, marks=marks))
    except ValueError as error:
        raise UserError(f"--ask takes a JSON object here, as {error}") from error


def _question_for(task: Task, item: Any, marks: list[str]) -> Row:
    if isinstance(item, str) and task.tools and not player_of(task).has_prompts:
        example = '{"question": "..."}'
        raise UserError(f"--ask: an agent reads a whole row, so give its JSON, as in '{example}'")
    cells = _image_cells(task, marks)
    if isinstance(item, str) and task.shape:
        named = [name for name in task.shape.named_columns() if name not in cells]
        item = {(named or ["prompt"])[0]: item}
    fields = [name for name in task.fields if name not in cells]
    if isinstance(item, str) and len(fields) > 1:
        example = json.dumps(dict.fromkeys(fields, "..."))
        raise UserError(f"--ask: the task has several fields, so give JSON such as '{example}'")
    if cells:
        item = (dict.fromkeys(fields, item) if isinstance(item, str) else item) | cells
    # A question needs no answer: it then gets no verdict.
    columns = replace(task.columns, parse=task.shape.parse) if task.shape else task.columns
    row = columns.row("--ask", item)
    if marks and not task.tools:  # an environment or an agent may show them later
        prompts = player_of(task).prompts([row])
        if not all(mark in "".join(prompts) for mark in marks):
            raise UserError(
                f"--image: the prompt of the task {task.name} has no place for it; with --task "
                "custom, any question may have one"
            )
    return row


def _image_cells(task: Task, marks: list[str]) -> Row:
    """The images, in the columns that the task reads them from."""
    if not marks:
        return {}
    shape = task.shape
    known = shape.named_columns() if shape else task.fields
    chosen = shape.images.chosen if shape and shape.images else ()
    names = chosen or [name for name in known if NAME.fullmatch(fold(name))] or ["images"]
    if len(names) == len(marks) and not names[0].endswith("s"):
        return dict(zip(names, marks, strict=True))
    return {names[0]: marks}
