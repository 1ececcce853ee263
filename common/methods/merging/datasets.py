"""The student's splits: reading, concatenating, holding out test rows, and masking labels for experiments."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from common.config.run import RunConfig
from common.data.concatenation import concatenate_tables
from common.data.copies import SeenRows
from common.data.splits import LABELLED, TARGET, TEST, TRAIN, VAL, Split
from common.data.splitting import sample_stratified, take_rows
from common.data.table import MISSING, CheckedTable, find_column
from common.model.heads import Head
from common.model.labels import encode_labels, map_column_values
from common.preparation.datasets import read_tables
from common.preparation.holdout import drop_seen_rows, sample_student_holdout
from common.preparation.seen_rows import load_ancestor_rows
from common.utils.arrays import Array, create_rng
from common.utils.console import log
from common.utils.errors import TercetError

TRAINING_SPLITS, EVAL_SPLITS = (TRAIN, TARGET, LABELLED), (VAL, TEST)

_DEFAULT_LABELLED_FRACTION = 0.02


def read_merge_tables(config: RunConfig) -> dict[str, CheckedTable]:
    """Reads every data file without a holdout, in the row order that a probabilities file must follow.

    Raises:
        TercetError: There is no training data, both `-data` and `--data-train` are set, or `-inputsize` is wrong.
    """
    if config.merge.data and config.data_train:
        raise TercetError("Expected -data or --data-train, got both. Give further unlabelled rows as --data-target.")
    overrides = {"data_train": config.merge.data or config.data_train, "classes": None, "holdout": 0, "keep": "last"}
    tables = read_tables(config.model_copy(update=overrides))
    if not tables.keys() & set(TRAINING_SPLITS):
        raise TercetError("Expected rows for the student to learn from. Give -data, --data-train or --data-target.")
    table = next(tables[name] for name in TRAINING_SPLITS if name in tables)
    channels = table.inputs.shape[-1] if isinstance(table.inputs, np.ndarray) else 3
    if config.merge.channels not in (None, channels):
        advice = "Series with several channels go in a .ts or an .npz file."
        raise TercetError(f"{table.source}: -inputsize is {config.merge.channels}, the data's is {channels}. {advice}")
    return {name: tables[name] for name in (*TRAINING_SPLITS, *EVAL_SPLITS) if name in tables}


def create_student_splits(
    config: RunConfig, tables: Mapping[str, CheckedTable], head: Head, columns: Sequence[str]
) -> dict[str, Split]:
    """Returns the splits. `TRAIN` concatenates all training rows, with hidden labels set to `MISSING`."""
    splits = {name: _create_split(table, head, columns, config, name in EVAL_SPLITS) for name, table in tables.items()}
    fraction = config.merge.labelled_share
    if fraction is None and config.merge.data and (splits[TRAIN].labels[head.name] >= 0).all():
        fraction = _DEFAULT_LABELLED_FRACTION
    ancestors = load_ancestor_rows(config)
    splits = drop_seen_rows(config, splits, ancestors)
    if TRAIN in splits and TEST not in splits and (config.merge.data or VAL not in splits):
        splits |= _split_holdout(splits[TRAIN], head.name, config, ancestors)
    parts = [splits[name] for name in TRAINING_SPLITS if name in splits]
    labels = np.concatenate([part.labels[head.name] for part in parts])
    if fraction is not None:
        labels = _mask_labels(labels, fraction, config)
    splits[TRAIN] = Split(concatenate_tables([part.table for part in parts]), {head.name: labels})
    return {name: splits[name] for name in (TRAIN, TARGET, *EVAL_SPLITS) if name in splits}


def _mask_labels(labels: Array, fraction: float, config: RunConfig) -> Array:
    label_count, class_count = math.ceil(round(fraction * len(labels), 6)), len(np.unique(labels[labels >= 0]))
    if 0 < label_count < class_count and config.merge.label_every_class:
        log.warning(
            f"-plabel {fraction:g} gives {label_count} labels for {class_count} classes, so each class gets one, "
            f"which is {class_count / len(labels):.1%} of the rows. To disable, add --merge.label-every-class false."
        )
        label_count = class_count
    is_visible = sample_stratified(labels, label_count, create_rng(config.seed, "labelled"))
    return np.where(is_visible, labels, MISSING).astype(np.int32)


def _create_split(table: CheckedTable, head: Head, columns: Sequence[str], config: RunConfig, is_eval: bool) -> Split:
    """Encodes the labels. With `--classes`, drops rows of other classes; without it, an unknown class is an error."""
    if not table.columns and not is_eval:
        return Split(table, {head.name: np.full(len(table), MISSING, np.int32)})
    if config.classes and table.columns and (column := find_column(table, head.column, columns)):
        values = map_column_values(head, table, column)
        is_excluded = np.array([name is not None and name not in head.classes for name in values])[column.codes]
        if is_excluded.all():
            raise TercetError(f"{table.source}: expected rows of the classes {', '.join(head.classes)}, found none.")
        if is_excluded.any():
            log.info(f"{table.source}: {is_excluded.sum():,} rows of other classes than the student's are left out.")
            table = table.take(np.flatnonzero(~is_excluded))
    try:
        return Split(table, encode_labels(table, [head], columns, () if is_eval else [head.name]))
    except TercetError as error:
        advice = "The student has the teachers' classes. Name them with --classes to leave out the rows of others."
        raise error if is_eval else TercetError(f"{error}\n{advice}") from None


def _split_holdout(split: Split, head_name: str, config: RunConfig, ancestors: SeenRows) -> dict[str, Split]:
    """Splits off test rows. Duplicate inputs stay in one split, and every class keeps a labelled training row."""
    is_test = sample_student_holdout(config, split.table, split.labels[head_name], ancestors)
    if not is_test.any():
        return {}
    log.info(f"{is_test.sum():,} labelled rows are held out to test the student (--holdout).")
    return {TRAIN: take_rows(split, np.flatnonzero(~is_test)), TEST: take_rows(split, np.flatnonzero(is_test))}
