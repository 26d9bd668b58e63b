"""From text and conversations to token ids. Only this knows chat templates and special tokens."""

import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from trierl.core.batch import Sample
from trierl.core.chat import Chat, Message, split_prefill
from trierl.core.errors import UserError, summarize
from trierl.core.reasoning import END_THINK, THINK, split_reasoning
from trierl.core.trie import Indices, Tokens
from trierl.tasks.environments import LABELS


@lru_cache(maxsize=8)
def _dated(template: str, day: str | None) -> str:
    """The template with this day written in, wherever it would read the clock."""
    if day is None:
        return template
    show = datetime.fromisoformat(day).strftime
    return re.sub(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""", lambda x: repr(show(x[2])), template)


class Renderer:
    """A plain string is read as it is, and a `Chat` goes through the model's chat template."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, stop_ids: list[int], context: int | None = None
    ) -> None:
        self.tokenizer, self.stop_ids = tokenizer, stop_ids
        self._most_characters = min(2**22, 256 * (context or 2**22))

    def render(self, prompt: str) -> str:
        """The prompt with every special token that it needs spelled out."""
        if not isinstance(prompt, Chat):
            return prompt
        if not self._is_templated(prompt):
            bos = self._start_of_text
            return str(prompt) if prompt.startswith(bos) else bos + prompt
        asked, prefill = split_prefill(prompt.messages)
        if prefill and THINK not in prefill:
            return self._apply(prompt, prompt.messages, continue_final_message=True)
        # Templates rewrite a message with reasoning in it, so such a prefill is added as it is.
        text = self._apply(prompt, asked, add_generation_prompt=True)
        if prefill and text.rstrip().endswith(THINK):
            text = text.rpartition(THINK)[0]
        return text + prefill

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        """Token ids. The tokenizer adds no special token of its own, as `render` has done that."""
        rendered = [self.render(text) for text in texts]
        if too_long := next((text for text in rendered if len(text) > self._most_characters), ""):
            raise UserError(  # a tokenizer may abort on it
                f"the row with the text {too_long[:80]!r} has {len(too_long):,} characters, far "
                "more than the model's context holds: shorten or remove it"
            )
        # JSON can hold half of an emoji, which no tokenizer takes.
        valid = [x if x.isascii() else x.encode(errors="replace").decode() for x in rendered]
        encoded = self.tokenizer(valid, add_special_tokens=False, verbose=False)
        return [tuple(ids) for ids in encoded["input_ids"]]

    def opening(self, prompt: str, rendered: str) -> str:
        """<think>, if the completion of this prompt starts inside a reasoning block."""
        prefill = split_prefill(prompt.messages)[1] if isinstance(prompt, Chat) else ""
        is_open = rendered.rstrip().endswith(THINK) or THINK in prefill.rpartition(END_THINK)[2]
        return THINK if is_open else ""

    def written_samples(self, prompts: Sequence[str], answers: Sequence[str]) -> list[Sample]:
        """Samples for supervised training: each answer as it would be sampled, and its ending."""
        rendered = [self.render(prompt) for prompt in prompts]
        openings = list(map(self.opening, prompts, rendered))
        targets = list(map(self._target, prompts, rendered, openings, answers))
        ends = map(self._end_of_turn, prompts)
        parts = zip(
            self.encode(rendered), self.encode(targets), ends, targets, openings, strict=True
        )
        return [Sample(x, (*ids, end), text, opening=mark) for x, ids, end, text, mark in parts]

    def _target(self, prompt: str, rendered: str, opening: str, answer: str) -> str:
        """What follows the generation prompt when the model gives this answer."""
        if not isinstance(prompt, Chat) or not answer:
            return answer
        reasoning, reply = split_reasoning(answer)
        if self._is_templated(prompt) and not split_prefill(prompt.messages)[1] and reply.strip():
            fields = {"reasoning_content": reasoning, "thinking": reasoning} if reasoning else {}
            last = {"role": "assistant", "content": reply, **fields}
            whole = self._apply(prompt, [*prompt.messages, last])
            # A mark in place of the reply, which may be a letter that the turn's ending has too.
            marked = self._apply(prompt, [*prompt.messages, {**last, "content": "\ue000"}])
            lead, _, ending = marked.removeprefix(rendered).partition("\ue000")
            is_closed = not opening or END_THINK in lead
            if whole.startswith(rendered) and ending and reasoning in lead and is_closed:
                return whole.removeprefix(rendered).removesuffix(ending)
        # The template drops reasoning from a finished turn, or there is none.
        if opening:
            return f"{reasoning}\n{END_THINK}\n\n{reply}"
        return reply if rendered.rstrip().endswith(END_THINK) else answer

    def _apply(self, prompt: Chat, messages: list[Message], **how: Any) -> str:
        options = dict(prompt.options)
        template = self.tokenizer.get_chat_template(
            options.get("chat_template"), options.get("tools")
        )
        options["chat_template"] = _dated(template, options.pop("date", None))
        try:
            apply = self.tokenizer.apply_chat_template
            return str(apply(messages, tokenize=False, **how, **options))
        except (TemplateError, TypeError, ValueError) as error:
            raise UserError(
                f"the chat template refuses the prompt {prompt[:80]!r} ({summarize(error)})"
            ) from error

    def label_ids(self, count: int) -> Indices:
        """The tokens that choose the first `count` actions of a menu."""
        ids = self.tokenizer.convert_tokens_to_ids(list(LABELS[:count]))
        if not isinstance(ids, list) or {None, self.tokenizer.unk_token_id} & {*ids}:
            raise UserError(f"the tokenizer lacks a token for one of the labels {LABELS[:count]}")
        return np.array(ids)

    def _is_templated(self, prompt: str) -> bool:
        if not isinstance(prompt, Chat) or not prompt.uses_template:
            return False
        return bool(prompt.options.get("chat_template") or self.tokenizer.chat_template)

    @cached_property
    def _start_of_text(self) -> str:
        """What the tokenizer would put first, if anything."""
        bos, first = self.tokenizer.bos_token, self.tokenizer("a")["input_ids"][0]
        return bos if bos and first == self.tokenizer.bos_token_id else ""

    def _end_of_turn(self, prompt: str) -> int:
        """The stop token that the chat template puts after an answer. It may not be end-of-text."""
        if not isinstance(prompt, Chat) or not self._is_templated(prompt):
            return self.stop_ids[0]
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Goodbye"}]
        ending = self._apply(prompt, chat).rpartition("Goodbye")[2]
        return next((x for x in self.encode([ending])[0] if x in self.stop_ids), self.stop_ids[0])
