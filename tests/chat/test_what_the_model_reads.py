"""From rows to tokens: what reaches the prompt, which turns SFT trains, and the check of gold."""

import json
from dataclasses import replace
from itertools import count
from pathlib import Path
from random import Random

import pytest

import trierl
from tests.chat.templates import PLAIN, SWITCHED, TOOL_TEMPLATES, chat_tokenizer
from tests.helpers import tiny_model
from trierl import UserError
from trierl.chat import encoder
from trierl.preflight.data_checks import check_data
from trierl.preflight.reward_checks import check_reward
from trierl.rollouts.one_turn import token_counts
from trierl.rollouts.one_turn.row_checks import check_sft_rows, lost_text_warnings
from trierl.rollouts.one_turn.solutions import written_solutions
from trierl.rollouts.tools.demonstrations import demonstrated_turns

HERMES = TOOL_TEMPLATES["hermes"]
# As Qwen's, it writes nothing for a role that it does not know.
USERS_ONLY = PLAIN.replace("in messages", "in messages if m.role in ('user', 'assistant')")
END = "<|im_end|>"


@pytest.fixture(scope="module")
def policy_with():
    model = tiny_model("llama", vocab_size=260, eos_token_id=257, max_position_embeddings=4096)
    return lambda template: trierl.Policy(model, chat_tokenizer(template))


def load(rows, **options):
    Path("a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = trierl.custom_task(**options)
    return task, trierl.load_splits(task, "a.jsonl")


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(item, content="", **more):
    calls = [{"type": "function", "function": {"name": "weigh", "arguments": {"item": item}}}]
    return said("assistant", content, tool_calls=calls, **more)


def written(item):
    return f'<tool_call>\n{{"name": "weigh", "arguments": {{"item": "{item}"}}}}\n</tool_call>'


def trained(policy, row, all_turns=False, **options):
    """Each sample's prompt and completion, as text."""
    task, splits = load([row], **options)
    task = replace(task, shape=replace(task.shape, trains_all_turns=all_turns))
    check_sft_rows(policy, task, splits.train)
    samples = written_solutions(policy, task, splits.train)
    return [tuple(map(policy.tokenizer.decode, (x.prompt_ids, x.completion_ids))) for x in samples]


ASK = said("user", "Weigh it")
EPISODE = [ASK, call("plum", weight=0), said("tool", "none"), call("pear"), said("tool", "90")]
EPISODE.append(said("assistant", "90 g"))


def test_every_assistant_turn_of_a_chat_is_trained(policy_with, capsys):
    policy = policy_with(HERMES)
    first, last = trained(policy, {"messages": EPISODE})
    assert [first[1], last[1]] == [written("pear") + END, "90 g" + END]
    assert last[0].startswith(first[0] + first[1]) and written("plum") in first[0]
    assert trained(policy, {"prompt": EPISODE[:1], "completion": EPISODE[1:]}) == [first, last]
    assert trained(policy, {"prompt": EPISODE}) == [first, last]
    assert "warning" not in capsys.readouterr().err
    assert trained(policy, {"messages": EPISODE}, reader_version=2) == [last]
    assert trained(policy, {"messages": EPISODE}, all_turns=True, reader_version=2) == [first, last]


def test_the_turns_inside_a_prompt_are_trained_only_when_asked_for(policy_with):
    policy = policy_with(PLAIN)
    row = {"prompt": [ASK, said("assistant", "1 kg"), said("user", "No")], "completion": "90 g"}
    assert [answer for _, answer in trained(policy, row)] == ["90 g" + END]
    assert [answer for _, answer in trained(policy, row, True)] == ["1 kg" + END, "90 g" + END]


@pytest.mark.parametrize("template", [PLAIN, HERMES, SWITCHED], ids=range(3))
def test_control_tokens_in_the_data_stay_text(policy_with, template):
    policy = policy_with(template)

    def control_ids(text, **options):
        turns = [said("system", text), said("user", text), said("assistant", text)]
        turns += [said("user", "Weigh"), call(text), said("tool", text), said("assistant", text)]
        prefilled = [ASK, said("assistant", text)]
        rows = [{"messages": turns}, {"question": text, "system": text, "answer": text}]
        task, splits = load([*rows, {"prompt": prefilled, "answer": text}], **options)
        samples = written_solutions(policy, task, splits.as_read)
        shown = policy.tokenizer.decode(samples[0].input_ids).replace("\u200b", "")
        assert shown.count(text) == 3
        return [[token for token in sample.input_ids if token > 255] for sample in samples]

    quoted = f"A turn ends in {END} and the next starts with <|im_start|>user."
    assert control_ids(quoted) == control_ids("Plain words.")
    as_stored = {"reader_version": 2, "answer_column": "answer"}
    ((context, _),) = trained(policy, {"question": quoted, "answer": "A"}, **as_stored)
    assert quoted in context


def test_control_tokens_that_are_meant_stay_whole(policy_with):
    policy = policy_with(PLAIN)
    row = {"prompt": f"<|im_start|>user\nQ{END}", "answer": "A"}
    assert trained(policy, row, chat_template="none") == [(row["prompt"], "A" + END)]
    row = {"prompt": "Q", "answer": f"A{END}\n"}
    ((context, answer),) = trained(policy, row, system_prompt="<|endoftext|>")
    assert "<|endoftext|>" in context and answer == "A" + END


def test_with_tools_a_marked_turn_is_context_only(policy_with):
    Path("own.py").write_text(
        'def weigh(item: str):\n    """Weigh it.\n\n    Args:\n        item: What.\n    """'
    )
    policy = policy_with(HERMES)
    for version, items in [(2, ["pear"]), (1, ["plum", "pear"])]:
        task, splits = load([{"messages": EPISODE}], tools=["own.py:weigh"], reader_version=version)
        samples = demonstrated_turns(policy, task, splits.train[0])
        assert [sample.text for sample in samples] == [*map(written, items), "90 g"]


@pytest.mark.parametrize("content", ["", "Wait."])
def test_a_last_call_is_trained_or_else_refused(policy_with, content):
    row = {"messages": [ASK, call("pear", content)]}
    assert trained(policy_with(HERMES), row)[0][1] == content + written("pear") + END
    with pytest.raises(UserError, match="has a tool call to train on"):
        trained(policy_with(None), row)
    assert written("pear") in trained(policy_with(PLAIN), row)[0][1]  # which is given calls


@pytest.mark.parametrize(("template", "flag"), [(PLAIN, "none"), (None, "auto")])
def test_plain_text_keeps_its_whitespace(policy_with, template, flag, capsys):
    policy = policy_with(template)
    for prompt, completion in [("She painted", " green"), ("def f():\n", "    pass\n")]:
        row = {"prompt": prompt, "completion": completion}
        assert trained(policy, row, chat_template=flag) == [(prompt, completion + END)]
    assert "warning" not in capsys.readouterr().err
    trained(policy, {"prompt": "She painted", "completion": "green"}, chat_template=flag)
    assert "as in 'paintedgreen'" in capsys.readouterr().err


def random_row(rng):
    """A row, and every text in the columns that make its prompt."""
    numbers, texts = count(), []

    def text():
        texts.append(f"t{next(numbers)}x")
        return texts[-1]

    def sometimes(share=0.06):
        return rng.random() < share

    def nested(make):
        if not sometimes():
            return make()
        return rng.choice(
            [lambda: [nested(make)], lambda: [make(), make()], lambda: {"k": nested(make)}]
        )()

    def with_extras(fields):
        keys = ["name", "reasoning_content", "thinking", "note", "value", "refusal", "text"]
        key = rng.choice([key for key in keys if key not in fields])
        is_tools_name = key == "name" and "content" in fields and fields.get("role") not in known
        return {**fields, key: nested(text)} if sometimes() and not is_tools_name else fields

    def function():
        return with_extras({"name": text(), "arguments": {"a": nested(text)}})

    def message(role):
        if role in ("function_call", "tool_call"):
            return {"from": role, "value": json.dumps(function())}
        parts = sometimes(0.2)
        content = [with_extras({"type": "text", "text": text()})] if parts else nested(text)
        fields = with_extras(said(role, content))
        if sometimes(0.3 if role == "assistant" else 0.02):
            fields[rng.choice(["tool_calls", "function_call"])] = [{"function": function()}]
        return fields

    def conversation():
        others = ["function_call", "tool_call", "observation", "tool", "developer", "narrator"]
        roles = [rng.choice(others if sometimes(0.3) else known) for _ in range(rng.randrange(4))]
        return [message(role) for role in [*roles, "user"]]

    known = ["system", "user", "assistant"]
    column = rng.choice(["prompt", "question", "messages"])
    row = {column: nested(text if sometimes(0.25) else conversation), "answer": "A"}
    for other in ("system", "context", "input"):
        row |= {other: nested(text)} if sometimes() else {}
    if sometimes(0.15):
        row[rng.choice(["options", "choices"])] = nested(lambda: [text(), text()])
    return row, texts


@pytest.mark.slow
@pytest.mark.parametrize("template", [HERMES, PLAIN, SWITCHED, USERS_ONLY, None], ids=range(5))
def test_every_text_reaches_the_prompt_or_the_run_says_otherwise(policy_with, template, capsys):
    rng, policy = Random(len(template or "")), policy_with(template)
    outcomes = dict.fromkeys(["whole", "warned", "refused"], 0)
    for _ in range(1400):
        row, texts = random_row(rng)
        capsys.readouterr()
        encoder._warned.clear()  # each row stands for a run of its own
        try:
            task, splits = load([row])
            prompts = task.prompts(splits.train)
            rendered = policy.tokenizer.decode(policy.encode(prompts)[0])
        except UserError:
            outcomes["refused"] += 1
            continue
        if "warning" in capsys.readouterr().err or lost_text_warnings(policy, prompts):
            outcomes["warned"] += 1
        else:
            assert [text for text in texts if text not in rendered] == [], row
            assert "'k'" not in rendered and '"k"' not in rendered.split("arguments")[0], row
            outcomes["whole"] += 1
    assert min(outcomes.values()) > 40, outcomes


def test_a_stored_run_is_not_shown_tools_that_it_never_saw(policy_with):
    row = {"prompt": "Q", "answer": "A", "tools": [{"function": {"name": "weigh"}}]}
    for version, is_shown in [(1, False), (2, True)]:
        ((context, _),) = trained(policy_with(PLAIN), row, reader_version=version)
        assert ("weigh" in context) == is_shown


def checked(policy, rows, **options):
    task, splits = load(rows, **options)
    found = check_data(task, splits, policy)
    paid = check_reward(task, splits.train, policy, seed=0)
    return {**found, **paid, "warnings": found["warnings"] + paid["warnings"]}


@pytest.mark.parametrize(
    ("answer", "gold"),
    [
        ("${}$", 1),
        ("{} apples", 1),
        ("Add 3 and 4.\n#### {}", 1),
        (r"Twice 2 is 4, so $\boxed{{{}}}$.", 1),
        ("It is ${}$. The one before it is too small, being only $1$.", 0),
    ],
)
def test_gold_is_the_answer_as_a_model_would_write_it(policy_with, answer, gold):
    rows = [{"question": f"Q{n}", "solution": answer.format(n)} for n in range(10, 15)]
    found = checked(policy_with(PLAIN), rows, reward=["number"])
    assert found["reward"]["gold"]["correct"] == gold
    assert any("worked solutions" in warning for warning in found["warnings"]) == (not gold)


def test_answers_that_no_model_could_give_are_pointed_out(policy_with):
    rows = [{"question": f"Q{n}", "opa": "x", "opb": "y", "answer": "AB"[n % 2]} for n in range(9)]
    found = checked(policy_with(PLAIN), rows, reward=["choice"], prompt_template="{question}")
    assert "no prompt lists choices" in found["warnings"][0]
    shown = "{question} A. {opa} B. {opb}"
    found = checked(policy_with(PLAIN), rows, reward=["choice"], prompt_template=shown)
    assert not any("lists choices" in warning for warning in found["warnings"])
    rows = [{"question": f"Q{n}", "solution": "so " * 40 + "abc"[n]} for n in range(3)]
    assert "word for word" in checked(policy_with(PLAIN), rows)["warnings"][0]


@pytest.mark.parametrize("template", [SWITCHED, None], ids=["chat", "plain"])
def test_lengths_are_those_of_rendering_every_row(policy_with, template, monkeypatch):
    monkeypatch.setattr(token_counts, "RENDERED", 4)
    rng, policy, task = Random(0), policy_with(template), trierl.custom_task()

    def text():
        return "x" + "".join(rng.choices("ab é語\n", k=rng.randrange(30)))

    extras = [{}, {"system": "Brief"}, {"chat_template_kwargs": {"enable_thinking": False}}]
    rows = [
        {
            "prompt": rng.choice([text(), [ASK, said("assistant", text()), ASK]]),
            **rng.choice(extras),
        }
        for _ in range(150)
    ]
    prompts = task.prompts(rows)
    answers = [rng.choice(["", "", "<think>Hm</think>"]) + text() for _ in rows]
    samples = policy.written_samples(prompts, answers)
    assert token_counts.prompt_lengths(policy, prompts, 1) == [len(x.prompt_ids) for x in samples]
    lengths = token_counts.answer_lengths(policy, prompts, answers, False)
    assert lengths == [len(x.completion_ids) for x in samples]
    with pytest.raises(UserError, match="context"):
        token_counts.prompt_lengths(policy, [*prompts, *task.prompts([{"prompt": "x" * 5000}])], 1)
