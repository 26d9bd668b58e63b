"""What the model reads is checked against what the prompt holds."""

from random import Random

import pytest

from tests.chat.templates import PLAIN, TOOL_TEMPLATES, chat_tokenizer, template
from trierl import Renderer, UserError, custom_task, tool_turn
from trierl.chat.messages import AS_STORED, Chat
from trierl.chat.tool_templates import supply_tool_templates

USER, SYSTEM = {"role": "user", "content": "Q"}, {"role": "system", "content": "Be brief."}
SCHEMA = {"name": "stock", "description": "Count boxes.", "parameters": {"properties": {}}}
TOOLS = {"tools": [{"type": "function", "function": SCHEMA}]}
NO_SYSTEM = template("m.content if m.role != 'system' else ''")
PARTS = template("m.content | selectattr('text') | map(attribute='text') | join")


def renderer_with(chat_template):
    tokenizer = chat_tokenizer(chat_template)
    return Renderer(tokenizer, [tokenizer.eos_token_id])


@pytest.mark.parametrize(
    ("chat_template", "messages", "said"),
    [
        (NO_SYSTEM, [SYSTEM, USER], "the system message 'Be brief.'"),
        (NO_SYSTEM, [{**SYSTEM, "content": "Q"}, USER], "the system message 'Q'"),
        (template("m.text"), [{**USER, "content": "user"}], "the user message 'user'"),
        (template("m.content[:30]"), [{**USER, "content": "word " * 9}], "the user message 'word"),
        (PLAIN, [USER, tool_turn("stock", {}, 7)[0]], "ends in a tool call"),
    ],
    ids=["dropped", "there by chance", "all dropped", "cut", "ends in a call"],
)
def test_a_prompt_that_loses_a_message_is_an_error(chat_template, messages, said, capsys):
    renderer = renderer_with(chat_template)
    with pytest.raises(UserError, match=said):
        renderer.render(Chat(messages))
    assert renderer.render(Chat(messages, options={AS_STORED: True})).endswith("assistant\n")
    assert "is not shown all of some prompts" in capsys.readouterr().err


@pytest.mark.parametrize("body", ["trim", "tojson", "replace('/no_think', '')"])
def test_a_template_may_trim_and_escape_text_and_act_on_a_switch(body):
    asked = {**USER, "content": ' Say "hi"\nnow. /no_think '}
    assert "now." in renderer_with(template(f"m.content | {body}")).render(Chat([asked]))


@pytest.mark.parametrize("own", [PLAIN, PARTS, None], ids=["plain", "parts", "none"])
def test_a_rows_tools_and_calls_are_shown_as_in_a_run_with_tools(own):
    prompt = Chat([USER, *tool_turn("stock", {"shelf": 41}, "seven")], options=TOOLS)
    shown = renderer_with(own).render(prompt)
    assert all(text in shown for text in ("Count boxes.", '"shelf": 41', "seven"))
    supply_tool_templates(supplied := renderer_with(own), "model")
    served = supplied.tokenizer.apply_chat_template(
        prompt.messages, **TOOLS, tokenize=False, add_generation_prompt=True
    )
    assert shown == supplied.render(prompt) == served


def test_tools_that_are_not_shown_are_warned_of_once(capsys):
    renderer = renderer_with(PLAIN)
    stored = renderer.render(Chat([USER], options={**TOOLS, AS_STORED: True}))
    assert stored == renderer.render(Chat([USER]))
    for _ in range(2):
        assert renderer.render(Chat([USER], uses_template=False, options=TOOLS)) == "Q"
    assert capsys.readouterr().err.count("warning: ") == 2


def test_every_text_of_a_random_conversation_is_read_or_the_run_says_so(capsys):
    rng, ends = Random(0), set()
    for _ in range(150):
        texts = []

        def text(texts=texts):
            texts.append(f"w{len(texts)}w")
            return texts[-1]

        messages = []
        for role in rng.choices(["system", "user", "assistant", "call"], k=rng.randrange(4)):
            if role == "call":
                messages += tool_turn("stock", {"shelf": text()}, text())
                messages[-2]["content"] = text() if rng.random() < 0.5 else ""
            else:
                messages.append({"role": role, "content": text()})
            if role == "assistant" and rng.random() < 0.5:
                messages[-1]["reasoning_content"] = text()
        messages.append({"role": "user", "content": text()})
        own = rng.choice([PLAIN, PARTS, NO_SYSTEM, *filter(None, TOOL_TEMPLATES.values())])
        try:
            rendered = renderer_with(own).render(Chat(messages))
        except UserError:
            assert own == NO_SYSTEM and any(x["role"] == "system" for x in messages)
            ends.add("refused")
            continue
        is_whole = all(x in rendered for x in texts)
        assert is_whole != ("warning" in capsys.readouterr().err)
        ends.add("whole" if is_whole else "warned")
    assert ends == {"whole", "warned", "refused"}


def test_a_stored_runs_prompts_do_not_gain_their_tools():
    row = {"prompt": "Q", "answer": "7", **TOOLS}
    for version, is_shown in (1, False), (2, True):
        (prompt,) = custom_task(reader_version=version).prompts([row])
        assert ("Count boxes." in renderer_with(PLAIN).render(prompt)) == is_shown
