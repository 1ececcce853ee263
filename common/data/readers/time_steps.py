"""Converts time stamps to step indices, for long-form tables and time-stamped `.ts` files."""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from common.data.readers.request import ReadRequest
from common.data.readers.text import quote_text
from common.utils.arrays import Array

_MAX_JITTER = 0.3  # as a fraction of the sampling interval
_MAX_STEPS_PER_TIME = 10


def parse_times(cells: Any, lines: Array, request: ReadRequest) -> Array:
    """Returns float64 times for a PyArrow string array of numbers or ISO 8601 times; the latter in seconds.

    Raises:
        DataError: A cell is neither, or its format differs from that of the first cell.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    def convert_dates(text: Any, zone: str | None = None) -> Array:
        nanoseconds = text.cast(pa.timestamp("ns", zone)).cast(pa.int64()).to_numpy()
        return np.asarray((nanoseconds - nanoseconds[0]) / 1e9)

    def convert_numbers(text: Any) -> Array:
        if not np.isfinite(numbers := pc.replace_substring(text, ",", ".").cast(pa.float64()).to_numpy()).all():
            raise ValueError("expected finite times")
        return np.asarray(numbers)

    def convert(text: Any) -> Array | None:
        for converter in (
            convert_numbers,
            convert_dates,
            lambda part: convert_dates(part, "UTC"),
            lambda part: convert_dates(pc.binary_join_element_wise("1970-01-01", part, " ")),
        ):
            with suppress(ValueError):
                converter(text[:1])  # a cast that fails on every cell is slow
                return converter(text)
        return None

    if (times := convert(cells)) is not None:
        return times
    row = bisect_left(range(len(cells)), True, key=lambda end: convert(cells[: end + 1]) is None)
    expected = "expected times in one format, either numbers or ISO 8601 such as 2024-01-31 12:00:00"
    raise request.create_error(f"{expected}, got {quote_text(cells[row].as_py())}.", lines[row])


def compute_step_indices(
    times: Array, series_indices: Array, lines: Array, names: Sequence[str], request: ReadRequest
) -> Array:
    """Returns each time's step in its series, from 0. All series share one sampling interval, and may skip steps.

    Args:
        times: M times, in any order.
        series_indices: Per time, an index into `names`.
        lines: Per time, its line number.
        names: The series' names, for error messages.
        request: The file that is being read.

    Raises:
        DataError: A series repeats a time, or its times are unevenly spaced.
    """
    order = np.lexsort((times, series_indices))
    is_continued = np.diff(series_indices[order]) == 0
    previous, current = order[:-1][is_continued], order[1:][is_continued]
    if not len(intervals := times[current] - times[previous]):
        return np.zeros(len(times), np.int64)

    def raise_if_any(is_invalid: Array, message: str) -> None:
        if is_invalid.any():
            index = int(np.argmax(is_invalid))
            detail = message.format(line=lines[previous[index]], interval=intervals[index])
            name = quote_text(names[series_indices[current[index]]])
            raise request.create_error(f"series {name} {detail}", lines[current[index]])

    raise_if_any(intervals == 0, "repeats the time of line {line}. Keep one row per time, with a column per channel.")
    # The shortest common interval is the sampling interval. Longer ones span missing steps.
    period = intervals[intervals < 1.6 * np.quantile(intervals, 0.2, method="lower")].mean()
    counts = np.maximum(np.rint(intervals / period), 1)
    uneven = f"is unevenly spaced: its time is {{interval:g}} after that of line {{line}}, at a step of {period:g}."
    tolerance = _MAX_JITTER + 0.02 * (counts - 1)  # the error of `period` accumulates over a gap
    raise_if_any(abs(intervals / period - counts) > tolerance, f"{uneven} Resample the series evenly.")
    if counts.sum() > _MAX_STEPS_PER_TIME * len(times):
        raise_if_any(counts == counts.max(), f"{uneven} Most steps would be missing. Split the series at this gap.")
    increments = np.zeros(len(times), np.int64)
    increments[1:][is_continued] = counts
    totals, steps = increments.cumsum(), np.empty_like(increments)
    steps[order] = totals - np.maximum.accumulate(np.where(increments == 0, totals, 0))
    return steps
