"""The reasoning block that a reasoning model writes before its reply."""

THINK, END_THINK = "<think>", "</think>"
# How each family opens and closes it: most, Mistral's, gpt-oss and Gemma 4.
MARKERS = [
    (THINK, END_THINK),
    ("[THINK]", "[/THINK]"),
    ("<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),
    ("<|channel>thought", "<channel|>"),
]
CLOSING = dict(MARKERS)


def split_reasoning(text: str) -> tuple[str, str]:
    """The reasoning, and the reply. A block that is never closed leaves no reply.

    The opening marker may be missing, as a chat template may have put it in the prompt.
    """
    for opening, closing in MARKERS:
        if opening in text or closing in text:
            before, _, reply = text.rpartition(closing)
            if opening in reply:
                return reply.partition(opening)[2].strip(), ""
            return before.replace(opening, "", 1).strip(), reply.lstrip()
    return "", text


def last_opening(text: str) -> str:
    """The opening marker that comes last in the text, or ""."""
    opening = max(CLOSING, key=text.rfind)
    return opening if opening in text else ""


def opening_at_end(text: str) -> str:
    """The marker that opens a reasoning block, if the text ends in one."""
    return next(filter(text.rstrip().endswith, CLOSING), "")


def open_block(text: str) -> str:
    """The marker of a reasoning block that the text opens and does not close, or ""."""
    opening = last_opening(text)
    return opening if opening and text.rfind(opening) > text.rfind(CLOSING[opening]) else ""


def rest_of_block(opening: str, reasoning: str) -> str:
    """What a model writes from an opening marker to its reply."""
    gap = "\n\n" if opening == THINK else ""
    return f"{reasoning}\n{CLOSING[opening]}{gap}"
