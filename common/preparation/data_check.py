"""The analysis behind `tercet check`: the checks of a training run, with every problem collected."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np

from common.config.run import RunConfig, list_paths
from common.data.checks import inspect_table
from common.data.copies import SeenRows, find_copies
from common.data.splits import TARGET, TRAIN
from common.data.summary import DatasetSummary
from common.data.table import CheckedTable, Column, Table
from common.model.heads import Head
from common.model.labels import encode_labels, encode_split, find_head_column
from common.preparation.assigned_splits import apply_assigned_splits
from common.preparation.data_files import combine_files, read_files
from common.preparation.heads import create_heads
from common.preparation.label_summary import collect_class_warnings, collect_label_warnings, format_heads
from common.utils.errors import DataError, Problem, TercetError

_UNKNOWN_CLASS = "(not in the training data)"


def summarize_splits(splits: Mapping[str, Path | Sequence[Path]], config: RunConfig | None = None) -> DatasetSummary:
    """Reads and checks each split. The first is the training data, from which `config` plans the heads."""
    summary, config, first_name = DatasetSummary(), config or RunConfig(), next(iter(splits))
    for name, paths in splits.items():
        parts, problems = read_files(list_paths(paths), config, reference=summary.tables.get(first_name))
        summary.problems += problems
        if parts:
            with _collect_problems(summary, parts[0].source):
                summary.checked[name] = combine_files(parts, config, partial(_inspect_inputs, summary))
                summary.tables[name] = parts[0] if len(parts) == 1 else summary.checked[name]
    with _collect_problems(summary, list_paths(splits[first_name])[0]):
        _assign_splits(summary, first_name, config)
    if (train := summary.tables.get(first_name)) is not None:
        heads: Sequence[Head] = ()
        declared: list[str] = []
        if train.columns:
            with _collect_problems(summary, train.source):
                checked = summary.checked[first_name]  # as in training, unless some images failed to load
                heads, declared = create_heads(
                    config, checked if len(checked) == len(train) else train, summary.warnings
                )
        summary.warnings += collect_class_warnings(heads)
        for name, table in summary.tables.items():
            if (expected := _describe_input_shape(train)) != (actual := _describe_input_shape(table)):
                message = f"expected {expected} as in {train.source}, got {actual}."
                summary.problems.append(Problem(str(table.source), message))
            elif heads and table.columns and name != TARGET:
                with _collect_problems(summary, table.source):
                    _check_labels(summary, name, heads, [column.name for column in train.columns], declared)
    for first, second in combinations(summary.checked.values(), 2):
        if len(
            rows := np.flatnonzero(
                find_copies(
                    second, SeenRows.from_digests(first.digests, signatures=first.signatures), ignore_similar=True
                ).is_copy
            )
        ):
            detail = f"{len(rows):,} of {len(second):,} inputs are also in {first.source}"
            summary.warnings.append(f"{second.source}: {detail}. First: {second.format_location(rows[0])}.")
    return summary


def _inspect_inputs(summary: DatasetSummary, table: Table) -> CheckedTable:
    checked, failures = inspect_table(table)
    summary.problems += failures
    return checked


def _assign_splits(summary: DatasetSummary, first_name: str, config: RunConfig) -> None:
    """Applies the files' own splits as training does. The table `first_name` is the training data."""
    roles = {TRAIN if name == first_name else name: name for name in summary.tables}
    tables = apply_assigned_splits(
        {role: summary.tables[name] for role, name in roles.items()}, config, summary.warnings
    )
    checked = {role: summary.checked[name] for role, name in roles.items()}
    with suppress(TercetError):  # every image of a split failed to load, which is already a problem
        checked = apply_assigned_splits(checked, config, [])
    summary.tables = {roles.get(role, role): table for role, table in tables.items() if role in checked}
    summary.checked = {roles.get(role, role): checked[role] for role in tables if role in checked}


@contextmanager
def _collect_problems(summary: DatasetSummary, source: Path) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        summary.problems += error.problems
    except TercetError as error:
        summary.problems.append(Problem(str(source), str(error).removeprefix(f"{source}: ")))


def _check_labels(
    summary: DatasetSummary, name: str, heads: Sequence[Head], columns: Sequence[str], declared: Sequence[str]
) -> None:
    table, checked = summary.tables[name], summary.checked[name]
    labels = encode_labels(table, heads, columns, declared, warn=False)
    summary.labels[name] = [
        Column(head.name, labels[head.name], (*head.classes, _UNKNOWN_CLASS))
        for head in heads
        if find_head_column(table, head, columns)[1]
    ]
    if len(checked):
        split = encode_split(checked, heads, columns, declared)
        summary.warnings += collect_label_warnings(heads, split)
        summary.heads = summary.heads or format_heads(heads, split, columns)


def _describe_input_shape(table: Table) -> str:
    if not isinstance(table.inputs, np.ndarray):
        return "images"
    return f"{table.kind}s of {table.inputs.shape[-1]} {'values' if table.kind == 'vector' else 'channels'}"
