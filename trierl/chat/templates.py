"""Finding out what a chat template shows, by rendering probes, and adding what it lacks."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from transformers.utils.chat_template_utils import render_jinja_template

from trierl.chat.messages import Message, call_id

# Such as <tool_call>, <|im_end|> and [INST].
TAG = re.compile(r"<[^\s<>][^<>\n]{0,40}>|\[/?[A-Z_]{3,}\]")

INTRODUCTION = "You can call these tools:\n"
INSTRUCTION = (
    '\nTo call one, write <tool_call>\n{"name": NAME, "arguments": {...}}\n</tool_call>\n\n'
)
# Put before a model's own template, this turns tools, calls and results into plain messages.
# Calls are in the Hermes format, which servers such as vLLM parse. Images stay parts of a message.
WITH_TOOLS = r"""
{%- set plain = namespace(messages=[], before='', after='', pieces=[], role='', tools=tools) -%}
{%- for message in messages -%}
  {%- set content = message.content or '' -%}
  {%- set plain.before = '' -%}
  {%- set plain.after = '' -%}
  {%- if loop.first and plain.tools -%}
    {%- set listed = plain.tools | map('tojson') | join('\n') -%}
    {%- set plain.before = INTRODUCTION ~ listed ~ INSTRUCTION -%}
  {%- endif -%}
  {%- for call in message.tool_calls or [] -%}
    {%- set body = {'name': call.function.name, 'arguments': call.function.arguments} | tojson -%}
    {%- set gap = '\n' if plain.before or content or plain.after else '' -%}
    {%- set plain.after = plain.after ~ gap ~ '<tool_call>\n' ~ body ~ '\n</tool_call>' -%}
  {%- endfor -%}
  {%- set own = [content] if content is string else content -%}
  {%- set pieces = [plain.before] + own + [plain.after] -%}
  {%- if message.role == 'tool' -%}
    {%- set pieces = ['<tool_response>\n'] + pieces + ['\n</tool_response>'] -%}
    {%- if plain.role == 'tool' -%}
      {%- set pieces = plain.pieces + ['\n'] + pieces -%}
      {%- set plain.messages = plain.messages[:-1] -%}
    {%- endif -%}
  {%- endif -%}
  {%- set plain.pieces = pieces -%}
  {%- set plain.role = message.role -%}
  {%- if pieces | select('mapping') | list -%}
    {%- set made = namespace(parts=[], text='') -%}
    {%- for piece in pieces -%}
      {%- if piece is string or piece.type == 'text' -%}
        {%- set made.text = made.text ~ (piece if piece is string else piece.text) -%}
      {%- else -%}
        {%- set said = [{'type': 'text', 'text': made.text}] if made.text else [] -%}
        {%- set made.parts = made.parts + said + [piece] -%}
        {%- set made.text = '' -%}
      {%- endif -%}
    {%- endfor -%}
    {%- set said = [{'type': 'text', 'text': made.text}] if made.text else [] -%}
    {%- set whole = made.parts + said if made.parts else made.text -%}
  {%- else -%}
    {%- set whole = pieces | join -%}
  {%- endif -%}
  {%- set one = {'role': 'user' if plain.role == 'tool' else plain.role, 'content': whole} -%}
  {%- if message.reasoning_content -%}
    {%- set one = dict(one, reasoning_content=message.reasoning_content) -%}
  {%- endif -%}
  {%- set plain.messages = plain.messages + [one] -%}
{%- endfor -%}
{%- set messages = plain.messages -%}
{%- set tools = none %}
""".replace("INTRODUCTION", repr(INTRODUCTION)).replace("INSTRUCTION", repr(INSTRUCTION))
# For a model with no chat template at all.
BARE = r"""
{{- bos_token or '' -}}
{%- for message in messages -%}
  {{- '<|' ~ message.role ~ '|>\n' ~ message.content -}}
  {{- eos_token if message.role == 'assistant' else '\n' -}}
{%- endfor -%}
{{- '<|assistant|>\n' if add_generation_prompt else '' -}}
"""
# Put before a template that takes content only as a list of parts, as SmolVLM's and LLaVA's do.
AS_PARTS = r"""
{%- set parted = namespace(messages=[]) -%}
{%- for message in messages -%}
  {%- set parts = [{'type': 'text', 'text': message.content}] -%}
  {%- set one = dict(message, content=parts) if message.content is string else message -%}
  {%- set parted.messages = parted.messages + [one] -%}
{%- endfor -%}
{%- set messages = parted.messages %}
"""

PROBE_ARGUMENTS = {"probe_text": "probe value", "probe_count": 7}
PROBE_TOOL = {
    "name": "probe_tool",
    "description": "Probe description.",
    "parameters": {
        "type": "object",
        "properties": {
            "probe_text": {"type": "string", "description": "Text."},
            "probe_count": {"type": "integer", "description": "A count."},
        },
        "required": list(PROBE_ARGUMENTS),
    },
}
PROBE_TOOLS = [{"type": "function", "function": PROBE_TOOL}]


class Outline(NamedTuple):
    """A message's role and form, without its text. Prompts of the same form share one probe."""

    role: str
    has_text: bool = True
    calls: int = 0

    @classmethod
    def of(cls, message: Message) -> "Outline":
        return cls(message["role"], bool(message["content"]), len(message.get("tool_calls") or ()))


USER, ASSISTANT, RESULT = Outline("user"), Outline("assistant"), Outline("tool")
CALL = Outline("assistant", has_text=False, calls=1)


class Template(NamedTuple):
    text: str
    variables: str  # with the special tokens; as JSON, so that a template can be a cache's key


@lru_cache(maxsize=64)
def completed(template: Template, has_tools: bool, has_calls: bool) -> Template:
    """The template, after the preambles that it needs to show text, and tools or calls."""
    chat = USER, ASSISTANT, USER
    in_parts = template._replace(text=AS_PARTS.lstrip() + template.text)
    if not _shows_all(template, chat) and _shows_all(in_parts, chat):
        template = in_parts
    if (has_tools or has_calls) and not _shows_all(template, (USER, CALL, RESULT), has_tools):
        template = template._replace(text=WITH_TOOLS.lstrip() + template.text)
    return template


def _shows_all(template: Template, outlines: tuple[Outline, ...], has_tools: bool = False) -> bool:
    return left_out(template, outlines, has_tools) == ()


@lru_cache(maxsize=1024)
def left_out(
    template: Template, outlines: tuple[Outline, ...], has_tools: bool
) -> tuple[tuple[str, int], ...] | None:
    """What the template drops from such a conversation, or None if it refuses the conversation.

    Each entry is "tools", "text" or "call", and the index of its message.
    """
    rendered = _render_probe(template, outlines, has_tools)
    if rendered is None:
        return None
    marks = {"Probe description": ("tools", 0)} if has_tools else {}
    for index, outline in enumerate(outlines):
        # Some templates have no place for text beside a call.
        if outline.has_text and not outline.calls:
            marks[_mark(index)] = "text", index
        marks |= {_mark(index, call): ("call", index) for call in range(outline.calls)}
    return tuple(part for mark, part in marks.items() if mark not in rendered)


@lru_cache(maxsize=64)
def call_tag(template: Template) -> str:
    """The first tag that the template writes for a call and not for an answer. Llama has none."""
    call, answer = (
        (_render_probe(template, (USER, last), has_tools=True) or "").rpartition(_mark(0))[2]
        for last in (CALL, ASSISTANT)
    )
    return next((tag for tag in TAG.findall(call) if tag not in answer), "")


@lru_cache(maxsize=64)
def turn_tags(template: Template) -> frozenset[str]:
    """The tags that the template writes around the turns of a plain conversation."""
    rendered = _render_probe(template, (USER, ASSISTANT, USER), has_tools=False)
    return frozenset(TAG.findall(rendered or ""))


def _mark(index: int, call: int | None = None) -> str:
    return f"probe{index}text" if call is None else f"probe{index}call{call}value"


def _render_probe(template: Template, outlines: Sequence[Outline], has_tools: bool) -> str | None:
    messages: list[Any] = []
    calls = results = 0
    for index, outline in enumerate(outlines):
        content = _mark(index) if outline.has_text else ""
        message: Message = {"role": outline.role, "content": content}
        for call in range(outline.calls):
            arguments = {**PROBE_ARGUMENTS, "probe_text": _mark(index, call)}
            function = {"name": PROBE_TOOL["name"], "arguments": arguments}
            made = {"id": call_id(calls), "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(made)
            calls += 1
        if outline.role == "tool":
            message |= {"name": PROBE_TOOL["name"], "tool_call_id": call_id(results)}
            results += 1
        messages.append(message)
    options = json.loads(template.variables) | {
        "tools": PROBE_TOOLS if has_tools else None,
        "chat_template": template.text,
        "add_generation_prompt": outlines[-1].role != "assistant",
    }
    try:
        rendered: Any = render_jinja_template([messages], **options)
    except Exception:  # a template is a program, and may raise anything
        return None
    return rendered[0][0]
