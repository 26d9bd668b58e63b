"""--reward contains: does a reply state the answer, with no other guess beside it?"""

import re
import unicodedata

from trierl.chat.reasoning import split_reasoning
from trierl.rewards.attempt import Attempt, sentences_of, without_echo
from trierl.rewards.maths.mentions import COULD_BE, DOUBT

MARK = "\ue001"  # stands in the text for the answer
NEARBY = 80  # characters on each side of the answer that can deny it or list it
MOST_NAMES = 4  # in a row, as in "Gabriel Jose Garcia Marquez"

# These start a clause or fill a pause, and so are no guess.
_SMALL_WORD = re.compile(
    r"(?:i|it|its|he|she|we|you|they|this|that|there|here|which|who|where|when|as|so|of|in|on|at"
    r"|by|for|with|from|to|is|was|are|not|but|because|since|well|sure|ok|okay|oh|hmm|however"
    r"|therefore|thus|indeed|actually|certainly|definitely|clearly|obviously|probably|finally"
    r"|today|then|now|answer|thanks|please)\b",
    re.I,
)
_OPPOSITES = {"yes": "no", "no": "yes", "true": "false", "false": "true"}
_ARTICLE = r"(?:(?i:an?|the) )?"
_DENIED = re.compile(
    r"(?:\bnot|n't|\bnever|\bneither|\bnor|\bcannot|\b(?:rather|other) than|\binstead of)"
    rf"(?: (?:be|in|at|think|believe|say|that|it|it's|is|was|really))* {_ARTICLE}{MARK}"
    rf"|{MARK} (?:is|was) (?:wrong|incorrect|not (?:it|right|correct|the))|{MARK} (?:is|was)n't",
    re.I,
)
_IN_DOUBT = re.compile(
    rf"\w\W+(?:or|versus|vs)\W+(?:(?:{DOUBT}|in|at|it is|it's) )?{_ARTICLE}{MARK}"
    rf"|{MARK}\W+(?:or|versus|vs|alternatively)\b(?! not\b| so\b)|{MARK} ?\?"
    rf"|\balso be {_ARTICLE}{MARK}",
    re.I,
)
_SEPARATOR = rf"(?: ?(?:[,;/|&]|\b(?i:and|{DOUBT})\b) ?){{1,3}}"
_BULLET = re.compile(r"^[ \t]*(?:[-+\u2022]|\(?\d[.)]|\(?[A-Za-z]\))[ \t]+", re.M)


def contains(attempt: Attempt, answer: str) -> bool:
    """After any reasoning, in any case, and not as a part of a longer word or number."""
    reply = unicodedata.normalize("NFC", split_reasoning(attempt.text)[1])
    question = unicodedata.normalize("NFC", attempt.question)
    answer = unicodedata.normalize("NFC", answer)
    if reply.strip().casefold() == answer.casefold():
        return True
    pattern = _whole_word(answer)
    text = pattern.sub(MARK, without_echo(reply, question).replace(MARK, " "))
    if MARK not in text:
        return False
    text = _BULLET.sub("", re.sub(r"[*_\"`\u201c\u201d]", "", text))
    text = re.sub(r"[ \t]+", " ", text)
    # "Paris, France" adds a word of the question. If the question has the answer, it lists choices.
    known = "" if pattern.search(question) else question
    guesses = _Guesses(answer, frozenset(re.findall(r"\w+", known.casefold())))
    seen: set[str] = set()
    for found in re.finditer(MARK, text):
        before = text[max(found.start() - NEARBY, 0) : found.start()]
        after = text[found.end() : found.end() + NEARBY]
        nearby = before + MARK + after
        if nearby in seen:  # the reply loops
            return False
        seen.add(nearby)
        if _DENIED.search(nearby) or _IN_DOUBT.search(nearby) or guesses.are_listed(before, after):
            return False
    return not guesses.fill_other_sentences(text)


def _whole_word(answer: str) -> re.Pattern[str]:
    # From U+0E00 on, many scripts put no spaces between words.
    letter = r"[^\W\u0e00-\U0010ffff]"
    before = rf"(?<!{letter})" if re.match(letter, answer) else ""
    after = rf"(?!{letter})" if re.match(letter, answer[-1]) else ""
    if answer[0].isdigit():  # nor after a minus sign, which a hyphen after a word is not
        before += r"(?<!negative )(?<!\d[.,/^])(?:(?<![-\u2212\u2013])(?<!-[$€£])|(?<=\w-))"
    if answer[-1].isdigit():
        after += r"(?![.,/^]\d)"
    spellings = "|".join(map(re.escape, {answer, answer.casefold()}))  # ß is also ss
    return re.compile(f"{before}(?:{spellings}){after}", re.I)


class _Guesses:
    """Finds other phrases that look like the answer, in the places where a rival would stand."""

    def __init__(self, answer: str, known_words: frozenset[str]) -> None:
        self.answer = answer
        self.known_words = known_words

    def is_guess(self, phrase: str) -> bool:
        phrase = re.sub(rf"^{_ARTICLE}", "", phrase.strip())
        words = re.findall(r"\w+", phrase.casefold())
        if not words or MARK in phrase or _SMALL_WORD.match(phrase):
            return False
        if words[0] in _OPPOSITES or self.answer.casefold() in _OPPOSITES:
            return words == [_OPPOSITES.get(self.answer.casefold())]
        if self.known_words.issuperset(words) and not words[0].isdigit():
            return False
        if len(words) > len(self.answer.split()) + 1:
            return False
        if self.answer[0].isupper() and phrase[0].islower():
            return len(words) == 1  # "paris, rome", and not "Paris, a city"
        return phrase[0].isdigit() == self.answer[0].isdigit()

    def are_listed(self, before: str, after: str) -> bool:
        """Detects "Rome, Paris", "Paris and Rome", and a row of names with nothing between."""
        following = re.match(rf"{_SEPARATOR}((?:(?! and | or )[^,;/|&.!?\n])+)", after)
        if following and self.is_guess(following[1]):
            return True
        preceding = re.search(rf"([^,;/|&.!?:\n]+?){_SEPARATOR}{_ARTICLE}$", before)
        opens_clause = re.match(r" (?!and\b)\w", after)  # "In spring, Paris is full"
        if preceding and not opens_clause:
            last_word = preceding[1].rpartition(" ")[2]
            if self.is_guess(last_word) and self._is_written_alike(last_word):
                return True
        if self.answer[0].isdigit() or self.answer.casefold() in _OPPOSITES:
            neighbours = re.findall(r"(\w+) $", before) + re.findall(r"^ (\w+)(?! [a-z])\b", after)
            return any(map(self.is_guess, neighbours))
        names = re.findall(r"(?:\b[A-Z]\w+ )+$", before) + re.findall(r"^(?: [A-Z]\w+)+", after)
        return len(" ".join(names).split()) >= MOST_NAMES

    def _is_written_alike(self, word: str) -> bool:
        return word[0].isupper() or not self.answer[0].isupper()

    def fill_other_sentences(self, text: str) -> bool:
        """Detects "It is Paris. It is Rome.", a guess on each line, and "It could be Rome"."""
        sentences = {x.strip(" .!?,;\n") for x in sentences_of(text)}
        frames = {tuple(x.split(MARK, 1)) for x in sentences if MARK in x}
        for start, end in frames:
            alike = (x for x in sentences if x.startswith(start) and x.endswith(end))
            fillings = (x.removeprefix(start).removesuffix(end) for x in alike)
            if any(self.is_guess(x) and self._is_written_alike(x.strip()) for x in fillings):
                return True
        offered = re.findall(
            rf"(?i:{COULD_BE}|\bmaybe|\bperhaps)(?: it is| it's)? ([^,.!?\n]+)", text
        )
        return any(map(self.is_guess, offered))
