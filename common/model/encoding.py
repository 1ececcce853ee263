"""Inferring a label column's encoding and classes from all of its values. `labels.py` applies the result."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from common.config.run import RunConfig
from common.data import label_values
from common.data.label_values import DASHES, fold_label, is_number, is_placeholder, parse_boolean, split_tags
from common.data.table import Column, Table
from common.model.heads import LabelEncoding
from common.model.tags import EXPLICIT_SEPARATORS, IMPLICIT_SEPARATORS, find_mixed_separators
from common.utils.errors import DataError, Problem

_MAX_FREE_TEXT_TAGS = 200
_MIN_LETTER_PAIRS, _MAX_CODE_LENGTH = 5, 3


def sort_labels(labels: Sequence[str]) -> list[str]:
    """Sorts numbers by value, followed by names."""
    return sorted(labels, key=lambda label: (float(label) if is_number(label) else np.inf, label))


def infer_classes(
    table: Table, column: Column, config: RunConfig, *, is_sigmoid: bool, declared: Sequence[str] = ()
) -> tuple[LabelEncoding, list[str]]:
    """Returns the encoding and the observed classes of a column with one label per cell.

    Raises:
        DataError: A value is ambiguous. The message names the flag that resolves it.
    """
    literal = {*column.declared_classes, *declared, *config.class_values}
    missing_keys = {fold_label(value) for value in config.missing_values if is_placeholder(value)}
    variants = [value for value in column.values if fold_label(value) in missing_keys]
    missing = tuple(value for value in dict.fromkeys([*config.missing_values, *variants]) if value not in declared)
    counts = {value: count for value, count in column.count_values().items() if value not in missing}
    literal_keys = {*map(fold_label, literal)}
    names = {
        value for value in counts if fold_label(value) in literal_keys or not (is_placeholder(value) or value == "-1")
    }
    has_unticked_rows = "-1" not in counts and ("" in counts or DASHES & counts.keys())
    others = counts.keys() - names
    no_values = tuple(sorted(others)) if all(map(label_values.is_exported_blank, others)) else ()
    has_unticked_rows = has_unticked_rows or bool(no_values)
    if "+" in names and "-" in counts:
        names.add("-")
    elif has_unticked_rows and _is_tick_column(column, names) and config.blank != "missing" and len(declared) <= 2:
        yes = max(sorted(names), key=counts.__getitem__)
        return LabelEncoding(missing, blank_is_no=True, no_values=no_values), _name_boolean_classes(yes)
    elif has_unticked_rows and config.blank != "missing" and (remark := _find_remark(counts, names - literal)):
        message = (
            f"expected yes or a blank, as in the other rows, got {remark!r}. If it is a class, add --blank missing."
        )
        raise create_value_error(table, column, remark, message)
    if "-1" in counts.keys() - names and _is_minus_one_class(table, column, names, is_sigmoid):
        names.add("-1")
    if _is_boolean(names - {"-1"}):
        spellings = {
            bool(parse_boolean(value)): value for value in sorted(names, key=lambda name: (counts[name], name))
        }
        if not ({"-1", "0"} <= names or names & {*declared}):
            blank_is_no = config.blank == "no" or column.blank_is_no
            if blank_is_no and "" in counts:
                spellings.setdefault(False, "0")
            return LabelEncoding(missing, blank_is_no), sort_labels([*spellings.values()])
    elif not all(map(is_number, names)) and not is_sigmoid and not declared:
        for value in counts.keys() - names - {"", "-1"}:
            if _could_be_class(value, names):
                raise _create_ambiguity_error(table, column, value)
    classes, ignore_case = _merge_case_variants(table, column, {name: counts[name] for name in names}, literal, config)
    return LabelEncoding(missing, ignore_case=ignore_case), classes


def _is_boolean(names: set[str]) -> bool:
    """`x` and `y` are both forms of yes, but a column that has both holds two classes."""
    letters = {name.casefold() for name in names if len(name) == 1 and not name.isdigit()}
    is_one_form = len(letters) < 2 or letters in ({"y", "n"}, {"t", "f"}) or sum(map(str.isascii, letters)) < 2
    return bool(names) and is_one_form and all(parse_boolean(name) is not None for name in names)


def _is_tick_column(column: Column, names: set[str]) -> bool:
    """Returns whether the only values are forms of yes, or the column's own name."""
    is_own_name = {*map(fold_label, names)} == {fold_label(column.name)}
    return is_own_name or (_is_boolean(names) and all(map(parse_boolean, names)))


def _find_remark(counts: Mapping[str, int], names: set[str]) -> str | None:
    """Returns a word such as `maybe` among mostly ticks and blanks. As a class, it would hide every no."""
    others = sorted(name for name in names if not parse_boolean(name))
    if any(parse_boolean(name) is False or is_number(name) or (len(name) == 1 and name.isalpha()) for name in others):
        return None
    other_count = sum(counts[name] for name in others)
    tick_count = sum(counts[name] for name in names) - other_count
    return others[0] if 0 < other_count <= min(tick_count, counts.get("", 0)) else None


def _name_boolean_classes(yes: str) -> list[str]:
    if not yes.isalpha() or not (no := label_values.NO_BY_YES.get(yes.casefold())):
        return ["0", "1"]
    return [no.upper() if yes.isupper() else no.title() if yes.istitle() else no, yes]


def _is_minus_one_class(table: Table, column: Column, names: set[str], is_sigmoid: bool) -> bool:
    if column.minus_one_is_missing or not names or not all(map(is_number, names)):
        return False
    if any(float(name) < 0 for name in names):
        return True
    if names == {"1"} and not any({"-1", "0"} <= {*other.values} for other in table.columns):
        return True
    if names == {"1"} or (names <= {"0", "1"} and not is_sigmoid):
        raise _create_ambiguity_error(table, column, "-1")
    return False


def _could_be_class(placeholder: str, names: set[str]) -> bool:
    """`None` is a common class name; `NA` is one among short codes such as `EU`, and `?` among characters."""
    if placeholder.lower() == "na":
        return all(len(name) <= _MAX_CODE_LENGTH and name[0].isupper() for name in names)
    return placeholder.lower() == "none" or (
        len(placeholder) == 1 and any(len(n) == 1 and not n.isalnum() for n in names)
    )


def _merge_case_variants(
    table: Table, column: Column, counts: Mapping[str, int], literal: set[str], config: RunConfig
) -> tuple[list[str], bool]:
    """Returns the classes, each in its most frequent spelling, and whether case is ignored."""
    variants: dict[str, list[str]] = {}
    for name in sorted(counts, key=lambda name: (name not in literal, -counts[name], name)):
        variants.setdefault(fold_label(name), []).append(name)
    groups = [group for group in variants.values() if len(group) > 1]
    case = config.label_case
    if case == "auto" and any(group[1] in literal for group in groups):
        case = "keep"
    if case == "auto" and (letters := [group for group in groups if len(group[0]) == 1]):
        if len(letters) < _MIN_LETTER_PAIRS:
            first, second, *_ = letters[0]
            message = f"{second!r} and {first!r} can be one class or two. Add --label-case ignore or --label-case keep."
            raise create_value_error(table, column, second, message)
        case = "keep"
    return sort_labels([*counts] if case == "keep" else [group[0] for group in variants.values()]), case != "keep"


def infer_tag_separators(table: Table, column: Column, config: RunConfig, *, is_sigmoid: bool) -> str | None:
    """Returns the characters between a cell's tags ("" for one tag per cell), or None if cells are not tag lists.

    Raises:
        DataError: The cells can be either tag lists or class names.
    """
    cells = [value for value in column.count_values() if not is_placeholder(value) and value != "-1"]
    boolean_count = sum(parse_boolean(cell) is not None for cell in cells)
    if column.numbered or not cells or _is_tick_column(column, {*cells}) or _is_boolean({*cells}):
        return None
    if all(map(is_number, cells)):
        is_id_list = is_sigmoid and table.has_header and len({*table.items}) < len(table) and len(table.columns) == 1
        return "" if is_id_list else None
    unsplit = "" if is_sigmoid and boolean_count * 2 < len(cells) and not column.is_free_text else None
    if config.tag_separator == "none" or {*cells} <= {*column.declared_classes}:
        return unsplit
    if config.tag_separator:
        separator = " " if config.tag_separator == "space" else config.tag_separator
        return separator if any(separator in cell for cell in cells) else unsplit
    text = "".join(cells)
    explicit = "".join(separator for separator in EXPLICIT_SEPARATORS if separator in text)
    if explicit == "," and not is_sigmoid and all(is_number(cell.replace(",", ".")) for cell in cells):
        return None  # decimal commas
    for separators in ([explicit[0]] if explicit[:1] == "|" else [explicit]) if explicit else IMPLICIT_SEPARATORS:
        lists = [split_tags(cell, separators) for cell in cells]
        if not (combinations := [tags for tags in lists if len(tags) > 1]):
            continue
        tag_counts, singles = Counter(tag for tags in lists for tag in {*tags}), {t[0] for t in lists if len(t) == 1}
        if column.is_free_text and len(tag_counts) > (
            len(cells) if explicit else min(_MAX_FREE_TEXT_TAGS, len(cells) / 2)
        ):
            continue
        composed_count = sum({*tags} <= singles for tags in combinations)
        is_composed, is_recombined = 2 * composed_count >= len(combinations), len(tag_counts) < len(cells)
        is_shared = 2 * sum(any(tag_counts[tag] > 1 for tag in tags) for tags in combinations) > len(combinations)
        is_named_list = column.name.lower() in ("tags", "labels", "keywords", "genres")
        is_listed = bool(explicit) and (
            is_sigmoid or (is_shared and (explicit != "," or is_named_list)) or text[0] == "["
        )
        has_varied_lengths = len({*map(len, lists)}) > 1
        if not (has_varied_lengths or is_sigmoid or explicit):  # `Tomato blight` and `Potato healthy`, or `3+4`
            continue
        if not (is_composed or is_recombined or is_listed or (is_sigmoid and separators == " ")):
            continue
        is_certain = is_listed or (is_composed and (is_sigmoid or bool(explicit) or composed_count > 1))
        if config.labels != "single" and (
            is_certain or (is_recombined and has_varied_lengths and (is_sigmoid or explicit))
        ):
            return find_mixed_separators(cells, separators) if explicit else separators
        example = next(cell for cell, tags in zip(cells, lists, strict=True) if len(tags) > 1)
        flag = f"--tag-separator {'space' if separators == ' ' else shlex.quote(separators[0])}"
        advice = f"For tags, {'use mlst with' if config.labels == 'single' else 'add'} {flag}"
        message = f"{example!r} can be several tags or one name. {advice}; for names, add --tag-separator none."
        raise create_value_error(table, column, example, message)
    return unsplit


def collect_tags(column: Column, separators: str, config: RunConfig) -> list[str]:
    """Returns the sorted tags of a column of tag lists, each in its most frequent spelling."""
    counts: Counter[str] = Counter()
    for cell, count in column.count_values().items():
        counts.update(dict.fromkeys(split_tags(cell, separators), count))
    spellings: dict[str, str] = {}
    for tag in sorted(counts, key=lambda tag: (-counts[tag], tag)):
        if tag in config.class_values or not (is_placeholder(tag) or tag in ("-1", *config.missing_values)):
            spellings.setdefault(tag if config.label_case == "keep" else fold_label(tag), tag)
    return sort_labels([*spellings.values()])


def create_value_error(table: Table, column: Column, value: str, message: str) -> DataError:
    """Returns an error located at the first row that has `value`."""
    codes = [code for code, cell in enumerate(column.values) if label_values.unescape_formula(cell) == value]
    row = int(np.argmax(np.isin(column.codes, codes)))
    return DataError([Problem(table.format_location(row, column), message)])


def _create_ambiguity_error(table: Table, column: Column, value: str) -> DataError:
    flags = f"--class-values {shlex.quote(value)} or --missing-values {shlex.quote(value)}"
    return create_value_error(table, column, value, f"{value!r} can be a class or a missing label. Add {flags}.")
