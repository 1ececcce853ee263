"""Reading the files that one data flag names, and combining them into one table."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from common.config.migrations import read_stored_config
from common.config.run import RunConfig, list_paths
from common.data.checks import check_table
from common.data.concatenation import align_channels, concatenate_tables
from common.data.images import ImageFiles
from common.data.read import read_table_with_problems
from common.data.readers.file_lookup import is_file
from common.data.readers.split_column import UNASSIGNED
from common.data.readers.text import format_count
from common.data.table import CheckedTable, Column, Table
from common.model.run_files import CONFIG_FILE
from common.preparation.assigned_splits import select_scored_rows
from common.preparation.column_alignment import align_columns
from common.preparation.label_overlay import LabelOverlay
from common.utils.console import log
from common.utils.errors import DataError, Problem, TercetError

_MAX_PROBED_PATHS = 200


def read_files(
    paths: Sequence[Path],
    config: RunConfig,
    *,
    load_labels: bool = True,
    get_reference: Callable[[], Table | None] | None = None,
    reference: Table | None = None,
) -> tuple[list[Table], list[Problem]]:
    """Returns a table for each readable file, and the problems of all files. A repeated path counts once, last.

    Args:
        paths: The files or directories.
        config: Its `image_root`, `path_template` and `format` apply.
        load_labels: If false, the tables have no columns.
        get_reference: Reads the training data. It is called only if the training length settles a series file.
        reference: The training data, if it is already read. Named channels must match its own.
    """
    tables: list[Table] = []
    problems: list[Problem] = []
    for path in reversed({path.absolute(): path for path in reversed(paths)}.values()):
        first = reference or next(iter(tables), None)
        read = partial(
            read_table_with_problems,
            path,
            load_labels=load_labels,
            path_template=config.path_template,
            is_format_1=config.format == 1,
            get_series_length=partial(_get_series_length, first, get_reference),
        )
        # Predictions repeat the paths of the data that they were made for, but are usually saved elsewhere.
        roots = [other if other.is_dir() else other.parent for other in (path, *paths)] * (len(paths) > 1)
        try:
            table, row_problems = _read_with_image_roots(read, config.image_root, roots)
            problems += row_problems
            tables.append(align_channels(table, first) if first else table)
        except DataError as error:
            problems += error.problems
    return tables, problems


def _read_with_image_roots(
    read: Callable[..., tuple[Table, list[Problem]]], image_root: Path | None, other_roots: Sequence[Path]
) -> tuple[Table, list[Problem]]:
    """Reads with `image_root` or, if a list has no image there, with the first of `other_roots` that has some."""
    if not other_roots:
        return read(image_root=image_root)
    with suppress(DataError):
        result = read(image_root=image_root)
        if _has_image_files(result[0]) if result[0].kind == "image" else not result[1]:
            return result
    for root in dict.fromkeys(other_roots):
        with suppress(DataError):
            result = read(image_root=root)
            if result[0].kind == "image" and _has_image_files(result[0]):
                log.info(f"{result[0].source}: its images are in {root}.")
                return result
    return read(image_root=image_root)


def _has_image_files(table: Table) -> bool:
    if not isinstance(table.inputs, ImageFiles):
        return True
    return any(map(is_file, table.inputs.paths[:: len(table) // _MAX_PROBED_PATHS + 1]))


def concatenate_files(tables: Sequence[Table]) -> Table:
    """Returns all rows without labels, under a name for messages such as `data/a.csv + b.csv`."""
    if len(tables) == 1:
        return tables[0]
    name = " + ".join(table.source.absolute().name for table in tables)
    return replace(concatenate_tables(tables), source=tables[0].source.parent / name)


def combine_files(
    tables: Sequence[Table], config: RunConfig, check: Callable[[Table], CheckedTable] | None = None
) -> CheckedTable:
    """Checks the inputs and combines the labels. For the same content and column, the later file's label wins.

    `check` replaces `check_table`. Raises TercetError if an input is invalid or the files do not match.
    """
    check = check or partial(check_table, skip_bad=config.skip_bad)
    if len(tables) == 1:
        return check(tables[0])
    aligned, has_header = align_columns(tables, config)
    table, row_counts = concatenate_files(tables), [len(table) for table in tables]
    # The codes of this column tell which rows passed the check.
    checked = check(replace(table, columns=(Column("row", np.arange(len(table)), ()),)))
    rows, checked = checked.columns[0].codes, replace(checked, columns=())
    if not len(checked):
        return checked
    overlay = LabelOverlay(checked, np.repeat(np.arange(len(tables)), row_counts)[rows], config)
    columns = overlay.fold_tag_columns([overlay.combine_column(parts, rows, row_counts) for parts in aligned], aligned)
    combined = replace(checked.take(overlay.kept_rows), columns=tuple(columns), has_header=has_header)
    if (names := checked.split_names) is not None:
        combined = replace(combined, split_names=names[overlay.select_rows(~np.isin(names, ("", UNASSIGNED)))])
    shared = f"{format_count(overlay.shared_count, 'input')} in more than one file"
    changed = f"; later files changed {format_count(overlay.changed_count, 'label')}" if columns else ""
    log.info(f"{table.source}: {len(combined):,} rows, with {shared}{changed}.")
    return combined


def read_inference_data(
    paths: Sequence[Path], config: RunConfig, run_directory: Path | None = None, *, load_labels: bool = True
) -> Table:
    """Returns every row to predict or, with labels, the combined rows to score. Raises TercetError.

    The training data of `run_directory` is read only if the length of its series settles an ambiguous file.
    """
    get_reference = partial(_read_training_file, run_directory) if run_directory else None
    parts, problems = read_files(paths, config, load_labels=load_labels, get_reference=get_reference)
    if problems:
        raise DataError(problems)
    if not load_labels:
        return concatenate_files(parts)
    return select_scored_rows(parts[0] if len(parts) == 1 else combine_files(parts, config))


def _read_training_file(run_directory: Path) -> Table | None:
    """Returns the inputs of the first training file of a stored run, or None if it can no longer be read."""
    with suppress(TercetError, OSError, ValueError):
        config = RunConfig.model_validate(read_stored_config(run_directory / CONFIG_FILE))
        return next(iter(read_files(list_paths(config.data_train)[:1], config, load_labels=False)[0]), None)
    return None


def _get_series_length(table: Table | None, get_reference: Callable[[], Table | None] | None) -> int | None:
    table = table or (get_reference() if get_reference else None)
    if table is None or table.kind != "sequence" or np.isnan(inputs := np.asarray(table.inputs)).any():
        return None
    return int(inputs.shape[1])
