"""Response templates, which tell transformers how to parse a model's turn into a message."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from trierl.core.errors import UserError, summarize
from trierl.core.extras import require

ResponseTemplate = dict[str, Any]
NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
THINKING = {"open": "<think>", "close": "</think>"}


def response_templates(chat_template: str, stops: Sequence[str]) -> Iterator[ResponseTemplate]:
    """The response templates to try, in order. `stops` are the tokens that may end a turn."""
    ends = "|".join(map(re.escape, stops))
    yield from _common(ends)
    yield from _from_trl(chat_template)
    yield from _from_transformers()
    yield from _in_no_library(ends)


def trl_problem() -> str:
    """Why TRL's response templates cannot be used. Empty if they can."""
    try:
        require("trl", "that")
        import_module("trl.chat_template_utils")
    except UserError as error:
        return str(error)
    except Exception as error:  # a package that it needs is missing, or too old
        return f"importing it raised {summarize(error)}"
    return ""


@dataclass
class _StandIn:
    """Passed to TRL in place of the tokenizer, which TRL would modify."""

    chat_template: str


def _from_trl(chat_template: str) -> Iterator[ResponseTemplate]:
    if trl_problem():
        return
    utils = import_module("trl.chat_template_utils")
    with suppress(ValueError):  # it goes by the chat template's exact text
        yield utils.add_response_schema(_StandIn(chat_template)).response_template
    # One of the others may fit a chat template that has been edited.
    yield from (x for x in vars(utils).values() if isinstance(x, dict) and "fields" in x)


def _from_transformers() -> list[ResponseTemplate]:
    """Those that `transformers serve` uses. They have no public name."""
    with suppress(ImportError, AttributeError):
        serving = import_module("transformers.cli.serving.utils")
        return list(serving._RESPONSE_TEMPLATE_FALLBACKS.values())
    return []


def _common(ends: str) -> Iterator[ResponseTemplate]:
    """For Hermes and Qwen3, Qwen3.5, Llama 3 and gpt-oss.

    Those of the libraries are tied to one family's turn markers. These fit any chat template, such
    as one that has been given tools, and so a run does not depend on what else is installed.
    """
    hermes = {
        "open_pattern": r"<tool_call>",
        "close_pattern": r"</tool_call>\s*",
        "transform": {"type": "function", "function": "{content}"},
    }
    parameter = r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"
    xml = {
        "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>]+)>",
        "close_pattern": r"</function>\s*</tool_call>\s*",
        "content": "xml-inline",
        "content_args": {"tag_pattern": parameter},
    }
    llama = {
        "open_pattern": r'(?:<\|python_tag\|>)?\{\s*(?:"type":\s*"function",\s*)?'
        r'"name":\s*"(?P<name>[^"]*)",\s*"(?:parameters|arguments)":',
        "close_pattern": rf"\}}\s*(?:{ends})",
    }
    for calls in (hermes, xml, llama):
        yield _template(calls, reasoning_content=THINKING, content={"close_pattern": ends})
    yield _template(
        {"open_pattern": r"to=functions\.(?P<name>[\w.-]+).*?<\|message\|>", "close_pattern": ends},
        thinking={"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
        content={"open": "<|channel|>final<|message|>", "close_pattern": ends},
    )


def _in_no_library(ends: str) -> Iterator[ResponseTemplate]:
    """For Mistral 3, and for LFM2.5, where TRL's takes the ", f(x)" of an answer for a call."""
    content = {"close_pattern": ends}
    mistral = {
        "open_pattern": r"\[TOOL_CALLS\](?P<name>[\w.-]+)\[ARGS\]",
        "close_pattern": rf"(?=\[TOOL_CALLS\])|{ends}",
    }
    reasoning = {"open": "[THINK]", "close": "[/THINK]"}
    yield _template(mistral, reasoning_content=reasoning, content=content)
    lfm = {
        "open": "<|tool_call_start|>",
        "close": "<|tool_call_end|>",
        "content": "python-call-list",
        "repeats": False,  # one list has all the calls
        "transform": {**NAMED, "function": {"name": "{name}", "arguments": "{arguments}"}},
        "transform_each": True,
    }
    yield _template(lfm, thinking=THINKING, content=content)


def _template(calls: dict[str, Any], **fields: Any) -> ResponseTemplate:
    tool_calls = {"repeats": True, "content": "json", "transform": NAMED, **calls}
    return {
        "defaults": {"role": "assistant"},
        # Of the prompt, only a <think> at its very end belongs to the reply.
        "start_anchor_pattern": r"(?s)\A.*?(?=(?:<think>\s*)?\Z)",
        "fields": {**fields, "tool_calls": tool_calls},
    }
