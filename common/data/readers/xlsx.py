"""Excel workbooks. A row's line number is its number in the sheet."""

import re
import warnings
import zipfile
from contextlib import closing
from typing import Any, NamedTuple

from common.data.limits import MAX_WORKBOOK_BYTES
from common.data.readers.header import Row, find_data_start
from common.data.readers.image_names import is_image_name
from common.data.readers.request import ReadRequest
from common.data.readers.tabular import SAMPLE_ROW_COUNT, format_cell, read_rows
from common.data.table import Table
from common.utils.console import log
from common.utils.errors import DataError


class _Sheet(NamedTuple):
    name: str
    rows: list[Row]
    uncomputed_cells: list[str]  # the coordinates of formulas that have no stored result


def read_xlsx(request: ReadRequest) -> Table:
    """Reads the one visible sheet that lists images. A formula gives the result that was saved with it."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions, which are not read
            sheets = [sheet for sheet in _load_sheets(request) if sheet.rows]
    except (DataError, MemoryError, PermissionError):
        raise
    except Exception as error:  # openpyxl passes on the exceptions of its ZIP and XML parsers
        advice = "Save it again as .xlsx without a password, or as CSV (UTF-8)."
        raise request.create_error(f"expected an Excel workbook, got a corrupt or other file. {advice}") from error
    if not sheets:
        raise request.create_error("expected rows of data, found none.")
    sheet, *others = [sheet for sheet in sheets if _lists_images(sheet, request)] or sheets[:1]
    if others:
        advice = "Save each as a file of its own, or hide all but one."
        raise request.create_error(f"the sheets {sheet.name!r} and {others[0].name!r} both list images. {advice}")
    if sheet.uncomputed_cells and request.load_labels:
        advice = "Open the workbook in a spreadsheet program and save it."
        raise request.create_error(f"the formula in {sheet.uncomputed_cells[0]} has no stored result. {advice}")
    if len(sheets) > 1:
        log.info(f"{request.path}: reading the sheet {sheet.name!r}. The other sheets list no images.")
    width = max(len(cells) for _, cells in sheet.rows)
    return read_rows(request, ((line, cells + [""] * (width - len(cells))) for line, cells in sheet.rows))


def _load_sheets(request: ReadRequest) -> list[_Sheet]:
    from openpyxl import load_workbook

    with zipfile.ZipFile(request.path) as archive:
        size = sum(member.file_size for member in archive.infolist() if member.filename.endswith(".xml"))
        if size > MAX_WORKBOOK_BYTES:
            raise request.create_error(f"its sheets have {size:,} bytes, and the limit is {MAX_WORKBOOK_BYTES:,}.")
        has_merged_cells = any(b"mergeCell " in archive.read(n) for n in archive.namelist() if n.endswith(".xml"))
    with (
        closing(load_workbook(request.path, read_only=True, data_only=True)) as values,
        closing(load_workbook(request.path, read_only=True, data_only=False)) as formulas,
    ):
        pairs = zip(values.worksheets, formulas.worksheets, strict=True)
        sheets = [_load_sheet(*pair) for pair in pairs if pair[0].sheet_state == "visible"]
    if has_merged_cells:  # the faster read-only mode does not report them
        with closing(load_workbook(request.path, data_only=True)) as workbook:
            for sheet in sheets:
                _fill_merged_cells(dict(sheet.rows), workbook[sheet.name].merged_cells.ranges)
    return sheets


def _fill_merged_cells(rows: dict[int, list[str]], ranges: Any) -> None:
    """Copies each range's value down its rows. It is copied across only beside an image, unlike a title."""
    for area in ranges:
        text = "".join(rows.get(area.min_row, [])[area.min_col - 1 : area.min_col])
        for cells in (rows[line] for line in range(area.min_row, area.max_row + 1) if line in rows):
            stop = area.max_col if any(map(is_image_name, cells)) and not is_image_name(text) else area.min_col
            cells += [""] * (stop - len(cells))
            cells[area.min_col - 1 : stop] = [text] * (stop - area.min_col + 1)


def _load_sheet(values: Any, formulas: Any) -> _Sheet:
    sheet = _Sheet(values.title, [], [])
    values.reset_dimensions()  # some programs store a wrong size, which would cut off rows
    formulas.reset_dimensions()
    for line, (cells, formula_cells) in enumerate(zip(values.iter_rows(), formulas.iter_rows(), strict=True), 1):
        for cell, formula in zip(cells, formula_cells, strict=True):
            if formula.data_type == "f" and cell.value is None and cell.data_type == "n":
                sheet.uncomputed_cells.append(formula.coordinate)
        if any(texts := [_format_excel_cell(cell) for cell in cells]):
            sheet.rows.append((line, texts))
    return sheet


def _format_excel_cell(cell: Any) -> str:
    text = format_cell(cell.value)
    # The format `00000` shows the identifier 42 as 00042.
    is_padded = cell.data_type == "n" and text.isdecimal() and re.fullmatch("0+", cell.number_format or "")
    return text.zfill(len(cell.number_format)) if is_padded else text


def _lists_images(sheet: _Sheet, request: ReadRequest) -> bool:
    sample = sheet.rows[:SAMPLE_ROW_COUNT]
    try:
        start, column = find_data_start(sample, request)
    except DataError:
        return False
    # A sheet that describes the columns has the word `path` above text that is neither an image name nor a file.
    items = [cells[column] for _, cells in sample[start:] if column < len(cells)]
    return bool(request.path_template) or any(is_image_name(item) or request.finder.has_file(item) for item in items)
