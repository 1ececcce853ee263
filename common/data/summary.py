"""The result of `tercet check`, and its tables of sizes and cell counts."""

from dataclasses import dataclass, field

import numpy as np

from common.data.readers.text import format_count
from common.data.table import MISSING, CheckedTable, Column, Table, normalize_column_name
from common.utils import console
from common.utils.arrays import Array
from common.utils.errors import Problem

_MAX_TABLE_CLASSES = 200


@dataclass
class DatasetSummary:
    """The results of checking named splits. Problems stop a run; warnings do not.

    Attributes:
        tables: Per split, every row that could be parsed, whether or not its image loads.
        checked: Per split, the rows whose inputs load.
        labels: Per split, one column per head with the labels as training reads them; absent if they are invalid.
        heads: The description of the heads that training prints.
    """

    tables: dict[str, Table] = field(default_factory=dict)
    checked: dict[str, CheckedTable] = field(default_factory=dict)
    labels: dict[str, list[Column]] = field(default_factory=dict)
    heads: str = ""
    problems: list[Problem] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def count_classes(column: Column) -> dict[str, int]:
    counts = np.bincount(column.codes[column.codes != MISSING], minlength=len(column.values))
    return {value: count for value, count in zip(column.values, counts.tolist(), strict=True) if count}


def format_summary(summary: DatasetSummary) -> str:
    """Formats the size and the columns of each split, and the class counts of each column across splits."""
    blocks = []
    counts: dict[str, dict[str, dict[str, int]]] = {}
    names: dict[str, str] = {}
    for split, table in summary.tables.items():
        blocks.append(f"{split}: {table.source}: {len(table):,} {_describe_inputs(table, summary.checked[split])}")
        if columns := summary.labels.get(split, table.columns):
            header = ["column", "classes", "labelled", "missing", "rarest", "commonest", "imbalance"]
            blocks.append(console.format_table(header, map(_format_column_row, columns)))
        else:
            blocks[-1] += ", with no labels"
        for column in summary.labels.get(split, ()):
            name = names.setdefault(normalize_column_name(column.name), column.name)
            counts.setdefault(name, {})[split] = count_classes(column)
    blocks += [_format_class_table(name, by_split) for name, by_split in counts.items() if any(by_split.values())]
    return "\n\n".join(filter(None, [*blocks, summary.heads]))


def _describe_inputs(table: Table, checked: CheckedTable) -> str:
    if not isinstance(table.inputs, np.ndarray):
        heights, widths = checked.sizes.T
        return f"images, {_format_range(widths)} wide and {_format_range(heights)} high" if len(checked) else "images"
    if table.kind == "vector":
        return f"vectors of {table.inputs.shape[1]} values"
    lengths, channels = (~np.isnan(table.inputs[:, :, :1])).sum(axis=(1, 2)), table.inputs.shape[2]
    return f"sequences of {_format_range(lengths)} steps and {format_count(channels, 'channel')}"


def _format_range(values: Array) -> str:
    return f"{values.min()} to {values.max()}" if values.min() < values.max() else str(values.min())


def _format_column_row(column: Column) -> list[str]:
    counts = list(count_classes(column).values())
    min_count, max_count = min(counts, default=0), max(counts, default=0)
    values = [len(counts), sum(counts), len(column.codes) - sum(counts), min_count, max_count]
    return [column.name, *(f"{value:,}" for value in values), f"{max_count / min_count:,.1f}:1" if counts else ""]


def _format_class_table(name: str, by_split: dict[str, dict[str, int]]) -> str:
    classes = list(dict.fromkeys(value for counts in by_split.values() for value in counts))
    shown, omitted = classes[:_MAX_TABLE_CLASSES], classes[_MAX_TABLE_CLASSES:]
    rows = [[value, *(f"{counts.get(value, 0):,}" for counts in by_split.values())] for value in shown]
    return console.format_table([name, *by_split], rows) + f"\n... and {len(omitted):,} more classes" * bool(omitted)
