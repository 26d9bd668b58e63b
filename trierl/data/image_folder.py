"""Where the relative paths of a data file's images start from."""

from pathlib import Path
from typing import Any

from trierl.core.image_store import ADDRESS, is_encoded, is_file, is_mark, path_of, source_of


class ImageFolder:
    """The data file's folder, the one above it, or the working folder: the first that has an image.

    That settles it for all the rows, so a missing image is never taken from another folder.
    """

    def __init__(self, data_folder: Path | None = None) -> None:
        own = [data_folder.absolute(), data_folder.resolve().parent] if data_folder else []
        self._candidates = [*own, Path()]

    def of(self, image: Any) -> Path:
        """The folder to give `add_image` with this image."""
        source = source_of(image)
        if len(self._candidates) > 1 and _is_relative_path(source):
            found = [folder for folder in self._candidates if is_file(path_of(source, folder))]
            self._candidates = found[:1] or self._candidates
        return self._candidates[0]

    def path(self, image: Any) -> Path:
        return path_of(source_of(image), self.of(image))


def _is_relative_path(source: Any) -> bool:
    if not isinstance(source, str) or is_mark(source) or is_encoded(source):
        return False
    return not ADDRESS.match(source) and path_of(source, "a") != path_of(source, "b")
