"""Score checkpoints on held-out rows, or score completions that were made elsewhere.

    python eval.py checkpoints/sft checkpoints/grpo
    python eval.py model.pt --model_name HuggingFaceTB/SmolLM2-135M --data names_split.json
    python eval.py checkpoints/grpo --ask emma
    python eval.py checkpoints/grpo --report report.html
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
from trierl import flags, ranks
from trierl.core.run_folder import locate_model, read_origin
from trierl.data.options import apply_options
from trierl.evaluation.page import Result, write_page
from trierl.evaluation.report import format_answer, format_examples, format_failures, format_table
from trierl.evaluation.scoring import ask_policy, score_completions, score_policy, summarize_items
from trierl.evaluation.subjects import (
    choose_rows,
    choose_task,
    read_completions,
    read_question,
    with_its_start,
)
from trierl.training.setup import fit_max_new_tokens, policy_from_flags

DEFAULT_TASK = "name_reversal"
OPTION_HELP = "a setting of the task, such as target_word=plot (default: the checkpoint's)"
SAMPLES_HELP = "per row, for pass@k; 0 is none (default: one of each variant of a row, else 4)"
EXAMPLES_HELP = "samples to show, or episodes to replay, for each (default: 0, or 1 episode)"
ANSWER_KEYS = ("prompt", "completion", "correct", "reward", "solution")


def parse_flags() -> Namespace:
    parser = flags.Parser(__doc__)
    add = parser.add_argument
    add("checkpoints", nargs="*", help="run folders, transformers folders, hub ids or raw .pt")
    add("--task", help=f"bundled task or FILE.py (default: the checkpoint's, else {DEFAULT_TASK})")
    add("--task_option", action="append", default=[], metavar="NAME=VALUE", help=OPTION_HELP)
    add("--ask", help="one question, in quotes: the task's field, or a JSON object of its fields")
    add("--split", default="test", choices=["train", "dev", "test", "all"], help="rows to score")
    add("--limit", type=flags.at_least(1), help="score only the first N rows (default: all)")
    add("--num_samples", type=flags.at_least(0), help=SAMPLES_HELP)
    add("--temperature", type=flags.positive, default=1.0, help="of those samples")
    add("--top_k", type=flags.at_least(0), default=0, help="of those samples; 0 is all tokens")
    add("--seed", type=flags.at_least(0), default=0, help="of those samples")
    add("--reference", help="report those samples' KL from this model")
    add("--completions", help="score this JSONL of the task's fields and `completion`, no model")
    add("--failures", type=flags.at_least(0), default=3, help="wrong answers to show for each")
    add("--examples", type=flags.at_least(0), help=EXAMPLES_HELP)
    add(
        "--reflect_model_path",
        help="in an environment (default: each checkpoint's own; '' is none)",
    )
    add("--items", help="write every row's outcome to this JSONL file")
    add("--report", help="write scores, learning curves and samples to this HTML file")
    add("--overwrite", action="store_true", help="replace the --items and --report files")
    add("--json", action="store_true", help="print one JSON line per checkpoint, and no table")
    flags.add_data(parser)
    flags.add_custom_task(parser)
    flags.add_reward_calls(parser)
    flags.add_model(parser, model_name=None)
    args = parser.parse_intermixed_args()
    if bool(args.checkpoints) == bool(args.completions):
        parser.error("give either checkpoints or --completions")
    if args.ask is not None and args.completions:
        parser.error("--ask needs a checkpoint, not --completions")
    if args.reference and (args.completions or args.ask is not None or args.num_samples == 0):
        parser.error("--reference needs samples: drop --completions, --ask or --num_samples 0")
    if args.report and args.ask is not None:
        parser.error("--report needs a split to score, not --ask")
    for flag, path in [("--items", args.items), ("--report", args.report)]:
        if path and (Path(path).is_dir() or not Path(path).parent.is_dir()):
            parser.error(f"{flag} {path}: expected a file in a folder that exists")
        if path and Path(path).exists() and not args.overwrite:
            parser.error(f"{flag} {path} exists: pass --overwrite, or another name")
    return args


def describe(checkpoint: str, task: trierl.Task) -> dict[str, Any]:
    model, step = locate_model(checkpoint), read_origin(checkpoint).step
    return {"checkpoint": checkpoint, "model": model, "step": step, "task": task.name}


def answer_question(args: Namespace) -> Iterator[Result]:
    origins = {name: read_origin(name) for name in args.checkpoints}
    task = apply_options(choose_task(args.task, origins, DEFAULT_TASK), args, origins)
    row = read_question(args.ask, task)
    for name, origin in origins.items():
        policy = policy_from_flags(args, task, name)
        floor = origin.max_new_tokens or 0
        limit = fit_max_new_tokens(policy, task, [row], args.max_new_tokens, floor)
        item = ask_policy(task, row, policy, limit)
        del policy  # one model in memory at a time
        answer = {key: getattr(item, key) for key in ANSWER_KEYS}
        yield name, {**describe(name, task), **answer}, [item]


def evaluate_checkpoints(args: Namespace) -> Iterator[Result]:
    origins = {name: read_origin(name) for name in args.checkpoints}
    task = apply_options(choose_task(args.task, origins, DEFAULT_TASK), args, origins)
    rows, num_samples = choose_rows(args, task, origins), args.num_samples
    if num_samples is None:
        num_samples = max(len(task.variants_of(row)) for row in rows) if task.variants else 4
    reference = policy_from_flags(args, task, args.reference) if args.reference else None
    trained_limit = max(origin.max_new_tokens or 0 for origin in origins.values())

    def load(name: str) -> tuple[trierl.Policy, int]:
        policy = policy_from_flags(args, task, name)
        if reference and reference.tokenizer.get_vocab() != policy.tokenizer.get_vocab():
            raise trierl.UserError(f"--reference {args.reference} has other tokens than {name}")
        return policy, fit_max_new_tokens(policy, task, rows, args.max_new_tokens, trained_limit)

    names = with_its_start(args.checkpoints) if args.report and not args.json else args.checkpoints
    for name in names[1:]:  # so that a damaged one is found before the long work
        load(name)
    first = None
    for name in names:
        policy, limit = load(name)
        items = score_policy(
            task,
            rows,
            policy,
            max_new_tokens=limit,
            num_samples=num_samples,
            seed=args.seed,
            top_k=args.top_k,
            reference=reference,
        )
        del policy  # one model in memory at a time
        summary = summarize_items(items, baseline=first)
        yield name, {**describe(name, task), "split": args.split, **summary}, items
        first = first or items


def evaluate_completions(args: Namespace) -> Iterator[Result]:
    task = apply_options(choose_task(args.task, {}, DEFAULT_TASK), args, {})
    rows, completions = read_completions(args.completions, task)
    items = score_completions(task, rows[: args.limit], completions[: args.limit])
    summary = {**summarize_items(items), "correct": [item.correct for item in items]}
    yield args.completions, {"completions": args.completions, "task": task.name, **summary}, items


def print_results(args: Namespace, results: list[Result]) -> None:
    if args.ask is not None:
        print("\n".join(format_answer(name, items[0]) for name, _, items in results))
        return
    for name, summary, items in results:
        examples = int("return" in summary) if args.examples is None else args.examples
        if args.failures:
            print(format_failures(name, items, args.failures), end="\n\n")
        if examples:
            print(format_examples(name, items, examples), end="\n\n")
    print(format_table([summary for _, summary, _ in results]))


def main() -> None:
    args = parse_flags()
    results: list[Result] = []
    evaluate = evaluate_completions if args.completions else evaluate_checkpoints
    evaluate = evaluate if args.ask is None else answer_question
    for name, summary, items in evaluate(args):
        if args.items and ranks.is_main():
            with Path(args.items).open("a" if results else "w") as file:
                file.writelines(json.dumps({"checkpoint": name, **asdict(i)}) + "\n" for i in items)
        if args.json:
            print(json.dumps(summary), flush=True)
        results.append((name, summary, items))
    if not args.json:
        print_results(args, results)
    if args.report and ranks.is_main():
        write_page(Path(args.report), results)
        trierl.note(f"wrote {args.report}")


if __name__ == "__main__":
    trierl.run_script(main)
