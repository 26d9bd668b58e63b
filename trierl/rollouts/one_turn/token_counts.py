"""The lengths in tokens of many prompts and answers, without a chat template's cost for each."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from statistics import mode

from trierl.chat.messages import Chat
from trierl.chat.reasoning import split_reasoning
from trierl.core.images import MARK
from trierl.model.policy import Policy
from trierl.model.sampling import check_prompts
from trierl.rollouts.player import in_parts

RENDERED = 1024  # of the chats of one form, this many of the longest go through the template


def prompt_lengths(policy: Policy, prompts: Sequence[str], limit: int) -> list[int]:
    """Each prompt's tokens. One that leaves no room for `limit` more is refused."""

    def measure(places: list[int]) -> list[int]:
        own = [prompts[place] for place in places]
        encoded = policy.encode(own)
        check_prompts(policy, own, encoded, limit)
        return list(map(len, encoded))

    return _lengths(policy, prompts, list(map(_form_of, prompts)), measure)


def answer_lengths(
    policy: Policy, prompts: Sequence[str], answers: Sequence[str], spell: bool | None
) -> list[int]:
    """The tokens of each answer as SFT would train it, with its ending."""

    def measure(places: list[int]) -> list[int]:
        own = [prompts[place] for place in places], [answers[place] for place in places]
        return [len(sample.completion_ids) for sample in policy.written_samples(*own, spell)]

    forms = [
        None if spell or split_reasoning(answer)[1] != answer else _form_of(prompt)
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
    return _lengths(policy, answers, forms, measure)


def _form_of(prompt: str) -> Hashable:
    """Equal for chats to which a template adds the same tokens. None if that is not known."""
    if not isinstance(prompt, Chat) or not prompt.uses_template:
        return None
    roles = tuple(message["role"] for message in prompt.messages)
    is_one_question = roles in (("user",), ("system", "user"))
    if not is_one_question or "tools" in prompt.options:
        return None
    images = len(MARK.findall(prompt))
    return roles, images, *map(str, prompt.options), *map(str, prompt.options.values())


def _lengths(
    policy: Policy,
    texts: Sequence[str],
    forms: list[Hashable],
    measure: Callable[[list[int]], list[int]],
) -> list[int]:
    """`measure` gives exact lengths. It is asked about the longest texts of each form.

    Each of the others counts as its bare tokens, and what the template has added to those.
    """
    groups = defaultdict(list)
    for place, form in enumerate(forms):
        groups[form].append(place)
    lengths: dict[int, int] = {}
    for form, places in groups.items():
        if form is None or len(places) <= 2 * RENDERED:
            for part in in_parts(places):
                lengths.update(zip(part, measure(part), strict=True))
            continue
        bare = _bare_lengths(policy, {place: str(texts[place]) for place in places})
        longest = sorted(places, key=bare.__getitem__)[-RENDERED:]
        exact = dict(zip(longest, measure(longest), strict=True))
        added = mode(exact[place] - bare[place] for place in longest)
        lengths.update({place: bare[place] + added for place in places} | exact)
    return [lengths[place] for place in range(len(texts))]


def _bare_lengths(policy: Policy, texts: dict[int, str]) -> dict[int, int]:
    known: dict[str, int] = {}
    for part in in_parts(list(dict.fromkeys(texts.values()))):
        known.update(zip(part, map(len, policy.encode(part)), strict=True))
    return {place: known[text] for place, text in texts.items()}
