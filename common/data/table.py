"""`Table`, which every reader returns: the inputs, and the label columns with their original class names."""

import posixpath
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from common.data.images import Images
from common.data.label_values import unescape_formula
from common.utils.arrays import Array, InputKind
from common.utils.errors import DataError, Problem

MISSING = -1
_FREE_TEXT_MIN_CLASSES = 50

_Table = TypeVar("_Table", bound="Table")


@dataclass(frozen=True)
class Column:
    """One column, uninterpreted. Row i has the cell `values[codes[i]]`, or a blank where its code is `MISSING`.

    A head's `LabelEncoding` decides what the cells mean, so a column that no head uses cannot cause an error.
    """

    name: str
    codes: Array
    values: tuple[str, ...]
    # Whether the format defines the values as 0-based class indices, as `.lst` does. Otherwise they are names.
    numbered: bool = False
    # Whether the format reserves -1 for a missing label, as `.lst` and `.rec` do.
    minus_one_is_missing: bool = False
    # Values that the format defines as classes exactly as written, such as directory names.
    declared_classes: tuple[str, ...] = ()
    # If the column combines one-hot columns: the class of each, by column name.
    one_hot_columns: dict[str, str] = field(default_factory=dict)
    # If the column combines several files: each cell's index in `Table.sources` and its line (N×2).
    origins: Array | None = None
    # Whether one of those files marks only yes, so that a blank means no although another file writes no.
    blank_is_no: bool = False

    def take(self, rows: Array) -> "Column":
        return replace(self, codes=self.codes[rows], origins=None if self.origins is None else self.origins[rows])

    @property
    def cells(self) -> tuple[str, ...]:
        """`values` followed by the blank cell, so that every code indexes it."""
        return (*self.values, "")

    def count_values(self) -> dict[str, int]:
        """Returns the row count of each cell that occurs, including the blank one."""
        counts: dict[str, int] = {}
        for code, count in zip(*np.unique(self.codes, return_counts=True), strict=True):
            cell = "" if code == MISSING else unescape_formula(self.values[code])
            counts[cell] = counts.get(cell, 0) + int(count)
        return counts

    @property
    def is_free_text(self) -> bool:
        """Whether there is nearly one distinct value per row, as for IDs, product names or comments."""
        return len(self.values) > max(_FREE_TEXT_MIN_CLASSES, np.count_nonzero(self.codes != MISSING) / 2)


def normalize_column_name(name: str) -> str:
    """Returns the comparison key of a column name. `Article Type`, `article_type` and `articleType` share one."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())


@dataclass(frozen=True)
class Table:
    """The rows of one data file or directory.

    Attributes:
        source: The file or directory that was read.
        items: Per row, the path as given, or the row index.
        lines: Per row, its 1-based line number in `source`; 0 for formats without lines.
        inputs: Images, or float32 vectors (N×D), or float32 sequences (N×T×C) padded at the end with NaN.
        columns: The label columns; none for unlabelled data.
        has_header: Whether a header named the columns. Otherwise they are `task1`, `task2`, ...
        sources: The files that the rows come from, if there are several. `source` is then only a name for messages.
        source_indices: Per row, its index in `sources`.
        split_names: Per row, `train`, `val`, `test` or `unassigned`, or "" if its file assigns no splits.
        channel_names: The names of a sequence's channels, if the format has them.
    """

    source: Path
    items: Sequence[str]
    lines: Array
    inputs: Images | Array
    columns: tuple[Column, ...]
    has_header: bool
    sources: tuple[Path, ...] = field(default=(), kw_only=True)
    source_indices: Array | None = field(default=None, kw_only=True)
    split_names: Array | None = field(default=None, kw_only=True)
    channel_names: tuple[str, ...] = field(default=(), kw_only=True)

    def __len__(self) -> int:
        return len(self.items)

    @property
    def kind(self) -> InputKind:
        if isinstance(self.inputs, np.ndarray):
            return "sequence" if self.inputs.ndim == 3 else "vector"
        return "image"

    def format_location(self, row: int, column: Column | None = None) -> str:
        """Returns the file and line (or item) of the row, or of its cell in `column`, for error messages."""
        index, line = None if self.source_indices is None else self.source_indices[row], self.lines[row]
        if column and column.origins is not None:
            index, line = column.origins[row]
        source, suffix = (
            self.source if index is None else self.sources[index],
            f", column {column.name}" if column else "",
        )
        return f"{source}, line {line}{suffix}" if line else f"{source}, item {self.items[row]}{suffix}"

    def take(self: _Table, rows: Array) -> _Table:
        """Returns a new table with the rows at the indices `rows`."""
        values = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        per_row: dict[str, Any] = {name: value[rows] for name, value in values.items() if isinstance(value, np.ndarray)}
        columns = tuple(column.take(rows) for column in self.columns)
        per_row |= {"inputs": self.inputs[rows], "items": [self.items[row] for row in rows], "columns": columns}
        return replace(self, **per_row)


@dataclass(frozen=True)
class CheckedTable(Table):
    """A table whose every input is known to load.

    Attributes:
        digests: Per row, a uint64 hash of the input's content, independent of its name and label.
        format_1_digests: The digests that format 1 gave these rows, which its models and runs have stored.
        signatures: Per row, a perceptual signature (N×K) that a re-encoded or resized copy shares.
        sizes: Per row, the image's height and width (N×2); zeros for other inputs.
    """

    digests: Array
    format_1_digests: Array
    sizes: Array
    signatures: Array


def group_repeated_rows(table: Table) -> Array | None:
    """Returns, per row, the index of the first row with the same path and content, or None if no row repeats one."""
    items = table.items
    digests = table.digests.tolist() if isinstance(table, CheckedTable) else [0] * len(table)
    if len(set(digests if isinstance(table, CheckedTable) else items)) == len(table):
        return None
    if isinstance(table, CheckedTable):  # equal content confirms that `./a.JPG` and `a.jpg` name one file
        items = [posixpath.normpath(unicodedata.normalize("NFC", item).lower().replace("\\", "/")) for item in items]
    first_rows: dict[tuple[str, int], int] = {}
    groups = np.array([first_rows.setdefault(key, row) for row, key in enumerate(zip(items, digests, strict=True))])
    return groups if len(first_rows) < len(table) else None


def find_column(table: Table, name: str, train_columns: Sequence[str]) -> Column | None:
    """Finds the training column `name` in `table`: by name or, if either header is missing, by position.

    Raises:
        DataError: Columns are matched by position, and their count differs from that of `train_columns`.
    """
    by_name = {normalize_column_name(column.name): column for column in table.columns}
    train_has_header = list(train_columns) != [f"task{index}" for index in range(1, len(train_columns) + 1)]
    if table.has_header and (train_has_header or normalize_column_name(name) in by_name):
        return by_name.get(normalize_column_name(name))
    if name not in train_columns:  # a head that was kept from an earlier run
        return None
    if len(table.columns) != len(train_columns):
        expected = f"{len(train_columns)} label columns, as in the training data"
        raise DataError([Problem(table.format_location(0), f"expected {expected}, got {len(table.columns)}.")])
    return table.columns[list(train_columns).index(name)]
