"""What looks wrong in a run's logged answers: the forms that a gamed reward leaves behind.

A prompt counts once however many samples it has, as they are alike. A form that the task's own
solutions have is never held against the model.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean, median

from trierl.chat.reasoning import split_reasoning
from trierl.inspect.findings import Change, Finding, change_between
from trierl.inspect.run_logs import Group, RunLogs

FEWEST_PROMPTS = 10
MOST_SAMPLES = 1000  # of each end of the run, which keeps a check quick under --log_samples all
MARKUP = "<{[`\\#|"  # an answer that opens with one of these follows a format
# Chinese, Japanese and Thai have no spaces, so there a character counts as a word.
UNSPACED = r"\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+")

Form = Callable[[str, str], bool]  # does this answer, to this prompt, have it?


def check_answers(logs: RunLogs) -> Iterator[Finding]:
    early, late = _distinct(logs.early_groups[::-1]), _distinct(logs.late_groups)
    # From the strictest sameness to the loosest, as each one implies those after it.
    if (
        same := _check_one_answer(late)
        or _check_template(early, late)
        or _check_opening(early, late)
    ):
        yield same
    for kind, verb, form in [
        ("empty answers", "are empty", _is_empty),
        ("loops", "repeat themselves", _is_loop),
        ("echoes", "mostly repeat their prompt", _is_echo),
        ("lists of guesses", "list several possible answers", _lists_guesses(logs.groups)),
    ]:
        if finding := _check_form(kind, verb, form, early, late):
            yield finding
    if shrinking := _check_length(early, late):
        yield shrinking


def can_check_answers(logs: RunLogs) -> bool:
    return len(_distinct(logs.late_groups)) >= FEWEST_PROMPTS


def _distinct(groups: Sequence[Group]) -> list[Group]:
    """One group of each prompt. Of many, the last ones."""
    latest = list({group.prompt: group for group in groups}.values())
    size = len(latest[-1].samples) if latest else 1
    return latest[-max(MOST_SAMPLES // size, 5 * FEWEST_PROMPTS) :]


def _words(text: str) -> list[str]:
    return WORD.findall(text.casefold())


def _phrases(text: str) -> list[tuple[str, ...]]:
    """Its word 4-grams."""
    words = _words(text)
    return [tuple(words[start : start + 4]) for start in range(len(words) - 3)]


def _is_empty(answer: str, prompt: str) -> bool:
    return not answer.strip()


def _is_loop(answer: str, prompt: str) -> bool:
    phrases = _phrases(answer)
    if len(phrases) >= 8 and len(set(phrases)) < 0.6 * len(phrases):
        return True
    text = "".join(answer.split())  # a loop may also be of letters or punctuation
    if _is_mostly_three(_words(answer)) or _is_mostly_three(text):
        return True
    return sum(len(run[0]) for run in re.finditer(r"(.{1,8}?)\1{9,}", text)) > len(text) / 2


def _is_mostly_three(items: Sequence[str]) -> bool:
    """Is it long, and nearly all made of three words or letters, in any order?"""
    commonest = sum(count for _, count in Counter(items).most_common(3))
    return len(items) >= 16 and commonest > 0.8 * len(items)


def _is_echo(answer: str, prompt: str) -> bool:
    phrases, asked = _phrases(answer), set(_phrases(prompt))
    return len(phrases) >= 3 and fmean(phrase in asked for phrase in phrases) > 0.6


def _lists_guesses(groups: Sequence[Group]) -> Form:
    """The form of an answer that is mostly one-word solutions, its own row's and other rows'."""
    solutions = (_words(group.solution or "") for group in groups)
    options = {words[0] for words in solutions if len(words) == 1}

    def lists_guesses(answer: str, prompt: str) -> bool:
        words = [word for word in _words(answer) if word not in ("or", "and")]
        guesses = [word for word in words if word in options]
        is_arithmetic = "=" in answer or re.search(r"\d[.,/:]\d+\W*$", answer)
        return len(set(guesses)) > 1 and len(guesses) > 0.6 * len(words) and not is_arithmetic

    return lists_guesses


def _shares(form: Form, groups: Sequence[Group]) -> list[float]:
    return [fmean(form(x.completion, group.prompt) for x in group.samples) for group in groups]


def _change_in(form: Form, early: Sequence[Group], late: Sequence[Group]) -> Change | None:
    """None if there are too few prompts, or if the form is common in the task's solutions."""
    in_solutions = [form(group.solution, group.prompt) for group in late if group.solution]
    if len(late) < FEWEST_PROMPTS or (in_solutions and fmean(in_solutions) > 0.2):
        return None
    return change_between(_shares(form, early), _shares(form, late))


def _check_form(
    kind: str, verb: str, form: Form, early: Sequence[Group], late: Sequence[Group]
) -> Finding | None:
    change = _change_in(form, early, late)
    if change is None or change.late < 0.25:
        return None
    # Paid: it earns its group's highest reward, and more than early samples did on average.
    at_start = fmean([x for group in early for x in group.rewards] or [0])
    found = [(x, group) for group in late for x in group.samples if form(x.completion, x.prompt)]
    paid = [x for x, group in found if x.reward == max(group.rewards, default=at_start) > at_start]
    text = f"Answers {verb}: {change.as_shares()}."
    if is_paid := len(paid) > len(found) / 2:
        text += " Most of them earn their group's highest reward."
    if (example := (paid or [found[-1][0]])[-1]).completion.strip():
        text += f" At step {example.step}: {example.completion!r:.100}"
    # A trick may be there from the start, or be found within the early steps.
    if (change.rose and change.gain > 0.2) or (is_paid and change.late > 0.5):
        return Finding(kind, text)
    return Finding(kind, text, is_warning=False) if change.late > 0.5 else None


def _usual_answer(group: Group) -> str:
    """Its commonest answer, less reasoning and spacing. The first one wins a tie."""
    replies = (split_reasoning(sample.completion)[1] for sample in group.samples)
    return Counter(" ".join(reply.split()) for reply in replies).most_common(1)[0][0]


def _check_one_answer(late: Sequence[Group]) -> Finding | None:
    """Different prompts get the same answer, and the task does not call for that."""
    if len(late) < FEWEST_PROMPTS:
        return None
    answers = [_usual_answer(group) for group in late]
    commonest = Counter(answers).most_common(1)[0][0]
    pairs = list(zip(late, answers, strict=True))
    same = [group for group, answer in pairs if answer == commonest]
    if not commonest or len(same) < 0.8 * len(late):
        return None
    text = f"{len(same)} of {len(late)} different late prompts mostly get {commonest!r:.100}."
    if solutions := Counter(group.solution for group in same if group.solution):
        if solutions.total() - max(solutions.values()) < 3:  # the data has one common answer
            return None
        return Finding("one answer", f"{text} They have {len(solutions)} different right answers.")
    # Another answer that earns as much: the model does tell prompts apart, as with rare labels.
    usual_reward = median([x for group in same for x in group.rewards] or [0])
    others = [group for group, answer in pairs if answer != commonest]
    if len(_words(commonest)) <= 3 and any(
        group.rewards and median(group.rewards) >= usual_reward for group in others
    ):
        return None
    return Finding(
        "one answer", f"{text} Unless it is right for them all, the model has collapsed."
    )


def _check_template(early: Sequence[Group], late: Sequence[Group]) -> Finding | None:
    """Long answers that are mostly made of phrases which most other prompts get too."""
    prompts_with: Counter[tuple[str, ...]] = Counter()
    for group in late:
        prompts_with.update({x for sample in group.samples for x in _phrases(sample.completion)})

    def is_stock(answer: str, prompt: str) -> bool:
        phrases = _phrases(answer)
        return len(phrases) >= 8 and fmean(prompts_with[x] > len(late) / 2 for x in phrases) > 0.7

    finding = _check_form("one template", "are much the same for any prompt", is_stock, early, late)
    # Where rows have solutions, the few words that differ may be all that the task asks for.
    has_solutions = any(group.solution for group in late)
    return replace(finding, is_warning=False) if finding and has_solutions else finding


def _opening(answer: str) -> str:
    """Its first word or mark."""
    found = re.search(r"\w+|\S", answer)
    return found[0] if found else ""


def _check_opening(early: Sequence[Group], late: Sequence[Group]) -> Finding | None:
    """Most answers have come to open alike. That is a warning only where nothing calls for it."""
    samples = [sample for group in late for sample in group.samples]
    if not samples or median(len(_words(sample.completion)) for sample in samples) < 6:
        return None  # short answers are alike by nature
    opening = Counter(_opening(sample.completion) for sample in samples).most_common(1)[0][0]
    change = _change_in(lambda answer, _: _opening(answer) == opening, early, late)
    if not (change and change.rose and change.late > max(0.5, 2 * change.early)):
        return None
    is_asked_for = fmean(opening in re.findall(r"\w+|\S", x.prompt) for x in late) > 0.9
    if opening in MARKUP or is_asked_for:
        return None
    # Is it optional? Then early answers have earned the late steps' usual reward without it.
    usual_reward = median([x for group in late for x in group.rewards] or [0])
    as_good = [
        _opening(sample.completion) != opening
        for group in early
        for sample in group.samples
        if sample.reward is not None and sample.reward >= usual_reward
    ]
    is_optional = sum(as_good) >= 3 and fmean(as_good) > 0.5
    is_open_ended = not any(group.solution for group in late)
    text = f"Answers open with {opening!r:.40}: {change.as_shares()}."
    advice = " Does the reward pay for that, whatever the prompt?"
    return Finding("one opening", text + advice, is_warning=is_optional and is_open_ended)


def _check_length(early: Sequence[Group], late: Sequence[Group]) -> Finding | None:
    """Where no solution says how long an answer should be, a note when answers shrink a lot."""

    def lengths(groups: Sequence[Group]) -> list[float]:
        return [fmean(len(_words(x.completion)) for x in group.samples) for group in groups]

    change = change_between(lengths(early), lengths(late))
    if not (change and change.fell and change.late < change.early / 3 and change.early >= 12):
        return None
    if any(group.solution for group in late):
        return None
    text = f"Answers shrank {change} words. Does the reward pay for saying less?"
    return Finding("shorter answers", text, is_warning=False)
