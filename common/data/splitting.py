"""Sampling of rows, and their division into splits."""

import random
from collections.abc import Sequence

import numpy as np

from common.data.splits import Split
from common.data.table import MISSING, CheckedTable, Column
from common.utils.arrays import Array, create_rng


def take_rows(split: Split, rows: Array) -> Split:
    return Split(split.table.take(rows), {head: labels[rows] for head, labels in split.labels.items()})


def sort_by_digest(split: Split) -> Split:
    """Sorts the rows by digest. A list's order often follows its labels, which must not reach the model."""
    return take_rows(split, np.argsort(split.table.digests, kind="stable"))


def sample_split(split: Split, limit: int, seed: int) -> Split:
    return take_rows(split, sample_rows(split, limit, seed))


def sample_rows(split: Split, limit: int, seed: int) -> Array:
    """Returns the indices of up to `limit` distinct inputs, in an order that depends only on content and `seed`."""
    digests, rows = np.unique(split.table.digests, return_index=True)
    # Multiplying by an odd number permutes the digests, so a smaller sample is a prefix of a larger one.
    multiplier = create_rng(seed, "sample").integers(2**63, dtype=np.uint64) * np.uint64(2) + np.uint64(1)
    return rows[np.argsort(digests * multiplier)[:limit]]


def sample_stratified(labels: Array, count: int, rng: np.random.Generator, *, all_classes: bool = True) -> Array:
    """Returns a stratified mask of `count` labelled rows. `all_classes` first takes one row of each class."""
    rows, rank, class_size = _shuffle_within_classes(labels, rng)
    priority = (rank + (0 if all_classes else 0.5)) / class_size
    return np.isin(np.arange(len(labels)), rows[np.lexsort((rng.random(len(rows)), priority))[:count]])


def sample_balanced(labels: Array, count: int, rng: np.random.Generator) -> Array:
    """Returns the sorted indices of `count` labelled rows, with as equal a number per class as possible."""
    rows, rank, _ = _shuffle_within_classes(labels, rng)
    return np.sort(rows[np.argsort(rank, kind="stable")[:count]])


def _shuffle_within_classes(labels: Array, rng: np.random.Generator) -> tuple[Array, Array, Array]:
    """Returns the labelled rows' indices sorted by class, their random ranks in the class, and the class sizes."""
    rows = rng.permutation(np.flatnonzero(labels >= 0))
    rows = rows[np.argsort(labels[rows], kind="stable")]
    _, starts, sizes = np.unique(labels[rows], return_index=True, return_counts=True)
    return rows, np.arange(len(rows)) - starts.repeat(sizes), sizes.repeat(sizes)


def sample_stratified_holdout(labels: Array, groups: Array, fraction: float, seed: int) -> Array:
    """As `sample_holdout`, but of the labelled rows only, and in the classes' proportions."""
    rng = create_rng(seed, "holdout")
    required = sample_stratified(labels, len(np.unique(labels[labels >= 0])), rng)
    eligible = np.where(np.isin(groups, groups[required]), MISSING, labels)
    mask = sample_stratified(eligible, round(fraction * np.count_nonzero(labels >= 0)), rng, all_classes=False)
    return np.isin(groups, groups[mask])


def sample_like_python_shuffle(row_count: int, count: int, seed: int) -> Array:
    """Returns a mask of the first `count` rows after `random.shuffle`, as Deep Gamblers splits its test set."""
    rows = list(range(row_count))
    random.Random(seed).shuffle(rows)
    return np.isin(np.arange(row_count), rows[:count])


def split_table(table: CheckedTable, mask: Array) -> tuple[CheckedTable, CheckedTable]:
    """Returns the rows outside `mask`, and the rows in it."""
    return table.take(np.flatnonzero(~mask)), table.take(np.flatnonzero(mask))


def sample_holdout(table: CheckedTable, label_columns: Sequence[Column], fraction: float, seed: int) -> Array:
    """Returns a mask of about `fraction` of the rows. Duplicates stay together; each class keeps a training row."""
    unique, group = np.unique(table.digests, return_inverse=True)
    rank = create_rng(seed, "holdout").permutation(len(unique))[group]
    order = np.argsort(-rank, kind="stable")
    required = [order[np.unique(column.codes[order], return_index=True)[1]] for column in label_columns]
    return (rank < int(fraction * len(unique))) & ~np.isin(group, group[np.concatenate([order[:1], *required])])
