"""How the user hears about a problem: one line on stderr, and no traceback."""

import re
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from tqdm.auto import tqdm

from trierl.core import ranks
from trierl.core.secrets import masked

_is_silenced = False


class UserError(Exception):
    """A mistake the user can mend. The message names the file, row or flag, and the cause."""


class MissingColumn(UserError):
    """The data lacks a column that the task needs."""


class SharedError(UserError):
    """Every rank raises it at the same point, so they can still save a checkpoint together."""


class UsageError(SystemExit):
    """A bad command line. Like argparse's own error, it exits unless it is caught."""


class Restart(Exception):
    """Asks for a script's `main` to be called again. `again(main)` makes that call."""

    def __init__(self, again: Callable[[Callable[..., Any]], Any]) -> None:
        self.again = again


def is_out_of_memory(error: BaseException | None) -> bool:
    said = str(error) if isinstance(error, RuntimeError) else ""
    on_cpu_or_mps = "can't allocate memory" in said or "out of memory" in said
    return isinstance(error, torch.OutOfMemoryError) or on_cpu_or_mps


def together(work: Callable[[], Any]) -> list[Any]:
    """What `work` returns on each rank, as JSON. A user's error on one is raised on all."""
    try:
        outcome, cause = {"result": work()}, None
    except (UserError, OSError) as error:
        outcome, cause = {"error": str(error)}, error
    outcomes = ranks.gather(outcome)
    if errors := [outcome["error"] for outcome in outcomes if "error" in outcome]:
        raise SharedError(errors[0]) from cause
    return [outcome["result"] for outcome in outcomes]


def join_shares(work: Callable[[], list[Any]], kind: Any) -> list[Any]:
    """Every rank's list, end to end. `kind` has `to_record` and `from_record`."""
    if ranks.count() == 1:
        return work()
    parts = together(lambda: [item.to_record() for item in work()])
    return [kind.from_record(record) for part in parts for record in part]


def on_main(work: Callable[[], Any]) -> Any:
    """The main rank does the work, such as writing a file. The others wait for its outcome."""
    return together(work if ranks.is_main() else lambda: None)[0]


def check_ranks_agree(facts: dict[str, Any]) -> None:
    first, *others = ranks.gather(facts)
    for rank, other in enumerate(others, 1):
        for name in (name for name in first if first[name] != other.get(name)):
            raise SharedError(
                f"ranks 0 and {rank} differ in {name} ({first[name]} and {other.get(name)}): give "
                "every machine the same flags and files, and a shared --output_dir"
            )


def silence() -> None:
    """No more notes or warnings from this process."""
    global _is_silenced
    _is_silenced = True


def note(message: str) -> None:
    if ranks.is_main() and not _is_silenced:
        tqdm.write(inert(masked(message)), file=sys.stderr)


def warn(message: str) -> None:
    note(f"warning: {message}")


def inert(text: str) -> str:
    """With control characters spelled out, so that a terminal does not act on them."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def summarize(error: BaseException) -> str:
    """The first line of another library's exception, to quote as a cause."""
    lines = masked(str(error)).strip().splitlines()
    return f"{type(error).__name__}: {inert(lines[0][:300])}" if lines else type(error).__name__


def last_line_in(file: str, error: BaseException) -> int | None:
    """The last line of `file` that the error passed through, if any."""
    frames = reversed(traceback.extract_tb(error.__traceback__))
    return next((frame.lineno for frame in frames if frame.filename == file), None)


def exit_with(problem: str) -> NoReturn:
    """Ranks that have the same problem say so once."""
    if ranks.is_first_to_say(problem):
        sys.exit(f"error: {inert(masked(problem))}")
    time.sleep(1)  # torchrun ends every rank as soon as one exits, perhaps before it has spoken
    sys.exit(1)
