"""A look at the data, the reward and the starting model, before any time goes into training."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

from trierl.config import RLConfig
from trierl.core.batch import Sample
from trierl.core.errors import note, on_main, warn
from trierl.core.seeds import generator
from trierl.data.files import Row
from trierl.data.shapes import UNTRIMMED
from trierl.engine.kernels import COMPILE
from trierl.evaluation.conversations import converse
from trierl.evaluation.report import format_answer
from trierl.model.policy import Policy
from trierl.model.sampling import sample
from trierl.run.checkpoints import write_record
from trierl.run.metrics import rollout_metrics, stall_reasons
from trierl.run.order import count_steps, full_rows_for_step
from trierl.tasks.matching import suggest_reward
from trierl.tasks.splits import Splits
from trierl.tasks.task import Task

REWARD_ROWS = 200
NO_CALL = (
    "the model called no tool in this episode: if it never does, start from SFT on demonstrations"
)


def run_preflight(config: RLConfig, task: Task, splits: Splits, policy: Policy) -> dict[str, Any]:
    """Print the findings, and save them as preflight.json. The policy is left as it was."""
    shape, first = task.shape, splits.as_read[0]
    examples = [
        {
            "prompt": shape.prompt_as_read(row) if shape else task.prompts([row])[0],
            "answer": next(iter(task.right_answers(row)), None),
        }
        for row in splits.as_read[:3]
    ]
    answers = [x for row in splits.as_read[:1000] for x in task.right_answers(row)]
    suggested = suggest_reward(answers) if shape and answers else None
    findings: dict[str, Any] = {
        "data": splits.source,
        "rows": len(splits.as_read),
        "splits": {name: len(getattr(splits, name)) for name in ("train", "dev", "test")},
        "columns": shape.describe(first) if shape else {"fields": ", ".join(task.fields)},
        "all_columns": _columns_of(first),
        "examples": examples,
        "rendered_prompt": policy.tokenizer.decode(list(policy.encode(task.prompts([first]))[0])),
        "suggested_reward": suggested,
        "max_new_tokens": config.max_new_tokens,
        "warnings": _choice_of_reward(task, suggested),
    }
    if task.tools:  # its tools and rewards may be slow or cost money, so one episode is all
        episode = converse(task, splits.train[0], policy, config.token_limit)
        findings |= {"tools": task.toolbox.schemas, "episode": asdict(episode)}
        findings["warnings"] += [] if episode.call_outcomes else [NO_CALL]
        text = f"{_format(findings)}\n{format_answer('one episode', episode)}"
    else:
        findings["reward"] = _probe_reward(task, splits.train[:REWARD_ROWS], policy, config.seed)
        findings |= _probe_model(config, task, splits, policy)
        findings["warnings"] = [
            *_data_warnings(task, splits),
            *findings["warnings"],
            *_reward_warnings(task, findings["reward"]),
            *findings.pop("stalls"),
        ]
        text = _format(findings)
    on_main(lambda: Path(config.output_dir).mkdir(parents=True, exist_ok=True))
    on_main(lambda: write_record(Path(config.output_dir) / "preflight.json", findings))
    note(text)
    if policy.memory_plan:
        note(policy.memory_plan.describe())
    for warning in findings["warnings"]:
        warn(warning)
    return findings


def _columns_of(row: Any) -> list[str]:
    names = row if isinstance(row, dict) else []  # a task may generate other things
    return [name for name in names if name != UNTRIMMED]


def _data_warnings(task: Task, splits: Splits) -> list[str]:
    rows, answers = splits.as_read, defaultdict(set)
    for prompt, row in zip(task.prompts(rows), rows, strict=True):
        answers[prompt].add(tuple(task.right_answers(row)))
    if (unsettled := sum(len(found) > 1 for found in answers.values())) <= len(answers) / 20:
        return []
    return [
        f"{unsettled:,} of {len(answers):,} prompts come with several answers: if the model needs "
        f"another of the columns {_columns_of(rows[0])}, put it in --prompt_template"
    ]


def _choice_of_reward(task: Task, suggested: str | None) -> list[str]:
    first = next(iter(task.reward_set.specs), None)
    if first == "format" and len(task.reward_set.specs) > 1:
        return ["accuracy is that of the first --reward, which is format: list it last"]
    if first in ("exact", "contains") and suggested not in (None, "exact"):
        return [f"these answers suit --reward {suggested}, which accepts other ways to write them"]
    return []


def _probe_reward(task: Task, rows: Sequence[Row], policy: Policy, seed: int) -> dict[str, Any]:
    """What the reward pays for each row's own answer, for nothing, and for another row's answer."""
    answered = [row for row in rows if task.right_answers(row)]
    answered = [answered[i] for i in generator(seed, "preflight").permutation(len(answered))]
    gold = task.solutions(answered) if answered else []
    probes = {
        "gold": (answered, gold),
        "empty": (rows, [""] * len(rows)),
        "shuffled": (answered, gold[1:] + gold[:1] if len(gold) > 1 else []),
    }
    results: dict[str, Any] = dict.fromkeys(probes)
    for name, (asked, texts) in probes.items():
        if texts:
            scores = task.assess(asked, policy.written_samples(task.prompts(asked), texts))
            mean = scores.rewards.nanmean().item()
            correct = scores.correct.double().mean().item()
            results[name] = {"mean": None if math.isnan(mean) else mean, "correct": correct}
    return results


def _reward_warnings(task: Task, reward: dict[str, Any]) -> list[str]:
    gold, empty, shuffled = (
        reward[n] and reward[n]["correct"] for n in ("gold", "empty", "shuffled")
    )
    warnings, paying = [], "--reward" if task.shape else "the task's `reward`"
    rest = ", --answer_column and --correct_reward" if task.shape else " and `solution`"
    if gold is not None and gold < 0.95:
        warnings.append(
            f"only {gold:.0%} of the data's own answers count as correct: unless the reward wants "
            f"another format, check {paying}{rest}"
        )
    if empty > 0.05:
        warnings.append(f"an empty answer is correct for {empty:.0%} of rows: check {paying}")
    if shuffled is not None and shuffled > 0.6:
        warnings.append(
            f"another row's answer is correct for {shuffled:.0%} of rows: check {paying}"
        )
    return warnings


def _probe_model(config: RLConfig, task: Task, splits: Splits, policy: Policy) -> dict[str, Any]:
    """One step's work on training rows, timed, with no update."""
    rows = full_rows_for_step(splits.train, config.batch_size, config.seed, step=1)
    prompts, limit, group = task.prompts(rows), config.token_limit, config.num_samples_per_prompt
    if COMPILE in policy.kernels:  # so that compiling is not timed
        sample(policy, prompts, max_new_tokens=min(2, limit), samples_per_prompt=group)
    start = time.perf_counter()
    samples = sample(
        policy, prompts, max_new_tokens=limit, samples_per_prompt=group, seed=config.seed
    )
    scores = task.assess(rows, samples)
    seconds = time.perf_counter() - start
    seconds += config.ppo_epochs * policy.within_memory(lambda: _pass_seconds(policy, samples))
    metrics = rollout_metrics(samples, scores.rewards, scores.correct)

    seen = splits.train[: max(32, config.batch_size)]
    greedy = sample(policy, task.prompts(seen), max_new_tokens=limit, greedy=True)
    steps = count_steps(config, len(splits.train), full_batches=True)
    return {
        "start_accuracy": fmean(task.assess(seen, greedy).correct.flatten().tolist()),
        "start_accuracy_rows": len(seen),
        "first_answer": {"prompt": task.prompts(seen[:1])[0], "completion": greedy[0].text},
        "sampled_accuracy": metrics["accuracy"],
        "truncated_share": metrics["truncated_share"],
        "signal_share": 1 - metrics["no_signal_share"],
        "seconds_per_step": seconds,
        "steps": steps,
        "estimated_minutes": seconds * steps / 60,
        "stalls": stall_reasons(metrics, task.open_ended),
    }


def _pass_seconds(policy: Policy, samples: list[Sample]) -> float:
    """A training pass over all the samples, scaled up from its first micro-batch."""
    if not (batches := policy.pack(samples)):  # the other ranks have them all
        return 0.0
    for _ in range(1 + (COMPILE in policy.kernels)):  # the first pass compiles
        start = time.perf_counter()
        loss = policy.logprobs(batches[0]).sum()
        try:
            loss.backward()
        finally:
            policy.model.zero_grad()
        loss.item()  # waits for a GPU
        seconds = time.perf_counter() - start
    return seconds * sum(len(batch.targets) for batch in batches) / max(1, len(batches[0].targets))


def _format(found: dict[str, Any]) -> str:
    """repr() keeps line breaks and terminal escapes in data and model output inert."""
    lines = {
        "rows": f"{found['rows']:,} read, with the columns {found['all_columns']!r:.300}",
        "columns": ", ".join(
            f"{role} from {name!r}" for role, name in found["columns"].items() if name
        ),
        "model reads": repr(found["rendered_prompt"])[: 20_000 if "tools" in found else 1000],
        "its answer": f"{found['examples'][0]['answer']!r:.300}",
    }
    lines |= {} if "tools" in found else _probe_lines(found)
    return "\n".join(["preflight", *(f"  {name:12}{text}" for name, text in lines.items() if text)])


def _probe_lines(found: dict[str, Any]) -> dict[str, str]:
    paid = [
        f"{name} {x['mean'] and round(x['mean'], 2)} ({x['correct']:.0%} correct)"
        for name, x in found["reward"].items()
        if x
    ]
    answer = found["first_answer"]
    return {
        "mean reward": ", ".join(paid),
        "start": f"{found['start_accuracy']:.0%} right on {found['start_accuracy_rows']} training "
        f"rows, such as {answer['prompt']!r:.150} -> {answer['completion']!r:.150}",
        "samples": f"{found['sampled_accuracy']:.0%} right, {found['truncated_share']:.0%} "
        f"cut off at {found['max_new_tokens']} tokens, "
        f"{found['signal_share']:.0%} of groups have a signal",
        "time": f"about {found['estimated_minutes']:.1f} min for {found['steps']:,} steps of "
        f"{found['seconds_per_step']:.1f} s, besides evaluation",
    }
