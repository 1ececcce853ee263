"""JSON Lines: one object per image, whose keys are the columns."""

import json
from collections.abc import Iterator
from itertools import chain
from typing import Any

from common.data.readers.request import ReadRequest
from common.data.readers.tabular import format_cell, read_rows
from common.data.readers.text import iter_nonblank_lines, quote_text
from common.data.table import Table


def read_jsonl(request: ReadRequest) -> Table:
    """Reads the file twice, because a key may first occur in any row. An absent key is an empty cell."""
    header = list(dict.fromkeys(key for _, record in _iter_objects(request) for key in record))
    rows = ((line, [format_cell(record.get(key)) for key in header]) for line, record in _iter_objects(request))
    return read_rows(request, chain([(0, header)], rows))


def _iter_objects(request: ReadRequest) -> Iterator[tuple[int, dict[str, Any]]]:
    for line, text in iter_nonblank_lines(request.path):
        try:
            record = json.loads(text)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise request.create_error(f"expected one JSON object per line, got {quote_text(text)}.", line)
        yield line, record
