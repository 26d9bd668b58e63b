"""An agent's conversation: from its requests to the tokens that the model reads, and back."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from trierl.chat.control_tokens import map_texts
from trierl.chat.image_marks import without_images
from trierl.chat.messages import NEW_TURN, Chat, Message, call_id
from trierl.chat.renderer import Renderer
from trierl.core.batch import Sample
from trierl.core.errors import UserError, summarize
from trierl.core.images import has_images
from trierl.core.secrets import masked, masked_output
from trierl.core.trajectory import Reply, Trajectory, Turn
from trierl.core.trie import Tokens
from trierl.data.files import Row
from trierl.engine.sampler import SamplingParams
from trierl.rewards.scores import place_in, reward_or_nan
from trierl.rollouts.agents.chat_api import APIError, ChatRequest, Choice, unsupported, write_reply
from trierl.rollouts.agents.server import ModelCall
from trierl.rollouts.marks import image_problem, with_only_real_marks
from trierl.tasks.agents import Agent

# Refusals that the model may have brought about, by their codes, and the stop reason of each.
LIMIT_REASONS = {
    "max_turns": "max_turns",
    "context_length_exceeded": "max_episode_tokens",
    "request_too_large": "max_episode_tokens",
    "template_error": "template_error",
}
NO_CLIENT = ": give it the episode's `client`"
CACHED = ", though others did: if it caches replies, as DSPy does, turn that off"


@dataclass
class Exchange:
    """A call that has been accepted. Each of its choices is a turn."""

    call: ModelCall
    chat: Chat
    rendered: str
    context: Tokens
    params: SamplingParams
    choices: dict[int, Choice] = field(default_factory=dict)  # by index, as they end


class Conversation:
    """`params` are the run's. With no `stream` of random numbers, decoding is greedy."""

    def __init__(
        self,
        row: Row,
        prompt: str,
        agent: Agent,
        renderer: Renderer,
        params: SamplingParams,
        token_limit: int,
        stream: np.random.Generator | None,
    ) -> None:
        self.trajectory = Trajectory(row)
        self.answer: str | None = None  # what the agent returned, as the rewards take it
        self._options = prompt.options if isinstance(prompt, Chat) else {}
        self._agent, self._renderer, self._params = agent, renderer, params
        self._token_limit, self._stream = token_limit, stream
        self._exchanges: list[Exchange] = []
        self._calls_made = 0  # of tools

    def accept(self, call: ModelCall) -> Exchange:
        """What is to be sampled for the call. Raises an `APIError` if it is refused."""
        request, most = call.request, self._agent.max_turns
        params = self._params_for(request)
        first_model = self._exchanges[0].call.request.model if self._exchanges else request.model
        if request.model != first_model:
            advice = f"this episode began with {first_model!r:.80}. Give a judge another client"
            raise unsupported("model", request.model, advice)
        if sum(x.call.request.n for x in self._exchanges) + request.n > most:
            raise APIError(400, "max_turns", f"an episode may have {most} turns (--max_turns)")
        options = {"tools": request.tools or None, NEW_TURN: True, **request.chat_template_kwargs}
        messages = list(map(self._as_text, request.messages))
        self._check_images(messages)
        chat = Chat(messages, options=self._options | map_texts(options, without_images))
        try:
            rendered = self._renderer.render(chat)
        except UserError as error:
            raise APIError(400, "template_error", str(error), "messages") from None
        try:
            context = self._encode(rendered)
        except UserError:  # it is too long even to tokenise
            raise self._too_long(f"{len(rendered):,} characters", params) from None
        if len(context) + params.max_new_tokens > self._token_limit:
            raise self._too_long(f"{len(context):,} tokens", params)
        exchange = Exchange(call, chat, rendered, context, params)
        self._exchanges.append(exchange)
        return exchange

    def next_uniforms(self) -> np.ndarray | None:
        """A turn's random numbers, drawn as in an episode with tools."""
        return self._stream.random(self._params.max_new_tokens, "f4") if self._stream else None

    def _params_for(self, request: ChatRequest) -> SamplingParams:
        own = self._params
        if request.top_p not in (1, own.top_p):
            raise unsupported("top_p", request.top_p, "leave it out, or give the run that --top_p")
        if request.top_k not in (-1, 0, own.top_k):
            raise unsupported("top_k", request.top_k, "leave it out, or give the run that --top_k")
        if request.temperature not in (None, own.temperature):
            self._agent.warn_once(
                "temperature",
                f"the agent asks for a temperature of {request.temperature:g}, and gets the "
                f"run's: --temperature {own.temperature:g}, or greedy decoding for a score",
            )
        if request.seed is not None:
            self._agent.warn_once("seed", "the agent's `seed` is not used: --seed sets every draw")
        asked = request.max_completion_tokens or request.max_tokens or own.max_new_tokens
        return replace(own, max_new_tokens=min(asked, own.max_new_tokens), stop=(*request.stop,))

    def _check_images(self, messages: list[Message]) -> None:
        text = "\n".join(message["content"] for message in messages)
        try:
            self._renderer.check_can_see(text)
        except UserError as error:
            raise APIError(400, "invalid_image", str(error), "messages") from None
        problem = image_problem(self._renderer, text)
        if problem:
            raise APIError(400, "invalid_image", problem, "messages")

    def _too_long(self, size: str, params: SamplingParams) -> APIError:
        message = (
            f"the maximum context length is {self._token_limit:,} tokens (--max_episode_tokens, "
            f"or the model's own), and the messages have {size}, with {params.max_new_tokens} "
            "tokens more for the reply"
        )
        return APIError(400, "context_length_exceeded", message, "messages")

    def _as_text(self, message: Message) -> Message:
        """Only the model's own messages may hold control tokens."""
        message = with_only_real_marks(message)
        if message["role"] == "assistant":
            return message
        escape = self._renderer.as_text if message["role"] == "tool" else self._renderer.as_prompt
        return {**message, "content": escape(masked_output(message["content"]))}

    def _encode(self, rendered: str) -> Tokens:
        """Where the messages continue an earlier turn as it was sampled, its ids are kept."""
        turns = [
            (x.rendered, choice.sample)
            for x in self._exchanges
            if x.rendered != rendered and rendered.startswith(x.rendered)
            for choice in x.choices.values()
        ]
        if not turns:
            return self._renderer.encode([rendered])[0]

        def closeness(turn: tuple[str, Sample]) -> tuple[int, int]:
            earlier, sample = turn
            return len(earlier), len(sample.text) * rendered.startswith(sample.text, len(earlier))

        return self._renderer.encode_after(*max(turns, key=closeness), rendered)

    def take_sample(self, exchange: Exchange, index: int, sample: Sample) -> dict[str, Any] | None:
        """Returns the call's reply, once it has all its samples."""
        request = exchange.call.request
        sample = replace(sample, opening=self._renderer.opening(exchange.chat, exchange.rendered))
        message = self._read(exchange, sample)
        if "tool_calls" in message and not request.parallel_tool_calls:
            del message["tool_calls"][1:]
        for call in message.get("tool_calls", []):
            call["id"] = call_id(self._calls_made)
            self._calls_made += 1
        ends_in_call = "tool_calls" in message and sample.stop_reason == "stop"
        decode = self._renderer.tokenizer.decode
        texts = [str(decode([x])) for x in sample.completion_ids] if request.logprobs else []
        reason: Any = "tool_calls" if ends_in_call else sample.stop_reason
        exchange.choices[index] = Choice(sample, message, reason, texts)
        if len(exchange.choices) < request.n:
            return None
        choices = [exchange.choices[index] for index in range(request.n)]
        return write_reply(request, choices, self._vocabulary_ids(exchange.context))

    def _vocabulary_ids(self, context: Tokens) -> Tokens:
        """As the model's own processor gives them: an image's positions have its placeholder."""
        processor = self._renderer.image_processor
        if not (processor and has_images(context)):
            return context
        return tuple(processor.placeholder_id if token < 0 else token for token in context)

    def _read(self, exchange: Exchange, sample: Sample) -> Message:
        """The message ends before any stop string. A call that cannot be read stays text."""
        places = [sample.text.find(x) for x in exchange.params.stop if x in sample.text]
        if places:
            text = without_images(sample.text[: min(places)])
            ids = (*self._renderer.encode([text])[0], self._renderer.stop_ids[0])
            sample = replace(sample, completion_ids=ids, text=text)  # only to be parsed
        if exchange.call.request.may_call:
            return self._renderer.read_reply(exchange.chat, exchange.rendered, sample)[0]
        return self._renderer.read_answer(sample)

    def end(self, returned: Any, error: BaseException | None, refusals: list[APIError]) -> None:
        """Record how the agent has ended. `refusals` are those that the server gave it."""
        self._record_turns()
        trajectory, function = self.trajectory, self._agent.function
        refusal = refusals[-1] if refusals else None
        limit = LIMIT_REASONS.get(refusal.code) if refusal else None
        mistakes = [x for x in refusals if x.code not in LIMIT_REASONS]  # no reply caused them
        if error:
            problem = f"the agent raised {summarize(_innermost(error))}{place_in(function, error)}"
            if refusal and str(refusal)[:20] not in problem:  # it has wrapped the client's error
                problem += f", after a request was refused: {refusal}"
            self.fail(limit or ("bad_request" if refusal else "agent_error"), problem)
        elif not trajectory.turns:
            cause = f", and was told: {refusal}" if refusal else NO_CLIENT
            self.fail("no_request", f"the agent got no reply from the model{cause}")
        else:
            trajectory.stop_reason = limit or trajectory.stop_reason
            self._take_answer(returned)
            for mistake in mistakes:
                message = f"the agent went on after a request was refused: {mistake}"
                self._agent.warn_once(f"refused {mistake.param or mistake.code}", message)

    def blame_cache(self) -> None:
        """For when other episodes have reached the model, so the agent does use its client."""
        extra = self.trajectory.extra
        if self.trajectory.stop_reason == "no_request":
            extra["error"] = extra["error"].replace(NO_CLIENT, CACHED)

    def time_out(self) -> None:
        self._record_turns()
        seconds = f"{self._agent.tool_timeout:g} s (--tool_timeout)"
        self.fail("agent_timeout", f"the agent neither called the model nor returned in {seconds}")

    def fail(self, reason: str, problem: str) -> None:
        self.trajectory.stop_reason, self.trajectory.extra["error"] = reason, masked(problem)

    def _take_answer(self, returned: Any) -> None:
        said = f"the agent returned {masked_output(repr(returned)):.80}"
        if self._agent.returns_reward:
            try:
                reward = reward_or_nan(self._agent.function, self.trajectory.row, returned)
            except UserError:
                advice = "return a finite number, or return text and give a --reward to judge it"
                self.fail("bad_return", f"{said}: {advice}")
            else:
                self.answer = None if math.isnan(reward) else repr(reward)
        elif isinstance(returned, str | None):  # a message with only calls has no content
            self.answer = self.trajectory.turns[-1].action = masked_output(returned or "")
            if returned is None:
                self._agent.warn_once("None", f"{said}, which is judged as an empty answer")
        else:
            self.fail("bad_return", f"{said}: return text to be judged, or give no --reward")

    def _record_turns(self) -> None:
        """A reply that the agent never got had no part in the reward, and is not trained."""
        trajectory = self.trajectory
        history: list[Message] = []
        for exchange in self._delivered():
            messages = exchange.chat.messages
            if history:
                trajectory.messages += _after_common_start(messages, history)
            for _, (sample, message, *_) in sorted(exchange.choices.items()):
                prompt = "" if trajectory.turns else str(exchange.chat)
                trajectory.turns.append(Turn(sample, prompt, sample.text, 0.0))
                trajectory.messages.append(message)
                history = [*messages, message]
                is_full = len(sample.completion_ids) == self._params.max_new_tokens
                trajectory.stop_reason = sample.stop_reason if is_full else "stop"

    def _delivered(self) -> list[Exchange]:
        ended = (x for x in self._exchanges if len(x.choices) == x.call.request.n)
        return [x for x in ended if x.call.is_delivered]

    def reply(self) -> Reply:
        """The episode as rewards see it."""
        assert self.answer is not None
        return Reply(
            self.trajectory.turns[-1].sample.prompt_ids,
            self.trajectory.joined().completion_ids,
            self.answer,
            written=self.answer,
            prompt_messages=self._delivered()[0].chat.messages,
            messages=self.trajectory.messages,
            environment=None,
        )


def _after_common_start(messages: list[Message], history: list[Message]) -> list[Message]:
    def gist(message: Message) -> tuple:
        calls = [call["function"] for call in message.get("tool_calls", [])]
        return message["role"], message["content"].strip(), calls

    pairs = enumerate(zip(messages, history, strict=False))
    return messages[next((i for i, (x, y) in pairs if gist(x) != gist(y)), len(history)) :]


def _innermost(error: BaseException) -> BaseException:
    """A task group, as in an MCP client, wraps what was raised in it."""
    inner = getattr(error, "exceptions", None)
    return _innermost(inner[0]) if isinstance(inner, tuple) and len(inner) == 1 else error
