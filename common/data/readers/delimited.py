"""CSV and TSV lists of images, as programs and spreadsheets write them."""

import csv
from collections.abc import Iterator

from common.data.readers.header import Row, is_path_header
from common.data.readers.image_names import is_image_name
from common.data.readers.request import ReadRequest
from common.data.readers.tabular import read_rows
from common.data.readers.text import is_comment, iter_lines
from common.data.table import Table

DELIMITERS = ",\t;|"


def read_delimited(request: ReadRequest, delimiter: str) -> Table:
    return read_rows(request, _iter_records(request, delimiter), delimiter=delimiter)


def split_cells(text: str, delimiter: str) -> list[str]:
    return next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])


def _iter_records(request: ReadRequest, delimiter: str) -> Iterator[Row]:
    """Yields the rows that are not comments, each with the number of its first line."""
    reader = csv.reader(iter_lines(request.path), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            # An unclosed quote consumes the following rows, and the parser raises no error.
            if reader.line_num > line and _spans_data_rows(cells, delimiter):
                raise csv.Error("the cell extends into the next rows")
            if cells and not (cells[0].startswith("#") and _is_comment_row(cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise request.create_error(f"{error}. Look for a quote that is not closed.", line) from error


def _is_comment_row(cells: list[str]) -> bool:
    """`#1.jpg` is a file, and `# path,label` is a header as NumPy writes it."""
    if any(map(is_path_header, cells)) and len(cells) > 1:
        return False
    return cells[0].startswith("# ") or (is_comment(cells[0]) and not any(map(is_image_name, cells)))


def _spans_data_rows(cells: list[str], delimiter: str) -> bool:
    later_lines = [text for cell in cells for text in cell.split("\n")[1:]]
    return any(is_image_name(part) for text in later_lines for part in text.split(delimiter))
