"""Keeping validation and test rows independent of the training rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from common.config.run import RunConfig
from common.data.copies import SeenRows, Usage, find_copies, group_copies
from common.data.splits import SPLIT_DESCRIPTIONS, TARGET, TEST, TRAIN, VAL, Split
from common.data.splitting import sample_holdout, sample_stratified_holdout, split_table, take_rows
from common.data.table import MISSING, CheckedTable, Column
from common.model.heads import Head
from common.model.labels import encode_labels, map_column_values
from common.preparation.heads import create_heads
from common.preparation.label_columns import select_label_columns
from common.preparation.seen_rows import collect_split_rows, load_ancestor_rows
from common.utils.arrays import Array
from common.utils.console import log
from common.utils.errors import TercetError


def separate_splits(config: RunConfig, tables: dict[str, CheckedTable]) -> dict[str, CheckedTable]:
    """Returns `tables` without seen rows in the validation and test splits, and with a holdout if the run needs one."""
    if config.merge.teachers or config.teacher:  # a student first needs the complete tables, and separates them itself
        return tables
    ancestors = load_ancestor_rows(config) if config.format > 1 else SeenRows()
    splits = drop_seen_rows(config, {name: Split(table) for name, table in tables.items()}, ancestors)
    tables = {name: split.table for name, split in splits.items()}
    # A validation split selects the epoch, adaptation or abstention score, or provides the only metrics.
    has_reward = config.reward or any(head.reward for head in config.heads.values())
    needs_validation = config.keep == "best" or TARGET in tables or has_reward or TEST not in tables
    if TRAIN in tables and VAL not in tables and needs_validation:
        tables |= _split_holdout(tables[TRAIN], config, ancestors)
    return tables


def drop_seen_rows(config: RunConfig, splits: Mapping[str, Split], ancestors: SeenRows) -> dict[str, Split]:
    """Returns `splits` without the validation and test rows that copy a row whose label the model uses.

    A split without new rows is removed, except a test split of the very same files, which asks for their score. Rows
    that were seen only without labels, as in adaptation, stay. A resumed format-1 run keeps all rows.
    """
    splits = dict(splits)
    if config.format == 1 or not splits.keys() & {VAL, TEST}:
        return splits
    seen = ancestors.merge(collect_split_rows(splits))
    for name in [name for name in (VAL, TEST) if name in splits]:
        table = splits[name].table
        # A test split that repeats the whole validation split is still scored, on the rows that did not train.
        for usage in (Usage.VALIDATED, Usage.TRAINED) if name == TEST else (Usage.TRAINED,):
            if not (is_copy := find_copies(table, seen.select_usage(usage), ignore_similar=True).is_copy).all():
                break
        if not is_copy.any():
            continue
        summary = (
            f"{is_copy.sum():,} of the {len(table):,} rows of the {SPLIT_DESCRIPTIONS[name]} are also in the training "
            f"{'or validation ' * (usage == Usage.VALIDATED)}data{' of this or an earlier run' * bool(ancestors)}, or "
            f"copy such rows. The first: {table.format_location(int(is_copy.argmax()))}."
        )
        if not is_copy.all():
            log.warning(f"{summary} They are left out of the {SPLIT_DESCRIPTIONS[name]}.")
            splits[name] = take_rows(splits[name], np.flatnonzero(~is_copy))
        elif name == VAL or not np.isin(table.digests, seen.digests).all():
            log.warning(f"{summary} The {SPLIT_DESCRIPTIONS[name]} is not used.")
            del splits[name]
        else:
            log.warning(f"{summary} The test scores do not estimate the accuracy on new data.")
    return splits


def sample_student_holdout(config: RunConfig, table: CheckedTable, labels: Array, ancestors: SeenRows) -> Array:
    """Returns a stratified mask of labelled rows, to test a student on. Rows that `ancestors` saw are excluded."""
    if config.format == 1 or not config.holdout:
        return sample_stratified_holdout(labels, table.digests, config.holdout, config.seed)
    groups = group_copies(table, probable=True)
    is_candidate, is_complete = _find_holdout_candidates(table, groups, ancestors, config.holdout)
    labels = np.where(is_candidate, labels, MISSING)
    if is_complete:
        return np.isin(groups, groups[labels >= 0])
    return sample_stratified_holdout(labels, groups, config.holdout, config.seed)


def sample_new_holdout(config: RunConfig, table: CheckedTable, columns: Sequence[Column], ancestors: SeenRows) -> Array:
    """As `sample_holdout`, but all copies of an input stay together, and rows that `ancestors` saw stay in training."""
    if config.format == 1 or not config.holdout:
        return sample_holdout(table, columns, config.holdout, config.seed)
    groups = group_copies(table, probable=True)
    mask, is_complete = _find_holdout_candidates(table, groups, ancestors, config.holdout)
    if mask.any() and not is_complete:
        rows = np.flatnonzero(mask)
        candidates = replace(table, digests=groups[rows])  # `sample_holdout` reads only the digests
        columns = [replace(column, codes=column.codes[rows]) for column in columns]
        mask[rows] = sample_holdout(candidates, columns, config.holdout, config.seed)
    return mask


def _split_holdout(table: CheckedTable, config: RunConfig, ancestors: SeenRows) -> dict[str, CheckedTable]:
    is_held_out = sample_new_holdout(config, table, _encode_holdout_columns(table, config), ancestors)
    if not is_held_out.any():
        if config.keep == "best":
            noun = "new rows" if ancestors else "rows"
            raise TercetError(f"{table.source}: too few {noun} to hold some out for --keep best. Give --data-val.")
        return {}
    log.info(f"{is_held_out.sum():,} of the {len(table):,} training rows are held out for validation (--holdout).")
    return dict(zip((TRAIN, VAL), split_table(table, is_held_out), strict=True))


def _find_holdout_candidates(
    table: CheckedTable, groups: Array, ancestors: SeenRows, fraction: float
) -> tuple[Array, bool]:
    """Returns a mask of the rows that no ancestor saw, and whether to hold all of them out instead of `fraction`.

    If no row is new, the candidates are those whose labels never trained an ancestor: usually its own holdout.
    """
    for usage in (Usage.UNLABELLED, Usage.TRAINED):
        is_copy = find_copies(table, ancestors.select_usage(usage), ignore_similar=True).is_copy
        if (is_candidate := ~np.isin(groups, groups[is_copy])).any():
            break
    count, subject = np.count_nonzero(is_candidate), "the initial model or a teacher"
    if not count:
        advice = "For a score on new rows, give --data-val or --data-test."
        log.warning(f"{table.source}: {subject} has seen all {len(table):,} rows, so none is held out. {advice}")
    elif usage == Usage.TRAINED:
        log.warning(f"{table.source}: no row is new. The holdout is from the {count:,} that did not train {subject}.")
    elif count < len(table):
        log.info(f"The holdout is from the {count:,} new rows, because {subject} has seen the others.")
    return is_candidate, usage == Usage.TRAINED and count <= 2 * fraction * len(table)


def _encode_holdout_columns(table: CheckedTable, config: RunConfig) -> list[Column]:
    """Returns the labels as they are read, so that the holdout does not depend on how the file spells them."""
    if config.format > 1:
        heads, _ = create_heads(config, table)
        labels = encode_labels(table, heads, [column.name for column in table.columns], warn=False)
        return [Column(head.name, labels[head.name], head.classes) for head in heads]
    columns = []
    for column in select_label_columns(config, table):
        values = map_column_values(Head(column.name, "softmax", (), column.name, ""), table, column)
        is_missing = np.array([value is None for value in values])[column.codes]
        columns.append(replace(column, codes=np.where(is_missing, MISSING, column.codes)))
    return columns
