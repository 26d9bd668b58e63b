"""Checks on what a task's file defines, so that a slip there gets a message and no traceback."""

import json
import traceback
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from trierl.core.errors import UserError, summarize
from trierl.core.image_store import ImageError
from trierl.data import limits
from trierl.data.files import SPLIT_ALIASES, SPLITS, Columns, Row
from trierl.data.images import ImageObjects
from trierl.data.objects import GivenRows
from trierl.rewards.scores import place_in

OPTIONAL_FUNCTIONS = (
    "solution",
    "parse",
    "keep",
    "generate",
    "variants",
    "question",
    "demonstration",
)
SPECIAL_TOKENS = [f"{x}_token" for x in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")


def _are_texts(values: Any) -> bool:
    try:
        return all(isinstance(value, str) for value in values)
    except TypeError:
        return False


def _are_special_tokens(tokens: Any) -> bool:
    return isinstance(tokens, Mapping) and all(
        name in TOKEN_LISTS or (name in SPECIAL_TOKENS and isinstance(x, str | AddedToken))
        for name, x in tokens.items()
    )


def check_definition(task: Any) -> None:
    """`task` is a Task."""
    limit = task.max_new_tokens
    is_limit = hasattr(limit, "__index__") and (limit > 0 or task.solution is not None)
    functions = ["prompt", "reward", *(name for name in OPTIONAL_FUNCTIONS if getattr(task, name))]
    expected = {
        "source": (isinstance(task.source, str | Path), "__file__"),
        "fields": (_are_texts(task.fields), 'column names, such as ("word",)'),
        "max_new_tokens": (is_limit, "a whole number above 0"),
        "correct_reward": (hasattr(task.correct_reward, "__float__"), "a number"),
        "vocabulary": (_are_texts(task.vocabulary), "a list of strings"),
        "special_tokens": (
            _are_special_tokens(task.special_tokens or {}),
            'like {"sep_token": "|"}',
        ),
        **{
            name: (isinstance(getattr(task, name), Mapping), "a dict")
            for name in ("aliases", "sft_defaults", "options")
        },
        **{name: (callable(getattr(task, name)), "a function") for name in functions},
    }
    for name, (is_right, wanted) in expected.items():
        if not is_right:
            found = getattr(task, name)
            raise UserError(f"the task's `{name}` must be {wanted}, and is {found!r:.60}")


def generated_rows(
    task: Any, split_seed: int, columns: Columns
) -> list[Row] | dict[str, list[Row]]:
    """What the task's `generate` makes, once it is known to be rows or splits of rows."""
    about = "the task's function `generate`"
    images = ImageObjects()
    generate = task.generate
    if isinstance(generate, GivenRows):  # a stored run's reader may take paths as text
        generate = generate._replace(
            columns=replace(generate.columns, store_images=columns.store_images)
        )

    def with_marks(row: Any, number: int) -> Any:
        """As each row is made, so that a generator's images need not all be in memory."""
        try:
            row = images.replaced(row)
            return (
                columns.store_images(row, columns.folder)
                if columns.store_images and isinstance(row, dict)
                else row
            )
        except RecursionError:
            raise UserError(f"{about}, row {number}: {limits.TOO_DEEP}") from None
        except ImageError as error:
            raise UserError(f"{about}, row {number}: {error}") from error

    try:
        made = generate(split_seed)
        parts = made if isinstance(made, Mapping) else {"": made}
        lists = {
            name: [with_marks(row, number) for number, row in enumerate(rows, 1)]
            for name, rows in parts.items()
        }
    except UserError:
        raise
    except Exception as error:
        cause = f"{summarize(error)}{place_in(task.generate, error)}"
        is_inside = traceback.extract_tb(error.__traceback__)[-1].filename != __file__
        problem = "raised" if is_inside else "must take a seed and return a list of rows:"
        raise UserError(f"{about} {problem} {cause}") from error
    for alias in sorted(SPLIT_ALIASES.keys() & lists.keys()):
        if "dev" not in lists:
            lists["dev"] = lists.pop(alias)
    if isinstance(made, Mapping) and "train" not in lists and "test" not in lists:
        raise UserError(f"{about} returned a dict with {[*made]!r:.80}, not train, dev and test")
    for rows in lists.values():
        for number, row in enumerate(rows, 1):
            limits.check_row(f"{about}, row {number}", row)
    try:
        json.dumps(lists, sort_keys=True)
    except (TypeError, ValueError) as error:
        raise UserError(f"{about} made a row that JSON cannot hold ({error})") from error
    if not any(lists.values()):
        raise UserError(f"{about} made no rows")
    return {**{name: [] for name in SPLITS}, **lists} if isinstance(made, Mapping) else lists[""]
