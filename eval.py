"""Score checkpoints on held-out rows, or score completions that were made elsewhere.

    python eval.py checkpoints/sft checkpoints/grpo
    python eval.py model.pt --model_name HuggingFaceTB/SmolLM2-135M --data names_split.json
    python eval.py --task name_reversal --completions answers.jsonl --json

Accuracy is greedy. Each later checkpoint is compared with the first, row by row.
"""

import json
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import trierl
from trierl import flags
from trierl.core.run_folder import locate_model, read_origin
from trierl.evaluation.report import format_failures, format_table
from trierl.evaluation.scoring import Item, score_completions, score_policy, summarize_items
from trierl.evaluation.subjects import choose_rows, choose_task, read_completions
from trierl.training.setup import fit_max_new_tokens, policy_from_flags

DEFAULT_TASK = "name_reversal"
Result = tuple[str, dict[str, Any], list[Item]]  # a name, its summary, and its rows' outcomes


def parse_flags() -> Namespace:
    parser = flags.Parser(__doc__)
    add = parser.add_argument
    add("checkpoints", nargs="*", help="run folders, transformers folders, hub ids or raw .pt")
    add("--task", help=f"bundled task or FILE.py (default: the checkpoint's, else {DEFAULT_TASK})")
    add("--split", default="test", choices=["train", "dev", "test", "all"], help="rows to score")
    add("--limit", type=flags.at_least(1), help="score only the first N rows (default: all)")
    add("--num_samples", type=flags.at_least(0), default=4, help="per row, for pass@k; 0 is none")
    add("--temperature", type=flags.positive, default=1.0, help="of those samples")
    add("--seed", type=flags.at_least(0), default=0, help="of those samples")
    add("--completions", help="score this JSONL of the task's fields and `completion`, no model")
    add("--failures", type=flags.at_least(0), default=3, help="wrong answers to show for each")
    add("--items", help="write every row's outcome to this JSONL file")
    add("--overwrite", action="store_true", help="replace the --items file")
    add("--json", action="store_true", help="print one JSON line per checkpoint, and no table")
    flags.add_data(parser)
    flags.add_model(parser, model_name=None)
    args = parser.parse_intermixed_args()
    if bool(args.checkpoints) == bool(args.completions):
        parser.error("give either checkpoints or --completions")
    if args.items and (Path(args.items).is_dir() or not Path(args.items).parent.is_dir()):
        parser.error(f"--items {args.items}: expected a file in a folder that exists")
    if args.items and Path(args.items).exists() and not args.overwrite:
        parser.error(f"--items {args.items} exists: pass --overwrite, or another name")
    return args


def evaluate_checkpoints(args: Namespace) -> Iterator[Result]:
    origins = {name: read_origin(name) for name in args.checkpoints}
    task = choose_task(args.task, origins, DEFAULT_TASK)
    rows = choose_rows(args, task, origins)
    trained_limit = max(origin.max_new_tokens or 0 for origin in origins.values())

    def load(name: str) -> tuple[trierl.Policy, int]:
        policy = policy_from_flags(args, task, name)
        return policy, fit_max_new_tokens(policy, task, rows, args.max_new_tokens, trained_limit)

    for name in args.checkpoints[1:]:  # so that a damaged one is found before the long work
        load(name)
    first = None
    for name in args.checkpoints:
        policy, limit = load(name)
        items = score_policy(
            task, rows, policy, max_new_tokens=limit, num_samples=args.num_samples, seed=args.seed
        )
        del policy  # one model in memory at a time
        about = {"checkpoint": name, "model": locate_model(name), "step": origins[name].step}
        summary = summarize_items(items, baseline=first)
        yield name, {**about, "task": task.name, "split": args.split, **summary}, items
        first = first or items


def evaluate_completions(args: Namespace) -> Iterator[Result]:
    task = choose_task(args.task, {}, DEFAULT_TASK)
    rows, completions = read_completions(args.completions, task)
    items = score_completions(task, rows[: args.limit], completions[: args.limit])
    summary = {**summarize_items(items), "correct": [item.correct for item in items]}
    yield args.completions, {"completions": args.completions, "task": task.name, **summary}, items


def main() -> None:
    args = parse_flags()
    results: list[Result] = []
    evaluate = evaluate_completions if args.completions else evaluate_checkpoints
    for name, summary, items in evaluate(args):
        if args.items:
            with Path(args.items).open("a" if results else "w") as file:
                file.writelines(json.dumps({"checkpoint": name, **asdict(i)}) + "\n" for i in items)
        if args.json:
            print(json.dumps(summary), flush=True)
        results.append((name, summary, items))
    if not args.json:
        for name, _, items in results if args.failures else []:
            print(format_failures(name, items, args.failures), end="\n\n")
        print(format_table([summary for _, summary, _ in results]))


if __name__ == "__main__":
    trierl.run_script(main)
