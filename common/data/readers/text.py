"""Line iteration for text files, and collection of the problems found in them."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from common.data.limits import MAX_LINE_LENGTH
from common.utils.arrays import Array
from common.utils.errors import DataError, Problem

_has_surrogate = re.compile(r"[\ud800-\udfff]").search  # `surrogateescape` maps invalid UTF-8 to these


def create_data_error(path: Path, message: str, line: int = 0) -> DataError:
    """Returns a `DataError` for one fatal problem. `line` is 1-based, or 0 for the whole file."""
    return DataError([Problem(f"{path}, line {line}" if line else str(path), message)])


class ProblemCollector:
    """Collects a file's problems, so that all are reported at once, sorted by line number."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._problems: list[tuple[int, Problem]] = []

    def add(self, line: int, message: str, column: str = "") -> None:
        location = f"{self.path}{f', line {line}' if line else ''}{f', column {column}' if column else ''}"
        self._problems.append((line, Problem(location, message)))

    def add_row(self, lines: Array, row: int, message: str, column: str = "") -> None:
        """Adds a problem at the line of `row`, or at its index if the format has no lines."""
        self.add(lines[row], message if lines[row] else f"item {row}: {message}", column)

    def get_sorted(self) -> list[Problem]:
        return [problem for _, problem in sorted(self._problems, key=lambda entry: entry[0])]

    def raise_if_any(self) -> None:
        if self._problems:
            raise DataError(self.get_sorted())


def quote_text(text: str) -> str:
    """Quotes a cell or a line for an error message, truncated to 60 characters."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * int(count != 1)}"


def iter_lines(path: Path) -> Iterator[str]:
    """Yields every line with its line break. Raises `DataError` for invalid UTF-8 or an overlong line."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for line, text in enumerate(iter(partial(file.readline, MAX_LINE_LENGTH + 1), ""), 1):
            if len(text) > MAX_LINE_LENGTH:
                raise create_data_error(path, f"the line exceeds the limit of {MAX_LINE_LENGTH:,} characters.", line)
            if "\0" in text or (not text.isascii() and _has_surrogate(text)):
                raise create_data_error(path, "expected UTF-8 text, got other bytes. Save the file as UTF-8.", line)
            yield text


def iter_nonblank_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yields (line number, text). Leading and trailing tabs are kept, because they can delimit empty cells."""
    for line, text in enumerate(iter_lines(path), 1):
        if not text.isspace():
            yield line, text.strip(" \n")


def is_comment(text: str) -> bool:
    """Whether the line starts with `#` or `%`, but not with a spreadsheet's `#N/A` or `#REF!`, which is data."""
    return text.startswith(("#", "%")) and not re.match(r"#(N/A|[A-Z/0]+[!?])", text)
