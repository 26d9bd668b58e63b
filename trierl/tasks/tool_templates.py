"""Tool syntax for a tokenizer that lacks it: a chat template, and a response template."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from trierl.core.chat import Chat, Message, tool_turn
from trierl.core.errors import UserError
from trierl.tasks.renderer import Renderer

INTRODUCTION = "You can call these tools:\n"
INSTRUCTION = (
    '\nTo call one, write <tool_call>\n{"name": NAME, "arguments": {...}}\n</tool_call>\n\n'
)
# It goes before the model's own template, and turns tools, calls and results into plain messages.
# Calls are in the Hermes format, which servers such as vLLM parse.
WITH_TOOLS = r"""
{%- set plain = namespace(messages=[], text='', role='', tools=tools) -%}
{%- for message in messages -%}
  {%- set plain.text = message.content or '' -%}
  {%- if loop.first and plain.tools -%}
    {%- set listed = plain.tools | map('tojson') | join('\n') -%}
    {%- set plain.text = INTRODUCTION ~ listed ~ INSTRUCTION ~ plain.text -%}
  {%- endif -%}
  {%- for call in message.tool_calls or [] -%}
    {%- set body = {'name': call.function.name, 'arguments': call.function.arguments} | tojson -%}
    {%- set plain.text = plain.text ~ ('\n' if plain.text else '') -%}
    {%- set plain.text = plain.text ~ '<tool_call>\n' ~ body ~ '\n</tool_call>' -%}
  {%- endfor -%}
  {%- if message.role == 'tool' -%}
    {%- set plain.text = '<tool_response>\n' ~ plain.text ~ '\n</tool_response>' -%}
    {%- if plain.role == 'tool' -%}
      {%- set plain.text = plain.messages[-1].content ~ '\n' ~ plain.text -%}
      {%- set plain.messages = plain.messages[:-1] -%}
    {%- endif -%}
  {%- endif -%}
  {%- set plain.role = message.role -%}
  {%- set one = {'role': 'user' if plain.role == 'tool' else plain.role, 'content': plain.text} -%}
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


def preset_vocabulary(schemas: Sequence[dict[str, Any]]) -> list[str]:
    """The fixed text of the supplied template. As bytes, it would fill a preset's context."""
    pieces = [INTRODUCTION, INSTRUCTION, "<|user|>\n", "\n<|assistant|>\n", "}}\n</tool_call>"]
    pieces += ["<tool_response>\n", "\n</tool_response>", *map(json.dumps, schemas)]
    for tool in (schema["function"] for schema in schemas):
        pieces.append(f'<tool_call>\n{{"name": "{tool["name"]}", "arguments": {{')
        pieces += [f'"{argument}": ' for argument in tool["parameters"]["properties"]]
    return [piece for piece in dict.fromkeys(pieces) if piece.isascii()]


def supply_tool_templates(renderer: Renderer, model: str) -> None:
    """Set what the renderer's tokenizer lacks. Both templates are then saved with it."""
    tokenizer = renderer.tokenizer
    options = {"tools": [{"type": "function", "function": PROBE_TOOL}]}
    prompt = Chat([{"role": "user", "content": "Hello"}], options=options)
    turn = tool_turn("probe_tool", PROBE_ARGUMENTS, "probe result")
    if not tokenizer.chat_template or not _shows_tools(renderer, prompt, turn):
        own = tokenizer.get_chat_template() if tokenizer.chat_template else BARE
        tokenizer.chat_template = WITH_TOOLS.lstrip() + own
        if not _shows_tools(renderer, prompt, turn):
            raise UserError(f"{model}: its chat template cannot show tools: pass --chat_template")
    call = renderer.demonstration(prompt, turn)[0]
    ends = "|".join(re.escape(str(tokenizer.decode([token]))) for token in renderer.stop_ids)
    for candidate in filter(None, [tokenizer.response_template, *_response_templates(ends)]):
        tokenizer.response_template = candidate
        calls = renderer.read_reply(prompt, renderer.render(prompt), call)[0].get("tool_calls", [])
        if [x["function"] for x in calls] == [turn[0]["tool_calls"][0]["function"]]:
            return
    raise UserError(
        f"{model}: its tokenizer has no `response_template` that reads its tool calls, such as "
        f"{call.text!r:.150}. Save it with one (TRL's add_response_schema knows many), or pass a "
        "--chat_template that has no tools"
    )


def _shows_tools(renderer: Renderer, prompt: Chat, turn: list[Message]) -> bool:
    with suppress(UserError):  # it refuses the role `tool`
        text = renderer.render(Chat([*prompt.messages, *turn], options=prompt.options))
        return all(x in text for x in ("Probe description", "probe value", "probe result"))
    return False


def _response_templates(ends: str) -> Iterator[dict[str, Any]]:
    """For the call formats of Hermes and Qwen3, Qwen3.5, Llama 3 and gpt-oss."""
    named = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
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
    harmony = {
        "open_pattern": r"to=functions\.(?P<name>[\w.-]+).*?<\|message\|>",
        "close_pattern": ends,
    }
    for calls in (hermes, xml, llama, harmony):
        fields: dict[str, Any] = {
            "reasoning_content": {"open": "<think>", "close": "</think>"},
            "content": {"close_pattern": ends},
        }
        if calls is harmony:
            fields = {
                "thinking": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
                "content": {"open": "<|channel|>final<|message|>", "close_pattern": ends},
            }
        fields["tool_calls"] = {"repeats": True, "content": "json", "transform": named, **calls}
        yield {
            "defaults": {"role": "assistant"},
            # Of the prompt, only a <think> at its very end belongs to the reply.
            "start_anchor_pattern": r"(?s)\A.*?(?=(?:<think>\s*)?\Z)",
            "fields": fields,
        }
