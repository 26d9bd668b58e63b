"""Evaluation results as text for a terminal."""

from collections.abc import Sequence
from typing import Any

from trierl.evaluation.scoring import Item


def score_cells(summaries: Sequence[dict[str, Any]]) -> list[dict[str, str]]:
    """A line for each checkpoint, all under the same titles."""
    deciders = [name for x in summaries for name in _deciders(x)]
    by = f" by {' or '.join(dict.fromkeys(deciders))}" if deciders else ""
    shows_unscored = any(x.get("unscored_share") for x in summaries)
    if "sources" not in summaries[-1]:
        return [_score_line(summary, by, shows_unscored) for summary in summaries]
    lines = []  # for a mixture: all its rows, and then each source's
    for name in ["(all)", *summaries[-1]["sources"]]:
        for summary in summaries:
            own = summary["sources"].get(name, summary)
            own = {**own, "checkpoint": summary.get("checkpoint") or summary["completions"]}
            reward = _with_interval(own["reward"], own["reward_ci95"], "")
            line = _score_line(own, by, shows_unscored)
            lines.append({"source": name, **line, "reward [95%]": reward})
    return lines


def _deciders(summary: dict[str, Any]) -> list[str]:
    """Of several rewards, those that say for some row whether its answer is right."""
    return summary["accuracy_of"].split(" or ") if "accuracy_of" in summary else []


def _score_line(summary: dict[str, Any], by: str, shows_unscored: bool) -> dict[str, str]:
    low, high = summary["ci95"]
    measure = ("success" if "return" in summary else "accuracy") + by
    cells = {
        "checkpoint": summary.get("checkpoint") or summary["completions"],
        "n": str(summary["n"]),
        f"{measure} [95%]": f"{summary['accuracy']:.1%} [{100 * low:.1f}, {100 * high:.1f}]",
    }
    if shows_unscored:
        cells["unscored"] = f"{summary.get('unscored_share', 0):.1%}"
    if "return" in summary:
        cells["return"], cells["turns"] = f"{summary['return']:.2f}", f"{summary['length']:.1f}"
    if "tool_calls" in summary:
        cells["calls"] = f"{summary['tool_calls']:.1f}"
        cells["call errors"] = f"{summary['tool_error_rate']:.1%}"
    if "failed_share" in summary:
        cells["failed"] = f"{summary['failed_share']:.1%}"
    if "variant_accuracy" in summary:
        cells["all variants"] = f"{summary['variant_accuracy']:.1%}"
    if "sampled_accuracy" in summary:
        cells["sampled" if "return" in summary else "sampled acc."] = (
            f"{summary['sampled_accuracy']:.1%}"
        )
        if int(k := max(summary["pass_at_k"], key=int)) > 1:  # in JSON, the keys are text
            cells[f"pass@{k}"] = f"{summary['pass_at_k'][k]:.1%}"
    if "kl" in summary:
        cells["KL"] = f"{round(summary['kl'], 2) + 0.0:.2f}"  # adding 0.0 turns -0.0 into 0.0
    for key, title in [("difference", "vs first"), ("sampled_difference", "sampled vs first")]:
        if summary.get(f"{key}_ci95"):
            change, low, high = (100 * x for x in (summary[key], *summary[f"{key}_ci95"]))
            cells[f"{title} [95%]"] = f"{change:+.1f} [{low:+.1f}, {high:+.1f}]"
    return cells


def reward_cells(summaries: Sequence[dict[str, Any]]) -> list[dict[str, str]]:
    """A line for each checkpoint's reward and each part. None if accuracy says it all."""
    if not any(x.get("is_graded") or "reward_parts" in x for x in summaries):
        return []
    lines = []
    has_several_deciders = any(len(_deciders(summary)) > 1 for summary in summaries)
    for part in ["total", *summaries[-1].get("reward_parts", {})]:
        for summary in summaries:
            total = {
                key.removeprefix("reward_"): x for key, x in summary.items() if "reward_" in key
            }
            own = summary.get("reward_parts", {}).get(part, {**total, "mean": summary["reward"]})
            line = {"checkpoint": summary.get("checkpoint") or summary["completions"]}
            line |= {"reward": part, "rows": str(own.get("n", ""))}
            line["mean [95%]"] = _with_interval(own["mean"], own["ci95"], "")
            if has_several_deciders:
                line["accuracy [95%]"] = _own_accuracy(own)
            if "difference" in own:
                change = _with_interval(own["difference"], own["difference_ci95"], "+")
                line["vs first [95%]"] = change
            lines.append(line)
    return lines


def _own_accuracy(part: dict[str, Any]) -> str:
    if "accuracy" not in part:
        return ""
    low, high = (100 * x for x in part["accuracy_ci95"])
    return f"{part['accuracy']:.1%} [{low:.1f}, {high:.1f}] of {part['accuracy_n']} rows"


def seed_cells(summaries: Sequence[dict[str, Any]]) -> list[dict[str, str]]:
    """A line for each measure of each recipe that has several seeds."""
    titles = {"accuracy": "accuracy, %", "sampled_accuracy": "sampled, %"}
    titles["pass"] = f"pass@{max(map(int, summaries[-1].get('pass_at_k', [1])))}, %"
    titles |= {"reward": "reward"} if any(x.get("is_graded") for x in summaries) else {}
    lines = []
    for group in summaries[-1].get("across_seeds", []):
        runs = {"runs": ", ".join(group["runs"]), "seeds": str(len(group["runs"]))}
        for place, measure in enumerate(x for x in titles if x in group):
            own, style = group[measure], (1, 3) if measure == "reward" else (100, 1)
            line = dict.fromkeys(runs, "") if place else dict(runs)
            line["measure"] = titles[measure]
            line["mean [95%]"] = _with_interval(own["mean"], own["ci95"], "", *style)
            line["each"] = " ".join(_with_interval(x, None, "", *style) for x in own["by_seed"])
            if "difference" in own:
                change = own["difference"], own["difference_ci95"]
                line["vs first [95%]"] = _with_interval(*change, "+", *style)
            lines.append(line)
    return lines


def _with_interval(
    value: float | None,
    interval: Sequence[float] | None,
    sign: str,
    scale: int = 1,
    digits: int = 3,
) -> str:
    shown = [f"{scale * x:{sign}.{digits}f}" for x in (value, *(interval or ())) if x is not None]
    return f"{shown[0]} [{shown[1]}, {shown[2]}]" if interval else "".join(shown)


def format_table(summaries: Sequence[dict[str, Any]]) -> str:
    tables = score_cells(summaries), reward_cells(summaries)
    return "\n\n".join(_aligned(rows) for rows in (*tables, seed_cells(summaries)) if rows)


def _aligned(rows: Sequence[dict[str, str]]) -> str:
    header = max((list(row) for row in rows), key=len)
    lines = [header, *([row.get(column, "") for column in header] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def format_failures(name: str, items: Sequence[Item], limit: int) -> str:
    """repr() keeps line breaks and terminal escapes in model output visible and inert."""
    failures = [item for item in items if not item.correct]
    lines = [f"{name}: {len(failures)} wrong" + (", such as" if failures else "")]
    for item in failures[:limit]:
        expected = "" if item.solution is None else f", not {item.solution!r:.200}"
        ending = " (cut off)" if item.truncated else ""
        ending += " (unscored)" if item.reward is None else ""
        lines.append(f"  {item.format_start()} -> {item.completion!r:.200}{ending}{expected}")
        lines += item.format_turns(200)
    return "\n".join(lines)


def format_examples(name: str, items: Sequence[Item], limit: int) -> str:
    return items[0].format_examples(name, items[:limit])


def format_answer(name: str, item: Item) -> str:
    return item.format_answer(name)
