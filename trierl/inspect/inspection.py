"""What `trierl inspect` and the report show of a run: findings, curves, and groups to compare."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean

from trierl.inspect.answer_checks import FEWEST_PROMPTS, can_check_answers, check_answers
from trierl.inspect.curve_checks import FEWEST_DEV_ROWS, check_curves, dev_change
from trierl.inspect.findings import Finding
from trierl.inspect.run_logs import BY_SOURCE, Curve, Group, LoggedSample, RunLogs

FEWEST_STEPS = 20
MOST_SAMPLES_SHOWN = 8
NOTHING_FOUND = "Nothing looks wrong. The checks know only common faults, so read the samples too."
CURVE_TITLES = {
    "dev/accuracy": "Accuracy on dev",
    "dev/reward": "Mean reward on dev",
    "dev/unscored_share": "Share of dev rows left unscored",
    "train/reward": "Mean reward of training samples",
    "train/loss": "SFT loss",
    "train/completion_length": "Tokens per completion",
    "train/entropy": "Entropy per token",
    "train/no_signal_share": "Share of groups with equal rewards",
    "train/identical_share": "Share of groups with equal samples",
    "train/truncated_share": "Share of samples cut off",
    "train/unscored_share": "Share of training samples left unscored",
    "train/reference_kl": "KL from the starting model",
    "train/reference_token_kl": "KL from the starting model, per token",
    "train/clip_fraction": "Share of tokens clipped",
    "train/grad_norm": "Gradient norm",
    "train/lr": "Learning rate",
    "train/stage": "Stage of the curriculum",
    "train/tool_calls": "Tool calls per episode",
    "train/tool_error_rate": "Share of calls that fail",
}
HIDDEN_WHILE_ZERO = ("unscored_share", "identical_share", "truncated_share", "clip_fraction")


def describe_run(logs: RunLogs) -> str:
    """One line: what was run, and how far it has come."""
    state = "finished" if (logs.folder / "final").is_dir() else "not finished"
    made_by = logs.record.get("script") or logs.record.get("task")
    line = f"{logs.folder}: {made_by}, {logs.steps:,} step{'s' * (logs.steps != 1)}, {state}."
    if logs.steps > 1:
        line += f" Early is {_span(logs.early_steps)}, and late is {_span(logs.late_steps)}."
    return line


def _span(steps: range) -> str:
    return f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"


def diagnose(logs: RunLogs) -> list[Finding]:
    """Warnings, then notes. The notes also say what could not be checked."""
    findings = []
    if logs.damaged_lines:
        text = f"Lines of the logs that could not be read: {logs.damaged_lines}."
        findings.append(Finding("damaged logs", text))
    if logs.steps and "train/reward" not in logs.curves:
        return [*findings, _unchecked("The checks are for RL, and this run logged no reward.")]
    if logs.steps < FEWEST_STEPS:
        text = f"It takes {FEWEST_STEPS} steps to tell a change from noise."
        return [*findings, _unchecked(text)]
    for own in [logs, *map(logs.of_source, logs.sources)]:
        found = list(check_curves(own))
        if not own.sources:  # a mixture's answers differ by source
            found += _check_samples(own)
        where = f", in {own.source}" if own.source else ""
        findings += [replace(finding, kind=finding.kind + where) for finding in found]
    if dev_change(logs) is None:
        text = f"Gains on dev need a recent dev reward, on {FEWEST_DEV_ROWS} rows or more."
        findings.append(_unchecked(text))
    return sorted(findings, key=lambda finding: not finding.is_warning)


def _check_samples(logs: RunLogs) -> Iterable[Finding]:
    if (
        "train/turns" in logs.curves
    ):  # the same actions or last words may well be right for every row
        return [_unchecked("The form of answers is checked only in tasks of one turn.")]
    if not can_check_answers(logs):
        text = f"The form of answers needs {FEWEST_PROMPTS} different prompts in the late steps"
        return [_unchecked(f"{text}; --log_samples all keeps more.")]
    return check_answers(logs)


def _unchecked(text: str) -> Finding:
    return Finding("not checked", text, is_warning=False)


def is_all_clear(logs: RunLogs, findings: Sequence[Finding]) -> bool:
    """Have the checks run, and given no warning?"""
    was_checked = logs.steps >= FEWEST_STEPS and "train/reward" in logs.curves
    return was_checked and not any(finding.is_warning for finding in findings)


def curves_to_show(curves: dict[str, Curve]) -> dict[str, str]:
    """The metrics that explain a run, with their titles."""
    titles = {}
    plain = [name for name in curves if BY_SOURCE not in name and not name.endswith("_margin")]
    for metric, title in CURVE_TITLES.items():
        is_idle = metric.endswith(HIDDEN_WHILE_ZERO) and not any(
            x for _, x in curves.get(metric, [])
        )
        is_rl_loss = metric == "train/loss" and "train/reward" in curves  # it shows no progress
        if metric in curves and not is_idle and not is_rl_loss:
            titles[metric] = title
        if metric in ("dev/reward", "train/reward"):  # each is followed by its parts
            prefix = metric.removeprefix("train/") + "/"
            where = "on dev" if metric == "dev/reward" else "in training"
            parts = [name for name in plain if name.startswith(prefix)]
            titles |= {x: f"{x.removeprefix(prefix)} {where}" for x in parts if len(parts) > 1}
    return titles


def groups_to_compare(logs: RunLogs, steps: Sequence[int] = ()) -> list[Group]:
    """An early and a late group, or one of each of `steps`. They share a prompt where they can."""
    if steps:
        early, late = ([group for group in logs.groups if group.step == step] for step in steps)
    else:
        early, late = logs.early_groups, logs.late_groups
    latest = {group.prompt: group for group in late}
    shared = [[group, latest[group.prompt]] for group in early if group.prompt in latest]
    chosen = shared[0] if shared else early[:1] + late[-1:]
    return list({group.step: group for group in chosen}.values())  # a run of one step has one


def samples_to_show(group: Group) -> list[tuple[str, LoggedSample]]:
    """From the highest reward to the lowest, each after its scores in words. Repeats are merged."""
    counts: dict[tuple[str, ...], list[LoggedSample]] = {}
    for sample in sorted(group.samples, key=lambda x: (x.reward is None, -(x.reward or 0))):
        counts.setdefault((_scores(sample, group), *sample.entries), []).append(sample)
    shown = [
        (key[0] + f", {len(same)} times" * (len(same) > 1), same[0]) for key, same in counts.items()
    ]
    half = MOST_SAMPLES_SHOWN // 2
    return shown if len(shown) <= MOST_SAMPLES_SHOWN else shown[:half] + shown[-half:]


def _scores(sample: LoggedSample, group: Group) -> str:
    text = "unscored" if sample.reward is None else f"reward {sample.reward:.3g}"
    if parts := [f"{name} {x:.3g}" for name, x in sample.parts.items() if x is not None]:
        text += f" ({', '.join(parts)})"
    if group.has_advantages:
        is_left_out = sample.advantage is None
        text += ", not trained on" if is_left_out else f", advantage {sample.advantage:+.2f}"
    elif sample.reward is not None and len(group.rewards) > 1:
        text += f", {round(sample.reward - fmean(group.rewards), 2) + 0.0:+.2f} from group mean"
    return text + ", cut off" * (sample.stop_reason != "stop")


def describe_group(group: Group) -> str:
    count = len(group.samples)
    text = f"Step {group.step}, {count} sample{'s' * (count != 1)}"
    return text + (f", mean reward {fmean(group.rewards):.3g}" if group.rewards else "")


def about_advantages(groups: Sequence[Group]) -> str:
    if all(group.has_advantages for group in groups):
        return "Advantages are the script's own, for whole samples."
    if any(group.has_advantages for group in groups):
        return "Only some steps logged their advantages."
    return "This run did not log the advantages that it trained on."
