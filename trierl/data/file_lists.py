"""Several data files as one value of --data: a JSON object from each source's name to its file.

It stays a string, which is what scripts read and runs record.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from trierl.core.errors import UserError
from trierl.data.files import SUFFIXES, format_suffix
from trierl.data.hub import HUB_PREFIX


def joined_files(files: Sequence[str]) -> str:
    """The value of --data that stands for these files. One file stands for itself."""
    if len(files) == 1:
        return files[0]
    places = [x if x.startswith(HUB_PREFIX) else str(Path(x).absolute()) for x in files]
    if repeated := [x for x, place in zip(files, places, strict=True) if places.count(place) > 1]:
        raise UserError(f"--data has {repeated[0]} twice: for more of it, pass --data_weights")
    names = [_name_of(place, 0) for place in places]
    names = [
        _name_of(place, 1) if names.count(name) > 1 else name
        for name, place in zip(names, places, strict=True)
    ]
    names = [f"{x}_{number}" if names.count(x) > 1 else x for number, x in enumerate(names, 1)]
    if len(set(names)) < len(names):
        raise UserError(f"--data: the files' names are too alike ({', '.join(names)}): rename one")
    return as_text(dict(zip(names, files, strict=True)))


def _name_of(place: str, folders: int) -> str:
    """The file's name without its suffixes, after that of its folder if `folders` is 1."""
    path = Path(place.removeprefix(HUB_PREFIX))
    stem = path.name
    if (suffix := format_suffix(path)) in SUFFIXES:
        stem = stem[: stem.lower().rindex(suffix)]
    return re.sub(r"[^\w.+-]+", "_", "_".join([path.parent.name] * folders + [stem])) or "_"


def as_text(files: Mapping[str, str]) -> str:
    return json.dumps(dict(files), ensure_ascii=False)


def named_files(data: object) -> dict[str, str] | None:
    """Each source's file. None if `data` is one file, or is not text."""
    if isinstance(data, str) and data.startswith('{"'):
        with suppress(ValueError, RecursionError):
            files = json.loads(data)
            if all(isinstance(file, str) for file in files.values()):
                return files
    return None


def looks_like_data(word: str) -> bool:
    """Is it named as a data file or a data set is, and not as a model?"""
    is_file = format_suffix(Path(word)) in SUFFIXES and not Path(word).is_dir()
    return is_file or word.startswith(HUB_PREFIX)
