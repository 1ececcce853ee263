"""What training, `check` and `certify` report about the labels: each head's encoding, classes and counts."""

from collections.abc import Iterator, Sequence

import numpy as np

from common.data.label_values import fold_label, is_number
from common.data.readers.text import format_count
from common.data.splits import Split
from common.data.table import MISSING, Column
from common.model.heads import Head
from common.model.labels import count_observed_classes, find_head_column
from common.utils.arrays import Array

_MAX_HEADS, _MAX_CLASSES, _MAX_VALUES, _MAX_NAME_LENGTH = 40, 20, 5, 40


def format_heads(heads: Sequence[Head], split: Split, columns: Sequence[str]) -> str:
    """Returns one line per head: its kind, its class counts in `split`, and how its cells were read."""
    lines = ["Heads:"]
    for head in heads[:_MAX_HEADS]:
        labels = split.labels[head.name]
        counts = np.bincount(labels[labels != MISSING], minlength=len(head.classes))
        pairs = zip(head.classes[:_MAX_CLASSES], counts, strict=False)
        listed = [f"{name[:_MAX_NAME_LENGTH]} {count:,}" for name, count in pairs]
        listed += [f"and {len(head.classes) - _MAX_CLASSES:,} more"] * (len(head.classes) > _MAX_CLASSES)
        kind = "yes or no" if head.kind == "sigmoid" else f"{len(head.classes):,} classes"
        rules = _describe_encoding(head, find_head_column(split.table, head, columns)[1], labels)
        lines.append(f"  {head.name} ({kind}): {'; '.join([', '.join(listed), *rules])}.")
    return "\n".join(lines + [f"  and {len(heads) - _MAX_HEADS:,} more heads."] * (len(heads) > _MAX_HEADS))


def _describe_encoding(head: Head, column: Column | None, labels: Array) -> Iterator[str]:
    encoding = head.encoding
    if head.threshold is not None:
        yield f"1 where {head.column} > {head.threshold:g}"
    elif head.mapping is not None:
        yield f"mapped from {head.column}"
    elif encoding and encoding.tag is not None:
        yield f"a tag of {head.column}" + f", split at {encoding.separators!r}" * bool(encoding.separators)
    elif encoding and encoding.one_hot_columns:
        yield f"from {len(encoding.one_hot_columns)} one-hot columns"
    elif column:
        codes, rows = np.unique(column.codes, return_index=True)
        pairs = [(column.values[c], labels[row]) for c, row in zip(codes, rows, strict=True) if c != MISSING]
        known = [(cell, head.classes[index]) for cell, index in pairs if 0 <= index < len(head.classes)]
        yield from [f"{cell!r} is read as {name!r}" for cell, name in known if cell != name][:_MAX_VALUES]
    if encoding and encoding.blank_is_no:
        yield "blank means no"
    if column and (is_missing := labels == MISSING).any():
        cells = [
            repr(column.cells[code]) if code != MISSING else "blank"
            for code in np.unique(column.codes[is_missing])[:_MAX_VALUES]
        ]
        yield f"{is_missing.sum():,} unlabelled ({', '.join(cells)})"


def collect_label_warnings(heads: Sequence[Head], split: Split) -> Iterator[str]:
    """Yields warnings about suspicious classes, heads with one observed class, and duplicate inputs."""
    table = split.table
    _, first, groups = np.unique(table.digests, return_index=True, return_inverse=True)
    if duplicate_count := len(table) - len(first):
        example = table.format_location(int(np.argmax(first[groups] != np.arange(len(table)))))
        yield f"{table.source}: found {format_count(duplicate_count, 'duplicate input')}. First: {example}."
    for head in heads:
        labels, location = split.labels[head.name], f"{table.source}, column {head.column}"
        if count_observed_classes(labels) == 1 and (missing_count := np.count_nonzero(labels == MISSING)):
            detail = f"{head.name!r} has one class and {format_count(missing_count, 'missing label')}"
            yield f"{location}: {detail}, so its scores say nothing about the other classes."
        if duplicate_count:
            pairs = np.unique(np.stack([groups, labels])[:, labels != MISSING], axis=1)
            if count := np.count_nonzero(np.bincount(pairs[0]) > 1):
                yield f"{location}: conflicting labels for {format_count(count, 'input')}."


def collect_class_warnings(heads: Sequence[Head]) -> Iterator[str]:
    """Yields warnings about classes that may be typing errors: `7` and `07`, or one name among numbers."""
    for head in heads:
        seen: dict[str, str] = {}
        keys = ((fold_label(name).rstrip(".").lstrip("0"), name) for name in head.classes)
        if pairs := [(seen[key], name) for key, name in keys if seen.setdefault(key, name) != name]:
            suffix = f", as are {len(pairs) - 1} more pairs" * (len(pairs) > 1)
            yield f"{head.name}: {pairs[0][0]!r} and {pairs[0][1]!r} are read as two classes{suffix}."
        names = [name for name in head.classes if not is_number(name)]
        if names and 2 * len(names) < len(head.classes):
            yield f"{head.name}: most classes are numbers, but {names[0]!r} is read as a class too."
