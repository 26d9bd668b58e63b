"""A model's tokenizer and chat template, as the rest of the package uses them."""

from collections.abc import Sequence
from functools import cached_property, partial
from string import ascii_lowercase, ascii_uppercase

import numpy as np

from trierl.chat.control_tokens import break_up
from trierl.chat.encoder import PromptEncoder
from trierl.chat.image_marks import without_images
from trierl.chat.messages import Chat, Message
from trierl.chat.reasoning import split_reasoning
from trierl.chat.replies import call_start, read_message
from trierl.chat.templates import call_tag
from trierl.chat.written_turns import TurnWriter
from trierl.core.batch import Sample
from trierl.core.errors import UserError
from trierl.core.trie import Indices, Tokens

# The labels of an environment's actions. Each is one token in any tokenizer.
LABELS = "123456789" + ascii_uppercase + ascii_lowercase


class Renderer(PromptEncoder):
    """Encodes prompts, writes answers for SFT, and reads sampled turns back as messages."""

    def written_samples(
        self, prompts: Sequence[str], answers: Sequence[str], spell: bool | None = False
    ) -> list[Sample]:
        """Samples for supervised training: each answer as it would be sampled, and its ending.

        With `spell`, an answer has a token for each character.
        """
        return self._writer.answers(prompts, answers, spell)

    def demonstration(self, prompt: Chat, later: Sequence[Message]) -> list[Sample]:
        """A sample for each assistant turn, in the context that it would be sampled in."""
        return self._writer.demonstration(prompt, later)

    @cached_property
    def _writer(self) -> TurnWriter:
        return TurnWriter(self)

    def read_reply(self, prompt: Chat, rendered: str, sample: Sample) -> tuple[Message, bool]:
        """A sampled turn as a message, and whether it has a call that cannot be read."""
        tools = prompt.options["tools"]
        parse = partial(self.tokenizer.parse_response, prefix=rendered, tools=tools)
        start = call_start(call_tag(self.template_for(prompt, prompt.messages)), tools)
        message = read_message(self.decode(sample.completion_ids), sample.opening, parse, start)
        raw = {"role": "assistant", "content": sample.opening + sample.text}
        return message or raw, message is None

    def read_answer(self, sample: Sample) -> Message:
        """A sampled turn that may call no tool, as a message with its reasoning apart."""
        reasoning, reply = split_reasoning(sample.as_written())
        fields = {"reasoning_content": reasoning} if reasoning else {}
        return {"role": "assistant", "content": reply, **fields}

    def encode_after(self, earlier: str, sample: Sample, rendered: str) -> Tokens:
        """The ids of `rendered`, the context after `sample`, whose own context was `earlier`.

        The sampled ids are kept, unless the template has rewritten them or what came before.
        """
        known = earlier + without_images(self.decode(sample.completion_ids))
        if rendered.startswith(known):
            # With the stop token first, as some tokenizers add a space to the start of a text.
            stop = sample.completion_ids[-1:]
            (rest,) = self.encode([self.decode(stop) + rendered.removeprefix(known)])
            if rest[:1] == stop:
                return sample.prompt_ids + sample.completion_ids + rest[1:]
        return self.encode([rendered])[0]

    def as_text(self, text: str) -> str:
        """A tool's result, with a zero-width space in each control token so that it stays text."""
        return break_up(text, self._special_tokens | self._turn_markers)

    def as_prompt(self, text: str) -> str:
        """Like `as_text`, but keeps the tags that an instruction may name, such as <think>."""
        return break_up(text, self._special_tokens)

    def as_observation(self, text: str) -> str:
        """Like `as_text`, but keeps any special token that a task has added for its own use."""
        return break_up(text, self._turn_markers)

    def label_ids(self, count: int) -> Indices:
        """The tokens that choose the first `count` actions of a menu."""
        ids = self.tokenizer.convert_tokens_to_ids(list(LABELS[:count]))
        if not isinstance(ids, list) or {None, self.tokenizer.unk_token_id} & {*ids}:
            raise UserError(f"the tokenizer lacks a token for one of the labels {LABELS[:count]}")
        return np.array(ids)
