"""Small copies of the pictures in logged samples.

Logs hold only marks, and the store behind those is gone when the run ends.
"""

from collections.abc import Sequence
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import Any

from trierl.core.errors import UserError, summarize, warn
from trierl.core.image_store import is_stored, load_image
from trierl.core.images import MARK, mark_of
from trierl.rollouts.marks import marked_digests, shown_to_model
from trierl.run.checkpoints import atomic, recover

FOLDER = "sample_thumbnails"
LONGEST_SIDE = 320  # pixels
MOST_FILES = 4000
FIRST_FILES = 1000  # are never deleted, as `trierl inspect` shows early samples beside late ones
JPEG_START = b"\xff\xd8\xff"


def thumbnail_of(digest: str) -> bytes:
    """A stored image, as a small JPEG file."""
    image = load_image(digest)
    image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    file = BytesIO()
    image.save(file, "JPEG", quality=80, subsampling=0)
    return file.getvalue()


def find_thumbnail(run_dir: Path, digest: str) -> Path | None:
    """None if the run has not kept one."""
    if not MARK.fullmatch(mark_of(digest)):
        return None
    path = run_dir / FOLDER / f"{digest}.jpg"
    return path if path.is_file() else None


def read_thumbnail(run_dir: Path, digest: str) -> bytes | None:
    path = find_thumbnail(run_dir, digest)
    try:
        content = path.read_bytes() if path else b""
    except OSError:  # a run under way has just deleted it
        return None
    return content if content.startswith(JPEG_START) else None


class Thumbnails:
    """A run's folder of them. When it is full, the one that was logged longest ago goes."""

    def __init__(self, run_dir: Path) -> None:
        self._folder = run_dir / FOLDER
        self._has_warned = False

    def keep(self, examples: Sequence[dict[str, Any]]) -> None:
        """For the pictures in these lines of samples.jsonl. A failure does not end the run."""
        texts = []
        for example in examples:
            texts += [example["prompt"], *shown_to_model(example.get("messages", []))]
        for digest in filter(is_stored, marked_digests(texts)):
            try:
                self._keep(digest)
            except (UserError, OSError) as error:
                if not self._has_warned:
                    warn(f"a sample is logged without its picture ({summarize(error)})")
                self._has_warned = True

    def _keep(self, digest: str) -> None:
        path, files = self._folder / f"{digest}.jpg", self._files
        if path.name in files[:FIRST_FILES]:
            return
        if path.is_file() and path.name in files:
            path.touch()  # so that a resumed run finds the same order
        else:
            self._folder.mkdir(exist_ok=True)
            with atomic(path) as partial:
                partial.write_bytes(thumbnail_of(digest))
        if path.name in files:
            files.remove(path.name)
        files.append(path.name)
        while len(files) > MOST_FILES:
            (self._folder / files.pop(FIRST_FILES)).unlink(missing_ok=True)

    @cached_property
    def _files(self) -> list[str]:
        """Their names, oldest first."""
        recover(self._folder, ["*.jpg"])
        paths = [path for path in self._folder.glob("*.jpg") if MARK.fullmatch(mark_of(path.stem))]
        return [path.name for path in sorted(paths, key=lambda path: path.stat().st_mtime_ns)]
