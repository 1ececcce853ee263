"""Builds columns from text cells. Only spelling is normalized here; `common.model.encoding` decides the meaning."""

from array import array
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from common.data.label_values import (
    ASCII_DIGIT_TABLE,
    NUMBER_PATTERN,
    is_formatted_number,
    is_missing_value,
    is_number,
    is_rounded_number,
    is_spreadsheet_error,
    normalize_label,
)
from common.data.limits import MAX_LABELS
from common.data.readers.text import ProblemCollector, create_data_error, format_count
from common.data.table import MISSING, Column
from common.utils.arrays import Array

__all__ = [
    "ASCII_DIGIT_TABLE",
    "NUMBER_PATTERN",
    "LabelCollector",
    "build_array_columns",
    "build_column",
    "is_missing_value",
    "is_number",
    "normalize_label",
    "split_on_whitespace",
]


class LabelCollector:
    """Collects each row's label cells, or ignores them if disabled. Each distinct row is stored and parsed once."""

    def __init__(self, problems: ProblemCollector, *, is_enabled: bool = True) -> None:
        self._problems = problems
        self._is_enabled = is_enabled
        self._index_by_cells: dict[tuple[str, ...], int] = {}
        self._indices = array("i")

    def add(self, cells: tuple[str, ...]) -> None:
        if self._is_enabled:
            self._indices.append(self._index_by_cells.setdefault(cells, len(self._index_by_cells)))

    def build_columns(
        self, lines: Array, *, names: Sequence[str] | None = None, numbered: bool | None = False
    ) -> tuple[Column, ...]:
        """Returns the columns, and reports every row whose cell count differs from the most common one.

        Args:
            lines: Per row, its line number, or 0.
            names: The header, if there is one.
            numbered: As for `build_column`.
        """
        indices, unique = np.array(self._indices, np.int32), list(self._index_by_cells)
        if not unique:
            return ()
        widths = np.array([len(cells) for cells in unique])[indices]
        width = max((count, width) for width, count in Counter(widths.tolist()).items())[1]
        names = _get_column_names(width, names, self._problems)
        example_row = int(np.argmax(widths == width))
        example = f"on line {lines[example_row]}" if lines[example_row] else f"in item {example_row}"
        expected = f"expected {format_count(width, 'label')}, as {example}"
        for row in np.flatnonzero(widths != width):
            self._problems.add_row(lines, row, f"{expected}, got {widths[row]}. Write -1 for a missing label.")
        by_column = zip(*(cells if len(cells) == width else ("",) * width for cells in unique), strict=True)
        columns = [
            build_column(name, cells, indices, lines, self._problems, numbered=numbered)
            for name, cells in zip(names, by_column, strict=True)
        ]
        if self._problems.path.is_dir():  # each class directory is a class, whatever its name
            columns = [replace(c, declared_classes=tuple(v for v in c.values if v != "-1")) for c in columns]
        return tuple(columns)


def split_on_whitespace(text: str) -> tuple[str, ...]:
    """Splits at tabs, which can delimit an empty cell, and at spaces between numbers. Names may contain spaces."""
    cells: list[str] = []
    for cell in text.split("\t"):
        words = cell.split()
        are_numbers = len(words) > 1 and all(is_number(word) or is_missing_value(word) for word in words)
        cells += words if are_numbers else [cell.strip()]
    return tuple(cells)


def _get_column_names(count: int, names: Sequence[str] | None, problems: ProblemCollector) -> Sequence[str]:
    if count > MAX_LABELS:
        raise create_data_error(problems.path, f"it has {count:,} labels per row, and the limit is {MAX_LABELS:,}.")
    return names or [f"task{index}" for index in range(1, count + 1)]


def build_column(
    name: str,
    cells: Sequence[str],
    indices: Array,
    lines: Array,
    problems: ProblemCollector,
    *,
    numbered: bool | None = False,
    classes: Collection[str] = (),
) -> Column:
    """Builds the column in which row i has `cells[indices[i]]`.

    Args:
        name: The column's name.
        cells: Labels as the file writes them.
        indices: Per row, an index into `cells`.
        lines: Per row, its line number, or 0.
        problems: The reader's collector. No cell is invalid until a head uses its column.
        numbered: Whether labels must be 0-based class indices. -1 then means no label. None infers it: true if
            all are numeric, with the meaning of -1 left open.
        classes: Labels that are always classes, even if they look like missing values.
    """
    labels = {cell: _normalize_cell(cell, numeric=bool(numbered)) for cell in set(cells)}
    if numbered is None:
        present = [label for label in labels.values() if not (is_missing_value(label) or is_spreadsheet_error(label))]
        is_numeric = any(map(is_number, present)) and all(is_number(v) or is_formatted_number(v) for v in present)
        column = build_column(name, cells, indices, lines, problems, numbered=is_numeric, classes=classes)
        return replace(column, minus_one_is_missing=False)
    values = sorted({*labels.values()} - {""}, key=lambda label: (float(label) if is_number(label) else np.inf, label))
    code_by_label = {label: code for code, label in enumerate(values)}
    codes = np.array([code_by_label.get(labels[cell], MISSING) for cell in cells], np.int32)
    return Column(name, codes[indices], tuple(values), numbered, numbered, tuple(sorted(classes)))


def _normalize_cell(cell: str, *, numeric: bool) -> str:
    """Keeps `4.00638E+12` as written, since its integer form would hide that digits were lost."""
    return cell.strip() if is_rounded_number(cell.strip()) else normalize_label(cell, numeric=numeric)


def build_array_columns(labels: Array, problems: ProblemCollector) -> tuple[Column, ...]:
    """Builds columns from an N×K array of class indices or class names."""
    lines, columns = np.zeros(len(labels), np.int32), []
    for name, values in zip(_get_column_names(labels.shape[1], None, problems), labels.T, strict=True):
        unique, indices = np.unique(values, return_inverse=True)
        cells = [str(value) for value in unique]
        column = build_column(name, cells, indices, lines, problems, numbered=labels.dtype.kind != "U")
        columns.append(replace(column, minus_one_is_missing=False))
    return tuple(columns)
