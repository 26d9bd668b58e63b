"""Rows with images, in the forms that people have."""

import base64
from pathlib import Path

import datasets
import pandas as pd
import pyarrow
import pytest
from pyarrow import parquet

import trierl
from tests.core.test_image_store import data_url, noise, saved
from tests.data.test_reading import REPLY, USER, read, write
from trierl import Task, UserError, add_image
from trierl.chat.messages import read_messages
from trierl.core import image_store
from trierl.core.in_memory import InMemory

ROW = {"question": "Q", "answer": "A"}
PART = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


def chat(content, **columns):
    return {"messages": [{**USER, "content": content}, REPLY], **columns}


@pytest.fixture
def marks():
    """Of data/a.png and data/b.png."""
    Path("data").mkdir()
    for seed, name in enumerate("ab"):
        noise(seed).save(f"data/{name}.png")
    return {name: add_image(noise(seed)) for seed, name in enumerate("ab")}


def asked(data, **options):
    """What the user says in each row."""
    task = trierl.custom_task(**options)
    data = data if isinstance(data, str) else InMemory("data", data)
    prompts = task.prompts(trierl.load_splits(task, data).as_read)
    return ["|".join(x["content"] for x in p.messages if x["role"] == "user") for p in prompts]


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({**ROW, "image": "a.png"}, {}, "{a}Q"),
        ({**ROW, "Image Path": " a.png"}, {}, "{a}Q"),
        ({**ROW, "images": ["b.png", "a.png", "b.png"]}, {}, "{b}{a}{b}Q"),
        ({**ROW, "images": ["a.png"], "image": "b.png"}, {}, "{a}Q"),
        ({**ROW, "image_2": "b.png", "image_1": "a.png", "image_3": None}, {}, "{a}{b}Q"),
        ({**ROW, "image": "a.png", "image_url": "https://example.com/a"}, {}, "{a}Q"),
        ({**ROW, "image": "a.png", "image_path": "a.png"}, {}, "{a}Q"),
        ({**ROW, "image": "gone.png", "decoded_image": data_url(noise(1))}, {}, "{b}Q"),
        ({**ROW, "image": base64.b64encode(saved(noise(0))).decode()}, {}, "{a}Q"),
        ({**ROW, "images": [{"image": "a.png", "max_pixels": 9}]}, {}, "{a}Q"),
        ({**ROW, "image": "a.png", "mask": "b.png"}, {}, "{a}Q"),
        ({**ROW, "image": "a.png", "context": "C"}, {}, "{a}C\n\nQ"),
        ({**ROW, "image": "a.png"}, {"prompt_template": "Say: {question}"}, "{a}Say: Q"),
        ({**ROW, "image": "a.png"}, {"prompt_template": "{question} {image}"}, "Q {a}"),
        ({**ROW, "image": "a.png"}, {"prompt_template": "{question}<image>"}, "Q{a}"),
        ({**ROW, "images": ["a.png", "b.png"]}, {"prompt_template": "Q{images}"}, "Q{a}{b}"),
        ({**ROW, "x": "a.png", "image": "b.png"}, {"image_column": "x"}, "{a}Q"),
        ({**ROW, "x": "a.png", "y": "b.png"}, {"image_column": "y,x"}, "{b}{a}Q"),
        ({**ROW, "image": "gone.png"}, {"image_column": "none"}, "Q"),
        ({**ROW, "image": "gone.png"}, {"reader_version": 2}, "Q"),
        (
            {**ROW, "question": "<image> or <image>?", "images": ["b.png", "a.png"]},
            {},
            "{b} or {a}?",
        ),
        ({**ROW, "question": "Is <image> a tag?"}, {}, "Is <image> a tag?"),
        ({**ROW, "question": "Is <image> a tag?", "images": []}, {}, "Is <image> a tag?"),
        (chat("Q", image="a.png"), {"system_prompt": "S"}, "{a}Q"),
        (chat("", image="a.png"), {}, "{a}"),
        (chat([text("Q"), PART], image="a.png"), {}, "Q{a}"),
        (chat([PART, text("<image>"), PART], images=["a.png", "b.png"]), {}, "{a}<image>{b}"),
        (chat([{**PART, "text": None, "image": None}, text("Q")], image="a.png"), {}, "{a}Q"),
        (chat([{**PART, "path": "b.png"}, PART], images=["a.png"]), {}, "{b}{a}"),
        (chat([{**PART, "image": "a.png"}, {**PART, "url": "b.png"}]), {}, "{a}{b}"),
        (chat([{"type": "image_url", "image_url": {"url": data_url(noise(0))}}]), {}, "{a}"),
        (
            {
                "conversations": [
                    *(
                        {"from": "human", "value": "<image>\nQ"},
                        {"from": "gpt", "value": "<image>"},
                    ),
                    *({"from": "human", "value": "R<image>"}, {"from": "gpt", "value": "A"}),
                ],
                "images": ["a.png", "b.png"],
            },
            {},
            "{a}\nQ|R{b}",
        ),
    ],
)
def test_where_images_go(row, options, expected, marks):
    assert asked(write([row], "data/a.jsonl"), **options) == [expected.format(**marks)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({**ROW, "image": "gone.png"}, "column image, the image .*data/gone.png is missing"),
        ({**ROW, "image": "cut.png"}, "cut.png cannot be read: .*truncated"),
        ({**ROW, "images": ["a.png", "https://example.com/b"]}, "nothing is fetched"),
        ({**ROW, "image_url": "https://example.com/b?id=7"}, "nothing is fetched"),
        (chat([{**PART, "url": "https://example.com/b.png"}]), "nothing is fetched"),
        (chat("<image><image>", image="a.png"), "2 <image> marks, and the row has 1 image"),
        (chat([PART], images=["a.png", "b.png"]), "1 image part, and the row has 2 images"),
        (chat([PART], images=[]), "no image for it"),
        ({**ROW, "question": "<image>Q"}, "<image> mark, and the row has no image"),
        ({**ROW, "question": "<image>Q", "image": ""}, "<image> mark, and the row has no image"),
        ({**ROW, "image": "a.png", "video": "a.mp4"}, "video or audio"),
        ({**ROW, "image": "a.mp4"}, "video or audio"),
        ({**ROW, "image": "b"}, "--image_column image"),
        ({**ROW, "chart": "a.png"}, "--image_column chart"),
        ({"messages": [USER, {**REPLY, "content": [{**PART, "path": "a.png"}]}]}, "only text"),
    ],
)
def test_refused_with_its_row(row, message, marks):
    Path("data/cut.png").write_bytes(saved(noise(size=(64, 64)))[:-2000])
    with pytest.raises(UserError, match=f"data/a.jsonl, (line|row) 2: .*{message}"):
        read(write([{**ROW, "image": "a.png"}, row], "data/a.jsonl"))


@pytest.mark.parametrize("file", ["data/a.jsonl", "data/rows/a.jsonl", "other/rows/a.jsonl"])
def test_paths_start_beside_the_file_or_above_it_or_here(file, marks):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    start = "data/" if file.startswith("other") else ""
    rows = [{**ROW, "image": str(Path("data/b.png").absolute())}, {**ROW, "image": f"{start}a.png"}]
    assert asked(write(rows, file)) == [f"{marks['b']}Q", f"{marks['a']}Q"]


def test_a_missing_image_is_not_taken_from_another_folder(marks):
    noise(5).save("c.png")
    with pytest.raises(UserError, match=r"line 2: .*data/c\.png is missing"):
        read(write([{**ROW, "image": "a.png"}, {**ROW, "image": "c.png"}], "data/a.jsonl"))


def test_a_table_with_paths_and_rows_with_none(marks):
    Path("data/a.csv").write_text("question,images,answer\nQ,a.png ,A\nR,,A\nS,\"['b.png']\",A\n")
    assert asked("data/a.csv") == [f"{marks['a']}Q", "R", f"{marks['b']}S"]


def test_each_source_gives_the_same_rows(marks):
    rows = [{**ROW, "images": [noise(0), noise(1)]}, {**ROW, "images": []}]
    expected = [f"{marks['a']}{marks['b']}Q", "Q"]
    dataset = datasets.Dataset.from_list(rows)
    dataset = dataset.cast_column("images", datasets.List(datasets.Image()))
    Path("hub").mkdir()
    dataset.to_parquet("hub/train.parquet")
    bare = [{**ROW, "images": [saved(x) for x in row["images"]]} for row in rows]
    parquet.write_table(pyarrow.Table.from_pylist(bare), "bare.parquet")
    sources = [rows, iter(rows), bare, pd.DataFrame(rows), dataset, dataset.to_iterable_dataset()]
    for data in [*sources, "hub/train.parquet", "hf:hub", "bare.parquet"]:
        assert asked(data) == expected


def test_a_data_sets_jpegs_are_kept_as_they_are_and_its_transform_is_applied():
    jpeg = saved(noise(), "JPEG")
    dataset = datasets.Dataset.from_list([{**ROW, "image": {"bytes": jpeg, "path": None}}])
    dataset = dataset.cast_column("image", datasets.Image())
    assert asked(dataset) == [f"{add_image(jpeg)}Q"]
    changed = dataset.with_transform(lambda batch: {**batch, "image": [noise(9)]})
    assert asked(changed) == [f"{add_image(noise(9))}Q"]


@pytest.mark.parametrize("content", [b"<html>", saved(noise(size=(64, 64)))[:-2000]], ids=len)
def test_broken_bytes_are_refused_with_their_row(content):
    rows = [{**ROW, "image": {"bytes": x, "path": "a.png"}} for x in (saved(noise()), content)]
    parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet")
    with pytest.raises(UserError, match=r"a\.parquet, row 2: .*be read"):
        read("a.parquet")


def test_images_under_another_name_are_not_left_out_unasked():
    rows = [{**ROW, "chart": noise()}]
    for options in ({}, {"prompt_template": "{question}"}):
        with pytest.raises(UserError, match=r"row 1: .*--image_column chart"):
            asked(rows, **options)
    assert asked(rows, image_column="chart") == [f"{add_image(noise())}Q"]
    assert asked(rows, prompt_template="{question}{chart}") == [f"Q{add_image(noise())}"]


def test_a_misspelt_image_column_is_refused(marks):
    rows = [{**ROW, "image": "data/a.png"}]
    with pytest.raises(UserError, match="--image_column: 'imge' is not among the columns"):
        asked(rows, image_column="imge", prompt_template="{question}")
    assert asked([ROW], image_column="image") == ["Q"]  # as a mixture may have a file of text


def test_an_agent_gets_a_path_that_it_can_open(marks):
    Path("agent.py").write_text("def play(row, base_url):\n    return 1.0\n")
    task = trierl.custom_task(agent="agent.py:play")
    (row,) = trierl.load_splits(task, write([{**ROW, "image": "a.png"}], "data/a.jsonl")).as_read
    assert row["image"] == marks["a"]
    assert trierl.data.values.as_in_file(row)["image"] == str(Path("data/a.png").absolute())


def test_messages_from_outside_open_no_file(marks):
    for source in ("data/a.png", f"file://{Path.cwd()}/data/a.png", "http://localhost/a.png"):
        for part in (
            {**PART, "image": source},
            {"type": "image_url", "image_url": {"url": source}},
        ):
            with pytest.raises(ValueError, match="no file or address is opened"):
                read_messages([{**USER, "content": [part]}])
    part = {"type": "image_url", "image_url": {"url": data_url(noise(0)), "detail": "low"}}
    (message,) = read_messages([{**USER, "content": [text("Q"), part]}])
    assert message == {**USER, "content": f"Q{marks['a']}"}


# A task's own rows and prompt


def own_task(rows, prompt=lambda row: f"{row['image']}Q", **fields):
    return Task(rows=rows, prompt=prompt, reward=lambda row, completion: 0.0, **fields)


@pytest.mark.parametrize(
    "prompt",
    [
        lambda row: f"{row['image']}Q",
        lambda row: "<image>Q",
        lambda row: [{**USER, "content": [PART, text("Q")]}],
        lambda row: [{**USER, "content": [{**PART, "image": row["image"]}, text("Q")]}],
        lambda row: [{**USER, "content": [{**PART, "image": noise(0)}, text("Q")]}],
        lambda row: [{**USER, "content": [{**PART, "path": Path("data/a.png")}, text("Q")]}],
    ],
)
def test_a_tasks_prompt(prompt, marks):
    file = write([{"image": "a.png"}], "data/a.jsonl")
    for rows in (file, [{"image": noise(0)}], lambda seed: [{"image": noise(0)}]):
        task = own_task(rows, prompt)
        (row,) = trierl.load_splits(task).as_read
        assert row == {"image": marks["a"]}
        (made,) = task.prompts([row])
        assert made.uses_template
        assert made.messages == [{**USER, "content": f"{marks['a']}Q"}]


def test_an_image_that_rows_share_is_read_once(monkeypatch):
    def rows(seed):
        for number in range(20):
            image = noise(number)  # its id is free for a later one
            yield from ({"image": image, "n": n} for n in range(5))

    added, add = [], image_store._add_pixels
    monkeypatch.setattr(image_store, "_add_pixels", lambda x: added.append(1) or add(x))
    found = trierl.load_splits(own_task(rows)).as_read
    assert len(added) == 20
    assert [trierl.open_image(row["image"]) for row in found[::5]] == list(map(noise, range(20)))


def test_a_tasks_file_names_are_text_unless_some_are_images(marks):
    rows = [{"image": "gone.png"}, {"image": "https://example.com/a.png"}]
    assert trierl.load_splits(own_task(rows)).as_read == rows
    with pytest.raises(UserError, match=r"row 1: .*gone\.png"):
        trierl.load_splits(own_task([*rows, {"image": "data/a.png"}]))
