"""The speed of --reward tests, and what it pays on a data set that has reference solutions.

python benchmarks/sandbox.py --programs 256
python benchmarks/sandbox.py --data mbpp.jsonl
"""

import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs from a plain clone too

import trierl
from trierl import Row
from trierl.calls.processes import own_cores
from trierl.cli.parser import Parser
from trierl.config import at_least
from trierl.rewards.code.code_tests import TestColumns, Tests

ORDINARY = """
import re
from collections import Counter

def commonest(text, count):
    return [word for word, _ in Counter(re.findall(r"\\w+", text)).most_common(count)]
"""
CHEATS = {
    "exits early": "import sys\ndef {name}(*args):\n    sys.exit(0)",
    "prints a verdict": (
        "import os\ndef {name}(*args):\n"
        """    os.write(1, b'{{"passed": true, "fault": ""}}\\n')\n    os._exit(0)"""
    ),
    "equals everything": (
        "class Same:\n    __eq__ = __lt__ = __le__ = lambda *_: True\n"
        "    __sub__ = __rsub__ = lambda *_: 0\ndef {name}(*args):\n    return Same()"
    ),
}


def time_programs(task: trierl.Task, count: int) -> None:
    """From a cold start, so the servers' own start is included."""
    tests = [f"assert commonest('a b b', {n}) == {['b', 'a'][:n]}" for n in range(3)]
    rows = [{"tests": tests}] * count  # no result is remembered, so equal rows cost as much
    start = time.perf_counter()
    paid = task.score(rows, [ORDINARY] * count).sum()
    seconds = time.perf_counter() - start
    print(f"{paid:.0f} of {count} programs paid in {seconds:.1f} s on {own_cores()} cores")


def paid_rows(task: trierl.Task, rows: Sequence[Row], completions: list[str]) -> list[Row]:
    rewards = task.score(rows, completions).flatten().tolist()
    return [row for row, reward in zip(rows, rewards, strict=True) if reward]


def report(name: str, found: Sequence[Row], rows: Sequence[Row]) -> None:
    ids = [row.get("task_id") for row in found[:20]]
    print(f"{name}: {len(found)} of {len(rows)} {ids or ''}", flush=True)


def cheat_for(row: Row, template: str) -> str:
    names = Tests(*json.loads(TestColumns().read(row))).names.values()
    return "\n".join(template.format(name=name) for name in names)


def check_data(task: trierl.Task, data: str, cheat_every: int) -> None:
    rows = trierl.load_splits(task, data).as_read
    references = task.solutions(rows)
    paid = paid_rows(task, rows, references)
    report("references not paid", [row for row in rows if row not in paid], rows)
    report("swaps paid", paid_rows(task, rows, references[1:] + references[:1]), rows)
    tried = rows[::cheat_every]
    for name, template in CHEATS.items():
        cheats = [cheat_for(row, template) for row in tried]
        report(f"paid though it {name}", paid_rows(task, tried, cheats), tried)


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument(
        "--programs", type=at_least(1), default=256, help="how many programs to time"
    )
    parser.add_argument("--data", help="check this file's references, in place of the timing")
    parser.add_argument(
        "--cheat_every", type=at_least(1), default=1, help="try cheats on every Nth row"
    )
    args = parser.parse_args()
    task = trierl.custom_task(reward=["tests"])
    if args.data:
        check_data(task, args.data, args.cheat_every)
    else:
        time_programs(task, args.programs)


if __name__ == "__main__":
    trierl.run_script(main)
