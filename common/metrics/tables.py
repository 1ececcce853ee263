"""Formats metrics as console tables."""

from collections.abc import Mapping

from common.metrics.classification import Metrics, compute_mean_accuracy
from common.utils.console import format_table

_COLUMNS = {"accuracy": "accuracy", "mean_class_accuracy": "class mean", "f1": "F1", "average_precision": "AP"}


def format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{100 * fraction:.2f} %"


def format_metrics_table(splits: Mapping[str, Metrics]) -> str:
    """Returns one table per split, followed by mean accuracy and exact match if there are several heads."""
    tables = []
    for split, metrics in splits.items():
        rows = [[name, f"{m['count']:,}", *(format_percent(m[key]) for key in _COLUMNS)] for name, m in metrics.items()]
        text = format_table([split, "rows", *_COLUMNS.values()], rows)
        if len(metrics) > 1:
            exact_match = format_percent(next(iter(metrics.values()))["exact_match"])
            text += f"\nMean accuracy {format_percent(compute_mean_accuracy(metrics))}, exact match {exact_match}"
        tables.append(text)
    return "\n\n".join(tables)
