"""Running the user's agent for one episode, with a client of its own, and stopping it."""

import asyncio
import copy
import ssl
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import openai

from trierl.calls.event_loop import LOOP
from trierl.calls.processes import children_of_thread, kill_trees
from trierl.calls.threads import interrupt
from trierl.data.files import Row
from trierl.data.values import as_in_file
from trierl.rewards.scores import is_async

EXIT_SECONDS = 5.0  # for the `finally` blocks of agents that have been stopped


@cache
def _transport() -> dict[str, Any]:
    """No proxy may take a loopback request. Loading certificates for each client would be slow."""
    return {"trust_env": False, "verify": ssl.create_default_context()}


class AgentRunner:
    """An async agent runs on `loop`. A plain one, or any if there is no `loop`, gets a thread."""

    def __init__(
        self,
        agent: Callable[..., Any],
        row: Row,
        base_url: str,
        key: str,
        loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        self.outcome: Future = Future()  # what the agent returned or raised, once it has ended
        self._agent, self._row = agent, copy.deepcopy(as_in_file(row))
        # A reply may take long on a CPU, and is sure to come.
        self._client: dict[str, Any] = {"base_url": base_url, "api_key": key, "timeout": None}
        self._task: asyncio.Task | None = None
        self._is_stopped = False
        self.thread: threading.Thread | None = None  # if it has one of its own
        if loop:
            asyncio.run_coroutine_threadsafe(self._run_async(), loop)
        else:  # a daemon, so that one that hangs cannot block the exit
            self.thread = threading.Thread(target=self._run_in_thread, daemon=True)
            self.thread.start()

    def _run_in_thread(self) -> None:
        with suppress(BaseException):  # `stop` may interrupt it just as it ends
            if is_async(self._agent):
                asyncio.run(self._run_async())
                return
            with self._recording() as returned, openai.DefaultHttpxClient(**_transport()) as http:
                client = openai.OpenAI(**self._client, http_client=http)
                returned.append(self._agent(client, self._row))

    async def _run_async(self) -> None:
        self._task = asyncio.current_task()
        with self._recording() as returned:
            if self._is_stopped:
                raise asyncio.CancelledError
            async with openai.DefaultAsyncHttpxClient(**_transport()) as http:
                client = openai.AsyncOpenAI(**self._client, http_client=http)
                try:
                    returned.append(await self._agent(client, self._row))
                except asyncio.CancelledError as error:
                    await _kill_awaited_process(error)
                    raise

    @contextmanager
    def _recording(self) -> Iterator[list[Any]]:
        returned: list[Any] = []
        try:
            yield returned
        except BaseException as error:  # SystemExit would end the shared loop
            self.outcome.set_exception(error)
        else:
            self.outcome.set_result(returned[0])

    def stop(self) -> None:
        """Cancel an async agent. A plain one gets an exception when it next runs Python code."""
        if self._is_stopped or self.outcome.done():
            return
        self._is_stopped = True
        if self._task:
            with suppress(RuntimeError):  # its own loop has just closed
                self._task.get_loop().call_soon_threadsafe(self._task.cancel)
        elif self.thread:
            children = children_of_thread(self.thread.native_id)
            interrupt(self.thread)
            kill_trees(children)


async def _kill_awaited_process(error: asyncio.CancelledError) -> None:
    """Cancelling a wait for a subprocess leaves it running. Others may serve other episodes."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        process = frame.f_locals.get("self")
        if isinstance(process, asyncio.subprocess.Process) and process.returncode is None:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()


def stop_all(runners: Sequence[AgentRunner]) -> int:
    """Stop them, and wait for their exits. Returns how many threads cannot be ended."""
    for runner in runners:
        runner.stop()
    wait([runner.outcome for runner in runners], EXIT_SECONDS)
    left = 0
    for runner in runners:
        if runner.thread and runner.outcome.done():
            runner.thread.join(EXIT_SECONDS)
        elif runner.thread:
            interrupt(runner.thread)  # it may be an async agent that never awaits
            left += 1
    return left


@contextmanager
def shared_loop(workers: int) -> Iterator[asyncio.AbstractEventLoop]:
    """The process's one loop, with enough threads for each agent's `asyncio.to_thread`."""
    with LOOP.running() as loop:
        loop.set_default_executor(executor := ThreadPoolExecutor(workers))
        try:
            yield loop
        finally:
            loop.set_default_executor(ThreadPoolExecutor())  # which starts no thread until used
            executor.shutdown(wait=False, cancel_futures=True)


def is_blocked(loop: asyncio.AbstractEventLoop) -> bool:
    """Is its thread held by code that does not await?"""
    loop.call_soon_threadsafe((has_run := threading.Event()).set)
    return not has_run.wait(EXIT_SECONDS)
