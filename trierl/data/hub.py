"""Rows from the `datasets` library, named as hf:NAME[:CONFIG][@SPLIT]."""

from dataclasses import replace
from pathlib import Path

from trierl.core.errors import UserError, summarize, warn
from trierl.core.extras import require
from trierl.data.files import Columns, Row, plain_data, undecoded_rows
from trierl.data.image_folder import ImageFolder
from trierl.data.refusals import check_each, numbered

HUB_PREFIX = "hf:"


def read_dataset(data: str, columns: Columns) -> tuple[list[Row], str]:
    """The rows of one split (train unless named), and `data` as it opens from any folder."""
    require("datasets", f"--data {data}")
    from datasets import load_dataset

    location, _, split = data.removeprefix(HUB_PREFIX).partition("@")
    name, _, config = location.partition(":")
    try:
        dataset = load_dataset(name, config or None, split=split or "train")
        items = columns.from_arrow(plain_data(undecoded_rows(dataset), data, columns))
    except UserError:
        raise
    except Exception as error:  # the hub client and each file format raise their own types
        raise UserError(f"--data {data}: could not be loaded ({summarize(error)})") from error
    if Path(name).is_dir():
        columns = replace(columns, folder=ImageFolder(Path(name)))
    filled = []
    for place, item in numbered(items, "row"):
        values = (item[key] for key in columns.find(item).values())
        # In a file this is an error, but users cannot mend a published data set.
        if all(value is not None and str(value).strip() for value in values):
            filled.append((place, item))
    rows = check_each(data, filled, columns.row)
    empty = len(items) - len(rows)
    if empty:
        warn(f"{data}: {empty:,} of {len(items):,} rows have an empty field, and are left out")
    if name and Path(name).exists():
        data = HUB_PREFIX + str(Path(name).resolve()) + data.removeprefix(HUB_PREFIX + name)
    return rows, data
