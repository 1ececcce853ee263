"""`--path-template`, which builds each row's image path from its cells."""

from collections.abc import Sequence
from string import Formatter

from common.data.readers.image_names import is_image_name, strip_zero_decimals
from common.utils.errors import TercetError


class PathTemplate:
    """A format string such as `images/{id}.jpg` or `{class}/{id:05d}.png`, whose fields are column names.

    Raises:
        TercetError: `text` is malformed or has no field.
    """

    def __init__(self, text: str) -> None:
        try:
            self._parts = list(Formatter().parse(text))
        except ValueError:
            self._parts = []
        self._has_suffix = bool(is_image_name(text))
        self.fields = [field for _, field, _, _ in self._parts if field is not None]
        if not self.fields:
            raise TercetError(f"--path-template: expected a column in braces, as in images/{{id}}.jpg, got {text!r}.")

    def format_path(self, cells: Sequence[str]) -> str:
        """Returns the path for one cell per field, or "" if a cell is empty or does not fit its format specifier."""
        if self._has_suffix and len(cells) == 1 and is_image_name(cells[0]):
            return cells[0].strip()  # a complete path, as in predictions.csv
        values, path = iter(cells), ""
        for literal, field, specifier, _ in self._parts:
            path += literal
            if field is not None:
                if not (cell := strip_zero_decimals(next(values).strip())):
                    return ""
                try:
                    path += (
                        format(int(cell), specifier)
                        if specifier and cell.isdecimal()
                        else format(cell, specifier or "")
                    )
                except ValueError:
                    return ""
        return path
