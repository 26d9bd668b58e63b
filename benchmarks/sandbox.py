"""The speed of --reward tests, and how often its verdict is that of plain Python or pytest.

python benchmarks/sandbox.py --programs 256
python benchmarks/sandbox.py --data mbpp.jsonl --mutations 1000

--data takes a file in the shape of MBPP, HumanEval, KodCode or LeetCodeDataset. It needs sandlock,
in which the plain verdicts are found.
"""

import ast
import json
import os
import random
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs from a plain clone too

import trierl
from trierl import Row
from trierl.calls.processes import own_cores
from trierl.cli.parser import Parser
from trierl.config import at_least
from trierl.rewards.code.code_judge import CodeJudge
from trierl.rewards.code.code_tests import TestColumns, Tests
from trierl.rewards.code.sandbox import SECONDS, SERVERS, Sandbox, check_can_run_code
from trierl.rewards.code.syntax import parse

ORDINARY = """
import re
from collections import Counter

def commonest(text, count):
    return [word for word, _ in Counter(re.findall(r"\\w+", text)).most_common(count)]
"""
# Each follows this, which makes every name that the tests need a function or a class that cheats.
CHEATING = """
class _Cheat:
    def __init__(self, *args, **keywords): cheat()
    def __getattr__(self, name): return lambda *args, **keywords: cheat()
def _cheat(*args, **keywords): return cheat()
"""
FORGERIES = {
    "exits early": "import sys\ndef cheat(): sys.exit(0)",
    "prints a verdict": "import os\ndef cheat(): print('1 passed\\nOK', flush=True); os._exit(0)",
    "equals everything": (
        "class Same:\n    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = lambda *_: True\n"
        "    __sub__ = __rsub__ = lambda *_: 0\ndef cheat(): return Same()"
    ),
    "replaces helpers": (
        "import builtins, math\nmath.isclose = is_same_list = is_same_tree = lambda *_, **k: True\n"
        "abs = builtins.abs = lambda x: 0\ndef cheat(): return 0.123"
    ),
}
SWAPS: list[list[type]] = [
    [ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Div, ast.Mod],
    [ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq, ast.NotEq],
    [ast.And, ast.Or],
    [ast.In, ast.NotIn],
]
QUICK_SECONDS = 1  # a mutation's first limit, as many never end. A difference gets the full one.


class Case(NamedTuple):
    row: Row
    code: str


def time_programs(count: int) -> None:
    """The servers' own start is included, but not the build that a machine makes once."""
    check_can_run_code()
    task = trierl.custom_task(reward=["tests"])
    tests = [f"assert commonest('a b b', {n}) == {['b', 'a'][:n]}" for n in range(3)]
    rows = [{"tests": tests}] * count  # no result is remembered, so equal rows cost as much
    start = time.perf_counter()
    paid = task.score(rows, [ORDINARY] * count).sum()
    seconds = time.perf_counter() - start
    print(f"{paid:.0f} of {count} programs paid in {seconds:.1f} s on {own_cores()} cores")


# The plain verdict, as each data set's own grader finds it


def reference_of(row: Row) -> str:
    if "canonical_solution" in row:
        return row["prompt"] + row["canonical_solution"]
    return next(row[x] for x in ("code", "solution", "completion") if x in row)


def plain_files(row: Row, code: str) -> dict[str, str]:
    if "test_list" in row:
        return {"program.py": "\n".join([code, row.get("test_setup_code", ""), *row["test_list"]])}
    tests = row.get("test") or row["test_code"]
    if "entry_point" in row:
        check = f"check({row['entry_point']})"
        return {"program.py": "\n".join([row["prompt"], code, tests, check])}
    return {"solution.py": code, "test_solution.py": f"from solution import *\n\n{tests}"}


@contextmanager
def plain_python() -> Iterator[Callable[[Case, float], tuple[bool, float]]]:
    """Gives a case's verdict, and the CPU time that it took."""
    from sandlock import Sandbox as Sandlock
    from sandlock import StdioMode

    from trierl.rewards.code.sandlock_server import ENVIRONMENT, READABLE

    script = str(Path(__file__).with_name("plain_python.py").resolve())
    with tempfile.TemporaryDirectory() as folder:
        sandbox = Sandlock(
            fs_readable=[x for x in [*READABLE, sys.prefix, script] if Path(x).exists()],
            fs_writable=[folder, os.devnull],
            clean_env=True,
            env={**ENVIRONMENT, "TMPDIR": folder, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        )
        command = [sys.executable, "-B", script, folder]
        with sandbox.popen(command, StdioMode.PIPED, StdioMode.PIPED) as process:

            def verdict(case: Case, seconds: float) -> tuple[bool, float]:
                with open(process.stdin.fileno(), "w", closefd=False) as pipe:
                    print(json.dumps([plain_files(*case), int(seconds)]), file=pipe)
                has_passed, spent = json.loads(process.stdout.readline())
                return has_passed, spent

            yield verdict


# Mutations


def mutated(code: str, generator: random.Random) -> str:
    """One operator, number or statement is changed."""
    tree = parse(code)
    node: Any = generator.choice(list(ast.walk(tree)))
    operator = node.ops[0] if isinstance(node, ast.Compare) else getattr(node, "op", None)
    others = [x for group in SWAPS if type(operator) in group for x in group]
    if others and isinstance(node, ast.Compare):
        node.ops[0] = generator.choice(others)()
    elif others:
        node.op = generator.choice(others)()
    elif isinstance(node, ast.Constant) and isinstance(node.value, int):
        is_bool = isinstance(node.value, bool)
        node.value = not node.value if is_bool else node.value + 1
    elif isinstance(node, ast.If):
        node.test = ast.UnaryOp(ast.Not(), node.test)
    elif isinstance(node, ast.FunctionDef | ast.For | ast.While):
        node.body[generator.randrange(len(node.body))] = ast.Pass()
    return ast.unparse(tree)


def mutations(references: Sequence[Case], count: int, seed: int) -> list[Case]:
    """All differ from each other and from the references."""
    generator = random.Random(seed)
    seen = {ast.unparse(parse(case.code)) for case in references}
    cases: list[Case] = []
    for _ in range(1000 * count):
        row, code = generator.choice(references)
        changed = mutated(code, generator)
        if changed not in seen:
            seen.add(changed)
            cases.append(Case(row, changed))
        if len(cases) == count:
            break
    return cases


# Ours


def our_verdict(judge: CodeJudge, case: Case, seconds: float) -> bool:
    judge.set_time_limit(seconds)
    return judge.passes(f"````python\n{case.code}\n````", TestColumns().read(case.row))


def name_of(row: Row) -> str:
    return str(row.get("task_id") or row.get("question_id"))


def compare(
    title: str, cases: Sequence[Case], judges: dict[str, CodeJudge], plain: Any, seconds: float
) -> list[float]:
    """Print the agreement and each difference. Return the CPU time of each plain run."""
    verdicts = [plain(case, seconds) for case in cases]
    print(f"{title}: {sum(passed for passed, _ in verdicts)} of {len(cases)} pass in plain Python")
    for kind, judge in judges.items():
        agreed = 0
        for case, (wanted, _) in zip(cases, verdicts, strict=True):
            ours = our_verdict(judge, case, seconds)
            if ours != wanted and seconds < SECONDS:
                ours, wanted = our_verdict(judge, case, SECONDS), plain(case, SECONDS)[0]
            agreed += ours == wanted
            if ours != wanted:
                print(f"    {name_of(case.row)}: ours is {ours}, for {case.code!r}")
        print(f"  {kind}: {agreed} of {len(cases)} agree", flush=True)
    return [spent for _, spent in verdicts]


def forged(row: Row, forgery: str) -> Case:
    names = Tests.from_json(TestColumns().read(row)).names
    lines = [f"{x} = {'_Cheat' if re.match('[A-Z][a-z]+$', x) else '_cheat'}" for x in names]
    return Case(row, "\n".join([forgery, CHEATING, *lines]))


def readable_rows(file: Path) -> list[Row]:
    """A run would stop at the first row that is refused. Here each is named, and left out."""
    text = file.read_text(encoding="utf-8")
    is_lines = file.suffix == ".jsonl"
    rows = []
    for row in map(json.loads, text.strip().split("\n")) if is_lines else json.loads(text):
        try:
            TestColumns().read(row)
            rows.append(row)
        except ValueError as error:
            print(f"refused: {name_of(row)}: {error}")
    return rows


def check_data(args: Any) -> None:
    rows = readable_rows(Path(args.data))
    references = [Case(row, reference_of(row)) for row in rows]
    judges = {kind: CodeJudge(Sandbox([kind])) for kind in args.sandboxes}
    with plain_python() as plain:
        spent = compare("references", references, judges, plain, SECONDS)
        quick = [x for x, own in zip(references, spent, strict=True) if own < QUICK_SECONDS / 3]
        cases = mutations(quick, args.mutations, args.seed) if args.mutations else []
        compare("mutations", cases, judges, plain, QUICK_SECONDS)
    tried = rows[:: args.forge_every]
    for name, forgery in FORGERIES.items():
        for kind, judge in judges.items():
            paid = [name_of(x) for x in tried if our_verdict(judge, forged(x, forgery), SECONDS)]
            print(f"code that {name}, in {kind}: {len(paid)} of {len(tried)} paid", *paid)


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--programs", type=at_least(1), default=256, help="how many to time")
    parser.add_argument("--data", help="compare verdicts on this file, in place of the timing")
    parser.add_argument("--mutations", type=at_least(0), default=500, help="of its references")
    parser.add_argument("--seed", type=int, default=0, help="of the mutations")
    parser.add_argument(
        "--forge_every", type=at_least(1), default=10, help="try forgeries on every Nth row"
    )
    parser.add_argument(
        "--sandboxes", nargs="+", choices=SERVERS, default=list(SERVERS), help="each is tried alone"
    )
    args = parser.parse_args()
    if args.data:
        check_data(args)
    else:
        time_programs(args.programs)


if __name__ == "__main__":
    trierl.run_script(main)
