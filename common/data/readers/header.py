"""Finds the header and the path column of a table of images, from its first rows."""

from collections.abc import Sequence
from itertools import chain

from common.data.readers.columns import is_number
from common.data.readers.image_names import is_image_name
from common.data.readers.request import ReadRequest
from common.data.readers.text import quote_text
from common.data.table import normalize_column_name

Row = tuple[int, list[str]]  # the line number and the cells

_PATH_HEADERS = {"path", "file", "filename", "filepath", "image", "imagepath", "imagefile", "imagename", "img"}
_INDEX_HEADERS = {"id", "idx", "index", "imageid", "unnamed:0", "#"}
_MAX_HEADER_ROW = 20
_PROBED_ROW_COUNT = 20


def is_path_header(cell: str) -> bool:
    return normalize_column_name(cell.removeprefix("#")) in _PATH_HEADERS


def is_index_header(cell: str) -> bool:
    return normalize_column_name(cell) in _INDEX_HEADERS


def is_identifier_header(cell: str) -> bool:
    """`item` is the first column of `predictions.csv`, but a label in some catalogues."""
    return normalize_column_name(cell) in ("id", "imageid", "item")


def trim_cells(cells: list[str]) -> list[str]:
    return cells[: max((index for index, cell in enumerate(cells, 1) if cell.strip()), default=0)]


def find_data_start(sample: Sequence[Row], request: ReadRequest) -> tuple[int, int]:
    """Returns the index of the first data row in `sample`, and the index of the path column."""
    if request.path_template and (found := _find_template_header(sample, request.path_template.fields)):
        return found
    image_columns = [[index for index, cell in enumerate(cells) if is_image_name(cell)] for _, cells in sample]
    first_row = next((row for row, columns in enumerate(image_columns) if columns), len(sample))
    candidates = set(chain(*image_columns))
    for row in reversed(range(first_row)):
        for index, cell in enumerate(sample[row][1]):
            if is_path_header(cell) and (index in candidates or not candidates):
                return row + 1, index
    if not candidates:
        return _find_identifier_column(sample, request)
    if len(image_columns[first_row]) > 1:
        raise request.create_error("several columns contain images. Name the one to use `path`.", sample[first_row][0])
    # A row whose path has no suffix is still data, not a header, if its label occurs again below.
    labels = {pair for _, cells in sample[first_row:] for pair in enumerate(cells) if pair[1].strip()}
    start = first_row
    while start and labels.intersection(enumerate(sample[start - 1][1])):
        start -= 1
    return start, image_columns[first_row][0]


def select_header(sample: Sequence[Row], start: int, path_column: int) -> Row:
    """Returns the last row above `start` whose path cell is not empty. Earlier rows are titles."""
    preamble = sample[:start]
    line, cells = next((row for row in reversed(preamble) if "".join(row[1][path_column:][:1]).strip()), preamble[-1])
    if not path_column and start < len(sample) and all(omits_path_header(cells, row) for _, row in sample[start:][:3]):
        cells = ["path", *cells]
    return line, [" ".join(cell.split()) for cell in cells] + [""] * (path_column + 1 - len(cells))


def omits_path_header(header: list[str], cells: list[str]) -> bool:
    """Whether `header` names only the numbers that follow the path in `cells`, as CelebA and R write it."""
    header, cells = trim_cells(header), trim_cells(cells)
    if len(header) != len(cells) - 1 or not header or not is_image_name(cells[0]):
        return False
    has_names = not any(is_number(name) or is_path_header(name) or is_identifier_header(name) for name in header)
    return has_names and all(is_number(cell.strip()) for cell in cells[1:])


def has_image_files(sample: Sequence[Row], start: int, column: int, request: ReadRequest) -> bool:
    """Whether most distinct values of `column`, in the first rows from `start`, identify a file."""
    values = {cells[column] for _, cells in sample[start:][:_PROBED_ROW_COUNT] if column < len(cells)}
    return 2 * sum(map(request.finder.has_file, values)) > len(values)


def _find_template_header(sample: Sequence[Row], fields: Sequence[str]) -> tuple[int, int] | None:
    for row, (_, cells) in enumerate(sample[:_MAX_HEADER_ROW]):
        keys = [normalize_column_name(cell) for cell in cells]
        if all(field and normalize_column_name(field) in keys for field in fields):
            field = next((name for name in fields if is_path_header(name) or is_identifier_header(name)), fields[-1])
            return row + 1, keys.index(normalize_column_name(field))
    return None


def _find_identifier_column(sample: Sequence[Row], request: ReadRequest) -> tuple[int, int]:
    """Finds the column whose values are file names without a suffix. It is named like an ID, or is the first."""
    width = max((len(trim_cells(cells)) for _, cells in sample), default=0)
    row = next((row for row, (_, cells) in enumerate(sample[:_MAX_HEADER_ROW]) if _is_wide_row(cells, width)), None)
    if row is None or (row == len(sample) - 1 and any(map(is_identifier_header, sample[row][1]))):
        raise request.create_error("expected rows of data, found none.")
    line, header = sample[row]
    named = [index for index, name in enumerate(header) if is_identifier_header(name)]
    if request.path_template:
        if request.path_template.fields in ([""], ["id"]) and not named and _is_data_row(sample, row):
            return row, 0
        fields, names = ", ".join(request.path_template.fields), ", ".join(trim_cells(header))
        raise request.create_error(f"--path-template needs the columns {fields}, and the header has {names}.", line)
    for columns in (named, [index for index, name in enumerate(header) if index == 0 or name.lower().endswith("id")]):
        columns = [index for index in columns if not is_index_header(header[index]) or index in named]
        fitting = [index for index in columns if header[index] and has_image_files(sample, row + 1, index, request)]
        if len(fitting) > 1:
            names = " and ".join(quote_text(header[index]) for index in fitting)
            raise request.create_error(
                f"the columns {names} both match image files. Choose with --path-template.", line
            )
        if fitting and (fitting[0] in named or _are_distinct(sample[row + 1 :], fitting[0])):
            is_data = not named and (request.finder.has_file(header[fitting[0]]) or _is_data_row(sample, row))
            return row + (not is_data), fitting[0]
    example = f"images/{{{header[named[0]].strip() if named else 'COLUMN'}}}.jpg"
    advice = (
        f"For images, name that column `path` in the header, or give --image-root or --path-template '{example}'. "
        "For series, put the class first."
    )
    cause = f", and no image in {request.finder.root} is named after the column {header[named[0]]!r}" if named else ""
    raise request.create_error(f"found no column of image paths{cause}. {advice}")


def _is_wide_row(cells: list[str], width: int) -> bool:
    """Titles fill fewer cells than the header does."""
    return 2 * sum(bool(cell.strip()) for cell in cells) > width or any(map(is_identifier_header, cells))


def _is_data_row(sample: Sequence[Row], row: int) -> bool:
    return any(
        pair in enumerate(cells) for pair in enumerate(sample[row][1]) if pair[1] for _, cells in sample[row + 1 :]
    )


def _are_distinct(rows: Sequence[Row], column: int) -> bool:
    values = [cells[column] for _, cells in rows if column < len(cells)]
    return len(set(values)) == len(values)
