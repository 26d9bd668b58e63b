"""The most that a reader takes. Each is above real data, and keeps a wrong file's error quick."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trierl.core.errors import UserError, summarize

FILE_BYTES = 2**32
CONFIG_BYTES = 2**20
ROW_CHARACTERS = 2**24
NESTING = 100  # lists and objects inside each other, in one row
LINES_ABOVE_HEADER = 1000
TOO_DEEP = f"nested more than {NESTING} levels deep"
COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def check_file_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise UserError(
            f"{path}: larger than the limit of {limit >> 20:,} MB; check that it is the right "
            "file, or use a part of it"
        )


def read_bounded(path: Path, limit: int) -> bytes:
    """The file's bytes, decompressed. Their number may be known only once they are read."""
    chunks, size = [], 0
    try:
        check_file_size(path, path.stat().st_size, limit)
        with COMPRESSIONS.get(path.suffix.lower(), open)(path, "rb") as file:
            while chunk := file.read(2**24):
                chunks.append(chunk)
                check_file_size(path, size := size + len(chunk), limit)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or summarize(error)
        raise UserError(f"{path}: cannot read the file ({cause})") from error
    return b"".join(chunks)


def check_row(where: str, item: Any) -> None:
    """A level at a time, as recursion is what the limit on nesting protects."""
    level, characters = [item], 0
    for _ in range(NESTING + 1):
        inner: list[Any] = []
        for value in level:
            characters += len(value) if isinstance(value, str) else 1
            if isinstance(value, dict):
                inner += value.values()
            elif isinstance(value, list):
                inner += value
        if characters > ROW_CHARACTERS:
            raise UserError(f"{where}: longer than the limit of {ROW_CHARACTERS:,} characters")
        if not (level := inner):
            return
    raise UserError(f"{where}: {TOO_DEEP}")
