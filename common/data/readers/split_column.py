"""Recognizes a column that assigns each row to the training, validation or test split."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np

from common.data.label_values import is_placeholder
from common.data.readers.image_names import SPLIT_BY_WORD
from common.data.table import Column, Table, normalize_column_name
from common.utils.console import log
from common.utils.errors import DataError, Problem

UNASSIGNED = "unassigned"
_SPLIT_HEADERS = {"split", "set", "subset", "partition", "mluse", "datasplit", "datasetsplit"}
_SPLIT_BY_CELL = SPLIT_BY_WORD | {"publictest": "val", "privatetest": "test"}
_HELD_OUT_WORDS = {"eval", "evaluation", "holdout", "heldout"}
_MAX_SPELLINGS = 30


def is_split_header(name: str) -> bool:
    return normalize_column_name(name) in _SPLIT_HEADERS


def are_split_names(cells: Iterable[str]) -> bool:
    cells = list(cells)
    return all(_parse_cells(cells)) and not all(map(is_placeholder, cells))


def has_split_names(column: Column) -> bool:
    """Whether some cells name the training split and others a held-out split. `train` alone can be a vehicle."""
    names = {*_parse_cells(column.values)} if len(column.values) <= _MAX_SPELLINGS else set()
    return "train" in names and bool(names & {"val", "test"})


def extract_split_column(table: Table) -> Table:
    """Moves a split column to `Table.split_names`. Raises DataError if two such columns disagree."""
    can_be_unnamed = len(table.columns) > 1  # a file's only column holds its labels
    for column in [c for c in table.columns if is_split_header(c.name) or (can_be_unnamed and has_split_names(c))]:
        if not are_split_names(column.values):
            if is_split_header(column.name) and len({*_parse_cells(column.values)} - {"", UNASSIGNED}) > 1:
                row = int(np.argmax((np.array(_parse_cells(column.cells)) == "")[column.codes]))
                detail = f"{column.cells[column.codes[row]]!r} is not train, val or test"
                log.warning(f"{table.format_location(row, column)}: {detail}, so this column assigns no splits.")
            continue
        names = np.array(_parse_cells(column.cells))[column.codes]
        if (earlier := table.split_names) is not None:
            if len(rows := np.flatnonzero((names != earlier) & (names != UNASSIGNED) & (earlier != UNASSIGNED))):
                message = f"the row is in the splits {earlier[rows[0]]} and {names[rows[0]]}. Keep one of them."
                raise DataError([Problem(table.format_location(rows[0], column), message)])
            names = np.where(names == UNASSIGNED, earlier, names)
        table = replace(table, split_names=names, columns=tuple(c for c in table.columns if c is not column))
    if table.split_names is not None and not table.has_header:
        table = replace(table, columns=tuple(replace(c, name=f"task{i}") for i, c in enumerate(table.columns, 1)))
    return table


def _parse_cells(cells: Collection[str]) -> list[str]:
    """Returns each cell's split, or "". `eval` and `holdout` name the held-out split that no other cell names."""
    names = [_parse_cell(cell) for cell in cells]
    keys = [normalize_column_name(cell) for cell in cells]
    is_unique = len(_HELD_OUT_WORDS.intersection(keys)) == 1 and "train" in names
    unused = next((name for name in ("test", "val") if name not in names and is_unique), "")
    return [unused if key in _HELD_OUT_WORDS else name for key, name in zip(keys, names, strict=True)]


def _parse_cell(cell: str) -> str:
    """Returns the split's name, or "" if the cell names none."""
    key = cell.strip().lower()
    return (
        UNASSIGNED
        if key == UNASSIGNED or is_placeholder(key)
        else _SPLIT_BY_CELL.get(normalize_column_name(key).removesuffix("set"), "")
    )
