"""Running one episode's tools, on a thread of its own, so that a slow call holds up no other."""

import asyncio
import copy
import inspect
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from trierl.core.errors import UserError, summarize, warn
from trierl.data.files import Row
from trierl.data.values import as_in_file
from trierl.rewards.scores import needs_its_thread, place_in
from trierl.tasks.tool_arguments import WrongArguments
from trierl.tasks.tools import Tools

MALFORMED = object()  # the arguments of a call that could not be read
ON_MAIN_THREAD = "pass --tool_workers 0, which runs every call on the main thread"


class Result(NamedTuple):
    text: str  # what the model reads
    outcome: str  # one of `trajectory.CALL_OUTCOMES`


def error_result(message: str, outcome: str) -> Result:
    return Result(str({"error": message}), outcome)  # as TRL words it


class ToolRunner:
    """Its environment is made and called on one thread, as a SQLite connection demands."""

    def __init__(
        self, tools: Tools, loop: asyncio.AbstractEventLoop, slots: threading.Semaphore
    ) -> None:
        self.environment: Any = None
        self.results: list[Result] = []  # of the turn's calls so far
        self._tools, self._loop, self._slots = tools, loop, slots
        self._functions: dict[str, Callable[..., Any]] = {}
        self._started: list[float] = []  # when the call under way began; who pops it frees its slot
        self._awaited: Future | None = None
        self._is_closed = False
        self._exit: Callable[..., Any] | None = None  # of an environment that has been entered
        self._is_stuck = False  # in a call that was under way when the episode ended
        self._lock = threading.Lock()  # so that an environment is exited once, by one thread
        self._jobs: SimpleQueue = SimpleQueue()
        if tools.tool_workers:  # a daemon, so that a hung call cannot block the exit
            threading.Thread(target=_serve, args=[self._jobs], daemon=True).start()

    def start(self, row: Row) -> Future:
        """Make and reset the environment. The future has any text to add to the prompt."""
        return self._submit(lambda: self._reset(row))

    def call_all(self, calls: list[dict[str, Any]]) -> Future:
        """Make the calls in order, and put what they give in `results`."""
        self.results = []

        def job() -> None:
            for call in calls:
                self.results.append(self._call(call["name"], call["arguments"]))

        return self._submit(job)

    @property
    def is_overdue(self) -> bool:
        limit = self._tools.tool_timeout
        return any(limit and time.monotonic() - began > limit for began in self._started[:])

    def close(self) -> None:
        """End the episode's calls. The environment stays open, for the rewards to read.

        A call that still runs is cancelled if it is async, and otherwise left to itself.
        """
        with self._lock:
            self._is_closed = True
        awaited = self._awaited
        self._is_stuck = self._is_stuck or bool(self._started and not awaited)
        if not self._exit:  # or else the thread waits to exit it
            self._jobs.put(None)
        self._free_slot()
        if awaited:
            awaited.cancel()

    @property
    def needs_exit(self) -> bool:
        return self._exit is not None

    def exit(self, loop: asyncio.AbstractEventLoop, *error: Any) -> Future:
        """Exit the environment, after `close`. `error` is what `__exit__` takes."""
        assert self._exit
        leave, self._exit, self._loop = partial(self._exit, *error), None, loop

        def job() -> None:
            self._finish(leave())

        if self._is_stuck and self._tools.tool_workers:  # exiting may be what frees the call
            self._jobs.put(None)
            self._jobs = SimpleQueue()
            threading.Thread(target=_serve, args=[self._jobs], daemon=True).start()
        future = self._submit(job)
        self._jobs.put(None)
        return future

    def _submit(self, job: Callable[[], Any]) -> Future:
        future: Future = Future()
        if self._tools.tool_workers:
            self._jobs.put((job, future))
        else:
            _settle(future, job)
        return future

    def _free_slot(self) -> None:
        try:
            self._started.pop()
        except IndexError:
            return
        self._slots.release()

    def _run(self, job: Callable[[], Any]) -> Any:
        """Run the user's code, in one of the slots and against the time limit."""
        self._slots.acquire()
        self._started.append(time.monotonic())
        try:
            if self._is_closed:
                raise Overdue
            result = job()
            if self.is_overdue:  # it ended late, while the main thread was sampling
                raise Overdue
            return result
        finally:
            self._free_slot()

    def _finish(self, returned: Any) -> Any:
        """What a function returned, once it has been awaited if it needs to be."""
        if not inspect.isawaitable(returned):
            return returned
        self._awaited = awaited = asyncio.run_coroutine_threadsafe(_awaiting(returned), self._loop)
        try:
            result, error = awaited.result()
        finally:
            self._awaited = None
        if error:
            raise error
        return result

    def _is_the_users(self, error: BaseException) -> bool:
        """Did the user's code raise it? On the main thread, a signal's handler may have."""
        if isinstance(error, Exception | SystemExit | asyncio.CancelledError | GeneratorExit):
            return True
        return bool(self._tools.tool_workers) and not isinstance(error, Overdue | KeyboardInterrupt)

    def _reset(self, row: Row) -> str:
        observation = ""
        if make := self._tools.environment:
            try:
                self._run(partial(self._enter, make))
                observation = self._run(partial(self._observe, row))
            except BaseException as error:
                if not self._is_the_users(error):
                    raise
                place = place_in(getattr(self.environment, "reset", make), error)
                hint = f"; {ON_MAIN_THREAD}" if needs_its_thread(error) else ""
                raise UserError(
                    f"on the row {row!r:.200}, the environment failed to start: "
                    f"{summarize(error)}{place}{hint}"
                ) from error
        self._functions = self._tools.bound(self.environment)
        return observation

    def _enter(self, make: Callable[[], Any]) -> None:
        self.environment = made = self._finish(make())
        if isinstance(made, AbstractContextManager):
            made.__enter__()
            leave: Callable[..., Any] = made.__exit__
        elif isinstance(made, AbstractAsyncContextManager):
            self._finish(made.__aenter__())
            leave = made.__aexit__
        else:
            return
        with self._lock:
            if not self._is_closed:
                self._exit = leave
                return
        self._finish(leave(None, None, None))  # the episode ended while it was being made

    def _observe(self, row: Row) -> str:
        returned = self._finish(self.environment.reset(**copy.deepcopy(as_in_file(row))))
        return "" if returned is None else _as_text(returned)

    def _call(self, name: str, arguments: Any) -> Result:
        if arguments is MALFORMED:
            return error_result("The tool call is malformed.", "malformed")
        if (function := self._functions.get(name)) is None:
            return error_result(f"Tool {name} not found.", "unknown_tool")

        def job() -> str:  # a validator and a `__str__` are the user's code too
            converted = self._tools.check_arguments(name, function, copy.deepcopy(arguments))
            return _as_text(self._finish(function(**converted)))

        try:
            return Result(self._run(job), "ok")
        except WrongArguments as error:
            return error_result(f"{name}: {error}", "wrong_arguments")
        except ReturnedImage:
            raise
        except BaseException as error:
            if not self._is_the_users(error):
                raise
            try:
                message = str(error) if isinstance(error, Exception | SystemExit) else repr(error)
            except Exception:
                return error_result(type(error).__name__, "exception")
            if needs_its_thread(error):  # the model is not to blame, and would learn nothing
                raise UserError(
                    f"the tool {name} raised {summarize(error)}: {ON_MAIN_THREAD}"
                ) from error
            return error_result(message, "exception")


@contextmanager
def exiting_environments(
    tools: Tools, running_loop: Callable[[], AbstractContextManager[asyncio.AbstractEventLoop]]
) -> Iterator[list[ToolRunner]]:
    """A list to add runners to. When the block ends, however it does, their environments exit.

    The block should hold the rewards too, as they may read the environments.
    """
    runners: list[ToolRunner] = []
    error: tuple[Any, ...] = None, None, None
    try:
        yield runners
    except BaseException:
        error = sys.exc_info()
        raise
    finally:
        for runner in runners:
            runner.close()
        if entered := [runner for runner in runners if runner.needs_exit]:
            with running_loop() as loop:
                _wait_for_exits([runner.exit(loop, *error) for runner in entered], tools)


def _wait_for_exits(exits: list[Future], tools: Tools) -> None:
    """The episodes are over, and so a failure here spoils no result."""
    done, late = wait(exits, min(tools.tool_timeout, threading.TIMEOUT_MAX) or None)
    if late:
        warn(f"{len(late)} environments took over {tools.tool_timeout:g} s to exit, and were left")
    errors = [error for future in done if (error := future.exception())]
    if interrupt := next((x for x in errors if isinstance(x, KeyboardInterrupt)), None):
        raise interrupt
    if errors:
        warn(f"{len(errors)} environments failed to exit ({summarize(errors[0])})")


class ReturnedImage(UserError):
    """Unlike what a tool raises, it ends the run."""


class Overdue(BaseException):
    """A call is past its time limit. As no tool raised it, it passes `except Exception`."""


def _serve(jobs: SimpleQueue) -> None:
    for job, future in iter(jobs.get, None):
        _settle(future, job)


def _settle(future: Future, job: Callable[[], Any]) -> None:
    try:
        future.set_result(job())
    except BaseException as error:  # raised again on the main thread
        future.set_exception(error)


async def _awaiting(awaitable: Any) -> tuple[Any, BaseException | None]:
    try:
        return await awaitable, None
    except BaseException as error:  # SystemExit would end the event loop
        return None, error


def _as_text(value: Any) -> str:
    """As in TRL, a list may be of content blocks. Records that only have a `type` are not."""
    items = value if isinstance(value, list) else []
    if any(_is_block(item, "image") for item in items):
        raise ReturnedImage(
            "a tool or an environment returned an image, and only text can be trained"
        )
    if items and all(_is_block(item, "text") and _holds_only_text(item) for item in items):
        return "".join(str(item["text"]) for item in items)
    return str(value)


def _is_block(item: Any, kind: str) -> bool:
    return isinstance(item, dict) and item.get("type") == kind and item.get(kind) is not None


def _holds_only_text(block: dict[str, Any]) -> bool:
    return all(value is None for key, value in block.items() if key not in ("type", "text"))
