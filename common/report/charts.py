"""Line charts as inline SVG.

User-supplied text never reaches matplotlib, which would parse `$x$` as a formula and has no font for most scripts.
Legends are rendered in HTML.
"""

import io
from collections.abc import Sequence
from dataclasses import dataclass

import matplotlib as mpl
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

COLORS = ("#0b6e75", "#d9730d", "#5b54be", "#c2185b", "#4d9a2a", "#2f8fd6", "#8a6236", "#5d6775")

_LABEL_COLOR, _GRID_COLOR = "#5d6775", "#e3e6ea"
_MAX_MARKERS = 12
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "tercet",
    "font.size": 9,
    "axes.labelcolor": _LABEL_COLOR,
    "axes.labelpad": 7,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": _GRID_COLOR,
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
    **{f"{axis}tick.color": _LABEL_COLOR for axis in "xy"},
    **{f"{axis}tick.major.size": 0 for axis in "xy"},
    **{f"{axis}tick.major.pad": 9 for axis in "xy"},
    "lines.linewidth": 1.6,
    "lines.markersize": 3.5,
}
_PERCENT_FORMATTER = FuncFormatter(lambda value, _: f"{100 * value:.4g} %")


@dataclass(frozen=True)
class Line:
    name: str
    color: str
    x: Sequence[float]
    y: Sequence[float]
    point: tuple[float, float] | None = None


@dataclass(frozen=True)
class Chart:
    title: str
    svg: Markup
    lines: Sequence[Line]


def create_epoch_chart(title: str, lines: Sequence[Line], *, as_percent: bool = False) -> Chart:
    return Chart(title, _render_svg(lines, "epoch", y_percent=as_percent), lines)


def create_coverage_chart(title: str, lines: Sequence[Line], risk: float | None = None) -> Chart:
    """Plots risk against coverage, with a dashed line at a certificate's `risk`."""
    svg = _render_svg(lines, "coverage, most confident rows first", x_percent=True, y_percent=True, risk=risk)
    return Chart(title, svg, lines)


def _render_svg(
    lines: Sequence[Line], x_label: str, *, x_percent: bool = False, y_percent: bool, risk: float | None = None
) -> Markup:
    # Start from matplotlib's defaults, so that the user's rcParams neither affect the chart nor are modified.
    defaults = {key: value for key, value in mpl.rcParamsDefault.items() if key != "backend"}
    with mpl.rc_context(defaults | _STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(5.2, 3))
        axes = figure.add_axes((0.125, 0.19, 0.825, 0.77), xlabel=x_label)
        for line in reversed(lines):  # the first line is drawn on top
            marker = "o" if len(line.x) <= _MAX_MARKERS else ""
            axes.plot(line.x, line.y, color=line.color, marker=marker, clip_on=False)
            if line.point:
                axes.plot(*line.point, "o", color=line.color, markersize=9, mec="white", zorder=3, clip_on=False)
        if risk:
            axes.plot([0, 1], [risk, risk], color=_LABEL_COLOR, linewidth=1, dashes=(4, 3), zorder=1.5)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=not x_percent, min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        low, high = axes.get_ylim()
        if x_percent:
            axes.xaxis.set_major_formatter(_PERCENT_FORMATTER)
            axes.set(xlim=(0, 1), ylim=(0, max(high, 0.01)))
        elif y_percent:
            axes.set_ylim(max(low, 0), min(high, 1))
        axes.yaxis.set_major_formatter(_PERCENT_FORMATTER if y_percent else "{x:.4g}")
        buffer = io.StringIO()
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return Markup("<svg" + buffer.getvalue().partition("<svg")[2])
