"""grpo_counting.py: its pictures, its reward and its order of rows."""

import runpy
from collections import Counter

import numpy as np
import pytest

import trierl
from tests.helpers import QUIET, ROOT, read_jsonl, run_script
from tests.vision_models import save_vision_model
from trierl.core.images import MARK
from trierl.run.order import order_of

SCRIPT = runpy.run_path(str(ROOT / "grpo_counting.py"))
TASK = SCRIPT["TASK"]


@pytest.mark.parametrize("style", ["usual", "other"])
def test_the_counts_are_those_of_the_pixels(style):
    from PIL import ImageColor

    colours, shapes, _ = SCRIPT["STYLES"][style]
    areas = {"triangle": 0.5, "circle": np.pi / 4, "square": 1.0}  # of the box around each
    for picture in map(str, range(8)):
        pixels = np.asarray(trierl.open_image(SCRIPT["draw"](picture, style)))
        cells = pixels.reshape(4, 128, 4, 128, 3).swapaxes(1, 2).reshape(16, 128, 128, 3)
        seen = []
        for colour, name in enumerate(colours):
            for mask in filter(np.any, (cells == ImageColor.getrgb(name)).all(-1)):
                area = mask.sum() / (mask.any(0).sum() * mask.any(1).sum())
                seen.append((colour, np.argmin([abs(areas[x] - area) for x in shapes])))
        for row in SCRIPT["questions_about"](picture):
            fits = [row["colour"] in (c, None) and row["shape"] in (s, None) for c, s in seen]
            assert row["count"] == sum(fits)


def test_a_blank_picture_has_the_same_question():
    rows = SCRIPT["questions_about"]("a") + SCRIPT["questions_about"]("b")
    usual, blank = TASK.prompts(rows), SCRIPT["make_task"]("blank").prompts(rows)
    assert [MARK.sub("", x) for x in usual] == [MARK.sub("", x) for x in blank]
    assert len({MARK.match(x)[0] for x in blank}) == 1


def test_the_reward_pays_only_the_count():
    right = [" 3.", "There are three.", "3 red circles in the image."]
    wrong = ["", "2 or 3", "33", "3, four", "3.5", "-3", "thirty-three", "3 in eleven", "not 3"]
    assert [x for x in right + wrong if TASK.reward({"count": 3}, x)] == right


@pytest.mark.parametrize("is_mixed", [False, True])
def test_rows_about_one_picture_come_together_and_each_once_an_epoch(is_mixed):
    rows = [row for picture in "abcde" for row in SCRIPT["questions_about"](picture)]
    task = trierl.mixture({"x": TASK, "y": TASK}) if is_mixed else TASK
    given = [{"source": "x", "row": row} for row in rows] if is_mixed else rows
    order = order_of(task, given, seed=0, rows_per_image=4)
    steps = [order.rows_for_step(4, step, full_batches=True) for step in range(1, 31)]
    steps = [[row["row"] if is_mixed else row for row in step] for step in steps]
    assert all(len({row["picture"] for row in step}) == 1 for step in steps)
    assert Counter(str(row) for step in steps[:15] for row in step) == Counter(map(str, rows))
    assert steps[:15] != steps[15:]


@pytest.mark.slow
def test_the_script_trains_and_every_style_is_scored(tmp_path, capsys):
    source = (ROOT / "grpo_counting.py").read_text()
    small = source.replace(
        str(SCRIPT["PICTURES"]).replace("'", '"'), str({"train": 4, "dev": 1, "test": 2})
    )
    (tmp_path / "counting.py").write_text(small)
    save_vision_model("smolvlm", "model")
    flags = "--model_name model --max_image_tokens 4 --max_steps 2 --batch_size 24 --output_dir run"
    run_script(tmp_path / "counting.py", flags, QUIET)
    assert len(read_jsonl("run/metrics.jsonl")) >= 2
    for style in SCRIPT["STYLES"]:
        run_script("eval.py", f"run --num_samples 0 --task_option style={style} --items {style}")
        assert len(read_jsonl(style)) == 24
