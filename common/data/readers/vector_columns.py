"""Expands a column of one-hot or multi-hot vectors, such as `[0, 1, 0]`, into one yes-or-no column per element."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from common.data.label_values import is_placeholder
from common.data.limits import MAX_LABELS
from common.data.table import MISSING, Column, Table

_CODE_BY_ELEMENT = {"0": 0, "0.": 0, "0.0": 0, "false": 0, "1": 1, "1.": 1, "1.0": 1, "true": 1}


def expand_vector_columns(table: Table) -> Table:
    """Replaces each such column `NAME` with `NAME_0`, `NAME_1`, ..."""
    return replace(table, columns=tuple(member for column in table.columns for member in _expand_column(column)))


def format_element_name(name: str, index: int) -> str:
    """The prefix contains no separator, so that the elements of a one-hot vector are grouped under it."""
    return f"{re.sub(r'[_=:.]', ' ', name)}_{index}"


def _expand_column(column: Column) -> Iterator[Column]:
    vectors: dict[int, list[int]] = {}
    for code, cell in enumerate(column.values):
        if vector := _parse_vector(cell):
            vectors[code] = vector
        elif not is_placeholder(cell):
            yield column
            return
    if len(lengths := {*map(len, vectors.values())}) != 1 or max(lengths) > MAX_LABELS:
        yield column
        return
    codes = np.full((len(column.cells), max(lengths)), MISSING, np.int32)
    codes[list(vectors)] = list(vectors.values())
    for index, element_codes in enumerate(codes.T):
        yield Column(format_element_name(column.name, index), element_codes[column.codes], ("0", "1"))


def _parse_vector(cell: str) -> list[int] | None:
    """`format_cell` joins a list of distinct elements with `|`, so [0, 1] arrives as `0|1`."""
    if not (cell.startswith("[") and cell.endswith("]")) and "|" not in cell:
        return None
    elements = re.findall(r"[^\[\]|,\s]+", cell.lower())
    is_vector = len(elements) > 1 and all(element in _CODE_BY_ELEMENT for element in elements)
    return [_CODE_BY_ELEMENT[element] for element in elements] if is_vector else None
