"""Running one episode's tools, on a thread of its own, so that a slow call holds up no other."""

import asyncio
import copy
import inspect
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, NamedTuple

from trierl.core.errors import UserError, summarize
from trierl.data.files import Row
from trierl.data.shapes import as_in_file
from trierl.tasks.scores import needs_its_thread, place_in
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
        self._jobs: SimpleQueue = SimpleQueue()
        if tools.tool_workers:  # a daemon, so that a hung call cannot block the exit
            threading.Thread(target=self._serve, daemon=True).start()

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
        """A call that still runs is cancelled if it is async, and otherwise left to itself."""
        self._is_closed = True
        self._jobs.put(None)
        self._free_slot()
        if self._awaited:
            self._awaited.cancel()

    def _submit(self, job: Callable[[], Any]) -> Future:
        future: Future = Future()
        if self._tools.tool_workers:
            self._jobs.put((job, future))
        else:
            _settle(future, job)
        return future

    def _serve(self) -> None:
        for job, future in iter(self._jobs.get, None):
            _settle(future, job)

    def _free_slot(self) -> None:
        try:
            self._started.pop()
        except IndexError:
            return
        self._slots.release()

    def _run(self, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        self._slots.acquire()
        self._started.append(time.monotonic())
        try:
            if self._is_closed:
                raise Overdue
            result = function(**copy.deepcopy(arguments))
            if inspect.isawaitable(result):
                self._awaited = asyncio.run_coroutine_threadsafe(_awaiting(result), self._loop)
                result, error = self._awaited.result()
                if error:
                    raise error
            if self.is_overdue:  # it ended late, while the main thread was sampling
                raise Overdue
            return result
        finally:
            self._free_slot()

    def _reset(self, row: Row) -> str:
        observation = None
        if make := self._tools.environment:
            try:
                self.environment = self._run(make, {})
                observation = self._run(self.environment.reset, as_in_file(row))
            except (Exception, SystemExit) as error:
                place = place_in(getattr(self.environment, "reset", make), error)
                hint = f"; {ON_MAIN_THREAD}" if needs_its_thread(error) else ""
                raise UserError(
                    f"on the row {row!r:.200}, the environment failed to start: "
                    f"{summarize(error)}{place}{hint}"
                ) from error
        self._functions = self._tools.bound(self.environment)
        return "" if observation is None else _as_text(observation)

    def _call(self, name: str, arguments: Any) -> Result:
        if arguments is MALFORMED:
            return error_result("The tool call is malformed.", "malformed")
        if (function := self._functions.get(name)) is None:
            return error_result(f"Tool {name} not found.", "unknown_tool")
        try:
            self._tools.check_arguments(name, function, arguments)
        except TypeError as error:
            return error_result(f"{name}: {error}", "wrong_arguments")
        try:
            returned = self._run(function, arguments)
        except (Exception, SystemExit) as error:
            if needs_its_thread(error):  # the model is not to blame, and would learn nothing
                raise UserError(
                    f"the tool {name} raised {summarize(error)}: {ON_MAIN_THREAD}"
                ) from error
            return error_result(str(error), "exception")
        return Result(_as_text(returned), "ok")


class Overdue(BaseException):
    """A call is past its time limit. As no tool raised it, it passes `except Exception`."""


def _settle(future: Future, job: Callable[[], Any]) -> None:
    try:
        future.set_result(job())
    except BaseException as error:  # raised again on the main thread
        future.set_exception(error)


async def _awaiting(awaitable: Any) -> tuple[Any, BaseException | None]:
    try:
        return await awaitable, None
    except SystemExit as error:  # it would end the event loop
        return None, error


def _as_text(value: Any) -> str:
    """As in TRL, a list may be of content blocks."""
    blocks = value if isinstance(value, list) else []
    kinds = {block.get("type") if isinstance(block, dict) else None for block in blocks}
    if "image" in kinds:
        raise UserError("a tool or an environment returned an image, and only text can be trained")
    return "".join(str(x.get("text", "")) for x in blocks) if kinds == {"text"} else str(value)
