"""Infers what a file of series leaves unstated: which column is the class, and which axis is time."""

import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from common.utils.arrays import Array

# The class column is compared with this many adjacent steps. Shorter series give no evidence.
EDGE_STEP_COUNT = 4
_MIN_ROWS, _MIN_STEPS, _MAX_CLASS_NUMBER = 6, 8, 100
_STEP_PREFIXES = {"t", "time", "step", "timestep", "value", "sample", "hour", "day"}


def is_step_header(header: Sequence[str]) -> bool:
    """Whether every lower-cased name is that of a step, as `t0` is. R's `V1` and pandas' `0` may name a class."""
    prefixes = {_get_prefix(name) for name in header}
    return len(prefixes) == 1 and prefixes <= _STEP_PREFIXES


def is_class_last_header(header: Sequence[str]) -> bool:
    """Whether numbered names are followed by one that is not numbered, as in `t0,t1,activity`."""
    prefixes = {_get_prefix(name) for name in header[:-1]}
    return len(header) > 2 and len(prefixes) == 1 and None not in prefixes and header[-1].replace("_", "").isalpha()


def _get_prefix(name: str) -> str | None:
    match = re.fullmatch(r"(\D*?)[ _.-]?\d+", name)
    return match[1] if match else None


def is_distinct_from_steps(candidates: Array, steps: Array) -> bool:
    """Whether N whole numbers behave as classes, and not as one more step beside `steps` (N×EDGE_STEP_COUNT)."""
    row_count, class_count = len(candidates), len(np.unique(candidates))
    if (candidates == -1).all() and (steps >= 0).all():  # the marker of unlabelled rows
        return True
    if class_count > max(_MIN_ROWS, row_count // 2):
        return False
    jump, typical_jump = np.median(abs(candidates - steps[:, 0])), abs(np.diff(steps)).mean()
    if jump > (4 + 20 / row_count) * (typical_jump + 1) and abs(candidates).max() <= _MAX_CLASS_NUMBER:
        return True
    if class_count == 1 and candidates[0] == 0:  # counters and random walks start at 0
        return False
    if 2 * max(class_count, 2) <= min(len(np.unique(step)) for step in steps.T):
        return True
    if row_count < _MIN_ROWS:
        return False
    columns = [candidates, *steps.T]
    outlier_counts = [np.count_nonzero((b < a.min()) | (b > a.max())) for a, b in pairwise(columns)]
    if outlier_counts[0] >= max(_MIN_ROWS, row_count / 5) + 4 * max(outlier_counts[1:]):
        return True
    # Files are often sorted by class, or cycle through the classes.
    is_sorted = [np.count_nonzero(np.diff(column)) < len(np.unique(column)) for column in columns[:2]]
    is_cyclic = [np.array_equal(column[class_count:], column[:-class_count]) for column in columns[:2]]
    return 1 < class_count <= row_count / 4 and [True, False] in (is_sorted, is_cyclic)


def is_zero_origin(candidates: Array, series: Sequence[Array]) -> bool:
    """Whether a first column of zeros is the value that all the series (each T×1) start from."""
    if len(series) < _MIN_ROWS or candidates.any() or min(map(len, series)) < _MIN_STEPS:
        return False
    starts, middles = np.nan_to_num([values[[0, len(values) // 2], 0] for values in series]).T
    return bool(0 < 3 * np.median(abs(starts)) < np.median(abs(middles)))


def infer_time_axis(array: Array) -> int | None:
    """Returns the time axis, 1 or 2, of N×T×C or N×C×T sequences, or None if it is ambiguous."""
    if array.shape[2] < _MIN_STEPS:
        return 1
    is_padded = [np.isnan(last).all(axis=1).any() for last in (array[:, -1], array[:, :, -1])]
    if array.shape[2] <= array.shape[1] or is_padded == [True, False]:
        return 1
    return 2 if array.shape[1] == 1 or is_padded == [False, True] else None


def orient_sequences(array: Array, channel_count: int) -> Array:
    """Returns N×T×C for a model of `channel_count` channels, from N×T×C, N×C×T or, for one channel, N×T."""
    if array.ndim == 2 and channel_count == 1:
        return array[..., None]
    is_channels_first = array.ndim == 3 and array.shape[1] == channel_count != array.shape[2]
    return array.swapaxes(1, 2) if is_channels_first else array


def orient_images(array: Array) -> Array:
    """Returns N×H×W×C if `array` can only be N×C×H×W images, and otherwise `array`."""
    is_channels_first = array.ndim == 4 and array.shape[1] in (1, 3, 4) and array.shape[3] not in (1, 3, 4)
    return np.ascontiguousarray(np.moveaxis(array, 1, 3)) if is_channels_first else array


def has_serial_correlation(array: Array) -> bool:
    """Whether adjacent columns of an N×D array are correlated, as steps are and embedding dimensions are not."""
    values = array[:: len(array) // 256 + 1].astype(np.float64)
    if array.shape[1] < 2 * _MIN_STEPS or not np.isfinite(values).all():
        return False
    values -= values.mean(axis=0)
    values -= values.mean(axis=1, keepdims=True)
    return bool((values[:, 1:] * values[:, :-1]).mean() > 0.85 * np.square(values).mean() > 1e-20)
