"""What a built-in reward is told about a sample, and what is left of it without the question."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_SENTENCE_END = re.compile(r"(?<=[.!?])(?=\s)|(?<=[\n\u3002\uff1f])")


class Attempt(NamedTuple):
    text: str  # the completion
    question: str = ""  # the last thing that the user asked
    is_cut_off: bool = False  # by the token limit
    answers: Sequence[str] = ()  # the row's


def sentences_of(text: str) -> list[str]:
    """Joined, they are the text again."""
    return _SENTENCE_END.split(text)


def without_echo(text: str, question: str) -> str:
    """The text without the sentences that only repeat the question.

    One statement may be quoted, as that is a way to answer a question about a passage.
    """
    asked = [words for words in map(_words, sentences_of(question)) if words]
    asks = {_words(x) for x in sentences_of(question) if x.rstrip().endswith("?")}
    # A line of one word, or of no words, may be a choice that the question lists.
    prose = {x for x in asked if re.search(r"[^\W\d]{2}", x) and (" " in x or x in asks)}
    sentences = sentences_of(text)
    copied = prose.intersection(map(_words, sentences))
    if not copied:
        return text
    if len(copied) == 1 and copied.isdisjoint({asked[-1], *asks}):
        return text
    whole = " ".join(asked)

    def is_echo(words: str) -> bool:
        is_long_piece = words.count(" ") >= 4 and words in whole  # as where a copy is cut off
        return words in copied or is_long_piece

    return "".join(x for x in sentences if not is_echo(_words(x)))


def _words(sentence: str) -> str:
    return " ".join(re.findall(r"\w+|[-+*/=^]", sentence.casefold()))
