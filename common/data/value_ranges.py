"""The value range of a data set's 16-bit, 32-bit and floating-point images, which all its images share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from common.config.images import DecodeConfig
from common.data.raster import RangeField, find_range_violation, infer_value_range
from common.data.table import CheckedTable, Table
from common.utils.arrays import Array
from common.utils.errors import DataError, Problem

_Rules = TypeVar("_Rules", bound=DecodeConfig)

RANGE_FIELDS: tuple[RangeField, ...] = ("integer_range", "float_range")
# The share of images that makes a second bit depth, and the share of a range's limit that counts as white.
_MIN_MIXED_FRACTION, _MIN_WHITE_FRACTION = 0.02, 0.98


@dataclass(frozen=True)
class HighBitDepthTable(CheckedTable):
    """A checked table with images of more than 8 bits per sample.

    Attributes:
        extrema: N×2×2: per row and entry of `RANGE_FIELDS`, the minimum and maximum. NaN where it does not apply.
        value_ranges: Inferred from all rows. `take` keeps them, so they cover the rows that are later held out.
    """

    extrema: Array
    value_ranges: Mapping[RangeField, tuple[float, float]]


def infer_value_ranges(extrema: Array) -> dict[RangeField, tuple[float, float]]:
    """Returns the range that the images of each field share (for `extrema`, see `HighBitDepthTable`).

    A field whose images have different bit depths is omitted, so that each image is scaled by its own.
    """
    ranges = {}
    for field, values in zip(RANGE_FIELDS, extrema.swapaxes(0, 1), strict=True):
        if len(values := values[~np.isnan(values[:, 0])]):
            is_float = field == "float_range"
            shared = infer_value_range(float(values.min()), float(values.max()), is_float=is_float)
            if not _has_mixed_depths(values[:, 1], shared[1], is_float=is_float):
                ranges[field] = shared
    return ranges


def _has_mixed_depths(maxima: Array, shared_limit: float, *, is_float: bool) -> bool:
    """Returns whether the images that fit a narrower range reach its limit, which merely dark images do not."""
    limits = np.array([infer_value_range(0, maximum, is_float=is_float)[1] for maximum in maxima.tolist()])
    fractions = (maxima / limits)[limits < shared_limit]
    return len(fractions) >= _MIN_MIXED_FRACTION * len(maxima) and bool(np.median(fractions) >= _MIN_WHITE_FRACTION)


def resolve_value_ranges(rules: _Rules, table: Table) -> _Rules:
    """Returns `rules` with each unset range taken from `table`."""
    if rules.decoder == "opencv" or not isinstance(table, HighBitDepthTable):
        return rules
    return rules.model_copy(update={key: getattr(rules, key) or value for key, value in table.value_ranges.items()})


def check_value_ranges(rules: DecodeConfig, table: Table) -> None:
    """Raises `DataError` with every row whose values exceed the ranges of `rules`."""
    if rules.decoder == "opencv" or not isinstance(table, HighBitDepthTable):
        return
    problems = [
        Problem(table.format_location(row), f"{table.items[row]}: {cause}.")
        for index, field in enumerate(RANGE_FIELDS)
        if (value_range := getattr(rules, field))
        for row, (minimum, maximum) in enumerate(table.extrema[:, index].tolist())
        if (cause := find_range_violation((minimum, maximum), value_range, field))
    ]
    if problems:
        raise DataError(problems)
