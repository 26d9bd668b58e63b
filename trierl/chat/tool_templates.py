"""Tool syntax for a tokenizer that lacks it: a chat template, and a response template."""

import json
from collections.abc import Sequence
from typing import Any

from trierl.chat.messages import Chat, tool_turn
from trierl.chat.renderer import Renderer
from trierl.chat.response_templates import response_templates, trl_problem
from trierl.chat.templates import (
    INSTRUCTION,
    INTRODUCTION,
    PROBE_ARGUMENTS,
    PROBE_TOOLS,
    WITH_TOOLS,
)
from trierl.core.errors import UserError

PROBE_ANSWER = "So, f(x) is 7."  # a loose response template takes this for a call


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
    prompt = Chat([{"role": "user", "content": "Hello"}], options={"tools": PROBE_TOOLS})
    turn = tool_turn("probe_tool", PROBE_ARGUMENTS, "probe result")
    template = renderer.template_for(prompt, prompt.messages).text
    if template.startswith(WITH_TOOLS.lstrip()):
        tokenizer.chat_template = template
    try:
        renderer.render(Chat([*prompt.messages, *turn], options=prompt.options))
        call = renderer.demonstration(prompt, turn)[0]
    except UserError as error:
        raise UserError(
            f"{model}: its chat template cannot show tools: pass --chat_template ({error})"
        ) from error
    (answer,) = renderer.written_samples([prompt], [PROBE_ANSWER])
    rendered = renderer.render(prompt)

    def reads_both() -> bool:
        """Does the response template read the call as a call, and the answer as an answer?"""
        called, _ = renderer.read_reply(prompt, rendered, call)
        said, is_malformed = renderer.read_reply(prompt, rendered, answer)
        functions = [made["function"] for made in called.get("tool_calls", [])]
        is_answer = not is_malformed and "tool_calls" not in said
        is_call = functions == [turn[0]["tool_calls"][0]["function"]]
        return is_call and is_answer and PROBE_ANSWER in said["content"]

    own = tokenizer.response_template
    if own and reads_both():
        return
    for candidate in response_templates(template, renderer.stop_texts):
        tokenizer.response_template = candidate
        if reads_both():
            return
    tokenizer.response_template = own
    problem = trl_problem()
    if problem:
        tried = "trierl or transformers"
        advice = f"TRL has more, and may have this one ({problem})"
    else:
        tried = "trierl, transformers or TRL"
        advice = "Save the tokenizer with one that does"
    raise UserError(
        f"{model}: there is no `response_template` that reads its tool calls, such as "
        f"{call.text!r:.150}, in its tokenizer or in {tried}. {advice}, or pass a --chat_template "
        "that has no tools, to train it on calls in the Hermes format"
    )
