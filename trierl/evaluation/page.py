"""Evaluation results, or a run's logs, as one HTML page with no scripts and nothing to fetch."""

from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from statistics import fmean
from typing import Any

from trierl.chat.messages import transcript
from trierl.core.run_folder import run_folder_of
from trierl.evaluation.items import Result as Result
from trierl.evaluation.report import reward_cells, score_cells, seed_cells
from trierl.inspect import inspection
from trierl.inspect.curves import COLOURS, chart
from trierl.inspect.run_logs import Group, RunLogs, read_logs
from trierl.run.checkpoints import atomic

SAMPLES_OF_EACH_KIND = 3
LONGEST_TEXT = 2000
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
.finding { margin: .5em 0; padding: .4em .8em;
  border-left: 4px solid #8888; overflow-wrap: anywhere }
.warning { border-color: #d55e00; background: #d55e0018 }
.group { min-width: 0 }
.group h4 { margin: .6em 0 }
.group p { margin: .6em 0 .1em; font-size: 13px; opacity: .8 }
.group pre { margin: 0; padding: .3em .5em; max-height: 14em; overflow-y: auto; background: #8881;
  white-space: pre-wrap; overflow-wrap: anywhere; font: 13px/1.4 monospace }
.group pre:empty::before { content: "empty"; font-style: italic; opacity: .6 }
.columns { display: grid; gap: 1em;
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
    folders = (run_folder_of(x["model"]) for x in summaries if "model" in x)
    runs = [read_logs(folder) for folder in dict.fromkeys(folders) if folder]
    rl_runs = [logs for logs in runs if "train/reward" in logs.curves]
    body = [
        "<p>Accuracy is greedy. The 95% intervals cover the choice of rows, not of seed.</p>",
        *(_cells_table(lines) for lines in tables if lines),
        _seeds(summaries),
        _findings(rl_runs),
        _curves(runs),
        *(_samples(results[0], later) for later in results[1:] or results),
        *(_early_and_late(logs) + _best_and_worst(logs) for logs in rl_runs[-1:]),
    ]
    _write(path, title, body)


def write_run_page(path: Path, logs: RunLogs, steps: Sequence[int] = ()) -> None:
    """The parts of the report that need only a run's logs."""
    body = [_findings([logs]), _early_and_late(logs, steps), _curves([logs]), _best_and_worst(logs)]
    _write(path, str(logs.folder), body)


def _write(path: Path, title: str, sections: Sequence[str]) -> None:
    body = f"<h1>{escape(title)}</h1>{''.join(sections)}"
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>{escape(title)}</title><style>{STYLE}</style>"
    )
    page = f'<!doctype html><html lang="en"><head>{head}</head><body>{body}</body></html>'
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


def _seeds(summaries: Sequence[dict[str, Any]]) -> str:
    if not (lines := seed_cells(summaries)):
        return ""
    about = "Runs that differ only in their seed. These intervals cover both rows and seeds."
    return f"<h2>Across seeds</h2><p>{about}</p>{_cells_table(lines)}"


def _findings(runs: Sequence[RunLogs]) -> str:
    parts = []
    for logs in runs:
        findings = inspection.diagnose(logs)
        parts.append(f"<p>{escape(inspection.describe_run(logs))}</p>")
        if inspection.is_all_clear(logs, findings):
            parts.append(f'<p class="finding">{escape(inspection.NOTHING_FOUND)}</p>')
        for finding in findings:
            level = "warning" if finding.is_warning else "note"
            title = f"<b>{level.capitalize()} ({escape(finding.kind)}).</b>"
            parts.append(f'<p class="finding {level}">{title} {escape(finding.text)}</p>')
    return f"<h2>Checks</h2>{''.join(parts)}" if parts else ""


def _curves(runs: Sequence[RunLogs]) -> str:
    """A line for each run, and then for each mixture a line for each source."""
    sections = [_charts("Learning curves", {str(logs.folder): logs for logs in runs})]
    for logs in runs:
        by_source = {source: logs.of_source(source) for source in logs.sources}
        sections.append(_charts(f"Curves by source: {logs.folder}", by_source))
    return "".join(sections)


def _charts(heading: str, by_name: dict[str, RunLogs]) -> str:
    names, curves = list(by_name), [logs.curves for logs in by_name.values()]
    titles: dict[str, str] = {}
    for own in sorted(curves, key=lambda own: "train/reward" not in own):  # RL's charts first
        titles |= inspection.curves_to_show(own)
    charts = []
    for metric, title in titles.items():
        lines = {place: own[metric] for place, own in enumerate(curves) if metric in own}
        if metric == "train/loss":  # an RL loss says nothing of progress
            lines = {place: x for place, x in lines.items() if "train/reward" not in curves[place]}
        margins = {place: own.get(f"{metric}_margin", []) for place, own in enumerate(curves)}
        charts.append(chart(title, lines, names, margins))
    legend = " ".join(
        f'<span style="color: {COLOURS[place % len(COLOURS)]}">&#9632;</span>&nbsp;{escape(name)}'
        for place, name in enumerate(names)
    )
    return f"<h2>{escape(heading)}</h2><p>{legend}</p>{_columns(charts)}" if charts else ""


def _columns(cells: Iterable[str]) -> str:
    return f'<div class="columns">{"".join(cells)}</div>'


def _shown(text: str, messages: Any = None) -> str:
    """The text, or the whole conversation if there is one, with each long part cut."""
    parts = transcript(messages) if messages else [str(text)]
    return "\n".join(part[:LONGEST_TEXT] + "…" * (len(part) > LONGEST_TEXT) for part in parts)


def _group(group: Group, title: str) -> str:
    blocks = [("prompt", _shown(group.prompt))]
    blocks += [("a right answer", _shown(group.solution))] if group.solution else []
    for scores, sample in inspection.samples_to_show(group):
        blocks.append((scores, _shown(sample.completion, sample.messages)))
    # A browser drops the line break that follows <pre>, and so keeps any in the text.
    body = "".join(f"<p>{escape(label)}</p><pre>\n{escape(text)}</pre>" for label, text in blocks)
    return f'<div class="group"><h4>{escape(title)}</h4>{body}</div>'


def _under_source(logs: RunLogs, groups: Sequence[str]) -> str:
    heading = f"<h3>{escape(logs.source)}</h3>" if logs.source else ""
    return heading + _columns(groups) if groups else ""


def _early_and_late(logs: RunLogs, steps: Sequence[int] = ()) -> str:
    body = ""
    for own in logs.each_source():
        groups = inspection.groups_to_compare(own, steps)
        body += _under_source(own, [_group(x, inspection.describe_group(x)) for x in groups])
    about = escape(inspection.about_advantages(logs.groups))
    return f"<h2>Early and late samples</h2><p>{about}</p>{body}" if body else ""


def _best_and_worst(logs: RunLogs) -> str:
    """The late groups with the highest and the lowest mean reward."""
    body = ""
    for own in logs.each_source():
        ranked = sorted((x for x in own.late_groups if x.rewards), key=lambda x: fmean(x.rewards))
        chosen = [("Best", x) for x in ranked[-1:]] + [("Worst", x) for x in ranked[:-1][:1]]
        body += _under_source(own, [_group(x, f"{label}, at step {x.step}") for label, x in chosen])
    return f"<h2>Best and worst groups, late in training</h2>{body}" if body else ""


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
