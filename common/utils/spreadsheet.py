"""Writing CSV files that are safe against formula injection."""

import codecs
import csv
import re
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from common.utils.outputs import write_output

_is_formula = re.compile(r"(?![+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\Z)[=+\-@\t\r]").match


def write_csv(path: Path, header: Iterable[str], rows: Iterable[Iterable[object]], *, strict: bool = False) -> None:
    """Writes a UTF-8 CSV file with `write_output`, which documents `strict`.

    A cell that a spreadsheet would evaluate as a formula gets a leading apostrophe. Excel needs a byte-order mark for
    non-ASCII text. Other files get none, because a plain UTF-8 reader takes it for part of the first column's name.
    """
    with write_output(path, strict=strict) as temporary_path, tempfile.TemporaryFile(dir=path.parent) as body:
        writer = csv.writer(codecs.getwriter("utf-8")(body, "surrogateescape"))
        writer.writerow(map(_escape_formula, header))
        writer.writerows(map(_escape_formula, row) for row in rows)
        body.seek(0)
        is_ascii = all(block.isascii() for block in iter(lambda: body.read(1 << 20), b""))
        body.seek(0)
        with temporary_path.open("wb") as file:
            file.write(b"" if is_ascii else codecs.BOM_UTF8)
            shutil.copyfileobj(body, file)


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _is_formula(cell) else cell
