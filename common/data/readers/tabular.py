"""Builds a `Table` from rows of text cells. CSV, Excel, Parquet and JSON Lines all go through it."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from common.data.readers.header import Row, find_data_start, is_index_header, select_header, trim_cells
from common.data.readers.request import ImageListBuilder, ReadRequest
from common.data.readers.split_column import are_split_names
from common.data.readers.text import format_count, quote_text
from common.data.table import Table, normalize_column_name

SAMPLE_ROW_COUNT = 200
_FORMULA_ESCAPE = re.compile(r"^'(?=[=+\-@\t\r])")  # as `write_csv` adds it


def read_rows(
    request: ReadRequest, rows: Iterable[Row], *, delimiter: str = ",", path_column: int | None = None
) -> Table:
    """Reads optional titles, an optional header and one row per image.

    Args:
        request: The file and the options.
        rows: Each row's line number and cells. Empty rows are skipped.
        delimiter: The file's delimiter, for error messages.
        path_column: If given, the first row is the header and this column has the items. Otherwise both are detected.
    """
    records = _clean_rows(rows, request)
    sample = list(islice(records, SAMPLE_ROW_COUNT))
    start, path_column = find_data_start(sample, request) if path_column is None else (1, path_column)
    if start:
        header_line, header = select_header(sample, start, path_column)
        start = 1 + [line for line, _ in sample].index(header_line)
        label_columns = _find_label_columns(header, header_line, path_column, request)
    elif path_column == 0 or (path_column == 1 and _has_index_column(sample)):
        header = [""] * max(len(trim_cells(cells)) for _, cells in sample)
        label_columns = list(range(path_column + 1, len(header)))
    elif path_column == 1 and are_split_names({cells[0].strip() for _, cells in sample}):  # as AutoML exports it
        header = ["split", "", *(f"task{i}" for i in range(1, max(len(trim_cells(c)) for _, c in sample) - 1))]
        label_columns = [0, *range(2, len(header))]
    else:
        raise request.create_error("expected a header such as `path,label`, got a row of data. Add one.", sample[0][0])
    builder, width = ImageListBuilder(request, apply_template=False), len(trim_cells(header) or header)
    unnamed = [i for i in range(1, width) if not header[i] and i != path_column and i not in label_columns]
    template, template_columns = request.path_template, _find_template_columns(header, path_column, request)
    for line, cells in chain(sample[start:], records):
        item = cells[path_column].strip() if path_column < len(cells) else ""
        if item and item == header[path_column]:  # concatenated files repeat their header
            continue
        if template:
            item = template.format_path([cells[index] if index < len(cells) else "" for index in template_columns])
        if request.load_labels and (len(cells) < width or (len(cells) > width and len(trim_cells(cells)) > width)):
            advice = f"Keep a cell for each missing label, and quote any text that contains {delimiter!r}."
            message = f"expected {format_count(width, 'cell')}, got {len(cells)}. {advice}"
            request.add_row_problem(line, "\t".join(cells), message)
        elif not item or "\n" in item:
            message = f"expected the path of an image, got {quote_text(''.join(cells[path_column:][:1]).strip())}."
            request.add_row_problem(line, "\t".join(cells), message, str(path_column + 1))
        else:
            builder.add(line, item)
            if request.load_labels:
                builder.labels.add(tuple([cells[index] for index in label_columns]))
                for index in unnamed:
                    if cells[index].strip():
                        request.problems.add(line, "this column has no name in the header.", str(index + 1))
    names = [header[index] for index in label_columns]
    if start:
        return builder.build_table(names=names, has_header=bool(names))
    return builder.build_table(names=names if any(names) else None, numbered=None)


def format_cell(value: object) -> str:
    """Returns a typed value as a CSV file would have it. A list of tags is joined with `|`."""
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    if isinstance(value, list):
        cells = [format_cell(element) for element in value]
        is_vector = len(set(cells)) < len(cells) and not any(isinstance(element, str) for element in value)
        return f"[{','.join(cells)}]" if is_vector else "|".join(cells)  # [0, 1, 0] is not the tags 0 and 1
    return json.dumps(value, default=str) if isinstance(value, dict) else str(value)


def _clean_rows(rows: Iterable[Row], request: ReadRequest) -> Iterator[Row]:
    for row in rows:
        text = "".join(row[1])
        if "'" in text and not request.is_format_1:
            yield row[0], [_FORMULA_ESCAPE.sub("", cell) for cell in row[1]]
        elif text.strip():
            yield row


def _has_index_column(sample: list[Row]) -> bool:
    """Whether the rows are `index, path, labels`. Numbers that repeat could be labels."""
    indices = {cells[0].strip() for _, cells in sample}
    return len(indices) == len(sample) and all(map(str.isdecimal, indices)) and len(trim_cells(sample[0][1])) > 2


def _find_template_columns(header: list[str], path_column: int, request: ReadRequest) -> list[int]:
    """Returns the column of each template field. A single field that names no column stands for the path column."""
    fields = request.path_template.fields if request.path_template else []
    columns = {normalize_column_name(name): index for index, name in reversed(list(enumerate(header))) if name}
    unknown = [field for field in fields if normalize_column_name(field) not in columns]
    if unknown and len(set(fields)) > 1:
        raise request.create_error(f"--path-template needs the column {unknown[0]!r}, which the header does not have.")
    return [columns.get(normalize_column_name(field), path_column) for field in fields]


def _find_label_columns(header: list[str], line: int, path_column: int, request: ReadRequest) -> list[int]:
    named_columns = [index for index, name in enumerate(header) if name and index != path_column]
    label_columns = [index for index in named_columns if not is_index_header(header[index])]
    seen: dict[str, int] = {}
    for index in label_columns if request.load_labels else ():
        if (first := seen.setdefault(normalize_column_name(header[index]), index)) != index:
            message = f"columns {first + 1} and {index + 1} are both named {quote_text(header[first])}. Rename one."
            request.problems.add(line, message)
    return label_columns
