"""The fenced code blocks of a reply in Markdown."""

import re
import textwrap
from typing import NamedTuple

# Models also put fences beside text: "Here it is: ```python", and "```</answer>".
OPENING = re.compile(r"(?P<before>.*?)(?<!`)(?P<fence>`{3,})(?!`) *(?P<language>[\w+-]*)")
CLOSING = re.compile(r"\s*(?P<fence>`{3,})(?![\w`])(?P<after>.*)")


class Block(NamedTuple):
    language: str  # in lower case, or empty
    text: str


def split_blocks(reply: str) -> tuple[list[Block], str]:
    """The blocks, and the text outside them. A block that is never closed runs to the end."""
    blocks: list[tuple[str, list[str]]] = []
    outside: list[str] = []
    fence = ""
    for line in reply.replace("\r\n", "\n").split("\n"):
        if not fence:
            opening = OPENING.fullmatch(line.rstrip())
            if opening and "```" not in opening["before"]:
                fence = opening["fence"]
                blocks.append((opening["language"].lower(), []))
                line = opening["before"]
            outside.append(line)
            continue
        closing = CLOSING.fullmatch(line)
        if closing and len(closing["fence"]) >= len(fence):
            fence = ""
            outside.append(closing["after"])
        elif line.rstrip().endswith(fence) and line.count(fence) == 1 and "#" not in line:
            blocks[-1][1].append(line.rstrip().removesuffix(fence))
            fence = ""
        else:
            blocks[-1][1].append(line)
    found = [Block(language, textwrap.dedent("\n".join(lines))) for language, lines in blocks]
    return found, "\n".join(outside)
