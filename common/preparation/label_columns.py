"""Selecting the label columns to train on, and finding the one-hot groups among them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import count, takewhile

import numpy as np

from common.config.run import RunConfig
from common.data.label_values import is_number, is_placeholder, parse_boolean, split_tags
from common.data.readers.split_column import has_split_names
from common.data.readers.vector_columns import format_element_name
from common.data.table import MISSING, Column, Table, normalize_column_name
from common.model.encoding import infer_tag_separators
from common.model.heads import Head, LabelEncoding
from common.model.labels import check_has_labels, combine_one_hot_columns, get_yes_mask
from common.model.tags import are_tag_columns, get_column_stem, join_tag_columns
from common.utils.errors import DataError, Problem, TercetError, format_suggestion

_PREDICTION_SUFFIXES = ("_confidence", "_accepted")
_MIN_ID_ROWS = 10
_MAX_ZERO_ROW_FRACTION = 0.05
_is_split_flag = re.compile(
    r"(?:data|dataset|traintest|eval)?(?:split|partition)|is(?:train|training|val|valid|validation|test)(?:image|img|set)?"
).fullmatch
UNKNOWN_CELL = "#N/A"  # is a missing label even where a blank means no
_split_prefix = re.compile(r"(.+?)[_=:.](.+)").fullmatch


def get_column(table: Table, name: str) -> Column:
    for column in table.columns:
        if normalize_column_name(column.name) == normalize_column_name(name):
            return column
    names = [column.name for column in table.columns]
    raise TercetError(f"{table.source}: there is no label column {name!r}. {format_suggestion(name, names)}")


def select_label_columns(config: RunConfig, table: Table, notes: list[str] | None = None) -> list[Column]:
    """Returns the columns to train on, with each one-hot group as one column. `notes` receives those left out.

    Raises:
        TercetError: The number of columns does not fit the recipe.
    """
    check_has_labels(table)
    if config.num_labels not in (None, len(table.columns)):
        message = f"expected {config.num_labels} labels per row (--num-labels), got {len(table.columns)}."
        raise DataError([Problem(table.format_location(0), message)])
    columns = [column for name in config.columns or () for column in _get_named_columns(table, name)]
    columns = columns or list(table.columns)
    if config.format > 1 and len(columns) > 1:
        if table.has_header and not config.columns:
            columns = _drop_non_label_columns(columns, config, table, [] if notes is None else notes)
            _check_split_columns(columns, config, table)
        if config.labels == "multi-hot":
            columns = _join_numbered_tag_columns(columns, config)
        columns = _combine_one_hot_groups(columns, config, table)
    if len(columns) > 1 and (config.labels == "single" or config.classes):
        if config.format > 1 and config.one_hot and all(map(_is_yes_no, columns)):
            _check_one_hot_rows(columns, table)
        message = (
            f"expected one label per row, got {len(columns)}. "
            f"Choose one with --columns {columns[0].name}, or train on all of them with mlmt or mlst."
        )
        raise DataError([Problem(table.format_location(0), message)])
    return columns


def _get_named_columns(table: Table, name: str) -> list[Column]:
    """Returns the column `name`, or the elements of the vector column of that name."""
    by_key = {normalize_column_name(column.name): column for column in table.columns}
    keys = (normalize_column_name(format_element_name(name, index)) for index in count())
    elements = [] if normalize_column_name(name) in by_key else [by_key[key] for key in takewhile(by_key.get, keys)]
    return elements or [get_column(table, name)]


def is_prediction_column(column: Column, table: Table) -> bool:
    """Whether `tercet predict` wrote `column` beside the predicted classes."""
    names = {other.name for other in table.columns}
    if column.name == "out_of_distribution":
        return any(name.endswith(_PREDICTION_SUFFIXES) for name in names)
    return any(column.name.endswith(end) and column.name.removesuffix(end) in names for end in _PREDICTION_SUFFIXES)


def is_configured(column: Column, config: RunConfig) -> bool:
    return normalize_column_name(column.name) in map(normalize_column_name, config.heads)


def _drop_non_label_columns(columns: list[Column], config: RunConfig, table: Table, notes: list[str]) -> list[Column]:
    reasons = {
        c.name: reason for c in columns if not is_configured(c, config) and (reason := _get_exclusion(c, config, table))
    }
    if len(reasons) == len(columns):
        details = "; ".join(f"{name!r} {reason}" for name, reason in reasons.items())
        raise TercetError(f"{table.source}: expected a label column, but {details}. Name one with --columns.")
    notes += [
        f"The column {name!r} is left out: it {reason}. --columns selects it." for name, reason in reasons.items()
    ]
    return [column for column in columns if column.name not in reasons]


def _check_split_columns(columns: list[Column], config: RunConfig, table: Table) -> None:
    """Rejects a column that seems to assign splits but was not understood, since its test rows would be trained on."""
    for column in columns if len(columns) > 1 else ():
        is_coded = len(column.values) in (2, 3) and (_is_yes_no(column) or all(map(is_number, column.values)))
        is_flag = is_coded and _is_split_flag(normalize_column_name(column.name))
        is_named = has_split_names(column) and len(column.values) <= 5
        if (is_flag or is_named) and not is_configured(column, config):
            message = (
                f"the values {', '.join(column.values)} can be splits or classes. To assign splits, name the column "
                "`split` and write only train, val or test. Otherwise list the columns to learn with --columns."
            )
            raise DataError([Problem(table.format_location(0, column), message)])


def _join_numbered_tag_columns(columns: list[Column], config: RunConfig) -> list[Column]:
    """Replaces `tag1`, `tag2`, ... by one column of tag lists, so that a tag has one head wherever it is written."""
    groups: dict[str, list[Column]] = {}
    for column in columns:
        if not is_configured(column, config):
            groups.setdefault(get_column_stem(column), []).append(column)
    for stem, members in groups.items():
        if stem and are_tag_columns(members):
            joined, names = join_tag_columns(stem, members), {member.name for member in members}
            columns = [joined if c is members[0] else c for c in columns if c is members[0] or c.name not in names]
    return columns


def _check_one_hot_rows(columns: list[Column], table: Table) -> None:
    """Locates the first row that keeps mostly one-hot columns from being one head."""
    yes_counts = np.sum([get_yes_mask(column) for column in columns], axis=0)
    is_blank = np.all([column.codes == MISSING for column in columns], axis=0)
    if np.mean(yes_counts == 1) > 0.5 and len(rows := np.flatnonzero((yes_counts != 1) & ~is_blank)):
        rows = np.flatnonzero(yes_counts > 1) if yes_counts.max() > 1 else rows
        message = (
            f"expected one yes in the {len(columns)} one-hot columns, got {yes_counts[rows[0]]}. Correct the row, or "
            f"empty its cells if it has no label. For tags, use mlst; for one column, add --columns {columns[0].name}."
        )
        raise DataError([Problem(table.format_location(rows[0]), message)])


def _is_coordinate_column(column: Column) -> bool:
    """Whether every cell lists the same count of numbers, as boxes and key points do."""
    lists = [split_tags(value, ",;| ") for value in column.values if not is_placeholder(value)]
    return len({*map(len, lists)}) == 1 and all(all(map(is_number, numbers)) for numbers in lists)


def _get_exclusion(column: Column, config: RunConfig, table: Table) -> str | None:
    """Returns why `column` holds no labels, or None if it does."""
    if is_prediction_column(column, table):
        return "is a score or a decision of `tercet predict`"
    if not column.values:
        return "is empty"
    if normalize_column_name(column.name) in ("fold", "kfold", "cvfold") and all(map(is_number, column.values)):
        return "numbers cross-validation folds"
    row_count = np.count_nonzero(column.codes != MISSING)
    if column.is_free_text or _MIN_ID_ROWS <= row_count == len(column.count_values().keys() - {""}):
        with suppress(DataError):
            is_sigmoid = config.labels == "multi-hot"
            if not _is_coordinate_column(column) and infer_tag_separators(table, column, config, is_sigmoid=is_sigmoid):
                return None
        return f"has {len(column.values):,} different values, like IDs or free text"
    return None


def _combine_one_hot_groups(columns: list[Column], config: RunConfig, table: Table) -> list[Column]:
    """Replaces yes-or-no columns with exactly one yes per row: those that share a prefix, or else all of them."""
    is_single = config.labels == "single"
    # The columns of a list without a header are separate tasks, as in the original tool.
    can_be_one_hot = table.has_header or is_single or table.source.suffix.lower() == ".npz"
    if not config.one_hot or config.labels == "multi-hot" or not can_be_one_hot:
        return columns
    candidates = [column for column in columns if _is_yes_no(column) and not is_configured(column, config)]
    groups: dict[str, dict[str, str]] = {}
    for column in candidates:
        if match := _split_prefix(column.name):
            groups.setdefault(match[1], {})[column.name] = match[2]
    name = "label" if table.has_header else "task1"
    ungrouped = {c.name: c.name if table.has_header else str(index) for index, c in enumerate(candidates)}
    for group_name, classes in [*groups.items(), (name, ungrouped)]:
        members = [column for column in columns if column.name in classes and not column.one_hot_columns]
        is_taken = any(column.name == group_name and column.name not in classes for column in columns)
        if len(members) < 2 or is_taken or not _is_one_hot(members, allow_blank_rows=is_single):
            continue
        classes = {member.name: classes[member.name] for member in members}
        head = Head(group_name, "softmax", (), group_name, "", encoding=LabelEncoding(one_hot_columns=classes))
        combined = combine_one_hot_columns(table, head, members)
        columns = [combined if c is members[0] else c for c in columns if c is members[0] or c.name not in classes]
    return columns


def _is_yes_no(column: Column) -> bool:
    return all(parse_boolean(value) is not None or is_placeholder(value) or value == "-1" for value in column.values)


def _is_one_hot(members: Sequence[Column], *, allow_blank_rows: bool) -> bool:
    """Among tick columns a blank row has no tags, so it is unlabelled only if the recipe needs one class per row."""
    is_blank = np.all([member.codes == MISSING for member in members], axis=0)
    has_explicit_no = any(parse_boolean(value) is False for member in members for value in member.values)
    is_unknown = np.all([np.array([c == UNKNOWN_CELL for c in m.cells])[m.codes] for m in members], axis=0)
    is_unlabelled = is_unknown | (is_blank & (allow_blank_rows or has_explicit_no))
    yes_counts = np.sum([get_yes_mask(member) for member in members], axis=0)
    # `get_dummies` writes zeros for a missing label. Many such rows are a class without a column.
    if allow_blank_rows and np.mean((yes_counts == 0) & ~is_unlabelled) <= _MAX_ZERO_ROW_FRACTION:
        is_unlabelled |= yes_counts == 0
    return bool(((yes_counts == 1) | is_unlabelled).all())
