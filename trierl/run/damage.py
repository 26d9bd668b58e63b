"""Finding checkpoints that a crash, a bad disk or a half-finished copy has damaged."""

import json
import zipfile
import zlib
from functools import lru_cache
from itertools import count
from pathlib import Path

from safetensors import SafetensorError, safe_open

from trierl.core.errors import UserError, warn
from trierl.core.lineage import weights_checksum
from trierl.core.run_folder import ORIGIN_FILE, list_checkpoints, read_record

MODEL_FILES = ("tokenizer_config.json", ORIGIN_FILE)
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
# These vary with the model, but are the same in all the checkpoints of a run.
VARYING_FILES = ("tokenizer.json", "generation_config.json", "*.jinja")


def _is_whole(file: Path) -> bool:
    try:
        if file.suffix == ".json":
            json.loads(file.read_bytes())
        elif file.suffix == ".safetensors":
            safe_open(file, "pt")
        elif file.suffix == ".pt":
            return _has_right_checksums(file, file.stat().st_ctime_ns)
        elif file.suffix == ".jinja":  # any start of a template may be a template
            copies = file.parents[1].glob(f"checkpoint-*/{file.name}")
            return all(file.stat().st_size >= copy.stat().st_size for copy in copies)
        return True
    except (OSError, ValueError, RuntimeError, SafetensorError, zipfile.BadZipFile, zlib.error):
        return False


@lru_cache(maxsize=16)
def _has_right_checksums(archive: Path, changed_at: int) -> bool:
    with zipfile.ZipFile(archive) as opened:
        return opened.testzip() is None


def _has_its_weights(folder: Path) -> bool:
    """Without a recorded checksum, only weights that are not finite count as damaged."""
    checksum = read_record(folder / ORIGIN_FILE).get("weights_checksum")
    if checksum:
        return weights_checksum(folder) == checksum
    files = [safe_open(file, "pt") for file in folder.glob("*.safetensors")]
    return all(x.get_tensor(key).float().sum().isfinite() for x in files for key in x.keys())  # noqa: SIM118


def find_damage(folder: Path) -> str | None:
    """What is wrong with a checkpoint or with best/, if anything."""
    is_checkpoint = folder.name != "best"  # best/ has no state.pt, and may have another dtype
    peers = [folder, *list_checkpoints(folder.parent)] if is_checkpoint else [folder]
    names = {file.name for peer in peers for kind in VARYING_FILES for file in peer.glob(kind)}
    if any((folder / name).exists() for name in ADAPTER_FILES):
        names = (names - {"generation_config.json"}) | {*ADAPTER_FILES}
    else:
        # A run's checkpoints may be sharded differently. The checksum shows a missing shard.
        shards = {file.name for file in folder.glob("model-*.safetensors")}
        main_file = "model.safetensors.index.json" if shards else "model.safetensors"
        names |= {"config.json", main_file, *shards}
    if is_checkpoint:
        names.add("state.pt")
    for name in sorted([*names, *MODEL_FILES]):
        if not _is_whole(folder / name):
            return f"{folder / name} is {'damaged' if (folder / name).exists() else 'missing'}"
    return None if _has_its_weights(folder) else f"the weights in {folder} are damaged"


def newest_whole_checkpoint(run_dir: Path) -> Path | None:
    """None if the run has saved none. Starting again would replace its logs, so is never silent."""
    saved = list_checkpoints(run_dir)
    whole = next((folder for folder in reversed(saved) if not find_damage(folder)), None)
    if saved and not whole:
        raise UserError(
            f"--resume: {find_damage(saved[-1])}, and no earlier checkpoint is whole: restore it, "
            "or start a new run"
        )
    return whole


def set_damaged_aside(run_dir: Path) -> None:
    """Rename them, so that they neither count among the kept checkpoints nor are deleted."""
    saved, whole = list_checkpoints(run_dir), newest_whole_checkpoint(run_dir)
    newer = saved[saved.index(whole) + 1 :] if whole else []
    found = {folder: find_damage(folder) for folder in [*newer, *run_dir.glob("best")]}
    for folder in filter(found.get, found):
        then = f"going back to {whole}" if folder in newer else "later evaluations choose a new one"
        warn(f"{found[folder]}: {then}; the folder is kept as {_rename(folder, 'damaged')}")
    if newer and (run_dir / "final").exists():  # it may be the only copy of the newest weights
        warn(f"{run_dir / 'final'} is kept as {_rename(run_dir / 'final', 'earlier')}")


def _rename(folder: Path, prefix: str) -> str:
    paths = (folder.with_name(f"{prefix}-{folder.name}{'+' * n}") for n in count())
    return folder.rename(next(path for path in paths if not path.exists())).name
