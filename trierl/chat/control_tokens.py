"""Keeping text from the data, a tool or an environment from being read as control tokens."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from transformers import PreTrainedTokenizerBase

from trierl.chat.reasoning import MARKERS
from trierl.chat.templates import TAG

BREAK = "\u200b"  # a zero-width space
# A tag with a bar, such as <|user|>. Prose and HTML have none.
BARRED_TAG = re.compile(r"<[|\uff5c][^\s<>]+>|<[^\s<>]+\|>")


def turn_markers(tokenizer: PreTrainedTokenizerBase, stop_ids: Sequence[int]) -> frozenset[str]:
    """The stop tokens, and the tags that a chat template marks turns, calls and reasoning with.

    A tokenizer's `special` flag does not find them: many are plain added tokens, like the words,
    whitespace and HTML tags that must be left alone.
    """
    added = tokenizer.added_tokens_decoder
    markers = {added[index].content for index in stop_ids if index in added}
    template = str(tokenizer.chat_template or "")
    if template:
        markers.update(BARRED_TAG.findall(template))
        known = template + str(MARKERS)
        for token in added.values():
            # A special token that the template never writes may be a task's own.
            is_reserved = token.content.startswith("<|") and not token.special
            markers.update(x for x in TAG.findall(token.content) if x in known or is_reserved)
    return frozenset(markers)


def break_up(text: str, tokens: frozenset[str]) -> str:
    """The text, with a zero-width space after the first character of each of these tokens."""
    return _any_of(tokens).sub(lambda found: f"{found[0][0]}{BREAK}{found[0][1:]}", text)


def break_up_all(value: Any, tokens: frozenset[str]) -> Any:
    """`break_up` for every text in a message, such as its reasoning and its calls' arguments."""
    return map_texts(value, lambda text: break_up(text, tokens))


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of nested lists and dicts, with each text and key in them changed."""
    if isinstance(value, dict):
        return {map_texts(key, change): map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


@lru_cache(maxsize=8)
def _any_of(tokens: frozenset[str]) -> re.Pattern:
    return re.compile("|".join(map(re.escape, sorted(tokens))) or "(?!)")
