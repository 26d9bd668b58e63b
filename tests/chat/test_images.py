"""From images' marks to token ids, against each family's stock processor."""

import json
import os
import random
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoTokenizer

from tests.chat.templates import TOOL_TEMPLATES
from tests.vision_models import FAMILIES, picture, save_vision_model, stock_processor
from trierl.chat.control_tokens import BREAK
from trierl.chat.images import ImageProcessor
from trierl.chat.messages import Chat, tool_turn
from trierl.chat.renderer import Renderer
from trierl.chat.templates import PROBE_TOOLS
from trierl.core.batch import Sample
from trierl.core.errors import UserError
from trierl.core.image_store import add_image, load_image
from trierl.core.images import MARK, mark_of, token_of
from trierl.model.sources import processor_files, save_processor

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @cache
    def folder(family):
        path = tmp_path_factory.mktemp(family)
        save_vision_model(family, path)
        return str(path)

    return folder


@pytest.fixture
def marks():
    """Of a small picture, a wide one, and one that is large enough to be tiled."""
    return [add_image(picture(n, size)) for n, size in enumerate([(20, 16), (64, 24), (50, 50)])]


def renderer_of(folder):
    tokenizer, config = AutoTokenizer.from_pretrained(folder), AutoConfig.from_pretrained(folder)
    processor = ImageProcessor(config, tokenizer, processor_files(folder, config))
    return Renderer(tokenizer, [tokenizer.eos_token_id], image_processor=processor)


def digest(mark):
    return MARK.fullmatch(mark)[1]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def stock_ids(processor, messages, **options):
    """The messages go to the processor as its own manual writes them."""
    parted = []
    for message in messages:
        parts = [
            {"type": "image", "image": load_image(x)} if n % 2 else {"type": "text", "text": x}
            for n, x in enumerate(MARK.split(message["content"]))
            if x
        ]
        is_text = message["role"] != "user" and not MARK.search(message["content"])
        parted.append(message if is_text and options else {**message, "content": parts})
    how = {"tokenize": True, "add_generation_prompt": True}
    return list(processor.apply_chat_template(parted, **how, **options)[0])


def image_ids(renderer, marks):
    layout = renderer.image_processor.layout
    return [token_of(x) for x in map(digest, marks) for _ in range(layout(x).tokens)]


def assert_as_stock(renderer, processor, messages, **options):
    (ids,) = renderer.encode([Chat(messages, options=options)])
    placeholder = renderer.image_processor.placeholder_id
    assert [placeholder if x < 0 else x for x in ids] == stock_ids(processor, messages, **options)
    marks = [found[0] for message in messages for found in MARK.finditer(message["content"])]
    assert [x for x in ids if x < 0] == image_ids(renderer, marks)
    return ids


def conversations(marks):
    small, wide, large = marks
    return [
        [user(f"{small}What is it?")],
        [user(f"Is {large} like\n{wide}\nor not? ")],
        [user(f"{wide}{wide}{small}")],
        [user("Hello"), assistant("Hi"), user(f"Look: {large}"), assistant("So"), user(small)],
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_are_the_stock_processors(family, folder_of, marks):
    renderer, processor = renderer_of(folder_of(family)), stock_processor(folder_of(family))
    for messages in conversations(marks):
        ids = assert_as_stock(renderer, processor, messages)
        rendered = renderer.render(Chat(messages))
        assert renderer.encode([rendered]) == [ids]
        assert renderer.decode(ids) == rendered


@pytest.mark.slow
def test_ids_of_the_published_smolvlm(marks):
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(SMOLVLM, "tokenizer.json")
    if not isinstance(found, str):
        pytest.skip(f"{SMOLVLM} has not been downloaded")
    folder = str(Path(found).parent)
    renderer, processor = renderer_of(folder), stock_processor(folder)
    for messages in conversations(marks):
        ids = assert_as_stock(renderer, processor, messages)
        assert renderer.decode(ids) == renderer.render(Chat(messages))
    assert renderer.image_processor.layout(digest(marks[2])).tokens == 17 * 64
    renderer.image_processor.limit_tokens(64)
    assert renderer.image_processor.layout(digest(marks[2])).tokens == 64


def published_template(name):
    spec = find_spec("trl") or pytest.skip("TRL has the published templates")
    return (Path(spec.origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def with_results(marks):
    call, result = tool_turn("probe_tool", {"probe_count": 1}, f"Here: {marks[1]} it is")
    return [user(f"{marks[0]}Zoom in"), call, result]


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("smolvlm", "idefics3"),
        ("qwen2_5_vl", "qwen2_5_vl"),
        ("qwen3_vl", "qwen3_vl"),
        ("qwen3_5", "qwen3_5_think"),
        ("gemma3", "gemma3"),
        ("gemma4", "gemma4_v10"),
        ("lfm2_vl", "lfm2_2_5_vl"),
        ("llava", "llava_next"),
    ],
)
def test_published_templates(family, name, folder_of, marks):
    renderer, processor = renderer_of(folder_of(family)), stock_processor(folder_of(family))
    renderer.tokenizer.chat_template = processor.chat_template = published_template(name)
    for messages in conversations(marks):
        assert_as_stock(renderer, processor, messages)
    chat = Chat(with_results(marks), options={"tools": PROBE_TOOLS})
    served = renderer.template_for(chat, chat.messages).text
    assert_as_stock(renderer, processor, chat.messages, tools=PROBE_TOOLS, chat_template=served)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_image_in_a_result_is_seen_and_the_sampled_ids_are_kept(family, folder_of, marks):
    renderer = renderer_of(folder_of(family))
    asked, call, result = with_results(marks)
    prompt = Chat([asked], options={"tools": PROBE_TOOLS})
    (sample,) = renderer.demonstration(prompt, [call])
    rendered = renderer.render(Chat([asked, call, result], options=prompt.options))
    ids = renderer.encode_after(renderer.render(prompt), sample, rendered)
    assert ids[: len(sample.input_ids)] == sample.input_ids
    assert ids == renderer.encode([rendered])[0]
    assert [x for x in ids if x < 0] == image_ids(renderer, marks[:2])
    assert "Here:" in rendered and "it is" in rendered and "'type'" not in rendered


def test_images_follow_a_template_that_reorders_messages(folder_of, marks):
    renderer = renderer_of(folder_of("qwen3_vl"))
    template = renderer.tokenizer.chat_template
    renderer.tokenizer.chat_template = template.replace("in messages", "in messages | reverse")
    (ids,) = renderer.encode([Chat([user(marks[0]), assistant("And?"), user(marks[1])])])
    assert [x for x in ids if x < 0] == image_ids(renderer, [marks[1], marks[0]])


def test_a_template_that_drops_an_image_is_refused(folder_of, marks):
    renderer = renderer_of(folder_of("smolvlm"))
    template = "{% for m in messages %}{{ m.content.split('<')[0] }}{% endfor %}"
    with pytest.raises(UserError, match="the chat template leaves out the user message"):
        renderer.render(Chat([user(f"Look {marks[0]}")], options={"chat_template": template}))


def test_the_processors_template_is_for_images_and_the_tokenizers_for_text(folder_of, marks):
    folder = folder_of("qwen2_5_vl")
    renderer, tokenizer = renderer_of(folder), AutoTokenizer.from_pretrained(folder)
    own = json.dumps({"chat_template": tokenizer.chat_template})
    renderer.image_processor.files["chat_template.json"] = own.encode()
    renderer.tokenizer.chat_template = "{% for m in messages %}Text: {{ m.content }}{% endfor %}"
    assert_as_stock(renderer, stock_processor(folder), conversations(marks)[1])
    assert renderer.render(Chat([user("Hello")])) == "Text: Hello"


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl", "gemma3"])
def test_a_plain_string(family, folder_of, marks):
    renderer, processor = renderer_of(folder_of(family)), stock_processor(folder_of(family))
    image = processor.image_token
    if family == "qwen3_vl":
        image = f"<|vision_start|>{image}<|vision_end|>"
    images = [[load_image(digest(mark)) for mark in marks[:2]]]
    stock = processor(images=images, text=[f"A\n{image}{image} b"], add_special_tokens=False)
    (ids,) = renderer.encode([f"A\n{marks[0]}{marks[1]} b"])
    placeholder = renderer.image_processor.placeholder_id
    assert [placeholder if x < 0 else x for x in ids] == list(stock["input_ids"][0])
    assert [x for x in ids if x < 0] == image_ids(renderer, marks[:2])


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl", "gemma3", "gemma4"])
def test_spelled_and_sampled_placeholders_are_text(family, folder_of, marks):
    renderer = renderer_of(folder_of(family))
    processor = renderer.image_processor
    spelled = processor.placeholder + processor.image_token
    first = Chat([user(f"{spelled}a{marks[0]}{spelled}")])
    said = f"{spelled}b"
    ids = (*renderer.encode([said])[0], renderer.stop_ids[0])
    (sample,) = renderer.written_samples([first], [said])
    assert sample.completion_ids[-len(ids) :] == ids

    rendered = renderer.render(Chat([*first.messages, assistant(said), user(marks[1] + spelled)]))
    after = renderer.encode_after(renderer.render(first), sample, rendered)
    assert [x for x in after if x < 0] == image_ids(renderer, marks[:2])
    assert renderer.decode(after) == rendered and rendered.count(spelled) == 4
    plain = renderer.render(Chat([user(f"Xa{marks[0]}X"), assistant("Xb"), user(marks[1] + "X")]))
    assert rendered == plain.replace("X", spelled)


def test_a_mark_in_the_assistants_words_or_with_no_image_is_text(folder_of, marks):
    renderer = renderer_of(folder_of("qwen3_vl"))
    first = Chat([user(f"{marks[0]} and {mark_of('0' * 15)}")])
    (written,) = renderer.written_samples([first], [f"It is {marks[1]}"])
    assert min(written.completion_ids) >= 0
    assert [x for x in written.prompt_ids if x < 0] == image_ids(renderer, marks[:1])

    said = (*renderer.tokenizer(marks[1])["input_ids"], renderer.stop_ids[0])
    sample = Sample(written.prompt_ids, said, marks[1])
    rendered = renderer.render(Chat([*first.messages, assistant(marks[1]), user(marks[2])]))
    ids = renderer.encode_after(renderer.render(first), sample, rendered)
    assert ids[: len(sample.input_ids)] == sample.input_ids
    assert [x for x in ids if x < 0] == image_ids(renderer, [marks[0], marks[2]])
    messages = [*first.messages, assistant(marks[1]), user(marks[2])]
    (plain,) = renderer.encode([Chat(messages, uses_template=False)])
    assert [x for x in plain if x < 0] == [x for x in ids if x < 0]


def test_a_template_cannot_make_a_mark_of_an_arguments_name(folder_of, marks):
    renderer = renderer_of(folder_of("qwen3_5"))
    turn = tool_turn("probe_tool", {marks[0].removesuffix(">"): 1}, "Done")
    options = {"tools": PROBE_TOOLS, "chat_template": TOOL_TEMPLATES["xml"]}
    assert min(renderer.encode([Chat([user("Call"), *turn], options=options)])[0]) >= 0


@pytest.mark.parametrize("family", FAMILIES)
def test_escaping_keeps_marks_whole(family, folder_of, marks):
    renderer = renderer_of(folder_of(family))
    token = renderer.image_processor.placeholder
    text = f"{token}{marks[0]}{token}"
    assert renderer.as_text(text) == text.replace(token, f"<{BREAK}{token[1:]}")
    assert marks[0] in renderer.as_prompt(text) and marks[0] in renderer.as_observation(text)


def test_a_slice_of_an_image_decodes_to_its_mark(folder_of, marks):
    renderer = renderer_of(folder_of("llava"))
    (ids,) = renderer.encode([f"{marks[0]} end"])
    assert renderer.decode(ids[3:]) == f"{marks[0]} end"


@pytest.mark.parametrize("prompt", [str, lambda text: Chat([user(text)])])
def test_a_model_that_cannot_see_refuses_an_image(prompt, folder_of, marks):
    renderer = Renderer(AutoTokenizer.from_pretrained(folder_of("smolvlm")), [0])
    with pytest.raises(UserError, match=r"Count .*has an image, and the model has no vision tower"):
        renderer.encode([prompt(f"Count {marks[0]}")])
    assert min(renderer.encode([prompt(mark_of("0" * 15))])[0]) >= 0


@pytest.mark.parametrize("family", FAMILIES)
def test_inputs_are_the_stock_processors(family, folder_of, marks):
    own, processor = (
        renderer_of(folder_of(family)).image_processor,
        stock_processor(folder_of(family)),
    )
    rows = [[digest(marks[0])], [digest(marks[1]), digest(marks[2])]]
    inputs = own.inputs(rows)
    images = [list(map(load_image, row)) for row in rows]
    text = [processor.image_token * len(row) for row in rows]
    stock = processor(images=images, text=text, padding=True, return_tensors="pt")
    assert inputs.keys() == stock.keys() and torch.equal(
        inputs["pixel_values"], stock["pixel_values"]
    )
    counts = (inputs["input_ids"] == own.placeholder_id).sum(1).tolist()
    assert counts == [sum(own.layout(x).tokens for x in row) for row in rows]
    grids = inputs.get("image_grid_thw")
    expected = [None] * 3 if grids is None else list(map(tuple, grids.tolist()))
    assert [own.layout(digest(mark)).grid for mark in marks] == expected


@pytest.mark.parametrize("family", ["smolvlm", "smolvlm2", "qwen2_5_vl", "qwen3_vl"])
def test_layouts_that_are_computed_from_sizes_are_the_stock_ones(family, tmp_path):
    save_vision_model(family, tmp_path)
    if family.startswith("smolvlm"):
        file = tmp_path / "preprocessor_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"size": {"longest_edge": 64}}))
    own, processor = renderer_of(str(tmp_path)).image_processor, stock_processor(tmp_path)
    rng = random.Random(0)
    for _ in range(150):
        image = picture(0, (rng.randint(4, 130), rng.randint(4, 130)))
        stock = processor([[image]], [processor.image_token], return_text_replacement_offsets=True)
        layout = own.layout(digest(add_image(image)))
        assert layout.text == stock["text_replacement_offsets"][0][0]["replacement"]
        assert layout.tokens == stock["input_ids"][0].count(own.placeholder_id)
        assert layout.grid is None or list(layout.grid) == stock["image_grid_thw"][0].tolist()


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    ("family", "wider", "limit", "of_a_square"),
    [
        ("smolvlm", {}, 4, 4),
        ("smolvlm", {}, 19, 4),
        ("smolvlm", {}, 500, 20),
        ("smolvlm2", {"size": {"longest_edge": 64}}, 39, 20),
        ("qwen2_5_vl", {}, 10, 9),
        ("qwen3_vl", {"min_pixels": 1600}, 16, 16),
        ("qwen3_5", {}, 500, 25),
        ("gemma3", {}, 16, 16),
        ("gemma4", {"max_soft_tokens": 280}, 200, 121),
        ("lfm2_vl", {}, 4, 4),
        ("lfm2_vl", {}, 15, 4),
        ("lfm2_vl", {}, 16, 12),
    ],
)
def test_a_token_limit_holds_and_is_saved(family, wider, limit, of_a_square, is_nested, tmp_path):
    save_vision_model(family, tmp_path)
    file = tmp_path / "preprocessor_config.json"
    settings = json.loads(file.read_text()) | wider
    if is_nested:  # as transformers 5 saves a processor
        file.unlink()
        file = tmp_path / "processor_config.json"
        settings = json.loads(file.read_text()) | {"image_processor": settings}
    file.write_text(json.dumps(settings))
    renderer = renderer_of(str(tmp_path))
    own = renderer.image_processor
    own.limit_tokens(limit)

    sizes = [(192, 192), (8, 8), (9, 20), (300, 100), (31, 47)]
    marks = [add_image(picture(0, size)) for size in sizes]
    counts = [own.layout(digest(mark)).tokens for mark in marks]
    assert counts[0] == of_a_square and max(counts) <= limit
    save_processor(own.files, tmp_path)
    assert_as_stock(renderer, stock_processor(tmp_path), [user("".join(marks))])


@pytest.mark.parametrize(
    ("family", "least"),
    [("smolvlm", 4), ("qwen3_vl", 4), ("gemma3", 16), ("gemma4", 70), ("lfm2_vl", 4), ("llava", 9)],
)
def test_a_limit_that_cannot_be_met_is_refused(family, least, folder_of):
    with pytest.raises(UserError, match=rf"--max_image_tokens {least - 1}: .* set to is {least}$"):
        renderer_of(folder_of(family)).image_processor.limit_tokens(least - 1)


def test_an_image_or_a_processor_that_cannot_be_used_is_named(folder_of, marks):
    renderer = renderer_of(folder_of("qwen3_vl"))
    with pytest.raises(
        UserError, match=r"refuses the image <.*>, of 500 x 2 pixels .*aspect ratio"
    ):
        renderer.encode([add_image(picture(0, (500, 2)))])
    renderer = renderer_of(folder_of("qwen3_vl"))
    renderer.image_processor.files.clear()
    assert renderer.encode(["Text"])
    with pytest.raises(UserError, match="its processor, which images need, cannot be loaded"):
        renderer.encode(marks)


@pytest.mark.slow
@pytest.mark.skipif(bool(find_spec("torchvision")), reason="torchvision is installed")
def test_a_model_that_needs_torchvision_says_so(folder_of):
    """In another process, which has no stand-in for that image processor."""
    code = f"import trierl; trierl.load_policy({folder_of('lfm2_vl')!r}, max_image_tokens=8)"
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=env)
    assert (
        "the image processor of 'lfm2_vl' needs a package: pip install torchvision" in done.stderr
    )
