"""One error names all the rows that are refused, whichever reader has them."""

import json
from pathlib import Path

import pytest

import trierl
from trierl.core.errors import MissingColumn, UserError
from trierl.data.columns import Columns
from trierl.data.files import read_rows
from trierl.data.hub import read_dataset
from trierl.data.objects import read_object


def parse(row):
    if row["name"] == "bad":
        raise ValueError("a bad\nname.")
    return row


COLUMNS = Columns(["name"], parse=parse)
NAMES = ["a", "bad", "b", "bad", "bad"]
ROWS = [{"name": name} for name in NAMES]
CAUSE = "a bad name. 3 of the 5 rows are refused, for this or other causes: also"


def refusal(read, *arguments):
    with pytest.raises(UserError) as caught:
        read(*arguments)
    return str(caught.value)


@pytest.mark.parametrize(
    ("file", "text", "first", "others"),
    [
        ("a.json", json.dumps(ROWS), "row 2", "rows 4, 5"),
        ("a.txt", "\n\n".join(NAMES), "line 3", "lines 7, 9"),
        ("a.jsonl", '{"name": "a"}\n"bad"\n{"name": \n"b"\n{}', "line 2", "lines 3, 5"),
        ("a.csv", "name\na\nbad\nb,c\nd\n#DIV/0!", "line 3", "lines 4, 6"),
        (
            "a.json",
            json.dumps({"train": ROWS[:4], "test": ROWS[4:]}),
            "train row 2",
            "train row 4, test row 1",
        ),
    ],
)
def test_a_file_gives_the_first_cause_the_total_and_the_other_rows(file, text, first, others):
    Path(file).write_text(text)
    assert refusal(read_rows, Path(file), COLUMNS) == f"{file}, {first}: {CAUSE} {others}"


@pytest.mark.parametrize("number", ["1,500", "1.500"])
def test_numbers_that_could_be_read_in_two_ways_are_listed_too(number):
    Path("a.csv").write_text(f"question;answer\na;{number}\nb;2\nc;{number}")
    message = refusal(trierl.load_splits, trierl.custom_task(reward=["number"]), "a.csv")
    assert message.startswith("a.csv, line 2: ")
    assert message.endswith("2 of the 3 rows are refused, for this or other causes: also line 4")


def test_python_rows_do_too():
    assert refusal(read_object, ROWS, COLUMNS) == f"data, row 2: {CAUSE} rows 4, 5"
    assert refusal(read_object, ROWS[:3], COLUMNS) == "data, row 2: a bad name."


@pytest.mark.slow
def test_a_data_set_does_too():
    pytest.importorskip("datasets")
    Path("set").mkdir()
    Path("set/train.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    assert refusal(read_dataset, "hf:set", COLUMNS) == f"hf:set, row 2: {CAUSE} rows 4, 5"


def test_the_list_and_the_work_are_bounded():
    seen = []
    columns = Columns(["name"], parse=lambda row: parse(seen.append(row) or row))
    message = refusal(read_object, ["bad"] * 5000, columns)
    assert message == "data, row 1: a bad name. All of the first 1,000 rows are refused"
    assert len(seen) == 1000

    listed = ", ".join(map(str, range(4, 104, 2)))
    assert refusal(read_object, ["a", "bad"] * 5000, COLUMNS).endswith(
        f"1,000 of the first 2,000 rows are refused, for this or other causes: also rows {listed} "
        "and 949 more"
    )


def test_a_column_that_no_row_has_is_still_a_missing_column():
    with pytest.raises(
        MissingColumn, match=r"row 1: 'word' is .*\. All of the 5 rows are refused$"
    ):
        read_object(ROWS, Columns(["word"]))
