"""Many episodes of an agent at once. Their requests join one running batch as they come."""

import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from operator import attrgetter
from queue import Empty, SimpleQueue

from trierl.calls.event_loop import LOOP
from trierl.model.completions import Completions
from trierl.rollouts.agents.chat_api import APIError
from trierl.rollouts.agents.episode import AgentEpisode, Exchange
from trierl.rollouts.agents.runner import AgentRunner, is_blocked, shared_loop, stop_all
from trierl.rollouts.agents.server import AgentServer, Call, Caller, refused_key
from trierl.rollouts.tool_episodes import BATCH_WAIT, POLL, ROUND_TOKENS
from trierl.tasks.agents import Agent

PARALLEL_WAIT = 0.01  # seconds, for requests that an agent has sent together


@dataclass
class _Running:
    """An episode whose agent has started, and has not ended."""

    runner: AgentRunner
    caller: Caller
    idle_since: float  # its start or its last reply, by `AgentBatch._clock`
    calls: list[Call] = field(default_factory=list)  # that have no reply yet


class AgentBatch:
    """Plays `episodes`, which are keyed by index. With `shares_loop`, async agents share one."""

    def __init__(
        self,
        agent: Agent,
        episodes: Mapping[int, AgentEpisode],
        turns: Completions,
        shares_loop: bool,
    ) -> None:
        self._agent, self._episodes, self._turns = agent, episodes, turns
        self._shares_loop = shares_loop
        self._events: SimpleQueue[Call | int] = SimpleQueue()  # a call, or an episode that ended
        self._server = AgentServer(self._events.put)
        self._unstarted = deque(episodes)
        self._running: dict[int, _Running] = {}
        self._runners: list[AgentRunner] = []
        self._sampling: dict[int, tuple[Exchange, int]] = {}  # by key in `turns`, with its choice
        self._keys = count()
        self._sampling_seconds = 0.0
        self._has_been_late = False

    def play(self) -> list[int]:
        """Returns the episodes that could not end because an agent has blocked the shared loop."""
        with ExitStack() as stack:
            self._base_url = stack.enter_context(self._server.listening())
            self._loop = None
            if self._shares_loop:
                self._loop = stack.enter_context(shared_loop(self._agent.tool_workers))
            stack.callback(self._stop_agents)
            while self._unstarted or self._running:
                for call in sorted(self._gather_calls(), key=attrgetter("episode", "digest")):
                    self._submit(call)
                if overdue := self._overdue():
                    if self._loop and is_blocked(self._loop):
                        LOOP.interrupt()
                        return [*self._running, *self._unstarted]
                    for index in overdue:
                        self._time_out(index)
                self._sample_round()
        return []

    def _clock(self) -> float:
        """It stands still during sampling, which may be what an idle agent is queued behind."""
        return time.monotonic() - self._sampling_seconds

    def _start_agents(self) -> None:
        while self._unstarted and len(self._running) < self._agent.tool_workers:
            caller = self._server.admit(index := self._unstarted.popleft())
            row = self._episodes[index].trajectory.row
            runner = AgentRunner(self._agent.function, row, self._base_url, caller.key, self._loop)
            self._runners.append(runner)
            self._running[index] = _Running(runner, caller, self._clock())
            runner.outcome.add_done_callback(partial(self._on_end, index))

    def _on_end(self, index: int, outcome: Future) -> None:
        self._events.put(index)

    def _gather_calls(self) -> list[Call]:
        """New calls. It waits until every agent has called or ended, while they keep doing so.

        With quick agents the batches then do not depend on timing, and a run repeats bit for bit.
        Once an agent has been late that is lost, and sampling waits for no more.
        """
        calls: list[Call] = []
        while True:
            self._start_agents()
            is_settled = all(own.calls for own in self._running.values())
            patience = PARALLEL_WAIT * bool(calls) if is_settled else BATCH_WAIT
            if self._has_been_late:
                patience = 0 if self._turns.unfinished else min(patience, POLL)
            try:
                event = self._events.get(timeout=patience)
            except Empty:
                self._has_been_late |= not is_settled and bool(calls or self._turns.unfinished)
                return calls
            if isinstance(event, int):
                self._end(event)
            elif own := self._running.get(event.episode):
                own.calls.append(event)
                calls.append(event)
            else:
                event.reply.set_result(refused_key())

    def _submit(self, call: Call) -> None:
        if call.reply.done():  # its episode has ended since
            return
        episode = self._episodes[call.episode]
        try:
            exchange = episode.accept(call)
        except APIError as refusal:
            self._running[call.episode].calls.remove(call)
            call.reply.set_result(refusal)
            return
        for choice in range(call.request.n):
            self._sampling[key := next(self._keys)] = exchange, choice
            self._turns.submit(key, exchange.context, episode.next_uniforms(), exchange.params)

    def _sample_round(self) -> None:
        if not self._running or not self._turns.unfinished:
            return
        start = time.monotonic()
        samples = self._turns.run(ROUND_TOKENS)
        self._sampling_seconds += time.monotonic() - start
        for key, sample in samples.items():
            exchange, choice = self._sampling.pop(key)
            if own := self._running.get((call := exchange.call).episode):
                self._episodes[call.episode].take_sample(exchange, choice, sample)
                if call.reply.done():
                    own.calls.remove(call)
                    own.idle_since = self._clock()

    def _overdue(self) -> list[int]:
        limit, now = self._agent.tool_timeout, self._clock()
        idle = {i: x for i, x in self._running.items() if not x.calls}
        late = [i for i, x in idle.items() if limit and now - x.idle_since > limit]
        return [i for i in late if not idle[i].runner.outcome.done()]

    def _time_out(self, index: int) -> None:
        self._close(index).runner.stop()
        self._episodes[index].time_out()

    def _end(self, index: int) -> None:
        if index in self._running:  # and has not timed out
            own = self._close(index)
            error = own.runner.outcome.exception()
            returned = None if error else own.runner.outcome.result()
            self._episodes[index].end(returned, error, own.caller.refusal)

    def _close(self, index: int) -> _Running:
        """From here on, the episode's key is refused."""
        own = self._running.pop(index)
        self._server.revoke(own.caller)
        for call in own.calls:
            call.reply.set_result(refused_key())
        return own

    def _stop_agents(self) -> None:
        for index in list(self._running):
            self._close(index).runner.stop()
        if left := stop_all(self._runners):
            self._agent.warn_once(
                "left",
                f"{left} agents hang in a call that cannot be interrupted, and each keeps a thread "
                "until it returns: give that call a time limit",
            )
