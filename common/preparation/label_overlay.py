"""Resolving one column of several files: for an input that they share, the later file's label wins."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from common.config.run import RunConfig
from common.data.concatenation import concatenate_columns
from common.data.label_values import (
    DASHES,
    fold_label,
    is_exported_blank,
    is_placeholder,
    parse_boolean,
    split_tags,
    unescape_formula,
)
from common.data.table import MISSING, CheckedTable, Column, normalize_column_name
from common.model.encoding import collect_tags, infer_classes, infer_tag_separators
from common.preparation.label_columns import UNKNOWN_CELL
from common.utils.arrays import Array
from common.utils.errors import DataError, Problem


class LabelOverlay:
    """Combines the columns of the concatenated rows `table`.

    Of an input that several files list, the rows of one file remain: the first that lists it most often, since a file
    may have one row per tag.

    Attributes:
        kept_rows: The indices in `table` of the rows that remain.
        shared_count: The number of inputs that are in more than one file.
        changed_count: The number of labels so far that a later file replaced with a different one.
    """

    def __init__(self, table: CheckedTable, file_indices: Array, config: RunConfig) -> None:
        self._table, self._files, self._config = table, file_indices, config
        self._groups = np.unique(table.digests, return_inverse=True)[1]
        counts = np.zeros((self._groups.max() + 1, file_indices.max() + 1), np.int32)
        np.add.at(counts, (self._groups, file_indices), 1)
        self.kept_rows = np.flatnonzero(counts.argmax(axis=1)[self._groups] == file_indices)
        self.shared_count, self.changed_count = int(((counts > 0).sum(axis=1) > 1).sum()), 0
        order = np.argsort(groups := self._groups[self.kept_rows], kind="stable")
        self._ranks = np.empty(len(order), np.int64)  # of each kept row among those of its input
        self._ranks[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
        self._separators: dict[str, str] = {}

    def select_rows(self, has_value: Array, keys: Array | None = None) -> Array:
        """Returns, per kept row, the row of the last file that has a value for its input, or else the row itself."""
        selected, groups = self.kept_rows.copy(), self._groups[self.kept_rows]
        is_selected = np.zeros(len(selected), bool)
        for file_index in np.unique(self._files):
            rows = np.flatnonzero(has_value & (self._files == file_index))
            rows = rows[np.argsort(self._groups[rows], kind="stable")]
            start, stop = (np.searchsorted(self._groups[rows], groups, side) for side in ("left", "right"))
            is_own = self._files[self.kept_rows] == file_index
            is_other, candidates = (stop > start) & ~is_own, self.kept_rows.copy()
            candidates[is_other] = rows[start[is_other] + self._ranks[is_other] % (stop - start)[is_other]]
            is_replaced = is_other | (is_own & has_value[self.kept_rows])
            if keys is not None:
                self.changed_count += int((is_replaced & is_selected & (keys[candidates] != keys[selected])).sum())
            selected, is_selected = np.where(is_replaced, candidates, selected), is_selected | is_replaced
        return selected

    def combine_column(self, parts: Sequence[Column | None], rows: Array, row_counts: Sequence[int]) -> Column:
        """Returns the column of the kept rows. `rows` maps `table` to the concatenated `parts`, one per file."""
        parts = [_blank_minus_one(part) if part and part.minus_one_is_missing else part for part in parts]
        if (first := next(filter(None, parts))) and self._is_tick_column(first):
            parts = [self._restore_blanks(part) if part and self._is_tick_column(part) else part for part in parts]
        column = concatenate_columns(parts, row_counts).take(rows)
        is_numbered = column.numbered and all(value.isdecimal() or is_placeholder(value) for value in column.values)
        minus_one_is_missing = all(part.minus_one_is_missing for part in parts if part)
        column = replace(column, numbered=is_numbered, minus_one_is_missing=minus_one_is_missing)
        has_negative_blanks = np.array(self._infer_negative_blanks(column, parts))
        is_no = has_negative_blanks[self._files] & np.array([not c or c in DASHES for c in column.cells])[column.codes]
        has_label = is_no | self._get_label_mask(column)
        keys = [_get_label_key(cell) for cell in column.cells]
        selected = self.select_rows(has_label, np.unique(keys, return_inverse=True)[1][column.codes])
        cells = np.array(column.cells, object)[column.codes[selected]]
        if has_negative_blanks.any():
            cells[~has_label[selected]] = UNKNOWN_CELL
        source_indices = self._files if self._table.source_indices is None else self._table.source_indices
        origins = np.stack([source_indices[selected], self._table.lines[selected]], axis=1)
        blank_is_no = bool(has_negative_blanks.any()) and column.name not in self._separators
        return _replace_cells(replace(column, origins=origins, blank_is_no=blank_is_no), cells)

    def fold_tag_columns(self, columns: Sequence[Column], aligned: Sequence[Sequence[Column | None]]) -> list[Column]:
        """Applies another file's yes-or-no column for a tag, as in predictions, to the column of tag lists."""
        by_name = {column.name: column for column in columns}
        files = {c.name: {i for i, part in enumerate(parts) if part} for c, parts in zip(columns, aligned, strict=True)}
        for name, separators in self._separators.items():
            tags = {normalize_column_name(tag): tag for tag in collect_tags(by_name[name], separators, self._config)}
            members = {
                tags[key]: by_name.pop(column.name)
                for column in list(by_name.values())
                if (key := normalize_column_name(column.name)) in tags and not files[column.name] & files[name]
            }
            if members:
                by_name[name] = self._apply_tag_columns(by_name[name], separators, members, len(tags))
        return list(by_name.values())

    def _apply_tag_columns(self, column: Column, separators: str, members: dict[str, Column], tag_count: int) -> Column:
        cells = np.array(column.cells, object)[column.codes]
        for row, cell in enumerate(cells):
            is_known, answers = cell != UNKNOWN_CELL, {}
            for tag, member in members.items():
                text = member.cells[member.codes[row]]
                answer = False if member.blank_is_no and not text else parse_boolean(text)
                is_later = (
                    member.origins is not None
                    and column.origins is not None
                    and member.origins[row, 0] > column.origins[row, 0]
                )
                if answer is None and not is_placeholder(text) and text != "-1":
                    raise self._create_error(row, member, f"expected 0 or 1 (or yes or no) for a tag, got {text!r}.")
                if answer is not None and (is_later or not is_known):
                    answers[tag] = answer
            if not answers:
                continue
            if not is_known and len(answers) < tag_count:
                message = f"expected 0 or 1 for all {tag_count} tags of {column.name!r}, got {len(answers)}."
                raise self._create_error(row, members[next(iter(answers))], message)
            old = {fold_label(tag): tag for tag in split_tags(cell, separators) if not is_placeholder(tag)}
            self.changed_count += sum(is_known and (fold_label(tag) in old) != yes for tag, yes in answers.items())
            answered = {*map(fold_label, answers)}
            tags = [tag for key, tag in old.items() if key not in answered] + [t for t, yes in answers.items() if yes]
            cells[row] = (separators or "|")[0].join(sorted(tags))
        return _replace_cells(column, cells)

    def _is_tick_column(self, column: Column) -> bool:
        names = [value for value in column.values if not is_exported_blank(value)]
        return self._config.blank != "missing" and bool(names) and all(map(parse_boolean, names))

    def _restore_blanks(self, column: Column) -> Column:
        """Replaces `NA` by a blank in a tick column that has no blanks, as `infer_classes` reads a single file."""
        if (column.codes == MISSING).any():
            return column
        literal = (*self._config.missing_values, *self._config.class_values)
        cells = [cell * (cell in literal or not is_exported_blank(cell)) for cell in column.cells]
        return _replace_cells(column, np.array(cells, object)[column.codes])

    def _infer_negative_blanks(self, column: Column, parts: Sequence[Column | None]) -> list[bool]:
        """Returns, per file, whether a blank is the label no. Raises DataError if that is ambiguous."""
        config = self._config
        with suppress(DataError):  # planning the heads reports an ambiguous column
            separators = infer_tag_separators(self._table, column, config, is_sigmoid=config.labels == "multi-hot")
            if separators is not None:
                self._separators[column.name] = separators
                return [bool(part) and config.blank != "missing" for part in parts]
        names = {fold_label(value) for value in column.values if not is_placeholder(value) and value != "-1"}
        is_yes_no = bool(names) and all(parse_boolean(name) is not None for name in names - {fold_label(column.name)})
        if not is_yes_no or config.blank != "auto":
            return [bool(part) and is_yes_no and config.blank == "no" for part in parts]
        has_no = [bool(part and any(parse_boolean(v) is False or v == "-1" for v in part.values)) for part in parts]
        is_ticked = [bool(part) and not no for part, no in zip(parts, has_no, strict=True)]
        if has_no[next(index for index, part in enumerate(parts) if part)]:
            has_yes = np.array([bool(part and part.values) for part in parts]) & is_ticked
            if len(rows := np.flatnonzero(has_yes[self._files] & (column.codes == MISSING))):
                message = "a blank can mean no or no label, since only an earlier file writes no. Write 0 or ?"
                location = self._table.format_location(rows[0], column)
                raise DataError([Problem(location, f"{message}, or train with --blank no or --blank missing.")])
            return [False] * len(parts)
        return is_ticked

    def _get_label_mask(self, column: Column) -> Array:
        """Returns which rows have a label. An ambiguous value counts as one, so that planning the heads reports it."""
        classes = list(column.values)
        with suppress(DataError):
            classes = infer_classes(self._table, column, self._config, is_sigmoid=self._config.labels == "multi-hot")[1]
        is_label = [
            cell not in self._config.missing_values and (not (is_placeholder(cell) or cell == "-1") or cell in classes)
            for cell in column.cells
        ]
        return np.array(is_label)[column.codes]

    def _create_error(self, row: int, column: Column, message: str) -> DataError:
        return DataError([Problem(self._table.take(self.kept_rows).format_location(row, column), message)])


def _get_label_key(cell: str) -> str:
    answer = False if not cell or cell in DASHES else parse_boolean(cell)
    return fold_label(unescape_formula(cell)) if answer is None else str(answer)


def _blank_minus_one(column: Column) -> Column:
    return _replace_cells(column, np.array([cell * (cell != "-1") for cell in column.cells], object)[column.codes])


def _replace_cells(column: Column, cells: Array) -> Column:
    """Returns the column with `cells`, and without the values that no row has any longer."""
    values = tuple(sorted({*cells} - {""}))
    code_by_cell = {value: code for code, value in enumerate(values)} | {"": MISSING}
    return replace(column, values=values, codes=np.array([code_by_cell[cell] for cell in cells], np.int32))
