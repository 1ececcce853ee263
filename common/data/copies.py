"""Decides which rows are copies: of each other, or of the rows that a model has seen."""

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from common.data.checks import find_shared_rows
from common.data.signatures import find_matches, group_near_duplicates
from common.data.table import CheckedTable
from common.utils.arrays import Array

# Sets without copies were measured at up to 3.5 % default matches and 10 % probable matches.
_MAX_CLEAN_FRACTION, _MAX_CLEAN_PROBABLE_FRACTION, _MIN_SYSTEMATIC_COUNT = 0.05, 0.25, 4
# A larger group consists of similar images, as from a fixed camera, and not of copies of one image.
_MAX_GROUP_SIZE = 24


class Usage(IntEnum):
    """How a model used a row. The values are stored. Of several usages, the largest applies."""

    UNKNOWN = 0  # counts as TRAINED
    UNLABELLED = 1
    VALIDATED = 2
    TRAINED = 3


@dataclass(frozen=True)
class SeenRows:
    """N distinct inputs that a model or one of its ancestors used.

    Attributes:
        digests: N uint64, sorted.
        usages: N uint8 values of `Usage`.
        signatures: N×K, with zeros for a row whose signature is unavailable. K is 0 if none is available.
    """

    digests: Array = field(default_factory=lambda: np.zeros(0, np.uint64))
    usages: Array = field(default_factory=lambda: np.zeros(0, np.uint8))
    signatures: Array = field(default_factory=lambda: np.zeros((0, 0), np.float16))

    def __len__(self) -> int:
        return len(self.digests)

    @classmethod
    def from_digests(
        cls, digests: Array, usages: Array | Usage = Usage.UNKNOWN, signatures: Array | None = None
    ) -> "SeenRows":
        """Sorts and deduplicates the per-row arguments."""
        unique, first_rows, inverse = np.unique(np.asarray(digests, np.uint64), return_index=True, return_inverse=True)
        unique_usages = np.zeros(len(unique), np.uint8)
        np.maximum.at(unique_usages, inverse, np.asarray(usages, np.uint8))
        stored = np.zeros((len(unique), 0), np.float16) if signatures is None else signatures[first_rows]
        return cls(unique, unique_usages, stored)

    @property
    def has_signature(self) -> Array:
        return np.asarray(self.signatures.any(axis=1))

    def take(self, rows: Array) -> "SeenRows":
        return SeenRows(self.digests[rows], self.usages[rows], self.signatures[rows])

    def resolve_usages(self) -> "SeenRows":
        """Returns a copy with `TRAINED` in place of `UNKNOWN`."""
        usages = np.where(self.usages == Usage.UNKNOWN, Usage.TRAINED, self.usages).astype(np.uint8)
        return SeenRows(self.digests, usages, self.signatures)

    def select_usage(self, minimum: Usage) -> "SeenRows":
        return self.take(self.resolve_usages().usages >= minimum)

    def merge(self, *others: "SeenRows") -> "SeenRows":
        """Returns the union, with each row's largest usage and any available signature."""
        parts = (self, *others)
        union = self.from_digests(*(np.concatenate([vars(p)[name] for p in parts]) for name in ("digests", "usages")))
        template = next((part.signatures for part in parts if part.signatures.size), union.signatures)
        signatures = np.zeros((len(union), template.shape[1]), template.dtype)
        for part in parts:
            if part.signatures.shape[1] == template.shape[1]:  # an ancestor of another input kind is refused later
                rows = part.has_signature
                signatures[np.searchsorted(union.digests, part.digests[rows])] = part.signatures[rows]
        return SeenRows(union.digests, union.usages, signatures)


@dataclass(frozen=True)
class Copies:
    """Boolean masks over a table's rows. They depend on the inputs only, never on labels or predictions.

    Attributes:
        is_exact: The row has the content of a seen row, though its file's metadata may differ.
        is_copy: The row is exact, or is a re-encoded, resized or rounded version of a seen row, or looks like one.
        is_systematic: There are too many inexact copies for them to be false matches.
    """

    is_exact: Array
    is_copy: Array
    is_systematic: bool = False


def find_copies(table: CheckedTable, seen: SeenRows, *, ignore_similar: bool = False) -> Copies:
    """Finds the rows of `table` that copy a row of `seen`.

    Args:
        ignore_similar: Ignore inexact matches to large groups of similar seen rows, for which they are no evidence.
    """
    is_exact = np.isin(np.arange(len(table)), find_shared_rows(table, seen.digests))
    if is_exact.all() or not seen.signatures.size or table.signatures.shape[1] != seen.signatures.shape[1]:
        return Copies(is_exact, is_exact)
    matches = find_matches(table.signatures, seen.signatures)
    is_exact |= np.isin(_view_rows(table.signatures), _view_rows(seen.signatures)) & table.signatures.any(axis=1)
    probable_matches = find_matches(table.signatures, seen.signatures, probable=True)
    is_systematic = any(
        np.count_nonzero(indices[~is_exact] >= 0) >= max(_MIN_SYSTEMATIC_COUNT, fraction * np.count_nonzero(~is_exact))
        for indices, fraction in ((matches, _MAX_CLEAN_FRACTION), (probable_matches, _MAX_CLEAN_PROBABLE_FRACTION))
    )
    is_match = matches >= 0
    if is_systematic:  # the set contains copies, so the larger tolerance finds mostly further ones
        is_probable = probable_matches >= 0
        if ignore_similar:
            is_match &= ~_is_in_large_group(group_near_duplicates(seen.signatures))[matches]
            is_probable &= ~_is_in_large_group(group_near_duplicates(seen.signatures, probable=True))[probable_matches]
        is_match |= is_probable
    return Copies(is_exact, is_exact | is_match, is_systematic)


def group_copies(table: CheckedTable, *, probable: bool = False) -> Array:
    """Returns, per row, the smallest digest among its copies in `table`. For `probable` see `find_matches`."""
    digests, first_rows, inverse = np.unique(table.digests, return_index=True, return_inverse=True)
    signatures, groups = table.signatures[first_rows], np.arange(len(digests))
    rows = np.flatnonzero(signatures.any(axis=1))
    for is_probable in (True, False) if probable else (False,):  # a group that is too large gets a smaller tolerance
        if len(rows):
            row_groups = group_near_duplicates(signatures[rows], probable=is_probable)
            groups[rows], rows = rows[row_groups], rows[_is_in_large_group(row_groups)]
    if len(rows):
        _, first_indices, indices = np.unique(_view_rows(signatures[rows]), return_index=True, return_inverse=True)
        groups[rows] = rows[first_indices[indices]]
    return np.asarray(digests[groups][inverse])


def _view_rows(array: Array) -> Array:
    """Returns N×K values as N byte strings, so that NumPy's set routines compare whole rows."""
    return np.ascontiguousarray(array).view(f"V{array.itemsize * array.shape[1]}").ravel()


def _is_in_large_group(groups: Array) -> Array:
    return np.asarray(np.bincount(groups)[groups] > _MAX_GROUP_SIZE)
