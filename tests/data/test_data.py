import json
import random
import unicodedata
from pathlib import Path

import pytest

import trierl
from tests.helpers import ROOT
from trierl.data.files import read_rows

TASK = trierl.load_task("name_reversal")
NAMES = ["emma", "Zoë", "Mary Ann", "NA", "007", "O'Neil"]
LINES = "\n".join(NAMES)


def names_of(rows):
    return [row["name"] for row in rows]


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("a.txt", LINES.encode()),
        ("no_suffix", LINES.encode()),
        ("a.txt", LINES.encode("utf-8-sig")),
        ("a.txt", LINES.encode("utf-16")),
        ("a.txt", LINES.encode("cp1252")),
        ("a.txt", unicodedata.normalize("NFD", LINES).encode()),
        ("a.txt", LINES.replace("\n", " \r\n\r\n\t").encode()),
        ("a.txt", LINES.replace("\n", "\r").encode()),
        ("a.json", json.dumps(NAMES, indent=1).encode("utf-8-sig")),
        ("a.json", json.dumps({"names": NAMES}).encode()),
        ("a.txt", json.dumps(NAMES).encode()),
        ("a.jsonl", json.dumps(NAMES, indent=1).encode()),
        ("a.JSONL", "\n\n".join(json.dumps({"Name": name}) for name in NAMES).encode()),
        ("a.json", "\n".join(json.dumps({"name": name}) for name in NAMES).encode()),
        ("a.csv", f"name\n{LINES}".encode()),
        ("a.csv", ("My list\n\nid;Name \n" + "".join(f'1;"{n}"\n;\n' for n in NAMES)).encode()),
        ("a.tsv", ("name\tn\n" + "".join(f"{n}\t1\n" for n in NAMES)).encode("utf-16")),
    ],
)
def test_files_as_people_save_them(file, content):
    Path(file).write_bytes(content)
    assert names_of(read_rows(Path(file), ["name"])) == NAMES


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("a.jsonl", '{"name": "a"}\n{"name": ', "line 2: not valid JSON"),
        ("a.jsonl", '{"name": "a"}\n{"nome": "b"}', "line 2: 'name' is missing"),
        ("a.json", '["a", null]', "row 2: expected a row with name"),
        ("a.json", '{"train": ["a", ""]}', "train row 2: 'name' is missing or empty"),
        ("a.json", '{"train": "a"}', "expected a list"),
        ("a.json", "[]", "no rows"),
        ("a.json", "[" * 100_000, "nested more than 100 levels"),
        ("a.csv", "first,last\na,b", "no header line names the columns name"),
        ("a.csv", "name,n\na,1\nb,2,3", "line 3: more cells"),
        ("a.csv", 'name\n"a\nb', "not valid CSV"),
        ("a.csv", "name\n", "no rows"),
        ("a.zip", "PK\3\4\24\0\0\0", "not a text file"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_named_with_its_row_and_cause(file, content, message):
    Path(file).write_text(content)
    with pytest.raises(trierl.UserError, match=f"^{file}.*{message}"):
        read_rows(Path(file), ["name"])


@pytest.mark.parametrize("seed", range(5))
def test_splits_share_no_name_and_ignore_the_files_order(seed):
    rng = random.Random(seed)
    names = ["".join(rng.choices("abcAB", k=5)) for _ in range(500)]
    Path("a.txt").write_text("\n".join(names))
    Path("b.txt").write_text("\n".join(rng.sample(names, len(names))))
    splits = trierl.load_splits(TASK, "a.txt", seed)
    assert sorted(names_of(splits.all)) == sorted(set(names))
    train, dev, test = (
        {name.lower() for name in names_of(rows)}
        for rows in (splits.train, splits.dev, splits.test)
    )
    assert not (train & dev or train & test or dev & test)
    assert len(test) == len(dev) == round(len(train | dev | test) / 10)
    assert trierl.load_splits(TASK, "b.txt", seed).hash == splits.hash
    assert trierl.load_splits(TASK, "a.txt", seed + 1).test != splits.test


def test_a_given_split_is_kept_and_its_leak_is_not_trained_on(capsys):
    given = {"name": "mine", "train": ["a", "b", "c", "a"], "dev": ["d"], "test": ["a", "B", "e"]}
    Path("split.json").write_text(json.dumps(given))
    splits = trierl.load_splits(TASK, "split.json")
    assert names_of(splits.all) == ["c", "d", "a", "B", "e"]
    assert "3 rows left out of train or dev" in capsys.readouterr().err


def test_the_bundled_names():
    names = (ROOT / "data/names.txt").read_text().split()
    assert len(set(names)) == len(names) >= 20_000
    assert all(name.isalpha() and name.islower() for name in names)
    assert trierl.load_splits(TASK).source == "bundled:data/names.txt"


def test_a_presets_tokenizer_loses_no_character():
    policy = trierl.load_policy("gpt-nano", special_tokens=TASK.special_tokens)
    text = " Zoë 太郎 , a .\n"
    assert policy.tokenizer.decode(policy.encode([text])[0]) == text
    assert len(policy.encode(["<|startoftext|>emma<|sep|>"])[0]) == 6
