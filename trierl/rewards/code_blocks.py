"""The fenced code blocks of a reply in Markdown."""

import re
import textwrap
from typing import NamedTuple

FENCE = re.compile(r"[ \t]*(`{3,})[ \t]*([\w+-]*)\s*")


class Block(NamedTuple):
    language: str  # in lower case, or empty
    text: str


def split_blocks(reply: str) -> tuple[list[Block], str]:
    """The blocks, and the text outside them. A block that is never closed runs to the end."""
    blocks: list[tuple[str, list[str]]] = []
    outside: list[str] = []
    opening = ""
    for line in reply.replace("\r\n", "\n").split("\n"):
        fence = FENCE.fullmatch(line)
        if fence and not opening:
            opening = fence[1]
            blocks.append((fence[2].lower(), []))
        elif fence and not fence[2] and len(fence[1]) >= len(opening):
            opening = ""
        else:
            (blocks[-1][1] if opening else outside).append(line)
    found = [Block(language, textwrap.dedent("\n".join(lines))) for language, lines in blocks]
    return found, "\n".join(outside)
