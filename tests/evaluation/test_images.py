"""eval.py on rows with images, and --ask with --image."""

import json
from collections import Counter
from pathlib import Path

import pytest

import trierl
from tests.helpers import QUIET, error_of, eval_json, read_jsonl, run_script
from tests.vision_models import picture, save_vision_model
from trierl.core.image_store import add_image
from trierl.core.images import MARK
from trierl.core.stats import wilson_interval
from trierl.engine.vision import Vision
from trierl.evaluation import read_question, score_policy

PICTURES = 6


@pytest.fixture
def model(built_once):
    return built_once("sees-qwen3_vl", lambda folder: save_vision_model("qwen3_vl", folder))


@pytest.fixture
def rows():
    """Three questions about each picture, far apart in rows.jsonl."""
    for n in range(PICTURES):
        picture(n).save(f"{n}.png")
    asked = [(question, n) for question in ("What?", "Why?", "Who?") for n in range(PICTURES)]
    rows = [{"image": f"{n}.png", "question": text, "answer": "yes"} for text, n in asked]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return rows


def test_the_tower_runs_once_for_each_picture_in_a_cache_too_small_for_all(
    model, rows, monkeypatch
):
    task = trierl.custom_task(reward=["exact"])
    rows = [{**row, "image": add_image(row["image"])} for row in rows]
    how = {"max_new_tokens": 3, "num_samples": 2}
    roomy = score_policy(task, rows, trierl.load_policy(str(model), device="cpu"), **how)

    policy, reference = (trierl.load_policy(str(model), device="cpu") for _ in range(2))
    digest = MARK.fullmatch(rows[0]["image"])[1]
    size = reference.vision.encode(digest).states.nbytes
    assert policy.vision.bytes_of(digest) == size
    policy.vision.cache_bytes = 4 * size
    runs, run_tower = Counter(), Vision._run_tower
    monkeypatch.setattr(Vision, "_run_tower", lambda *x: runs.update([x]) or run_tower(*x))
    items = score_policy(task, rows, policy, **how, reference=reference)
    assert [n for (vision, _), n in runs.items() if vision is policy.vision] == [1] * PICTURES
    assert [item.row for item in items] == rows
    assert [(x.completion, x.sampled) for x in items] == [(x.completion, x.sampled) for x in roomy]
    assert len({text for item in items for text in item.sampled}) > 30
    assert max(abs(item.kl) for item in items) < 1e-4


def test_a_file_with_images_is_scored_by_picture_and_shown(model, rows, capsys):
    flags = "--data rows.jsonl --reward exact --max_new_tokens 3 --items a.jsonl --report a.html"
    (summary,) = eval_json(capsys, model, flags)
    assert summary["n"] == 18 and summary["ci95"] == list(wilson_interval(0, PICTURES))
    assert Path("a.html").read_text().count('<img src="data:image/jpeg') == 3
    assert {len(MARK.findall(item["prompt"])) for item in read_jsonl("a.jsonl")} == {1}


def test_ask_shows_the_pictures_in_order(model, rows, capsys):
    flags = "--task custom --reward exact --max_new_tokens 3 --ask Which? --image"
    (answer,) = eval_json(capsys, model, flags, "1.png 0.png")
    assert answer["prompt"] == f"{add_image('1.png')}{add_image('0.png')}Which?"
    assert "--image: the image" in error_of(capsys, "eval.py", model, flags, "missing.png")
    assert "goes with --ask" in error_of(capsys, "eval.py", model, "--image 0.png")


def test_ask_puts_pictures_where_the_task_reads_them(rows):
    a, b = add_image("0.png"), add_image("1.png")

    def prompt_of(task, text, *files):
        return task.prompts([read_question(text, task, files)])[0]

    def own(prompt, *fields):
        return trierl.Task(prompt=prompt, reward=lambda row, text: 0, fields=fields)

    def custom(**options):
        return trierl.custom_task(reward=["exact"], **options)

    assert prompt_of(custom(), "Is <image> like <image>?", "0.png", "1.png") == f"Is {a} like {b}?"
    assert prompt_of(custom(), '{"question": "Q", "answer": "3"}', "0.png") == f"{a}Q"
    assert prompt_of(custom(image_column="scan"), "Q", "0.png") == f"{a}Q"
    assert prompt_of(custom(prompt_template="{photo}: {q}"), "Q", "0.png") == f"{a}: Q"
    task = own(lambda row: f"{row['q']} {row['image']}", "image", "q")
    assert prompt_of(task, "Q", "1.png") == f"Q {b}"
    with pytest.raises(trierl.UserError, match="has no place for it"):
        prompt_of(own(lambda row: row["q"], "q"), "Q", "0.png")


def test_distillation_shows_the_teacher_the_pictures(model, rows):
    for n in range(PICTURES, 30):
        picture(n).save(f"{n}.png")
    many = [{**rows[0], "image": f"{n}.png"} for n in range(30)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, many)))
    size = "--max_steps 1 --batch_size 2 --max_new_tokens 4 --eval_interval 0 --output_dir run"
    data = "--task custom --data rows.jsonl --reward exact"
    run_script("examples/distill.py", size, data, QUIET, "--model_name", model, "--teacher", model)
    assert abs(read_jsonl("run/metrics.jsonl")[0]["train/teacher_kl"]) < 1e-4
    assert len(list(Path("run/sample_thumbnails").iterdir())) == 1
