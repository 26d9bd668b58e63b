"""Settings of eval.py."""

from dataclasses import dataclass
from pathlib import Path

from trierl.config.fields import at_least, flag
from trierl.config.inputs import (
    CustomTaskConfig,
    DataConfig,
    ModelConfig,
    ReflectionConfig,
    RewardConfig,
    SamplingConfig,
    ToolConfig,
)
from trierl.core.errors import UsageError


class DefaultSplit(str):
    """A split that nobody chose."""


@dataclass(frozen=True)
class EvalConfig(
    DataConfig,
    SamplingConfig,
    CustomTaskConfig,
    ToolConfig,
    RewardConfig,
    ReflectionConfig,
    ModelConfig,
):
    """Evaluation"""

    main_flags = (
        *("checkpoints", "task", "data", "reward", "split", "limit", "num_samples"),
        *("max_new_tokens", "ask", "completions", "report", "json"),
    )

    # fmt: off
    checkpoints: list[str] = flag(
        [], "run folders, transformers folders, hub ids or raw .pt files", positional=True,
        options={"nargs": "*"})
    task: str | None = flag(
        None, "a bundled task's name, or FILE.py", unset="the checkpoint's, else name_reversal")
    task_option: list[str] = flag(
        [], "a setting of the task, such as target_word=plot", unset="the checkpoint's",
        options={"action": "append", "nargs": None, "metavar": "NAME=VALUE"})
    ask: str | None = flag(
        None, "answer one question: the task's field, or a JSON object of its fields")
    image: list[str] = flag(
        [], "picture files that --ask is about", unset="none", options={"metavar": "FILE"})
    split: str = flag(
        DefaultSplit("test"), "which split to score; left out, a --data file that no checkpoint "
        "was trained on is scored whole", ["train", "dev", "test", "all"])
    limit: int | None = flag(None, "score only this many rows", at_least(1), unset="all")
    num_samples: int | None = flag(
        None, "samples of each row, for pass@k; 0 scores the greedy answer alone", at_least(0),
        unset="one for each variant of a row, else 4")
    top_k: int = flag(0, "sample each token among the k likeliest; 0 uses all tokens", at_least(0))
    reference: str | None = flag(None, "report the samples' KL from this model")
    completions: str | None = flag(
        None, "score this JSONL file of the task's fields and `completion`, with no model")
    failures: int = flag(3, "wrong answers to show for each checkpoint", at_least(0))
    examples: int | None = flag(
        None, "samples to show, or episodes to replay, for each checkpoint", at_least(0),
        unset="0, or 1 episode")
    items: str | None = flag(None, "write every row's outcome to this JSONL file")
    report: str | None = flag(None, "write scores, learning curves and samples to this HTML file")
    overwrite: bool = flag(
        False, "replace the --items and --report files", options={"action": "store_true"})
    json: bool = flag(
        False, "print a line of JSON for each checkpoint, and no table",
        options={"action": "store_true"})
    # fmt: on

    def validate(self) -> None:
        asks = self.ask is not None
        if bool(self.checkpoints) == bool(self.completions):
            raise UsageError("give either checkpoints or --completions")
        if asks and self.completions:
            raise UsageError("--ask needs a checkpoint, not --completions")
        if self.image and not asks:
            raise UsageError("--image goes with --ask; for the data's, see --image_column")
        if self.reference and (self.completions or asks or self.num_samples == 0):
            raise UsageError(
                "--reference needs samples: drop --completions, --ask or --num_samples 0"
            )
        if self.report and asks:
            raise UsageError("--report needs a split to score, not --ask")
        for name, path in [("--items", self.items), ("--report", self.report)]:
            if path and (Path(path).is_dir() or not Path(path).parent.is_dir()):
                raise UsageError(f"{name} {path}: expected a file in a folder that exists")
            if path and Path(path).exists() and not self.overwrite:
                raise UsageError(f"{name} {path} exists: pass --overwrite, or another name")
