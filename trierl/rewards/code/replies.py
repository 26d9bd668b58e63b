"""Which of a reply's code is run."""

import ast
import re
import textwrap
from collections.abc import Sequence
from contextlib import suppress

from trierl.chat.reasoning import split_reasoning
from trierl.rewards.code.syntax import NOT_PYTHON, bound_by, free_names, statements
from trierl.rewards.code_blocks import split_blocks

LANGUAGES = ("python", "python3", "py")
READS = re.compile(r"\binput\b|\bstdin\b|\b(open|read)\(0")
PRINTS = re.compile(r"\bprint\b|\bstdout\b|\bwrite\b")


def code_in(completion: str, names: Sequence[str]) -> list[str]:
    """The sources to run in turn: what the main block needs from the others, and then that block.

    The main block is the last that defines one of `names`, or with no names, that reads and prints.
    Failing that, it is the last marked as Python, the first with no mark, or the whole reply.
    """
    reply = split_reasoning(completion)[1]
    tagged = re.search(r"<answer>(.*)</answer>", reply, re.DOTALL) if "</answer>" in reply else None
    if tagged and ("```" in tagged[1] or "```" not in reply):
        reply = reply[: tagged.end(1)] if "```" in reply else tagged[1]
    if _began_in_block(reply):
        reply = f"```python\n{reply}"
    blocks = [x for x in split_blocks(reply)[0] if x.language in ("", *LANGUAGES)]
    texts = [x.text for x in blocks]
    new = [x for place, x in enumerate(blocks) if not _is_quoted(x.text, texts[:place])]
    if names:
        fitting = [x.text for x in new if defines(x.text, names)]
    else:
        fitting = [x.text for x in new if READS.search(x.text) and PRINTS.search(x.text)]
    marked = [x.text for x in new if x.language]
    main = (fitting[-1:] or marked[-1:] or texts or [reply])[0]
    return [*_needed_from([x for x in texts if x != main], main, names), main]


def defines(code: str, names: Sequence[str]) -> bool:
    return any(
        re.search(rf"^(?:(?:(?:async )?def|class) +{x}\b|{x} *=)", code, re.M) for x in names
    )


def _began_in_block(reply: str) -> bool:
    """Did the prompt open the fence? Then Python comes first, and a bare fence after it."""
    before, fence, after = reply.partition("```")
    if not fence or after[:1].isalnum():
        return False
    return _is_python(textwrap.dedent(before))


def has_code(reply: str) -> bool:
    return _is_python(code_in(reply, ())[-1])


def _is_python(text: str) -> bool:
    return any(not _may_be_prose(node) for node in statements(text))


def _may_be_prose(node: ast.stmt) -> bool:
    """`Sure` and `Answer: below` are Python too."""
    is_expression = isinstance(node, ast.Expr) and not isinstance(node.value, ast.Call)
    return is_expression or (isinstance(node, ast.AnnAssign) and not node.value)


def _is_quoted(text: str, earlier: Sequence[str]) -> bool:
    """Is it a few lines of an earlier block, shown again to explain them?"""
    own = _unindented(text)
    return any(own in other and 2 * len(own) < len(other) for other in map(_unindented, earlier))


def _unindented(text: str) -> str:
    return "\n".join(line.strip() for line in text.strip().split("\n"))


def _needed_from(others: Sequence[str], main: str, names: Sequence[str]) -> list[str]:
    """Imports, helpers and constants, by their last definitions. Examples of use are left out."""
    found = [node for text in others for node in statements(text) if bound_by(node)]
    if not found:
        return []
    last = {name: node for node in found for name in bound_by(node)}
    own = {name for node in statements(main) for name in bound_by(node)}
    needed: list[ast.stmt] = []
    with suppress(*NOT_PYTHON):
        waiting = [*free_names(main), *names, "*"]
        while waiting:
            name = waiting.pop()
            if name in last and name not in own - {"*"} and last[name] not in needed:
                needed.append(last[name])
                waiting += free_names(ast.unparse(last[name]))
        return [ast.unparse(node) for node in found if node in needed]
    return []
