"""Reading and validating all of a run's data before training starts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from common.config.run import RunConfig, list_paths
from common.data.checks import check_table, convert_to_format_1
from common.data.splits import LABELLED, TARGET, TEST, TRAIN, VAL, Split
from common.data.table import CheckedTable, Table
from common.model.heads import Head, LabelEncoding
from common.model.labels import encode_labels, find_head_column, map_column_values
from common.model.model import Model
from common.preparation.assigned_splits import apply_assigned_splits
from common.preparation.data_files import combine_files, read_files
from common.preparation.holdout import separate_splits
from common.preparation.job import Job
from common.preparation.label_columns import select_label_columns
from common.utils.console import log
from common.utils.errors import DataError, Problem, TercetError, format_suggestion


def read_tables(config: RunConfig) -> dict[str, CheckedTable]:
    """Returns the configured splits by name. The target split is read without labels.

    Raises:
        DataError: With the problems of all splits together.
    """
    sources = {
        TRAIN: (config.data_train, config.image_train),
        VAL: (config.data_val, config.image_val),
        TEST: (config.data_test, None),
        TARGET: (config.data_target, None),
        LABELLED: (config.data_target_labelled, None),
    }
    tables: dict[str, CheckedTable] = {}
    problems: list[Problem] = []
    for name, (paths, root) in sources.items():
        try:
            if paths:
                split_config = config.model_copy(update={"image_root": root or config.image_root})
                reference = next(iter(tables.values()), None)
                parts = _read_parts(list_paths(paths), split_config, reference, load_labels=name != TARGET)
                checked = combine_files(parts, config)
                tables[name] = convert_to_format_1(checked) if config.format == 1 else checked
        except DataError as error:
            problems += error.problems
    if problems:
        raise DataError(problems)
    notes: list[str] = []
    tables = apply_assigned_splits(tables, config, notes)
    for note in notes:
        log.warning(note)
    if TRAIN in tables and config.classes:
        tables |= _select_classes(config, tables)
    return separate_splits(config, tables)


def _read_parts(paths: Sequence[Path], config: RunConfig, reference: Table | None, *, load_labels: bool) -> list[Table]:
    parts, problems = read_files(paths, config, load_labels=load_labels, reference=reference)
    if problems:
        raise DataError(problems)
    return parts


def _select_classes(config: RunConfig, tables: Mapping[str, CheckedTable]) -> dict[str, CheckedTable]:
    """Returns the labelled splits, reduced to the rows whose label is in `config.classes`."""
    train, classes = tables[TRAIN], config.classes or ()
    (column,) = select_label_columns(config, train)
    encoding = (
        LabelEncoding(config.missing_values, one_hot_columns=column.one_hot_columns) if config.format > 1 else None
    )
    if encoding and (column.declared_classes or config.label_case == "keep" or min(map(len, classes)) == 1):
        encoding = replace(encoding, ignore_case=config.label_case == "ignore")
    head = Head(column.name, "softmax", classes, column.name, "", encoding=encoding)
    values = map_column_values(head, train, column)
    for name in classes:
        if name not in values:
            suggestion = format_suggestion(name, column.values)
            raise TercetError(f"--classes: {train.source} has no class {name!r}. {suggestion}")
    columns = [column.name for column in train.columns]
    return {name: _filter_classes(tables[name], head, columns) for name in tables if name != TARGET}


def _filter_classes(table: CheckedTable, head: Head, columns: Sequence[str]) -> CheckedTable:
    """Keeps the rows whose label is a class of `head`. `columns` names the training columns."""
    if not (column := find_head_column(table, head, columns)[1]):
        return table
    classes = head.classes
    rows = np.flatnonzero(
        np.array([value in classes for value in map_column_values(head, table, column)])[column.codes]
    )
    if not len(rows):
        raise TercetError(f"{table.source}: expected rows of the classes {', '.join(classes)}, found none.")
    return table.take(rows)


def read_labelled_target(job: Job, model: Model) -> Split | None:
    """Returns the target split with labels, or None. Only final metrics use them, so invalid labels only warn."""
    unlabelled = job.get_target().table
    try:
        paths = list_paths(job.config.data_target) or [unlabelled.source]
        parts = _read_parts(paths, job.config, unlabelled, load_labels=True)
        if not any(part.columns for part in parts):
            return None
        if len(parts) == 1 and list(parts[0].items) == list(unlabelled.items):
            checked = replace(unlabelled, columns=parts[0].columns, has_header=parts[0].has_header)
        else:
            checked = combine_files(parts, job.config, partial(check_table, skip_bad=True))
        return Split(checked, encode_labels(checked, model.heads, model.columns))
    except TercetError as error:
        log.warning(f"The target is not scored. {error}")
        return None
