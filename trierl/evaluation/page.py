"""Evaluation results as one HTML page, with no scripts and nothing to fetch."""

import json
import re
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from html import escape
from pathlib import Path
from statistics import fmean
from typing import Any

from trierl.core.chat import transcript
from trierl.core.run_folder import run_folder_of
from trierl.evaluation.curves import COLOURS, chart, read_curves
from trierl.evaluation.items import Result as Result
from trierl.evaluation.report import reward_cells, score_cells, seed_cells
from trierl.run.checkpoints import atomic

CHARTS = {
    "dev/accuracy": "Accuracy on dev",
    "dev/reward": "Mean reward on dev",
    "train/reward": "Mean reward of training samples",
    "dev/unscored_share": "Share of dev rows left unscored",
    "train/unscored_share": "Share of training samples left unscored",
    "train/loss": "SFT loss",
    "train/reference_kl": "KL from the starting model",
    "train/completion_length": "Tokens per completion",
    "train/entropy": "Entropy per token",
    "train/tool_calls": "Tool calls per episode",
    "train/tool_error_rate": "Share of calls that fail",
}
SAMPLES_OF_EACH_KIND = 3
LONGEST_TEXT = 2000
LATEST_SAMPLES = 512
STYLE = """
:root { color-scheme: light dark }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1000px; margin: 2em auto; padding: 0 1em }
h2 { margin-top: 1.6em }
.scroll { overflow-x: auto }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .4em .6em; border-bottom: 1px solid #8884 }
td { white-space: nowrap }
.samples table { table-layout: fixed; min-width: 560px }
.samples td { white-space: pre-wrap; overflow-wrap: anywhere; font: 13px/1.4 monospace }
.charts { display: grid; gap: 1em;
  grid-template-columns: repeat(auto-fill, minmax(min(380px, 100%), 1fr)) }
figure { margin: 0 }
figcaption { font-weight: 600 }
svg text { font-size: 12px; fill: currentColor }
.x { text-anchor: middle }
.y { text-anchor: end; dominant-baseline: middle }
.grid { stroke: #8884 }
polyline { fill: none; stroke-width: 2; stroke-linejoin: round; stroke-linecap: round }
"""


def write_page(path: Path, results: Sequence[Result]) -> None:
    first = results[0][1]
    title = f"{Path(first['task']).stem}: {first['n']} {first.get('split', 'given')} rows"
    summaries = [summary for _, summary, _ in results]
    tables = score_cells(summaries), reward_cells(summaries)
    body = [
        f"<h1>{escape(title)}</h1>",
        "<p>Accuracy is greedy. The 95% intervals cover the choice of rows, not of seed.</p>",
        *(_cells_table(lines) for lines in tables if lines),
        _seeds(summaries),
        _curves(results),
        *(_samples(results[0], later) for later in results[1:] or results),
        _groups(_run_of(summaries[-1])),
    ]
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>{escape(title)}</title><style>{STYLE}</style>"
    )
    page = f'<!doctype html><html lang="en"><head>{head}</head><body>{"".join(body)}</body></html>'
    with atomic(path) as partial:
        partial.write_text(page, encoding="utf-8", errors="backslashreplace")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], kind: str = "") -> str:
    """Every cell is escaped here, so that whatever a model wrote stays text."""

    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    lines = line("th", header) + "".join(line("td", row) for row in rows)
    return f'<div class="scroll {kind}"><table>{lines}</table></div>'


def _cells_table(lines: Sequence[dict[str, str]]) -> str:
    header = max((list(line) for line in lines), key=len)
    return _table(header, [[line.get(key, "") for key in header] for line in lines])


def _run_of(summary: dict[str, Any]) -> Path | None:
    return run_folder_of(summary["model"]) if "model" in summary else None


def _seeds(summaries: Sequence[dict[str, Any]]) -> str:
    if not (lines := seed_cells(summaries)):
        return ""
    about = "Runs that differ only in their seed. These intervals cover both rows and seeds."
    return f"<h2>Across seeds</h2><p>{about}</p>{_cells_table(lines)}"


def _curves(results: Sequence[Result]) -> str:
    runs = list(dict.fromkeys(filter(None, (_run_of(summary) for _, summary, _ in results))))
    names, curves = [str(run) for run in runs], [read_curves(run) for run in runs]
    for own in curves:
        if "train/reward" in own:  # an RL loss says nothing of progress
            own.pop("train/loss", None)
        for name in ("train/unscored_share", "dev/unscored_share"):
            if not any(share for _, share in own.get(name, [])):
                own.pop(name, None)
    parts = sorted(
        {x for own in curves for x in own if re.fullmatch(r"dev/reward/.*(?<!_margin)", x)}
    )
    titles = {**CHARTS, **{x: f"{x.removeprefix('dev/reward/')} on dev" for x in parts}}
    charts = [
        chart(
            title,
            lines,
            names,
            {i: own.get(f"{metric}_margin", []) for i, own in enumerate(curves)},
        )
        for metric, title in sorted(titles.items(), key=lambda x: not x[0].startswith("dev/"))
        if (lines := {place: own[metric] for place, own in enumerate(curves) if metric in own})
    ]
    legend = " ".join(
        f'<span style="color: {COLOURS[place % len(COLOURS)]}">&#9632;</span>&nbsp;{escape(name)}'
        for place, name in enumerate(names)
    )
    section = f'<h2>Learning curves</h2><p>{legend}</p><div class="charts">{"".join(charts)}</div>'
    return section if charts else ""


def _shown(text: str, messages: Any = None) -> str:
    """The text, or the whole conversation if there is one, with each long part cut."""
    parts = transcript(messages) if messages else [str(text)]
    return "\n".join(part[:LONGEST_TEXT] + "…" * (len(part) > LONGEST_TEXT) for part in parts)


def _groups(run: Path | None) -> str:
    """The groups with the highest and the lowest mean reward, of those that the run logged last."""
    if run is None or not (run / "samples.jsonl").is_file():
        return ""
    groups: dict[tuple, list[dict[str, Any]]] = {}
    with (run / "samples.jsonl").open("rb") as file:
        for line in deque(file, maxlen=LATEST_SAMPLES):
            with suppress(ValueError, KeyError, TypeError):  # a live run's last line is cut short
                sample = json.loads(line)
                if isinstance(sample["reward"], int | float):
                    groups.setdefault((sample["step"], sample.get("group")), []).append(sample)
    ranked = sorted(groups.values(), key=lambda group: fmean(x["reward"] for x in group))
    sections = []
    for label, group in [("Best", x) for x in ranked[:-3:-1]] + [
        ("Worst", x) for x in ranked[:-2][:2]
    ]:
        rows = [
            [
                f"{sample['reward']:g}"
                + "".join(f"\n{k}: {x}" for k, x in sample.get("parts", {}).items()),
                _shown(sample["completion"], sample.get("messages")),
            ]
            for sample in sorted(group, key=lambda x: -x["reward"])
        ]
        about = f"{label}, at step {group[0]['step']}: {str(group[0]['prompt'])[:LONGEST_TEXT]}"
        sections.append(
            f"<p>{escape(about)}</p>{_table(['reward', 'completion'], rows, 'samples')}"
        )
    return (
        f"<h2>Best and worst groups, late in training</h2>{''.join(sections)}" if sections else ""
    )


def _samples(before: Result, after: Result) -> str:
    """A few rows of every kind, so that the page shows losses beside gains."""
    is_pair = before is not after
    labels = (
        ("now right", "now wrong", "still wrong", "still right")
        if is_pair
        else ("", "", "wrong", "right")
    )
    pairs = list(zip(before[2], after[2], strict=True))
    rows, counts = [], []
    for label, verdicts in zip(
        labels, [(False, True), (True, False), (False, False), (True, True)], strict=True
    ):
        found = [(old, new) for old, new in pairs if (old.correct, new.correct) == verdicts]
        counts += [f"{len(found)} {label}"] if label else []
        for old, new in found[:SAMPLES_OF_EACH_KIND]:
            answers = [_shown(x.completion, getattr(x, "messages", None)) for x in (old, new)]
            rows.append(
                [label, _shown(new.prompt), _shown(new.solution or ""), *answers[not is_pair :]]
            )
    title = f"Before and after: {before[0]} and {after[0]}" if is_pair else f"Samples: {after[0]}"
    header = [
        "verdict",
        "prompt",
        "a right answer",
        *(["before", "after"] if is_pair else ["answer"]),
    ]
    return f"<h2>{escape(title)}</h2><p>{', '.join(counts)}.</p>{_table(header, rows, 'samples')}"
