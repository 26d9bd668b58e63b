"""Score checkpoints on held-out rows, or score completions that were made elsewhere.

    python eval.py checkpoints/sft checkpoints/grpo
    python eval.py model.pt --model_name HuggingFaceTB/SmolLM2-135M --data names_split.json
    python eval.py checkpoints/grpo --ask emma
    python eval.py checkpoints/shapes --ask "How many circles?" --image shapes.png
    python eval.py checkpoints/grpo --report report.html
    python eval.py --task name_reversal --completions answers.jsonl --json

Accuracy is greedy. Each later checkpoint is compared with the first, row by row.
Runs that differ only in --seed also get a mean, with an interval that covers seeds.
"""

import json
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import trierl
from trierl import config, ranks
from trierl.evaluation import (
    Result,
    across_seeds,
    ask_policy,
    choose_rows,
    fit_max_new_tokens,
    format_answer,
    format_examples,
    format_failures,
    format_table,
    locate_model,
    name_with_step,
    policy_to_score,
    read_completions,
    read_origin,
    read_question,
    score_completions,
    score_policy,
    summarize_items,
    task_to_score,
    with_its_start,
    write_page,
)

DEFAULT_TASK = "name_reversal"
ANSWER_KEYS = ("prompt", "completion", "correct", "reward", "solution", "messages", "stop_reason")
Config = config.EvalConfig


def parse_flags(argv: list[str] | None = None) -> Config:
    return trierl.parse_config(Config, __doc__, argv)


def describe(checkpoint: str, task: trierl.Task) -> dict[str, Any]:
    model = locate_model(checkpoint)
    step = read_origin(checkpoint).step
    return {"checkpoint": checkpoint, "model": model, "step": step, "task": task.name}


def trained_limit(checkpoint: str, task: trierl.Task) -> int:
    """The --max_new_tokens that it was trained with on this task, or 0."""
    origin = read_origin(checkpoint)
    return (origin.max_new_tokens or 0) if task.is_task_of(origin) else 0


def answer_question(args: Config) -> Iterator[Result]:
    origins = {name: read_origin(name) for name in args.checkpoints}
    task = task_to_score(args, origins, DEFAULT_TASK)
    row = read_question(args.ask or "", task, args.image)
    for name in origins:
        policy = policy_to_score(args, task, name)
        floor = trained_limit(name, task)
        limit = fit_max_new_tokens(policy, task, [row], args.max_new_tokens, floor)
        item = ask_policy(task, row, policy, limit)
        del policy  # one model in memory at a time
        answer = {key: getattr(item, key) for key in ANSWER_KEYS if hasattr(item, key)}
        yield name, {**describe(name, task), **answer}, [item]


def evaluate_checkpoints(args: Config) -> Iterator[Result]:
    origins = {name: read_origin(name) for name in args.checkpoints}
    task = task_to_score(args, origins, DEFAULT_TASK)
    rows = choose_rows(args, task, origins)
    num_samples = args.num_samples
    if num_samples is None:
        num_samples = max(len(task.variants_of(row)) for row in rows) if task.variants else 4
    scorer = replace(args, sampler="builtin", sampler_gpus=1)  # a reference does not sample
    reference = policy_to_score(scorer, task, args.reference) if args.reference else None
    floor = max(trained_limit(name, task) for name in origins)  # all checkpoints get the same limit

    def load(name: str) -> tuple[trierl.Policy, int]:
        policy = policy_to_score(args, task, name)
        if reference and reference.tokenizer.get_vocab() != policy.tokenizer.get_vocab():
            raise trierl.UserError(f"--reference {args.reference} has other tokens than {name}")
        return policy, fit_max_new_tokens(policy, task, rows, args.max_new_tokens, floor)

    names = args.checkpoints
    if args.report and not args.json:
        names = with_its_start(names)
    for name in names[1:]:  # so that a damaged checkpoint is found before any is scored
        load(name)
    results: list[Result] = []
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
            top_p=args.top_p,
            reference=reference,
        )
        del policy  # one model in memory at a time
        summary = {**describe(name, task), "split": rows.split}
        if rows.seen_left_out:
            summary["seen_rows_left_out"] = rows.seen_left_out
        summary |= summarize_items(items, baseline=results[0][2] if results else None)
        results.append((name, summary, items))
        seed_groups = across_seeds(results) if len(results) == len(names) else []
        if seed_groups:  # only the last checkpoint's summary has them
            summary["across_seeds"] = seed_groups
        yield results[-1]


def evaluate_completions(args: Config) -> Iterator[Result]:
    task = task_to_score(args, {}, DEFAULT_TASK)
    rows, completions = read_completions(args.completions or "", task)
    items = score_completions(task, rows[: args.limit], completions[: args.limit])
    summary = {"completions": args.completions, "task": task.name, **summarize_items(items)}
    summary["correct"] = [item.correct for item in items]
    yield str(args.completions), summary, items


def print_results(args: Config, results: list[Result]) -> None:
    results = [(name_with_step(name, summary), summary, items) for name, summary, items in results]
    if args.ask is not None:
        print("\n".join(format_answer(name, items[0]) for name, _, items in results))
        return
    for name, summary, items in results:
        examples = args.examples
        if examples is None:
            examples = 1 if "return" in summary else 0  # an environment gets one replay
        if args.failures:
            print(format_failures(name, items, args.failures), end="\n\n")
        if examples:
            print(format_examples(name, items, examples), end="\n\n")
    print(format_table([summary for _, summary, _ in results]))


def evaluate(args: Config) -> Iterator[Result]:
    """Each checkpoint's name, figures and items. It also writes --items and --report."""
    results: list[Result] = []
    if args.ask is not None:
        scored = answer_question(args)
    elif args.completions:
        scored = evaluate_completions(args)
    else:
        scored = evaluate_checkpoints(args)
    for name, summary, items in scored:
        if args.items and ranks.is_main():
            with Path(args.items).open("a" if results else "w") as file:
                for item in items:
                    print(json.dumps({"checkpoint": name, **asdict(item)}), file=file)
        results.append((name, summary, items))
        yield results[-1]
    if args.report and ranks.is_main():
        write_page(Path(args.report), results)
        trierl.note(f"wrote {args.report}")


def main(args: Config | None = None) -> None:
    args = args or parse_flags()
    if args.json:
        stdout = sys.stdout
        with redirect_stdout(sys.stderr):  # a reward's prints must not spoil the JSON
            for _, summary, _ in evaluate(args):
                print(json.dumps(summary), file=stdout, flush=True)
    else:
        print_results(args, list(evaluate(args)))


if __name__ == "__main__":
    trierl.run_script(main)
