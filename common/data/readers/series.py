"""What all sequence formats share: number parsing, padding and interpolation of missing values."""

from collections.abc import Sequence

import numpy as np

from common.data.limits import MAX_ARRAY_BYTES
from common.data.readers.columns import ASCII_DIGIT_TABLE, is_missing_value
from common.data.readers.request import ReadRequest
from common.data.readers.text import format_count, quote_text
from common.utils.arrays import Array
from common.utils.console import log


def parse_values(cells: Sequence[str]) -> Array:
    """Returns float32 values with NaN for the missing ones, or raises a `ValueError` that names the first bad cell."""
    try:
        values = np.array(cells, np.float64)
    except ValueError:
        values = np.array([_parse_value(cell, position) for position, cell in enumerate(cells, 1)], np.float64)
    with np.errstate(over="ignore"):  # `fill_gaps` reports the values that overflow
        return values.astype(np.float32)


def _parse_value(cell: str, position: int) -> float:
    try:
        return np.nan if is_missing_value(cell.strip()) else float(cell.translate(ASCII_DIGIT_TABLE))
    except ValueError:
        raise ValueError(f"expected a number as value {position}, got {quote_text(cell.strip())}.") from None


def stack_series(series: Sequence[Array], lines: Array, request: ReadRequest) -> Array:
    """Pads series of shape T×C into one N×T×C array, and fills their gaps."""
    lengths = [len(values) for values in series]
    stacked = _allocate_series(lengths, series[0].shape[1] if series else 1, lines, request)
    for row, values in enumerate(series):
        stacked[row, : len(values)] = values
    return fill_gaps(stacked, lines, request)


def scatter_series(
    values: Array, indices: tuple[Array, Array, Array | slice], channel_count: int, lines: Array, request: ReadRequest
) -> Array:
    """Returns N×T×C with `values` at the (series, step, channel) `indices`, and the other steps filled as gaps."""
    lengths = np.zeros(len(lines), np.int64)
    np.maximum.at(lengths, indices[0], indices[1] + 1)
    stacked = _allocate_series(lengths.tolist(), channel_count, lines, request)
    stacked[indices] = values
    return fill_gaps(stacked, lines, request)


def _allocate_series(lengths: Sequence[int], channel_count: int, lines: Array, request: ReadRequest) -> Array:
    shape = (len(lengths), max(lengths, default=0), channel_count)
    if (size := 4 * shape[0] * shape[1] * shape[2]) > MAX_ARRAY_BYTES:
        message = f"padded to this series' length, the file takes {size:,} bytes, and the limit is {MAX_ARRAY_BYTES:,}."
        raise request.create_error(message, lines[np.argmax(lengths)])
    return np.full(shape, np.nan, np.float32)


def fill_gaps(series: Array, lines: Array, request: ReadRequest) -> Array:
    """Interpolates NaN inside each series (N×T×C), in place. NaN after the last value of any channel is padding."""
    filled_count = series_count = max_length = 0
    for row, values in enumerate(series):
        if values.size and np.isfinite(values).all():
            max_length = len(values)
            continue
        is_present = ~np.isnan(values)
        if np.isinf(values).any() or not is_present.any(axis=0).all():
            actual = "an infinite one" if np.isinf(values).any() else "none"
            request.problems.add_row(lines, row, f"expected finite float32 values in every channel, got {actual}.")
            continue
        length = np.flatnonzero(is_present.any(axis=1))[-1] + 1
        max_length, gaps = max(max_length, length), ~is_present[:length]
        for channel in np.flatnonzero(gaps.any(axis=0)):
            steps = np.flatnonzero(is_present[:, channel])
            values[:length, channel] = np.interp(np.arange(length), steps, values[steps, channel])
        filled_count, series_count = filled_count + gaps.sum(), series_count + gaps.any()
    if filled_count:
        log.warning(f"{request.path}: filled {format_count(filled_count, 'missing value')} in {series_count:,} series.")
    return np.ascontiguousarray(series[:, :max_length])
