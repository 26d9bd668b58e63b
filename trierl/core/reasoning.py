"""The reasoning block that a reasoning model writes before its reply."""

THINK, END_THINK = "<think>", "</think>"
# How each family opens and closes it: most, Mistral's, gpt-oss and Gemma 4.
MARKERS = [
    (THINK, END_THINK),
    ("[THINK]", "[/THINK]"),
    ("<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),
    ("<|channel>thought", "<channel|>"),
]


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
