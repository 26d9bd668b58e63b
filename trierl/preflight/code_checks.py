"""Before training on --reward tests: do the rows' tests tell right code from none?"""

import math
from collections.abc import Sequence

from trierl.core.errors import UserError
from trierl.data.files import Row
from trierl.rewards.adapter import Request
from trierl.rewards.code.replies import has_code
from trierl.tasks.task import Task

MOST_ROWS = 64


def check_tests(task: Task, rows: Sequence[Row]) -> None:
    """On rows from all over the file, a reference must pass, and an empty program must fail."""
    shape, rewards = task.shape, task.reward_set
    if not shape or "tests" not in rewards.specs:
        return
    reward = rewards.rewards[rewards.specs.index("tests")]
    places = range(0, len(rows), math.ceil(len(rows) / MOST_ROWS))
    trials = [(place, "pass", 0.0) for place in places]
    for place in places:
        trials += [(place, x, 1.0) for x in shape.answers(rows[place])[:1] if has_code(x)]
    request = Request([rows[place] for place, _, _ in trials], [code for _, code, _ in trials])
    paid = reward.score(request, task.reward_calls).values
    problems = [
        f"row {place + 1} ({shape.question(rows[place])!r:.50}) "
        + ("fails its own reference solution" if wanted else "passes an empty program")
        for (place, _, wanted), value in zip(trials, paid, strict=True)
        if value == 1 - wanted  # NaN, from a sandbox that died, is no fault of the row
    ]
    if problems:
        others = f", and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise UserError(
            f"--reward tests, on {len(places)} rows: {'; '.join(problems[:5])}{others}. Mend or "
            "remove such rows, or if a reference is slow, raise --reward_timeout"
        )
