"""Reads an external model's probabilities from a file, and matches them to the data rows."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import TypeAlias

import numpy as np

from common.data.limits import MAX_ARRAY_BYTES
from common.data.readers.columns import normalize_label
from common.data.readers.delimited import split_cells
from common.data.readers.series import parse_values
from common.data.readers.text import ProblemCollector, create_data_error, iter_nonblank_lines, quote_text
from common.data.table import CheckedTable, normalize_column_name
from common.utils.arrays import Array

Tables: TypeAlias = Sequence[CheckedTable]

SUFFIXES = (".csv", ".tsv", ".txt", ".npy")

_ITEM_HEADERS = ("item", "path", "file", "filename", "image", "")
# Enough for a few classes rounded to two decimals.
_SUM_TOLERANCE = 0.03


@dataclass(frozen=True)
class RecordedProbabilities:
    """Probabilities by the digest of the input, in ascending order of digest."""

    digests: Array
    values: Array

    def get_probabilities(self, table: CheckedTable) -> Array | None:
        """Returns rows × classes, or None unless every row of `table` is recorded."""
        indices = np.searchsorted(self.digests, table.digests).clip(max=len(self.digests) - 1)
        return self.values[indices] if (self.digests[indices] == table.digests).all() else None


def read_probabilities(
    path: Path, train_tables: Tables, eval_tables: Tables
) -> tuple[RecordedProbabilities, tuple[str, ...]]:
    """Returns the normalized probabilities and the class names, which are empty for a `.npy` file.

    The file must cover `train_tables`, and may also cover `eval_tables`.

    Raises:
        DataError: The file is unreadable or malformed, or its rows do not match the data.
    """
    try:
        values, classes, items, lines = _read_array(path) if path.suffix.lower() == ".npy" else _read_text(path)
    except OSError as error:
        raise create_data_error(path, f"cannot be read: {error.strerror}.") from error
    except csv.Error as error:
        raise create_data_error(path, f"expected a CSV file: {error}.") from error
    _check_values(path, values, lines)
    tables = [*train_tables, *eval_tables]
    if items is not None and tables[0].kind == "image" and not tables[0].items[0].isdigit():
        rows = _match_rows_by_name(path, items, tables, sum(map(len, train_tables)))
    else:
        rows = _match_rows_by_order(path, items, len(values), train_tables, eval_tables)
    digests = np.concatenate([table.digests for table in tables])[: len(rows)]
    digests, first_indices = np.unique(digests[rows >= 0], return_index=True)
    values = values[rows[rows >= 0][first_indices]]
    return RecordedProbabilities(digests, values / values.sum(axis=1, keepdims=True)), classes


def _read_array(path: Path) -> tuple[Array, tuple[str, ...], None, Array]:
    try:
        array = np.lib.format.open_memmap(path, "r")  # never unpickles, or allocates from the header
    except (ValueError, TypeError, OverflowError, SyntaxError, TokenError) as error:
        raise create_data_error(path, f"expected numbers written by numpy.save: {error}.") from error
    if array.ndim != 2 or array.dtype.kind not in "fiu" or not 0 < 8 * array.size <= MAX_ARRAY_BYTES:
        expected = f"numbers of shape rows × classes, within the limit of {MAX_ARRAY_BYTES:,} bytes"
        raise create_data_error(path, f"expected {expected}, got {array.dtype} of shape {array.shape}.")
    return np.array(array, np.float64), (), None, np.zeros(len(array), int)


def _read_text(path: Path) -> tuple[Array, tuple[str, ...], list[str] | None, Array]:
    rows = [(line, text) for line, text in iter_nonblank_lines(path) if text.strip(' \t,;"')]
    if len(rows) < 2:
        raise create_data_error(path, "expected a header of class names, then one row of probabilities per data row.")
    delimiter = next((char for char in "\t;," if char in rows[1][1] and char in rows[0][1]), " ")
    header = split_cells(rows[0][1].removeprefix("# "), delimiter)  # the prefix that numpy.savetxt adds
    first_column = int(normalize_column_name(header[0]) in _ITEM_HEADERS)
    problems, values, items = ProblemCollector(path), [], []
    for line, text in rows[1:]:
        cells = split_cells(text, delimiter)
        try:
            if len(cells) != len(header):
                raise ValueError(f"expected {len(header)} cells as in the header, got {len(cells)}.")
            values.append(parse_values([cell.replace(",", ".") for cell in cells[first_column:]]))
            items.append(cells[0].strip())
        except ValueError as error:
            problems.add(line, f"{error} A teacher's file has one column of probabilities for each class.")
    problems.raise_if_any()
    classes = tuple(normalize_label(name) for name in header[first_column:])
    lines = np.array([line for line, _ in rows[1:]])
    return np.array(values, np.float64), classes, items if first_column and header[0].strip() else None, lines


def _check_values(path: Path, values: Array, lines: Array) -> None:
    if values.shape[1] < 2:
        raise create_data_error(path, f"expected a column for each of two or more classes, got {values.shape[1]}.")
    problems = ProblemCollector(path)
    for row in np.flatnonzero(~((values >= 0).all(axis=1) & (abs(values.sum(axis=1) - 1) <= _SUM_TOLERANCE))):
        text = quote_text(" ".join(f"{value:g}" for value in values[row, :20]))
        problems.add_row(lines, row, f"expected probabilities that sum to 1, got {text}. Apply a softmax to logits.")
    problems.raise_if_any()


def _match_rows_by_name(path: Path, items: list[str], tables: Tables, required_count: int) -> Array:
    """Returns the file's row index for each row of `tables`, or -1. The first `required_count` rows must match."""
    row_by_item: dict[str, int] = {}
    for row, item in enumerate(items):
        row_by_item.setdefault(item.replace("\\", "/"), row)
    data_rows = [(table, row) for table in tables for row in range(len(table))]
    rows = np.array([row_by_item.get(table.items[row].replace("\\", "/"), -1) for table, row in data_rows])
    if len(missing := np.flatnonzero(rows[:required_count] < 0)):
        table, row = data_rows[missing[0]]
        example = quote_text(table.items[row])
        raise create_data_error(path, f"there is no row for {len(missing):,} of the images, such as {example}.")
    digest_by_row: dict[int, int] = {}
    for file_row, (table, row) in zip(rows.tolist(), data_rows, strict=True):
        if file_row >= 0 and digest_by_row.setdefault(file_row, int(table.digests[row])) != int(table.digests[row]):
            advice = "Remove the item column, and give the rows in the order of the data."
            raise create_data_error(path, f"the item {quote_text(table.items[row])} names two images. {advice}")
    return rows


def _match_rows_by_order(
    path: Path, items: list[str] | None, row_count: int, required: Tables, optional: Tables
) -> Array:
    required_count, tables = sum(map(len, required)), [*required, *optional]
    if row_count not in (required_count, required_count + sum(map(len, optional))):
        sources = " and then ".join(table.source.name for table in required)
        optional_rows = "".join(f", and perhaps {len(table):,} more for {table.source.name}" for table in optional)
        header = "" if path.suffix.lower() == ".npy" else " under a header of class names"
        raise create_data_error(
            path, f"expected {required_count:,} rows{header}, for {sources}{optional_rows}, got {row_count:,}."
        )
    for actual, expected in zip(items or (), (item for table in tables for item in table.items), strict=False):
        if actual != expected:
            raise create_data_error(path, f"expected the data's row order: item {expected}, got {quote_text(actual)}.")
    return np.arange(row_count)
