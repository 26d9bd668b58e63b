"""Every chat template that the installed TRL ships, each with a tokenizer like its model's."""

import asyncio
import re
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest
from tokenizers import AddedToken

from tests.chat.templates import chat_tokenizer
from tests.rollouts.tool_helpers import ByHand
from trierl import Renderer, Sample, Tools, UserError, tool_turn
from trierl.chat import response_templates
from trierl.chat.messages import Chat
from trierl.chat.reasoning import split_reasoning
from trierl.chat.tool_templates import supply_tool_templates
from trierl.rollouts.tools.runner import Slots, ToolRunner

if not (TRL := find_spec("trl")):
    pytest.skip("needs TRL", allow_module_level=True)
FOLDER = Path(TRL.origin).parent / "chat_templates"
# What these models stop on, as their generation configs have it. A template's first is its eos.
STOPS = [
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<end_of_turn>", "<end_of_utterance>"),
    *("<turn|>", "<|tool_response>", "<|return|>", "<|call|>", "</assistant>", "</s>"),
    *("<\uff5cend\u2581of\u2581sentence\uff5c>", "<|END_OF_TURN_TOKEN|>"),
    "<|content_model_end_sampling|>",
]
FAMILY_STOPS = {"glm": ["<|endoftext|>", "<|user|>", "<|observation|>"], "phi": ["<|end|>"]}
# Neither transformers nor TRL can read their calls.
REFUSED = ("deepseekv4", "inkling", "mistral_7b_v0_3", "mistral_nemo", "muse", "olmo3_instruct")
USER = {"role": "user", "content": "Weigh the crate."}
QUOTING = "A call ends with </tool_call> or <tool_call|> here"


def note(text: str, count: int = 1) -> str:
    """Save a note.

    Args:
        text: The note.
        count: How many copies.
    """
    return f"saved {count} of {len(text)}"


def renderer_for(name):
    template = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    stops = [x for family, own in FAMILY_STOPS.items() if name.startswith(family) for x in own]
    stops = [*(x for x in STOPS if x in template and x != "</s>"), *stops] or ["</s>"]
    barred = re.findall(r"<[|\uff5c][^\s<>]+>|<\w+\|>", template)
    plain = [x for x in ("<tool_call>", "</tool_call>", "<think>", "</think>") if x in template]
    tokenizer = chat_tokenizer(template)
    tokenizer.add_tokens([AddedToken(x, special=True) for x in dict.fromkeys(stops + barred)])
    tokenizer.add_tokens(plain)
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": stops[0]})
    return Renderer(tokenizer, tokenizer.convert_tokens_to_ids(stops))


class Episode:
    """A real conversation, in which the test writes the model's turns."""

    def __init__(self, renderer, **variables):
        tools, self.renderer = Tools([note], tool_workers=0), renderer
        self.prompt = Chat([USER], options={"tools": tools.schemas, **variables})
        runner = ToolRunner(tools, asyncio.AbstractEventLoop(), Slots(0))
        self.conversation = ByHand(self.prompt, renderer, tools, runner)
        self.outcomes = self.conversation.trajectory.call_outcomes

    def written(self, *later):
        return self.renderer.demonstration(self.prompt, later)

    def say(self, text, stop):
        """What the model reads next, or None if the episode has ended."""
        conversation, (ids,) = self.conversation, self.renderer.encode([text])
        conversation.say(Sample(conversation.context, (*ids, stop), text))
        conversation.read_results()
        if conversation.context:
            return self.renderer.tokenizer.decode(list(conversation.context))
        return None


def damaged(call):
    """The call cut off inside its arguments, and with nothing of it but its first mark."""
    return call[: call.index("first") + 2], call[: call.index("note")] + "note !"


def check_tools(renderer):
    episode = Episode(renderer)
    turns = [tool_turn("note", {"text": x, "count": 3}, "") for x in ("first", QUOTING)]
    answer = {"role": "assistant", "content": "So, g(y) = 4."}
    first, second, last = episode.written(*turns[0], *turns[1], answer)
    stop = first.completion_ids[-1]
    read = episode.say(first.text, stop)
    assert "Save a note." in read and USER["content"] in read and "saved 3 of 5" in read
    assert f"saved 3 of {len(QUOTING)}" in episode.say(second.text, stop)
    for number, text in enumerate(damaged(second.text.replace(QUOTING, "first")), 1):
        assert episode.say(text, stop).count("{'error': ") == number
    assert episode.outcomes[:3] == ["ok", "ok", "malformed"]
    assert episode.say(last.text, last.completion_ids[-1]) is None
    assert episode.conversation.trajectory.stop_reason == "stop"
    assert episode.conversation.episode.reply().text.strip().startswith(answer["content"])


@pytest.mark.slow
def test_every_template_shows_its_prompt_and_reads_its_calls_or_truly_refuses():
    counts, failures = Counter(), {}
    for name in sorted(path.stem for path in FOLDER.glob("*.jinja")):
        try:
            renderer = renderer_for(name)
            assert USER["content"] in renderer.render(Chat([USER]))
            listed = renderer.render(Chat([USER], options={"tools": Tools([note]).schemas}))
            assert USER["content"] in listed and "Save a note." in listed
            try:
                supply_tool_templates(renderer, name)
            except UserError as error:
                check_refusal(renderer, name, str(error))
                counts["refused"] += 1
                continue
            check_tools(renderer)
            counts["read back"] += 1
        except Exception as error:  # so that one run names every template that fails
            failures[name] = f"{error!r:.300}"
    print(dict(counts))
    assert not failures, "\n".join(f"{name}: {error}" for name, error in failures.items())
    assert counts["read back"] > 100


def check_refusal(renderer, name, said):
    from trl import add_response_schema

    assert name.startswith(REFUSED) and "or TRL. Save the tokenizer" in said, said
    with pytest.raises(ValueError, match="Unrecognized"):
        add_response_schema(renderer.tokenizer)


def test_the_advice_of_a_refusal_works(monkeypatch):
    monkeypatch.setattr("trierl.core.extras.find_spec", lambda name: None)  # TRL 1.21 reads it
    renderer = renderer_for("olmo3_instruct")
    with pytest.raises(UserError, match="pass a --chat_template that has no tools"):
        supply_tool_templates(renderer, "model")
    renderer.tokenizer.chat_template = (FOLDER / "qwen2.jinja").read_text()
    supply_tool_templates(renderer, "model")
    check_tools(renderer)


@pytest.mark.skipif(not (FOLDER / "minicpm5.jinja").exists(), reason="needs TRL 1.21")
def test_a_minicpm5_call_that_is_cut_off_is_malformed():
    supply_tool_templates(renderer := renderer_for("minicpm5"), "model")
    episode = Episode(renderer)
    (call,) = episode.written(*tool_turn("note", {"text": "first"}, ""))
    for text in damaged(call.text):
        episode.say(text, call.completion_ids[-1])
    assert episode.outcomes == ["malformed", "malformed"]


def test_without_trl_the_refusal_says_to_install_it(monkeypatch):
    monkeypatch.setattr("trierl.core.extras.find_spec", lambda name: None)
    assert response_templates.trl_problem()
    with pytest.raises(UserError, match=r'trierl or transformers\. TRL .* pip install "trl>='):
        supply_tool_templates(renderer_for("glm4moe"), "model")
    for name in ("gemma4", "lfm2_2_5", "qwen3"):
        supply_tool_templates(renderer := renderer_for(name), "model")
        check_tools(renderer)


@pytest.mark.parametrize(
    ("name", "target"),
    [("glm4moe", "\n<think></think>\n7<|user|>"), ("glm5_1", "</think>7<|user|>")],
)
def test_glm_ends_a_turn_with_the_token_that_begins_the_next(name, target):
    renderer = renderer_for(name)
    (sample,) = renderer.written_samples([Chat([USER])], ["7"])
    assert renderer.tokenizer.decode(list(sample.completion_ids)) == target
    (call,) = Episode(renderer).written(*tool_turn("note", {"text": "x"}, ""))
    assert (
        renderer.tokenizer.decode(list(call.completion_ids[-2:])) == "</tool_call><|observation|>"
    )


@pytest.mark.parametrize(
    ("name", "prompt", "target"),
    [
        ("smolvlm", "User: Weigh the crate.<end_of_utterance>\nAssistant:", " 7<end_of_utterance>"),
        ("llava_next", "[INST] Weigh the crate. [/INST]", " 7</s>"),
    ],
)
def test_a_template_that_takes_only_parts_is_given_parts(name, prompt, target):
    renderer = renderer_for(name)
    (sample,) = renderer.written_samples([Chat([USER])], ["7"])
    assert renderer.tokenizer.decode(list(sample.prompt_ids)).endswith(prompt)
    assert renderer.tokenizer.decode(list(sample.completion_ids)) == target
    prefilled = Chat([USER, {"role": "assistant", "content": "It is"}])
    assert renderer.render(prefilled).endswith(f"{prompt} It is")


def test_a_thought_channel_that_gemmas_template_opens_is_reasoning():
    supply_tool_templates(renderer := renderer_for("gemma4_v5"), "model")
    episode = Episode(renderer, enable_thinking=True)
    turn = tool_turn("note", {"text": "x"}, "saved 1 of 1")
    answer = {"role": "assistant", "content": "7", "reasoning_content": "Hm"}
    call, last = episode.written(*turn, answer)
    assert episode.say(call.text, call.completion_ids[-1]).endswith("<|channel>thought\n")
    assert (last.prompt_ids, last.text) == (episode.conversation.context, "Hm\n<channel|>7")

    episode.say("Perhaps 7", renderer.stop_ids[0])
    reply = episode.conversation.episode.reply()
    assert reply.text == "" and split_reasoning(reply.written) == ("Perhaps 7", "")
    single = Chat([USER, *turn], options=episode.prompt.options)
    (sample,) = renderer.written_samples([single], ["7"])
    assert (sample.opening, sample.text) == ("<|channel>thought", "\n<channel|>7")


def test_text_beside_a_call_does_not_end_gemmas_turn():
    supply_tool_templates(renderer := renderer_for("gemma4_v5"), "model")
    episode = Episode(renderer)
    (call,) = episode.written(*tool_turn("note", {"text": "x"}, ""))
    read = episode.say(f"Let me see.{call.text}", call.completion_ids[-1])
    assert read.endswith('saved 1 of 1<|"|>}<tool_response|>')


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("deepseekv3", "Hm</think><\uff5ctool\u2581calls\u2581begin\uff5c>function note"),
        ("lfm2", "<|tool_call_start|>[note(text='x')]<|tool_call_end|>"),
        ("gptoss", "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant to=functions.note{"),
        ("glm4moe", "<tool_call>note<arg_key>text</arg_key><arg_value>x</arg_value><arg_key>count"),
        ("llama3_2", '{"name": "note", "input": {"text": "x"}}'),
    ],
)
def test_a_call_in_another_form_is_malformed(name, text):
    supply_tool_templates(renderer := renderer_for(name), "model")
    episode = Episode(renderer)
    assert "The tool call is malformed." in episode.say(text, renderer.stop_ids[0])
    assert episode.outcomes == ["malformed"]
