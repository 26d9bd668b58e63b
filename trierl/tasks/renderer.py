"""From text and conversations to token ids. Only this knows chat templates and special tokens."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from trierl.core.batch import Sample
from trierl.core.chat import Chat
from trierl.core.errors import UserError, summarize
from trierl.core.trie import Indices, Tokens
from trierl.tasks.environments import LABELS


class Renderer:
    """A plain string is read as it is, and a `Chat` goes through the model's chat template."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, stop_ids: list[int]) -> None:
        self.tokenizer, self.stop_ids = tokenizer, stop_ids

    def render(self, prompt: str) -> str:
        """The prompt with every special token that it needs spelled out."""
        if not isinstance(prompt, Chat):
            return prompt
        if not self._is_templated(prompt):
            bos = self._start_of_text
            return str(prompt) if prompt.startswith(bos) else bos + prompt
        try:
            apply = self.tokenizer.apply_chat_template
            return str(apply(prompt.messages, add_generation_prompt=True, tokenize=False))
        except TemplateError as error:
            raise UserError(
                f"the model's chat template refuses the prompt {prompt[:80]!r} ({summarize(error)})"
            ) from error

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        """Token ids. The tokenizer adds no special token of its own, as `render` has done that."""
        rendered = map(self.render, texts)
        # JSON can hold half of an emoji, which no tokenizer takes.
        valid = [x if x.isascii() else x.encode(errors="replace").decode() for x in rendered]
        encoded = self.tokenizer(valid, add_special_tokens=False, verbose=False)
        return [tuple(ids) for ids in encoded["input_ids"]]

    def written_samples(self, prompts: Sequence[str], answers: Sequence[str]) -> list[Sample]:
        """Samples for supervised training: each answer, and then the token that ends it."""
        ends = [self._end_of_turn if self._is_templated(p) else self.stop_ids[0] for p in prompts]
        encoded = zip(self.encode(prompts), self.encode(answers), ends, answers, strict=True)
        return [Sample(prompt, (*ids, end), text) for prompt, ids, end, text in encoded]

    def label_ids(self, count: int) -> Indices:
        """The tokens that choose the first `count` actions of a menu."""
        ids = self.tokenizer.convert_tokens_to_ids(list(LABELS[:count]))
        if not isinstance(ids, list) or {None, self.tokenizer.unk_token_id} & {*ids}:
            raise UserError(f"the tokenizer lacks a token for one of the labels {LABELS[:count]}")
        return np.array(ids)

    def _is_templated(self, prompt: str) -> bool:
        return (
            isinstance(prompt, Chat) and prompt.uses_template and bool(self.tokenizer.chat_template)
        )

    @cached_property
    def _start_of_text(self) -> str:
        """What the tokenizer would put first, if anything."""
        bos, first = self.tokenizer.bos_token, self.tokenizer("a")["input_ids"][0]
        return bos if bos and first == self.tokenizer.bos_token_id else ""

    @cached_property
    def _end_of_turn(self) -> int:
        """The stop token that the chat template puts after an answer. It may not be end-of-text."""
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Goodbye"}]
        text = str(self.tokenizer.apply_chat_template(chat, tokenize=False))
        ids = self.tokenizer(text.rpartition("Goodbye")[2], add_special_tokens=False)["input_ids"]
        return next((token for token in ids if token in self.stop_ids), self.stop_ids[0])
