"""Long-form tables: one row per series and time, with one column per channel."""

import csv
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from common.data.readers.columns import build_column, is_missing_value, is_number, normalize_label
from common.data.readers.request import ReadRequest
from common.data.readers.series import parse_values, scatter_series
from common.data.readers.split_column import are_split_names, is_split_header
from common.data.readers.text import iter_nonblank_lines, quote_text
from common.data.readers.time_steps import compute_step_indices, parse_times
from common.data.table import Column, Table, normalize_column_name
from common.utils.arrays import Array
from common.utils.console import log

# In order of precedence. The other matching columns are not channels, except for the ambiguous names.
_ID_STEMS = ("series", "sequence", "instance", "case", "recording", "segment", "window", "trial")
_GROUP_STEMS = ("sample", "session", "item", "unique", "sensor", "device", "unit", "subject", "user", "patient")
_ID_NAMES: tuple[str, ...] = (
    *(f"{stem}id" for stem in _ID_STEMS),
    "id",
    *_ID_STEMS,
    *(f"{stem}id" for stem in _GROUP_STEMS),
)
_ID_NAMES += ("session", "item", "subject", "user", "patient", "sample")
_TIME_NAMES: tuple[str, ...] = (
    "timestamp",
    "datetime",
    "time",
    "timestep",
    "step",
    "timepoint",
    "timepoints",
    "timeindex",
    "timeidx",
)
_TIME_NAMES += ("times", "timems", "seconds", "date", "frame", "ds", "ts", "t")
_LABEL_NAMES = ("label", "class", "target", "labels", "classlabel", "activity", "category")
_INDEX_NAMES = ("", "unnamed:0", "index", "rowid")
_AMBIGUOUS_NAMES = ("t", "ts", "ds", "sample")
_MAX_HEADER_LINE = 6


def is_long_form_header(text: str) -> bool:
    """Whether the line `text` names an ID column, a time column and at least one more."""
    return _detect_delimiter(text) is not None


def read_long_form(request: ReadRequest) -> Table:
    """Returns one row per ID, in order of first appearance. Channels are sorted by name. Raises `DataError`."""
    cells, lines = _read_cells(request)
    id_name, time_name = (_find_column(list(cells), names) or "" for names in (_ID_NAMES, _TIME_NAMES))
    items, series_indices = _encode_cells(cells.pop(id_name))
    first_rows = np.unique(series_indices, return_index=True)[1]
    if "" in items:
        raise request.create_error(f"expected a value in column {id_name}.", lines[first_rows[items.index("")]])
    times = parse_times(cells.pop(time_name), lines, request)
    steps = compute_step_indices(times, series_indices, lines, items, request)

    label_names = [name for name in cells if _get_key(name) in _LABEL_NAMES]
    has_named_label, channels = bool(label_names), {}
    label_names += [name for name in cells if is_split_header(name) and are_split_names(_encode_cells(cells[name])[0])]
    for name in [name for name in cells if name not in label_names]:
        key = _get_key(name)
        if key in (*_INDEX_NAMES, *_ID_NAMES, *_TIME_NAMES) and key not in _AMBIGUOUS_NAMES:
            continue
        values = _parse_channel(cells[name], name, lines, request)
        if not has_named_label and (values is None or not (values % 1 > 0).any()):
            codes = _encode_cells(cells[name])[1]
            is_constant = len(items) < len(lines) and (codes == codes[first_rows][series_indices]).all()
            if is_constant and (values is None or (key == "y" and "z" not in map(_get_key, cells))):
                label_names.append(name)
                continue
            if is_constant and codes.any() and request.load_labels:
                advice = "Name the class column `label`."
                raise request.create_error(f"column {name} is constant in each series, so it may be a class. {advice}")
        if values is not None:
            channels[name] = values
    if not channels:
        raise request.create_error(f"expected a column of numbers beside {id_name} and {time_name}, found none.")
    # Sorting makes the channel order independent of each file's column order.
    names = sorted(channels, key=lambda name: re.sub(r"\d+", lambda match: match[0].zfill(20), _get_key(name)))
    ignored = ", ".join(name for name in cells if name and name not in (*names, *label_names))
    log.info(f"{request.path}: the channels are {', '.join(names)}.{f' Ignored: {ignored}.' * bool(ignored)}")
    values = np.stack([channels[name] for name in names], axis=1)
    inputs = scatter_series(values, (series_indices, steps, slice(None)), len(names), lines[first_rows], request)
    columns = tuple(
        _build_label_column(name, cells[name], series_indices, items, lines, request)
        for name in (label_names if request.load_labels else ())
    )
    return Table(request.path, items, lines[first_rows], inputs, columns, has_header=True, channel_names=tuple(names))


def _get_key(name: str) -> str:
    """Returns the comparison key of a column name, without a unit such as `(s)`."""
    return normalize_column_name(re.sub(r"[(\[].*[)\]]\s*$", "", name))


def _find_column(header: Sequence[str], keys: Sequence[str]) -> str | None:
    name_by_key = {_get_key(name): name for name in header}
    return next((name_by_key[key] for key in keys if key in name_by_key), None)


def _split_header(text: str, delimiter: str) -> list[str]:
    return [name.strip() for name in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])]


def _detect_delimiter(text: str) -> str | None:
    for delimiter in ",\t;|":
        header = _split_header(text[: csv.field_size_limit()], delimiter)
        if len(header) > 2 and _find_column(header, _ID_NAMES) and _find_column(header, _TIME_NAMES):
            return delimiter
    return None


def _read_cells(request: ReadRequest) -> tuple[dict[str, Any], Array]:
    """Returns the stripped cells by column as PyArrow string arrays, and the line numbers. Skips empty rows."""
    import pyarrow as pa
    import pyarrow.compute as pc
    from pyarrow import csv as arrow_csv

    for header_line, text in islice(iter_nonblank_lines(request.path), _MAX_HEADER_LINE):  # noqa: B007
        if delimiter := _detect_delimiter(text):
            break
    else:
        raise request.create_error("expected a header with the columns `id` and `time`, found none.")
    header = _split_header(text, delimiter)
    if repeated := [name for index, name in enumerate(header) if name and name in header[:index]]:
        raise request.create_error(f"the header repeats the column {repeated[0]}.", header_line)
    try:
        table = arrow_csv.read_csv(
            request.path,
            arrow_csv.ReadOptions(column_names=header, skip_rows=header_line, use_threads=False),
            arrow_csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(header, pa.string())),
        )
    except pa.ArrowInvalid as error:
        raise request.create_error(f"expected UTF-8 rows of {len(header)} cells, as in the header: {error}") from error
    columns = [pc.utf8_trim(column.combine_chunks(), ' \t"') for column in table.columns]
    if not len(rows := np.flatnonzero(sum(pc.binary_length(column).to_numpy() for column in columns))):
        raise request.create_error("expected rows of data, found none.")
    cells = {name: column.take(rows) for name, column in zip(header, columns, strict=True)}
    return cells, (rows + header_line + 1).astype(np.int32)


def _encode_cells(cells: Any) -> tuple[list[str], Array]:
    """Returns the distinct cells in order of first appearance, and each row's index into them."""
    encoded = cells.dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def _parse_channel(cells: Any, name: str, lines: Array, request: ReadRequest) -> Array | None:
    """Returns float32 values with NaN for the missing ones, or None for a column of text or of empty cells."""
    import pyarrow as pa

    with suppress(pa.ArrowInvalid):
        return np.asarray(cells.cast(pa.float32()).to_numpy())
    unique, codes = _encode_cells(cells)
    present = [cell for cell in unique if not is_missing_value(cell)]
    if not any(is_number(cell.replace(",", ".")) for cell in present):
        return None
    # The comma in 1,200 may mark thousands, so another cell has to show that commas mark decimals.
    if any("," in cell and not re.fullmatch(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?", cell) for cell in present):
        unique = [cell.replace(",", ".") for cell in unique]
    try:
        return np.asarray(parse_values(unique)[codes])
    except ValueError:
        code = next(code for code, cell in enumerate(unique) if not (is_number(cell) or is_missing_value(cell)))
        message = f"expected a number such as 1234.5 in column {name}, got {quote_text(unique[code])}."
        raise request.create_error(message, lines[np.argmax(codes == code)]) from None


def _build_label_column(
    name: str, cells: Any, series_indices: Array, items: Sequence[str], lines: Array, request: ReadRequest
) -> Column:
    """A series' label may be on any of its rows, and the other rows may repeat it or be empty."""
    unique, codes = _encode_cells(cells)
    labels, canonical_codes = np.unique([normalize_label(cell) for cell in unique], return_inverse=True)
    codes = canonical_codes[codes]
    is_empty = (labels == "")[codes]
    order = np.argsort(is_empty, kind="stable")
    label_rows = order[np.unique(series_indices[order], return_index=True)[1]]
    if (is_changed := ~is_empty & (codes != codes[label_rows][series_indices])).any():
        row = int(np.argmax(is_changed))
        first_row = label_rows[series_indices[row]]
        old, new = (quote_text(str(labels[codes[index]])) for index in (first_row, row))
        detail = f"series {quote_text(items[series_indices[row]])} has {old} on line {lines[first_row]} and {new} here"
        raise request.create_error(f"expected one {name} per series, but {detail}. Give each part an ID.", lines[row])
    return build_column(name, labels.tolist(), codes[label_rows], lines[label_rows], request.problems)
