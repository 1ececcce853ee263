"""Concatenating the rows of tables."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, TypeVar

import numpy as np

from common.data.images import ConcatenatedImages, Images
from common.data.table import MISSING, Column, Table, normalize_column_name
from common.utils.arrays import Array
from common.utils.console import log
from common.utils.errors import DataError, Problem, TercetError

_Table = TypeVar("_Table", bound=Table)


def concatenate_tables(tables: Sequence[_Table]) -> _Table:
    """Concatenates the rows and drops the label columns, so that held-out labels cannot leak.

    Raises:
        TercetError: The tables differ in input kind or in the size of the last axis.
    """
    arrays = [table.inputs for table in tables if isinstance(table.inputs, np.ndarray)]
    inputs: Images | Array = tables[0].inputs
    if len({table.kind for table in tables}) > 1 or len({array.shape[-1] for array in arrays}) > 1:
        raise TercetError(f"{' and '.join(str(t.source) for t in tables)}: expected inputs of one kind and width.")
    if len(arrays) > 1:
        max_length = max(array.shape[1] for array in arrays)
        padding = [[(0, 0), (0, max_length - array.shape[1]), (0, 0)][: array.ndim] for array in arrays]
        padded = [np.pad(array, pad, constant_values=np.nan) for array, pad in zip(arrays, padding, strict=True)]
        inputs = np.concatenate(padded)
    elif len(tables) > 1:
        indices = np.array([(part, row) for part, table in enumerate(tables) for row in range(len(table))])
        inputs = ConcatenatedImages([t.inputs for t in tables if not isinstance(t.inputs, np.ndarray)], indices)
    per_row: dict[str, Any] = {
        field.name: np.concatenate([getattr(table, field.name) for table in tables])
        for field in fields(tables[0])
        if field.name != "inputs" and all(isinstance(getattr(t, field.name, None), np.ndarray) for t in tables)
    }
    sources: list[Any] = []
    source_indices = []
    for table in tables:
        own_indices = np.zeros(len(table), np.int32) if table.source_indices is None else table.source_indices
        source_indices.append(own_indices + len(sources))
        sources += table.sources or [table.source]
    per_row |= {"sources": tuple(sources), "source_indices": np.concatenate(source_indices)}
    if any(table.split_names is not None for table in tables):
        names = [np.full(len(table), "") if table.split_names is None else table.split_names for table in tables]
        per_row["split_names"] = np.concatenate(names)
    items = [item for table in tables for item in table.items]
    return replace(tables[0], items=items, inputs=inputs, columns=(), **per_row)


def concatenate_columns(columns: Sequence[Column | None], row_counts: Sequence[int]) -> Column:
    """Concatenates the cells under the first column's name. None stands for `row_counts[i]` blank cells."""
    present = [column for column in columns if column]
    values = tuple(dict.fromkeys(value for column in present for value in column.values))
    code_by_cell = {value: code for code, value in enumerate(values)} | {"": MISSING}
    codes = [
        np.array([code_by_cell[cell] for cell in column.cells])[column.codes] if column else np.full(count, MISSING)
        for column, count in zip(columns, row_counts, strict=True)
    ]
    declared = tuple(dict.fromkeys(name for column in present for name in column.declared_classes))
    return replace(present[0], codes=np.concatenate(codes).astype(np.int32), values=values, declared_classes=declared)


def align_channels(table: Table, reference: Table) -> Table:
    """Returns `table` with the channels of `reference`, if both name theirs. Raises DataError if one is absent."""
    keys, expected_keys = ([*map(normalize_column_name, item.channel_names)] for item in (table, reference))
    if not keys or not expected_keys or keys == expected_keys or not isinstance(table.inputs, np.ndarray):
        return table
    expected, actual = ", ".join(reference.channel_names), ", ".join(table.channel_names)
    if not {*expected_keys} <= {*keys}:
        message = f"expected the channels {expected} as in {reference.source}, got {actual}. Rename the columns."
        raise DataError([Problem(str(table.source), message)])
    log.info(f"{table.source}: only the channels of {reference.source} are used: {expected}.")
    inputs = np.ascontiguousarray(table.inputs[..., [keys.index(key) for key in expected_keys]])
    return replace(table, inputs=inputs, channel_names=reference.channel_names)
