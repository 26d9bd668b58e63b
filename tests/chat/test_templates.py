"""What a chat or reasoning model reads, and what SFT trains it to write."""

import json
from dataclasses import replace
from datetime import date
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import trierl
from tests.chat.templates import (
    CALLS,
    CHANNELS,
    DATED,
    OPENS_AND_DROPS,
    OPENS_AND_KEEPS,
    PLAIN,
    SWITCHED,
    chat_tokenizer,
)
from tests.every_script import write_model
from tests.helpers import read_jsonl, tiny_model
from trierl.core.run_folder import Origin
from trierl.tasks.options import prompted_as_before

USER = [{"role": "user", "content": "Q"}]
HEAD = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
THOUGHT, OFF = "<think>\nHm\n</think>\n\n7", {"enable_thinking": False}
EMPTY = "<think>\n\n</think>\n\n"


def policy_with(template):
    return trierl.Policy(
        tiny_model("llama", vocab_size=260, eos_token_id=257), chat_tokenizer(template)
    )


def written(template, row, **options):
    policy, task = policy_with(template), trierl.custom_task(**options)
    (sample,) = policy.written_samples(task.prompts([row]), task.solutions([row]))
    assert task.assess([row], [sample]).correct.all()
    return tuple(map(policy.tokenizer.decode, (sample.prompt_ids, sample.completion_ids)))


@pytest.mark.parametrize(
    ("template", "answer", "variables", "opening", "target"),
    [
        (PLAIN, "7", None, "", "7"),
        (PLAIN, "e", None, "", "e"),
        (PLAIN, THOUGHT, None, "", THOUGHT),
        (SWITCHED, THOUGHT, None, "", THOUGHT),
        (SWITCHED, "7", None, "", EMPTY + "7"),
        (SWITCHED, "7", OFF, EMPTY, "7"),
        (SWITCHED, THOUGHT, OFF, EMPTY, "7"),
        (OPENS_AND_DROPS, THOUGHT, None, "<think>\n", "Hm\n</think>\n\n7"),
        (OPENS_AND_DROPS, "7", None, "<think>\n", "\n</think>\n\n7"),
        (OPENS_AND_KEEPS, THOUGHT, None, "<think>\n", "Hm\n</think>\n\n7"),
        (CHANNELS, "7", None, "", "<|channel|>final<|message|>7"),
        (
            CHANNELS,
            THOUGHT,
            None,
            "",
            "<|channel|>analysis<|message|>Hm<|end|><|channel|>final<|message|>7",
        ),
    ],
    ids=lambda value: repr(value)[-12:],
)
def test_sft_trains_what_follows_the_generation_prompt(
    template, answer, variables, opening, target
):
    expected = HEAD + opening, target + "<|im_end|>"
    row = {"prompt": "Q", "answer": answer}
    assert written(template, {**row, "chat_template_kwargs": variables}) == expected
    assert written(template, row, chat_template_kwargs=json.dumps(variables or {})) == expected


@pytest.mark.parametrize(
    ("template", "prefill", "target"),
    [
        (PLAIN, "It is", "7"),
        (PLAIN, "Well:\n<think>", "\n</think>\n\n7"),
        (OPENS_AND_DROPS, "<think>So", "\n</think>\n\n7"),
    ],
    ids=["plain", "opened", "opened twice"],
)
def test_a_last_assistant_message_is_continued(template, prefill, target):
    row = {"prompt": [*USER, {"role": "assistant", "content": prefill}], "answer": "7"}
    assert written(template, row) == (HEAD + prefill, target + "<|im_end|>")


def test_nothing_is_an_answer_until_the_block_that_the_prompt_opened_is_closed():
    task, row = trierl.custom_task(reward=["number", "format"]), {"prompt": "Q", "answer": "7"}
    (sample,) = trierl.sample(policy_with(OPENS_AND_DROPS), task.prompts([row]), max_new_tokens=1)
    texts = ["Perhaps 7", "Hm</think>7", "Hm</think><answer>7</answer>"]
    assert task.score(
        [row], [replace(sample, text=text, stop_reason="stop") for text in texts]
    ).tolist() == [[0, 1, 2]]


def test_tool_calls_and_tools_reach_the_template():
    call = {"type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    turns = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "7"},
    ]
    prompt, _ = written(CALLS, {"prompt": USER + turns, "answer": "7", "tools": [{"name": "f"}]})
    assert prompt.startswith('[{"name": "f"}]') and '{"name": "f", "arguments": {"x": 1}}' in prompt


def test_plain_text_gets_its_bos_once_unless_the_task_is_bundled_or_was_trained_without():
    policy = policy_with(None)
    policy.tokenizer.bos_token, policy.tokenizer.add_bos_token = "<|im_start|>", True
    task = trierl.Task(prompt=lambda row: row["name"], reward=len)
    stored = prompted_as_before(task, {"run": Origin(task=task.name)})

    def read(task, name):
        return policy.tokenizer.decode(
            policy.encode(task.prompts([{"name": name, "text": name}]))[0]
        )

    assert read(task, "a") == read(task, "<|im_start|>a") == "<|im_start|>a"
    assert read(stored, "a") == read(trierl.load_task("target_word"), "a") == "a"


def test_a_template_file_is_used_and_saved_and_its_date_is_the_runs(monkeypatch):
    write_model(tiny_model("llama", vocab_size=260), chat_tokenizer())
    Path("own.jinja").write_text(DATED)
    prompts, render = [], trierl.Renderer.render
    monkeypatch.setattr(
        trierl.Renderer, "render", lambda *x: prompts.append(render(*x)) or prompts[-1]
    )
    rows = [{"prompt": f"Q{n}", "answer": "7"} for n in range(9)]
    flags = {"script": "sft_train", "task": "custom", "data": rows, "output_dir": "run"}
    trierl.train(**flags, model_name="model", chat_template="own.jinja", max_steps=1)
    assert prompts[0].startswith(date.today().strftime("%d %b %Y"))
    assert AutoTokenizer.from_pretrained("run/final").chat_template == DATED

    record = json.loads(Path("run/checkpoint-1/trierl.json").read_text())
    Path("run/checkpoint-1/trierl.json").write_text(json.dumps({**record, "date": "2020-02-03"}))
    prompts.clear()
    trierl.train(**flags, resume=True, max_steps=2)
    trierl.evaluate("run/final", data=rows)
    assert {text[:11] for text in prompts if "<|im_start|>user" in text} == {"03 Feb 2020"}
    assert len(read_jsonl("run/metrics.jsonl")) == 2
