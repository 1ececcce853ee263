"""Detects the format of a text file from its first lines."""

import re
from collections.abc import Callable
from functools import partial
from itertools import islice

from common.data.readers.columns import is_number
from common.data.readers.delimited import DELIMITERS, read_delimited, split_cells
from common.data.readers.header import has_image_files, is_identifier_header, is_path_header, omits_path_header
from common.data.readers.image_names import IMAGE_SUFFIX, is_image_name
from common.data.readers.jsonl import read_jsonl
from common.data.readers.long_form import is_long_form_header, read_long_form
from common.data.readers.lst import parse_lst_row, read_lst
from common.data.readers.paths import read_paths
from common.data.readers.request import ReadRequest
from common.data.readers.text import create_data_error, is_comment, iter_nonblank_lines
from common.data.readers.ts import read_ts
from common.data.readers.ucr import is_series_row, read_ucr
from common.data.table import Table, normalize_column_name

Reader = Callable[[ReadRequest], Table]

_TS_TAGS = ("@problemname", "@timestamps", "@missing", "@univariate", "@dimension", "@classlabel", "@data")
_SAMPLE_LINE_COUNT = 50
_EDGE_CHARS = 4000  # characters sampled from each end of a line
_MAX_TITLE_LINES = 5
_has_path_last = re.compile(rf'(?:"?[-0-9.]+"?[,;|]|[^\t]*\t).*{IMAGE_SUFFIX}"?\s*$').match
_has_image_suffix = re.compile(rf"{IMAGE_SUFFIX}\b").search
_match_indexed_path = re.compile(rf"([0-9]+)\s+([^\t]*{IMAGE_SUFFIX})(\s.*|)").fullmatch


def select_text_reader(request: ReadRequest) -> Reader:
    """Selects by content, since `.txt`, `.tsv` and `.csv` files may contain image lists or series."""
    path = request.path
    lines = (text for _, text in iter_nonblank_lines(path) if text.strip(' \t,;"') and not _is_comment_line(text))
    sample = [text[:_EDGE_CHARS] + text[_EDGE_CHARS:][-_EDGE_CHARS:] for text in islice(lines, _SAMPLE_LINE_COUNT)]
    if not sample:
        raise create_data_error(path, "expected rows of data, found none.")
    if sample[0].lower().startswith(_TS_TAGS):
        return read_ts
    if sample[0].startswith('{"'):
        return read_jsonl
    start = next((row for row, text in enumerate(sample) if _has_image_suffix(text)), None)
    preamble, rows = (sample[:_MAX_TITLE_LINES], sample) if start is None else (sample[:start], sample[start:])
    delimiter = max(DELIMITERS, key=lambda candidate: _score_delimiter(sample, candidate))
    for sep in (delimiter, " "):
        width = len(split_cells(rows[0], sep)) if sep == " " else 0  # a title may contain the word "image" too
        if any(any(map(is_path_header, cells)) and width in (0, len(cells)) for cells in _split_lines(preamble, sep)):
            return partial(read_delimited, delimiter=sep)
        if start and omits_path_header(split_cells(preamble[-1], sep), split_cells(rows[0], sep)):
            return partial(read_delimited, delimiter=sep)
    if start is None:
        is_long_form = not request.is_format_1 and any(map(is_long_form_header, preamble))
        # A catalogue can have a `time` column too, but its rows do not repeat an ID.
        has_repeats = len({split_cells(text, delimiter)[0] for text in rows}) < len(rows)
        for sep in () if is_long_form and has_repeats else (delimiter, " "):
            if _is_catalogue(sample, sep, request):
                return partial(read_delimited, delimiter=sep)
        if is_long_form:
            return read_long_form
    if start is not None and not request.is_format_1:
        has_count = start == 1 and sample[0].isdecimal()
        has_index = _has_index_before_path(rows, request)
        if has_index or (has_count and is_image_name(rows[0].split()[0])):
            return partial(read_paths, has_index=has_index, has_count=has_count)
    is_lst = path.suffix.lower() == ".lst"
    if start is None and _is_lst_without_paths(rows):
        return read_lst
    if start is None and not is_lst and _is_majority(is_series_row, rows):
        return read_ucr
    width = len(split_cells(rows[0].strip(), delimiter))
    headers = (cells for cells in _split_lines(preamble, delimiter) if len(cells) >= width and all(cells[1:width]))
    if start and width > 1 and not is_lst and any(headers):
        return partial(read_delimited, delimiter=delimiter)
    if _is_majority(partial(_is_lst_row, require_suffix=start is not None), rows):
        return read_lst
    path_first_count, split_count = _score_delimiter(rows, delimiter)
    is_csv = delimiter != "\t" and (path_first_count or (split_count and path.suffix.lower() == ".csv"))
    is_path_inside = any(map(is_image_name, split_cells(rows[0], delimiter)[1:-1])) and not request.is_format_1
    if is_csv or is_path_inside or _is_majority(_has_path_last, rows):
        return partial(read_delimited, delimiter=delimiter)
    return read_paths


def _is_catalogue(sample: list[str], delimiter: str, request: ReadRequest) -> bool:
    """Whether a header has an identifier column that refers to images. Tables of series can have an `id` too."""
    rows = list(enumerate(_split_lines(sample, delimiter)))
    fields = (
        {normalize_column_name(field) for field in request.path_template.fields} if request.path_template else set()
    )
    for row, cells in rows[:_MAX_TITLE_LINES]:
        if cells[:1] == ["item"] and any(cell.endswith("_confidence") for cell in cells):  # written by `predict`
            return True
        for column, cell in enumerate(cells):
            if cell and normalize_column_name(cell) in fields:
                return True
            if is_identifier_header(cell) and has_image_files(rows, row + 1, column, request):
                return True
    return False


def _has_index_before_path(rows: list[str], request: ReadRequest) -> bool:
    """Whether the lines are like `1 gull/a.jpg`. In `12 monkeys.jpg` the number is a part of the file name."""
    matches = [match for text in rows if (match := _match_indexed_path(text))]
    if len({match[1] for match in matches}) < len(rows) or any(is_number(match[2].split()[0]) for match in matches):
        return False
    if "\t" in rows[0]:  # an unlabelled `.lst` stays unlabelled
        return request.path.suffix.lower() != ".lst" or any(match[3].strip() for match in matches)
    if any(request.finder.has_file(match[0][: match.end(2)]) for match in matches):
        return False
    return any("/" in match[2] or request.finder.has_file(match[2]) for match in matches)


def _is_lst_without_paths(rows: list[str]) -> bool:
    """Whether each line has a distinct index, whole numbers and an empty last cell. Series repeat their classes."""
    has_blank_paths = all(re.fullmatch(r"[0-9]+\t(?:-?[0-9]+(?:\.0*)?\t)*\t*", text) for text in rows)
    return has_blank_paths and len({text.partition("\t")[0] for text in rows}) == len(rows)


def _is_comment_line(text: str) -> bool:
    return is_comment(text) and (text[1:2].isspace() or not _has_image_suffix(text))


def _split_lines(lines: list[str], delimiter: str) -> list[list[str]]:
    return [split_cells(text, delimiter) for text in lines]


def _score_delimiter(lines: list[str], delimiter: str) -> tuple[int, int]:
    """Returns the number of lines in which `delimiter` follows an image path, and the number that it splits."""
    rows = [cells for cells in _split_lines(lines, delimiter) if len(cells) > 1]
    return sum(any(map(is_image_name, cells[:-1])) for cells in rows), len(rows)


def _is_lst_row(text: str, *, require_suffix: bool) -> bool:
    """`12 monkeys.jpg` is a path alone, and `1 2.jpg 3` is a path with a label."""
    row = parse_lst_row(text)
    return row is not None and bool(row[1] or "\t" in text) and bool(is_image_name(row[2]) or not require_suffix)


def _is_majority(predicate: Callable[[str], object], lines: list[str]) -> bool:
    """Whether `predicate` holds for at least half of the lines."""
    return 2 * sum(bool(predicate(text)) for text in lines) >= len(lines)
