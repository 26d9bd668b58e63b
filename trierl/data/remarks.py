"""What a run says of its data: each thing in a row that is left out, or turned into text."""

import re
import struct
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from trierl.core.errors import UserError
from trierl.data.answer_checks import check_answers
from trierl.data.answers import answer_messages
from trierl.data.choices import parsed_cell
from trierl.data.columns import READER_VERSION, Row
from trierl.data.prompts import system_text
from trierl.data.shapes import Shape
from trierl.data.sources import Source, column_of_answer, find_source, rival_answers
from trierl.data.values import as_text, has, holds_object, is_filled, lookup, name_list

MOST_REMARKS = 10
UNSEEN = re.compile(r"\S[\u00a0\u202f]\S|[\x00\x1b\u200b\ufeff]")


def remarks_on(shape: Shape, rows: Sequence[Row]) -> list[str]:
    """A sentence for each kind of thing, with the number of rows that have it.

    Answers that are ambiguous in this file are refused first.
    """
    check_answers(shape, rows)
    counts: Counter[str] = Counter()
    for row in rows:
        remarks: set[str] = set()
        source = find_source(shape, row, remarks)
        _on_prompt(shape, row, source, remarks)
        _on_answer(shape, row, source, remarks)
        if remarks:
            counts.update(sorted(remarks))
    said = [f"in {n:,} of {len(rows):,} rows, {text}" for text, n in counts.most_common()]
    said[:0] = _on_stored_reader(shape, rows)
    if len(said) > MOST_REMARKS:
        said[MOST_REMARKS:] = [f"there are {len(said) - MOST_REMARKS:,} rarer things of this kind"]
    return said


def _on_stored_reader(shape: Shape, rows: Sequence[Row]) -> list[str]:
    """A stored run keeps its reader. This says so if the latest would read these rows otherwise."""
    if shape.reader_version == READER_VERSION:
        return []
    latest = replace(shape, reader_version=READER_VERSION)
    kept = f"rows are read as when the model was trained (--reader_version {shape.reader_version})"
    try:
        for row in rows:
            if latest.images and latest.images.are_in(row):
                return [f"{kept}, which leaves images out of the prompt"]
            latest.check(row)
            if latest.prompt_as_read(row) != shape.prompt_as_read(row):
                return [f"{kept}, which leaves a passage or choices out of the prompt"]
        check_answers(latest, rows)
    except (ValueError, UserError) as error:
        return [f"{kept}. A new run would stop: {error}"]
    return []


def _on_prompt(shape: Shape, row: Row, source: Source, remarks: set[str]) -> None:
    own = [message["content"] for message in source.asked if message["role"] == "system"]
    own += [as_text(row["system"])] if "system" in row and is_filled(row, "system") else []
    if own and (used := system_text(shape, row)) and any(x.strip() != used.strip() for x in own):
        winner = "--system_prompt" if shape.system_prompt else "the column system"
        remarks.add(f"{winner} replaces the row's own system message")
    if "tools" in row and is_filled(row, "tools") and not shape.has_tools:
        tools = parsed_cell(row["tools"])
        if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
            remarks.add("the column tools is not a list of JSON schemas, and is not shown")


def _on_answer(shape: Shape, row: Row, source: Source, remarks: set[str]) -> None:
    column = column_of_answer(shape, row, source)
    messages = answer_messages(shape, row, column, source, remarks)
    if messages and "tool_calls" in messages[-1] and not shape.has_tools:
        remarks.add(
            "the answer is a tool call: SFT trains it as the chat template writes it, and rewards "
            "get it as JSON between <tool_call> tags"
        )
    if column is None or not has(row, column):
        return
    if source.reply and column != source.column and not shape.has_tools:
        remarks.add(
            f"the answer is the column {column}, and the last assistant message is not used: for "
            f"that, pass --answer_column {source.column}"
        )
    rivals = [x for x in rival_answers(shape, row, [column]) if x != column]
    if rivals and not shape.answer_column:
        remarks.add(f"the answer is {column}, and not {name_list(rivals)}: see --answer_column")
    answer = lookup(row, column)
    is_settled = messages or (shape.list_answer and isinstance(answer, list))
    oddity = "" if is_settled else _oddity_of(answer)
    if oddity:
        remarks.add(f"the answer ({column}) {oddity}")


def _oddity_of(answer: Any) -> str:
    if isinstance(answer, str) and UNSEEN.search(answer):
        return "has a no-break space or an invisible character, which a model will not write"
    if isinstance(answer, float) and len(repr(answer)) > 14 and _is_float32(answer):
        return "has the stray digits of a 32-bit float, as in 0.10000000149: store it as text"
    if holds_object(answer):
        return "is an object, which is read as its JSON text"
    if not isinstance(answer, list) or not answer:
        return ""
    if all(isinstance(x, str) for x in answer):
        return "is a list of texts, of which any one counts as right" if len(answer) > 1 else ""
    is_list = len(answer) > 1 or isinstance(answer[0], list)
    return "is a list, which is read as one answer, in JSON" if is_list else ""


def _is_float32(value: float) -> bool:
    return abs(value) < 2**24 and struct.unpack("f", struct.pack("f", value))[0] == value
