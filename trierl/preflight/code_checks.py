"""Before training on --reward tests: do the rows' tests tell right code from none?"""

import math
from collections.abc import Sequence
from contextlib import closing
from functools import partial

from trierl.calls.batch import Calls, Job
from trierl.calls.processes import own_cores
from trierl.core.errors import UserError
from trierl.data.files import Row
from trierl.data.refusals import Place, list_places
from trierl.data.shapes import Shape
from trierl.data.values import as_in_file
from trierl.rewards.adapter import BuiltInReward
from trierl.rewards.code.code_judge import CodeJudge, Verdict
from trierl.rewards.code.replies import has_code
from trierl.rewards.scores import raised
from trierl.tasks.task import Task

MOST_ROWS = 64


def check_tests(task: Task, rows: Sequence[Row]) -> None:
    """On rows from all over the file, a reference must pass, and an empty program must fail."""
    shape, rewards = task.shape, task.reward_set
    if not shape or "tests" not in rewards.specs:
        return
    reward = rewards.rewards[rewards.specs.index("tests")]
    assert isinstance(reward, BuiltInReward)
    stride = math.ceil(len(rows) / MOST_ROWS)
    sample = {index + 1: rows[index] for index in range(0, len(rows), stride)}
    references = {
        number: code
        for number, row in sample.items()
        for code in shape.answers(row)[:1]
        if has_code(code)
    }
    judge = CodeJudge()
    judge.set_time_limit(task.reward_calls.timeout)
    with closing(judge.sandbox):
        of_empty = _verdicts(judge, reward, sample, dict.fromkeys(sample, "pass"))
        of_reference = _verdicts(judge, reward, sample, references)

    def rows_with(verdicts: dict[int, object], wanted: Verdict) -> str:
        return _list_rows(shape, sample, [x for x in verdicts if verdicts[x] is wanted])

    slow = rows_with(of_reference, Verdict.TIMED_OUT)
    failing = rows_with(of_reference, Verdict.FAILED)
    lenient = rows_with(of_empty, Verdict.PASSED)
    problems = []
    if slow:
        problems.append(
            f"the reference solution ran out of time (the limit is {judge.seconds:g} s) in {slow}: "
            "raise --reward_timeout, or remove such rows"
        )
    if failing:
        problems.append(f"the reference solution fails in {failing}: mend or remove such rows")
    if lenient:
        problems.append(f"an empty program passes in {lenient}: mend or remove such rows")
    if problems:
        tried = f"{len(sample)} of the {len(rows):,} rows"
        raise UserError(f"--reward tests, tried on {tried}: {'; '.join(problems)}")


def _verdicts(
    judge: CodeJudge, reward: BuiltInReward, rows: dict[int, Row], programs: dict[int, str]
) -> dict[int, object]:
    """By row number. A sandbox that died gives a `Stopped`, which is no fault of the row."""
    criterion = reward.rule.criterion
    assert criterion is not None
    jobs = [
        Job(
            call=partial(judge.verdict, code, criterion.read(as_in_file(rows[number]))),
            check=lambda verdict: verdict,
            explain=partial(raised, reward.function, rows[number]),
        )
        for number, code in programs.items()
    ]
    with closing(Calls(own_cores()).run(jobs, "threads")) as verdicts:
        return dict(zip(programs, verdicts, strict=True))


def _list_rows(shape: Shape, rows: dict[int, Row], numbers: list[int]) -> str:
    """With the first one's question, as a row's number need not be its line in the file."""
    if not numbers:
        return ""
    first, *others = numbers
    text = f"row {first} ({shape.question(rows[first])!r:.50})"
    return f"{text} and {list_places(Place('row', x) for x in others)}" if others else text
