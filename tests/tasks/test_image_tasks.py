"""Splits, records and rewards of rows with images."""

import base64
import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import trierl
from tests.core.test_image_store import noise
from tests.data.test_images import PART, ROW, own_task, text
from tests.data.test_reading import USER, warnings, write
from tests.vision_models import picture, save_vision_model
from trierl import UserError, add_image
from trierl.core import image_store
from trierl.core.image_store import digests_in
from trierl.preflight.data_checks import _data_warnings
from trierl.preflight.tricks import _replies
from trierl.run.changes import check_same_work, describe_work
from trierl.tasks.trained_rows import HASH_BYTES, record_of_training, unseen_rows


def splits_of(rows, **options):
    task = trierl.custom_task(rows=rows, **options)
    return task, trierl.load_splits(task)


def images_by_side(task, splits):
    return [set(digests_in(task.prompts(x))) for x in (splits.train, splits.dev, splits.test)]


def drawn(row):
    return [{**USER, "content": [{**PART, "image": noise(row["seed"])}, text(row["question"])]}]


def seen_in(task, splits):
    packed = base64.b64decode(record_of_training(task, splits))
    return frozenset(packed[i : i + HASH_BYTES] for i in range(0, len(packed), HASH_BYTES))


@pytest.mark.parametrize("questions", [1, 3])
@pytest.mark.parametrize("kind", ["custom", "own", "own question", "drawn"])
def test_one_question_over_many_pictures_splits_by_picture(kind, questions):
    rows = [
        {"question": f"Q{n}", "answer": "A", "seed": seed, "image": noise(seed)}
        for seed in range(30)
        for n in range(questions)
    ]
    task = {
        "custom": trierl.custom_task(rows=rows),
        "own": own_task(rows, lambda row: row["image"] + row["question"]),
        "own question": own_task(rows, question=lambda row: (row["seed"], row["question"])),
        "drawn": own_task([{**row, "image": None} for row in rows], drawn),
    }[kind]
    splits = trierl.load_splits(task)
    assert list(map(len, images_by_side(task, splits))) == [24, 3, 3]
    assert len(splits.all) == len(rows)


@pytest.mark.parametrize("seed", range(5))
def test_rows_that_share_any_picture_stay_together_in_any_order(seed):
    rng = np.random.default_rng(seed)
    pictures = [noise(number) for number in range(150)]
    rows = [
        {**ROW, "question": f"Q{n}", "images": [pictures[i] for i in rng.choice(150, n % 4)]}
        for n in range(60)
    ]
    task, splits = splits_of(rows)
    sides = images_by_side(task, splits)
    assert sum(map(len, sides)) == len(set.union(*sides)) == len(splits.images)
    assert len(splits.all) == 60
    assert splits.dev
    assert splits_of(rows[::-1])[1].hash == splits.hash


def test_a_tasks_question_keeps_several_pictures_together():
    rows = [{"patient": n // 3, "image": noise(n)} for n in range(60)]
    splits = trierl.load_splits(own_task(rows, question=lambda row: row["patient"]))
    sides = (splits.train, splits.dev, splits.test)
    assert [len({row["patient"] for row in side}) for side in sides] == [16, 2, 2]
    assert len(splits.images) == 60


def test_a_picture_in_every_row_ties_none_together(capsys):
    rows = [{**ROW, "images": [noise(99), noise(n)]} for n in range(30)]
    task, splits = splits_of(rows)
    assert (len(splits.train), len(splits.test)) == (24, 3)
    others = trierl.custom_task(rows=[{**ROW, "question": f"Q{n}"} for n in range(30)])
    mixed = trierl.mixture({"a": task, "b": others})
    splits = trierl.load_splits(mixed)
    assert unseen_rows(mixed, splits.test, seen_in(mixed, splits)) == splits.test
    assert not warnings(capsys)
    splits_of([*rows, ROW])
    assert "many rows share an image" in warnings(capsys)[0]


def test_eval_data_and_other_sources_take_their_pictures_out_of_training():
    for number in range(30):
        noise(number).save(f"{number}.png")
    data = write([{**ROW, "image": f"{n}.png"} for n in range(30)])
    task = trierl.custom_task()
    alone = trierl.load_splits(task, data)
    trained = alone.train[0]["image"]
    trierl.open_image(trained).save("copy.bmp")
    dev = write([{**ROW, "question": "Other", "image": "copy.bmp"}], "dev.jsonl")
    splits = trierl.load_splits(task, data, eval_data=dev)
    assert splits.overlapping == 1
    assert trained not in [row["image"] for row in splits.train]

    held_out = {"train": [ROW], "test": [{**ROW, "question": "Other", "image": trained}]}
    sources = {"a": trierl.custom_task(rows=data), "b": trierl.custom_task(rows=held_out)}
    assert trierl.load_splits(trierl.mixture(sources)).of_source("a").train == alone.train[1:]


def test_a_trained_picture_is_seen_under_any_question():
    task, splits = splits_of([{**ROW, "image": noise(n)} for n in range(30)])
    reworded = [{**row, "question": "Other"} for row in (splits.train[0], splits.test[0])]
    assert unseen_rows(task, reworded + splits.test, seen_in(task, splits)) == [
        reworded[1],
        *splits.test,
    ]


@pytest.mark.parametrize("is_in_rows", [True, False])
def test_a_resume_says_that_a_picture_has_changed(is_in_rows):
    for number in range(10):
        noise(number).save(f"{number}.png")
    data = write([{**ROW, "image" if is_in_rows else "n": f"{n}.png"} for n in range(10)])
    task = trierl.custom_task(rows=data)
    if not is_in_rows:
        task = own_task(data, lambda row: [{**USER, "content": [{**PART, "path": row["n"]}]}])
    splits = trierl.load_splits(task)
    record = json.loads(json.dumps(describe_work("script", task, splits)))
    record["flags"] = {"data": splits.source, "split_seed": 0}
    config = SimpleNamespace(output_dir="run", split_seed=0)
    noise(3).save("3.png", compress_level=0)  # the same picture
    check_same_work(config, record, task, trierl.load_splits(task))
    noise(33).save("3.png")
    with pytest.raises(UserError, match="images have changed"):
        check_same_work(config, record, task, trierl.load_splits(task))


def test_a_stored_run_that_read_paths_as_text_keeps_its_split(capsys):
    noise().save("a.png")
    rows = [{**ROW, "question": f"Q{n}", "image": "a.png"} for n in range(10)]
    task = own_task(rows, lambda row: row["question"])
    Path("a.png").rename("away.png")
    stored = trierl.load_splits(task)
    Path("away.png").rename("a.png")
    assert trierl.load_splits(task).train != stored.train
    assert trierl.load_splits(task, known_hash=stored.hash) == stored
    assert splits_of(rows, reader_version=2)[1].all[0]["image"] == "a.png"
    assert "leaves images out of the prompt" in warnings(capsys)[0]


def test_one_question_about_other_pictures_is_no_repeated_prompt():
    rows = [{**ROW, "answer": str(n), "image": noise(n // 2)} for n in range(20)]
    for own, count in ((rows[::2], 0), (rows, 1)):
        task, splits = splits_of(own)
        assert len(_data_warnings(task, splits.all, task.prompts(splits.all))) == count


def test_no_rule_or_trick_reads_a_digest():
    task, splits = splits_of([{**ROW, "question": "How many?", "image": noise()}], reward=["math"])
    (row,) = splits.all
    assert trierl.rewards.adapter._question(task.shape, row).strip() == "How many?"
    (replies,) = _replies(task, [row], task.prompts([row]))
    assert replies["prompt"] == "How many?"
    assert "image" not in replies["loop"]


def test_an_image_is_no_answer():
    with pytest.raises(UserError, match="row 1: the answer is an image"):
        splits_of([{**ROW, "answer": noise()}])
    task = replace(own_task([]), solution=lambda row: row["image"])
    with pytest.raises(UserError, match="writes only text"):
        task.solutions([{"image": add_image(noise())}])


def test_a_trl_reward_gets_what_trl_gives_and_decodes_nothing_unasked(monkeypatch):
    from trl.data_utils import prepare_multimodal_messages

    given = {}

    def reward(completions, **keywords):
        given.update(keywords, completions=completions)
        return [0.0] * len(completions)

    noise(1).save("b.png")
    prompt = [{"role": "system", "content": "S"}, USER]
    rows = [{"prompt": prompt, "images": [noise(0)]}, {"prompt": prompt, "image_path": "b.png"}]
    task, splits = splits_of(rows, reward=[trierl.core.in_memory.InMemory("reward", reward)])
    loaded, load = [], image_store.load_image
    monkeypatch.setattr(image_store, "load_image", lambda x: loaded.append(x) or load(x))
    task.score(splits.as_read, ["x", "y"])
    assert not loaded
    assert given["completions"][0] == [{"role": "assistant", "content": "x"}]
    assert given["image_path"] == [None, str(Path("b.png").absolute())]
    (image,) = given["images"][0]
    assert isinstance(image, Image.Image)
    assert np.array_equal(image, noise(0))
    part = given["prompts"][0][1]["content"][0]
    part["image"] = part["image"].copy()
    assert given["prompts"][0] == prepare_multimodal_messages(prompt, [noise(0)])


@pytest.mark.slow
def test_a_worker_and_forked_rewards_see_the_pictures_and_a_resume_checks_them():
    save_vision_model("smolvlm", "model")
    Path("data").mkdir()
    for number in range(12):
        picture(2000 + number).save(f"data/{number}.png")
    data = write([{**ROW, "image": f"{n}.png", "n": n} for n in range(12)], "data/a.jsonl")
    Path("reward.py").write_text(
        "import trierl\nfrom tests.vision_models import picture\n"
        "def sees(row, completion):\n"
        "    return float(trierl.open_image(row['image']) == picture(2000 + row['n']))\n"
    )
    flags = {"output_dir": "run", "report_to": "none", "device": "cpu"}
    result = trierl.train(
        **flags,
        model_name="model",
        data=data,
        reward="reward.py:sees",
        reward_workers=2,
        max_staleness=1,
        max_steps=2,
        batch_size=2,
        max_new_tokens=2,
    )
    assert [x["train/reward"] for x in result.metrics if "train/reward" in x] == [1.0, 1.0]
    picture(3000).save("data/3.png")
    with pytest.raises(UserError, match="images have changed"):
        trierl.train(**flags, resume=True, max_steps=3)
