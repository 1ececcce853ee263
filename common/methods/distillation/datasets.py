"""The student's splits, with labels encoded as the teacher encodes them."""

from collections.abc import Mapping

import numpy as np

from common.config.run import RunConfig
from common.data.concatenation import concatenate_tables
from common.data.copies import SeenRows
from common.data.splits import LABELLED, TARGET, TEST, TRAIN, VAL, Split
from common.data.splitting import sort_by_digest, take_rows
from common.data.table import MISSING, CheckedTable, Column
from common.model.labels import encode_split
from common.model.model import Model
from common.preparation.holdout import drop_seen_rows, sample_new_holdout
from common.preparation.seen_rows import load_ancestor_rows
from common.utils.console import log
from common.utils.errors import DataError, TercetError

_TRAINING_SPLITS = (TRAIN, LABELLED, TARGET)


def create_student_splits(config: RunConfig, tables: Mapping[str, CheckedTable], teacher: Model) -> dict[str, Split]:
    """Returns the splits. `TRAIN` concatenates all training rows, with `MISSING` labels for the unlabelled ones.

    Raises:
        TercetError: A training label is not a class of the teacher, or `keep` is best without validation rows.
    """
    splits = {name: _encode_table(name, table, teacher) for name, table in tables.items()}
    ancestors = load_ancestor_rows(config)
    splits = drop_seen_rows(config, splits, ancestors)
    has_reward = any(head.reward for head in teacher.heads)
    if TRAIN in splits and VAL not in splits and (config.keep == "best" or has_reward or TEST not in splits):
        splits |= _split_holdout(config, splits[TRAIN], teacher, ancestors)
    if config.keep == "best" and VAL not in splits:
        raise TercetError("--keep best needs labelled validation data. Give --data-val.")
    parts = [sort_by_digest(splits[n]) if n == TARGET else splits[n] for n in _TRAINING_SPLITS if n in splits]
    labels = {head.name: np.concatenate([part.labels[head.name] for part in parts]) for head in teacher.heads}
    splits[TRAIN] = Split(concatenate_tables([part.table for part in parts]), labels)
    return {name: splits[name] for name in (TRAIN, VAL, TEST, TARGET) if name in splits}


def _encode_table(name: str, table: CheckedTable, teacher: Model) -> Split:
    heads = teacher.heads
    if name not in _TRAINING_SPLITS:
        return encode_split(table, heads, teacher.columns)
    if name == TARGET or not table.columns:
        return Split(table, {head.name: np.full(len(table), MISSING, np.int32) for head in heads})
    try:
        return encode_split(table, heads, teacher.columns, [head.name for head in heads])
    except DataError as error:
        advice = "The student has the classes of --teacher. To ignore this file's labels, give it as --data-target."
        raise TercetError(f"{error}\n{advice}") from error


def _split_holdout(config: RunConfig, split: Split, teacher: Model, ancestors: SeenRows) -> dict[str, Split]:
    """Holds out labelled rows whose labels did not train the teacher, if there are any."""
    if not any((labels >= 0).any() for labels in split.labels.values()):
        return {}
    columns = [Column(head.name, split.labels[head.name], head.classes) for head in teacher.heads]
    is_held_out = sample_new_holdout(config, split.table, columns, ancestors)
    if not is_held_out.any():
        return {}
    log.info(f"{is_held_out.sum():,} of the {len(split):,} training rows are held out for validation (--holdout).")
    return {TRAIN: take_rows(split, np.flatnonzero(~is_held_out)), VAL: take_rows(split, np.flatnonzero(is_held_out))}
