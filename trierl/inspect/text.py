"""`trierl inspect` as text for a terminal. What a model or a data set wrote stays text."""

import textwrap
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from statistics import fmean

import numpy as np

from trierl.inspect import inspection
from trierl.inspect.run_logs import Group, RunLogs

BARS, MOST_BARS = "▁▂▃▄▅▆▇█", 20
PROMPT_LINES, ANSWER_LINES = 10, 6
MOST_ENTRIES = 6  # of a conversation with tools


def format_inspection(logs: RunLogs, width: int, steps: Sequence[int] = ()) -> str:
    """The findings come last, where they stay on the screen."""
    lines = _wrap(inspection.describe_run(logs), width)
    for own in logs.each_source():
        if groups := inspection.groups_to_compare(own, steps):
            title = f"{_titled('Samples', own)}. {inspection.about_advantages(groups)}"
            lines += ["", *_wrap(title, width), *_side_by_side(groups, width)]
    for own in [logs, *map(logs.of_source, logs.sources)]:
        lines += _curves(own)
    findings = inspection.diagnose(logs)
    lines.append("")
    for finding in findings:
        level = "WARNING" if finding.is_warning else "note"
        lines += _wrap(f"{level} ({finding.kind}): {finding.text}", width, indent="  ")
    if inspection.is_all_clear(logs, findings):
        lines += _wrap(inspection.NOTHING_FOUND, width)
    return "\n".join(lines)


def _titled(title: str, logs: RunLogs) -> str:
    return _printable(f"{title} of {logs.source}") if logs.source else title


def _printable(text: str) -> str:
    """With line breaks, terminal escapes and marks of direction spelled out."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)


def _columns(text: str) -> int:
    """The cells of a terminal that it takes."""
    wide = sum(unicodedata.east_asian_width(x) in "WF" for x in text)
    return len(text) + wide - sum(unicodedata.category(x) == "Mn" for x in text)


def _wrap(text: str, width: int, indent: str = "") -> list[str]:
    """Lines of at most `width` cells. All but the first start with `indent`."""
    text, length = _printable(text), width
    while True:
        lines = textwrap.wrap(text, length, subsequent_indent=indent, break_on_hyphens=False)
        if max(map(_columns, lines), default=0) <= width:
            return lines
        length -= 1


def _excerpt(text: str, width: int, most_lines: int) -> list[str]:
    """Indented, and without the middle of a long text: questions and results come at the end."""
    room = (width - 2) * most_lines
    text = text if len(text) <= 2 * room else text[:room] + text[-room:]
    lines = _wrap(text, width - 2) or ["(empty)"]
    if len(lines) > most_lines:
        lines = [*lines[: most_lines - 3], "…", *lines[-2:]]
    return [f"  {line}" for line in lines]


def _group_lines(group: Group, width: int) -> Iterator[list[str]]:
    """Blocks of lines, each of which starts level with its neighbour in the other column."""
    yield _wrap(inspection.describe_group(group), width)
    yield ["prompt", *_excerpt(group.prompt, width, PROMPT_LINES)]
    yield ["a right answer", *_excerpt(group.solution, width, 4)] if group.solution else []
    for scores, sample in inspection.samples_to_show(group):
        entries = [_excerpt(entry, width, ANSWER_LINES) for entry in sample.entries]
        if len(entries) > MOST_ENTRIES:
            entries[MOST_ENTRIES // 2 : -MOST_ENTRIES // 2] = [["  …"]]
        yield [*_wrap(scores, width), *(line for entry in entries for line in entry)]


def _side_by_side(groups: Sequence[Group], width: int) -> Iterator[str]:
    column = (width - 3) // len(groups)
    for blocks in zip_longest(*(_group_lines(group, column) for group in groups), fillvalue=[]):
        for cells in zip_longest(*blocks, fillvalue=""):
            yield " │ ".join(cell + " " * (column - _columns(cell)) for cell in cells).rstrip()


def _sparkline(values: Sequence[float], is_share: bool) -> str:
    """Its scale includes 0, so that noise about a level looks level. A share's includes 1."""
    means = [part.mean() for part in np.array_split(np.array(values), min(len(values), MOST_BARS))]
    low, high = min(0, *means), max(int(is_share), *means)
    return "".join(BARS[round((len(BARS) - 1) * (x - low) / (high - low or 1))] for x in means)


def _curves(logs: RunLogs) -> list[str]:
    rows = [(_titled("Curves", logs), "early", "late", "")]
    for metric, title in inspection.curves_to_show(logs.curves).items():
        values = [value for _, value in logs.curves[metric]]
        early, late = logs.values(metric, logs.early_steps), logs.values(metric, logs.late_steps)
        if metric.startswith("dev/"):  # it is scored seldom: the start, and the last score
            early = logs.values(metric, range(1))
            late = logs.values(metric, range(1, logs.steps + 1))[-1:]
        first, last = (f"{fmean(own):.3g}" if own else "" for own in (early, late))
        is_share = "accuracy" in metric or "_share" in metric
        rows.append((f"  {_printable(title)}", first, last, _sparkline(values, is_share)))
    room = max(len(row[0]) for row in rows)
    lines = [f"{title:{room}} {a:>9} {b:>9}  {bars}".rstrip() for title, a, b, bars in rows]
    return ["", *lines] if rows[1:] else []
