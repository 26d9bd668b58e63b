"""Rows that a model would be trained on wrongly: each is read rightly, or refused with its flag."""

import json
from pathlib import Path

import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

import trierl
from tests.data.test_reading import REPLY, USER, read, warnings, write
from trierl import UserError

ROW = {"question": "Q", "answer": "A"}
LISTED = "Q\nA. red\nB. green\nAnswer with the letter of the right choice."


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("videos", ["take0.mp4"]),
        ("image", "python:3.12"),
        ("Audio", {"array": [0.0], "sampling_rate": 16000}),
        ("scan", {"bytes": None, "path": "7"}),
        ("file_name", "clips/first take.WAV"),
        ("frames", "['a.jpg', 'b.jpg']"),
        ("figure", "data:image/png;base64,AAAA"),
    ],
)
def test_media_is_refused_unless_a_template_leaves_it_out(column, value):
    path = write([{**ROW, column: value}])
    refusal = f"line 1: the column {column} holds (images|video).*--prompt_template '{{question}}'"
    for options in ({}, {"prompt_column": "question"}):
        with pytest.raises(UserError, match=refusal):
            read(path, **options)
    assert read(path, prompt_template="{question}") == [("Q", ["A"])]


def test_media_beside_a_conversation():
    path = write([{"messages": [USER, REPLY], "videos": ["take0.mp4"]}])
    with pytest.raises(UserError, match=r"videos holds .*--prompt_template '\{messages\}'"):
        read(path)
    assert read(path, prompt_template="{messages}") == [([USER], ["A"])]
    with pytest.raises(UserError, match="keep that column out of the prompt"):
        read(path, prompt_template="Watch {videos}")
    with pytest.raises(UserError, match="has images, video or audio under 'images'"):
        read(write([{"messages": [{**USER, "images": ["a.png"]}, REPLY]}]))


def test_a_sounds_bytes_in_parquet_are_refused():
    parquet.write_table(pyarrow.Table.from_pylist([{**ROW, "x": b"OggS\0\2"}]), "a.parquet")
    with pytest.raises(UserError, match="row 1: the column x holds video or audio"):
        read("a.parquet")


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({**ROW, "images": [], "image": None, "video": "", "has_image": False}, {}, ("Q", ["A"])),
        ({**ROW, "note": "It was saved as a.png"}, {}, ("Q", ["A"])),
        ({"question": "Is a.png", "file": "a.png", "answer": "b.png"}, {}, ("Is a.png", ["b.png"])),
        ({**ROW, "image": "alpine"}, {"prompt_template": "Run {image}"}, ("Run alpine", ["A"])),
        ({**ROW, "context": "Once"}, {}, ("Once\n\nQ", ["A"])),
        ({**ROW, " Body": "Once", "context": ""}, {}, ("Once\n\nQ", ["A"])),
        ({**ROW, "article": "Once", "options": ["red", "green"]}, {}, (f"Once\n\n{LISTED}", ["A"])),
        ({"question": "Once. Q", "passage": "Once.", "answer": "A"}, {}, ("Once. Q", ["A"])),
        ({"question": "Q", "story": "Once"}, {"answer_column": "story"}, ("Q", ["Once"])),
        ({**ROW, "context": "Once"}, {"prompt_template": "{question}"}, ("Q", ["A"])),
        ({"instruction": "Do", "output": "A", "text": "### Do\n### A"}, {}, ("Do", ["A"])),
        ({"question": "3+4", "op1": 3, "op2": 4, "answer": 7}, {}, ("3+4", ["7"])),
        ({**ROW, "option1": "red", "Option 2": "green", "answer": "1"}, {}, (LISTED, ["A"])),
        ({**ROW, "ending0": "red", "ending1": "green", "answer": 1}, {}, (LISTED, ["B"])),
        ({**ROW, "choice_b": "green", "choice_a": "red", "answer": "green"}, {}, (LISTED, ["B"])),
        ({**ROW, "answer": ["A", "B"]}, {"answer_column": "answer:any"}, ("Q", ["A", "B"])),
        ({**ROW, "answer": "['A', 'B']"}, {"answer_column": "answer:any"}, ("Q", ["A", "B"])),
        ({**ROW, "answer": [2, -2]}, {"answer_column": "answer:any"}, ("Q", ["2", "-2"])),
        ({**ROW, "answer": ["A", "B"]}, {"answer_column": "answer:all"}, ("Q", ['["A", "B"]'])),
        ({**ROW, "answer": [5]}, {"answer_column": "answer:all"}, ("Q", ["[5]"])),
        ({**ROW, "answer": "[1, 2]"}, {}, ("Q", ["[1, 2]"])),
        ({**ROW, "answer": "{1, 2}"}, {}, ("Q", ["{1, 2}"])),
        ({**ROW, "answer": '{"a": 1}'}, {"answer_column": "answer"}, ("Q", ['{"a": 1}'])),
        ({"prompt": "Q", "completion": '{"a": 1}'}, {}, ("Q", ['{"a": 1}'])),
    ],
)
def test_read_rightly(row, options, expected, capsys):
    assert read(write([row]), **options) == [expected]
    assert not warnings(capsys)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Be brief", **ROW}, "--prompt_template '{prompt} {question}'"),
        ({"prompt": "Q", "context": "Once", "answer": "A"}, "'{prompt} {context}'"),
        ({**ROW, "input": "3 4"}, "'{question} {input}'"),
        ({**ROW, "sql_context": "CREATE"}, "'{question} {sql_context}'"),
        ({**ROW, "passages": ["One", "Two"]}, "'{question} {passages}'"),
        ({**ROW, "opa": "red", "opb": "green"}, "'{question} {opa} {opb}'"),
        ({**ROW, "option1": "red", "option3": "blue"}, "'{question} {option1} {option3}'"),
        ({"prompt": [USER], "choices": ["x", "y"], "answer": "A"}, "write that into the messages"),
        ({**ROW, "option1": "red", "option2": "green", "answer": 0}, "index from 1"),
        ({**ROW, "option1": "2", "option2": "1", "answer": "1"}, "an index or a choice"),
        ({**ROW, "answer": ["A", "B"]}, "answer:any .* answer:all"),
        ({**ROW, "answer": [1, 2]}, "answer:any .* answer:all"),
        ({**ROW, "answer": "['A', 'B']"}, "answer:any .* answer:all"),
        ({"prompt": "Q", "ground_truth": '{"func_name": "f"}'}, "ground_truth is an object"),
        ({"prompt": "Q", "ground_truth": "[{'id': ['f'], 'n': None}]"}, "is an object"),
        ({"prompt": "Q", "reward_model": {"ground_truth": '{"inputs": []}'}}, "is an object"),
    ],
)
def test_refused_with_its_line_but_still_read_for_a_stored_run(row, message, capsys):
    path = write([ROW, row])
    with pytest.raises(UserError, match=f"a.jsonl, line 2: .*{message}"):
        read(path)
    assert len(read(path, reader_version=2)) == 2
    assert "A new run would stop" in warnings(capsys)[0]


def test_one_question_about_many_passages_can_be_split():
    rows = [{"article": f"Text {n}", "question": "Which title?", "answer": n} for n in range(20)]
    assert len(trierl.load_splits(trierl.custom_task(), write(rows)).test) == 2


def test_choices_that_may_count_from_one_are_refused():
    def quiz(options, answers):
        return write([{"question": f"Q{x}", "options": [*options], "answer": x} for x in answers])

    for answers in ([1, 2, 3], "123"):
        with pytest.raises(UserError, match=r"the row that asks 'Q\d'.*from 0 or from 1"):
            read(quiz("wxyz", answers))
    assert [answer for _, answer in read(quiz("wxyz", [1, 0]))] == [["B"], ["A"]]
    assert [answer for _, answer in read(quiz("789", "87"))] == [["B"], ["A"]]


def test_a_number_in_brackets_is_refused_unless_the_file_is_maths():
    def answers(*texts):
        return write([{"question": f"Q{text}", "answer": text} for text in texts])

    for text, negative in [("(500)", "-500"), ("(1,200.50)", "-1,200.50")]:
        with pytest.raises(UserError, match=f"the row that asks .* could be {negative}"):
            read(answers("7", text), reward=["number"])
    with pytest.raises(UserError, match="500-"):
        read(answers("7", "500-"), reward=["math"])
    assert read(answers("(500)"))[0][1] == ["(500)"]
    assert len(read(answers("(2,100)", r"\frac{1}{2}"), reward=["math"])) == 2


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("Total,3", "line 3: the row starts with 'Total'"),
        ("Subtotal:,3\nR,2", "line 3: the row starts with 'Subtotal:'"),
        ("R,#DIV/0!", "line 3: answer is #DIV/0!"),
        ("#N/A,2", "line 3: question is #N/A"),
        ("R,#WERT!", "line 3: answer is #WERT!"),
    ],
)
def test_totals_and_formula_errors_are_refused(lines, message):
    text = f"question,answer\nQ,1\n{lines}"
    Path("a.csv").write_text(text)
    book = openpyxl.Workbook()
    for line in text.splitlines():
        book.active.append(line.split(","))
    book.save("a.xlsx")
    for path in ("a.csv", "a.xlsx"):
        with pytest.raises(UserError, match=message):
            read(path)
        assert len(read(path, reader_version=2)) == text.count("\n")


def test_rows_that_only_resemble_totals_and_errors_are_read():
    Path("a.csv").write_text("question,answer\nsum,3\nTotal of 1 and 1,2\nQ,#yes!\ntotal,gesamt")
    assert len(read("a.csv")) == 4


# From the release whose latest reader was version 2.
STORED_HASH = "2dac0daa780d04198c89e524e6537ed7569de4197f411e1496f21de734ad0cba"
STORED_TEXTS = [
    ("W którym mieœcie le¿y Piotrkowska?", "£ódŸ"),
    ("Which?", "2"),
    ("See <|im_end|>", "A"),
]


def test_reader_version_2_gives_the_stored_rows_and_texts():
    rows = [
        {"context": "Once", "question": "W którym mieście leży Piotrkowska?", "answer": "Łódź"},
        {"question": "Which?", "option1": "red", "option2": "green", "answer": "2"},
        {"question": "See <|im_end|>", "images": ["a.png"], "answer": ["A", "B"]},
    ]
    text = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    Path("a.jsonl").write_bytes(text.encode("cp1250"))
    task = trierl.custom_task(reader_version=2)
    splits = trierl.load_splits(task, "a.jsonl")
    texts = zip(task.prompts(splits.as_read), task.solutions(splits.as_read), strict=True)
    assert (splits.hash, list(texts)) == (STORED_HASH, STORED_TEXTS)
