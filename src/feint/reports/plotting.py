"""Charts as plain data, and their Matplotlib renderer for both exported figures and inline SVG.

Matplotlib is slow to import, so it is imported when a chart is rendered.
"""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from feint.core.arrays import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

type Numbers = Sequence[float] | Array
type LineStyle = Literal["line", "steps", "dots", "marked", "dashed"]

CLEAN_COLOR = "#2166ac"
CONTROL_COLOR = "#8a8f98"
ATTACKED_COLOR = "#c8402b"
GRID_COLOR = "#e1e4ea"
AXIS_COLOR = "#9aa1ad"
PALETTE = (CLEAN_COLOR, ATTACKED_COLOR, "#1b8a6b", "#c98a00", "#7b4fa3", "#3aa3c9", "#b0508a", "#555b66")
LINE_PROPERTIES: dict[LineStyle, dict[str, Any]] = {
    "line": {},
    "steps": {"drawstyle": "steps-post"},
    "dots": {"linestyle": "none", "marker": "o"},
    "marked": {"marker": "o"},
    "dashed": {"linestyle": "--", "linewidth": 1.3},
}
LITERAL_TEXT: Any = {"text.parse_math": False, "text.usetex": False}
"""Matplotlib settings that keep a `$` in a name from starting a formula."""

MAX_CURVE_POINTS = 200
"""Curves are subsampled to this many points, so that a page's size does not grow with the run."""
MIN_TICK_GAP = 0.12
"""Minimum distance between explicit ticks, as a fraction of their range."""
MAX_TICK_INTERVALS = 5
"""Maximum number of intervals between automatic ticks, which keeps labels apart at phone width."""
MAX_DENSE_LOG_DECADES = 2.5
"""A logarithmic axis that spans more decades has ticks only at powers of 10."""
MIN_ABBREVIATED_TICK = 20_000
"""An axis that reaches this magnitude is labeled in thousands."""
MAX_LARGE_MARKERS = 40
"""A series with more points has small markers."""
FIGURE_SIZE = (6, 3.8)
"""Width and height of an exported figure, in inches."""
SVG_SIZE = (440, 250)
"""Width and height of an inline chart, in SVG user units, which Matplotlib treats as points."""
SVG_AXES_BOX = (0.125, 0.2, 0.83, 0.76)
"""Left, bottom, width and height of the inline axes. The margins fit the larger labels on a phone."""


@dataclass(frozen=True)
class Axis:
    label: str
    unit: Literal["number", "count", "fraction"] = "number"
    is_logarithmic: bool = False
    included_values: tuple[float, ...] = ()
    """Values that the axis covers even if the data does not."""
    ticks: Sequence[tuple[float, str]] = ()
    """Explicit (value, label) pairs in ascending order, in place of automatic ticks."""


@dataclass(frozen=True, eq=False)
class Series:
    label: str
    x: Numbers
    y: Numbers
    color: str = ATTACKED_COLOR
    style: LineStyle = "line"
    band: Sequence[tuple[float, float]] | None = None
    """A confidence interval for each point."""


@dataclass(frozen=True)
class Chart:
    name: str
    """The key in `plots()`, and the stem of the exported file."""
    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]
    caption: str = ""


def get_color(index: int) -> str:
    return PALETTE[index % len(PALETTE)]


def create_color_ramp(count: int) -> list[str]:
    """Return `count` colors for ordered series, from amber to dark red."""
    colors = np.linspace((240, 170, 60), (130, 20, 25), count).astype(int)
    return [f"#{red:02x}{green:02x}{blue:02x}" for red, green, blue in colors]


def create_reference_line(label: str, x: Numbers, value: float, color: str = CLEAN_COLOR) -> Series:
    """Return a dashed horizontal line at `value`, across the range of `x`."""
    return Series(label, [min(x), max(x)], [value, value], color, "dashed")


def create_figure(chart: Chart) -> "Figure":
    """Render `chart` as a standalone figure with a title and a legend, in the user's Matplotlib style."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(LITERAL_TEXT):
        figure = Figure(figsize=FIGURE_SIZE, layout="constrained")
        axes = figure.add_subplot(title=chart.title, ylabel=chart.y.label)
        _draw_chart(axes, chart)
        axes.grid(alpha=0.3)
        if len(chart.series) > 1:
            labels = [series.label for series in chart.series]
            figure.legend(axes.lines, labels, loc="outside lower center", ncols=4, frameon=False)
    return figure


def render_svg_content(chart: Chart) -> str:
    """Render the axes of `chart` as the children of an `<svg>` element with the view box `SVG_SIZE`.

    The page shows the title and the legend as HTML, so that long names wrap. Labels stay text, which the
    page's style sheet sizes and colors. The user's Matplotlib style does not apply.
    """
    from matplotlib import style
    from matplotlib.figure import Figure

    # The salt makes element ids reproducible, and distinct between the charts of a page.
    settings = LITERAL_TEXT | {"svg.fonttype": "none", "svg.hashsalt": chart.name, "font.size": 12}
    with style.context(["default", settings]):
        figure = Figure(figsize=(SVG_SIZE[0] / 72, SVG_SIZE[1] / 72))
        axes = figure.add_axes(SVG_AXES_BOX)
        _draw_chart(axes, chart)
        axes.grid(axis="y", color=GRID_COLOR)
        axes.spines["left"].set_visible(False)
        axes.spines["bottom"].set_color(AXIS_COLOR)
        axes.tick_params(color=AXIS_COLOR, left=False, which="both")
        figure.savefig(buffer := io.StringIO(), format="svg", transparent=True)
    # The preamble has a date, and a style sheet that would apply to the whole page. Group ids would repeat.
    content = buffer.getvalue().partition("</defs>")[2].rpartition("</svg>")[0]
    return re.sub(r'<g id="[^"]*">', "<g>", content)


def _draw_chart(axes: "Axes", chart: Chart) -> None:
    axes.set(xlabel=chart.x.label, xscale="log" if chart.x.is_logarithmic else "linear", axisbelow=True)
    for series in chart.series:
        properties: dict[str, Any] = {
            "linewidth": 2,
            "markersize": 7 if len(series.x) <= MAX_LARGE_MARKERS else 4,
        }
        properties |= LINE_PROPERTIES["dots" if len(series.x) == 1 else series.style]
        axes.plot(series.x, series.y, color=series.color, clip_on=False, **properties)
        if series.band:
            low, high = np.transpose(series.band)
            step: Literal["post"] | None = "post" if series.style == "steps" else None
            axes.fill_between(series.x, low, high, step=step, color=series.color, alpha=0.15, linewidth=0)
    axes.update_datalim([(chart.series[0].x[0], y) for y in chart.y.included_values], updatex=False)
    axes.update_datalim([(x, 0) for x in chart.x.included_values], updatey=False)
    axes.margins(x=0.02, y=0.03)
    axes.spines[["top", "right"]].set_visible(False)
    _set_ticks(axes.xaxis, chart.x, axes.get_xlim())
    _set_ticks(axes.yaxis, chart.y, axes.get_ylim())


def _set_ticks(target: Any, axis: Axis, limits: tuple[float, float]) -> None:
    from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

    target.set_minor_locator(NullLocator())
    if axis.ticks:
        target.set_ticks(*zip(*_drop_overlapping_ticks(axis.ticks), strict=True))
        return
    if axis.is_logarithmic:
        is_dense = np.log10(limits[1] / limits[0]) <= MAX_DENSE_LOG_DECADES
        target.set_major_locator(LogLocator(subs=(1, 3) if is_dense else (1,)))
    else:
        is_count = axis.unit == "count"
        locator = MaxNLocator(MAX_TICK_INTERVALS + 1, steps=[1, 2, 5, 10], integer=is_count, min_n_ticks=1)
        target.set_major_locator(locator)
    is_abbreviated = max(map(abs, limits)) >= MIN_ABBREVIATED_TICK

    def format_tick(value: float, _position: int) -> str:
        if axis.unit == "fraction":
            return f"{100 * value:.4g}%"
        text = f"{value / 1000:,.6g}k" if is_abbreviated and abs(value) >= 1000 else f"{value + 0.0:,.6g}"
        return text.replace("-", "−")

    target.set_major_formatter(format_tick)


def _drop_overlapping_ticks(ticks: Sequence[tuple[float, str]]) -> list[tuple[float, str]]:
    """Return the ticks that are at least `MIN_TICK_GAP` apart, preferring the larger values."""
    kept, min_gap = [ticks[-1]], MIN_TICK_GAP * (ticks[-1][0] - ticks[0][0])
    for tick in reversed(ticks[:-1]):
        if kept[0][0] - tick[0] >= min_gap:
            kept.insert(0, tick)
    return kept
