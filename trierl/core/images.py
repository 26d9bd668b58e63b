"""Images, as marks in text and as token ids.

An image is named by a digest of its content. In a row, a message or a log it is the short text
`<image:DIGEST>`, so all that handles text handles images too, and none of it holds pixels. In a
prompt's token ids, each of its positions has one negative id, which no model can sample. So equal
images share a prefix in the trie, and different ones never do.
"""

import re
from collections.abc import Iterable, Sequence

DIGEST_LENGTH = 15  # hex digits: 60 bits, so that a token id fits in an int64
MARK = re.compile(rf"<image:([0-9a-f]{{{DIGEST_LENGTH}}})>")


def mark_of(digest: str) -> str:
    return f"<image:{digest}>"


def marks_missing(marks: Iterable[str], text: str) -> str:
    """Those that the text lacks, joined."""
    return "".join(mark for mark in marks if mark not in text)


def token_of(digest: str) -> int:
    return -1 - int(digest, 16)


def digest_of(token: int) -> str:
    return f"{-1 - token:0{DIGEST_LENGTH}x}"


def has_images(tokens: Sequence[int]) -> bool:
    return min(tokens, default=0) < 0
