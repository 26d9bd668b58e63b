"""Text-to-SQL: a query is paid when its result on read-only SQLite is that of the row's query.

    python examples/make_shop.py
    python grpo_custom.py --task examples/text_to_sql.py --data shop.jsonl --lora_rank 16

A row has a `question`, a right `query` and a `database`: one file, or a folder of .sqlite files
with one schema and different contents. Prefer the folder, as on a single file a lucky `SELECT 3`
is paid. It needs Python 3.11.
"""

import math
import re
import sqlite3
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import trierl
from trierl import Row

SECONDS = 1.0  # for each of the model's queries
MOST_BYTES = 100_000  # in one value or row
# Anything else is denied, such as ATTACH and PRAGMA, which read-only mode would allow.
ALLOWED = (
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
)


def files_of(row: Row) -> list[Path]:
    path = Path(row["database"])
    if not (files := [path] if path.is_file() else sorted(path.glob("*.sqlite"))):
        raise FileNotFoundError(f"{path} is neither a database nor a folder of .sqlite files")
    return files


def run(file: Path, query: str, seconds: float = math.inf, most_rows: int = 10**6) -> list[tuple]:
    """The query's rows. Floats are rounded, as a sum depends on the order of its terms."""
    deadline = time.monotonic() + seconds
    with closing(sqlite3.connect(f"{file.resolve().as_uri()}?mode=ro", uri=True)) as database:
        database.set_authorizer(
            lambda action, *_: sqlite3.SQLITE_OK if action in ALLOWED else sqlite3.SQLITE_DENY
        )
        database.set_progress_handler(lambda: time.monotonic() > deadline, 100)  # True stops it
        database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MOST_BYTES)
        rows = database.execute(query).fetchmany(most_rows)
    return [tuple(float(f"{x:.12g}") if isinstance(x, float) else x for x in row) for row in rows]


def prompt(row: Row) -> list[dict[str, str]]:
    tables = run(files_of(row)[0], "SELECT sql FROM sqlite_master WHERE type = 'table'")
    schema = "\n".join(sql for (sql,) in tables)
    request = f"{schema}\n\n{row['question']}\nAnswer with one SQLite query."
    return [{"role": "user", "content": request}]


def has_result(row: Row) -> bool:
    """If the right query finds nothing, so do most wrong ones. Such rows are left out."""
    results = [run(file, row["query"]) for file in files_of(row)]
    return any(value for rows in results for values in rows for value in values)


def reward(row: Row, completion: str) -> float:
    """1 when the query gives the right rows in every file. It may be in a code block."""
    reply = completion.rpartition("</think>")[2]
    blocks = re.findall(r"```(?:sqlite|sql)?(.*?)```", reply, re.S | re.I)
    query = blocks[-1] if blocks else reply
    is_ordered = re.search(r"\border\s+by\b", row["query"], re.I)
    for file in files_of(row):
        expected = run(file, row["query"])
        try:
            found = run(file, query, SECONDS, most_rows=len(expected) + 1)
        except (sqlite3.Error, UnicodeError):
            return 0.0
        if Counter(found) != Counter(expected) or (is_ordered and found != expected):
            return 0.0
    return 1.0


TASK = trierl.Task(
    fields=("question", "query", "database"),
    keep=has_result,
    prompt=prompt,
    reward=reward,
    solution=lambda row: row["query"],
    max_new_tokens=128,
)
