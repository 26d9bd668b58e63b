"""Score checkpoints on held-out rows, or score completions that were made elsewhere.

    python eval.py checkpoints/sft checkpoints/grpo
    python eval.py model.pt --model_name HuggingFaceTB/SmolLM2-135M --data names_split.json
    python eval.py checkpoints/grpo --ask emma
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
from trierl.core.run_folder import locate_model, read_origin
from trierl.evaluation import subjects
from trierl.evaluation.items import Result
from trierl.evaluation.page import write_page
from trierl.evaluation.report import format_answer, format_examples, format_failures, format_table
from trierl.evaluation.scoring import ask_policy, score_completions, score_policy, summarize_items
from trierl.evaluation.seeds import across_seeds
from trierl.run.policies import policy_to_score
from trierl.run.setup import fit_max_new_tokens

DEFAULT_TASK = "name_reversal"
ANSWER_KEYS = ("prompt", "completion", "correct", "reward", "solution", "messages", "stop_reason")
Config = config.EvalConfig


def parse_flags(argv: list[str] | None = None) -> Config:
    return trierl.parse_config(Config, __doc__, argv)


def describe(checkpoint: str, task: trierl.Task) -> dict[str, Any]:
    model, step = locate_model(checkpoint), read_origin(checkpoint).step
    return {"checkpoint": checkpoint, "model": model, "step": step, "task": task.name}


def answer_question(args: Config) -> Iterator[Result]:
    origins = {name: read_origin(name) for name in args.checkpoints}
    task = subjects.task_to_score(args, origins, DEFAULT_TASK)
    row = subjects.read_question(args.ask or "", task)
    for name, origin in origins.items():
        policy = policy_to_score(args, task, name)
        floor = (origin.max_new_tokens or 0) * (origin.task == task.name)
        limit = fit_max_new_tokens(policy, task, [row], args.max_new_tokens, floor)
        item = ask_policy(task, row, policy, limit)
        del policy  # one model in memory at a time
        answer = {key: getattr(item, key) for key in ANSWER_KEYS if hasattr(item, key)}
        yield name, {**describe(name, task), **answer}, [item]


def evaluate_checkpoints(args: Config) -> Iterator[Result]:
    origins = {name: read_origin(name) for name in args.checkpoints}
    task = subjects.task_to_score(args, origins, DEFAULT_TASK)
    rows, num_samples = subjects.choose_rows(args, task, origins), args.num_samples
    if num_samples is None:
        num_samples = max(len(task.variants_of(row)) for row in rows) if task.variants else 4
    scorer = replace(args, sampler="builtin", sampler_gpus=1)  # a reference does not sample
    reference = policy_to_score(scorer, task, args.reference) if args.reference else None
    trained_limit = max((x.max_new_tokens or 0) * (x.task == task.name) for x in origins.values())

    def load(name: str) -> tuple[trierl.Policy, int]:
        policy = policy_to_score(args, task, name)
        if reference and reference.tokenizer.get_vocab() != policy.tokenizer.get_vocab():
            raise trierl.UserError(f"--reference {args.reference} has other tokens than {name}")
        return policy, fit_max_new_tokens(policy, task, rows, args.max_new_tokens, trained_limit)

    names = (
        subjects.with_its_start(args.checkpoints)
        if args.report and not args.json
        else args.checkpoints
    )
    for name in names[1:]:  # so that a damaged one is found before the long work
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
        summary = {**describe(name, task), "split": args.split}
        summary |= summarize_items(items, baseline=results[0][2] if results else None)
        results.append((name, summary, items))
        if len(results) == len(names) and (groups := across_seeds(results)):
            summary["across_seeds"] = groups
        yield results[-1]


def evaluate_completions(args: Config) -> Iterator[Result]:
    task = subjects.task_to_score(args, {}, DEFAULT_TASK)
    rows, completions = subjects.read_completions(args.completions or "", task)
    items = score_completions(task, rows[: args.limit], completions[: args.limit])
    summary = {**summarize_items(items), "correct": [item.correct for item in items]}
    yield (
        str(args.completions),
        {"completions": args.completions, "task": task.name, **summary},
        items,
    )


def print_results(args: Config, results: list[Result]) -> None:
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


def evaluate(args: Config) -> Iterator[Result]:
    """Each checkpoint's name, figures and items. It also writes --items and --report."""
    results: list[Result] = []
    score = evaluate_completions if args.completions else evaluate_checkpoints
    for name, summary, items in (score if args.ask is None else answer_question)(args):
        if args.items and ranks.is_main():
            with Path(args.items).open("a" if results else "w") as file:
                file.writelines(json.dumps({"checkpoint": name, **asdict(i)}) + "\n" for i in items)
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
