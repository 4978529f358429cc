"""Line charts for the report, which fit any width, and can be drawn by time or by env steps.

The page has no script. So a chart is there once for each axis, and two radio buttons choose which
is shown. Its labels are HTML, because text inside an SVG would shrink with a narrow window.
"""

import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import numpy as np

STYLE = """
.chart{position:relative;height:180px;margin:1em 1.2em 4.5em 4em;font-size:12px;color:var(--soft)}
.chart svg{width:100%;height:100%;overflow:visible}
.chart svg *{fill:none;vector-effect:non-scaling-stroke}
.chart span{position:absolute;white-space:nowrap}
.chart .y{right:100%;margin-right:.6em;transform:translateY(-50%)}
.chart .x{top:100%;margin-top:.7em;transform:translateX(-50%)}
.axis{margin:1.2em 0 0}.axis label{margin-left:.6em;white-space:nowrap}
body:has(#by-steps:checked) .by-time,body:not(:has(#by-steps:checked)) .by-steps{display:none}
"""
AXIS_CHOICE = """<p class="axis">Curves
<label><input type="radio" name="axis" checked> by time</label>
<label><input type="radio" name="axis" id="by-steps"> by env steps</label></p>"""
_MOST_POINTS = 2000  # of one curve


def chart(
    rows: Sequence[Mapping[str, Any]], key: str, steps_key: str, faults: Sequence[float] = ()
) -> str:
    """Draw `key` of rows that have a `time`, and their env steps under `steps_key`.

    `faults` has the times to mark.
    """
    points = [row for row in rows if row.get(key) is not None]
    if len(points) < 2:
        return "<p>The run was too short to draw this.</p>"
    points = [*points[: -1 : 1 + len(points) // _MOST_POINTS], points[-1]]
    values, start = [row[key] for row in points], rows[0]["time"]
    span = rows[-1]["time"] - start
    unit, seconds = (" h", 3600) if span > 7200 else (" min", 60) if span > 300 else (" s", 1)
    times = [(row["time"] - start) / seconds for row in points]
    fault_times = [(moment - start) / seconds for moment in faults]
    steps = [row.get(steps_key) or 0 for row in points]
    by_time = _draw("by-time", key, times, values, fault_times, unit)
    by_steps = _draw("by-steps", key, steps, values, [*np.interp(fault_times, times, steps)], "")
    return by_time + by_steps + "<p>Red ticks mark faults.</p>" * bool(faults)


def _draw(
    kind: str,
    name: str,
    xs: Sequence[float],
    ys: Sequence[float],
    marks: Sequence[float],
    unit: str,
) -> str:
    y_ticks, right = _ticks(min(0, *ys), max(0, *ys)), max(xs) or 1
    x_ticks = [tick for tick in _ticks(0, right) if tick <= right]

    def x(value: float) -> str:
        return f"{100 * min(1, max(0, value / right)):.2f}"

    def y(value: float) -> str:
        return f"{100 * (y_ticks[-1] - value) / (y_ticks[-1] - y_ticks[0]):.2f}"

    lines = [f'<path d="M0 {y(tick)}H100" stroke="var(--line)"/>' for tick in y_ticks]
    lines += [f'<path d="M{at} 100v4" stroke="var(--bad)"/>' for at in sorted({*map(x, marks)})]
    curve = " ".join(f"{x(a)},{y(b)}" for a, b in zip(xs, ys))
    lines.append(f'<polyline points="{curve}" stroke="var(--mark)" stroke-width="2"/>')
    labels = [f'<span class="y" style="top:{y(t)}%">{_short(t)}</span>' for t in y_ticks]
    labels += [f'<span class="x" style="left:{x(t)}%">{_short(t)}{unit}</span>' for t in x_ticks]
    return (
        f'<div class="chart {kind}"><svg viewBox="0 0 100 100" preserveAspectRatio="none" '
        f'role="img" aria-label="{escape(name)}">{"".join(lines)}</svg>{"".join(labels)}</div>'
    )


def _ticks(low: float, high: float) -> list[float]:
    """About five round numbers, which reach from `low` to `high`."""
    rough = (high - low) / 4 or 1
    step = next(t for m in (1, 2, 5, 10) if (t := m * 10 ** math.floor(math.log10(rough))) >= rough)
    first = math.floor(low / step)
    return [k * step for k in range(first, max(first + 1, math.ceil(high / step)) + 1)]


def _short(value: float) -> str:
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:g}{letter}"
    return f"{value:g}"
