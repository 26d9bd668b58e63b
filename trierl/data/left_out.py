"""Columns that a question needs, and that its prompt does not show."""

from trierl.core.image_store import digests_in
from trierl.data.choices import choices_of, parsed_cell
from trierl.data.columns import Row
from trierl.data.images import NO_COLUMN
from trierl.data.layout import ANSWER_COLUMNS, layout_of
from trierl.data.media import is_media, is_sound_or_video, may_be_media
from trierl.data.messages import is_conversation
from trierl.data.prompts import chat_prompt, prompt_columns
from trierl.data.shape_options import ShapeOptions
from trierl.data.sources import Source, find_source, not_found
from trierl.data.values import MISSING, UNTRIMMED, as_text, fold, is_filled, lookup, name_list


def refuse_left_out(shape: ShapeOptions, row: Row) -> None:
    """A --prompt_template settles which columns are shown. An environment reads the whole row."""
    if shape.has_environment:
        return
    _refuse_media(shape, row)
    if shape.prompt_template:
        return
    layout = layout_of(tuple(row))
    needed = [*layout.context, *layout.choices, *layout.single_choices]
    # Beside tests or a schema, other columns are often other wordings of the one problem.
    if not shape.prompt_column and not shape.criteria:
        candidates = [*layout.prompts, *layout.spare_prompts]
        needed += candidates if len(candidates) > 1 else []
    if not needed:
        return
    source = find_source(shape, row)
    used = {fold(x) for x in (*prompt_columns(shape, row, source), shape.answer_column)}
    unused = [column for column in dict.fromkeys(needed) if fold(column) not in used]
    left_out = [column for column in unused if _is_left_out(shape, row, source, column)]
    if left_out:
        raise ValueError(_show_or_leave_out(left_out, source))


def _show_or_leave_out(columns: list[str], source: Source) -> str:
    if source.asked:
        show = "write that into the messages"
    else:
        template = " ".join(f"{{{column}}}" for column in (source.column, *columns))
        show = f"show that with --prompt_template '{template}'"
    return (
        f"the prompt does not have what is in {name_list(columns)}: {show}, or leave it out with "
        f"--prompt_template '{{{source.column}}}'"
    )


def _is_left_out(shape: ShapeOptions, row: Row, source: Source, column: str) -> bool:
    value = parsed_cell(lookup(row, column))
    if not is_filled(row, column) or isinstance(value, bool):
        return False
    if column == "text" and isinstance(value, str) and not source.asked:
        question = as_text(lookup(row, source.column))
        if question in as_text(value):  # as in Alpaca, where `text` is made from the other columns
            return False
    return not _is_shown(shape, row, column)


def _is_shown(shape: ShapeOptions, row: Row, column: str) -> bool:
    value = parsed_cell(lookup(row, column))
    if column in layout_of(tuple(row)).choices and isinstance(value, dict):
        value = list(choices_of({column: value}).values()) or value
    members = value if isinstance(value, list) else [value]
    prompt = as_text(str(chat_prompt(shape, row)))
    return all(as_text(x) in prompt or str(x) in prompt for x in members)


def _refuse_media(shape: ShapeOptions, row: Row) -> None:
    for column, value in row.items():
        if is_conversation(value):
            _refuse_attachments(column, value)
        name = fold(column)
        if name in (*ANSWER_COLUMNS, fold(shape.answer_column), UNTRIMMED):
            continue
        if not may_be_media(column, value):
            continue
        if not is_sound_or_video(column, value) and _are_images_settled(shape, row, column):
            continue
        is_named = any(x.partition(".")[0] == name for x in shape.folded_named_columns)
        if shape.prompt_template and not is_named:
            continue
        if not is_media(column, value) and (is_named or _is_shown(shape, row, column)):
            continue  # it is text, and the model reads it
        if is_named:
            advice = "keep that column out of the prompt"
        else:
            question = find_source(shape, row).column
            advice = f"if the text is enough, leave it out with --prompt_template '{{{question}}}'"
        if is_sound_or_video(column, value):
            problem = f"holds video or audio ({value!r:.60}), which the model cannot be given"
        else:
            problem = f"holds images or their names ({value!r:.60})"
            advice = f"show them with --image_column {column}; or, {advice}"
        raise ValueError(f"the column {column} {problem}: {advice}")


def _are_images_settled(shape: ShapeOptions, row: Row, column: str) -> bool:
    """Is it known what the model sees? Images that it would miss by mistake raise a ValueError."""
    # Beside the images that are shown, others may be masks or solutions.
    if shape.image_marks(row) or shape.image_column == NO_COLUMN:
        return True
    if shape.images and shape.images.chosen:
        if any(lookup(row, name) is not MISSING for name in shape.images.chosen):
            return True
        if is_media(column, row[column]):
            raise ValueError(not_found(row, "--image_column", shape.image_column))
    if not digests_in(row[column]):
        return False
    if not digests_in(chat_prompt(shape, row)):
        raise ValueError(
            f"the column {column} holds images, which are not shown: pass --image_column {column}, "
            "or --image_column none for the text alone"
        )
    return True


def _refuse_attachments(column: str, messages: list) -> None:
    """Such as the `images` that Ollama's messages have beside their content."""
    for message in messages:
        for key, value in message.items() if isinstance(message, dict) else ():
            if key not in ("content", "value") and may_be_media(key, value):
                raise ValueError(
                    f"a message in {column} has images, video or audio under {key!r}: give "
                    "images as parts of its content, or in a column named images"
                )
