"""How the user hears about a problem: one line on stderr, and no traceback."""

import io
import sys
from collections.abc import Callable

import torch
from tqdm import tqdm


class UserError(Exception):
    """A mistake the user can mend. The message names the file, row or flag, and the cause."""


def note(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def warn(message: str) -> None:
    note(f"warning: {message}")


def summarize(error: BaseException) -> str:
    """The first line of another library's exception, to quote as a cause."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def run_script(main: Callable[[], None]) -> None:
    """Call `main`, and turn a user's mistake into a message and a non-zero exit."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # names may not fit the console's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        main()
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except torch.OutOfMemoryError:
        sys.exit("error: the device is out of memory: lower --token_budget, or use a smaller model")
    except KeyboardInterrupt:
        note("interrupted")
        sys.exit(130)
