"""What a resume finds changed since its run began: flags, code or data."""

import hashlib
import json
import math
import site
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trierl.calls.code_files import spec_file, spec_module
from trierl.config.inputs import ModelConfig
from trierl.config.rl import AlgorithmConfig, WorkerConfig
from trierl.config.training import LoRAConfig, OptimizerConfig, RunConfig, TrainConfig
from trierl.core import in_memory
from trierl.core.errors import UserError, warn
from trierl.core.image_store import image_file
from trierl.core.version import __version__
from trierl.data.files import SPLITS
from trierl.engine.precision import is_before_ampere
from trierl.model.devices import choose_device
from trierl.tasks.splits import Splits
from trierl.tasks.task import Task, bundled_tasks


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def hash_files(files: Iterable[str | Path]) -> dict[str, str]:
    """Of those that exist."""
    return {str(file): _digest(file.read_bytes()) for file in map(Path, files) if file.is_file()}


def _own_code_files(task: Task) -> list[Path]:
    """The user's task, reward and tool files, and the modules imported from their folders.

    Bundled and installed code is left out, as an upgrade may change it.
    """
    imported = _imported_files()
    named = [Path(task.name), *filter(None, map(spec_file, task.code_specs))]
    named = [file for file in named if file.suffix == ".py"]
    module_names = [name for name, _ in filter(None, map(spec_module, task.code_specs))]
    named += [imported[name] for name in module_names if name in imported]
    folders = {file.parent for file in named}
    return named + [file for file in imported.values() if not folders.isdisjoint(file.parents)]


def _imported_files() -> dict[str, Path]:
    """By module name, the files that are neither Python's, installed, nor trierl's own."""
    libraries = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    bundled = set(bundled_tasks().values())
    files = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")  # this loads no lazy module
        if not isinstance(file, str) or not file.endswith(".py") or file.startswith(libraries):
            continue
        if name.partition(".")[0] != "trierl" and Path(file) not in bundled:
            files[name] = Path(file)
    return files


def describe_work(script: str, task: Task, splits: Splits) -> dict[str, Any]:
    """For run.json."""
    return {
        "task": task.name,
        "script": script,
        "open_ended": any(source.open_ended for source in task.parts.values()),
        "code_hashes": hash_files(_own_code_files(task)),
        "data_hash": splits.hash,
        "splits": _describe_splits(splits),
        **({"images": _describe_images(splits)} if splits.images else {}),
    }


def _describe_images(splits: Splits) -> dict[str, Any]:
    return {"count": len(splits.images), "hash": _digest("".join(splits.images).encode())}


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
    images = _describe_images(splits)
    if record.get("images", images) != images:
        files = filter(None, map(image_file, splits.images))
        newest = max(files, key=lambda file: file.stat().st_mtime, default=None)
        changes.append("images have changed" + (f", and {newest} was saved last" if newest else ""))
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


def changed_flags(config: TrainConfig, recorded: dict[str, Any]) -> list[str]:
    """Those to which this resume gives another value."""
    flags = config.as_flags()
    changed = [flag for flag, old in recorded.items() if flags.get(flag) != old]
    return [flag for flag in changed if flag not in ("resume", "overwrite", "output_dir", "check")]


def warn_of_changes(config: TrainConfig, record: dict[str, Any], work: dict[str, Any]) -> None:
    for flag in changed_flags(config, record["flags"]):
        old, new = record["flags"][flag], config.as_flags().get(flag)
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


def scoring_may_differ(config: TrainConfig, record: dict[str, Any], task: Task) -> bool:
    """Could a model now get another dev score than it did before this resume?"""
    code = [task.name, *task.code_specs]
    if any(spec.startswith(in_memory.PREFIX) for spec in code):  # an object leaves no file to hash
        return True
    if record.get("versions", {}).get("trierl") != __version__:  # built-in rewards may differ
        return True
    if hash_files(record["code_hashes"]) != record["code_hashes"]:
        return True
    if record["script"] not in (None, config.script):
        return True
    return not _flags_that_keep_scores().issuperset(changed_flags(config, record["flags"]))


def _flags_that_keep_scores() -> set[str]:
    """Any other flag may change a score, such as one that a script has added."""
    groups = ModelConfig, LoRAConfig, OptimizerConfig, RunConfig, WorkerConfig, AlgorithmConfig
    flags = {flag for group in groups for flag in group.flag_names()}
    flags |= {"task", "data", "eval_data", "data_weights", "sft_model_path", "reward_workers"}
    return flags - {"eval_limit", "seed"}
