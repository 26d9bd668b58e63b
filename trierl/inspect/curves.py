"""Learning curves as inline SVG."""

import math
from collections.abc import Mapping, Sequence
from html import escape

import numpy as np

from trierl.inspect.run_logs import Curve

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#666666")
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 460, 260, 52, 16, 10, 40
MOST_POINTS = 100


def _ticks(low: float, high: float, finest: float = 0.0) -> np.ndarray:
    """About five round values that span `low` to `high`."""
    rough = max((high - low) / 5, finest) or max(abs(high), 1) / 5
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(size * unit for size in (1, 2, 5, 10) if size * unit >= rough)
    first = math.floor(low / gap)
    return gap * np.arange(first, max(math.ceil(high / gap), first + 1) + 1)


def chart(
    title: str, curves: Mapping[int, Curve], names: Sequence[str], margins: Mapping[int, Curve]
) -> str:
    """`curves` are keyed by their place in `names`, which also gives their colour.

    `margins` are half the widths of intervals, which are drawn as bars.
    """
    bars = [
        (place, step, value - half, value + half)
        for place, curve in curves.items()
        if len(curve) <= MOST_POINTS
        for step, value in curve
        if (half := dict(margins.get(place, [])).get(step))
    ]
    shown = {}
    for place, curve in curves.items():  # a long curve becomes the means of runs of steps
        parts = np.array_split(np.array(curve), min(len(curve), MOST_POINTS))
        shown[place] = np.array([part.mean(axis=0) for part in parts])
    steps, values = np.concatenate(list(shown.values())).T
    values = np.array([*values, *(end for bar in bars for end in bar[2:])])
    x_ticks, y_ticks = _ticks(0, steps.max(), finest=1), _ticks(values.min(), values.max())

    def x(step: float) -> str:
        return f"{np.interp(step, x_ticks[[0, -1]], [LEFT, WIDTH - RIGHT]):.1f}"

    def y(value: float) -> str:
        return f"{np.interp(value, y_ticks[[0, -1]], [HEIGHT - BOTTOM, TOP]):.1f}"

    marks = [f'<text x="{x(x_ticks[-1] / 2)}" y="{HEIGHT - 4}" class="x">step</text>']
    marks += [f'<text x="{x(t)}" y="{HEIGHT - 22}" class="x">{t:g}</text>' for t in x_ticks]
    for tick in y_ticks:
        marks.append(f'<path d="M{LEFT} {y(tick)}H{WIDTH - RIGHT}" class="grid"/>')
        marks.append(f'<text x="{LEFT - 6}" y="{y(tick)}" class="y">{tick:.4g}</text>')
    for place, step, low, high in bars:
        colour = COLOURS[place % len(COLOURS)]
        marks.append(f'<path d="M{x(step)} {y(low)}V{y(high)}" stroke="{colour}" opacity=".5"/>')
    for place, points in shown.items():
        # The first point twice, so that a curve of one point shows as a dot.
        path = " ".join(f"{x(step)},{y(value)}" for step, value in [points[0], *points])
        colour, name = COLOURS[place % len(COLOURS)], escape(names[place])
        marks.append(
            f'<polyline points="{path}" stroke="{colour}"><title>{name}</title></polyline>'
        )
    svg = f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(title)}">'
    return f"<figure><figcaption>{escape(title)}</figcaption>{svg}{''.join(marks)}</svg></figure>"
