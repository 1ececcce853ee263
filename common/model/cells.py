"""Reading one label cell by the encoding that a head stores."""

from collections.abc import Callable, Sequence

from common.data import label_values
from common.data.label_values import DASHES, fold_label, is_number, is_placeholder, normalize_label, parse_boolean
from common.data.limits import MAX_CLASS_INDEX
from common.data.readers.text import quote_text
from common.data.table import Column
from common.model.heads import Head, LabelEncoding


class InvalidLabelError(ValueError):
    """A cell that cannot be a label of the head. The caller adds the location."""


def create_class_matcher(classes: Sequence[str], *, ignore_case: bool = True) -> Callable[[str], str]:
    """Returns a function from a label to the class that it spells, or to the label itself if there is none."""
    exact, by_key = {*classes}, {fold_label(name): name for name in reversed(classes) if ignore_case}
    by_boolean: dict[bool | None, str] = {False if name == "-1" else parse_boolean(name): name for name in classes}
    by_boolean = by_boolean if len(classes) == 2 and by_boolean.keys() == {False, True} else {}
    return lambda label: (
        label if label in exact else by_key.get(fold_label(label)) or by_boolean.get(parse_boolean(label), label)
    )


def create_cell_reader(head: Head, column: Column) -> Callable[[str], str | None]:
    """Returns a function from a cell to its class name, or None if unlabelled. It raises InvalidLabelError."""
    encoding, classes = head.encoding, {*head.classes}
    names = [
        value
        for value in column.values
        if not (is_placeholder(value) if encoding else label_values.is_missing_value(value))
    ]
    names = [
        name
        for name in names
        if not label_values.is_spreadsheet_error(name) and not (encoding and name in encoding.missing)
    ]
    is_numeric = any(map(is_number, names)) and all(is_number(n) or label_values.is_formatted_number(n) for n in names)
    is_numeric = is_numeric or column.numbered
    match_class = create_class_matcher(head.classes, ignore_case=bool(encoding and encoding.ignore_case))
    mapping = {normalize_label(key) if encoding else key: value for key, value in (head.mapping or {}).items()}
    match_key = create_class_matcher([*mapping]) if encoding else str

    def read_label(cell: str) -> str | None:
        if encoding is None:
            return _read_format_1_label(cell, column, is_numeric, classes)
        cell = label_values.unescape_formula(cell)
        if match_key(cell) in mapping:
            return match_key(cell)
        if cell in encoding.missing:
            return None
        if match_class(cell) in classes and cell and not mapping:
            return cell
        if cell in encoding.no_values:
            return "0"
        if encoding.blank_is_no and (not cell or cell in DASHES or fold_label(cell) == fold_label(column.name)):
            return "0" if not cell or cell in DASHES else "1"
        # Among names, `None` that training never saw counts as an error: skipping it could hide errors.
        is_name = (
            cell.lower() == "none" and not is_numeric and parse_boolean(head.classes[-1] if classes else "") is None
        )
        if (cell == "-1" or is_placeholder(cell)) and not is_name and cell not in column.declared_classes:
            return None
        _check_label(cell, column, is_numeric and head.threshold is None and not mapping)
        return cell

    def read_cell(cell: str) -> str | None:
        if encoding and encoding.tag is not None:
            return _read_tag(cell, encoding, head)
        if (label := read_label(cell)) is None:
            return None
        if head.threshold is not None:
            if not is_number(label):
                raise InvalidLabelError(f"expected a number to compare, got {label!r}.")
            label = str(int(float(label) > head.threshold))
        elif head.mapping is not None:
            if label not in mapping:
                raise InvalidLabelError(
                    f"expected a value that the mapping of head {head.name!r} lists, got {label!r}."
                )
            if (label := mapping[label]) is None:
                return None
        if head.kind == "sigmoid" and parse_boolean(label) is None and label not in classes:
            raise InvalidLabelError(f"expected 0 or 1 (or yes or no) in a multi-hot column, got {label!r}.")
        return match_class(label) if encoding or head.kind == "sigmoid" else label

    return read_cell


def _read_format_1_label(cell: str, column: Column, is_numeric: bool, classes: set[str]) -> str | None:
    """The rule of heads without an encoding: blank, -1 and #N/A are missing, as are NaN and NA among numbers."""
    label = normalize_label(cell)
    if label in column.declared_classes:
        return label
    if label in ("", "-1", "#N/A") or (is_numeric and label_values.is_missing_value(label)):
        return None
    if classes and label not in classes:  # `classes` is empty while a resumed run plans its heads
        _check_label(cell, column, is_numeric)
    return label


def _read_tag(cell: str, encoding: LabelEncoding, head: Head) -> str | None:
    fold = fold_label if encoding.ignore_case else str
    if cell in encoding.missing or (not cell and not encoding.blank_is_no):
        return None
    if label_values.is_spreadsheet_error(cell):
        raise InvalidLabelError(f"expected tags, got the spreadsheet error {cell}.")
    if fold(encoding.tag or "") in map(fold, label_values.split_tags(cell, encoding.separators)):
        return head.classes[1]
    is_unknown = cell == "-1" or (is_placeholder(cell) and cell.lower() not in {"", "none", *DASHES})
    return None if is_unknown else head.classes[0]


def _check_label(label: str, column: Column, is_numeric: bool) -> None:
    quoted = quote_text(label)
    if label_values.is_spreadsheet_error(label):
        message = f"expected a class, got the spreadsheet error {label}."
    elif label_values.is_rounded_number(label):
        message = (
            f"expected a class, got {quoted}, a long number that a spreadsheet rounded. Export the column as text."
        )
    elif not is_numeric:
        return
    elif label_values.is_formatted_number(label):
        message = f"expected one whole number, got {quoted}. Write it in plain digits, one label per column."
    elif not is_number(label):
        message = f"expected a class index, got {quoted}. For class names, use a CSV file with a header."
    elif float(label) % 1:
        message = f"expected a class, got the fraction {quoted}. Leave out boxes and measurements with --columns."
    elif column.numbered and not 0 <= float(label) <= MAX_CLASS_INDEX:
        message = f"expected a class index from 0 to {MAX_CLASS_INDEX:,}, or -1 for none, got {quoted}."
    else:
        return
    raise InvalidLabelError(message)
