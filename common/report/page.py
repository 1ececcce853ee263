"""Renders the report's Jinja templates."""

import math
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from scipy.special import betaincinv

from common.config.abstention import DEFAULT_COVERAGES
from common.metrics.tables import format_percent
from common.report.charts import COLORS, Chart, Line, create_coverage_chart
from common.report.data import MAX_CLASSES, MAX_PLOTTED, MAX_TABLE_ROWS, Curve, ReportData
from common.report.records import read_run_records

_SHADE_LEVELS = 5


def render_page(directory: Path, report_data: ReportData) -> str:
    loader = PackageLoader("common.report")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"percent": _format_percent, "number": "{:,}".format, "abbreviate": _abbreviate_count}
    environment.filters |= {"shade": _get_shade_level, "file_name": lambda path: Path(path).name}
    environment.globals |= {"compute_confidence_interval": _compute_confidence_interval, "coverages": DEFAULT_COVERAGES}
    environment.globals |= {"colors": COLORS, "max_table_rows": MAX_TABLE_ROWS, "max_classes": MAX_CLASSES}
    results, certified = report_data.results, report_data.certified
    # An evaluation plots its certificate on the same rows, so one chart is enough.
    curves = results.curves if results and (not certified or certified.calibration) else []
    certified_curves, risk = ([line.curve for line in certified.lines], certified.risk) if certified else ([], None)
    page = environment.get_template("page.html").render(
        model=report_data.origin or str(directory.absolute()),
        results=results,
        certified=certified,
        coverage_chart=_plot_curves("Error by coverage", curves),
        certificate_chart=_plot_curves("Error among the accepted rows", certified_curves, risk),
        **read_run_records(directory, report_data),
    )
    return page.encode(errors="backslashreplace").decode()  # file names may not be valid UTF-8


def _plot_curves(title: str, curves: Sequence[Curve | None], risk: float | None = None) -> Chart | None:
    plotted = zip(curves[:MAX_PLOTTED], COLORS, strict=False)
    lines = [Line(curve.name, color, curve.coverage, curve.risk, curve.point) for curve, color in plotted if curve]
    return create_coverage_chart(title, lines, risk) if lines else None


def _format_percent(fraction: float | None) -> str:
    return "–" if fraction is None else format_percent(fraction).replace(" ", "\N{NARROW NO-BREAK SPACE}")


def _abbreviate_count(count: int) -> str:
    """Formats `count` in at most four characters, for a confusion matrix cell."""
    for unit, size in (("M", 10**6), ("k", 10**3)):
        if count >= size:
            return f"{count / size:.1f}{unit}" if count < 9.95 * size else f"{count // size}{unit}"
    return str(count)


def _get_shade_level(fraction: float) -> int:
    """Returns a level from 1 to 5. The square root separates rare errors from common ones."""
    return max(math.ceil(math.sqrt(fraction) * _SHADE_LEVELS), 1)


def _compute_confidence_interval(accuracy: float, row_count: int) -> tuple[float, float]:
    """Returns the 95 % Clopper-Pearson interval of `accuracy`."""
    correct_count = round(accuracy * row_count)
    low = betaincinv(correct_count, row_count - correct_count + 1, 0.025) if correct_count else 0.0
    return low, betaincinv(correct_count + 1, row_count - correct_count, 0.975) if correct_count < row_count else 1.0
