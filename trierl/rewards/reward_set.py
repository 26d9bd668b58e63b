"""A task's rewards: each is adapted once into a `Reward`, and their values are summed."""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

import torch

from trierl.calls.batch import IN_TURN, Calls
from trierl.calls.code_files import CodeFiles, spec_file, spec_module
from trierl.core import in_memory
from trierl.core.batch import Sample
from trierl.core.errors import UserError, warn
from trierl.data.files import Row
from trierl.data.shapes import Shape
from trierl.rewards.adapter import BuiltInReward, Request, Reward, Verdicts
from trierl.rewards.built_in import NAMES, built_in, suggest_reward
from trierl.rewards.scores import Scores, judges_among
from trierl.rewards.trl_adapter import TRLReward, parameters_of, takes_any_keyword


def answer_rules(specs: Sequence[str], reward_column: str = "") -> dict[str, Any]:
    """The fields of `Shape` that make every row one that these rewards can judge."""
    rules = {spec: rule for spec in specs if (rule := built_in(spec))}
    rewards = {spec: rule for spec, rule in rules.items() if rule.needs_answer}
    criteria = [rule.criterion.at(reward_column) for rule in rules.values() if rule.criterion]
    if reward_column and not criteria:
        raise UserError("--reward_column is for --reward tests or json_schema: drop it with ''")

    def check_answer(answer: str) -> None:
        for spec, reward in rewards.items():
            if not reward.can_judge(answer):
                advice = "math" if spec == "number" else suggest_reward([answer])
                raise ValueError(
                    f"--reward {spec} cannot judge the answer {answer!r:.60}: mend the row, or "
                    f"use --reward {advice}"
                )

    return {"needs_answer": bool(rewards), "check_answer": check_answer, "criteria": criteria}


class RewardSet:
    """A weighted sum of rewards. The first of its `judges` to give a value says what is right.

    A sample is unscored, and its sum is NaN, if no judge gave a value or any reward has failed.
    """

    is_default = False  # nobody has named these rewards

    def __init__(
        self,
        specs: Sequence[str],  # as --reward takes them
        weights: Sequence[float],
        shape: Shape | None,
        *,
        as_chat: str = "auto",
        files: CodeFiles | None = None,
    ) -> None:
        if weights and len(weights) != len(specs):
            raise UserError(f"--reward_weights has {len(weights)} numbers for {len(specs)} rewards")
        self.specs, self.shape, self._as_chat = list(specs), shape, as_chat
        if as_chat == "auto" and any(spec.startswith("trl.") for spec in specs):
            self._as_chat = "chat"  # TRL's own rewards take nothing else
        self.progress = 0, 0  # the steps finished and in all, for functions that follow them
        self._prompt: Callable[[Row], str] = shape.prompt if shape else str
        self.rewards: list[Reward] = []
        files = files or CodeFiles()
        for index, spec in enumerate(specs):
            reward = self._load(spec, files)
            reward.weight = weights[index] if weights else 1.0
            if reward.name in self.names:
                reward.name += f"_{index + 1}"
            self.rewards.append(reward)

    @classmethod
    def of(cls, function: Callable[..., Any], prompt: Callable[[Row], str]) -> "RewardSet":
        """A task's own reward, and the function that makes its prompts."""
        rewards = cls([], [], None)
        rewards._prompt = prompt
        return rewards.add({"reward": function})

    def add(
        self,
        functions: Mapping[str, Callable[..., Any]],
        applies_to: Callable[[Row], bool] | None = None,
    ) -> "RewardSet":
        """More rewards, each with a weight of 1. With `applies_to`, they see only those rows."""
        for name, function in functions.items():
            reward = self._adapt(f"{name}_2" if name in self.names else name, function)
            reward.applies_to = applies_to
            self.rewards.append(reward)
        return self

    @property
    def names(self) -> list[str]:
        return [reward.name for reward in self.rewards]

    @property
    def main_spec(self) -> str | None:
        """The first --reward that says whether an answer is right."""
        judges = judges_among(self.names)
        named = zip(self.specs, self.names, strict=False)
        return next((spec for spec, name in named if name in judges), None)

    @property
    def pays_bare_answers_only(self) -> bool:
        """If so, room for more than reasoning and the answer earns nothing."""
        return self.specs == ["exact"]

    def close(self) -> None:
        """End the processes that the rewards keep. They start again if they are needed."""
        for reward in self.rewards:
            reward.close()

    def __call__(self, row: Row, completion: str) -> float:
        return self.assess([row], [completion], 1.0).rewards.item()

    def assess(
        self,
        rows: Sequence[Row],
        completions: Sequence[Sample | str],
        correct_reward: float,
        calls: Calls = IN_TURN,
    ) -> Scores:
        """Flat scores, where `rows` has each completion's own row."""
        request = Request(rows, completions, self.progress)
        verdicts = [reward.score(request, calls) for reward in self.rewards]
        # Both are [rewards, completions].
        parts = torch.tensor([x.values for x in verdicts], dtype=torch.float64)
        is_stopped = torch.tensor([x.is_stopped for x in verdicts], dtype=torch.bool)
        is_given = parts.isfinite()
        weights = parts.new_tensor([reward.weight for reward in self.rewards])
        judges = judges_among(self.names)
        is_judge = torch.tensor([name in judges for name in self.names])[:, None]
        is_judged = is_given & is_judge
        # With None, a sample must not escape a penalty, or the judge that its row's others get.
        is_penalty = (weights < 0)[:, None] | _anywhere_in_row(rows, parts * weights[:, None] < 0)
        could_judge = _anywhere_in_row(rows, is_judged)
        is_first_judge = could_judge & (could_judge.cumsum(0) == 1)
        has_failed = is_stopped | (~is_given & (is_penalty | is_first_judge))
        is_scored = is_judged.any(0) & ~has_failed.any(0)
        total = torch.where(is_scored, (parts * weights[:, None]).nansum(0), math.nan)
        first = parts.gather(0, is_judged.byte().argmax(0, keepdim=True))[0]
        return Scores(
            rewards=total,
            correct=is_scored & (first >= correct_reward),
            metrics=self._metrics(verdicts, parts),
            extras={name: column for x in verdicts for name, column in x.extras.items()},
            parts=[dict(zip(self.names, own, strict=True)) for own in parts.T.tolist()],
        )

    def _metrics(self, verdicts: list[Verdicts], parts: torch.Tensor) -> dict[str, float]:
        logged: dict[str, list[float]] = {}
        for name, values in (pair for x in verdicts for pair in x.logged.items()):
            logged.setdefault(name, []).extend(values)
        metrics = {f"logged/{name}": fmean(values) for name, values in logged.items()}
        is_only_own = self.names == ["reward"] and not self.specs  # which is train/reward
        for name, own, part in zip(self.names, verdicts, parts, strict=True):
            if not is_only_own and part.isfinite().any():
                metrics[f"reward/{name}"] = part.nanmean().item()
            if any(own.is_stopped):
                metrics[f"failed_share/{name}"] = fmean(own.is_stopped)
        return metrics

    def _load(self, spec: str, files: CodeFiles) -> Reward:
        is_function = spec_file(spec) or spec_module(spec) or spec.startswith(in_memory.PREFIX)
        name = spec.rpartition(":")[2] if is_function else spec.partition(":")[0]
        if (rule := built_in(spec)) and self.shape:
            if rule.criterion:
                rule = rule._replace(criterion=rule.criterion.at(self.shape.reward_column))
            return BuiltInReward.of(name, rule, self.shape)
        function = files.load(spec, "reward", f"{NAMES}, ")
        parameters = list(parameters_of(function))
        if parameters and parameters[0] in ("completion", "response", "text"):
            raise UserError(
                f"--reward {spec}: write it as f(row, completion), or with lists as "
                "f(completions, answer, **kwargs)"
            )
        if parameters[:2] == ["prompt", "completion"]:
            warn(
                f"--reward {spec}: its first argument is the whole row, a dict, and not the prompt"
            )
        return self._adapt(name, function)

    def _adapt(self, name: str, function: Callable[..., Any]) -> Reward:
        if not self._takes_lists(function):
            return Reward(name=name, function=function)
        return TRLReward(
            name=name,
            function=function,
            prompt=self._prompt,
            shape=self.shape,
            as_chat=self._as_chat,
        )

    def _takes_lists(self, function: Callable[..., Any]) -> bool:
        """Is it TRL's kind, which gets all the completions at once, by keyword?"""
        parameters = parameters_of(function)
        first, lists = next(iter(parameters), ""), {"completions", "completion_ids"}
        if not self.specs:  # a task's own takes (row, completion), under any names
            return first in {"prompts", *lists} and not lists.isdisjoint(parameters)
        is_per_row = list(parameters)[:2] == ["row", "completion"]
        takes_lists = takes_any_keyword(parameters) or not lists.isdisjoint(parameters)
        return takes_lists and not is_per_row


def _anywhere_in_row(rows: Sequence[Row], holds: torch.Tensor) -> torch.Tensor:
    """[rewards, completions]: does it hold for any completion of the same row?"""
    numbers: dict[int, int] = {}
    groups = torch.tensor([numbers.setdefault(id(row), len(numbers)) for row in rows])
    counts = torch.zeros(len(holds), len(numbers)).index_add(1, groups, holds.float())
    return counts[:, groups] > 0
