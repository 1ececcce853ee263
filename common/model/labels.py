"""Encoding a table's label columns as one class index per head and row."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from common.data.label_values import fold_label, is_number, is_placeholder, parse_boolean, split_tags
from common.data.splits import Split
from common.data.table import MISSING, CheckedTable, Column, Table, find_column, group_repeated_rows
from common.model.cells import InvalidLabelError, create_cell_reader
from common.model.heads import Head, LabelEncoding
from common.model.tags import extend_separators, get_column_stem, join_tag_columns
from common.utils.arrays import Array
from common.utils.console import log
from common.utils.errors import DataError, Problem, TercetError, format_suggestion


def check_has_labels(table: Table) -> None:
    if not table.columns:
        raise TercetError(f"{table.source}: expected labels, found none. Give a labelled list or class directories.")


def map_column_values(head: Head, table: Table, column: Column) -> list[str | None]:
    """Returns the class name, or None if unlabelled, for each of `column.cells`. Raises DataError."""
    read_cell = create_cell_reader(head, column)
    values: list[str | None] = []
    errors = {}
    for index, cell in enumerate(column.cells):
        try:
            values.append(read_cell(cell))
        except InvalidLabelError as error:
            values.append(None)
            errors[index] = str(error)
    _raise_cell_errors(table, column, errors)
    return values


def encode_head_labels(table: Table, head: Head, column: Column, *, declared: bool = False) -> Array:
    """Returns one int32 class index per row, with `MISSING` for unlabelled rows.

    An unknown class raises DataError if `declared` is true. Otherwise its index is `len(head.classes)`, which no
    prediction can match.
    """
    values = map_column_values(head, table, column)
    indices = {name: index for index, name in enumerate(head.classes)}
    if head.numbered and column.numbered:
        indices = {str(index): index for index in indices.values()}
    if head.kind == "sigmoid":
        indices = {value: int(bool(parse_boolean(value))) for value in values if value is not None} | indices
    class_count = len(head.classes)
    lookup = np.array([MISSING if value is None else indices.get(value, class_count) for value in values], np.int32)
    if declared:
        span = f"{head.classes[0]} to {head.classes[-1]}" if column.numbered else ", ".join(head.classes[:12])
        expected, cells = f"expected one of the {class_count} declared classes ({span})", column.cells
        unknown = np.flatnonzero(lookup == class_count).tolist()
        _raise_cell_errors(table, column, {index: f"{expected}, got {cells[index]!r}." for index in unknown})
    return lookup[column.codes]


def find_head_column(table: Table, head: Head, training_columns: Sequence[str]) -> tuple[Head, Column | None]:
    """Returns the head's column in `table`, and the head with the encoding that applies to that column."""
    encoding = head.encoding or LabelEncoding()
    members = [find_column(table, name, training_columns) for name in encoding.one_hot_columns]
    if members and all(members):
        return head, combine_one_hot_columns(table, head, [member for member in members if member])
    column = find_column(table, head.column, training_columns)
    if not column and encoding.tag is not None:
        numbered = [other for other in table.columns if get_column_stem(other) == head.column]
        column = join_tag_columns(head.column, numbered) if numbered else None
    if not column and encoding.tag is not None:  # predictions have one yes-or-no column per tag
        return replace(head, encoding=replace(encoding, tag=None)), find_column(table, head.name, training_columns)
    return head, column


def get_yes_mask(column: Column) -> Array:
    return np.array([bool(parse_boolean(cell)) for cell in column.cells])[column.codes]


def combine_one_hot_columns(table: Table, head: Head, members: Sequence[Column]) -> Column:
    """Returns the column of class names that `members` encode. A row without a yes is unlabelled."""
    for member in members:
        invalid = [(i, cell) for i, cell in enumerate(member.cells) if parse_boolean(cell) is None and cell != "-1"]
        errors = {
            i: f"expected 0 or 1 in a one-hot column, got {cell!r}." for i, cell in invalid if not is_placeholder(cell)
        }
        _raise_cell_errors(table, member, errors)
    is_yes = np.stack([get_yes_mask(member) for member in members], axis=1)
    if len(rows := np.flatnonzero(is_yes.sum(axis=1) > 1)):
        message = f"expected one class in the one-hot columns of {head.name!r}, got several."
        raise DataError([Problem(table.format_location(row), message) for row in rows])
    class_by_column = (head.encoding or LabelEncoding()).one_hot_columns
    classes = tuple(class_by_column.values())
    codes = np.where(is_yes.any(axis=1), is_yes.argmax(axis=1), MISSING).astype(np.int32)
    return Column(head.column, codes, classes, declared_classes=classes, one_hot_columns=class_by_column)


def encode_labels(
    table: Table,
    heads: Sequence[Head],
    training_columns: Sequence[str],
    declared: Sequence[str] = (),
    *,
    warn: bool = True,
) -> dict[str, Array]:
    """Returns the class indices by head name. They are all `MISSING` if the table lacks the head's column."""
    check_has_labels(table)
    sources: list[tuple[Head, Column | None]] = []
    for head in heads:  # consecutive tags share their column, which may be costly to join
        column = sources[-1][1] if sources else None
        is_shared = column and column.name == head.column and head.encoding and head.encoding.tag is not None
        sources.append((head, column) if is_shared else find_head_column(table, head, training_columns))
    if not any(column for _, column in sources):
        suggestion = format_suggestion(heads[0].column, [column.name for column in table.columns])
        raise TercetError(f"{table.source}: expected the label column {heads[0].column!r}, found none. {suggestion}")
    sources = _match_tag_separators(table, sources, warn=warn)
    labels, groups = {}, group_repeated_rows(table) if any(head.is_tag for head in heads) else None
    for head, column in sources:
        if not column:
            if warn:
                log.warning(f"{table.source}: there is no column {head.column!r}, so {head.name!r} is not scored.")
            labels[head.name] = np.full(len(table), MISSING, np.int32)
            continue
        indices = encode_head_labels(table, head, column, declared=head.name in declared)
        if warn:
            _check_unknown_classes(table, head, column, indices)
        if groups is not None and head.is_tag:  # one row per tag: an input has the tags of all its rows
            yes_index = next((index for index, name in enumerate(head.classes) if parse_boolean(name)), 1)
            indices[np.isin(groups, groups[indices == yes_index])] = yes_index
        labels[head.name] = indices
    return labels


def encode_split(
    table: CheckedTable, heads: Sequence[Head], training_columns: Sequence[str], declared: Sequence[str] = ()
) -> Split:
    """Returns the rows with their labels. In a list with one row per tag, each input's rows become one."""
    labels = encode_labels(table, heads, training_columns, declared)
    if not any(head.is_tag for head in heads) or (groups := group_repeated_rows(table)) is None:
        return Split(table, labels)
    for indices in labels.values():  # a class may be written on only one of an input's rows
        group_labels = np.full(len(table), MISSING, np.int32)
        np.maximum.at(group_labels, groups, indices)
        indices[:] = np.where(indices == MISSING, group_labels[groups], indices)
    rows = np.sort(np.unique(np.stack([groups, *labels.values()], axis=1), axis=0, return_index=True)[1])
    return Split(table.take(rows), {name: indices[rows] for name, indices in labels.items()})


def count_observed_classes(labels: Array) -> int:
    return len(np.unique(labels[labels != MISSING]))


def _match_tag_separators(
    table: Table, sources: Sequence[tuple[Head, Column | None]], *, warn: bool
) -> list[tuple[Head, Column | None]]:
    """Adds the separators that this table uses to each tag head's, and warns of tags that have no head."""
    result = list(sources)
    by_column: dict[str, list[tuple[int, LabelEncoding, Column]]] = {}
    for index, (head, column) in enumerate(sources):
        if column and head.encoding and head.encoding.tag is not None:
            by_column.setdefault(column.name, []).append((index, head.encoding, column))
    for members in by_column.values():
        _, first, column = members[0]
        tags = [encoding.tag or "" for _, encoding, _ in members]
        separators = extend_separators(column.values, first.separators, tags)
        for index, encoding, _ in members:
            result[index] = replace(sources[index][0], encoding=replace(encoding, separators=separators)), column
        known = {*map(fold_label, (*tags, *first.missing, "-1"))}
        found = {tag for cell in column.values for tag in split_tags(cell, separators)} if warn else set()
        if unknown := sorted(tag for tag in found if fold_label(tag) not in known and not is_placeholder(tag)):
            examples = ", ".join(map(repr, unknown[:5]))
            log.warning(f"{table.source}, column {column.name}: tags without a head are not scored: {examples}.")
    return result


def _check_unknown_classes(table: Table, head: Head, column: Column, labels: Array) -> None:
    rows = np.flatnonzero(labels == len(head.classes))
    if not len(rows):
        return
    value = column.cells[column.codes[rows[0]]]
    example = f"{value!r} ({table.format_location(rows[0], column if column.origins is not None else None)})"
    if len(rows) == (labels != MISSING).sum() and bool(is_number(head.classes[0])) != bool(is_number(value)):
        raise TercetError(
            f"{table.source}: expected classes such as {head.classes[0]!r} for {head.name!r}, got {example}. "
            "Spell the labels as the training data does."
        )
    log.warning(
        f"{head.name}: {len(rows):,} rows have a class that training lacks and count as errors, e.g. {example}."
    )


def _raise_cell_errors(table: Table, column: Column, errors: dict[int, str]) -> None:
    """Raises DataError for each row whose cell is a key of `errors`, which holds indices into `column.cells`."""
    if not errors:
        return
    indices = column.codes % len(column.cells)
    rows = np.flatnonzero(np.isin(indices, list(errors)))
    if problems := [Problem(table.format_location(row, column), errors[indices[row]]) for row in rows]:
        raise DataError(problems)
