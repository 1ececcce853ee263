"""The value ranges for high-bit-depth images that reach a model that stores none, such as one trained on 8 bits."""

import os
from contextlib import suppress

from common.config.images import ResizeConfig
from common.data.checks import inspect_table
from common.data.images import ImageFiles
from common.data.table import CheckedTable, Table
from common.data.value_ranges import resolve_value_ranges

_EIGHT_BIT_PREFIXES = (b"\xff\xd8", b"RIFF", b"BM", b"GIF")
_PNG_PREFIX, _PNG_BIT_DEPTH_OFFSET = b"\x89PNG", 24


def resolve_missing_ranges(rules: ResizeConfig, table: Table) -> ResizeConfig:
    """Returns `rules` with each unset range inferred from all images of `table`, as in training."""
    is_unchecked = not isinstance(table, CheckedTable) and rules.decoder != "opencv"
    if is_unchecked and isinstance(table.inputs, ImageFiles) and not all(map(_is_eight_bit, table.inputs.paths)):
        table, _ = inspect_table(table, compute_signatures=False)
    return resolve_value_ranges(rules, table)


def _is_eight_bit(path: str) -> bool:
    """Returns whether the header rules out more than 8 bits. The loader reports a file that cannot be read."""
    if not os.path.isfile(path):  # noqa: PTH113 (building a Path costs more than reading the header)
        return True
    header = b""
    with suppress(OSError), open(path, "rb", buffering=0) as file:  # noqa: PTH123
        header = file.read(_PNG_BIT_DEPTH_OFFSET + 1)
    is_eight_bit_png = header.startswith(_PNG_PREFIX) and header[-1] <= 8
    return not header or is_eight_bit_png or header.startswith(_EIGHT_BIT_PREFIXES)
