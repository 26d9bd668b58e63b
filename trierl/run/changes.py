"""What a resume finds changed since its run began: flags, code or data."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any

from trierl.calls.code_files import spec_file
from trierl.config import TrainConfig
from trierl.core.errors import UserError, warn
from trierl.data.files import SPLITS
from trierl.engine.precision import is_before_ampere
from trierl.model.loading import choose_device
from trierl.tasks.splits import Splits
from trierl.tasks.task import Task


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def describe_work(script: str, task: Task, splits: Splits) -> dict[str, Any]:
    """For run.json. Only the user's own files are hashed: an upgrade may change bundled ones."""
    files = [Path(task.name), *filter(None, map(spec_file, task.code_specs))]
    own = [file for file in files if file.suffix == ".py" and file.is_file()]
    return {
        "task": task.name,
        "script": script,
        "code_hashes": {str(file): _digest(file.read_bytes()) for file in own},
        "data_hash": splits.hash,
        "splits": _describe_splits(splits),
    }


def _describe_splits(splits: Splits) -> dict[str, dict[str, Any]]:
    rows = {name: getattr(splits, name) for name in SPLITS}
    return {
        name: {"rows": len(own), "hash": _digest(json.dumps(own, sort_keys=True).encode())}
        for name, own in rows.items()
    }


def check_same_work(
    config: TrainConfig, record: dict[str, Any], task: Task, splits: Splits
) -> None:
    """`record` is the run's run.json."""
    if record.get("task") != task.name:
        raise UserError(
            f"--resume: {config.output_dir} ran the task {record.get('task')}, not {task.name}"
        )
    if record.get("data_hash") == splits.hash:
        return
    given = {"data": splits.source, "split_seed": config.split_seed}
    changes = []
    for flag, new in given.items():
        old = record["flags"].get(flag)
        if old != new:
            changes.append(f"--{flag} was {old}, and is {new}")
    for name, now in _describe_splits(splits).items():
        then = record["splits"].get(name, now)
        if then["rows"] != now["rows"]:
            changes.append(f"{name} had {then['rows']:,} rows, and has {now['rows']:,}")
        elif then != now:
            changes.append(f"{name} has other rows")
    listed = f" ({'; '.join(changes)})" if changes else ""
    raise UserError(
        f"--resume: the rows or the split of {splits.source} differ from those {config.output_dir} "
        f"was trained on{listed}; restore them, or start a new run from that folder's model"
    )


def precision_to_resume(config: TrainConfig, record: dict[str, Any]) -> str:
    """The run's own, unless another is given, or it has moved to a GPU with no bf16."""
    recorded = record["flags"].get("precision", "auto")
    if config.precision not in ("auto", recorded):
        return config.precision
    has_moved = recorded == "bf16" and is_before_ampere(choose_device(config.device))
    return "fp16" if has_moved else recorded


def warn_of_changes(config: TrainConfig, record: dict[str, Any], work: dict[str, Any]) -> None:
    for flag, old in record["flags"].items():
        new = config.as_flags().get(flag)
        if new != old and flag not in ("resume", "overwrite", "output_dir", "check"):
            warn(f"--{flag} was {old}, and from here on is {new}")
    for name, source in work.get("sources", {}).items():
        old, new = record.get("sources", {}).get(name, source)["share"], source["share"]
        if not math.isclose(old, new):
            warn(f"the source {name} was {old:.1%} of training, and from here on is {new:.1%}")
    if record["script"] not in (None, work["script"]):
        warn(f"the run's script was {record['script']}, and from here on is {work['script']}")
    for file, digest in work["code_hashes"].items():
        if record["code_hashes"].get(file, digest) != digest:
            warn(f"{file} has been edited, and from here on the run uses it as it is now")
