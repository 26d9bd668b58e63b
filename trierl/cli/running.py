"""Calling a script's `main`, for the command line and for `trierl.train` alike."""

import gc
import io
import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from functools import partial
from typing import Any

from trierl.core import ranks
from trierl.core.errors import Restart, UsageError, UserError, exit_with, is_out_of_memory, note
from trierl.core.secrets import masked
from trierl.engine.faults import explain_fault
from trierl.model.samplers import closing_samplers
from trierl.tasks.loading import mark_as_defined_in


class _Nowhere(io.TextIOBase):
    def write(self, text: str) -> int:
        return len(text)


def call_main(main: Callable[..., Any], *args: Any) -> Any:
    """Call `main`, and call it again whenever a run that is out of memory asks to be resumed.

    Under torchrun it first joins the other ranks, and only the main rank's prints are shown.
    """
    attempt = partial(main, *args)
    with (
        ranks.joined(),
        closing_samplers(),
        nullcontext() if ranks.is_main() else redirect_stdout(_Nowhere()),
    ):
        while True:
            try:
                return attempt()
            except Restart as restart:
                attempt = partial(restart.again, main)
            except UserError as error:
                error.args = (masked(str(error)),)
                shown = "".join(traceback.format_exception(error))
                if masked(shown) != shown:  # a notebook would print its cause, secret and all
                    raise error from None
                raise
            except RuntimeError as error:
                problem = _explain(error)
                if problem:
                    raise UserError(problem) from error
                raise
            gc.collect()  # frees the last attempt's model


def _explain(error: RuntimeError) -> str | None:
    if is_out_of_memory(error):
        return (
            "the device is out of memory: lower --token_budget or --max_new_tokens, or use "
            "--gradient_checkpointing, --lora_rank, --load_in_4bit or a smaller model"
        )
    if ranks.is_lost_connection(error):
        return "another rank has stopped; --resume continues from the last checkpoint"
    return explain_fault(error)


def run_script(main: Callable[[], Any]) -> None:
    """Run `main` as a command: a user's mistake becomes one line, and a non-zero exit."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # names may not fit the console's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    mark_as_defined_in(getattr(main, "__globals__", {}))
    try:
        call_main(main)
    except UsageError as error:
        if ranks.count() > 1:
            exit_with(str(error))
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except (UserError, OSError) as error:
        exit_with(str(error))
    except KeyboardInterrupt:
        note("interrupted")
        sys.exit(130)
