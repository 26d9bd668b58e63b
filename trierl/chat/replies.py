"""Reading a sampled turn as a message. A call that cannot be read is never taken for an answer."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from trierl.chat.messages import Message
from trierl.chat.reasoning import MARKERS
from trierl.chat.templates import TAG

# A model may write its own family's call, though the template has shown it another format.
CALL_STARTS = [
    r"<tool_call>",  # Hermes, Qwen and GLM
    r"\[TOOL_CALLS\]",  # Mistral
    r"<\|python_tag\|>",  # Llama
    r"<\|tool_call(?:_start\|)?>",  # Gemma 4 and LFM2
    r"<\uff5ctool\u2581calls?\u2581begin\uff5c>",  # DeepSeek
    r'<function name="',  # MiniCPM5
    r"to=functions\.",  # gpt-oss
    r"(?:^|assistant|analysis|commentary) to=(?!user\b|self\b)\w",  # its built-in tools
]
# In gpt-oss, a call may follow the reasoning, with no final channel.
BLOCKS = [("<|channel|>analysis<|message|>", "<|end|>"), *MARKERS]
REASONING = re.compile(
    "|".join(rf"{re.escape(start)}.*?(?:{re.escape(end)}|\Z)" for start, end in BLOCKS), re.DOTALL
)
# A string argument, in each format. The one group that matches is its text.
STRING = re.compile(
    r'<\|"\|>(.*?)<\|"\|>|<arg_value>(.*?)</arg_value>|<parameter=[^>]+>(.*?)</parameter>'
    r'|<param name="[^"]+">(?:<!\[CDATA\[(.*?)\]\]>|(.*?))</param>'
    r'|"((?:[^"\\\n]|\\.)*)"'
    r"|'((?:[^'\\\n]|\\.)*)'",
    re.DOTALL,
)
ARGUMENT_TAG = re.compile(r"<arg_key>|<parameter=|<param name=")
MASK = "\ufdd0"  # a Unicode noncharacter, put inside a tag to hide it from the parser


def call_start(tag: str, tools: Sequence[dict[str, Any]]) -> re.Pattern:
    """What begins a call. `tag` is the template's own, and with none a call is bare JSON."""
    names = "|".join(re.escape(tool["function"]["name"]) for tool in tools)
    own = re.escape(tag) if tag else rf"""\{{\s*["']?name["']?\s*:\s*["']?(?:{names})\b"""
    return re.compile("|".join([own, *CALL_STARTS]))


def read_message(
    text: str, opening: str, parse: Callable[[str], Any], start: re.Pattern
) -> Message | None:
    """None if the turn has a malformed call. `opening` is a reasoning marker in the prompt."""
    spoken = REASONING.sub(lambda block: " " * len(block[0]), opening + text)[len(opening) :]
    first = start.search(spoken)
    place = first.start() if first else len(text)
    # Parsers end a call at its first closing tag, even if that is inside a string.
    masked = text[:place] + STRING.sub(_mask_tags, text[place:])
    for version in dict.fromkeys([masked, text]):
        message = _parsed(version, parse)
        if message is None or start.search(message["content"]):
            continue
        calls = [call["function"] for call in message.get("tool_calls", [])]
        if first and not calls:
            continue
        # Parsers skip an argument whose tags are broken, and the tool would use its default.
        read = sum(len(x["arguments"]) for x in calls if isinstance(x["arguments"], dict))
        if len(ARGUMENT_TAG.findall(masked, place)) <= read:
            return _unmasked(message)
    return None


def _parsed(text: str, parse: Callable[[str], Any]) -> Message | None:
    try:
        parsed = parse(text)
        calls = [
            {"name": call["function"]["name"], "arguments": call["function"].get("arguments")}
            for call in parsed.pop("tool_calls", None) or []
        ]
    except Exception:  # each content parser has its own errors
        return None
    if not all(isinstance(call["name"], str) for call in calls):
        return None
    message = {**parsed, "role": "assistant", "content": parsed.get("content") or ""}
    for call in calls:
        call["arguments"] = {} if call["arguments"] is None else call["arguments"]
        message.setdefault("tool_calls", []).append({"type": "function", "function": call})
    return message


def _mask_tags(string: re.Match) -> str:
    start, end = string.span(string.lastindex or 0)
    inside = TAG.sub(lambda tag: tag[0][0] + MASK + tag[0][1:], string.string[start:end])
    return string.string[string.start() : start] + inside + string.string[end : string.end()]


def _unmasked(value: Any) -> Any:
    if isinstance(value, dict):
        return {_unmasked(key): _unmasked(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_unmasked(item) for item in value]
    return value.replace(MASK, "") if isinstance(value, str) else value
