"""best/ and final/ as others get them: the card, the template's defaults, and nothing private."""

import json
import random
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from transformers import AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerFast

import trierl
from tests.chat.templates import PLAIN, SWITCHED, chat_tokenizer
from tests.every_script import RL, SFT, train, write_model
from tests.helpers import CUSTOM, QUIET, error_of, eval_json, tiny_model, weights_of
from tests.vision_models import picture, save_vision_model, stock_processor
from trierl.chat.defaults import END, START, Defaults, with_defaults, without_defaults
from trierl.chat.messages import Chat
from trierl.core.image_store import add_image
from trierl.core.local_paths import public
from trierl.core.run_folder import read_origin
from trierl.model.saving import save_tokenizer

SYSTEM = "Say \"{{ 7 * 7 }}\" 'twice' {% raw %} {# \\n\r\n```\n# é 😀"
KEY = "sk-" + "a1" * 12
USER = {"role": "user", "content": "Your question"}
SMALL = {"max_steps": 2, "batch_size": 2, "max_new_tokens": 4, "report_to": "none"}


def write_inputs(**columns):
    write_model(tiny_model("llama", vocab_size=259), chat_tokenizer(SWITCHED))
    rows = [{"prompt": f"Q{n}", "answer": str(n), **columns} for n in range(30)]
    Path("rows.json").write_text(json.dumps(rows))
    Path("reward.py").write_text("def odd(row, text):\n    return float(sum(text.encode()) % 2)\n")


def rendered(folder, messages, **variables):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    how = {"add_generation_prompt": True, "tokenize": False}
    return tokenizer.apply_chat_template(messages, **how, **variables)


def block_of(folder, language):
    card = Path(folder, "README.md").read_bytes().decode()
    return re.search(rf"^(```+){language}\n(.*?)\n\1$", card, re.M | re.S)[2]


def snippet_output(folder, monkeypatch):
    code, names = block_of(folder, "python"), {}
    with monkeypatch.context() as patch:
        patch.chdir(folder)
        exec(code, names)
    return names["output"][0]["generated_text"]


def files_with(text, run="run"):
    files = [x for name in ("best", "final") for x in Path(run, name).rglob("*") if x.is_file()]
    assert files
    return [file for file in files if text.encode() in file.read_bytes()]


@pytest.fixture
def run():
    """With LoRA, and every file named by its absolute path."""
    pytest.importorskip("peft")
    write_inputs()
    here = Path.cwd()
    trierl.train(
        model_name=here / "model",
        data=here / "rows.json",
        reward=f"{here}/reward.py:odd",
        system_prompt=SYSTEM,
        chat_template_kwargs={"enable_thinking": False},
        lora_rank=2,
        learning_rate=1e-2,
        eval_interval=1,
        output_dir="run",
        **SMALL,
    )


def test_the_template_has_the_trained_defaults_and_a_callers_own_win(run):
    as_trained = rendered(
        "model", [{"role": "system", "content": SYSTEM}, USER], enable_thinking=False
    )
    for folder in ("run/best", "run/final", "run/final/adapter"):
        assert rendered(folder, [USER]) == as_trained
    own = [{"role": "system", "content": "Mine."}, USER]
    assert rendered("run/final", own, enable_thinking=True) == rendered("model", own)

    trierl.train(sft_model_path="run", system_prompt="Next.", output_dir="next", **SMALL)
    assert Path("next/final/chat_template.jinja").read_bytes().count(START.encode()) == 1
    assert rendered("next/final", [USER]).startswith("<|im_start|>system\nNext.<|im_end|>")
    assert trierl.load_policy("next").tokenizer.chat_template == SWITCHED


def test_the_card_has_the_scores_and_a_snippet_and_a_command_that_run(run, monkeypatch):
    card, result = (
        ModelCard.load("run/best/README.md"),
        json.loads(Path("run/result.json").read_text()),
    )
    assert (card.data.library_name, card.data.base_model) == ("transformers", None)
    assert "`model`" in card.text and "`rows.json`" in card.text
    origin, first = (
        read_origin("run/best"),
        json.loads(Path("run/metrics.jsonl").read_text().splitlines()[0]),
    )
    for line in [
        f"| before | 0 | dev | {first['dev/start_accuracy']:.1%} |",
        f"| after | {origin.step} | dev | {origin.dev_scores['accuracy']:.1%} |",
        f"| before | 0 | test (3 rows) | {result['before']['accuracy']:.1%} |",
        f"| after | {origin.step} | test (3 rows) | {result['after']['accuracy']:.1%} |",
    ]:
        assert line in card.text
    assert "| after | 2 | dev |" in Path("run/final/README.md").read_text()

    answer = trierl.evaluate("run/final", ask=USER["content"])["completion"]
    assert snippet_output("run/final", monkeypatch) == answer != ""

    words = shlex.split(block_of("run/final", "sh").replace(" \\\n  --", " --"))
    assert words[:2] == ["trierl", "grpo_custom"]
    script = str(trierl.bundled(CUSTOM))
    monkeypatch.setattr("sys.argv", [script, *words[2:], "--output_dir", "again"])
    runpy.run_path(script, run_name="__main__")
    first, second = weights_of("run/final"), weights_of("again/final")
    assert all(first[name].equal(second[name]) for name in first)


def test_paths_stay_in_the_run_folder_and_a_lone_model_asks_for_them(run, capsys):
    assert not files_with(str(Path.cwd()))
    (expected,) = eval_json(capsys, "run/final --num_samples 0")
    shutil.move("run", "moved")
    assert (
        eval_json(capsys, "moved/final/adapter --num_samples 0")[0]["reward"] == expected["reward"]
    )

    shutil.copytree("moved/final", "elsewhere/alone")
    words = "elsewhere/alone --num_samples 0"
    assert "paths: --reward reward.py:odd --data rows.json" in error_of(capsys, "eval.py", words)
    words += " --reward reward.py:odd"
    assert "paths: --data rows.json" in error_of(capsys, "eval.py", words)
    (alone,) = eval_json(capsys, words, "--data rows.json")
    assert (alone["n"], alone["reward"]) == (expected["n"], expected["reward"])
    with pytest.raises(trierl.UserError, match="use the merged model"):
        trierl.load_policy("elsewhere/alone/adapter")
    start = "--sft_model_path elsewhere/alone --reward reward.py:odd"
    assert "paths: --data rows.json" in error_of(capsys, CUSTOM, start, QUIET)


def test_the_rows_own_system_prompt_is_the_default_only_if_they_all_have_it():
    write_inputs(system="Shared.")
    how = {"script": "sft_train", "task": "custom", "model_name": "model", **SMALL}
    trierl.train(data="rows.json", output_dir="same", **how)
    assert "system\nShared.<" in rendered("same/final", [USER])
    rows = [{"prompt": f"Q{n}", "answer": "1", "system": f"S{n % 2}"} for n in range(30)]
    trierl.train(data=rows, output_dir="mixed", **how)
    assert Path("mixed/final/chat_template.jinja").read_text() == SWITCHED


def test_secrets_and_the_sources_own_paths_are_left_out(capsys, monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", "from-the-environment")
    write_inputs()
    for name, key in [("tokenizer_config.json", "cache_dir"), ("config.json", "source_path")]:
        file = Path("model", name)
        file.write_text(json.dumps(json.loads(file.read_text()) | {key: str(file.resolve())}))
    system = f"Use {KEY}, from-the-environment and https://me:hunter2222@example.com"
    trierl.train(
        model_name="model", data="rows.json", system_prompt=system, output_dir="run", **SMALL
    )
    assert "a secret in the system prompt" in capsys.readouterr().err
    for private in (KEY, "from-the-environment", "hunter2222", str(Path.cwd())):
        assert not files_with(private)
    assert read_origin("run").task_options["system_prompt"] == system


@pytest.mark.slow
@pytest.mark.parametrize("script", [SFT, *RL])
def test_every_script_ships_a_card_and_no_path(script, capsys, monkeypatch):
    train(script, "--eval_interval 1 --eval_limit 2")
    assert not files_with(str(Path.cwd()))
    assert isinstance(snippet_output("run/best", monkeypatch), str)
    shutil.copytree("run/best", "alone")
    assert "paths: --task" in error_of(capsys, "eval.py", "alone")


@pytest.mark.slow
def test_a_vision_models_processor_has_the_defaults(monkeypatch):
    save_vision_model("smolvlm", "model")
    image = picture(0)
    image.save("picture.png")
    rows = [{"image": "picture.png", "prompt": f"Q{n}", "answer": "1"} for n in range(30)]
    Path("rows.json").write_text(json.dumps(rows))
    how = {"script": "sft_train", "task": "custom", "model_name": "model", **SMALL}
    trierl.train(data="rows.json", system_prompt="Count.", output_dir="run", **how)
    assert not files_with(str(Path.cwd()))

    policy, processor = trierl.load_policy("run/final"), stock_processor("run/final")
    question = {"role": "user", "content": add_image(image) + USER["content"]}
    chat = Chat([{"role": "system", "content": "Count."}, question])
    parts = [{"type": "image"}, {"type": "text", "text": USER["content"]}]
    served = processor.apply_chat_template([{**USER, "content": parts}], add_generation_prompt=True)
    assert served == policy.renderer.render(chat).replace(add_image(image), processor.image_token)
    assert "Count." in served

    image.save("run/final/picture.png")
    monkeypatch.setattr("transformers.AutoProcessor.from_pretrained", lambda *_, **__: processor)
    (sample,) = trierl.sample(policy, [chat], max_new_tokens=4, greedy=True)
    assert snippet_output("run/final", monkeypatch).strip() == sample.text.strip()


@pytest.mark.parametrize("seed", range(30))
def test_any_text_stays_text_in_the_template(seed):
    pieces = [*"{}%#'\"\\\n\r\t- nué😀\u2028\0", "{{", "}}", "%}", "{#", "\r\n", START, END]
    rng = random.Random(seed)
    system, key, text = ("".join(rng.choices(pieces, k=12)) for _ in range(3))
    value = {key: [text, None, True, -1, 0.5, {"inner": {}}]}
    template = "\n  {% if true %}{{ extra | tojson }}{% endif %}" + PLAIN
    saved = with_defaults(template, Defaults(system, {"extra": value}), {})
    apply = chat_tokenizer().apply_chat_template
    messages = [{"role": "system", "content": system}, USER]
    expected = apply(messages, chat_template=template, tokenize=False, extra=value)
    assert apply([USER], chat_template=saved, tokenize=False) == expected
    assert without_defaults(saved) == template


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("data", "hf:/home/me/set:main@train", "local:set:main@train"),
        ("data", '{"a": "/home/me/a.csv", "b": "hf:x/y"}', '{"a": "local:a.csv", "b": "hf:x/y"}'),
        ("tools", ["~/code/tools.py:add"], ["local:tools.py:add"]),
        ("teacher", "../../me/model", "local:model"),
        (
            "judge",
            "https://example.com/v1?api_key=12345678",
            "https://example.com/v1?api_key=[secret]",
        ),
        ("judge_api_key", "short", "[secret]"),
        ("answer_key", "the_answer", "the_answer"),
        ("suffix", "/no_think", "/no_think"),
        ("system_prompt", "/no_think Answer yes/no", "/no_think Answer yes/no"),
        ("trained_questions", "/abc/def", "/abc/def"),
        ("model_name", "Qwen/Qwen2.5-0.5B", "Qwen/Qwen2.5-0.5B"),
    ],
)
def test_what_is_shown_of_a_value(name, value, shown):
    assert public(value, name) == shown


def test_the_tokenizer_is_saved_with_the_keys_of_transformers_4():
    backend = chat_tokenizer().backend_tokenizer
    tokens = {"bos_token": "<|endoftext|>", "extra_special_tokens": ["<|im_start|>"]}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, add_bos_token=True, **tokens)
    save_tokenizer(tokenizer, Path("saved"))
    saved = json.loads(Path("saved/tokenizer_config.json").read_text())
    assert saved["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert (saved["add_bos_token"], saved["add_eos_token"]) == (True, False)
    assert saved["additional_special_tokens"] == ["<|im_start|>"]
    assert "extra_special_tokens" not in saved
    loaded = AutoTokenizer.from_pretrained("saved")
    assert loaded("a<|im_start|>") == tokenizer("a<|im_start|>")
    assert loaded.all_special_tokens == tokenizer.all_special_tokens


@pytest.mark.parametrize("has_space", [False, True])
def test_a_llama_tokenizer_is_saved_so_that_it_needs_no_sentencepiece_file(has_space):
    vocab = {piece: n for n, piece in enumerate(["<unk>", "<s>", "</s>", "▁", "a", "▁a"])}
    tokenizer = LlamaTokenizer(vocab=vocab, merges=[("▁", "a")], add_prefix_space=has_space)
    save_tokenizer(tokenizer, Path("saved"))
    assert "Llama" not in Path("saved/tokenizer_config.json").read_text()
    assert AutoTokenizer.from_pretrained("saved")("a a")["input_ids"] == [5 if has_space else 4, 5]


def test_the_card_says_where_its_command_is_not_what_ran():
    def card():
        return Path("run/final/README.md").read_text()

    given = {"data": [{"prompt": f"Q{n}", "answer": "1"} for n in range(30)], "output_dir": "run"}
    trierl.train(model_name="gpt-nano", **given, **SMALL)
    assert "`python:NAME` stands for an object" in card() and "A resume" not in card()
    trierl.train(resume=True, **given, max_steps=3)
    trierl.train(resume=True, **given, learning_rate=0.5)
    assert "A resume changed `--learning_rate`, `--max_steps` along the way" in card()
