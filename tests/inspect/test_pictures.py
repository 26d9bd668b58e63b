"""Thumbnails of logged pictures, and how `trierl inspect` and the report show them."""

import base64
import io
import re
from pathlib import Path

import pytest
from PIL import Image

from tests.inspect.test_inspect import Page, inspect  # noqa: F401
from tests.inspect.test_inspect_checks import write_run
from trierl.core.image_store import add_image
from trierl.core.images import MARK
from trierl.evaluation.items import Item
from trierl.evaluation.page import write_page
from trierl.evaluation.summary import summarize_items
from trierl.run import thumbnails
from trierl.run.thumbnails import FOLDER, Thumbnails, find_thumbnail


def plain(colour, size=(1000, 500)):
    return add_image(Image.new("RGB", size, colour))


def name_of(mark):
    return f"{MARK.fullmatch(mark)[1]}.jpg"


def strongest_channels(page):
    """Of each picture on the page, in order: 0 for a red one, 1 for green and 2 for blue."""
    found = re.findall(r'<img src="data:image/jpeg;base64,([^"]*)"', Path(page).read_text())
    images = [Image.open(io.BytesIO(base64.b64decode(x))) for x in found]
    assert all(image.size == (320, 160) for image in images)
    return [max(range(3), key=image.getpixel((0, 0)).__getitem__) for image in images]


def conversation(written, shown):
    return [{"role": "assistant", "content": written}, {"role": "tool", "content": shown}]


def test_inspect_shows_what_the_model_saw_and_not_what_it_spelled(inspect):  # noqa: F811
    red, green, blue = map(plain, ["red", "green", "blue"])
    lost = "<image:0123456789abcde>"
    example = {"prompt": f"{red}{lost}<img src=x>", "completion": green, "reward": 1}
    example["messages"] = conversation(green, blue)
    run = write_run(group=lambda *_: [example], steps=1)
    Thumbnails(run).keep([example])
    assert {x.name for x in (run / FOLDER).iterdir()} == {name_of(red), name_of(blue)}

    Thumbnails(run).keep([{"prompt": green}])
    printed = inspect("run", "--report", "a.html")
    assert f"{red}  {run / FOLDER / name_of(red)}\n  {lost}  not kept\n  {blue}  run" in printed
    assert name_of(green) not in printed
    assert strongest_channels("a.html") == [0, 2] * 2  # as the late group, and as the best
    assert "<img src=x>" in Page("a.html").text


def test_only_a_digest_names_a_thumbnail_and_only_a_jpeg_is_embedded(inspect):  # noqa: F811
    red = plain("red")
    run = write_run(group=lambda *_: [{"prompt": red, "completion": "", "reward": 1}], steps=1)
    (run / FOLDER).mkdir()
    (run / "other.jpg").write_text("notes")
    (run / FOLDER / name_of(red)).write_text("notes")
    assert find_thumbnail(run, "../other") is None
    inspect("run", "--report", "a.html")
    assert "img" not in Page("a.html").tags


def test_a_full_folder_keeps_the_first_and_the_latest(monkeypatch):
    monkeypatch.setattr(thumbnails, "MOST_FILES", 5)
    monkeypatch.setattr(thumbnails, "FIRST_FILES", 2)
    marks = [plain((n, 0, 0), (4, 4)) for n in range(9)]
    kept = Thumbnails(Path())
    for number in [0, 1, 2, 3, 4, 0, 2, 5, 6]:
        kept.keep([{"prompt": marks[number]}])
    assert {x.name for x in Path(FOLDER).iterdir()} == {name_of(marks[n]) for n in (0, 1, 2, 5, 6)}

    Path(FOLDER, f".{name_of(marks[3])}.partial").write_text("left by a kill")
    Thumbnails(Path()).keep([{"prompt": marks[7] + marks[8]}])
    names = {x.name for x in Path(FOLDER).iterdir()}
    assert len(names) == 5 and names > {name_of(marks[7]), name_of(marks[8])}


def test_text_leaves_no_folder_and_a_failed_write_is_one_warning(capsys):
    Thumbnails(Path()).keep([{"prompt": "<image:0123456789abcde>"}])
    assert not Path(FOLDER).exists()
    Path(FOLDER).write_text("in the way")
    Thumbnails(Path()).keep([{"prompt": plain("red") + plain("blue")}])
    assert capsys.readouterr().err.count("logged without its picture") == 1


@pytest.mark.parametrize("checkpoints", [1, 2])
def test_the_page_of_an_evaluation_embeds_its_own_pictures(checkpoints):
    red, green, blue = map(plain, ["red", "green", "blue"])
    item = Item({}, f"{red}<b>What?", "red", green, 0.0, False)
    item.messages = conversation(green, blue)
    summary = {"checkpoint": "a", "task": "custom", **summarize_items([item])}
    write_page(Path("a.html"), [("a", summary, [item])] * checkpoints)
    assert strongest_channels("a.html") == [0, *[2] * checkpoints]
    assert "<b>What?" in Page("a.html").text
