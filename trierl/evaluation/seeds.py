"""Runs that differ only in --seed: finding them, and their means over seeds and rows."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from trierl.core.errors import UserError
from trierl.core.lineage import find_model
from trierl.core.run_folder import RUN_FILE, locate_model, read_origin, read_record, run_folder_of
from trierl.core.stats import mean_interval, widen_for_seeds, wilson_interval
from trierl.evaluation.items import Item, Result

# These do not change what a run learns, or are covered by its start and its data's hash.
INCIDENTAL_FLAGS = {
    *("seed", "output_dir", "resume", "overwrite", "save_path", "save_interval"),
    *("keep_checkpoints", "report_to", "wandb_project", "wandb_run_name", "log_samples"),
    *("device", "token_budget", "kernels", "cuda_graphs"),
    *("sft_model_path", "model_name", "data", "eval_data"),
}
WORK = ("script", "task", "data_hash")  # in run.json
MEASURES: dict[str, Callable[[Item], float | None]] = {
    "accuracy": lambda item: item.correct,
    "sampled_accuracy": lambda item: fmean(item.sampled_correct) if item.sampled else None,
    "pass": lambda item: any(item.sampled_correct) if len(item.sampled) > 1 else None,
    "reward": lambda item: item.reward,
}


def _recipe(source: str) -> tuple[list[Any], list[int]]:
    """How a model was made, and with which seeds: in its own run, and in those before it."""
    location, run = Path(locate_model(source)), run_folder_of(source)
    if run is None:
        return [str(location.resolve()) if location.exists() else source], []
    record, checksum = read_record(run / RUN_FILE), read_origin(source).start_checksum
    flags = record.get("flags", {})
    start = str(flags.get("sft_model_path") or flags.get("model_name"))
    earlier: tuple[list[Any], list[int]] = [checksum or start], []
    with suppress(UserError):  # the start is gone
        if checksum and run_folder_of(found := find_model(start, checksum, run)) not in (None, run):
            earlier = _recipe(found)
    settings = {flag: x for flag, x in flags.items() if flag not in INCIDENTAL_FLAGS}
    own = [location.name, settings, *map(record.get, WORK)]
    return [own, *earlier[0]], [flags.get("seed"), *earlier[1]]


def _group(results: Sequence[Result]) -> list[list[Result]]:
    """In the order of their first members. A copy of a run is not another seed."""
    groups: dict[str, dict[tuple[int, ...], Result]] = {}
    for result in results:
        recipe, seeds = _recipe(result[0])
        groups.setdefault(json.dumps(recipe, sort_keys=True), {}).setdefault(tuple(seeds), result)
    return [list(group.values()) for group in groups.values()]


def _means(group: list[Result], measure: str) -> tuple[list[float], list[float]] | None:
    """Each seed's mean over rows, and each row's mean over seeds. None if a score is missing."""
    table: list[Any] = [list(map(MEASURES[measure], items)) for _, _, items in group]
    if any(None in scores for scores in table):
        return None
    return list(map(fmean, table)), list(map(fmean, zip(*table, strict=True)))


def _figures(group: list[Result], baseline: list[Result], measure: str) -> dict[str, Any] | None:
    if (means := _means(group, measure)) is None:
        return None
    by_seed, by_row = means
    mean, over_rows = mean_interval(by_row)
    interval = widen_for_seeds(mean, over_rows, by_seed)
    if measure != "reward":
        low, high = widen_for_seeds(mean, wilson_interval(mean, len(by_row)), by_seed) or (0, 1)
        interval = max(0.0, low), min(1.0, high)
    found = {"mean": mean, "ci95": interval, "stdev": stdev(by_seed), "by_seed": by_seed}
    if group is not baseline and (before := _means(baseline, measure)):
        change, over_rows = mean_interval([x - y for x, y in zip(by_row, before[1], strict=True)])
        interval = widen_for_seeds(change, over_rows, by_seed, before[0])
        found |= {"difference": change, "difference_ci95": interval}
    return found


def across_seeds(results: Sequence[Result]) -> list[dict[str, Any]]:
    """The figures of each recipe with several seeds, compared with the first result's recipe."""
    groups = _group(results) if len(results) > 1 else []
    return [
        {
            "runs": [name for name, _, _ in group],
            **{x: found for x in MEASURES if (found := _figures(group, groups[0], x))},
        }
        for group in groups
        if len(group) > 1
    ]
