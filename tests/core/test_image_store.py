"""Pictures as people save them, and one store for all the processes of a run."""

import base64
import io
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.helpers import ROOT
from trierl import UserError, add_image, open_image
from trierl.core import pixels, scratch
from trierl.core.image_store import digests_in, image_bytes, image_size, with_pil_images


def noise(seed=0, size=(12, 8)):
    levels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
    return Image.fromarray(levels)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(saved(image)).decode()


def test_every_form_of_one_picture_has_one_mark():
    image = noise(1)
    Path("in here").mkdir()
    image.save("in here/a.png")
    mark = add_image("a.png", "in here")
    forms = [
        *(image, mark, Path("in here/a.png"), "in here\\a.png", Image.open("in here/a.png")),
        *(saved(image, kind) for kind in ("PNG", "BMP", "TIFF", "PPM")),
        saved(image, "WEBP", lossless=True),
        *(data_url(image), data_url(image).partition(",")[2].rstrip("=")),
        {"bytes": saved(image), "path": "gone.png"},
        {"bytes": None, "path": f"file://{Path.cwd()}/in here/a.png"},
        image.convert("RGBA"),
    ]
    assert {add_image(form) for form in forms} == {mark}
    assert open_image(mark) == image
    assert add_image(noise(2)) != mark


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(("orientation", "turn"), [(3, 180), (6, 90), (8, 270)])
def test_a_rotation_tag_is_applied_once(kind, orientation, turn):
    upright = Image.new("RGB", (64, 32), "white")
    upright.paste("black", (0, 0, 16, 16))
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = saved(upright.rotate(turn, expand=True), kind, exif=exif)
    for given in (content, Image.open(io.BytesIO(content))):
        (digest,) = digests_in(add_image(given))
        image = open_image(given)
        assert image.size == image_size(digest) == (64, 32)
        assert np.abs(np.asarray(image, int) - np.asarray(upright)).mean() < 2
        assert not image.getexif()
        assert digests_in(add_image(image_bytes(digest))) == [digest]


def palette():
    image = Image.new("P", (2, 1))
    image.putpalette([0, 0, 0, 255, 0, 0])
    image.putpixel((1, 0), 1)
    return image


def row_of(values, dtype):
    return Image.fromarray(np.array([values], dtype))


WHITE, BLACK, RED, GREY = (255, 255, 255), (0, 0, 0), (255, 0, 0), (128, 128, 128)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (saved(row_of([(0, 0, 0, 0), (0, 0, 0, 127)], np.uint8)), [WHITE, GREY]),
        (saved(row_of([(0, 0), (0, 255)], np.uint8)), [WHITE, BLACK]),
        (saved(row_of([BLACK, RED], np.uint8), transparency=BLACK), [WHITE, RED]),
        (saved(palette()), [BLACK, RED]),
        (saved(palette(), transparency=0), [WHITE, RED]),
        (saved(palette(), "GIF", transparency=0), [WHITE, RED]),
        (saved(Image.new("CMYK", (1, 1), (0, 255, 255, 0)), "JPEG", quality=100), [RED]),
        (saved(row_of([0, 200, 32896, 65535], np.uint16)), [BLACK, (1, 1, 1), GREY, WHITE]),
        (saved(row_of([32896, 65535], ">u2"), "TIFF"), [GREY, WHITE]),
        (saved(row_of([32896, 65535], np.uint16), "PPM"), [GREY, WHITE]),
        (row_of([128, 255], np.int32), [GREY, WHITE]),
        (row_of([0, 0.502, 1], np.float32), [BLACK, GREY, WHITE]),
        (row_of([False, True], bool), [BLACK, WHITE]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_colours(given, expected):
    assert [tuple(x) for x in np.asarray(open_image(given))[0].tolist()] == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("gone.png", "gone.png is missing"),
        ("x" * 5000, "is missing"),
        ("https://example.com/a.png", "nothing is fetched"),
        ({"url": "s3://bucket/a.png"}, "nothing is fetched"),
        (saved(noise(size=(64, 64)))[:-2000], "truncated"),
        (saved(noise(size=(64, 64)), "JPEG")[:-500], "truncated"),
        (b"", "none of JPEG"),
        (b"<html>Not found</html>", "none of JPEG"),
        (saved(noise(), "EPS"), "none of JPEG"),
        (Image.open(io.BytesIO(saved(noise(), "EPS"))), "it is EPS"),
        ("data:image/png;base64,A", "not valid base64"),
        (Image.new("RGB", (0, 3)), "0 x 3 pixels"),
        (row_of([-5, 3], np.int32), "from -5 to 3"),
        (7, "expected an image"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else type(value).__name__,
)
def test_refusals(given, message):
    with pytest.raises(UserError, match=message):
        add_image(given)


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_too_many_pixels(kind, monkeypatch):
    monkeypatch.setattr(pixels, "MOST_PIXELS", 100)
    with pytest.raises(UserError, match="11 x 10 pixels"):
        add_image(saved(noise(3, (11, 10)), kind))


def test_a_file_that_changes_is_not_read_under_its_old_mark():
    noise(1004).save("a.png")  # no other test has put its pixels in the store
    old = add_image("a.png")
    noise(5).save("a.png")
    with pytest.raises(UserError, match=r"a\.png has changed"):
        open_image(old)
    assert open_image(add_image("a.png")) == noise(5)
    assert add_image(noise(1004)) == old  # which brings it back
    assert open_image(old) == noise(1004)


def test_an_image_that_is_drawn_on_again_gets_a_new_mark():
    canvas = noise(6)
    before = add_image(canvas)
    canvas.putpixel((0, 0), RED)
    assert add_image(canvas) != before
    assert open_image(before) == noise(6)


def test_pil_images_are_decoded_only_when_used():
    noise(1007).save("a.png")
    mark = add_image("a.png")
    row = {"images": [mark, mark], "text": f"See {mark} or <image:{'0' * 15}>"}
    given = with_pil_images(row)
    used, unused = given["images"]
    assert given["text"] == f"See <image> or <image:{'0' * 15}>"
    assert np.array_equal(used, noise(1007))
    assert pickle.loads(pickle.dumps(used)) == used.copy() == noise(1007)
    Path("a.png").unlink()
    assert isinstance(unused, Image.Image)
    assert unused.size == (12, 8)
    with pytest.raises(UserError, match="missing"):
        unused.load()


def test_a_fork_reads_and_writes_the_store():
    mark = add_image(noise(8))
    pid = os.fork()
    if not pid:
        try:
            Path("mark.txt").write_text(add_image(open_image(mark).rotate(180)))
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    assert open_image(Path("mark.txt").read_text()) == noise(8).rotate(180)


RANK = """
import sys, trierl
from PIL import Image
print(trierl.add_image(Image.new("RGB", (3, 3), sys.argv[1])), flush=True)
print(trierl.open_image(input()).getpixel((0, 0)), flush=True)
"""


@pytest.mark.slow
def test_ranks_share_a_folder_which_the_last_removes(tmp_path):
    stale = tmp_path / f"{scratch.PREFIX}killed"
    stale.mkdir()
    os.utime(stale, (0, 0))
    job = {"MASTER_ADDR": "localhost", "MASTER_PORT": "1", "TMPDIR": str(tmp_path)}
    environment = {k: x for k, x in os.environ.items() if k != scratch.VARIABLE}
    environment |= {**job, "PYTHONPATH": str(ROOT)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    first, second = (
        subprocess.Popen([sys.executable, "-c", RANK, x], env=environment | {"RANK": n}, **pipes)
        for n, x in (("0", "red"), ("1", "blue"))
    )
    red, blue = first.stdout.readline(), second.stdout.readline()
    assert first.communicate(blue)[0] == "(0, 0, 255)\n"
    assert second.communicate(red)[0] == "(255, 0, 0)\n"
    assert not list(tmp_path.glob(f"{scratch.PREFIX}*"))
