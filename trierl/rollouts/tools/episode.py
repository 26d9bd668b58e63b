"""One episode with tools: its messages, the tokens that the model reads, and its calls."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from trierl.chat.image_marks import without_images
from trierl.chat.messages import Chat, Message, call_id
from trierl.chat.renderer import Renderer
from trierl.core.batch import Sample
from trierl.core.errors import UserError
from trierl.core.trajectory import Reply, Trajectory, Turn
from trierl.core.trie import Tokens
from trierl.data.files import Row
from trierl.engine.sampler import SamplingParams
from trierl.model.completions import Request
from trierl.rollouts.driver import Ask, Episode
from trierl.rollouts.marks import image_problem, with_only_real_marks
from trierl.rollouts.tools.results import cut_result
from trierl.rollouts.tools.runner import MALFORMED, Result, ToolRunner, error_result
from trierl.tasks.tools import Tools


def check_first_turn(prompt: str, length: int, new_tokens: int, token_limit: int) -> None:
    if isinstance(prompt, Chat) and prompt.messages[-1]["role"] == "assistant":
        raise UserError(f"with tools, the prompt {prompt[:80]!r} cannot end with the assistant")
    if length + new_tokens > token_limit:
        raise UserError(
            f"the prompt {prompt[:80]!r} ({length} tokens with its tools) and {new_tokens} new "
            f"tokens exceed an episode's {token_limit}: lower --max_new_tokens, or if the model's "
            "context allows, raise --max_episode_tokens"
        )


class ToolEpisode(Episode):
    """It takes turns with its `runner`. With no `stream` of random numbers, decoding is greedy."""

    def __init__(
        self,
        row: Row,
        prompt: str,
        tools: Tools,
        renderer: Renderer,
        params: SamplingParams,
        token_limit: int,
        stream: np.random.Generator | None,
        runner: ToolRunner,
    ) -> None:
        assert isinstance(prompt, Chat)
        self.trajectory = Trajectory(row)
        self._prompt = prompt
        self._tools = tools
        self._renderer = renderer
        self._params = params
        self._token_limit = token_limit
        self._stream = stream
        self._runner = runner
        self._is_over = False
        self._awaits_sample = False
        # What the model reads for its next turn: as messages, as text, and as tokens.
        self._chat = prompt
        self._rendered = ""
        self.context: Tokens = ()
        self._calls: list[Message] = []  # of the last turn
        self._turn_start = 0  # of the last turn, in the trajectory's messages

    def start(self, notify: Callable[[], None]) -> None:
        self._runner.notify = notify
        self._runner.start(self.trajectory.row)

    @property
    def is_over(self) -> bool:
        return self._is_over

    @property
    def is_busy(self) -> bool:
        return self._runner.is_busy

    @property
    def is_ready(self) -> bool:
        return not (self._is_over or self._awaits_sample or self.is_busy)

    def advance(self) -> list[Ask]:
        new_tokens = self._params.max_new_tokens
        if self.trajectory.turns:
            self._read_results()
        else:
            self._read_prompt()
            check_first_turn(self._prompt, len(self.context), new_tokens, self._token_limit)
        if not self._is_over and len(self.context) + new_tokens > self._token_limit:
            self._end("max_episode_tokens")
        if self._is_over:
            return []
        self._awaits_sample = True
        uniforms = self._stream.random(new_tokens, "f4") if self._stream else None
        return [Ask(self, Request(self.context, self._params, uniforms), self._take_turn)]

    def _read_prompt(self) -> None:
        observation = self._renderer.as_text(self._runner.observation(self.trajectory.row))
        self._check_can_see(observation, "the environment's `reset`")
        *earlier, last = self._prompt.messages
        messages = [*earlier, {**last, "content": last["content"] + observation}]
        self._prompt = self._chat = Chat(messages, options=self._prompt.options)
        self._rendered = self._renderer.render(self._chat)
        (self.context,) = self._renderer.encode([self._rendered])

    def _read_results(self) -> None:
        results = self._runner.results()
        self._add_results(results)
        if results[-1].outcome == "timeout":
            self._end("tool_timeout")
        elif not self._render_next():
            self._end("template_error")

    def _add_results(self, results: Sequence[Result]) -> None:
        for call, result in zip(self._calls, results, strict=False):
            name = call["function"]["name"]
            self._check_can_see(result.text, f"the tool {name}")
            problem = image_problem(self._renderer, result.text)  # such as a very thin crop
            whole, outcome = error_result(problem, "exception") if problem else result
            text = cut_result(whole, self._tools.max_result_characters)
            if text != whole and outcome == "ok":
                outcome = "result_cut"
            self.trajectory.call_outcomes.append(outcome)
            about = {"role": "tool", "name": name, "tool_call_id": call["id"]}
            self.trajectory.messages.append({**about, "content": self._renderer.as_text(text)})

    def _check_can_see(self, text: str, origin: str) -> None:
        try:
            self._renderer.check_can_see(text)
        except UserError as error:
            raise UserError(f"{origin} returned an image: {error}") from error

    def _render_next(self) -> bool:
        for turn in self._ways_to_show_turn():
            chat = Chat([*self._chat.messages, *turn], options=self._prompt.options)
            try:
                rendered = self._renderer.render(chat)
                context = self._renderer.encode_after(self._rendered, self._last_sample, rendered)
            except UserError:  # set-up has tried the template, so the model's output is the cause
                continue
            self._chat, self._rendered, self.context = chat, rendered, context
            return True
        return False

    def _ways_to_show_turn(self) -> Iterator[list[Message]]:
        """The last turn and its results, as the messages that the model reads. The best is first.

        gpt-oss's template refuses a result that follows no call, and Gemma 4's drops it. So the
        error for a malformed call may have to come from the user.
        """
        turn = list(map(with_only_real_marks, self.trajectory.messages[self._turn_start :]))
        results = turn[1:]
        yield turn
        written = without_images(self._last_sample.opening + self._last_sample.text)
        told = {"role": "user", "content": "\n".join(result["content"] for result in results)}
        yield [{"role": "assistant", "content": written}, told]
        yield [{"role": "assistant", "content": self._renderer.as_text(written)}, told]

    @property
    def _last_sample(self) -> Sample:
        return self.trajectory.turns[-1].sample

    def _take_turn(self, sample: Sample) -> None:
        """Record the sampled turn, and start its calls or end the episode."""
        trajectory = self.trajectory
        self._awaits_sample = False
        sample = replace(sample, opening=self._renderer.opening(self._chat, self._rendered))
        trajectory.turns.append(
            Turn(sample, "" if trajectory.turns else str(self._prompt), sample.text, 0.0)
        )
        message, is_malformed = self._renderer.read_reply(self._chat, self._rendered, sample)
        self._turn_start = len(trajectory.messages)
        trajectory.messages.append(message)
        unreadable = {"function": {"name": "unknown", "arguments": MALFORMED}}
        self._calls = message.get("tool_calls", [unreadable] if is_malformed else [])
        for number, call in enumerate(self._calls, len(trajectory.call_outcomes)):
            call["id"] = call_id(number)
        if sample.stop_reason == "length" or not self._calls:
            self._end(sample.stop_reason)
        elif len(trajectory.turns) == self._tools.max_turns:
            self._end("max_turns")
        else:
            self._runner.call_all([call["function"] for call in self._calls])

    def _end(self, reason: str) -> None:
        self.trajectory.stop_reason = reason
        self._is_over = True

    def reply(self) -> Reply:
        """An episode that ends in a call has given no answer, whatever numbers the call holds."""
        last = self._last_sample
        has_answer = not self._calls
        return Reply(
            last.prompt_ids,
            self.trajectory.joined().completion_ids,
            self.trajectory.messages[-1]["content"] if has_answer else "",
            written=last.opening + last.text if has_answer else "",
            prompt_messages=self._prompt.messages,
            messages=self.trajectory.messages,
            environment=self._runner.environment,
        )
