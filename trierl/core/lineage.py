"""Recognising a saved model by its content, wherever it now lies."""

import zlib
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from trierl.core.errors import UserError
from trierl.core.run_folder import ORIGIN_FILE, locate_model, read_record


def weights_checksum(location: str | Path) -> str | None:
    """Of a folder's weight files, or of a raw file. None for a preset or a hub id."""
    path = Path(location)
    files = [path] if path.is_file() else sorted(path.glob("*.safetensors"))
    return "".join(_checksum(file, *_version_of(file)) for file in files) or None


def _version_of(file: Path) -> tuple[int, ...]:
    about = file.stat()
    return about.st_ino, about.st_size, about.st_ctime_ns


@lru_cache(maxsize=256)
def _checksum(file: Path, *version: int) -> str:
    value = 0
    with file.open("rb") as stream:
        while chunk := stream.read(2**24):
            value = zlib.crc32(chunk, value)
    return f"{value:08x}"


def find_model(source: str, checksum: str | None, near: Path) -> str:
    """`source` if it still has these weights, or else a model of a nearby run that has them.

    `near` is the run, or the model, that was trained from it.
    """
    if checksum is None:
        return source
    with suppress(UserError):  # it is gone
        if weights_checksum(locate_model(source)) == checksum:
            return source
    for folder in [*Path(source).parents[:2], *near.resolve().parents[:3]]:
        records = [*folder.glob(f"*/{ORIGIN_FILE}"), *folder.glob(f"*/*/{ORIGIN_FILE}")]
        for record in records if folder != folder.parent else []:
            with suppress(UserError, OSError):
                claimed = read_record(record).get("weights_checksum")
                if claimed == checksum == weights_checksum(record.parent):
                    return str(record.parent)
    raise UserError(
        f"{source} is no longer the model that {near} was trained from: it has been overwritten or "
        "moved. Put that model back, or for a resume give its new place with the same flag"
    )
