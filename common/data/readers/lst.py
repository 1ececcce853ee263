"""MXNet's `.lst`: an index, the labels and a path on each line."""

import re
from collections.abc import Iterator
from functools import lru_cache

from common.data.limits import MAX_LABELS
from common.data.readers.columns import NUMBER_PATTERN, is_number, split_on_whitespace
from common.data.readers.request import ImageListBuilder, ReadRequest
from common.data.readers.text import is_comment, iter_nonblank_lines, quote_text
from common.data.table import Table

_split_labels = lru_cache(maxsize=4096)(split_on_whitespace)
_QUOTED_CELL = re.compile(r'"([^"]*(?:""[^"]*)*)"')
_match_spaced_row = re.compile(rf"({NUMBER_PATTERN})((?:\s+{NUMBER_PATTERN}){{,{MAX_LABELS + 1}}})\s+(.+)").fullmatch


def read_lst(request: ReadRequest) -> Table:
    builder = ImageListBuilder(request)
    for line, _, labels, item in iter_lst_rows(request):
        builder.add(line, item)
        builder.labels.add(labels)
    return builder.build_table(numbered=True)


def iter_lst_rows(request: ReadRequest) -> Iterator[tuple[int, str, tuple[str, ...], str]]:
    """Yields each row's line number, index, label cells and path."""
    for line, text in iter_nonblank_lines(request.path):
        if row := parse_lst_row(text):
            yield line, *row
        elif not is_comment(text):
            request.add_row_problem(line, text, f"expected an index, the labels and a path, got {quote_text(text)}.")


def parse_lst_row(text: str) -> tuple[str, tuple[str, ...], str] | None:
    """Returns a line's index, label cells and path, or None if the line does not parse."""
    text = text.strip()
    if text.endswith('"'):  # as R and spreadsheets write it
        text = _QUOTED_CELL.sub(lambda cell: cell[1].replace('""', '"'), text).strip()
    index, _, rest = text.partition("\t")
    labels, tab, item = rest.rpartition("\t")
    if tab and (index.isdecimal() or is_number(index.strip())):
        row = index, _split_labels(labels), item.strip()
    elif match := _match_spaced_row(text):
        row = match[1], tuple(match[2].split()), match[3]
    else:
        return None
    return None if "\t" in row[2] or (row[2][-1].isdigit() and is_number(row[2])) else row
