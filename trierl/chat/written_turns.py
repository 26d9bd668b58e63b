"""Samples for supervised training: given answers, in the tokens that the model would sample."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import cast

from trierl.chat.encoder import PromptEncoder
from trierl.chat.messages import Chat, Message, reply_of, split_prefill
from trierl.chat.reasoning import (
    CLOSING,
    last_opening,
    opening_at_end,
    rest_of_block,
    split_reasoning,
)
from trierl.core.batch import Sample
from trierl.core.errors import UserError
from trierl.core.trie import Tokens

GREETING = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Goodbye"}]
PLACEHOLDER = "\ue000"  # stands for a reply, to find what a template writes around one


def _with_reasoning(message: Message, reasoning: str) -> Message:
    """Under both of the keys that templates read it from."""
    fields = {"reasoning_content": reasoning, "thinking": reasoning} if reasoning else {}
    return {**message, **fields}


class TurnWriter:
    def __init__(self, encoder: PromptEncoder) -> None:
        self.encoder = encoder

    def answers(
        self, prompts: Sequence[str], answers: Sequence[str], spell: bool | None = False
    ) -> list[Sample]:
        """Each answer as it would be sampled after its prompt, with its stop token."""
        encoder = self.encoder
        rendered = [encoder.render(prompt) for prompt in prompts]
        openings = list(map(encoder.opening, prompts, rendered))
        texts = map(encoder.answer_as_text, prompts, answers)
        targets = list(map(self._target, prompts, rendered, openings, texts))
        completions = encoder.encode(targets)
        if spell:
            completions = [self._spelled(ids) for ids in completions]
        contexts = encoder.encode(rendered)
        ends = map(self._end_of_turn, prompts)
        parts = zip(contexts, completions, ends, targets, openings, strict=True)
        return [
            Sample(context, (*ids, end), text, opening=opening)
            for context, ids, end, text, opening in parts
        ]

    def _spelled(self, ids: Tokens) -> Tokens:
        """The same text, with a token for each character where that is possible."""
        tokenizer = self.encoder.tokenizer
        spelled: list[int] = []
        for token, piece in zip(ids, tokenizer.convert_ids_to_tokens(list(ids)), strict=True):
            letters = cast(list[int], tokenizer.convert_tokens_to_ids(list(piece)))
            can_split = token not in self._added_ids and None not in letters
            is_same = can_split and self.encoder.decode(letters) == self.encoder.decode([token])
            spelled += letters if is_same else [token]
        return tuple(spelled)

    @cached_property
    def _added_ids(self) -> set[int]:
        return set(self.encoder.tokenizer.added_tokens_decoder)

    def _target(self, prompt: str, rendered: str, opening: str, answer: str) -> str:
        """What follows the generation prompt when the model gives this answer."""
        if not isinstance(prompt, Chat) or not answer:
            return answer
        reasoning, reply = split_reasoning(answer)
        _, prefill = split_prefill(prompt.messages)
        if self.encoder.is_templated(prompt) and not prefill and reply.strip():
            turn = _with_reasoning({"role": "assistant", "content": reply}, reasoning)
            whole = self.encoder.apply_template(prompt, [*prompt.messages, turn])
            # The reply itself cannot be searched for, as it may occur in the template's own text.
            marked_turn = {**turn, "content": PLACEHOLDER}
            marked = self.encoder.apply_template(prompt, [*prompt.messages, marked_turn])
            lead, _, ending = marked.removeprefix(rendered).partition(PLACEHOLDER)
            is_closed = not opening or CLOSING[opening] in lead
            is_ended = ending or self._next_turn_stop(prompt) is not None
            if whole.startswith(rendered) and is_ended and reasoning in lead and is_closed:
                return whole.removeprefix(rendered).removesuffix(ending)
        # There is no template, or it drops the reasoning from a finished turn.
        if opening:
            return rest_of_block(opening, reasoning) + reply
        return reply if rendered.rstrip().endswith(tuple(CLOSING.values())) else answer

    def demonstration(self, prompt: Chat, later: Sequence[Message]) -> list[Sample]:
        """A sample for each assistant turn, in the context that it would be sampled in."""
        messages = [*prompt.messages, *later]
        samples = []
        asked = prompt
        for place, message in enumerate(messages):
            if message["role"] == "user":
                asked = Chat(messages[: place + 1], options=prompt.options)
            if message["role"] != "assistant" or place == 0:
                continue
            # Written as if it came right after the question: a template may rewrite other turns.
            if message.get("tool_calls"):
                sample = self._call(asked, message)
            else:
                (sample,) = self.answers([asked], [reply_of(message)])
            rendered = self.encoder.render(Chat(messages[:place], options=prompt.options))
            opening = opening_at_end(rendered)
            if opening and not sample.opening:
                sample = self._inside_block(sample, opening)
            samples.append(replace(sample, prompt_ids=self.encoder.encode([rendered])[0]))
        return samples

    def _inside_block(self, sample: Sample, opening: str) -> Sample:
        """The turn for a prompt that opens a reasoning block, as Gemma 4's does after a result."""
        reasoning, reply = split_reasoning(sample.text)
        text = rest_of_block(opening, reasoning) + reply
        ids = self.encoder.encode([text])[0] + sample.completion_ids[-1:]
        return replace(sample, completion_ids=ids, text=text, opening=opening)

    def _call(self, prompt: Chat, message: Message) -> Sample:
        """A turn with tool calls, up to its first stop token."""
        encoder = self.encoder
        reasoning, reply = split_reasoning(reply_of(message))
        rendered = encoder.render(prompt)
        messages = [*prompt.messages, _with_reasoning({**message, "content": reply}, reasoning)]
        whole = encoder.apply_template(prompt, messages)
        encoder.check_shown(prompt, messages, None, whole)

        opening = encoder.opening(prompt, rendered)
        marker = last_opening(rendered)
        header = rendered.rpartition(marker)[0] if marker else ""
        if whole.startswith(rendered):
            target = whole.removeprefix(rendered)
        elif header and whole.startswith(header):  # a finished turn loses the prompt's <think>
            target = rest_of_block(opening, reasoning) if opening else ""
            target += split_reasoning(whole.removeprefix(header))[1]
        else:
            raise UserError("the chat template writes a tool call without its generation prompt")

        context, ids = encoder.encode([rendered, target])
        end = next((i for i, token in enumerate(ids) if token in encoder.stop_ids), None)
        ids = self._with_stop(prompt, messages, target) if end is None else ids[: end + 1]
        return Sample(context, ids, encoder.decode(ids[:-1]), opening=opening)

    def _with_stop(self, prompt: Chat, messages: list[Message], call: str) -> Tokens:
        """The ids of a call that the template does not end with a stop token, and then one."""
        result = {"role": "tool", "name": "tool", "content": "Done"}
        stop = self._stop_before(prompt, messages, result)
        if stop is None:
            # A base model's template may end a turn with a token that does not stop sampling.
            chat = [*prompt.messages, {"role": "assistant", "content": PLACEHOLDER}]
            ending = self.encoder.apply_template(prompt, chat).rpartition(PLACEHOLDER)[2]
            call = call.removesuffix(ending)
            stop = self.encoder.stop_ids[0]
        return (*self.encoder.encode([call])[0], stop)

    def _end_of_turn(self, prompt: str) -> int:
        """The stop token that the chat template puts after an answer. It may not be end-of-text."""
        stop_ids = self.encoder.stop_ids
        if not isinstance(prompt, Chat) or not self.encoder.is_templated(prompt):
            return stop_ids[0]
        ending = self.encoder.apply_template(prompt, GREETING).rpartition("Goodbye")[2]
        for token in self.encoder.encode([ending])[0]:
            if token in stop_ids:
                return token
        stop = self._next_turn_stop(prompt)
        return stop_ids[0] if stop is None else stop

    def _next_turn_stop(self, prompt: Chat) -> int | None:
        return self._stop_before(prompt, GREETING, GREETING[0])

    def _stop_before(self, prompt: Chat, messages: list[Message], following: Message) -> int | None:
        """The stop token that begins the following message, if one does.

        GLM's turns have no ending of their own: it stops on <|user|> or <|observation|>.
        """
        try:
            text = self.encoder.apply_template(prompt, messages)
            longer = self.encoder.apply_template(prompt, [*messages, following])
        except UserError:
            return None
        # Earlier text may be rewritten, so the place is found by the last characters alone.
        tail = text[-len("Goodbye") :]
        for token, stop in zip(self.encoder.stop_ids, self.encoder.stop_texts, strict=True):
            if longer.count(tail + stop) > text.count(tail + stop):
                return token
        return None
