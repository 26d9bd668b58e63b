"""How often the built-in rewards agree with the field's own graders.

python benchmarks/graders.py --gsm8k example_model_solutions.jsonl
python benchmarks/graders.py --json_suite JSON-Schema-Test-Suite/tests

The first file is in openai/grade-school-math, and the folder in json-schema-org's repository.
"""

import json
import sys
from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs from a plain clone too

import trierl
from trierl.cli.parser import Parser
from trierl.rewards.json_schema import declined_because

# The suite's older folders leave out $schema, and expect the reader to know the draft.
DRAFTS = {
    "draft4": "http://json-schema.org/draft-04/schema#",
    "draft6": "http://json-schema.org/draft-06/schema#",
    "draft7": "http://json-schema.org/draft-07/schema#",
    "draft2019-09": "https://json-schema.org/draft/2019-09/schema",
    "draft2020-12": "https://json-schema.org/draft/2020-12/schema",
}


def parse_flags() -> Namespace:
    parser = Parser(__doc__)
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's file of graded solutions")
    parser.add_argument("--json_suite", type=Path, help="the suite's folder `tests`")
    parser.add_argument("--reward", choices=["number", "math"], default="number", help="for GSM8K")
    parser.add_argument("--show", action="store_true", help="print each case that differs")
    return parser.parse_args()


def grade_gsm8k(path: Path, reward: str, show: bool) -> Counter[str]:
    """Each solution whole, and without its last line, "A: 18". Problems are numbered from 0."""
    task = trierl.custom_task(reward=[reward])
    counts: Counter[str] = Counter()
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines()):
        problem = json.loads(line)
        answer = problem["ground_truth"].rpartition("A: ")[2]
        row = {"question": problem["question"], "answer": answer}
        half = "odd" if number % 2 else "even"
        for graded in (x for x in problem.values() if isinstance(x, dict)):
            whole = graded["solution"]
            grade = "right" if graded["is_correct"] else "wrong"
            for form, text in [("whole", whole), ("cut", whole.rpartition("\nA:")[0] or whole)]:
                is_paid = bool(task.reward(row, text))
                counts[f"{form}, {half}: {grade} and {'paid' if is_paid else 'refused'}"] += 1
                if show and is_paid != graded["is_correct"]:
                    print(f"{number} {form} {grade}, answer {answer}: {text[-200:]!r}")
    return counts


def json_outcome(task: trierl.Task, schema: Any, case: dict[str, Any], file: str) -> str:
    row = {"prompt": "Write some JSON.", "schema": json.dumps(schema)}
    try:
        is_paid = bool(task.reward(row, json.dumps(case["data"])))
    except trierl.UserError as error:
        if "nothing is fetched" in str(error) and "localhost:1234" in row["schema"]:
            return "left out: it needs a remote file"
        if isinstance(schema, bool) or "would accept anything" in str(error):
            return "row refused: the schema is true or false, or has no keyword that checks"
        return "DIFFERS: the schema is refused"
    if is_paid == case["valid"]:
        return "agrees"
    if is_paid:
        return "DIFFERS: an invalid value is paid"
    reason = declined_because(case["data"], row["schema"])
    if file == "format.json" and not reason:
        reason = "it breaks its `format`, which the draft only notes"
    return f"valid, and declined: {reason}" if reason else "DIFFERS: a valid value is refused"


def grade_json_suite(folder: Path, show: bool) -> Counter[str]:
    """The required cases, which are those outside `optional`."""
    task = trierl.custom_task(reward=["json_schema"])
    counts: Counter[str] = Counter()
    for draft, address in DRAFTS.items():
        for path in sorted((folder / draft).glob("*.json")):
            for group in json.loads(path.read_text(encoding="utf-8")):
                schema = group["schema"]
                if isinstance(schema, dict):
                    schema = {"$schema": address, **schema}
                for case in group["tests"]:
                    outcome = json_outcome(task, schema, case, path.name)
                    counts[outcome] += 1
                    if show and outcome != "agrees":
                        names = f"{group['description']}: {case['description']}"
                        print(f"{outcome} | {draft}/{path.name} | {names}")
    return counts


def main() -> None:
    args = parse_flags()
    if not args.gsm8k and not args.json_suite:
        raise trierl.UserError("give --gsm8k or --json_suite")
    counts: Counter[str] = Counter()
    if args.gsm8k:
        counts += grade_gsm8k(args.gsm8k, args.reward, args.show)
    if args.json_suite:
        counts += grade_json_suite(args.json_suite, args.show)
    for outcome, count in sorted(counts.items()):
        print(f"{count:6,}  {outcome}")


if __name__ == "__main__":
    trierl.run_script(main)
