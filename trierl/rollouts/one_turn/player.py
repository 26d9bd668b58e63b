"""The player of tasks in which a prompt gets one completion."""

from collections.abc import Sequence
from itertools import chain, cycle, islice
from statistics import fmean
from typing import Any

import numpy as np

from trierl.core.batch import Sample
from trierl.core.curriculum import Stages
from trierl.core.errors import UserError, warn
from trierl.core.trajectory import Trajectories
from trierl.data.files import Row
from trierl.model.policy import Policy
from trierl.model.rollout import measure_rollout
from trierl.model.sampling import sample
from trierl.rewards.scores import Scores, texts_of
from trierl.rollouts.items import Item, none_if_nan
from trierl.rollouts.one_turn.row_checks import check_sft_rows
from trierl.rollouts.one_turn.solutions import written_solutions
from trierl.rollouts.one_turn.token_counts import answer_lengths, prompt_lengths
from trierl.rollouts.player import Log, Player, Record, RolloutOptions
from trierl.tasks.task import Task


class OneTurnPlayer(Player):
    scores_while_playing = False
    can_measure_limit = True
    can_spell = True

    def play(
        self,
        policy: Policy,
        rows: Sequence[Row],
        prompts: Sequence[str],
        options: RolloutOptions,
        stage: Stages = -1,
    ) -> Trajectories:
        return Trajectories.of_one_turn(rows, prompts, sample(policy, prompts, **vars(options)))

    def roll_out(
        self, policy: Policy, rows: Sequence[Row], options: RolloutOptions, stage: Stages = -1
    ) -> Trajectories:
        trajectories = super().roll_out(policy, rows, options)
        add_scores(trajectories, self.task.assess(rows, trajectories.samples))
        return trajectories

    def demonstrate(
        self, policy: Policy, rows: Sequence[Row], rng: np.random.Generator, max_new_tokens: int
    ) -> list[Sample]:
        return written_solutions(policy, self.task, rows, rng)

    def check_demonstrations(self, policy: Policy, rows: Sequence[Row], limit: int) -> None:
        check_sft_rows(policy, self.task, rows)

    def fit_lengths(
        self, policy: Policy, rows: list[Row], requested: int | None
    ) -> tuple[int, int]:
        """Unless one was requested, the limit is raised to fit the longest solution."""
        task = self.task
        limit, prompts = int(requested or task.max_new_tokens), task.prompts(rows)
        longest_prompt = max([1, *prompt_lengths(policy, prompts, limit)])
        solved = range(0, len(rows), max(1, len(rows) // 50) if task.slow_solution else 1)
        answers = {i: max(found, key=len) for i in solved if (found := task.right_answers(rows[i]))}
        asked = [prompts[i] for i in answers]
        lengths = answer_lengths(policy, asked, list(answers.values()), task.spell_answers)
        if requested and (too_long := sum(length - 1 > limit for length in lengths)):
            warn(f"--max_new_tokens {limit} cuts off {too_long} of {len(solved)} right answers")
        if not requested and lengths:
            limit, context = max(limit, *lengths), policy.context_length
            if context and longest_prompt + limit > context:
                row = rows[list(answers)[lengths.index(max(lengths))]]
                raise UserError(
                    f"the answer of the row {row!r:.150} is {limit:,} tokens, too long for the "
                    f"model's context of {context} after the longest prompt: remove the row, or "
                    "pass --max_new_tokens"
                )
        return longest_prompt, limit

    def to_records(self, trajectories: Trajectories) -> list[Record]:
        """Just the samples, as the rest can be made again."""
        return [sample.to_record() for sample in trajectories.samples]

    def from_records(self, rows: Sequence[Row], records: list[Record]) -> Trajectories:
        samples = [Sample.from_record(record) for record in records]
        return Trajectories.of_one_turn(rows, self.prompts(rows), samples)

    def log(self, log: Log, trajectories: Trajectories) -> None:
        log.log_completions(trajectories)

    def evaluate(
        self,
        policy: Policy,
        rows: Sequence[Row],
        options: RolloutOptions,
        reference: Policy | None = None,
    ) -> list[Item]:
        """A row's samples take its variants in turn."""
        task, limit = self.task, options.max_new_tokens

        def complete(asked: Sequence[Row], **how: Any) -> list[Sample]:
            return sample(policy, task.prompts(asked), max_new_tokens=limit, **how)

        def are_correct(asked: Sequence[Row], answers: list[Sample]) -> list[bool]:
            return task.assess(asked, answers).correct[:, 0].tolist()

        greedy = complete(rows, greedy=True, progress="greedy")
        items = judge(task, rows, greedy)
        for item, answer in zip(items, greedy, strict=True):
            item.truncated = answer.stop_reason == "length"
        variants = [task.variants_of(row) for row in rows]
        if task.variants is not None:
            asked = list(chain.from_iterable(variants))
            verdicts = iter(are_correct(asked, complete(asked, greedy=True, progress="variants")))
            for item, ways in zip(items, variants, strict=True):
                item.variant_accuracy = fmean(islice(verdicts, len(ways)))
        if size := options.samples_per_prompt:
            asked = [row for ways in variants for row in islice(cycle(ways), size)]
            cuts = {"top_k": options.top_k, "top_p": options.top_p}
            samples = complete(asked, seed=options.seed, **cuts, progress="sampled")
            correct = are_correct(asked, samples)
            kl = measure_rollout(samples, reference).kl.sum(dim=1) if reference else None
            for index, item in enumerate(items):
                own = slice(index * size, (index + 1) * size)
                item.sampled, item.sampled_correct = [s.text for s in samples[own]], correct[own]
                item.kl = None if kl is None else kl[own].mean().item()
        return items

    def ask(self, policy: Policy, row: Row, max_new_tokens: int) -> Item:
        task, prompts = self.task, self.prompts([row])
        (answer,) = sample(policy, prompts, max_new_tokens=max_new_tokens, greedy=True)
        has_no_key = task.shape is not None and not task.right_answers(row)
        unjudged = Item(row, str(prompts[0]), None, answer.text, None, False)
        if task.shape and task.shape.needs_answer and has_no_key:
            return unjudged
        try:
            return judge(task, [row], [answer])[0]
        except UserError:
            if has_no_key:  # the reward wants a column that the question lacks
                return unjudged
            raise

    def check_can_score_text(self) -> None:
        pass


def add_scores(trajectories: Trajectories, scores: Scores) -> None:
    rewards, correct = scores.rewards.flatten().tolist(), scores.correct.flatten().tolist()
    for index, trajectory in enumerate(trajectories):
        trajectory.turns[-1].reward, trajectory.success = rewards[index], correct[index]
        trajectory.reward_parts = scores.parts[index] if scores.parts else {}
        if scores.logged:
            logged = scores.logged[index]
            trajectory.metrics, trajectory.extra = logged["metrics"], logged["extra"]
    trajectories.metrics, trajectories.extras = scores.metrics, scores.extras


def judge(task: Task, rows: Sequence[Row], completions: Sequence[Sample | str]) -> list[Item]:
    """An item for each row, from its one completion."""
    scores = task.assess(rows, completions)
    texts = texts_of(completions)
    rewards = map(none_if_nan, scores.rewards[:, 0].tolist())
    verdicts = scores.correct[:, 0].tolist()
    solutions = [next(iter(task.right_answers(row)), None) for row in rows]
    prompts = map(str, task.prompts(rows))
    items = list(map(Item, rows, prompts, solutions, texts, rewards, verdicts))
    for item, parts in zip(items, scores.parts, strict=True):
        if len(parts) > 1:
            item.reward_parts = {name: none_if_nan(x) for name, x in parts.items()}
    return items
