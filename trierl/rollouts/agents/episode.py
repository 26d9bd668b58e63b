"""One episode of an agent. It runs as one call, and its requests to the server are the turns."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from operator import attrgetter

from trierl.calls.call import Call, LoopBlocked
from trierl.calls.event_loop import LOOP, EventLoop
from trierl.calls.threads import Threads
from trierl.calls.time_limit import Stopped
from trierl.core.batch import Sample
from trierl.model.completions import Request
from trierl.rewards.scores import is_async
from trierl.rollouts.agents.chat_api import APIError
from trierl.rollouts.agents.client import bind_agent
from trierl.rollouts.agents.conversation import Conversation, Exchange
from trierl.rollouts.agents.server import AgentServer, ModelCall, refused_key
from trierl.rollouts.driver import Ask, Driver, Episode
from trierl.tasks.agents import Agent


class AgentEpisode(Episode):
    """An async agent runs on `loop`. A plain one gets a thread."""

    def __init__(
        self,
        agent: Agent,
        conversation: Conversation,
        server: AgentServer,
        driver: Driver,
        loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        self._conversation = conversation
        self._agent = agent
        self._server = server
        self._loop = loop
        self._notify: Callable[[], None] = lambda: None
        self._lock = threading.Lock()  # for the two lists, which the server's thread adds to
        self._new: list[ModelCall] = []  # that have not been submitted
        self._unanswered: list[ModelCall] = []
        self._caller = server.admit(self._receive)

        row = conversation.trajectory.row
        run = bind_agent(agent.function, row, server.base_url, self._caller.key)
        # An idle agent may be queued behind another that waits for the model, so no time is
        # counted while anything is sampled.
        self.call = Call(
            run, agent.tool_timeout, is_paused=lambda: bool(self._unanswered) or driver.is_sampling
        )

    def start(self, notify: Callable[[], None]) -> None:
        self._notify = notify
        self.call.add_done_callback(lambda _: self._hang_up())
        if is_async(self._agent.function):
            self.call.run(self._loop)
        else:
            thread = Threads(1)
            thread.submit(self.call)
            thread.close()

    @property
    def is_over(self) -> bool:
        return self.call.done()

    @property
    def is_busy(self) -> bool:
        return not (self._unanswered or self.is_over)

    @property
    def is_ready(self) -> bool:
        return bool(self._new)

    def advance(self) -> list[Ask]:
        with self._lock:
            calls, self._new = self._new, []
        asks = []
        for call in sorted(calls, key=attrgetter("digest")):  # an order that timing cannot change
            try:
                exchange = self._conversation.accept(call)
            except APIError as refusal:
                self._answer(call, refusal)
                continue
            for choice in range(call.request.n):
                uniforms = self._conversation.next_uniforms()
                request = Request(exchange.context, exchange.params, uniforms)
                asks.append(Ask(self, request, partial(self._take, exchange, choice)))
        return asks

    @property
    def was_held_up(self) -> bool:
        """Has it ended only because other code blocked its event loop?"""
        return isinstance(self.call.exception(), LoopBlocked)

    def finish(self) -> Conversation:
        """Record how the agent has ended."""
        error = self.call.exception()
        if isinstance(error, Stopped):
            self._conversation.time_out()
        else:
            returned = self.call.result() if error is None else None
            self._conversation.end(returned, error, self._caller.refusals)
        return self._conversation

    def _receive(self, call: ModelCall) -> None:
        with self._lock:
            if self.is_over:
                call.reply.set_result(refused_key())
                return
            self._new.append(call)
            self._unanswered.append(call)
        self._notify()

    def _take(self, exchange: Exchange, choice: int, sample: Sample) -> None:
        if not self.is_over:
            reply = self._conversation.take_sample(exchange, choice, sample)
            if reply:
                self._answer(exchange.call, reply)

    def _answer(self, call: ModelCall, reply: object) -> None:
        self.call.restart_clock()
        with self._lock:
            if call in self._unanswered:
                self._unanswered.remove(call)
                call.reply.set_result(reply)

    def _hang_up(self) -> None:
        """From here on, the episode's key is refused."""
        self._server.revoke(self._caller)
        with self._lock:
            for call in self._unanswered:
                call.reply.set_result(refused_key())
            self._new, self._unanswered = [], []
        self._notify()


@contextmanager
def shared_loop(workers: int) -> Iterator[asyncio.AbstractEventLoop]:
    """The process's one loop, with enough threads for each agent's `asyncio.to_thread`."""
    with LOOP.running() as loop:
        executor = ThreadPoolExecutor(workers)
        loop.set_default_executor(executor)
        try:
            yield loop
        finally:
            loop.set_default_executor(ThreadPoolExecutor())  # which starts no thread until used
            executor.shutdown(wait=False, cancel_futures=True)


@contextmanager
def own_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """One that no other agent can block."""
    own = EventLoop()
    with own.running() as loop:
        yield loop
    own.close()
