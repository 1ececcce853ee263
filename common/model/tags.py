"""Tag lists that use several separators, or that are spread over numbered columns."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from common.data.label_values import fold_label, is_number, is_placeholder, parse_boolean, split_tags
from common.data.table import MISSING, Column, normalize_column_name

EXPLICIT_SEPARATORS, IMPLICIT_SEPARATORS = "|;,\uff0c\uff1b、", "/+& "
_match_numbered_name = re.compile(r"(.*?\D)[ _.-]*[0-9]+").fullmatch


def extend_separators(cells: Collection[str], separators: str, tags: Collection[str]) -> str:
    """Returns `separators` plus each character that separates `tags` in `cells` and occurs in no tag.

    Otherwise `red, blue` would be one unknown tag, and so neither red nor blue, for a model trained on `red|blue`.
    """
    keys, text = {*map(fold_label, tags)}, "".join(tags)
    for candidate in EXPLICIT_SEPARATORS + IMPLICIT_SEPARATORS:
        if candidate in separators + text:
            continue
        parts = {part for cell in cells if candidate in cell for part in split_tags(cell, separators)}
        lists = [
            [piece.strip(" '\"") for piece in part.split(candidate)]
            for part in parts
            if candidate in part and not is_placeholder(part)
        ]
        is_match = any if candidate in EXPLICIT_SEPARATORS else all
        if any(len(pieces) > 1 and is_match(fold_label(piece) in keys for piece in pieces) for pieces in lists):
            separators += candidate
    return separators


def find_mixed_separators(cells: Collection[str], separators: str) -> str:
    """Returns `separators` plus those of the training cells that were written in another style."""
    lists = [split_tags(cell, separators) for cell in cells]
    listed = {tag for tags in lists if len(tags) > 1 for tag in tags}
    words = {tag for tags in lists for tag in tags if tag.isalnum()}
    return extend_separators(cells, separators, listed | words)


def get_column_stem(column: Column) -> str:
    """Returns `tag` for a column named `tag2` or `Tag 2`, and "" if the name does not end with a number."""
    match = _match_numbered_name(column.name)
    return normalize_column_name(match[1]) if match else ""


def are_tag_columns(columns: Sequence[Column]) -> bool:
    """Whether the columns hold names from one vocabulary, as `tag1`, `tag2`, ... do."""
    names = [
        {fold_label(v) for v in column.values if not (is_placeholder(v) or is_number(v)) and parse_boolean(v) is None}
        for column in columns
    ]
    return sum(map(len, names)) > len(set().union(*names))


def join_tag_columns(name: str, columns: Sequence[Column]) -> Column:
    """Returns one column whose cells list the cells of `columns`, separated by `|`."""
    combinations, indices = np.unique(np.stack([c.codes for c in columns], axis=1), axis=0, return_inverse=True)
    cells_by_column = [["" if is_placeholder(cell) else cell for cell in column.cells] for column in columns]
    cells = [
        "|".join(filter(None, (own[code] for own, code in zip(cells_by_column, codes, strict=True))))
        for codes in combinations.tolist()
    ]
    code_by_cell = {cell: code for code, cell in enumerate(sorted({*cells} - {""}))}
    codes = np.array([code_by_cell.get(cell, MISSING) for cell in cells], np.int32)
    return Column(name, codes[indices.ravel()], tuple(code_by_cell))
