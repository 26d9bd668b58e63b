"""The models that a run saves, each with the record of what it was trained on."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from trierl.config import TrainConfig
from trierl.core import ranks
from trierl.core.run_folder import Origin, read_origin
from trierl.model.policy import Policy
from trierl.model.quantization import is_quantized
from trierl.rollouts.rollout import player_of
from trierl.run import checkpoints, shipping
from trierl.tasks.splits import Splits
from trierl.tasks.task import Task
from trierl.tasks.trained_rows import record_of_training


class ModelSaver:
    def __init__(
        self, config: TrainConfig, task: Task, splits: Splits, policy: Policy, steps_per_epoch: int
    ) -> None:
        self.config, self.task, self.splits, self.policy = config, task, splits, policy
        self.dir = Path(config.output_dir)
        self._steps_per_epoch = steps_per_epoch
        self._earlier_splits = read_origin(policy.loaded_from or "none").split_recipes
        self._trained_questions = record_of_training(task, splits)

    def origin(self, step: int, scores: dict[str, float] | None = None) -> Origin:
        return Origin(
            task=self.task.name,
            data=self.splits.source,
            data_hash=self.splits.hash,
            split_seed=self.config.split_seed,
            max_new_tokens=self.config.max_new_tokens,
            source_limits=getattr(self.config.max_new_tokens, "by_source", None),
            step=step,
            dev_scores=scores,
            eval_data=self.splits.eval_source,
            earlier_splits=self._earlier_splits,
            trained_questions=self._trained_questions,
            date=self.task.date,
            adds_bos=self.task.starts_with_bos,
            spell_answers=self.task.spell_answers,
            tool_limits=player_of(self.task).limits,
            reward_timeout=float(self.task.reward_calls.timeout) or None,
            start_checksum=self.policy.start_checksum,
            model_name=self.config.model_name,
            task_options=dict(self.task.options) or None,
            reflect_model_path=getattr(self.policy.reflect, "source", None),
            load_in_4bit=is_quantized(self.policy.model) or None,
            max_image_tokens=self.config.max_image_tokens,
        )

    def ship(self, name: str, step: int, scores: dict[str, float] | None = None) -> Origin:
        """Save best/ or final/."""
        origin, rows = self.origin(step, scores), self.splits.train
        shipping.ship(self.dir / name, self.policy, origin, self.config, self.task, rows)
        return origin

    def export(self, step: int) -> None:
        """Write the file of --save_path, if there is one."""
        if self.config.save_path:
            epoch = (step - 1) // self._steps_per_epoch
            info = {"epoch": epoch, "step": step, **self.config.as_flags()}
            path = Path(self.config.save_path)
            checkpoints.save_state_dict(path, self.policy, self.origin(step), info)

    def follow_moved_data(self, best: Origin) -> None:
        """eval.py looks for the rows where best/ says that they are."""
        files: dict[str, Any] = {"data": self.splits.source, "eval_data": self.splits.eval_source}
        if ranks.is_main() and replace(best, **files) != best:
            checkpoints.update_origin(self.dir / "best", **files)
