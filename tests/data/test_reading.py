"""Shapes of data that are easy to misread: each is read rightly, refused, or remarked on."""

import bz2
import datetime
import gzip
import json
import lzma
from pathlib import Path

import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

import trierl
from trierl import UserError
from trierl.data import limits

USER = {"role": "user", "content": "Q"}
REPLY = {"role": "assistant", "content": "A"}
FUNCTION = {"name": "weigh", "arguments": {"item": "pear"}}
CALL = {"type": "function", "function": FUNCTION}
CALLED = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "content": "90 g"}


def write(rows, name="a.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def read(path, **options):
    task = trierl.custom_task(**options)
    rows = trierl.load_splits(task, path).as_read
    return [(task.shape.prompt_as_read(row), task.right_answers(row)) for row in rows]


def warnings(capsys):
    return [x for x in capsys.readouterr().err.splitlines() if x.startswith("warning")]


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"question": "Q", "final_answer": ["$2$"]}, {}, ("Q", ["$2$"])),
        ({"question": "Q", "solution": "S", "has_answer": True}, {}, ("Q", ["S"])),
        ({"question": "Q", "answer": "A", "wrong_answer": "B"}, {}, ("Q", ["A"])),
        ({"question": "Q", "prompt": [USER], "answer": "A"}, {}, ([USER], ["A"])),
        ({"problem": "Q", "prompt": "Solve Q", "answer": "A"}, {}, ("Solve Q", ["A"])),
        ({"question": [[USER]], "answer": "A"}, {}, ([USER], ["A"])),
        ({"prompt": "Q", "x": {"y": ["A"]}}, {"answer_column": "x.y"}, ("Q", ["A"])),
        ({"q": {"a": 1}, "answer": "A"}, {"prompt_template": "{q}"}, ('{"a": 1}', ["A"])),
        ({"question": "Q (A) x", "options": "(A) x", "answer": "A"}, {}, ("Q (A) x", ["A"])),
        ({"question": "Q", "options": [], "answer": "A"}, {}, ("Q", ["A"])),
        ({"prompt": "def f():\n", "completion": "  pass\n"}, {}, ("def f():\n", ["  pass\n"])),
        ({"instruction": "Do", "input": float("nan"), "output": "A"}, {}, ("Do", ["A"])),
        ({"prompt": "Q", "chosen": [USER, REPLY]}, {"answer_column": "chosen"}, ("Q", ["A"])),
    ],
)
def test_read_with_nothing_to_say(row, options, expected, capsys):
    assert read(write([row]), **options) == [expected]
    assert not warnings(capsys)


@pytest.mark.parametrize(
    "turns",
    [
        [
            {"from": "function_call", "value": json.dumps(FUNCTION)},
            {"from": "observation", "value": "90 g"},
        ],
        [{"role": "tool_call", "content": FUNCTION}, {"role": "tool_response", "content": "90 g"}],
        [
            {"role": "assistant", "content": ""},
            {"role": "tool_call", "content": [FUNCTION]},
            RESULT,
        ],
        [
            {
                "role": "assistant",
                "content": None,
                "function_call": {**FUNCTION, "arguments": '{"item": "pear"}'},
            },
            {"role": "function", "content": "90 g"},
        ],
        [{"role": "assistant", "tool_calls": json.dumps([CALL])}, {**RESULT, "role": "ipython"}],
    ],
)
def test_each_way_to_write_a_call_and_its_result(turns, capsys):
    assert read(write([{"messages": [USER, *turns, REPLY]}])) == [([USER, CALLED, RESULT], ["A"])]
    assert not warnings(capsys)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "Q", "solution": "S", "final_answer": "A"}, "final_answer.*--answer_column"),
        ({"problem": "Q", "output": "S", "Gold Answer": "A"}, "Gold Answer.*--answer_column"),
        ({"messages": [USER, REPLY], "expected_answer": "B"}, "--answer_column expected_answer"),
        ({"prompt": "Q", "ground_truth": {"target": ["A"]}}, r"\(ground_truth.target\)"),
        ({"prompt": "Q", "answer": [{"f": 1}]}, "--answer_column answer for its JSON"),
        ({"question": {"stem": "Q"}, "answer": "A"}, r"--prompt_column \(question.stem\)"),
        ({"question": ["Q", "R"], "answer": "A"}, "--prompt_template '{question}'"),
        ({"question": [[USER], [USER]], "answer": "A"}, "2 conversations"),
        ({"prompt": "Q", "messages": [USER, REPLY]}, "--prompt_column"),
        ({"prompt": "Q", "system": {"a": "b"}, "answer": "A"}, "--system_prompt"),
        ({"question": "Q", "options": "A) x B) y", "answer": "A"}, "{question} {options}"),
        ({"question": "Q", "choices": [{"text": "x"}], "answer": "A"}, "{question} {choices}"),
        ({"messages": [USER, {"role": "critic", "content": "C"}, REPLY]}, "role 'critic'"),
        ({"messages": [USER, {"from": "function_call", "value": "f(1)"}]}, "tool call as JSON"),
        ({"messages": [USER, {**REPLY, "tool_calls": [{"arguments": {}}]}]}, "with a name"),
        ({"messages": [{**USER, "tool_calls": [CALL]}, REPLY]}, "'user' has tool calls"),
        ({"messages": [USER, {**REPLY, "weight": 0.5}]}, "weight 0.5"),
        ({"messages": [USER, {**REPLY, "loss": False}]}, "not to be trained"),
        ({"messages": [{**USER, "content": [{"type": "image"}]}, REPLY]}, "no image for it"),
        ({"messages": [{**USER, "content": [{"type": "video"}]}, REPLY]}, "text content"),
        ({"prompt": "Q", "completion": [CALLED, RESULT]}, "ends with a message of the role tool"),
        ({"question": None, "answer": "A"}, r"question \(empty\), answer"),
    ],
)
def test_refused_with_its_line(row, message):
    with pytest.raises(UserError, match=f"a.jsonl, line 2: .*{message}"):
        read(write([{"prompt": "P", "answer": "A"}, row]))


@pytest.mark.parametrize(
    ("row", "options", "remark"),
    [
        ({"messages": [{**USER, "mood": "calm"}, REPLY]}, {}, "key 'mood'"),
        ({"prompt": "Q", "completion": [{**REPLY, "masked": True}]}, {}, "key 'masked'"),
        ({"messages": [USER, CALLED, {**RESULT, "content": {"g": 9}}, REPLY]}, {}, "as Python"),
        ({"messages": [USER, CALLED]}, {}, "the answer is a tool call"),
        ({"messages": [USER, REPLY], "answer": "B"}, {}, "last assistant message is not used"),
        ({"prompt": "Q", "system": "S", "answer": "A"}, {"system_prompt": "T"}, "replaces"),
        ({"prompt": "Q", "tools": "weigh(item)", "answer": "A"}, {}, "tools is not a list"),
        ({"prompt": "Q", "answer": {"a": 1}}, {"answer_column": "answer"}, "its JSON text"),
        ({"prompt": "Q", "answer": {"a": 1}}, {"reward": ["format"]}, "its JSON text"),
        ({"prompt": "Q", "solution": "S", "final_answer": "A"}, {"reward": ["format"]}, "and not"),
        ({"prompt": "Q", "answer": ["A", "B"]}, {"reward": ["format"]}, "any one counts"),
        ({"prompt": "Q", "answer": [1, 2]}, {"reward": ["format"]}, "one answer"),
        ({"prompt": "Q", "answer": "New\u00a0York"}, {}, "no-break space"),
        ({"prompt": "Q", "answer": 13.100000381469727}, {}, "32-bit"),
    ],
)
def test_remarked_on(row, options, remark, capsys):
    read(write([row]), **options)
    (said,) = warnings(capsys)
    assert "in 1 of 1 rows" in said and remark in said


@pytest.mark.parametrize("flag", ["prompt_column", "answer_column"])
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_an_unknown_column_is_answered_with_the_files_own(name, flag):
    Path("a.csv").write_text("My quiz\nquestion;level;answer\nQ;1;A\n")
    write([{"question": "Q", "level": 1, "answer": "A"}])
    with pytest.raises(UserError, match="'x' is not among the columns question, level, answer"):
        read(name, **{flag: "x"})


def test_both_kinds_of_reward_get_a_json_row_as_it_was_given():
    given = {"prompt": " Q\n", "code": "  pass\n", "expected": "e\u0301\n"}
    Path("own.py").write_text(
        f"def each(row, completion):\n    return row == {given!r}\n"
        f"def lists(completions, code):\n    return [code == [{given['code']!r}]]\n"
    )
    for version, paid in [(2, 2), (1, 1)]:
        task = trierl.custom_task(reward=["own.py:each", "own.py:lists"], reader_version=version)
        assert task.score(trierl.load_splits(task, write([given])).train, ["A"]).item() == paid


def test_a_tables_cells_are_trimmed_unless_the_prompt_is_plain_text():
    Path("a.csv").write_text('prompt,completion\nShe painted," green"\n')
    assert read("a.csv") == [("She painted", ["green"])]
    assert read("a.csv", chat_template="none") == [("She painted", [" green"])]


def test_parquet_and_data_sets_give_the_prompts_of_jsonl():
    def row(name, argument, kind):
        call = {"type": "function", "function": {"name": name, "arguments": {argument: "x"}}}
        schema = {"name": name, "parameters": {"properties": {argument: kind}}}
        turns = [{**USER, "content": name}, {**CALLED, "tool_calls": [call]}, RESULT]
        return {"prompt": turns, "tools": [schema], "answer": "A"}

    def prompts(data):
        task = trierl.custom_task()
        made = task.prompts(trierl.load_splits(task, data).as_read)
        return [(prompt.messages, prompt.options["tools"]) for prompt in made]

    rows = [row("weigh", "item", {"type": "string"}), row("find", "town", {"default": "Ely"})]
    parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet")
    filled = parquet.read_table("a.parquet").to_pylist()
    assert filled != rows
    expected = [(row["prompt"], row["tools"]) for row in rows]
    assert prompts("a.parquet") == prompts(write(rows)) == expected
    assert prompts(in_memory(iter(filled))) == expected


def in_memory(data):
    return trierl.core.in_memory.InMemory("data", data)


def test_bytes_are_not_turned_into_text_unsaid(capsys):
    parquet.write_table(pyarrow.table({"prompt": [b"Q"], "answer": ["A"]}), "a.parquet")
    read("a.parquet")
    assert "values of the type bytes" in warnings(capsys)[0]


def test_a_list_of_paths_is_read_as_files():
    first, second = (write([{"prompt": x, "answer": "A"}], f"{x} 1.jsonl") for x in "ab")
    both = [("a", ["A"]), ("b", ["A"])]
    assert read(in_memory([first, Path(second)])) == both
    assert read(in_memory({"train": [first], "test": second})) == both
    asked = ["Summarise notes.txt", "Hello"]
    assert read(in_memory(asked), reward=["format"]) == [(text, []) for text in asked]
    with pytest.raises(UserError, match=r"mixes files, such as 'a 1\.jsonl', with rows"):
        read(in_memory([first, "What is 2 + 2?"]))
    with pytest.raises(UserError, match=r"gone\.csv: cannot read"):
        read(in_memory([first, "gone.csv"]))


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_files(suffix, module):
    for name, text in [
        ("a.jsonl", '{"prompt": "Q", "answer": "A"}'),
        ("a.csv", "prompt,answer\nQ,A"),
    ]:
        path = Path(f"{name}.{suffix}")
        path.write_bytes(module.compress(text.encode()))
        assert read(path) == [("Q", ["A"])]
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UserError, match="cannot read the file"):
        read(path)
    path.write_bytes(module.compress(b"a" * (2**20 + 1)))
    with pytest.raises(UserError, match="larger than the limit of 1 MB"):
        limits.read_bounded(path, 2**20)


def test_colour_codes_are_read_in_json_and_named_in_a_table():
    green = "\x1b[32mQ\x1b[0m"
    assert read(write([{"question": green, "answer": 1}])) == [(green, ["1"])]
    Path("a.csv").write_text(f"question,answer\n{green},1\n")
    with pytest.raises(UserError, match="colour codes"):
        read("a.csv")
    assert read("a.csv", reader_version=2) == [(green, ["1"])]


def test_a_comma_that_may_be_a_decimal_one_is_a_question(capsys):
    def table(*answers):
        Path("a.csv").write_text("question;answer\n" + "".join(f"Q{x};{x}\n" for x in answers))
        return "a.csv"

    with pytest.raises(UserError, match=r"line 3: the answer '13,125' could be 13\.125 or 13125"):
        read(table("7", "13,125", "2,500"), reward=["number"])
    assert read(table("13,125"))[0][1] == ["13,125"]  # as text, it has one meaning
    assert len(read(table("13,125", "0.5"), reward=["number"])) == 2
    assert not warnings(capsys)
    with pytest.raises(UserError, match=r"line 3: .*'1\.500' could be 1500 or a decimal"):
        read(table("7", "1.500"), reward=["number"])
    assert read(table("1.500", "0.5"), reward=["number"])[0][1] == ["1.500"]


def test_what_a_workbook_shows_otherwise_is_pointed_out(capsys):
    book = openpyxl.Workbook()
    for row in [
        ("question", "answer"),
        ("Q", 0.5),
        ("R", datetime.date(2020, 1, 2)),
    ]:
        book.active.append(row)
    book.active["B2"].number_format = "0%"
    book.create_sheet("More").append(("T", 1))
    book.create_sheet("Blank")
    book.save("a.xlsx")
    read("a.xlsx")
    expected = ["and not More", "B2 is a percentage", "B3 is a date"]
    assert all(x in said for x, said in zip(expected, warnings(capsys), strict=True))
