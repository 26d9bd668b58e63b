"""Making a batch of reward calls: in turn, in threads, on the event loop or in forked processes."""

import asyncio
import inspect
import sys
import threading
from collections.abc import Awaitable, Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

from trierl.calls.call import Call
from trierl.calls.event_loop import LOOP
from trierl.calls.pool import ProcessPool, forked_worker
from trierl.calls.processes import children_of_thread, flush_output, kill_trees, own_cores
from trierl.calls.threads import Threads
from trierl.calls.time_limit import Stopped
from trierl.core.errors import UserError
from trierl.data.files import plain_rows

Place = Literal["caller", "threads", "forks"]  # "caller" is the thread that asks
Outcomes = Generator[Any, None, None]  # for each call in order, its result or its exception
FORK_PATIENCE = 0.1  # seconds of work before a second fork is worth its cost
MOST_FORKS = 32  # or one for each core. More workers than that are meant for waiting.


class Job(NamedTuple):
    """One call of a reward."""

    call: Callable[[], Any]  # its result may be awaitable
    check: Callable[[Any], Any]  # from that result to what the caller gets, which JSON can hold
    explain: Callable[[BaseException], UserError]  # from the call's exception


@dataclass(frozen=True)
class Calls:
    """--reward_workers and --reward_timeout. With `workers=1`, async calls still run at once."""

    workers: int = 1
    timeout: float = 0.0  # seconds for each call; 0 is no limit

    @property
    def are_in_turn(self) -> bool:
        """Is neither flag set?"""
        return self.workers == 1 and not self.timeout

    @property
    def can_fork(self) -> bool:
        """Windows has no fork, and macOS's system libraries crash after one."""
        return sys.platform == "linux" and self.workers <= max(MOST_FORKS, own_cores())

    def run(self, jobs: Sequence[Job], place: Place) -> Outcomes:
        """Yield each job's checked result, or a `Stopped` that says why it has none.

        The first job to have failed raises its error. Close the generator to drop the rest.
        """
        if place == "forks":
            yield from self._in_forks(jobs)
            return
        functions = [job.call for job in jobs]
        if place == "threads":
            outcomes = _in_threads(functions, self.workers, self.timeout)
        else:
            outcomes = _in_turn(functions, self.timeout)
        with closing(outcomes):
            for index, outcome in enumerate(outcomes):
                if inspect.isawaitable(outcome):  # then the rest are awaited with it
                    awaited = LOOP.wait_for(self._await_all([outcome, *outcomes]))
                    yield from map(_checked, jobs[index:], awaited)
                    return
                yield _checked(jobs[index], outcome)

    async def _await_all(self, results: list[Any]) -> list[Any]:
        """Their outcomes. Once one has raised, those that have not begun are dropped."""
        loop = asyncio.get_running_loop()
        slots = asyncio.Semaphore(self.workers if self.workers > 1 else len(results))
        thread = threading.get_native_id()
        earlier_children = set(children_of_thread(thread))
        errors: list[BaseException] = []

        async def outcome_of(awaitable: Awaitable[Any]) -> Any:
            if not inspect.isawaitable(awaitable):
                return awaitable
            call = Call(lambda: awaitable, self.timeout)
            has_ended = asyncio.Event()
            call.add_done_callback(lambda _: loop.call_soon_threadsafe(has_ended.set))
            async with slots:
                if errors:
                    return Stopped("was cancelled")
                call.run(loop)
                try:
                    await has_ended.wait()
                finally:
                    call.stop()  # after Ctrl-C, it must not go on in the next run
            outcome = call.outcome()
            if isinstance(outcome, BaseException) and not isinstance(outcome, Stopped):
                errors.append(outcome)
            return outcome

        try:
            outcomes = await asyncio.gather(*map(outcome_of, results))
        finally:
            for coroutine in filter(inspect.iscoroutine, results):
                if inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED:
                    coroutine.close()  # or Python warns that it was never awaited
        # The calls share a thread, so a stopped one's processes are known only now: those left.
        if any(isinstance(outcome, Stopped) for outcome in outcomes):
            kill_trees(set(children_of_thread(thread)) - earlier_children)
        return outcomes

    def _in_forks(self, jobs: Sequence[Job]) -> Outcomes:
        """Forks last for one batch, so they see this process as it is now, and hold nothing old."""

        def answer(index: int) -> dict[str, Any]:
            try:
                (result,) = IN_TURN.run([jobs[index]], "caller")
                return plain_rows([{"result": result}])[0]
            except UserError as error:
                return {"error": str(error)}
            finally:
                flush_output()

        pool = ProcessPool(partial(forked_worker, answer), FORK_PATIENCE)
        asks = [partial(pool.ask, index, self.timeout) for index in range(len(jobs))]
        with closing(pool), closing(_in_threads(asks, self.workers)) as outcomes:
            for outcome in outcomes:
                if isinstance(outcome, Stopped):
                    yield outcome
                elif isinstance(outcome, BaseException):
                    raise outcome
                elif "error" in outcome:
                    raise UserError(outcome["error"])
                else:
                    yield outcome["result"]


IN_TURN = Calls()


def _in_turn(functions: Sequence[Callable[[], Any]], seconds: float) -> Outcomes:
    for function in functions:
        if seconds:
            call = Call(function, seconds)
            call.run()
            yield call.outcome()
        else:  # a `Call` would take longer than most rewards do
            yield _outcome_of(function)


def _outcome_of(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except (Exception, SystemExit) as error:
        return error


def _in_threads(functions: Sequence[Callable[[], Any]], count: int, seconds: float = 0) -> Outcomes:
    calls = [Call(function, seconds) for function in functions]
    threads = Threads(min(count, len(calls)))
    try:
        for call in calls:
            threads.submit(call)
        for call in calls:
            yield call.outcome()
    finally:
        for call in reversed(calls):  # last first, so that a freed thread starts no other
            call.drop()
        threads.close()


def _checked(job: Job, outcome: Any) -> Any:
    if isinstance(outcome, Stopped):
        return outcome
    if isinstance(outcome, KeyboardInterrupt):
        raise outcome
    if isinstance(outcome, BaseException):
        raise job.explain(outcome) from outcome
    return job.check(outcome)
