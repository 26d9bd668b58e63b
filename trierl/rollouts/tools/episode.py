"""One episode with tools: its messages, the tokens that the model reads, and its calls."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace

from trierl.chat.messages import Chat, Message, call_id
from trierl.chat.renderer import Renderer
from trierl.core.batch import Sample
from trierl.core.errors import UserError
from trierl.core.trajectory import Reply, Trajectory, Turn
from trierl.core.trie import Tokens
from trierl.data.files import Row
from trierl.rollouts.tools.runner import MALFORMED, Overdue, Result, ToolRunner, error_result
from trierl.tasks.tools import Tools


class Conversation:
    """A conversation in progress. It either waits on `pending`, or has a `context` to continue."""

    def __init__(
        self, row: Row, prompt: str, renderer: Renderer, tools: Tools, runner: ToolRunner
    ) -> None:
        assert isinstance(prompt, Chat)
        self.trajectory, self.runner = Trajectory(row), runner
        self.prompt, self._renderer, self._tools = prompt, renderer, tools
        self._chat, self._rendered = prompt, ""
        self.context: Tokens = ()
        self.pending: Future | None = runner.start(row)
        self._calls: list[Message] = []
        self._ends_in_call = False
        self._turn_start = 0  # of the last turn, in the trajectory's messages

    def take_results(self) -> bool:
        """Put what `pending` gave in the context. False if the episode has ended instead."""
        assert self.pending
        is_late = not self.pending.done() or isinstance(self.pending.exception(), Overdue)
        given, self.pending = None if is_late else self.pending.result(), None
        if not self.trajectory.turns:
            return self._begin(given)
        results = self.runner.results[:]
        if is_late:
            results.append(error_result("The call took too long.", "timeout"))
        self._add_results(results)
        return self.end("tool_timeout") if is_late else self._render_next()

    def _begin(self, observation: str | None) -> bool:
        if observation is None:
            raise UserError(
                f"on the row {self.trajectory.row!r:.200}, the environment took over "
                f"{self._tools.tool_timeout:g} s to start: mend it, or raise --tool_timeout"
            )
        text = self._renderer.as_text(observation)
        *earlier, last = self.prompt.messages
        messages = [*earlier, {**last, "content": last["content"] + text}]
        self.prompt = self._chat = Chat(messages, options=self.prompt.options)
        self._rendered = self._renderer.render(self._chat)
        (self.context,) = self._renderer.encode([self._rendered])
        return True

    def _add_results(self, results: Sequence[Result]) -> None:
        most = self._tools.max_result_characters
        for call, (text, outcome) in zip(self._calls, results, strict=False):
            if len(text) > most:
                text = f"{text[:most]}\n[cut off after {most} of {len(text)} characters]"
                outcome = "result_cut" if outcome == "ok" else outcome
            self.trajectory.call_outcomes.append(outcome)
            about = {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"]}
            self.trajectory.messages.append({**about, "content": self._renderer.as_text(text)})

    def _render_next(self) -> bool:
        for turn in self._ways_to_show_turn():
            chat = Chat([*self._chat.messages, *turn], options=self.prompt.options)
            try:
                rendered = self._renderer.render(chat)
                context = self._renderer.encode_after(self._rendered, self._last_sample, rendered)
            except UserError:  # set-up has tried the template, so the model's output is the cause
                continue
            self._chat, self._rendered, self.context = chat, rendered, context
            return True
        return self.end("template_error")

    def _ways_to_show_turn(self) -> Iterator[list[Message]]:
        """The last turn and its results, as the messages that the model reads. The best is first.

        gpt-oss's template refuses a result that follows no call, and Gemma 4's drops it. So the
        error for a malformed call may have to come from the user.
        """
        _, *results = turn = self.trajectory.messages[self._turn_start :]
        yield turn
        written = self._last_sample.opening + self._last_sample.text
        told = {"role": "user", "content": "\n".join(result["content"] for result in results)}
        yield [{"role": "assistant", "content": written}, told]
        yield [{"role": "assistant", "content": self._renderer.as_text(written)}, told]

    @property
    def _last_sample(self) -> Sample:
        return self.trajectory.turns[-1].sample

    def take_turn(self, sample: Sample) -> None:
        """Record the sampled turn, and start its calls or end the episode."""
        trajectory = self.trajectory
        sample = replace(sample, opening=self._renderer.opening(self._chat, self._rendered))
        trajectory.turns.append(
            Turn(sample, "" if trajectory.turns else str(self.prompt), sample.text, 0.0)
        )
        message, is_malformed = self._renderer.read_reply(self._chat, self._rendered, sample)
        self._turn_start = len(trajectory.messages)
        trajectory.messages.append(message)
        unnamed = [{"function": {"name": "unknown", "arguments": MALFORMED}}] * is_malformed
        self._calls = message.get("tool_calls", unnamed)
        for number, call in enumerate(self._calls, len(trajectory.call_outcomes)):
            call["id"] = call_id(number)
        self._ends_in_call = bool(self._calls)
        if sample.stop_reason == "length" or not self._calls:
            self.end(sample.stop_reason)
        elif len(trajectory.turns) == self._tools.max_turns:
            self.end("max_turns")
        else:
            self.pending = self.runner.call_all([call["function"] for call in self._calls])

    def end(self, reason: str) -> bool:
        self.trajectory.stop_reason = reason
        self.runner.close()
        return False

    def reply(self) -> Reply:
        """An episode that ends in a call has given no answer, whatever numbers the call holds."""
        last, has_answer = self._last_sample, not self._ends_in_call
        return Reply(
            last.prompt_ids,
            self.trajectory.joined().completion_ids,
            self.trajectory.messages[-1]["content"] * has_answer,
            written=(last.opening + last.text) * has_answer,
            prompt_messages=self.prompt.messages,
            messages=self.trajectory.messages,
            environment=self.runner.environment,
        )
