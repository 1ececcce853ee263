"""Detects the format of a file or directory, and reads it into a `Table`."""

import stat
from collections.abc import Callable
from pathlib import Path

from common.data.readers.directory import read_directory, read_single_image
from common.data.readers.image_names import has_image_content, is_image_name
from common.data.readers.jsonl import read_jsonl
from common.data.readers.npz import read_npz
from common.data.readers.parquet import read_parquet
from common.data.readers.path_template import PathTemplate
from common.data.readers.rec import read_rec
from common.data.readers.request import ReadRequest
from common.data.readers.split_column import extract_split_column
from common.data.readers.text import ProblemCollector, create_data_error
from common.data.readers.text_format import Reader, select_text_reader
from common.data.readers.ts import read_ts
from common.data.readers.vector_columns import expand_vector_columns
from common.data.readers.xlsx import read_xlsx
from common.data.table import Table
from common.utils.errors import DataError, Problem

_READER_BY_SUFFIX: dict[str, Reader] = {
    ".npz": read_npz,
    ".rec": read_rec,
    ".ts": read_ts,
    **dict.fromkeys((".xlsx", ".xlsm"), read_xlsx),
    **dict.fromkeys((".parquet", ".pq"), read_parquet),
    **dict.fromkeys((".jsonl", ".ndjson"), read_jsonl),
}
_ADVICE_BY_SUFFIX = {
    **dict.fromkeys((".xls", ".ods"), "Save the sheet as .xlsx or CSV (UTF-8)."),
    **dict.fromkeys((".zip", ".gz", ".tgz", ".tar"), "Unpack it first."),
    **dict.fromkeys((".npy", ".pkl", ".pt"), "Save the arrays with numpy.savez(file, x=inputs, y=labels)."),
    ".json": "Convert it to CSV, or to .jsonl with one object per line.",
    ".arff": "Convert it to CSV.",
    ".idx": "Pass the .rec file.",
}


def read_table(
    path: Path,
    *,
    image_root: Path | None = None,
    load_labels: bool = True,
    path_template: str | None = None,
    is_format_1: bool = False,
    get_series_length: Callable[[], int | None] | None = None,
) -> Table:
    """Reads data in any supported format. Images are located, but not opened.

    Args:
        path: A list, an archive or a directory.
        image_root: The base directory of a list's relative paths. Default: the list's directory.
        load_labels: If false, no label cell is parsed and the table has no columns.
        path_template: Builds a list's paths from its columns, as in `images/{id}.jpg`. Other formats ignore it.
        is_format_1: Returns the rows and labels that a format-1 run saw, so that it can resume: no files found by
            content or by another spelling, no metadata file and no split assignment.
        get_series_length: Returns the length of all training series, or None. It is called only if a file's first
            column can be either the class or the first step.

    Raises:
        DataError: Lists every problem in the file.
    """
    table, problems = read_table_with_problems(
        path,
        image_root=image_root,
        load_labels=load_labels,
        path_template=path_template,
        is_format_1=is_format_1,
        get_series_length=get_series_length,
    )
    if problems:
        raise DataError(problems)
    return table


def read_table_with_problems(
    path: Path,
    *,
    image_root: Path | None = None,
    load_labels: bool = True,
    path_template: str | None = None,
    is_format_1: bool = False,
    get_series_length: Callable[[], int | None] | None = None,
) -> tuple[Table, list[Problem]]:
    """Returns the valid rows and the problems of the others. Raises `DataError` only if no row can be read."""
    template = PathTemplate(path_template) if path_template else None
    request = ReadRequest(
        path,
        image_root,
        load_labels,
        ProblemCollector(path),
        template,
        is_format_1,
        get_series_length=get_series_length,
    )
    try:
        if image_root and not image_root.is_dir():
            raise create_data_error(image_root, "expected --image-root to be an existing directory.")
        table = _read_request(request)
    except OSError as error:
        cause = "not found" if isinstance(error, FileNotFoundError) else f"cannot be read: {error.strerror or error}"
        raise create_data_error(Path(error.filename or path), f"{cause}.") from error
    except MemoryError as error:
        raise create_data_error(path, "the data does not fit in memory. Split the file.") from error
    if not len(table):
        raise DataError(request.problems.get_sorted() or [Problem(str(path), "expected rows of data, found none.")])
    if not is_format_1:
        table = expand_vector_columns(extract_split_column(table))
    return table, request.problems.get_sorted()


def _read_request(request: ReadRequest) -> Table:
    path, suffix = request.path, request.path.suffix.lower()
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        return read_directory(request, _read_request)
    if not stat.S_ISREG(mode):
        raise create_data_error(path, "expected a file or directory, got a pipe or device. Save the data to a file.")
    if suffix in _ADVICE_BY_SUFFIX:
        raise create_data_error(path, f"{suffix} files are not supported. {_ADVICE_BY_SUFFIX[suffix]}")
    if is_image_name(path.name) or has_image_content(path):
        return read_single_image(request)
    return (_READER_BY_SUFFIX.get(suffix) or select_text_reader(request))(request)
