"""From text and conversations to token ids. Only this knows chat templates and special tokens."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property, lru_cache, partial
from string import ascii_lowercase, ascii_uppercase
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np
from transformers import PreTrainedTokenizerBase

from trierl.chat.control_tokens import break_up, turn_markers
from trierl.chat.messages import Chat, Message, reply_of, split_prefill
from trierl.chat.prompt_checks import shows_whole_turns, text_left_out
from trierl.chat.reasoning import (
    CLOSING,
    last_opening,
    open_block,
    rest_of_block,
    split_reasoning,
)
from trierl.chat.replies import call_start, read_message
from trierl.chat.templates import BARE, Template, call_tag, completed
from trierl.core.batch import Sample
from trierl.core.errors import UserError, summarize, warn
from trierl.core.trie import Indices, Tokens

# The labels of an environment's actions. Each is one token in any tokenizer.
LABELS = "123456789" + ascii_uppercase + ascii_lowercase
# An option of a `Chat`, for a run without --tools from before prompts were checked. Its template is
# not given tools, and what the template leaves out is a warning.
AS_STORED = "as_stored"
# Another: a last assistant message is a finished turn, as in OpenAI's API, and is not continued.
NEW_TURN = "new_turn"
OWN_OPTIONS = ("date", AS_STORED, NEW_TURN)
NOT_VARIABLES = ("chat_template", "tools", *OWN_OPTIONS)
GREETING = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Goodbye"}]
_warned: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()  # by tokenizer


@lru_cache(maxsize=8)
def _dated(template: str, day: str | None) -> str:
    """The template with this day written in, wherever it would read the clock."""
    if day is None:
        return template
    show = datetime.fromisoformat(day).strftime
    return re.sub(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""", lambda x: repr(show(x[2])), template)


def _opening_at_end(text: str) -> str:
    """The marker that opens a reasoning block, if the text ends in one."""
    return next(filter(text.rstrip().endswith, CLOSING), "")


def _split(prompt: Chat) -> tuple[list[Message], str]:
    """The messages to answer, and the start of the answer if the prompt gives it."""
    return (prompt.messages, "") if prompt.options.get(NEW_TURN) else split_prefill(prompt.messages)


class Renderer:
    """A plain string is read as it is, and a `Chat` goes through the model's chat template."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, stop_ids: list[int], context: int | None = None
    ) -> None:
        self.tokenizer, self.stop_ids = tokenizer, stop_ids
        self._most_characters = min(2**22, 256 * (context or 2**22))
        self._latest: dict[str, str] = {}

    def render(self, prompt: str) -> str:
        """The prompt with every special token that it needs spelled out.

        It is an error if the chat template leaves out one of the prompt's messages.
        """
        if not isinstance(prompt, Chat):
            return prompt
        if not self._is_templated(prompt):
            if prompt.options.get("tools"):
                self._warn_once("with no chat template, the model is not shown a row's `tools`")
            bos = self._start_of_text
            return str(prompt) if prompt.startswith(bos) else bos + prompt
        asked, prefill = _split(prompt)
        if prompt.messages[-1].get("tool_calls"):
            self._refuse(prompt, "it ends in a tool call, which has no result to answer")
        if prefill and not last_opening(prefill):
            text = self._apply(prompt, prompt.messages, continue_final_message=True)
        else:
            text = self._awaiting_answer(prompt, asked)
            # Templates rewrite a message with reasoning, so such a prefill is added as it is.
            if prefill and (opening := _opening_at_end(text)):
                text = text.rpartition(opening)[0]
            text += prefill
        self._check_shown(prompt, asked, text)
        return text

    def _awaiting_answer(self, prompt: Chat, messages: list[Message]) -> str:
        text = self._apply(prompt, messages, add_generation_prompt=True)
        if messages[-1]["role"] != "tool" or not text.rstrip().endswith(self.stop_texts):
            return text
        # Gemma 4 puts the text beside a call after the result, and then ends the model's turn.
        bare = [{**x, "content": ""} if x.get("tool_calls") else x for x in messages]
        without = self._apply(prompt, bare, add_generation_prompt=True)
        return text if without.rstrip().endswith(self.stop_texts) else without

    def _check_shown(self, prompt: Chat, messages: list[Message], rendered: str) -> None:
        template, tools = self.template_for(prompt, messages), prompt.options.get("tools")
        if lost := text_left_out(template, messages, tools, rendered):
            self._refuse(prompt, f"the chat template leaves out {lost}; pass a --chat_template")
        if not shows_whole_turns(messages, rendered):
            self._warn_once(
                "the chat template leaves out part of an earlier assistant turn, such as its "
                "reasoning or the text beside a call, as it does when the model is served"
            )

    def _refuse(self, prompt: Chat, problem: str) -> None:
        if not prompt.options.get(AS_STORED):
            raise UserError(
                f"the model would not read all of the prompt {prompt[:80]!r}: {problem}"
            )
        self._warn_once("as when this model was trained, it is not shown all of some prompts")

    def _warn_once(self, message: str) -> None:
        if message not in (said := _warned.setdefault(self.tokenizer, set())):
            said.add(message)
            warn(message)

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
        """A marker such as <think>, if this prompt's completion starts inside a reasoning block."""
        prefill = _split(prompt)[1] if isinstance(prompt, Chat) else ""
        return _opening_at_end(rendered) or open_block(prefill)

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
            is_closed = not opening or CLOSING[opening] in lead
            is_ended = ending or self._next_turn_stop(prompt) is not None
            if whole.startswith(rendered) and is_ended and reasoning in lead and is_closed:
                return whole.removeprefix(rendered).removesuffix(ending)
        # The template drops reasoning from a finished turn, or there is none.
        if opening:
            return rest_of_block(opening, reasoning) + reply
        return reply if rendered.rstrip().endswith(tuple(CLOSING.values())) else answer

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
            before = Chat(messages[: place - 1], options=prompt.options)
            rendered = self.render(before)
            if not sample.opening and (opening := _opening_at_end(rendered)):
                sample = self._inside_block(sample, opening)
            samples.append(replace(sample, prompt_ids=self.encode([rendered])[0]))
        return samples

    def _inside_block(self, sample: Sample, opening: str) -> Sample:
        """The turn, where the prompt opens a reasoning block. Gemma 4's does so after a result."""
        reasoning, reply = split_reasoning(sample.text)
        text = rest_of_block(opening, reasoning) + reply
        ids = self.encode([text])[0] + sample.completion_ids[-1:]
        return replace(sample, completion_ids=ids, text=text, opening=opening)

    def _written_call(self, prompt: Chat, message: Message) -> Sample:
        reasoning, reply = split_reasoning(reply_of(message))
        fields = {"reasoning_content": reasoning, "thinking": reasoning} if reasoning else {}
        rendered = self.render(prompt)
        messages = [*prompt.messages, {**message, "content": reply, **fields}]
        whole = self._apply(prompt, messages)
        if lost := text_left_out(self.template_for(prompt, messages), messages, None, whole):
            self._refuse(prompt, f"the chat template leaves out {lost}; pass a --chat_template")
        opening, marker = self.opening(prompt, rendered), last_opening(rendered)
        header = rendered.rpartition(marker)[0] if marker else ""
        if whole.startswith(rendered):
            target = whole.removeprefix(rendered)
        elif header and whole.startswith(header):  # a finished turn loses the prompt's <think>
            target = rest_of_block(opening, reasoning) if opening else ""
            target += split_reasoning(whole.removeprefix(header))[1]
        else:
            raise UserError("the chat template writes a tool call without its generation prompt")
        context, ids = self.encode([rendered, target])
        if (end := next((i for i, x in enumerate(ids) if x in self.stop_ids), None)) is None:
            result = {"role": "tool", "name": "tool", "content": "Done"}
            stop = self._stop_before(prompt, messages, result)
            if stop is None:
                # As in a base model, whose template ends a turn with a token that is no stop token.
                chat = [*prompt.messages, {"role": "assistant", "content": "\ue000"}]
                ending = self._apply(prompt, chat).rpartition("\ue000")[2]
                (ids,), stop = self.encode([target.removesuffix(ending)]), self.stop_ids[0]
            ids, end = (*ids, stop), len(ids)
        return Sample(context, ids[: end + 1], self._decode(ids[:end]), opening=opening)

    def read_reply(self, prompt: Chat, rendered: str, sample: Sample) -> tuple[Message, bool]:
        """A sampled turn as a message, and whether it has a call that cannot be read."""
        tools = prompt.options["tools"]
        parse = partial(self.tokenizer.parse_response, prefix=rendered, tools=tools)
        start = call_start(call_tag(self.template_for(prompt, prompt.messages)), tools)
        message = read_message(self._decode(sample.completion_ids), sample.opening, parse, start)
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
        known = earlier + self._decode(sample.completion_ids)
        if rendered.startswith(known):
            # With the stop token first, as some tokenizers add a space to the start of a text.
            stop = sample.completion_ids[-1:]
            (rest,) = self.encode([self._decode(stop) + rendered.removeprefix(known)])
            if rest[:1] == stop:
                return sample.prompt_ids + sample.completion_ids + rest[1:]
        return self.encode([rendered])[0]

    def as_text(self, text: str) -> str:
        """With a zero-width space in each control token, so that a tool cannot end a turn."""
        return break_up(text, self._special_tokens | self._turn_markers)

    def as_prompt(self, text: str) -> str:
        """`as_text`, which leaves whole the tags that an instruction may name, such as <think>."""
        return break_up(text, self._special_tokens)

    def as_observation(self, text: str) -> str:
        """`as_text`, which leaves whole any special token that a task has added for its own use."""
        return break_up(text, self._turn_markers)

    @cached_property
    def _special_tokens(self) -> frozenset[str]:
        added = self.tokenizer.added_tokens_decoder.values()
        return frozenset(token.content for token in added if token.special)

    @cached_property
    def _turn_markers(self) -> frozenset[str]:
        return turn_markers(self.tokenizer, self.stop_ids)

    @cached_property
    def stop_texts(self) -> tuple[str, ...]:
        return tuple(str(self.tokenizer.decode([token])) for token in self.stop_ids)

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def template_for(self, prompt: Chat, messages: Sequence[Message]) -> Template:
        """The model's chat template, completed so that it can show these messages."""
        given, tools = prompt.options.get("chat_template"), prompt.options.get("tools")
        has_own = given or self.tokenizer.chat_template
        text = self.tokenizer.get_chat_template(given, tools) if has_own else BARE
        variables = {k: x for k, x in prompt.options.items() if k not in NOT_VARIABLES}
        template = Template(text, json.dumps(self._named_tokens | variables, default=str))
        if prompt.options.get(AS_STORED):
            return completed(template, False, False)
        has_calls = any(x.get("tool_calls") or x["role"] == "tool" for x in messages)
        return completed(template, bool(tools), has_calls)

    @cached_property
    def _named_tokens(self) -> dict[str, Any]:
        return dict(self.tokenizer.special_tokens_map)

    def _apply(self, prompt: Chat, messages: list[Message], **how: Any) -> str:
        options = {k: x for k, x in prompt.options.items() if k not in OWN_OPTIONS}
        template = self.template_for(prompt, messages).text
        options["chat_template"] = _dated(template, prompt.options.get("date"))
        try:
            # A group's episodes often have the same turns so far, and are rendered side by side.
            if (key := repr((messages, how, options))) not in self._latest:
                if len(self._latest) == 32:
                    self._latest.clear()
                apply = self.tokenizer.apply_chat_template
                self._latest[key] = str(apply(messages, tokenize=False, **how, **options))
            return self._latest[key]
        except Exception as error:  # a template is a program, and may raise anything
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
        needs_one = prompt.options.get("tools") and not prompt.options.get(AS_STORED)
        return bool(
            prompt.options.get("chat_template") or self.tokenizer.chat_template or needs_one
        )

    @cached_property
    def _start_of_text(self) -> str:
        """What the tokenizer would put first, if anything."""
        bos, first = self.tokenizer.bos_token, self.tokenizer("a")["input_ids"][0]
        return bos if bos and first == self.tokenizer.bos_token_id else ""

    def _end_of_turn(self, prompt: str) -> int:
        """The stop token that the chat template puts after an answer. It may not be end-of-text."""
        if not isinstance(prompt, Chat) or not self._is_templated(prompt):
            return self.stop_ids[0]
        ending = self._apply(prompt, GREETING).rpartition("Goodbye")[2]
        stop = next((x for x in self.encode([ending])[0] if x in self.stop_ids), None)
        stop = self._next_turn_stop(prompt) if stop is None else stop
        return self.stop_ids[0] if stop is None else stop

    def _next_turn_stop(self, prompt: Chat) -> int | None:
        return self._stop_before(prompt, GREETING, GREETING[0])

    def _stop_before(self, prompt: Chat, messages: list[Message], following: Message) -> int | None:
        """The stop token that begins the following message, if one does.

        GLM's turns have no ending of their own: it stops on <|user|> or <|observation|>.
        """
        try:
            text, longer = (self._apply(prompt, x) for x in (messages, [*messages, following]))
        except UserError:
            return None
        # Earlier text may be rewritten, so the place is found by the last characters alone.
        tail = text[-len("Goodbye") :]
        stops = zip(self.stop_ids, self.stop_texts, strict=True)
        return next((x for x, y in stops if longer.count(tail + y) > text.count(tail + y)), None)
