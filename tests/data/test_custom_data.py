import csv
import io
import json
import random
from pathlib import Path

import openpyxl
import pandas
import pytest

import trierl

PAIRS = [('Café, or\n"tea"?', "007"), ("Namibia's code; two letters", "NA"), ("1,000 + 1", "1.10")]


def read(path, **options):
    task = trierl.custom_task(__file__, **options)
    rows = trierl.load_splits(task, path).as_read
    return [(task.shape.prompt_as_read(row), task.shape.answer(row)) for row in rows]


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


HEADER = [("question", "answer")]
OBJECTS = [{"question": question, "answer": answer} for question, answer in PAIRS]


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("a.csv", table(HEADER + PAIRS), "utf-8"),
        ("a.csv", table(HEADER + PAIRS), "utf-8-sig"),
        ("a.csv", table(HEADER + PAIRS, delimiter=";"), "cp1252"),
        ("a.csv", "sep=;\n" + table(HEADER + PAIRS, delimiter=";"), "utf-8"),
        ("a.tsv", table(HEADER + PAIRS, delimiter="\t"), "utf-16"),
        ("a.txt", table(HEADER + PAIRS, delimiter="\t"), "utf-16"),  # Excel's "Unicode text"
        (
            "a.CSV",
            table([("My quiz", ""), ("", ""), (" Question", "ANSWER "), *PAIRS, ()]),
            "utf-8",
        ),
        ("a.csv", table([("Question",), *HEADER, *PAIRS]), "utf-8"),
        ("a.csv", table([("", *row, "") for row in HEADER + PAIRS], lineterminator="\n"), "utf-8"),
        ("a.json", json.dumps(OBJECTS, indent=2), "utf-16"),
        ("a.csv", table(HEADER + PAIRS[:1] + HEADER + PAIRS[1:]), "utf-8"),
        ("a.json", pandas.DataFrame(OBJECTS).to_json(), "utf-8"),
        ("a.json", pandas.DataFrame(OBJECTS).to_json(orient="index"), "utf-8"),
        ("a.json", json.dumps({"data": OBJECTS}), "utf-8"),
        ("a.jsonl", "\r\n" + lines(OBJECTS), "utf-8-sig"),
    ],
    ids=lambda value: value[:9],
)
def test_oddly_saved_copies_give_the_same_rows(name, text, encoding):
    Path(name).write_bytes(text.encode(encoding))
    assert read(name) == PAIRS


@pytest.mark.parametrize("seed", range(20))
def test_any_text_survives_a_table(seed):
    rng = random.Random(seed)
    words = ["a", "question", ",", ";", "\t", "|", '"', "\n", "é", "語", " ", "{x}", "answer"]
    pairs = [tuple(f"{n}{''.join(rng.choices(words, k=6))}." for _ in "qa") for n in range(5)]
    Path("a.csv").write_bytes(table(HEADER + pairs, delimiter=rng.choice(",;\t|")).encode())
    assert read("a.csv") == pairs


@pytest.mark.parametrize(
    ("page", "pair"),
    [
        ("cp1251", ("Какой город является столицей Франции и стоит на реке Сене?", "Париж")),
        ("cp1250", ("W którym mieście leży ulica Piotrkowska?", "Łódź")),
        ("cp1250", ("Ve kterém městě se vaří známé české pivo?", "Plzeň")),
        ("cp1252", ("¿Cuántos años tenía el niño de São João?", "£5 más")),
        ("cp1254", ("Türkiye'nin başkenti neresidir?", "Eskişehir değil")),
        ("cp1257", ("Kāda ir Latvijas galvaspilsēta?", "Rīga")),
        ("cp932", ("フランスの首都はどこですか。ひとことで答えてください。", "パリです")),
    ],
)
def test_other_windows_code_pages(page, pair, capsys):
    Path("a.csv").write_bytes(table([*HEADER, pair]).encode(page))
    assert read("a.csv") == [pair]
    assert capsys.readouterr().err.partition("it was read as ")[2].split()[0].endswith(page[2:])


def test_a_few_words_in_a_code_page_are_refused_unless_every_page_agrees():
    Path("a.csv").write_bytes(table([*HEADER, ("Where is Łódź?", "Poland")]).encode("cp1250"))
    with pytest.raises(trierl.UserError, match=r"too few words outside ASCII.*save it as UTF-8"):
        read("a.csv")
    Path("a.csv").write_bytes(table([*HEADER, ("Where is the café?", "Köln")]).encode("cp1252"))
    assert read("a.csv") == [("Where is the café?", "Köln")]


def test_plain_ascii_gets_no_warning(capsys):
    Path("a.csv").write_text("question,answer\nQ,A")
    assert read("a.csv") == [("Q", "A")] and "warning" not in capsys.readouterr().err


def test_a_workbook():
    book = openpyxl.Workbook()
    for row in [("My quiz",), *HEADER, *PAIRS, (12, 0.5)]:
        book.active.append(row)
    book.save("a.xlsx")
    assert read("a.xlsx") == [*PAIRS, ("12", "0.5")]


def test_prompts_that_differ_in_spacing_stay_together_and_a_stored_split_is_still_found():
    pairs = [(f"Q{gap}{n}", n) for n in range(50) for gap in (" ", "  ")]
    Path("a.csv").write_text(table(HEADER + pairs))
    task = trierl.custom_task(__file__)
    splits = trierl.load_splits(task, "a.csv")
    assert {x["answer"] for x in splits.train}.isdisjoint(x["answer"] for x in splits.test)
    stored = "ad825c59511fc36ff77d5a658306ede34b63c5f7182421f7ff2423ca5b2527e6"
    assert trierl.load_splits(task, "a.csv", known_hash=stored).hash == stored != splits.hash


def test_parquet():
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.Table.from_pylist(OBJECTS), "a.parquet")
    assert read("a.parquet") == PAIRS
    Path("a.parquet").write_text("half a download")
    with pytest.raises(trierl.UserError, match=r"a\.parquet: cannot read"):
        read("a.parquet")


USER = [{"role": "user", "content": "Q"}]
LISTED = "Q\nA. 1\nB. 0\nAnswer with the letter of the right choice."
REPLY = [{"role": "assistant", "content": "A"}]


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"prompt": "Q", "completion": "A"}, {}, ("Q", "A")),
        ({"Problem": "Q", "Solution": 5}, {}, ("Q", "5")),
        ({"input": "Q", "output": 5.0}, {}, ("Q", "5")),
        ({"question": 12, "answer": 0}, {}, ("12", "0")),
        ({"instruction": "Do", "input": "this", "output": "A"}, {}, ("Do\n\nthis", "A")),
        ({"instruction": "Do", "input": "", "output": "A"}, {}, ("Do", "A")),
        ({"messages": USER + REPLY}, {}, (USER, "A")),
        ({"messages": json.dumps(USER + REPLY)}, {}, (USER, "A")),
        ({"messages": USER + REPLY + USER, "answer": "B"}, {}, (USER + REPLY + USER, "B")),
        ({"prompt": USER, "completion": REPLY}, {}, (USER, "A")),
        ({"prompt": USER, "reward_model": {"style": "rule", "ground_truth": "A"}}, {}, (USER, "A")),
        (
            {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
            {},
            (USER, "A"),
        ),
        ({"EN": "Q", "x": {"y": "A"}}, {"prompt_column": "en", "answer_column": "x.y"}, ("Q", "A")),
        (
            {"prompt": "Q", "answer": "A", "solution": "S"},
            {"answer_column": "solution"},
            ("Q", "S"),
        ),
        ({"question": "Q", "answer": ["A", "B"]}, {"answer_column": "answer:any"}, ("Q", "A")),
        ({"prompt": json.dumps(USER), "answer": "A"}, {}, (USER, "A")),
        ({"messages": repr(USER + REPLY)}, {}, (USER, "A")),
        ({"prompt": USER + REPLY, "answer": "B"}, {}, (USER + REPLY, "B")),
        ({"messages": USER + REPLY, "label": False}, {"answer_column": "messages"}, (USER, "A")),
        (
            {"messages": [{"role": "user", "content": [{"type": "text", "value": "Q"}]}, *REPLY]},
            {},
            (USER, "A"),
        ),
        ({"question": "Q", "choices": ["1", "0"], "answer": 0}, {}, (LISTED, "A")),
        ({"question": "Q", "A": "1", "B": "0", "C": None, "answer": "b"}, {}, (LISTED, "B")),
        (
            {"question": "Q", "choices": {"text": ["1", "0"], "label": ["1", "2"]}, "answer": "2"},
            {},
            (LISTED, "B"),
        ),
        ({"question": "Q"}, {"reward": ["regex:yes"]}, ("Q", None)),
        (
            {"nums": [1, 2], "target": 3, "my note": "{target}", "answer": "A"},
            {"prompt_template": '{nums} to {target}, {my note} {{x}} {"a": 1}'},
            ('[1, 2] to 3, {target} {x} {"a": 1}', "A"),
        ),
    ],
)
def test_the_usual_shapes(row, options, expected):
    Path("a.jsonl").write_text(lines([row]))
    assert read("a.jsonl", **options) == [expected]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "question,answer\na,1\nb,2,3\n", "line 3: more cells"),
        ("a.csv", "question,answer,level\na,1,x\nb,2\n", "line 3: 2 cells, and the header has 3"),
        ("a.csv", 'question,answer\na,1\n"b,2\nc,3\n', "line 3: not valid CSV"),
        ("a.csv", "question,answer\na,1\nb,\n", r"line 3: the answer \(answer\) is empty"),
        ("a.csv", "question,answer\n,1\n", r"line 2: the prompt \(question\) is empty"),
        ("a.csv", "question,answer,answer\na,1,2\n", "line 1: two columns are named 'answer'"),
        ("a.csv", "question,answer,Answer\na,1,2\n", "line 2: two columns are named 'answer'"),
        (
            "a.csv",
            "question,problem,answer\na,b,c\n",
            "line 2: question and problem.*--prompt_column",
        ),
        ("a.csv", "question,answer,label\na,b,c\n", "line 2: answer and label.*--answer_column"),
        ("a.csv", "english,french\ncat,chat\n", "columns english, french.*--prompt_column"),
        ("a.csv", "question,french\ncat,chat\n", "line 2: no answer.*french.*--answer_column"),
        ("a.jsonl", '{"question": "a", "answer": 1}\n{"q": "b"}', "line 2: no prompt"),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', "line 1: expected a message"),
        (
            "a.jsonl",
            '{"messages": [{"role": "assistant", "content": "a"}]}',
            "line 1: .* from the user",
        ),
        (
            "a.jsonl",
            lines([{"messages": USER + REPLY, "label": True}]),
            "label and the last assist",
        ),
        ("a.jsonl", '{"question": NaN, "answer": 1}', "line 1: no prompt"),
        ("a.jsonl", '{"question": "a", "answer": NaN}', "line 1: no answer"),
        ("a.jsonl", '{"question": "a", "choices": ["x", "y"], "answer": 2}', "index from 0"),
        ("a.csv", 'question,choices,answer\na,"[1, 0]",1\n', "line 2: .*an index or a choice"),
        ("a.tsv", 'question\tanswer\n"a\t1\nb"\t2\n', "line 2: a cell opens a quote"),
        ("a.xlsx", "question,answer", "cannot read the workbook"),
        ("a.txt", "only\nprompts\n", "line 1: no answer"),
    ],
)
def test_an_ambiguous_or_ragged_file_is_refused_with_its_line_and_cause(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(trierl.UserError, match=f"{name}.*{message}"):
        read(name)


def test_a_long_cell_is_read():
    Path("a.csv").write_text(f"question,answer\n{'a' * 200_000},b")
    assert read("a.csv") == [("a" * 200_000, "b")]


def test_rewording_the_prompt_keeps_the_split():
    Path("a.csv").write_text(table(HEADER + [(f"Q{n}", n) for n in range(50)]))
    wordings = [{}, {"system_prompt": "Be brief"}, {"prompt_template": "Tell me: {question}"}]
    tasks = [trierl.custom_task(__file__, **options) for options in wordings]
    assert len({trierl.load_splits(task, "a.csv").hash for task in tasks}) == 1
