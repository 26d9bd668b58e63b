"""Bringing what an earlier release stored up to today's format, in memory, as it is opened.

To change what is stored, or what it means: raise FORMAT_VERSION, write a function that edits a
record in place, and list it in MIGRATIONS under the new number. Where a stored run must go on
behaving as it did, record a setting that says so. docs/runs.md has the steps.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch

FORMAT_VERSION = 3
NEVER = 10**9  # as a number of steps

Record = dict[str, Any]
Migration = Callable[[Record], None]


def migrate(kind: str, record: Record) -> Record:
    """Edit the record into today's format, and return it. `kind` is a key of MIGRATIONS."""
    stored_version = record.get("format_version", 1)
    for version, steps in MIGRATIONS[kind].items():
        if stored_version < version:
            for step in steps:
                step(record)
    record["format_version"] = FORMAT_VERSION
    return record


# run.json


def _imply_flags(**values: Any) -> Migration:
    """For new flags: the values under which a run does what it did before they existed.

    They are kept apart from the run's own flags, as its script need not have them all.
    """

    def imply(run: Record) -> None:
        run["implied_flags"] = {**values, **run.get("implied_flags", {})}

    return imply


def _add_work_description(run: Record) -> None:
    """Format 1 did not always have these, so a resume cannot tell whether they have changed."""
    run.setdefault("script", None)
    run.setdefault("code_hashes", {})
    run.setdefault("splits", {})


def _resolve_precision(run: Record) -> None:
    """`auto` was recorded as given. It meant bf16 on a GPU that has it, and otherwise fp32."""
    flags = run.get("flags", {})
    if flags.get("precision") != "auto":
        return
    kind = flags.get("device", "auto").partition(":")[0]
    is_on_gpu = kind in ("auto", "cuda") and torch.cuda.is_available()
    has_bf16 = is_on_gpu and torch.cuda.get_device_capability() >= (8, 0)
    flags["precision"] = "bf16" if has_bf16 else "fp32"


def _drop_unset_reader_flag(run: Record) -> None:
    """Reader 1 was recorded as null. A resume takes the reader from its checkpoint instead."""
    flags = run.get("flags", {})
    if flags.get("reader_version") is None:
        flags.pop("reader_version", None)


def _drop_unsandboxed_flag(run: Record) -> None:
    """There is now a sandbox on every machine."""
    run.get("flags", {}).pop("allow_unsandboxed", None)


# trierl.json


def _move_dev_accuracy(origin: Record) -> None:
    """It was the only dev score in format 1, and a copy of one of the `dev_scores` in format 2."""
    accuracy = origin.pop("dev_accuracy", None)
    if accuracy is not None and not origin.get("dev_scores"):
        origin["dev_scores"] = {"accuracy": accuracy}


def _record_no_bos(origin: Record) -> None:
    """Format 1 never put a BOS token before a prompt."""
    if origin.get("adds_bos") is None:
        origin["adds_bos"] = False


def _record_first_reader(origin: Record) -> None:
    """A custom task that names no version of the data reader used the first."""
    options = origin.get("task_options") or {}
    if is_of_custom_task(options):
        options.setdefault("reader_version", 1)


def _forget_default_workers(origin: Record) -> None:
    """256 was recorded whether or not anyone chose it, and ran plain tools at once."""
    limits = origin.get("tool_limits") or {}
    if limits.get("tool_workers") == 256:
        limits["tool_workers"] = None


def is_of_custom_task(options: Mapping[str, Any]) -> bool:
    return {"prompt_column", "answer_column", "prompt_template"} <= options.keys()


# state.pt


def _add_saved_parts(state: Record) -> None:
    state.setdefault("saved", {})


def _name_sampling_settings(state: Record) -> None:
    """A collector's settings were a list, from which some were left out at their defaults."""
    for part in state["saved"].values():
        if not (isinstance(part, dict) and part.keys() == {"settings", "in_flight"}):
            continue
        values, options = json.loads(part["settings"])
        seed, batch_size, group_size, max_new_tokens, temperature, top_k, *rest = values
        # The rest is [top_p], [tool limits] and [source limits, source weights], each optional.
        top_p = rest.pop(0) if rest and isinstance(rest[0], int | float) else 1.0
        tool_limits = rest.pop(0) if len(rest) in (1, 3) else None
        if tool_limits:
            tool_limits.pop("tool_workers", None)
        source_limits, source_weights = rest or (None, None)
        if is_of_custom_task(options):
            options = {"chat_template_kwargs": "", "reader_version": 1, **options}
        settings = {
            "seed": seed,
            "batch_size": batch_size,
            "num_samples_per_prompt": group_size,
            "max_new_tokens": max_new_tokens,
            "temperature": temperature,
            "top_k": top_k or 0,
            "top_p": top_p,
            "tool_limits": tool_limits,
            "source_limits": source_limits,
            "source_weights": source_weights,
            "task_options": options,
        }
        part["settings"] = json.dumps(settings)


# For each kind of record: the steps that a record needs if its format is below the number.
# Format 2 gained keys without a new number, so one set of steps takes both 1 and 2 to 3.
MIGRATIONS: dict[str, dict[int, list[Migration]]] = {
    "run": {
        3: [
            _imply_flags(
                keep_vision=False, continue_adapter=False, best_metric="accuracy", stage_share=1.0
            ),
            _imply_flags(bootstrap=True),
            _imply_flags(explore_steps=NEVER, full_kl_steps=NEVER),
            _add_work_description,
            _resolve_precision,
            _drop_unset_reader_flag,
            _drop_unsandboxed_flag,
        ],
    },
    "origin": {
        3: [_move_dev_accuracy, _record_no_bos, _record_first_reader, _forget_default_workers]
    },
    "state": {3: [_add_saved_parts, _name_sampling_settings]},
}
