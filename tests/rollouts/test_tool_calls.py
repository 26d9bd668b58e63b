"""A call's arguments, what it returns, and the life of its environment."""

import asyncio
import datetime
import enum
import json
import sqlite3
import threading
from dataclasses import dataclass
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, field_validator
from transformers.utils import get_json_schema

from tests.chat.templates import TOOL_TEMPLATES, chat_tokenizer
from tests.rollouts.tool_helpers import ByHand
from trierl import Renderer, Sample, Tools, UserError
from trierl.calls.event_loop import LOOP
from trierl.chat.messages import Chat
from trierl.chat.tool_templates import supply_tool_templates
from trierl.rollouts.tools.runner import tool_runners


class Colour(enum.Enum):
    RED = "red"


class Point(BaseModel):
    x: int
    near: "Point | None" = None

    @field_validator("x")
    @classmethod
    def invert(cls, x):
        return 12 // x


@dataclass
class Box:
    colour: Colour


def taking(hint, about="Anything.", default=()):
    def act(value) -> str:
        return repr(value)

    act.__doc__ = f"Act.\n\nArgs:\n    value: {about}"
    act.__annotations__["value"], act.__defaults__ = hint, default
    return act


def returning(body):
    def act() -> str:
        """Act."""
        return body()

    return act


@pytest.fixture(scope="module")
def renderer():
    tokenizer = chat_tokenizer(TOOL_TEMPLATES["hermes"])
    tokenizer.add_tokens(["<tool_call>", "<think>", "<|fim_pad|>", "<td>", "role"])  # not special
    renderer = Renderer(tokenizer, [tokenizer.eos_token_id])
    supply_tool_templates(renderer, "model")
    return renderer


def begin(renderer, tools, runner):
    prompt = Chat([{"role": "user", "content": "Q"}], options={"tools": tools.schemas})
    return ByHand(prompt, renderer, tools, runner)


def call(renderer, conversation, **arguments):
    text = f"<tool_call>\n{json.dumps({'name': 'act', 'arguments': arguments})}\n</tool_call>"
    ids = (*renderer.encode([text])[0], renderer.stop_ids[0])
    conversation.say(Sample(conversation.context, ids, text))


def called(renderer, tools, **arguments):
    """The conversation, once it has made one call."""
    with tool_runners(tools, 1) as (runner,):
        conversation = begin(renderer, tools, runner)
        call(renderer, conversation, **arguments)
        conversation.read_results()
        assert conversation.context
    return conversation


def result_of(renderer, function, workers=1, **arguments):
    episode = called(renderer, Tools([function], tool_workers=workers), **arguments).trajectory
    return episode.call_outcomes[0], episode.messages[-1]["content"]


@pytest.mark.parametrize(
    ("hint", "value", "got"),
    [
        (Colour, "red", Colour.RED),
        (list[Colour], ["red"], [Colour.RED]),
        (Literal["g", "kg"], "kg", "kg"),
        (dict[str, int], {"a": 1}, {"a": 1}),
        (dict[int, float], {"1": 2.5}, {1: 2.5}),
        (int | str, "3", "3"),
        (int | None, None, None),
        (float, 3, 3),
        (list[float], [3, 0.5], [3, 0.5]),
        (tuple[int, str], [1, "a"], (1, "a")),
        (datetime.date, "2020-02-03", datetime.date(2020, 2, 3)),
        (Point, {"x": 3, "near": {"x": 6}}, Point(x=3, near=Point(x=6))),
        (list[Box], [{"colour": "red"}], [Box(Colour.RED)]),
    ],
    ids=str,
)
def test_an_argument_reaches_the_tool_as_its_own_type(renderer, hint, value, got):
    assert result_of(renderer, taking(hint), value=value) == ("ok", repr(got))


@pytest.mark.parametrize(
    ("hint", "value", "said"),
    [
        (Colour, "blue", "value: Input should be 'red'"),
        (Literal["g", "kg"], "stone", "'g' or 'kg'"),
        (list[int], [1, "3"], "value.1: Input should be a valid integer"),
        (list[int], [True], "value.0"),
        (dict | None, "none", "should be an object"),
        (dict[str, int], {"a": 1.5}, "value.a"),
        (int | str, [1], "valid string"),
        (str, None, "value must be of type string"),
        (tuple[int, str], [1], "value.1"),
        (Annotated[int, Field(gt=0)], 0, "greater than 0"),
        (Point, {"y": 1}, "value.x: Field required"),
    ],
    ids=str,
)
def test_a_wrong_argument_never_reaches_the_tool(renderer, hint, value, said):
    outcome, text = result_of(renderer, taking(hint), value=value)
    assert outcome == "wrong_arguments" and said in text.replace("\\", "")


def test_a_docstrings_choices_a_default_of_none_and_a_failing_validator(renderer):
    choosing = taking(str, 'A unit (choices: ["g", "kg"])')
    assert result_of(renderer, choosing, value="kg") == ("ok", "'kg'")
    assert result_of(renderer, choosing, value="stone")[0] == "wrong_arguments"
    assert result_of(renderer, taking(int, default=(None,)), value=None) == ("ok", "None")
    assert result_of(renderer, taking(Point), value={"x": 0})[0] == "exception"


def test_schemas_are_those_of_transformers_wherever_it_has_one():
    for hint in (Colour, list[int], dict | None, Annotated[int, Field(gt=0)]):
        assert Tools([taking(hint)]).schemas == [get_json_schema(taking(hint))]
    (schema,) = Tools([taking(Point)]).schemas
    point = schema["function"]["parameters"]["properties"]["value"]
    assert point["description"] == "Anything." and point["properties"]["x"]["type"] == "integer"
    assert "$ref" not in json.dumps(schema)
    with pytest.raises(UserError, match="the tool 'act' must be a function with type hints"):
        assert Tools([taking(threading.Thread)]).schemas


@pytest.mark.parametrize(
    "text", ["It ends with </tool_call> here.", 'Say "<tool_call>" \\', "<think>", "it's <b>"]
)
def test_a_tag_inside_a_string_is_part_of_the_string(renderer, text):
    conversation = called(renderer, Tools([taking(list[str])]), value=[text, text])
    assert conversation.trajectory.call_outcomes == ["ok"]
    (made,) = conversation.trajectory.messages[0]["tool_calls"]
    assert made["function"]["arguments"] == {"value": [text, text]}


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("no text")


def raising(error):
    def body():
        raise error

    return body


async def cancelled():
    raise asyncio.CancelledError


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("body", "said"),
    [
        (lambda: 9**9999, "Exceeds the limit"),
        (Unprintable, "no text"),
        (raising(Unprintable()), "Unprintable"),
        (raising(asyncio.CancelledError()), "CancelledError"),
        (cancelled, "CancelledError"),
        (raising(GeneratorExit()), "GeneratorExit"),
    ],
)
def test_whatever_goes_wrong_in_a_tool_or_its_result_is_an_exception(renderer, body, said, workers):
    outcome, text = result_of(renderer, returning(body), workers)
    assert outcome == "exception" and said in text


def test_ctrl_c_in_a_tool_ends_the_run(renderer):
    with pytest.raises(KeyboardInterrupt):
        result_of(renderer, returning(raising(KeyboardInterrupt())), workers=0)


def test_only_content_blocks_are_joined_and_other_records_are_read_whole(renderer):
    blocks = [{"type": "text", "text": "a"}, {"type": "text", "text": "b", "annotations": None}]
    assert result_of(renderer, returning(lambda: blocks)) == ("ok", "ab")
    for records in (
        [{"type": "text", "name": "a.txt"}],
        [{"type": "text", "name": "a.txt", "text": "Hi"}],
        [{"type": "image", "name": "a.png"}],
        [{"type": ["text"]}],
        [],
    ):
        assert result_of(renderer, returning(records.copy)) == ("ok", str(records))


def test_what_reset_or_a_tool_returns_has_no_control_token(renderer):
    control = ["<|im_end|>", "<|im_start|>", "<tool_call>", "<think>", "<|fim_pad|>"]

    def counts(text):
        class Echo:
            def reset(self):
                return text

            def act(self) -> str:
                """Act."""
                return text

        context = called(renderer, Tools(environment=Echo)).context
        ids = renderer.tokenizer.convert_tokens_to_ids([*control, "<td>"])
        return [context.count(token) for token in ids]

    *usual, _ = counts("x")
    assert counts("".join(control) + "<td>") == [*usual, 2]
    assert renderer.as_text("<td>role</td>") == "<td>role</td>"


def store(events, fails=""):
    class Store:
        def __enter__(self):
            self.db = sqlite3.connect(":memory:")  # it can be closed only on its own thread
            self.hung = threading.Event()
            events.append("enter")

        def __exit__(self, kind, error, trace):
            self.hung.set()
            if fails != "act":
                self.db.close()
            events.append(f"exit {kind and kind.__name__}")
            assert fails != "exit", "it is jammed"
            return True  # which must hide no error

        def reset(self):
            assert fails != "reset"

        def act(self) -> str:
            """Act."""
            events.append("act")
            return self.hung.wait(30) if fails == "act" else "done"

    return Store


@pytest.mark.parametrize("workers", [0, 1])
def test_an_environment_is_exited_after_its_episode_and_its_rewards(renderer, workers, capsys):
    events = []
    tools = Tools(environment=store(events, fails="exit"), tool_workers=workers)
    with tool_runners(tools, 1) as (runner,):
        begin(renderer, tools, runner)
        events.append("rewards")
    assert events == ["enter", "rewards", "exit None"]
    assert "failed to exit (AssertionError: it is jammed" in capsys.readouterr().err


def test_an_environment_is_exited_after_an_error_and_under_a_hung_call(renderer):
    events = []
    tools = Tools(environment=store(events, fails="reset"))
    with (
        pytest.raises(UserError, match="failed to start"),
        tool_runners(tools, 1) as (runner,),
    ):
        begin(renderer, tools, runner)
    assert events == ["enter", "exit UserError"]

    events.clear()
    tools = Tools(environment=store(events, fails="act"), tool_timeout=10)
    with tool_runners(tools, 1) as (runner,):
        call(renderer, conversation := begin(renderer, tools, runner))
        while "act" not in events:
            threading.Event().wait(0.001)
        assert conversation.episode.is_busy
    assert events == ["enter", "act", "exit None"]


def test_an_async_environment_and_the_one_that_shows_a_factorys_class_are_exited(renderer):
    loops = []

    class Session:
        async def __aenter__(self):
            loops.append(asyncio.get_running_loop())

        async def __aexit__(self, *error):
            loops.append(asyncio.get_running_loop())

        def reset(self): ...

    tools = Tools([taking(int)], lambda: Session())
    assert tools.environment_class is Session and len(loops) == 2
    with tool_runners(tools, 1) as (runner,), LOOP.running() as loop:
        begin(renderer, tools, runner)
    assert loops[2:] == [loop, loop]
