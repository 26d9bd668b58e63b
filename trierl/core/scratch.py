"""A temporary folder that all the processes of a run share. The last to use it removes it.

Nothing is made until a file is written.
"""

import atexit
import errno
import hashlib
import os
import shutil
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path

from trierl.core.errors import UserError

VARIABLE = "TRIERL_SCRATCH"  # child processes inherit the folder through it
PREFIX = "trierl-scratch-"
STALE_SECONDS = 600  # a folder that no process holds is a killed run's once it is this old


def _new_path() -> str:
    name = uuid.uuid4().hex
    if {"RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():  # the ranks on one machine
        job = [os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"], str(Path.home())]
        name = hashlib.sha256(repr(job).encode()).hexdigest()[:32]
    return str(Path(tempfile.gettempdir(), PREFIX + name))


# Named on import, as the first to write may be a fork.
_is_inherited = VARIABLE in os.environ
FOLDER = Path(os.environ.setdefault(VARIABLE, _new_path()))
_held: list[int] = []  # the open folder, under a shared lock


def read(name: str, start: int, size: int = -1) -> bytes:
    """Empty if nothing has been written to the file."""
    try:
        with (FOLDER / name).open("rb", buffering=0) as file:
            _hold()
            file.seek(start)
            return file.read(size)
    except FileNotFoundError:
        return b""


def append(name: str, content: bytes) -> int:
    """Where it starts in the file. It is one write, so writers need no lock."""
    if not _held:
        FOLDER.mkdir(mode=0o700, exist_ok=True)
        _hold()
        _remove_stale_folders()
    try:
        with (FOLDER / name).open("ab", buffering=0) as file:
            if file.write(content) < len(content):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return file.tell() - len(content)
    except OSError as error:
        raise UserError(
            f"cannot write in {FOLDER} ({error.strerror}): set TMPDIR to a folder with more room"
        ) from error


def _hold() -> None:
    if _held or sys.platform == "win32":
        return
    import fcntl

    folder = os.open(FOLDER, os.O_RDONLY | os.O_NOFOLLOW)
    if os.fstat(folder).st_uid != os.getuid():
        os.close(folder)
        raise UserError(f"{FOLDER} is another user's: set TMPDIR to a folder of your own")
    fcntl.flock(folder, fcntl.LOCK_SH)
    _held.append(folder)


def _remove_unless_held(path: Path) -> None:
    if sys.platform == "win32":  # which has no such locks
        if path == FOLDER and not _is_inherited:
            shutil.rmtree(path, ignore_errors=True)
        return
    import fcntl

    with suppress(OSError):
        folder = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(path)
        finally:
            os.close(folder)


def _remove_stale_folders() -> None:
    for path in FOLDER.parent.glob(f"{PREFIX}*"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > STALE_SECONDS:
                _remove_unless_held(path)


@atexit.register
def _leave() -> None:
    while _held:
        os.close(_held.pop())
    if FOLDER.name.startswith(PREFIX):  # the variable could name any folder
        _remove_unless_held(FOLDER)
