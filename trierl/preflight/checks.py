"""A look at the data, the reward and the starting model, before any time goes into training."""

import time
from pathlib import Path
from statistics import fmean
from typing import Any

from trierl.config import RLConfig
from trierl.core.batch import Sample
from trierl.core.errors import UserError, note, on_main, warn
from trierl.data.files import Row
from trierl.engine.kernels import COMPILE
from trierl.model.policy import Policy
from trierl.model.sampling import sample
from trierl.preflight.data_checks import check_data, note_lines
from trierl.preflight.probe import SECONDS, Probe, probe_rows, run_probe
from trierl.preflight.source_preflight import preflight_sources
from trierl.preflight.tricks import check_tricks
from trierl.rollouts.rollout import player_of
from trierl.run.checkpoints import write_record
from trierl.run.metrics import rollout_metrics, stall_reasons
from trierl.run.order import count_steps
from trierl.tasks.mixture import Mixture
from trierl.tasks.splits import Splits
from trierl.tasks.task import Task

GREEDY_ROWS = 32


def run_preflight(config: RLConfig, task: Task, splits: Splits, policy: Policy) -> dict[str, Any]:
    """Print the findings, and save them as preflight.json. The policy is left as it was."""
    if isinstance(task, Mixture):
        return preflight_sources(run_preflight, config, task, splits, policy)
    earlier, policy.preflight = policy.preflight, {}
    findings: dict[str, Any] = {"warnings": []}
    if player_of(task).has_prompts:
        findings = earlier.get("data") or check_data(config, task, splits, policy)
    findings |= {"max_new_tokens": config.token_limit, "limit_reason": earlier.get("limit_reason")}
    tricks = earlier.get("tricks") or check_tricks(config, task, splits.train, policy)
    findings |= {**tricks, "warnings": findings["warnings"] + tricks["warnings"]}
    if played := player_of(task).preflight(policy, splits.train[0], config.token_limit):
        if config.check and played.get("failure"):
            raise UserError(played["failure"])
        findings |= {**played, "warnings": findings["warnings"] + played["warnings"]}
    else:
        rows, group = probe_rows(config, splits.train, policy), config.num_samples_per_prompt
        probe = earlier.get("probe") or run_probe(
            policy, task, rows, config.token_limit, group=group, seed=config.seed
        )
        findings |= _judge_probe(config, task, splits, policy, probe)
        findings |= _greedy_start(task, splits.train[:GREEDY_ROWS], policy, probe)
        note_lines(_model_lines(findings))
        stalls, others = findings.pop("stalls"), findings["warnings"]
        is_cut_off = findings["truncated_share"] > 0.5  # which then explains the most
        findings["warnings"] = stalls + others if is_cut_off else others + stalls
    on_main(lambda: Path(config.output_dir).mkdir(parents=True, exist_ok=True))
    on_main(lambda: write_record(Path(config.output_dir) / "preflight.json", findings))
    if policy.memory_plan:
        note(policy.memory_plan.describe())
    for warning in findings["warnings"]:
        warn(warning)
    return findings


def _judge_probe(
    config: RLConfig, task: Task, splits: Splits, policy: Policy, probe: Probe
) -> dict[str, Any]:
    """The rest of a step's work on the probe's samples, timed, with no update."""
    start = time.perf_counter()
    scores = task.assess(probe.rows, probe.samples)
    seconds = probe.seconds + time.perf_counter() - start
    pass_seconds = policy.within_memory(lambda: _pass_seconds(policy, probe.samples))
    seconds = (seconds + config.ppo_epochs * pass_seconds) * config.batch_size / len(probe.rows)
    metrics = rollout_metrics(probe.samples, scores.rewards, scores.correct)
    reasons = stall_reasons(metrics, task, task.has_answers(splits.train))
    stalls = [f"in {len(probe.samples)} samples, {reason}" for reason in reasons]
    if not probe.is_whole:  # time, and not the limit, has cut them off
        stalls = [
            f"sampling was stopped after {SECONDS:.0f} s, so its figures are of unfinished samples "
            "and a step takes longer: use a GPU, or lower --max_steps, --batch_size or "
            "--max_new_tokens"
        ]
    steps = count_steps(config, len(splits.train), full_batches=True)
    prompt = task.prompts(probe.rows[:1])[0]
    return {
        "samples": len(probe.samples),
        "ran_out_of_time": not probe.is_whole,
        "first_sample": {"prompt": prompt, "completion": probe.samples[0].text},
        "sampled_accuracy": metrics["accuracy"],
        "truncated_share": metrics["truncated_share"],
        "unscored_share": metrics["unscored_share"],
        "signal_share": 1 - metrics["no_signal_share"],
        "seconds_per_step": seconds,
        "steps": steps,
        "estimated_minutes": seconds * steps / 60,
        "stalls": stalls,
    }


def _greedy_start(task: Task, rows: list[Row], policy: Policy, probe: Probe) -> dict[str, Any]:
    """Left out where sampling is slow, as training begins by scoring the dev rows."""
    if probe.seconds > SECONDS / 3:
        return {"start_accuracy": None, "start_accuracy_rows": 0, "first_answer": None}
    prompts = task.prompts(rows)
    greedy = sample(policy, prompts, max_new_tokens=probe.limit, greedy=True, progress="greedy")
    return {
        "start_accuracy": fmean(task.assess(rows, greedy).correct.flatten().tolist()),
        "start_accuracy_rows": len(rows),
        "first_answer": {"prompt": prompts[0], "completion": greedy[0].text},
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


def _model_lines(found: dict[str, Any]) -> dict[str, str]:
    """repr() keeps line breaks and terminal escapes in data and model output inert."""
    shown = found["first_answer"] or found["first_sample"]
    is_late, lines = found["ran_out_of_time"], {}
    cut = "unfinished" if is_late else f"cut off at {found['max_new_tokens']} tokens"
    lines["samples"] = (
        f"of {found['samples']}, {found['truncated_share']:.0%} {cut} and "
        f"{found['sampled_accuracy']:.0%} right; "
        f"{found['signal_share']:.0%} of prompts have unequal rewards to learn from"
    )
    if found["unscored_share"]:
        lines["samples"] += f"; {found['unscored_share']:.0%} of samples are unscored"
    lines["greedy"] = "left out, as sampling is slow; training starts with a score on dev rows"
    if count := found["start_accuracy_rows"]:
        lines["greedy"] = f"{found['start_accuracy']:.0%} right on {count} training rows"
    lines["such as"] = f"{_ends(shown['prompt'])} -> {_ends(shown['completion'])}"
    minutes = found["estimated_minutes"]
    duration = f"{minutes:.1f} min" if minutes < 120 else f"{minutes / 60:.0f} hours"
    lines["time"] = (
        f"{'over' if is_late else 'about'} {duration} for "
        f"{found['steps']:,} steps of {found['seconds_per_step']:.1f} s if every sample is "
        "trained on, besides evaluation"
    )
    return lines


def _ends(text: str) -> str:
    """The end matters most, as that is where an answer is."""
    return repr(text) if len(text) <= 250 else f"{text[:100]!r} ... {text[-150:]!r}"
