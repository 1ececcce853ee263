"""Planning the heads from the config and the label columns of the training data."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from common.config.run import HeadConfig, RunConfig
from common.data.label_values import is_number, parse_boolean
from common.data.table import MISSING, Column, Table, group_repeated_rows, normalize_column_name
from common.model.encoding import collect_tags, infer_classes, infer_tag_separators, sort_labels
from common.model.heads import Head, LabelEncoding
from common.model.labels import count_observed_classes, encode_labels, map_column_values
from common.preparation.label_columns import get_column, select_label_columns
from common.utils.arrays import Array
from common.utils.errors import DataError, Problem, TercetError, format_suggestion

MAX_CLASSES = 100_000
_MULTI_HOT_NODE = "heads.multi_hot"


def create_heads(config: RunConfig, table: Table, notes: list[str] | None = None) -> tuple[tuple[Head, ...], list[str]]:
    """Returns a head for each label column, tag and derived task, and the names of those with declared classes.

    `notes` receives a warning for each column or head that is left out.

    Raises:
        TercetError: A label is invalid or ambiguous, or no head has two observed classes.
    """
    notes = [] if notes is None else notes
    heads: dict[str, Head] = {}
    declared, problems = [], []
    head_configs = _resolve_head_configs(config, table, notes)
    for name, (column, head_config) in head_configs.items():
        try:
            for head in _create_column_heads(name, column, head_config, config, table):
                is_taken = head.name in heads or (head.name != name and head.name in head_configs)
                head_name = f"{name}_{head.name}" if is_taken else head.name
                heads[head_name] = replace(head, name=head_name)
        except DataError as error:
            problems += error.problems
        if head_config.classes or head_config.num_classes:
            declared.append(name)
    if problems:
        raise DataError(list(dict.fromkeys(problems)))
    planned = list(heads.values())
    if config.format > 1 and planned:
        planned = _select_trainable_heads(planned, declared, config, table, notes)
    if not planned:
        raise TercetError(f"{table.source}: expected at least one tag, got no label.")
    for head in planned:
        if head.reward and head.reward > len(head.classes):
            detail = f"with a reward of {head.reward:g}, above its {len(head.classes)} classes"
            notes.append(f"{head.name}: {detail}, abstaining never pays.")
    return assign_head_nodes(planned), declared


def assign_head_nodes(heads: Sequence[Head]) -> tuple[Head, ...]:
    """Gives each softmax head its own output node, and all sigmoid heads one shared node."""
    result, offset = [], 0
    for index, head in enumerate(heads):
        if head.kind == "sigmoid" and not head.reward:
            result.append(replace(head, node=_MULTI_HOT_NODE, offset=offset))
            offset += 1
        else:  # the abstention logit needs a softmax
            result.append(replace(head, node=f"heads.{index}", kind="softmax", offset=0))
    return tuple(result)


def _resolve_head_configs(config: RunConfig, table: Table, notes: list[str]) -> dict[str, tuple[Column, HeadConfig]]:
    """Returns the label column and the config of each head, by head name."""
    columns = select_label_columns(config, table, notes)
    prefix = "label" if config.labels == "multi-hot" and not table.has_header else "task"
    default_config = HeadConfig(classes=config.classes or None)
    heads = {column.name.replace("task", prefix): (column, default_config) for column in columns}
    if config.threshold is not None:
        name = "task2" if "task2" not in heads else f"task{len(heads) + 1}"
        heads[name] = columns[0], HeadConfig(threshold=config.threshold)
    # The original tool's flags address a head by its one-based index.
    aliases = {f"task{index}": name for index, name in enumerate(heads, 1)}
    aliases |= {normalize_column_name(name): name for name in heads}
    for key, overrides in config.heads.items():
        name = aliases.get(normalize_column_name(key), key)
        if name not in heads and not overrides.column:
            hint = f"{format_suggestion(key, heads)} A new head needs `column`."
            raise TercetError(f"heads.{key}: {table.source} gives {len(heads)} heads, but not this one. {hint}")
        column, head_config = heads.get(name, (columns[0], HeadConfig()))
        column = get_column(table, overrides.column) if overrides.column else column
        heads[name] = column, head_config.model_copy(update=overrides.model_dump(exclude_defaults=True))
    return heads


def _create_column_heads(
    name: str, column: Column, head_config: HeadConfig, config: RunConfig, table: Table
) -> list[Head]:
    """Returns one head, or one per tag if the cells are tag lists."""
    kind = head_config.kind or ("sigmoid" if config.labels == "multi-hot" else "softmax")
    threshold, mapping, is_sigmoid = head_config.threshold, head_config.mapping, kind == "sigmoid"
    head = Head(
        name, kind, (), column.name, "", 0, head_config.weight, head_config.reward or config.reward, threshold, mapping
    )
    is_derived, is_declared = (
        threshold is not None or mapping is not None,
        head_config.classes or head_config.num_classes,
    )
    if config.format == 1 or is_derived:
        head = replace(head, encoding=LabelEncoding(config.missing_values) if config.format > 1 else None)
        values = map_column_values(head, table, column)
        present = list(dict.fromkeys(value for code in np.unique(column.codes) if (value := values[code])))
        present = present if is_derived else sort_labels(present)
    else:
        can_have_tags = not is_declared and head_config.kind != "softmax"
        if (
            can_have_tags
            and (separators := infer_tag_separators(table, column, config, is_sigmoid=is_sigmoid)) is not None
        ):
            base = LabelEncoding(config.missing_values, config.blank != "missing", config.label_case != "keep")
            encodings = [
                replace(base, tag=tag, separators=separators) for tag in collect_tags(column, separators, config)
            ]
            return [replace(head, name=str(e.tag), kind="sigmoid", classes=("0", "1"), encoding=e) for e in encodings]
        encoding, present = infer_classes(
            table, column, config, is_sigmoid=is_sigmoid, declared=head_config.classes or ()
        )
        head = replace(head, encoding=replace(encoding, one_hot_columns=column.one_hot_columns))
        # Invalid cells are reported before they can become classes.
        accepted = [
            value for value in present if value == "-1" or value in (*config.class_values, *column.declared_classes)
        ]
        map_column_values(replace(head, classes=tuple(accepted)), table, column)
    if threshold is not None and len(present) < 2:
        raise TercetError(
            f"{table.source}: `{column.name} > {threshold:g}` is the same for every row, so {name!r} has nothing "
            "to learn. Choose a --threshold between the smallest and the largest label."
        )
    if is_sigmoid:
        spellings = {bool(parse_boolean(value)): value for value in present}
        classes: Sequence[str] = [spellings.get(False, "0"), spellings.get(True, "1")]
    elif is_declared:
        classes = _get_declared_classes(name, column, head_config, present, table)
    elif is_derived:
        classes = sorted(present)
    elif column.numbered and all(is_number(value) and value != "-1" for value in present):
        classes = [str(index) for index in range(max(map(int, present), default=-1) + 1)]
    else:
        classes = present
    if len(classes) > MAX_CLASSES:
        raise TercetError(f"{table.source}: expected 2 to {MAX_CLASSES:,} classes for {name!r}, got {len(classes)}.")
    return [replace(head, classes=tuple(classes))]


def _get_declared_classes(name: str, column: Column, config: HeadConfig, present: list[str], table: Table) -> list[str]:
    count = config.num_classes or len(config.classes or ())
    is_numbered = (column.numbered and "-1" not in present) or config.threshold is not None
    classes = list(config.classes or ([str(index) for index in range(count)] if is_numbered else present))
    if len(set(classes)) != count:
        raise TercetError(f"{table.source}: expected {count} different classes for {name!r}, got {len(set(classes))}.")
    return classes


def _select_trainable_heads(
    heads: list[Head], declared: list[str], config: RunConfig, table: Table, notes: list[str]
) -> list[Head]:
    """Drops each head with fewer than two observed classes. Raises TercetError if it was requested or is the last."""
    labels = encode_labels(table, heads, [column.name for column in table.columns], declared, warn=False)
    _check_conflicting_rows(table, [head for head in heads if head.kind == "softmax" and not head.is_tag], labels)
    constant = {head.name: head for head in heads if count_observed_classes(labels[head.name]) < 2}
    requested = {normalize_column_name(name) for name in (*config.heads, *(config.columns or ()))}
    for name, head in constant.items():
        index = labels[name].max()
        actual = "no label" if index == MISSING else f"only {head.classes[index]!r}"
        message = f"expected 2 to {MAX_CLASSES:,} classes for {name!r}, got {actual}"
        if len(constant) == len(heads) or normalize_column_name(name) in requested:
            has_minus_one = any("-1" in column.values for column in table.columns if column.name == head.column)
            advice = "If -1 is a class, add --class-values -1." if has_minus_one else "Label rows of another class."
            raise TercetError(f"{table.source}: {message}. {advice} Or name other columns with --columns.")
        notes.append(f"{table.source}: {message}, so this head is left out.")
    return [head for head in heads if head.name not in constant]


def _check_conflicting_rows(table: Table, heads: Sequence[Head], labels: dict[str, Array]) -> None:
    """Rejects a path that is listed with two classes of one softmax head."""
    if not heads or (groups := group_repeated_rows(table)) is None:
        return
    for head in heads:
        indices, first_labels = labels[head.name], np.full(len(table), MISSING)
        rows = np.flatnonzero(indices != MISSING)
        unique_groups, first = np.unique(groups[rows], return_index=True)
        first_labels[unique_groups] = indices[rows[first]]
        if len(conflicts := rows[indices[rows] != first_labels[groups[rows]]]):
            row = conflicts[0]
            classes = f"{head.classes[first_labels[groups[row]]]!r} and {head.classes[indices[row]]!r}"
            advice = f"For one row per tag, use mlst or --heads.{head.name}.kind sigmoid. Otherwise keep one row."
            message = f"expected one class per input, but {table.items[row]} is listed as {classes}. {advice}"
            raise DataError([Problem(f"{table.format_location(row)}, column {head.column}", message)])
