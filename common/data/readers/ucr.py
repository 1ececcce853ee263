"""The UCR archive's format: one series per line, with its class first."""

import csv
import re

import numpy as np

from common.data.readers.columns import build_column, is_missing_value, is_number, normalize_label, split_on_whitespace
from common.data.readers.request import ReadRequest
from common.data.readers.series import parse_values, stack_series
from common.data.readers.series_layout import (
    EDGE_STEP_COUNT,
    is_class_last_header,
    is_distinct_from_steps,
    is_step_header,
    is_zero_origin,
)
from common.data.readers.text import is_comment, iter_nonblank_lines, quote_text
from common.data.table import Column, Table
from common.utils.arrays import Array
from common.utils.console import log

_CLASS_HEADERS = {"class", "label", "target", "y"}
_INDEX_HEADERS = {"", "id", "index"}
_MAX_RARE_CLASSES = 100
_Row = tuple[int, str]
_is_decimal_comma = re.compile(r"[+-]?[0-9]+,[0-9]+(?:[eE][+-]?[0-9]+)?").fullmatch
_has_thousands_comma = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}").fullmatch
_has_path_separator = re.compile(r"(?i)(?<!n)/|\\").search  # the slash of N/A does not count


def read_ucr(request: ReadRequest) -> Table:
    """Reads one series per line. Raises `DataError` if the class column is ambiguous."""
    infer_layout = not request.is_format_1
    rows = [row for row in iter_nonblank_lines(request.path) if row[1].strip(' \t,;"') and not is_comment(row[1])]
    delimiter = _detect_delimiter(rows[len(rows) // 2][1]) if rows else None
    header, rows = _split_header(rows, delimiter)
    has_index = bool(header) and header[0] in _INDEX_HEADERS
    header = header[has_index:]
    class_column = next((index for index, name in enumerate(header) if name in _CLASS_HEADERS), None)
    has_decimal_commas = delimiter != "," and _has_decimal_commas(rows, delimiter, request)
    has_only_steps = infer_layout and is_step_header(header)
    can_infer = infer_layout and class_column is None and not has_only_steps
    if can_infer and (is_class_last_header(header) or _is_class_last(rows, delimiter, has_index)):
        class_column = len(header) - 1  # -1 without a header
        log.info(f"{request.path}: the last column is read as the class.")
    valid_lines, labels, series = [], [], []
    for line, text in rows:
        cells = _split_line(text.replace(",", ".") if has_decimal_commas else text, delimiter)[has_index:]
        try:
            if not cells or (header and class_column and len(cells) != len(header)):
                raise ValueError(f"expected {len(header)} cells as in the header, got {len(cells)}.")
            label = cells.pop(class_column or 0).strip()
            series.append(parse_values(cells)[:, None])
        except ValueError as error:
            request.problems.add(line, str(error))
        else:
            valid_lines.append(line)
            labels.append(label)
    lines = np.array(valid_lines, np.int32)
    has_classes = class_column is not None
    if not has_classes and not (has_only_steps and all(map(_is_value, labels))):
        has_classes = _is_class_first(labels, series, request)
        if infer_layout:
            has_classes = _confirm_first_column(labels, series, lines, request, is_class=has_classes)
    if not has_classes:
        series = [np.vstack([first, rest]) for first, rest in zip(parse_values(labels), series, strict=True)]
    columns = (_build_class_column(labels, lines, request),) if has_classes and request.load_labels else ()
    items = [str(row) for row in range(len(lines))]
    return Table(request.path, items, lines, stack_series(series, lines, request), columns, has_header=False)


def is_series_row(text: str) -> bool:
    cells = _split_line(text, _detect_delimiter(text))
    return len(cells) > 2 and _is_mostly_numeric(cells) and not _has_path_separator(text)


def _detect_delimiter(text: str) -> str | None:
    """Returns None for runs of spaces. Commas between digits, among spaces, are decimal commas."""
    if match := next((delimiter for delimiter in ";\t|" if delimiter in text.strip()), None):
        return match
    words = text.split(maxsplit=8)[:8]
    is_space_separated = len(words) > 2 and all(is_number(word) or _is_decimal_comma(word) for word in words)
    return "," if "," in text and not is_space_separated else None


def _split_header(rows: list[_Row], delimiter: str | None) -> tuple[list[str], list[_Row]]:
    """Returns the lower-cased header, or [], and the data rows below the header and any title."""
    header: list[str] = []
    for row, (_, text) in enumerate(rows):
        cells = [cell.strip().lower() for cell in _split_line(text, delimiter)]
        is_header = _CLASS_HEADERS & set(cells) or (row == 0 and _is_range_header(cells))
        if (
            not is_header
            and not (row == 0 and _has_numbered_steps(cells))
            and (is_number(cells[0]) or _is_mostly_numeric(cells))
        ):
            return header if 2 * len(list(filter(None, header))) >= len(cells) else [], rows[row:]
        header = cells
    return [], []


def _has_numbered_steps(cells: list[str]) -> bool:
    """Detects the header 0, 1, 2, ... followed by the name of the class column."""
    return _is_range_header(cells[:-1] or ["?"]) and is_class_last_header(cells[cells[0] == "" :])


def _is_range_header(cells: list[str]) -> bool:
    """Detects pandas' default header 0, 1, 2, ... A short range could be data."""
    names = cells[cells[0] == "" :]
    return names == [str(index) for index in range(len(names))] and (cells[0] == "" or len(names) >= 10)


def _split_line(text: str, delimiter: str | None) -> list[str]:
    if '"' not in text:
        return list(split_on_whitespace(text)) if delimiter == "\t" and " " in text else text.split(delimiter)
    try:
        return next(csv.reader([text], delimiter=delimiter or " ", skipinitialspace=True))
    except csv.Error:
        return text.split(delimiter)


def _is_mostly_numeric(cells: list[str]) -> bool:
    values = [normalize_label(cell).replace(",", ".") for cell in cells[1:200] if not is_missing_value(cell.strip())]
    return 2 * sum(bool(is_number(value)) for value in values) > len(values)


def _has_decimal_commas(rows: list[_Row], delimiter: str | None, request: ReadRequest) -> bool:
    cells = ((line, cell.strip()) for line, text in rows if "," in text for cell in _split_line(text, delimiter))
    ambiguous = None
    for line, cell in cells:
        if _has_thousands_comma(cell):
            ambiguous = ambiguous or (line, cell)
        elif _is_decimal_comma(cell):
            return not any("." in text for _, text in rows)
    if ambiguous:
        message = f"the comma in {quote_text(ambiguous[1])} could mark decimals or thousands. Write numbers as 1234.5."
        raise request.create_error(message, ambiguous[0])
    return False


def _is_value(cell: str) -> bool:
    return bool(is_number(cell)) or is_missing_value(cell)


def _is_class_last(rows: list[_Row], delimiter: str | None, has_index: bool) -> bool:
    """Whether the rows start with a value, and end with a class name or with a few whole numbers after fractions."""
    sample = [_split_line(text, delimiter)[has_index:] for _, text in rows[:: len(rows) // 50 + 1]]
    if not sample or min(map(len, sample)) < 3:
        return False
    first, second_last, last = (
        [normalize_label(cells[index]).replace(",", ".") for cells in sample] for index in (0, -2, -1)
    )
    if not all(map(_is_value, first + second_last)):
        return False
    if not any(map(is_number, last)):
        return not all(map(is_missing_value, last))
    if not all(map(is_number, last)) or (parse_values(last) % 1).any() or 2 * len(set(last)) > len(last):
        return False
    return len(set(last)) > 1 and all(np.mean(parse_values(cells) % 1 > 0) > 0.5 for cells in (first, second_last))


def _confirm_first_column(
    first_cells: list[str], series: list[Array], lines: Array, request: ReadRequest, *, is_class: bool
) -> bool:
    """Whether the first column is the class. Raises `DataError` if either end may be a class or a step."""
    if not series or not all(map(is_number, first_cells)):
        return is_class
    series = [values[~np.isnan(values[:, 0])] for values in series]
    if min(map(len, series)) < EDGE_STEP_COUNT or any(np.isinf(values).any() for values in series):
        return is_class
    numbers, steps = parse_values(first_cells), np.array([values[:EDGE_STEP_COUNT, 0] for values in series])
    if is_class and 0 < np.mean(steps % 1 > 0) < 3 * np.mean(numbers % 1 > 0):
        log.info(f"{request.path}: the first column has fractions, so the series are read as having no class.")
        is_class = False
    advice = "Add a header that names the class column `class`. If there is none, start each line with `?`."
    if not is_class:
        ends = np.array([values[-EDGE_STEP_COUNT:, 0] for values in series])
        if not (ends[:, -1] % 1).any() and np.mean(ends[:, :-1] % 1 > 0) > 0.9:
            raise request.create_error(f"the last column could be the class or the last step. {advice}", lines[0])
        return False
    are_whole = not any((values % 1).any() for values in series)
    if (are_whole and not is_distinct_from_steps(numbers, steps)) or is_zero_origin(numbers, series):
        length = request.get_series_length() if request.get_series_length else None
        if length and {len(values) for values in series} in ({length}, {length - 1}):
            return len(series[0]) == length
        raise request.create_error(f"the first column could be the class or the first step. {advice}", lines[0])
    return True


def _is_class_first(first_cells: list[str], series: list[Array], request: ReadRequest) -> bool:
    """Whether the first column is the class, not a value. Raises `DataError` if the class appears to be last."""
    if not all(map(_is_value, first_cells)) or not series:
        return True
    numbers = parse_values(first_cells)
    has_fractions = 2 * np.count_nonzero(numbers % 1 > 0) > len(numbers)
    if len({len(values) for values in series}) == 1 and len(series[0]) > 1:
        second_last, last = np.array([values[-2:, 0] for values in series]).T
        unique_count = len(np.unique(last))
        is_class_last = 3 * unique_count <= min(len(np.unique(numbers)), len(np.unique(second_last)))
        is_class_last |= has_fractions and bool((second_last % 1 > 0).any())
        if unique_count > 1 and (last % 1 == 0).all() and is_class_last:
            detail = f"the first column has {len(np.unique(numbers))} different values and the last has {unique_count}"
            advice = "Move the class to the front, or add a header that names its column `class`."
            raise request.create_error(f"expected the class first, but {detail}. {advice}")
    if has_fractions:
        log.info(f"{request.path}: the first column has fractions, so the series are read as having no class.")
    elif (unique_count := len(np.unique(numbers))) > max(_MAX_RARE_CLASSES, len(numbers) // 2):
        detail = f"the first column has {unique_count} different values in {len(numbers)} rows"
        advice = "Start a series that has no class with ?, or add a header that names the column `class` or `id`."
        raise request.create_error(f"expected the class first, but {detail}. {advice}")
    return not has_fractions


def _build_class_column(labels: list[str], lines: Array, request: ReadRequest) -> Column:
    """Many UCR datasets call their two classes -1 and 1. With any other class, -1 means no label."""
    labels = [normalize_label(label, numeric=True) for label in labels]
    is_binary = {label for label in labels if not is_missing_value(label)} == {"-1", "1"}
    missing_labels = ("?", "nan", "#n/a") if is_binary else ("?", "nan", "#n/a", "-1")
    labels = ["" if label.lower() in missing_labels else label for label in labels]
    classes = ("-1",) if is_binary else ()
    return build_column("task1", labels, np.arange(len(labels)), lines, request.problems, classes=classes)
