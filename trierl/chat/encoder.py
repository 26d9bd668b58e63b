"""From a prompt, through the model's chat template, to token ids."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property, lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

from transformers import PreTrainedTokenizerBase

from trierl.chat.control_tokens import break_up, break_up_all, turn_markers
from trierl.chat.image_marks import (
    MARK_START,
    decode_images,
    expand_marks,
    only_given_images,
    place_images,
    with_image_ids,
    without_images,
)
from trierl.chat.images import ImageProcessor, processor_template
from trierl.chat.messages import (
    AS_STORED,
    FIRST_FROM_DATA,
    NEW_TURN,
    NOT_VARIABLES,
    OWN_OPTIONS,
    Chat,
    Message,
    split_prefill,
)
from trierl.chat.prompt_checks import shows_whole_turns, text_left_out
from trierl.chat.reasoning import MARKERS, last_opening, open_block, opening_at_end
from trierl.chat.templates import BARE, Template, completed, turn_tags
from trierl.core.errors import UserError, summarize, warn
from trierl.core.image_store import stored_marks
from trierl.core.images import has_images
from trierl.core.trie import Tokens

NO_TOWER = "the model has no vision tower, or was loaded with --no-keep_vision"
_warned: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()  # by tokenizer


@lru_cache(maxsize=8)
def _dated(template: str, day: str | None) -> str:
    """The template with this day written in, wherever it would read the clock."""
    if day is None:
        return template
    show = datetime.fromisoformat(day).strftime
    return re.sub(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""", lambda x: repr(show(x[2])), template)


def _split_prompt(prompt: Chat) -> tuple[list[Message], str]:
    """The messages to answer, and the start of the answer if the prompt gives it."""
    return (prompt.messages, "") if prompt.options.get(NEW_TURN) else split_prefill(prompt.messages)


class PromptEncoder:
    """A plain string is read as it is, and a `Chat` goes through the model's chat template.

    A rendered prompt has a mark for each image, and its ids have that image's negative id.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        stop_ids: list[int],
        context: int | None = None,
        image_processor: ImageProcessor | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.stop_ids = stop_ids
        self.image_processor = image_processor
        self._most_characters = min(2**22, 256 * (context or 2**22))
        self._latest: dict[str, str] = {}  # a cache of rendered conversations
        self._tokens_by_role: dict[Template, dict[str, frozenset[str]]] = {}

    def render(self, prompt: str) -> str:
        """The prompt with every special token that it needs spelled out.

        It is an error if the chat template leaves out one of the prompt's messages.
        """
        if not isinstance(prompt, Chat):
            return prompt
        if not self.is_templated(prompt):
            if prompt.options.get("tools"):
                self._warn_once("with no chat template, the model is not shown a row's `tools`")
            bos = self._start_of_text
            has_marks = MARK_START.search(prompt)
            text = str(Chat(only_given_images(prompt.messages)) if has_marks else prompt)
            return text if text.startswith(bos) else bos + text
        asked, prefill = _split_prompt(prompt)
        if prompt.messages[-1].get("tool_calls"):
            self._refuse(prompt, "it ends in a tool call, which has no result to answer")
        if prefill and not last_opening(prefill):
            text = self.apply_template(prompt, prompt.messages, continue_final_message=True)
        else:
            text = self._awaiting_answer(prompt, asked)
            # Templates rewrite a message with reasoning, so such a prefill is added as it is.
            opening = opening_at_end(text)
            if prefill and opening:
                text = text.rpartition(opening)[0]
            text += self.answer_as_text(prompt, prefill)
        self.check_shown(prompt, asked, prompt.options.get("tools"), text)
        if not shows_whole_turns(asked, text):
            self._warn_once(
                "the chat template leaves out part of an earlier assistant turn, such as its "
                "reasoning or the text beside a call, as it does when the model is served"
            )
        return text

    def _awaiting_answer(self, prompt: Chat, messages: list[Message]) -> str:
        text = self.apply_template(prompt, messages, add_generation_prompt=True)
        if messages[-1]["role"] != "tool" or not text.rstrip().endswith(self.stop_texts):
            return text
        # Gemma 4 puts the text beside a call after the result, and then ends the model's turn.
        bare = [{**x, "content": ""} if x.get("tool_calls") else x for x in messages]
        without = self.apply_template(prompt, bare, add_generation_prompt=True)
        return text if without.rstrip().endswith(self.stop_texts) else without

    def check_shown(
        self, prompt: Chat, messages: list[Message], tools: Sequence[Any] | None, rendered: str
    ) -> None:
        """Refuse the prompt if `rendered` lacks one of these messages or tools."""
        lost = text_left_out(self.template_for(prompt, messages), messages, tools, rendered)
        if lost:
            self._refuse(prompt, f"the chat template leaves out {lost}; pass a --chat_template")

    def _refuse(self, prompt: Chat, problem: str) -> None:
        if not prompt.options.get(AS_STORED):
            raise UserError(
                f"the model would not read all of the prompt {prompt[:80]!r}: {problem}"
            )
        self._warn_once("as when this model was trained, it is not shown all of some prompts")

    def _warn_once(self, message: str) -> None:
        said = _warned.setdefault(self.tokenizer, set())
        if message not in said:
            said.add(message)
            warn(message)

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        """Token ids. The tokenizer adds no special token of its own, as `render` has done that."""
        rendered = [self.render(text) for text in texts]
        too_long = next((text for text in rendered if len(text) > self._most_characters), "")
        if too_long:
            raise UserError(  # a tokenizer may abort on it
                f"the row with the text {too_long[:80]!r} has {len(too_long):,} characters, far "
                "more than the model's context holds: shorten or remove it"
            )
        # JSON can hold half of an emoji, which no tokenizer takes.
        valid = [x if x.isascii() else x.encode(errors="replace").decode() for x in rendered]
        image_ids = {}  # by place
        for place, text in enumerate(valid):
            if stored_marks(text):
                valid[place], image_ids[place] = expand_marks(self._processor_for(text), text)
        output = self.tokenizer(valid, add_special_tokens=False, verbose=False)
        encoded = [tuple(ids) for ids in output["input_ids"]]
        for place, ids in image_ids.items():
            assert self.image_processor
            encoded[place] = with_image_ids(self.image_processor, encoded[place], ids)
        return encoded

    @property
    def can_see(self) -> bool:
        return self.image_processor is not None and not self.image_processor.refusal

    def check_can_see(self, text: str) -> None:
        """Refuse a text with an image, if the model cannot be given one."""
        marks = stored_marks(text)
        if marks and not self.can_see:
            reason = self.image_processor.refusal if self.image_processor else NO_TOWER
            around = text[max(0, marks[0].start() - 60) : marks[0].end() + 80]
            raise UserError(f"the text {around!r} has an image, and {reason}")

    def _processor_for(self, text: str) -> ImageProcessor:
        """`text` has an image."""
        self.check_can_see(text)
        assert self.image_processor
        return self.image_processor

    def opening(self, prompt: str, rendered: str) -> str:
        """A marker such as <think>, if this prompt's completion starts inside a reasoning block."""
        prefill = _split_prompt(prompt)[1] if isinstance(prompt, Chat) else ""
        return opening_at_end(rendered) or open_block(prefill)

    @cached_property
    def stop_texts(self) -> tuple[str, ...]:
        return tuple(str(self.tokenizer.decode([token])) for token in self.stop_ids)

    def decode(self, ids: Sequence[int]) -> str:
        """The text, with a mark for each image."""
        if self.image_processor and has_images(ids):
            return decode_images(self.image_processor, ids, self.decode)
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def template_for(self, prompt: Chat, messages: Sequence[Message]) -> Template:
        """The model's chat template, completed so that it can show these messages."""
        given, tools = prompt.options.get("chat_template"), prompt.options.get("tools")
        if not given and not tools:
            given = self._template_for_images(messages)
        has_own = given or self.tokenizer.chat_template
        text = self.tokenizer.get_chat_template(given, tools) if has_own else BARE
        variables = {k: x for k, x in prompt.options.items() if k not in NOT_VARIABLES}
        template = Template(text, json.dumps(self._named_tokens | variables, default=str))
        if prompt.options.get(AS_STORED):
            return completed(template, has_tools=False, has_calls=False)
        has_calls = any(x.get("tool_calls") or x["role"] == "tool" for x in messages)
        return completed(template, bool(tools), has_calls)

    def _template_for_images(self, messages: Sequence[Message]) -> str | None:
        """The processor's, if it has its own: its tokenizer's may be one for text alone."""
        if self.image_processor and any(stored_marks(x["content"]) for x in messages):
            return processor_template(self.image_processor.files)
        return None

    @cached_property
    def _named_tokens(self) -> dict[str, Any]:
        return dict(self.tokenizer.special_tokens_map)

    def apply_template(self, prompt: Chat, messages: list[Message], **how: Any) -> str:
        options = {k: x for k, x in prompt.options.items() if k not in OWN_OPTIONS}
        template = self.template_for(prompt, messages)
        if FIRST_FROM_DATA in prompt.options:
            messages = self._data_as_text(template, messages, prompt.options[FIRST_FROM_DATA])
        options["chat_template"] = _dated(template.text, prompt.options.get("date"))
        # Cached, as the episodes of one group often render the same conversation.
        key = repr((messages, how, options))
        if key not in self._latest:
            if len(self._latest) == 32:
                self._latest.clear()
            apply = self._apply_with_images if MARK_START.search(key) else self._apply
            self._latest[key] = apply(prompt, messages, **how, **options)
        return self._latest[key]

    def _apply_with_images(self, prompt: Chat, messages: list[Message], /, **options: Any) -> str:
        messages = only_given_images(messages)
        text = self._apply(prompt, messages, **options)
        if not stored_marks(text):
            return text
        image_token = self._processor_for(text).image_token
        apply = partial(self._apply, prompt)
        text = place_images(apply, messages, options, text, image_token)
        # A processor lets its tokenizer add the BOS token that a template lacks, as LLaVA's does.
        return text if text.startswith(self._start_of_text) else self._start_of_text + text

    def _apply(self, prompt: Chat, messages: list[Message], /, **options: Any) -> str:
        try:
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except Exception as error:  # a template is a program, and may raise anything
            raise UserError(
                f"the chat template refuses the prompt {prompt[:80]!r} ({summarize(error)})"
            ) from error

    def _data_as_text(
        self, template: Template, messages: list[Message], first: int
    ) -> list[Message]:
        tokens = self._control_tokens(template)
        broken = [break_up_all(x, tokens.get(x["role"], tokens["user"])) for x in messages[first:]]
        return [*messages[:first], *broken]

    def answer_as_text(self, prompt: str, answer: str) -> str:
        """The assistant's words in the data, with nothing in them that would start or end a turn.

        A stop token that closes them is dropped, as the real one is added anyway.
        """
        answer = without_images(answer)
        is_data = isinstance(prompt, Chat) and FIRST_FROM_DATA in prompt.options
        if not is_data or not self.is_templated(prompt):
            return answer
        assert isinstance(prompt, Chat)
        for stop in self.stop_texts:
            if answer.rstrip().endswith(stop):
                answer = answer.rstrip().removesuffix(stop)
        tokens = self._control_tokens(self.template_for(prompt, prompt.messages))
        return break_up(answer, tokens["assistant"])

    def _control_tokens(self, template: Template) -> dict[str, frozenset[str]]:
        """By role, the tokens that are read as text. The assistant may still reason and call."""
        if template not in self._tokens_by_role:
            added = {token.content for token in self.tokenizer.added_tokens_decoder.values()}
            around_turns = added & {*turn_tags(template), *self.stop_texts}
            reasoning = "".join(opening + closing for opening, closing in MARKERS)
            of_turns = frozenset(token for token in around_turns if token not in reasoning)
            self._tokens_by_role[template] = {
                "assistant": of_turns,
                "user": of_turns | self._special_tokens,
                "tool": of_turns | self._special_tokens | self._turn_markers,
            }
        return self._tokens_by_role[template]

    @cached_property
    def _special_tokens(self) -> frozenset[str]:
        added = self.tokenizer.added_tokens_decoder.values()
        return frozenset(token.content for token in added if token.special)

    @cached_property
    def _turn_markers(self) -> frozenset[str]:
        return turn_markers(self.tokenizer, self.stop_ids)

    def is_templated(self, prompt: str) -> bool:
        if not isinstance(prompt, Chat) or not prompt.uses_template:
            return False
        needs_one = prompt.options.get("tools") and not prompt.options.get(AS_STORED)
        return bool(
            prompt.options.get("chat_template") or self.tokenizer.chat_template or needs_one
        )

    @cached_property
    def _start_of_text(self) -> str:
        """The BOS token, if the tokenizer starts each text with it."""
        bos = self.tokenizer.bos_token
        first = self.tokenizer("a")["input_ids"][0]
        return bos if bos and first == self.tokenizer.bos_token_id else ""
