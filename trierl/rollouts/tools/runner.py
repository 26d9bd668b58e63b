"""Running one episode's tools, on a thread of its own, so that a slow call holds up no other."""

import asyncio
import copy
import inspect
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

from trierl.calls.call import USERS_ERRORS, Call
from trierl.calls.event_loop import LOOP
from trierl.calls.threads import Threads
from trierl.calls.time_limit import Stopped
from trierl.chat.image_marks import without_images
from trierl.core.errors import UserError, summarize, warn
from trierl.core.image_store import with_pil_images
from trierl.core.secrets import masked_output
from trierl.data.files import Row
from trierl.data.values import as_in_file
from trierl.rewards.code.sandbox import run_python
from trierl.rewards.scores import is_async, needs_its_thread, place_in
from trierl.rollouts.tools.results import UnusableResult, result_text
from trierl.tasks.tool_arguments import WrongArguments
from trierl.tasks.tools import DEFAULT_WORKERS, Tools

MALFORMED = object()  # the arguments of a call that could not be read
ON_MAIN_THREAD = "pass --tool_workers 0, which runs every call on the main thread"


class Result(NamedTuple):
    text: str  # what the model reads
    outcome: str  # one of `trajectory.CALL_OUTCOMES`


def error_result(message: str, outcome: str) -> Result:
    text = str({"error": masked_output(message)})  # as TRL words it
    return Result(without_images(text), outcome)


class Slots:
    """Limits the calls that run at once, over all episodes."""

    def __init__(self, workers: int | None) -> None:
        self._shared = threading.Semaphore(DEFAULT_WORKERS if workers is None else workers or 1)
        self._plain = threading.Semaphore(1) if workers is None else self._shared

    def of(self, function: Any) -> threading.Semaphore:
        """A plain function may not be thread-safe, so by default it runs alone."""
        may_overlap = function is run_python or is_async(function)
        return self._shared if may_overlap else self._plain


class ToolRunner:
    """Makes one episode's calls, in order. After one is stopped, the rest are not made.

    Its environment is made and called on one thread, as a SQLite connection demands.
    """

    def __init__(self, tools: Tools, loop: asyncio.AbstractEventLoop, slots: Slots) -> None:
        self.environment: Any = None
        self.notify: Callable[[], None] = lambda: None  # is called as each call ends
        self._tools = tools
        self._slots = slots
        self._thread = Threads(0 if tools.tool_workers == 0 else 1, loop)
        self._calls: list[Call] = []  # of the start, or of the latest turn
        self._exit: Callable[..., Any] | None = None  # of an environment that has been entered

    @property
    def is_busy(self) -> bool:
        return bool(self._calls) and not self._calls[-1].done()

    def start(self, row: Row) -> None:
        """Make and reset the environment, if there is one."""
        if self._tools.environment:
            slots = self._slots.of(getattr(self._tools.environment_class, "reset", None))
            self._submit([(x, slots) for x in (self._make, self._enter, partial(self._reset, row))])

    def observation(self, row: Row) -> str:
        """Once `start` is done: any text that `reset` gave, to add to the prompt."""
        outcome = self._calls[-1].outcome() if self._calls else ""
        if not isinstance(outcome, BaseException):
            return outcome
        if isinstance(outcome, Stopped):
            problem = f"{outcome} to start: mend it, or raise --tool_timeout"
        elif isinstance(outcome, UnusableResult):
            problem = str(outcome)
        else:
            code: Any = getattr(self.environment, "reset", self._tools.environment)
            hint = f"; {ON_MAIN_THREAD}" if needs_its_thread(outcome) else ""
            problem = f"failed to start: {summarize(outcome)}{place_in(code, outcome)}{hint}"
        raise UserError(f"on the row {row!r:.200}, the environment {problem}") from outcome

    def call_all(self, calls: list[dict[str, Any]]) -> None:
        functions = self._tools.bound(self.environment)
        jobs = []
        for call in calls:
            function = functions.get(call["name"])
            job = partial(self._call, call["name"], function, call["arguments"])
            jobs.append((job, self._slots.of(function)))
        self._submit(jobs)

    def results(self) -> list[Result]:
        """Once `call_all` is done: what each call gave, as far as any that ran out of time."""
        results: list[Result] = []
        for call in self._calls:
            if isinstance(call.outcome(), Stopped):
                return [*results, error_result("The call took too long.", "timeout")]
            results.append(call.result())
        return results

    def exit(self, *error: Any) -> Call | None:
        """Stop any call under way, and exit the environment. `error` is what `__exit__` takes."""
        for call in reversed(self._calls):
            call.stop()
        slots = self._slots.of(self._exit)
        leaving = Call(partial(self._leave, *error), self._tools.tool_timeout, slots=slots)
        if self._tools.environment:
            self._thread.submit(leaving)
        self._thread.close()
        return leaving if self._tools.environment else None

    def _submit(self, jobs: Sequence[tuple[Callable[[], Any], threading.Semaphore]]) -> None:
        calls: list[Call] = []
        for function, slots in jobs:
            in_order = partial(_unless_failed, calls[-1], function) if calls else function
            calls.append(Call(in_order, self._tools.tool_timeout, slots=slots))
        self._calls = calls
        for call in calls:
            call.add_done_callback(lambda _: self.notify())
            self._thread.submit(call)

    def _make(self) -> Any:
        assert self._tools.environment
        return _then(self._tools.environment(), partial(setattr, self, "environment"))

    def _enter(self) -> Any:
        made = self.environment
        if isinstance(made, AbstractContextManager):
            made.__enter__()
            self._exit = made.__exit__
        elif isinstance(made, AbstractAsyncContextManager):
            return _then(made.__aenter__(), lambda _: setattr(self, "_exit", made.__aexit__))
        return None

    def _leave(self, *error: Any) -> Any:
        return self._exit(*error) if self._exit else None

    def _reset(self, row: Row) -> Any:
        returned = self.environment.reset(**with_pil_images(copy.deepcopy(as_in_file(row))))
        return _then(returned, lambda value: "" if value is None else result_text(value))

    def _call(self, name: str, function: Any, arguments: Any) -> Result | Awaitable[Result]:
        if arguments is MALFORMED:
            return error_result("The tool call is malformed.", "malformed")
        if function is None:
            return error_result(f"Tool {name} not found.", "unknown_tool")
        try:  # a validator and a `__str__` are the user's code too
            converted = self._tools.check_arguments(name, function, copy.deepcopy(arguments))
            returned = function(**converted)
            if inspect.isawaitable(returned):
                return _awaited_result(name, returned)
            return Result(result_text(returned), "ok")
        except USERS_ERRORS as error:
            return _result_of_error(name, error)


def _unless_failed(earlier: Call, function: Callable[[], Any]) -> Any:
    earlier.result()  # which raises its error again
    return function()


def _then(returned: Any, use: Callable[[Any], Any]) -> Any:
    """`use` what a function has returned: now, or once it has been awaited."""

    async def later() -> Any:
        return use(await returned)

    return later() if inspect.isawaitable(returned) else use(returned)


async def _awaited_result(name: str, returned: Awaitable[Any]) -> Result:
    try:
        return Result(result_text(await returned), "ok")
    except USERS_ERRORS as error:
        return _result_of_error(name, error)


def _result_of_error(name: str, error: BaseException) -> Result:
    """What the model reads. An error that it is not to blame for ends the run instead."""
    if isinstance(error, UnusableResult):
        raise UserError(f"the tool {name} {error}") from None
    if isinstance(error, WrongArguments):
        return error_result(f"{name}: {error}", "wrong_arguments")
    try:
        message = str(error) if isinstance(error, Exception | SystemExit) else repr(error)
    except Exception:
        return error_result(type(error).__name__, "exception")
    if needs_its_thread(error):
        raise UserError(f"the tool {name} raised {summarize(error)}: {ON_MAIN_THREAD}") from error
    return error_result(message, "exception")


@contextmanager
def tool_runners(tools: Tools, count: int) -> Iterator[list[ToolRunner]]:
    """When the block ends, however it does, their environments exit.

    The block should hold the rewards too, as they may read the environments.
    """
    slots = Slots(tools.tool_workers)
    error: tuple[Any, ...] = None, None, None
    with LOOP.running() as loop:
        runners = [ToolRunner(tools, loop, slots) for _ in range(count)]
        try:
            yield runners
        except BaseException:
            error = sys.exc_info()
            raise
        finally:
            exits = [runner.exit(*error) for runner in runners]
            outcomes = [call.outcome() for call in exits if call]
            failures = [x for x in outcomes if isinstance(x, BaseException)]
            if failures:  # the episodes are over, so this spoils no result
                warn(f"{len(failures)} environments failed to exit ({summarize(failures[0])})")
