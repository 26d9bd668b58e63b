"""The score that a finished run ends with: its start and its best model, on the test rows."""

from argparse import Namespace
from pathlib import Path

from trierl.core.errors import note, on_main
from trierl.core.run_folder import locate_model
from trierl.data.splits import Splits
from trierl.data.tasks import Task
from trierl.evaluation.report import format_table
from trierl.evaluation.scoring import score_policy, summarize_items
from trierl.training.checkpoints import write_record
from trierl.training.policies import policy_from_flags, starting_model


def report_before_after(args: Namespace, task: Task, splits: Splits) -> None:
    """Print the table, and save it as result.json."""
    if not (rows := splits.test[: args.test_limit]):
        note("no test rows, so no before/after score")
        return
    results, before = {}, None
    for name, source in [("before", starting_model(args)), ("after", args.output_dir)]:
        policy = policy_from_flags(args, task, source)
        items = score_policy(task, rows, policy, max_new_tokens=args.max_new_tokens)
        del policy  # one model in memory at a time
        about = {"checkpoint": name, "model": locate_model(source), "split": "test"}
        results[name], before = {**about, **summarize_items(items, baseline=before)}, items
    on_main(lambda: write_record(Path(args.output_dir) / "result.json", results))
    print(format_table(list(results.values())))
