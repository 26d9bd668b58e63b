"""The readers' limits, and random files, which must give rows or one clear error."""

import csv
import io
import json
import os
from pathlib import Path
from random import Random

import pytest

import trierl
from tests.every_script import train
from tests.helpers import CUSTOM, GRPO, error_of
from trierl import UserError
from trierl.data import limits
from trierl.data.files import read_rows


def nested(depth):
    return '{"name": "a", "more": ' + "[" * (depth - 1) + "1" + "]" * (depth - 1) + "}\n"


@pytest.mark.parametrize("name", ["rows.txt", "rows.csv", "rows.jsonl"])
def test_a_file_past_the_limit_is_refused_unread(name):
    Path(name).touch()
    os.truncate(name, limits.FILE_BYTES + 1)  # sparse
    with pytest.raises(UserError, match=f"{name}: larger than the limit of 4,096 MB"):
        read_rows(Path(name), ["name"])


def test_an_endless_or_huge_config_is_refused(capsys):
    Path("big.yaml").write_text("#" * (limits.CONFIG_BYTES + 1))
    for path in ("big.yaml", "/dev/zero"):
        assert "larger than the limit of 1 MB" in error_of(capsys, GRPO, "--config", path)


@pytest.mark.parametrize(
    ("name", "form"), [("a.txt", "x\n{}"), ("a.csv", "name\n{}"), ("a.jsonl", '"x"\n"{}"')]
)
def test_the_longest_row(name, form):
    Path(name).write_text(form.format("n" * (limits.ROW_CHARACTERS - 10)))
    assert len(read_rows(Path(name), ["name"])[-1]["name"]) == limits.ROW_CHARACTERS - 10
    Path(name).write_text(form.format("n" * (limits.ROW_CHARACTERS + 1)))
    with pytest.raises(UserError, match=f"{name}, line 2: .*limit.*16,?777,?216"):
        read_rows(Path(name), ["name"])


@pytest.mark.parametrize("depth", [limits.NESTING + 1, 100_000])
def test_the_deepest_row(depth):
    Path("a.jsonl").write_text(nested(limits.NESTING) * 2)
    assert len(read_rows(Path("a.jsonl"), ["name"])) == 2
    Path("a.jsonl").write_text(nested(2) + nested(depth))
    with pytest.raises(UserError, match="line 2: nested more than 100 levels"):
        read_rows(Path("a.jsonl"), ["name"])


def test_half_an_emoji_trains():
    Path("a.jsonl").write_text("".join(f'{{"name": "\\ud83d {n}"}}\n' for n in range(10)))
    assert train(CUSTOM, "--data a.jsonl")[0]["train/grad_norm"] > 0


def random_rows(rng):
    def text():
        return "x" + "".join(rng.choices("ab ,;|\t\"'\n\\{}[]é名\u2028", k=rng.randrange(9))) + "y"

    return [{"question": text(), "answer": text()} for _ in range(rng.randint(1, 12))]


def saved(rows, rng):
    """A file's name and bytes, in any of the ways that people save rows."""
    suffix = rng.choice(["json", "jsonl", "csv", "tsv"])
    if suffix == "json":
        text = json.dumps(rows, indent=rng.choice([None, 2]), ensure_ascii=rng.random() < 0.5)
    elif suffix == "jsonl":
        text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    else:
        table, delimiter = io.StringIO(), "\t" if suffix == "tsv" else rng.choice(",;\t|")
        writer = csv.DictWriter(table, list(rows[0]), delimiter=delimiter, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        text = table.getvalue()
    text = text.replace("\n", rng.choice(["\n", "\r\n"]))
    return Path(f"rows.{suffix}"), text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))


@pytest.mark.parametrize("seed", range(5))
def test_random_rows_survive_any_format_and_a_damaged_file_is_a_clear_error(seed):
    rng, task, refused = Random(seed), trierl.load_task("custom"), 0
    for _ in range(100):
        path, content = saved(rows := random_rows(rng), rng)
        path.write_bytes(content)
        assert read_rows(path, task.columns) == rows
        start, end = sorted(rng.choices(range(len(content)), k=2))
        path.write_bytes(content[:start] + rng.randbytes(rng.randrange(3)) + content[end:])
        try:
            splits = trierl.load_splits(task, path, quiet=True)
        except UserError as error:
            assert str(error).startswith(str(path))
            refused += 1
        else:
            assert all(task.prompts(splits.all))
    assert 10 < refused < 100
