"""Keeping the heads and classes of the run that `--model` names when it is trained further."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from common.config.run import RunConfig
from common.data.splits import Split
from common.data.table import Table, normalize_column_name
from common.graph.graph import BACKBONE
from common.model.cells import create_class_matcher
from common.model.heads import Head
from common.model.model import Model
from common.preparation.defaults.finetuning import requests_fine_tuning
from common.preparation.heads import assign_head_nodes
from common.utils.console import log
from common.utils.errors import TercetError

# A sample of new rows often lacks a few rare classes.
_MAX_ABSENT_FRACTION = 0.25


def inherit_heads(
    heads: Sequence[Head], old_heads: Sequence[Head], declared: Sequence[str], table: Table
) -> tuple[tuple[Head, ...], list[str]]:
    """Returns `old_heads` extended by the classes and heads of `heads`, and the names of those that have no labels.

    A head in `declared` has exactly the classes that the user declared.
    """
    result = {old.name: old for old in old_heads}
    unlabelled = dict(result)
    for head in heads:
        if old := _find_old_head(head, list(unlabelled.values()), table):
            del unlabelled[old.name]
            result[old.name] = replace(
                head if head.name in declared else _extend_classes(head, old, table), name=old.name
            )
        else:
            result[head.name] = head
    return assign_head_nodes(list(result.values())), list(unlabelled)


def _find_old_head(head: Head, old_heads: Sequence[Head], table: Table) -> Head | None:
    """Matches by name or, if either side has no header, by the classes of a softmax head."""
    for old in old_heads:
        if normalize_column_name(old.name) == normalize_column_name(head.name):
            return old
    candidates = [
        old
        for old in old_heads
        if old.kind == head.kind == "softmax"
        and (not table.has_header or old.column.startswith("task"))
        and 2 * len({*head.classes} & {*old.classes}) >= len(head.classes)
    ]
    return candidates[0] if len(candidates) == 1 else None


def _extend_classes(head: Head, old: Head, table: Table) -> Head:
    assert head.encoding
    if old.numbered and not table.has_header and {*head.classes} <= {*map(str, range(len(old.classes)))}:
        return replace(head, classes=old.classes, numbered=True)
    match_class = create_class_matcher(old.classes, ignore_case=head.encoding.ignore_case)
    added = [name for name in head.classes if match_class(name) not in old.classes]
    if head.kind == "sigmoid":
        return head if added or old.kind != "sigmoid" else replace(head, classes=old.classes)
    if added or len(head.classes) < len(old.classes):
        counts = f"keeps the {len(old.classes):,} classes of --model and adds {len(added):,}"
        log.info(f"{old.name}: {counts}. --keep-heads false uses only the classes of {table.source}.")
    return replace(head, classes=(*old.classes, *added))


def resolve_inherited_head_defaults(config: RunConfig, head_names: Sequence[str]) -> RunConfig:
    """Freezes the backbone by default, because heads that get no labels would lose accuracy as it changes."""
    subject = f"The data has no labels for these --model heads: {', '.join(head_names[:12])}."
    if config.freeze == BACKBONE or not (config.freeze or requests_fine_tuning(config)):
        log.info(f"{subject} The backbone is frozen, so they stay as they are. To train it, add --keep-heads false.")
        return config.model_copy(update={"freeze": BACKBONE})
    log.warning(f"{subject} They can lose accuracy as the backbone trains. --freeze backbone prevents that.")
    return config


def check_inherited_classes(model: Model, heads: Sequence[Head], train: Split) -> None:
    """Raises TercetError if `train` lacks so many of the model's classes that training would unlearn them."""
    if len(model.seen_digests) and np.isin(model.seen_digests, train.table.digests).mean() >= 0.5:
        return  # the model's own data is here, so an absent class had no rows before either
    old_classes = {head.name: head.classes for head in model.heads if head.kind == "softmax"}
    for head in heads:
        labels, classes = train.labels[head.name], old_classes.get(head.name, ())
        present = {head.classes[index] for index in np.unique(labels) if 0 <= index < len(head.classes)}
        absent = [name for name in classes if name in head.classes and name not in present]
        if present and len(absent) > _MAX_ABSENT_FRACTION * len(classes):
            raise TercetError(
                f"{train.table.source}: expected rows of the classes of --model, but {head.name!r} has none for "
                f"{len(absent):,} of its {len(classes):,} ({', '.join(absent[:5])}{', ...' * (len(absent) > 5)}), so "
                "training would unlearn them. To add rows or a class, give the earlier data too: --data-train OLD NEW. "
                "For a model of only this file's classes, add --keep-heads false. To train regardless, add "
                "--keep-heads true."
            )
