"""Making a batch of reward calls: in turn, in threads, on the event loop or in forked processes."""

import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

from trierl.calls.event_loop import LOOP
from trierl.calls.pool import ProcessPool, Stopped, forked_worker
from trierl.calls.processes import flush_output, own_cores
from trierl.calls.threads import Take, await_all, run_in_threads
from trierl.core.errors import UserError
from trierl.data.files import plain_rows

# "caller": calls are quick, or only make a coroutine. "own pool": they wait for processes that the
# reward keeps and times itself.
Place = Literal["caller", "threads", "forks", "own pool"]
FORK_PATIENCE = 0.1  # seconds of work before a second fork is worth its cost
MOST_FORKS = 32  # or one for each core. More workers than that are meant for waiting.


class Job(NamedTuple):
    """One call of a reward."""

    call: Callable[[], Any]  # its result may be awaitable
    check: Callable[[Any], Any]  # from that result to what the caller gets, which JSON can hold
    explain: Callable[[BaseException], UserError]  # from the call's exception


@dataclass(frozen=True)
class Calls:
    """--reward_workers and --reward_timeout. One worker sets no limit on calls that only wait."""

    workers: int = 1
    timeout: float = 0.0  # seconds for each call; 0 is no limit

    @property
    def are_in_turn(self) -> bool:
        """If so, a plain function is called on the caller's own thread."""
        return self.workers == 1 and not self.timeout

    @property
    def can_fork(self) -> bool:
        """Windows has no fork, and macOS's system libraries crash after one."""
        return sys.platform == "linux" and self.workers <= max(MOST_FORKS, own_cores())

    def run(self, jobs: Sequence[Job], place: Place, take: Take) -> None:
        """Give `take` each job's index and checked result, or else a `Stopped` that says why not.

        The first job to have failed raises its error.
        """
        if place == "forks":
            self._run_in_forks(jobs, take)
            return
        awaited: dict[int, Any] = {}

        def finish(index: int, outcome: Any) -> None:
            if inspect.isawaitable(outcome):
                awaited[index] = outcome
            else:
                take(index, _checked(jobs[index], outcome))

        calls = [partial(_outcome_of, job.call) for job in jobs]
        try:
            if place == "caller":
                for index, call in enumerate(calls):
                    finish(index, call())
            elif place == "own pool":
                run_in_threads(calls, finish, self._limit_or(own_cores()))
            else:
                run_in_threads(calls, finish, self.workers, self.timeout)
            if awaited:
                self._await(jobs, awaited, take)
        finally:
            for coroutine in filter(inspect.iscoroutine, awaited.values()):
                if inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED:
                    coroutine.close()  # or Python warns that it was never awaited

    def _limit_or(self, default: int) -> int:
        return self.workers if self.workers > 1 else default

    def _await(self, jobs: Sequence[Job], awaited: dict[int, Any], take: Take) -> None:
        indices = list(awaited)

        def finish(place: int, outcome: Any) -> None:
            take(indices[place], _checked(jobs[indices[place]], outcome))

        def finish_on_loop(place: int, outcome: Any) -> None:
            if isinstance(outcome, BaseException) and not isinstance(outcome, Stopped):
                raise _Failed(place, outcome)
            finish(place, outcome)

        at_once = self._limit_or(len(awaited))
        try:
            LOOP.wait_for(await_all([*awaited.values()], finish_on_loop, at_once, self.timeout))
        except _Failed as failure:  # explained off the loop, as that may call the reward again
            finish(*failure.args)

    def _run_in_forks(self, jobs: Sequence[Job], take: Take) -> None:
        """Forks last for one batch, so they see this process as it is now, and hold nothing old."""

        def answer(index: int) -> dict[str, Any]:
            outcome = _outcome_of(jobs[index].call)
            if inspect.isawaitable(outcome):
                outcome = _outcome_of(partial(LOOP.wait_for, outcome))
            try:
                return plain_rows([{"result": _checked(jobs[index], outcome)}])[0]
            except UserError as error:
                return {"error": str(error)}
            finally:
                flush_output()

        def finish(index: int, outcome: Any) -> None:
            if isinstance(outcome, Stopped):
                take(index, outcome)
            elif isinstance(outcome, BaseException):
                raise outcome
            elif "error" in outcome:
                raise UserError(outcome["error"])
            else:
                take(index, outcome["result"])

        with closing(ProcessPool(partial(forked_worker, answer), FORK_PATIENCE)) as pool:
            asks = [partial(pool.ask, index, self.timeout) for index in range(len(jobs))]
            run_in_threads(asks, finish, self.workers)


IN_TURN = Calls()


class _Failed(Exception):
    """Carries a job's place and its exception off the event loop."""


def _outcome_of(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except (Exception, SystemExit) as error:
        return error


def _checked(job: Job, outcome: Any) -> Any:
    if isinstance(outcome, Stopped):
        return outcome
    if isinstance(outcome, KeyboardInterrupt):
        raise outcome
    if isinstance(outcome, BaseException):
        raise job.explain(outcome) from outcome
    return job.check(outcome)
