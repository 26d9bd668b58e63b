"""What looks wrong in a run's curves: gains that do not hold up, and reasons for having none."""

import math
from collections.abc import Iterator
from statistics import stdev

from trierl.inspect.findings import Change, Finding, change_between
from trierl.inspect.run_logs import RunLogs
from trierl.run.metrics import stall_reasons

FEWEST_DEV_ROWS = 10
NEARLY_FULL = 0.9  # a reward of 0 to 1 that has reached this has little room to rise
STALL_METRICS = ("accuracy", "truncated_share", "unscored_share", "no_signal_share")


def check_curves(logs: RunLogs) -> Iterator[Finding]:
    if (reward := _change(logs, "train/reward")) is None:
        return
    dev = dev_change(logs)
    # A curriculum's training tasks get harder, so its training reward compares with nothing.
    has_curriculum = len({stage for _, stage in logs.curves.get("train/stage", [])}) > 1
    has_learned = reward.rose or has_curriculum or (dev is not None and dev.rose)
    if reward.fell and not has_curriculum:
        advice = "Try a lower --learning_rate, or a KL penalty."
        yield Finding("reward fell", f"The training reward fell {reward}. {advice}")
    elif not has_learned:
        yield _explain_flat(logs, reward)
    elif reward.rose:
        if not logs.sources:  # each source has parts of its own
            yield from _check_parts(logs, reward)
        if dev and not has_curriculum:
            yield from _check_dev(logs, dev)
    if has_learned:
        for reason in _stalls(logs):
            yield Finding("late steps", f"In the late steps, {reason}.", is_warning=False)
    yield from _check_dev_peak(logs)
    cut_off = _change(logs, "train/truncated_share")
    if cut_off and cut_off.rose and cut_off.late > 0.5 and cut_off.gain > 0.25:
        text = f"The length limit cuts off {cut_off.as_shares()}. Does the reward pay for length?"
        yield Finding("longer answers", text)


def _change(logs: RunLogs, metric: str, late_steps: range | None = None) -> Change | None:
    early = logs.values(metric, logs.early_steps)
    late = logs.values(metric, logs.late_steps if late_steps is None else late_steps)
    change = change_between(early, late)
    if change and not change.rose:  # a rise within the early steps makes them look noisy
        from_first_step = Change(early[0], change.late, 5 * stdev(late) + change.margin / 2)
        return from_first_step if from_first_step.rose and change.gain > 0 else change
    return change


def _rows(logs: RunLogs, split: str) -> int:
    """0 if the run did not record it."""
    return logs.record.get("splits", {}).get(split, {}).get("rows", 0)


def _dev_points(logs: RunLogs) -> list[tuple[float, float, float]]:
    """The step, mean reward and 95% margin of each evaluation. None with too few dev rows."""
    rows = min(_rows(logs, "dev"), logs.flags.get("eval_limit", 0))
    margins = dict(logs.curves.get("dev/reward_margin", []))
    if not margins and (rows < FEWEST_DEV_ROWS or logs.source):
        return []
    # Equal rewards have no logged margin. By the rule of three, 3 / rows might still differ.
    if_equal = max(margins.values()) if logs.source else 3 / max(rows, FEWEST_DEV_ROWS)
    curve = logs.curves.get("dev/reward", [])
    return [(step, value, margins.get(step, if_equal)) for step, value in curve]


def dev_change(logs: RunLogs) -> Change | None:
    """From before training to the last evaluation, if that was in the run's second half."""
    points = _dev_points(logs)
    if len(points) < 2 or points[0][0] != 0 or points[-1][0] < logs.steps / 2:
        return None
    (_, start, start_margin), (_, last, last_margin) = points[0], points[-1]
    return Change(start, last, math.hypot(start_margin, last_margin))


def _check_dev(logs: RunLogs, dev: Change) -> Iterator[Finding]:
    """Has dev gained clearly less than training had by the same step?"""
    step = int(logs.curves["dev/reward"][-1][0])
    before_it = range(max(step - len(logs.late_steps), len(logs.early_steps)) + 1, step + 1)
    reward = _change(logs, "train/reward", before_it)
    if reward is None or not reward.rose or dev.gain + dev.margin >= reward.gain:
        return
    text = f"The training reward rose {reward}, and the reward on dev rows went {dev}."
    is_behind = reward.late - dev.late > math.hypot(dev.margin, reward.margin)
    repeats_rows = step * logs.flags.get("batch_size", 0) > 1.5 * _rows(logs, "train") > 0
    if is_behind and repeats_rows:
        advice = "The model may be memorising its rows: give it more, or stop earlier."
        yield Finding("dev lags", f"{text} {advice}")
    elif is_behind and not dev.rose:
        cause = "Samples may be paid for guessing, or dev rows may be of another kind."
        yield Finding("dev lags", f"{text} {cause}")
    elif not dev.rose and not NEARLY_FULL <= dev.late <= 1:
        cause = "Samples may only have caught up with the starting model's greedy answers."
        yield Finding("dev lags", f"{text} {cause}", is_warning=False)


def _check_dev_peak(logs: RunLogs) -> Iterator[Finding]:
    if points := _dev_points(logs):
        step, peak, peak_margin = max(points, key=lambda point: point[1])
        _, last, last_margin = points[-1]
        # Wider than for two given steps, as the highest of many scores is partly luck.
        change = Change(peak, last, 1.5 * math.hypot(peak_margin, last_margin))
        if change.fell:
            yield Finding("dev fell", f"The reward on dev rows fell {change} after step {step:g}.")


def _check_parts(logs: RunLogs, reward: Change) -> Iterator[Finding]:
    """The first reward says what is right, and one of weight 0 is held out. Both should rise."""
    in_curves = [name.removeprefix("reward/") for name in logs.curves if name.startswith("reward/")]
    names = next((list(x.samples[0].parts) for x in logs.groups), in_curves) or in_curves
    weights = logs.flags.get("reward_weights") or []
    weights = weights if len(weights) == len(names) else [1] * len(names)
    for name, weight in zip(names, weights, strict=True) if len(names) > 1 else ():
        if (part := _change(logs, f"reward/{name}")) is None or weight < 0:
            continue
        is_full = NEARLY_FULL <= part.late <= 1
        is_left_behind = (weight or 1) * (part.gain + part.margin) < reward.gain / 2
        is_stuck = not part.rose and not is_full and is_left_behind
        text = f"The training reward rose {reward}, and its part {name} went {part}."
        if weight == 0 and (is_stuck or part.fell):
            advice = "That part has no weight, so it is held out: the others may be gamed."
            yield Finding("held-out reward", f"{text} {advice}")
        elif name == names[0] and (is_stuck or part.fell):
            advice = "That part says which answers are right, so the gain is in the others."
            yield Finding("side reward", f"{text} {advice}")
        elif part.fell:
            yield Finding("part fell", text, is_warning=False)


def _stalls(logs: RunLogs) -> list[str]:
    """The warnings that the run itself would give for its late steps."""
    names = [*STALL_METRICS, "identical_share"]
    means = {name: logs.late_mean(f"train/{name}") or 0.0 for name in names}
    # If cut-off answers are right or paid, as in open-ended tasks, the limit is not at fault.
    scored = [x for group in logs.late_groups for x in group.samples if x.reward is not None]
    lowest = min((x for group in logs.late_groups for x in group.rewards), default=0)
    is_paid = [x.reward != lowest for x in scored if x.stop_reason == "length"]
    if means["accuracy"] + means["truncated_share"] > 1.01 or sum(is_paid) > len(is_paid) / 4:
        means["truncated_share"] = 0.0
    return stall_reasons(means, None, has_answers=any(group.solution for group in logs.groups))


def _explain_flat(logs: RunLogs, reward: Change) -> Finding:
    text = f"The training reward went {reward}, which is within its noise."
    causes = _stalls(logs)
    if (logs.late_mean("train/accuracy") or 0) >= NEARLY_FULL:
        return Finding("flat", f"{text} Nearly all samples were right already.", is_warning=False)
    if not causes and (share := logs.late_mean("train/no_signal_share") or 0) > 0.75:
        causes.append(
            f"{share:.0%} of groups have equal rewards, and teach nothing: raise "
            "--num_samples_per_prompt, or pay for progress"
        )
    if (share := logs.late_mean("train/clip_fraction") or 0) > 0.3:
        causes.append(f"the clip stops {share:.0%} of tokens: lower --learning_rate")
    if causes:
        return Finding("flat", text + "".join(f" {x[0].upper()}{x[1:]}." for x in causes))
    advice = "Train for longer, raise --learning_rate, or check that better answers earn more."
    return Finding("flat", f"{text} The curves show no cause. {advice}", is_warning=False)
