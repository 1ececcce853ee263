"""Matching the label columns of several files that form one split."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from common.config.run import RunConfig
from common.data.label_values import is_number, is_placeholder, parse_boolean
from common.data.table import Column, Table, normalize_column_name
from common.model.heads import Head, LabelEncoding
from common.model.labels import combine_one_hot_columns
from common.model.tags import get_column_stem, join_tag_columns
from common.preparation.label_columns import is_prediction_column, select_label_columns
from common.utils.errors import DataError, Problem, TercetError


def align_columns(tables: Sequence[Table], config: RunConfig) -> tuple[list[list[Column | None]], bool]:
    """Returns, per combined column, each table's column or None, and whether a header names the columns.

    Columns are matched by name or, if either header is missing, by position.

    Raises:
        DataError: The positions do not match, or one file has class indices where another has class names.
    """
    tables = [replace(t, columns=tuple(c for c in t.columns if not is_prediction_column(c, t))) for t in tables]
    if not any(table.columns for table in tables):
        return [], False
    tables = _join_numbered_tags(_collapse_one_hot_groups(tables, config), config)
    first = next(table for table in tables if table.columns)
    aligned: dict[str, list[Column | None]] = {}
    for index, table in enumerate(tables):
        for key, column in zip(_match_columns(table, first, config), table.columns, strict=True):
            aligned.setdefault(key, [None] * len(tables))[index] = column
    for columns in aligned.values():
        _check_label_forms(tables, columns)
    return list(aligned.values()), first.has_header or len(aligned) > len(first.columns)


def find_label_columns(table: Table, config: RunConfig) -> list[Column]:
    """Returns the columns that training would select, or none if it would raise."""
    with suppress(TercetError):
        return select_label_columns(config, table)
    return []


def _get_keys(columns: Sequence[Column]) -> list[str]:
    return [normalize_column_name(column.name) for column in columns]


def _match_columns(table: Table, first: Table, config: RunConfig) -> list[str]:
    keys, first_keys = _get_keys(table.columns), _get_keys(first.columns)
    if table is first or not keys or (table.has_header and first.has_header):
        return keys
    if table.has_header:  # the multi-hot heads of a file without a header are `label1`, `label2`, ...
        keys = [re.sub(r"^label(?=[0-9]+$)", "task", key) for key in keys]
        if {*keys} & {*first_keys}:
            return keys
    for candidates in (first_keys, _get_keys(find_label_columns(first, config))):
        if len(candidates) == len(keys):
            return candidates
    expected = f"{len(first_keys)} label columns, as in {first.source}"
    advice = "Add a header to both files, so that their columns are matched by name."
    raise DataError([Problem(table.format_location(0), f"expected {expected}, got {len(keys)}. {advice}")])


def _collapse_one_hot_groups(tables: list[Table], config: RunConfig) -> list[Table]:
    """Replaces one-hot columns with their class column, if another file has that column, as predictions do."""
    groups = {c.name: c for table in tables for c in find_label_columns(table, config) if c.one_hot_columns}
    for name, group in groups.items():
        member_keys = [*map(normalize_column_name, group.one_hot_columns)]
        by_key = [dict(zip(_get_keys(table.columns), table.columns, strict=True)) for table in tables]
        has_members = [{*member_keys} <= columns.keys() for columns in by_key]
        if not any(
            normalize_column_name(name) in keys for keys, has in zip(by_key, has_members, strict=True) if not has
        ):
            continue
        head = Head(name, "softmax", (), name, "", encoding=LabelEncoding(one_hot_columns=group.one_hot_columns))
        for index in (index for index, has in enumerate(has_members) if has):
            combined = combine_one_hot_columns(tables[index], head, [by_key[index].pop(key) for key in member_keys])
            tables[index] = replace(tables[index], columns=(combined, *by_key[index].values()))
    return tables


def _join_numbered_tags(tables: list[Table], config: RunConfig) -> list[Table]:
    """Joins `tag1`, `tag2`, ... in every file, so that a later file replaces an input's tags as a whole."""
    if config.labels != "multi-hot" or config.columns:
        return tables
    selected = {column.name for table in tables for column in find_label_columns(table, config)}
    for stem in sorted(selected - {column.name for table in tables for column in table.columns}):
        for index, table in enumerate(tables):
            if members := [column for column in table.columns if get_column_stem(column) == stem]:
                others = [column for column in table.columns if get_column_stem(column) != stem]
                tables[index] = replace(table, columns=(join_tag_columns(stem, members), *others))
    return tables


def _check_label_forms(tables: Sequence[Table], columns: Sequence[Column | None]) -> None:
    indexed = named = None
    for table, column in zip(tables, columns, strict=True):
        labels = [value for value in column.values if not is_placeholder(value) and value != "-1"] if column else []
        if column and column.numbered and labels:
            indexed = table
        elif labels and not any(is_number(label) or parse_boolean(label) is not None for label in labels):
            named = table, labels[0]
    if indexed and named:
        message = f"expected class indices as in {indexed.source}, got {named[1]!r}. Spell the labels alike in both."
        raise DataError([Problem(str(named[0].source), message)])
