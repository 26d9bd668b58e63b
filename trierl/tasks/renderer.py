"""From text and conversations to token ids. Only this knows chat templates and special tokens."""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any, cast

import numpy as np
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from trierl.core.batch import Sample
from trierl.core.chat import Chat, Message, reply_of, split_prefill
from trierl.core.errors import UserError, summarize
from trierl.core.reasoning import END_THINK, THINK, split_reasoning
from trierl.core.trie import Indices, Tokens
from trierl.tasks.environments import LABELS

# How a call begins, in the formats that we know. Text that has one, and no call, is malformed.
CALL_START = re.compile(r"<tool_call>|\[TOOL_CALLS\]|to=functions\.|<\|python_tag\|>")
OTHER_RECIPIENT = re.compile(
    r"(?:^|assistant|analysis|commentary) to=\S+.*?<\|message\|>"
)  # gpt-oss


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
        self._latest: dict[str, str] = {}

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

    def written_samples(
        self, prompts: Sequence[str], answers: Sequence[str], spell: bool | None = False
    ) -> list[Sample]:
        """Samples for supervised training: each answer as it would be sampled, and its ending.

        With `spell`, an answer has a token for each character.
        """
        rendered = [self.render(prompt) for prompt in prompts]
        openings = list(map(self.opening, prompts, rendered))
        targets = list(map(self._target, prompts, rendered, openings, answers))
        ends = map(self._end_of_turn, prompts)
        encoded = list(map(self._spelled, self.encode(targets))) if spell else self.encode(targets)
        parts = zip(self.encode(rendered), encoded, ends, targets, openings, strict=True)
        return [Sample(x, (*ids, end), text, opening=mark) for x, ids, end, text, mark in parts]

    def _spelled(self, ids: Tokens) -> Tokens:
        """The same text. Added tokens stay whole, as do those that no characters stand in for."""
        spelled: list[int] = []
        for token, piece in zip(ids, self.tokenizer.convert_ids_to_tokens(list(ids)), strict=True):
            letters = cast(list[int], self.tokenizer.convert_tokens_to_ids(list(piece)))
            can_split = token not in self._added_ids and None not in letters
            is_same = can_split and self._decode(letters) == self._decode([token])
            spelled += letters if is_same else [token]
        return tuple(spelled)

    @cached_property
    def _added_ids(self) -> set[int]:
        return set(self.tokenizer.added_tokens_decoder)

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

    def demonstration(self, prompt: Chat, later: Sequence[Message]) -> list[Sample]:
        """A sample for each assistant turn, in the context that it would be sampled in."""
        messages, samples = [*prompt.messages, *later], []
        asked = prompt
        for place, message in enumerate(messages, 1):
            if message["role"] == "user":
                asked = Chat(messages[:place], options=prompt.options)
            if message["role"] != "assistant" or place == 1:
                continue
            # Written as a first turn, since after an answer a template may rewrite those before.
            if message.get("tool_calls"):
                sample = self._written_call(asked, message)
            else:
                (sample,) = self.written_samples([asked], [reply_of(message)])
            (context,) = self.encode([Chat(messages[: place - 1], options=prompt.options)])
            samples.append(replace(sample, prompt_ids=context))
        return samples

    def _written_call(self, prompt: Chat, message: Message) -> Sample:
        reasoning, reply = split_reasoning(reply_of(message))
        fields = {"reasoning_content": reasoning, "thinking": reasoning} if reasoning else {}
        rendered = self.render(prompt)
        whole = self._apply(prompt, [*prompt.messages, {**message, "content": reply, **fields}])
        opening, header = self.opening(prompt, rendered), rendered.rpartition(THINK)[0]
        if whole.startswith(rendered):
            target = whole.removeprefix(rendered)
        elif header and whole.startswith(header):  # a finished turn loses the prompt's <think>
            target = f"{reasoning}\n{END_THINK}\n\n" if opening else ""
            target += split_reasoning(whole.removeprefix(header))[1]
        else:
            raise UserError("the chat template writes a tool call without its generation prompt")
        context, ids = self.encode([rendered, target])
        if (end := next((i for i, x in enumerate(ids) if x in self.stop_ids), None)) is None:
            # As in a base model, whose template ends a turn with a token that it does not stop on.
            chat = [*prompt.messages, {"role": "assistant", "content": "\ue000"}]
            ending = self._apply(prompt, chat).rpartition("\ue000")[2]
            ids = (*self.encode([target.removesuffix(ending)])[0], self.stop_ids[0])
            end = len(ids) - 1
        return Sample(context, ids[: end + 1], self._decode(ids[:end]), opening=opening)

    def read_reply(self, prompt: Chat, rendered: str, sample: Sample) -> tuple[Message, bool]:
        """A sampled turn as a message, and whether it has a call that cannot be read."""
        raw = {"role": "assistant", "content": sample.opening + sample.text}
        try:
            parsed = self.tokenizer.parse_response(
                self._decode(sample.completion_ids), prefix=rendered, tools=prompt.options["tools"]
            )
            calls = [
                {"name": call["function"]["name"], "arguments": call["function"].get("arguments")}
                for call in parsed.pop("tool_calls", None) or []
            ]
        except Exception:  # each content parser has its own errors
            return raw, True
        if not all(isinstance(call["name"], str) for call in calls):
            return raw, True
        content = parsed.get("content") or ""
        if CALL_START.search(content) or (not calls and OTHER_RECIPIENT.search(sample.text)):
            return raw, True
        message = {**parsed, "role": "assistant", "content": content}
        for call in calls:
            call["arguments"] = {} if call["arguments"] is None else call["arguments"]
            message.setdefault("tool_calls", []).append({"type": "function", "function": call})
        return message, False

    def encode_after(self, earlier: str, sample: Sample, rendered: str) -> Tokens:
        """The ids of `rendered`, the context after `sample`, whose own context was `earlier`.

        The sampled ids are kept, unless the template has rewritten them or what came before.
        """
        known = earlier + self._decode(sample.completion_ids)
        if rendered.startswith(known):
            # With the stop token first, as some tokenizers add a space to the start of a text.
            stop = sample.completion_ids[-1:]
            (rest,) = self.encode([self._decode(stop) + rendered.removeprefix(known)])
            if rest[:1] == stop:
                return sample.prompt_ids + sample.completion_ids + rest[1:]
        return self.encode([rendered])[0]

    def as_text(self, text: str) -> str:
        """With a zero-width space in each special token, so that a tool cannot end a turn."""
        return self._special_tokens.sub(lambda found: f"{found[0][0]}\u200b{found[0][1:]}", text)

    @cached_property
    def _special_tokens(self) -> re.Pattern:
        added = self.tokenizer.added_tokens_decoder.values()
        return re.compile("|".join(re.escape(x.content) for x in added if x.special) or "(?!)")

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def _apply(self, prompt: Chat, messages: list[Message], **how: Any) -> str:
        options = dict(prompt.options)
        template = self.tokenizer.get_chat_template(
            options.get("chat_template"), options.get("tools")
        )
        options["chat_template"] = _dated(template, options.pop("date", None))
        try:
            # A group's episodes often have the same turns so far, and are rendered side by side.
            if (key := repr((messages, how, options))) not in self._latest:
                if len(self._latest) == 32:
                    self._latest.clear()
                apply = self.tokenizer.apply_chat_template
                self._latest[key] = str(apply(messages, tokenize=False, **how, **options))
            return self._latest[key]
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
