"""Using the splits that a file assigns to its rows, with a `split` column or with split directories."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np

from common.config.run import RunConfig
from common.data.label_values import is_placeholder
from common.data.readers.split_column import UNASSIGNED
from common.data.readers.text import format_count
from common.data.splits import LABELLED, SPLIT_DESCRIPTIONS, TEST, TRAIN, VAL
from common.data.table import Table
from common.preparation.column_alignment import find_label_columns
from common.utils.arrays import Array
from common.utils.console import log
from common.utils.errors import TercetError

_Table = TypeVar("_Table", bound=Table)
# By role, the assigned splits to use, in order of preference.
_PREFERENCES: dict[str, list[tuple[str, ...]]] = {
    TRAIN: [(TRAIN, UNASSIGNED)],
    LABELLED: [(TRAIN, UNASSIGNED)],
    VAL: [(VAL,), (UNASSIGNED,)],
    TEST: [(TEST,), (VAL,), (UNASSIGNED,)],
}


def apply_assigned_splits(tables: Mapping[str, _Table], config: RunConfig, notes: list[str]) -> dict[str, _Table]:
    """Moves the training file's validation and test rows to those splits, unless `tables` already has them.

    The other labelled tables are reduced to the rows of their role. `notes` receives a warning for unused rows.

    Raises:
        TercetError: A table has rows of several splits, but none for its role.
    """
    result = {
        name: select_split_rows(table, name, config, notes) if name in (VAL, TEST, LABELLED) else table
        for name, table in tables.items()
    }
    if (table := tables.get(TRAIN)) is None or (names := table.split_names) is None:
        return result
    result[TRAIN] = select_split_rows(table, TRAIN, config, notes, report_others=False)
    if len(result[TRAIN]) == len(table):
        return result
    has_label = _get_label_mask(table, config)
    for name in (VAL, TEST):
        if not len(rows := np.flatnonzero(names == name)):
            continue
        subject = f"{table.source}: {format_count(len(rows), f'{name} row')}"
        if name in tables:
            if tables[name].source != table.source:
                notes.append(f"{subject} left out, since --data-{name} gives the {SPLIT_DESCRIPTIONS[name]}.")
        elif not has_label[rows].any():
            notes.append(f"{subject} without labels: neither trained on nor scored. `tercet predict` labels them.")
        else:
            result[name] = _take_rows(table, rows)
    return result


def select_split_rows(
    table: _Table, role: str, config: RunConfig, notes: list[str], *, report_others: bool = True
) -> _Table:
    """Returns the rows to use as the split `role`. For `TEST`: the labelled test rows, or else the validation rows.

    Rows of a file that assigns no splits are always used. Raises TercetError as `apply_assigned_splits` does.
    """
    if (names := table.split_names) is None:
        return table
    has_label = _get_label_mask(table, config)
    preferred = next((group for group in _PREFERENCES[role] if has_label[np.isin(names, group)].any()), ())
    if role in (TRAIN, LABELLED):
        preferred = _PREFERENCES[role][0]
    is_selected, description = np.isin(names, (*preferred, "")), SPLIT_DESCRIPTIONS[role]
    if not is_selected.any() and len(present := np.unique(names)) == 1:
        notes.append(f"{table.source}: all rows are marked {present[0]}, and are used as {description}.")
        return replace(table, split_names=None)
    if not is_selected.any():
        expected = f"labelled rows marked {' or '.join(group[0] for group in _PREFERENCES[role])}"
        advice = "To use other rows, pass their own directory, or a file without the split column."
        raise TercetError(
            f"{table.source}: expected {expected} as {description}, got {_format_counts(names)}. {advice}"
        )
    if report_others and not is_selected.all():
        used, unused = _format_counts(names[is_selected]), _format_counts(names[~is_selected])
        notes.append(
            f"{table.source}: the file assigns splits. Rows used as {description}: {used}; left out: {unused}."
        )
    return _take_rows(table, np.flatnonzero(is_selected))


def select_scored_rows(table: _Table) -> _Table:
    """Returns the rows that `evaluate` and `certify` score, and logs which are left out."""
    notes: list[str] = []
    table = select_split_rows(table, TEST, RunConfig(), notes)
    for note in notes:
        log.warning(note)
    return table


def _take_rows(table: _Table, rows: Array) -> _Table:
    """Also drops the values of the other rows, which would count as classes or make a column look like free text."""
    table, columns = table.take(rows), []
    for column in table.columns:
        used = np.unique(column.codes[column.codes >= 0])
        codes = np.where(column.codes >= 0, np.searchsorted(used, column.codes), column.codes).astype(np.int32)
        columns.append(replace(column, codes=codes, values=tuple(column.values[code] for code in used)))
    return replace(table, columns=tuple(columns), split_names=None)


def _get_label_mask(table: Table, config: RunConfig) -> Array:
    has_label = np.full(len(table), not table.columns)
    for column in find_label_columns(table, config) or table.columns:
        missing = ("", "-1", *config.missing_values)
        is_label = [c in column.declared_classes or not (c in missing or is_placeholder(c)) for c in column.cells]
        has_label |= np.array(is_label)[column.codes]
    return has_label


def _format_counts(names: Array) -> str:
    counts = zip(*np.unique(names, return_counts=True), strict=True)
    return ", ".join(f"{count:,} {name or 'without a split'}" for name, count in counts)
