"""The `.ts` format of the UEA archive, sktime and aeon: `@` tags, then channels separated by colons."""

import re
from collections import Counter
from collections.abc import Iterator

import numpy as np

from common.data.readers.columns import build_column, normalize_label
from common.data.readers.request import ReadRequest
from common.data.readers.series import parse_values, scatter_series, stack_series
from common.data.readers.text import format_count, is_comment, iter_nonblank_lines, quote_text
from common.data.readers.time_steps import compute_step_indices, parse_times
from common.data.table import Column, Table
from common.utils.arrays import Array

_MISSING_LABELS = ("", "?", "-1")
_split_outside_parentheses = re.compile(r":(?![^()]*\))").split
_PAIR = re.compile(r"\(([^(),]*),([^(),]*)\)")


def read_ts(request: ReadRequest) -> Table:
    rows = ((line, text.strip()) for line, text in iter_nonblank_lines(request.path) if not is_comment(text))
    tags = _read_tags(rows, request)
    has_labels = _is_tag_true(tags, "@classlabel") or _is_tag_true(tags, "@targetlabel")
    dimensions = _get_int_tag(tags, "@dimensions") or _get_int_tag(tags, "@dimension")
    channel_count = 1 if _is_tag_true(tags, "@univariate") else dimensions
    length = _get_int_tag(tags, "@serieslength") if _is_tag_true(tags, "@equallength") else 0
    has_times = _is_tag_true(tags, "@timestamps")
    lines, labels, series, timed_series = [], [], [], []
    for line, text in rows:
        parts = _split_outside_parentheses(text) if has_times else text.split(":")
        channel_count = channel_count or max(1, len(parts) - has_labels)
        try:
            if len(parts) != channel_count + has_labels:
                expected = f"{format_count(channel_count, 'channel')}{' and a class' * has_labels}"
                raise ValueError(f"expected {expected}, separated by colons, got {len(parts)} parts.")
            if has_times:
                timed_series.append([_parse_pairs(part) for part in parts[:channel_count]])
            else:
                series.append(_parse_series(parts[:channel_count], length))
        except ValueError as error:
            request.problems.add(line, str(error))
        else:
            lines.append(line)
            labels.append(parts[-1] if has_labels else "")
    line_numbers = np.array(lines, np.int32)
    declared = tags.get("@classlabel", [])[1:]
    load_labels = has_labels and request.load_labels
    columns = (_build_class_column(labels, declared, line_numbers, request),) if load_labels else ()
    if timed_series:
        inputs = _stack_timed_series(timed_series, line_numbers, request)
    else:
        inputs = stack_series(series, line_numbers, request)
    items = [str(row) for row in range(len(lines))]
    return Table(request.path, items, line_numbers, inputs, columns, has_header=False)


def _read_tags(rows: Iterator[tuple[int, str]], request: ReadRequest) -> dict[str, list[str]]:
    """Consumes `rows` up to and including `@data`, and returns the words of each lower-cased tag."""
    tags: dict[str, list[str]] = {}
    for line, text in rows:
        tag, *words = text.split()
        if tag.lower() == "@data":
            return tags
        if not tag.startswith("@") or tag.lower() == "@relation":
            raise request.create_error(f"expected a .ts tag such as @data, got {quote_text(text)}.", line)
        tags[tag.lower()] = words
    raise request.create_error("expected a line `@data` before the series, found none.")


def _is_tag_true(tags: dict[str, list[str]], tag: str) -> bool:
    return "".join(tags.get(tag, [])[:1]).lower() == "true"


def _get_int_tag(tags: dict[str, list[str]], tag: str) -> int:
    word = "".join(tags.get(tag, []))
    return int(word) if word.isdecimal() and len(word) < 10 else 0


def _parse_series(parts: list[str], length: int) -> Array:
    channels = [parse_values(part.split(",")) for part in parts]
    lengths = sorted({len(values) for values in channels})
    if len(lengths) > 1:
        raise ValueError(f"expected channels of one length, got {lengths[0]} and {lengths[-1]}. Write ? for a gap.")
    if length and lengths[0] != length:
        raise ValueError(f"expected {length} values, as declared by @seriesLength, got {lengths[0]}.")
    return np.stack(channels, axis=1)


def _parse_pairs(text: str) -> tuple[list[str], Array]:
    """Returns the time cells and the values of one channel, written as `(time,value),(time,value)`."""
    pairs = _PAIR.findall(text)
    if (remainder := _PAIR.sub("", text).strip(", \t")) or not pairs:
        raise ValueError(f"expected (time,value) pairs, as declared by @timeStamps, got {quote_text(remainder)}.")
    times = [time.strip() for time, _ in pairs]
    if len(set(times)) < len(times):
        raise ValueError(f"a channel repeats the time {quote_text(Counter(times).most_common(1)[0][0])}.")
    return times, parse_values([value for _, value in pairs])


def _stack_timed_series(series: list[list[tuple[list[str], Array]]], lines: Array, request: ReadRequest) -> Array:
    """Aligns each series' channels by time. A time that a channel lacks is a gap."""
    import pyarrow as pa

    channels = [channel for row in series for channel in row]
    flat_indices = np.repeat(np.arange(len(channels)), [len(values) for _, values in channels])
    rows, channel_indices = np.divmod(flat_indices, len(series[0]))
    times = parse_times(pa.array([time for cells, _ in channels for time in cells]), lines[rows], request)
    unique_times, time_codes = np.unique(times, return_inverse=True)
    _, first, inverse = np.unique(rows * len(unique_times) + time_codes, return_index=True, return_inverse=True)
    names = [str(row) for row in range(len(series))]
    steps = compute_step_indices(times[first], rows[first], lines[rows[first]], names, request)[inverse]
    values = np.concatenate([values for _, values in channels])
    return scatter_series(values, (rows, steps, channel_indices), len(series[0]), lines, request)


def _build_class_column(labels: list[str], declared: list[str], lines: Array, request: ReadRequest) -> Column:
    """The header declares the classes, so -1 is a class only if it is in `declared`."""
    class_by_casefold = {normalize_label(name).casefold(): normalize_label(name) for name in declared}
    classes = {normalize_label(name) for name in declared}
    cells = []
    for line, label in zip(lines, map(normalize_label, labels), strict=True):
        label = label if label in classes else class_by_casefold.get(label.casefold(), label)
        if classes and label not in classes and label not in _MISSING_LABELS:
            request.problems.add(line, f"the class {quote_text(label)} is not among those of @classLabel.", "task1")
        cells.append("" if label == "?" else label)
    return build_column("task1", cells, np.arange(len(cells)), lines, request.problems, classes=classes)
