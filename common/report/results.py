"""Builds the report's tables, confusion matrices and error examples from a split's outputs and metrics."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import expit

from common.data.checks import find_shared_rows
from common.data.splits import TARGET, TEST, TRAIN, VAL, Split
from common.metrics.classification import Metrics, mean_or_none
from common.metrics.confidence import compute_head_score
from common.model.heads import Head
from common.model.model import Model
from common.report.curves import compute_head_curves
from common.report.data import (
    MAX_CLASSES,
    MAX_PLOTTED,
    MAX_TABLE_ROWS,
    ConfusionMatrix,
    HeadDetail,
    HeadSummary,
    Mistake,
    SplitResults,
)
from common.report.majority_baseline import format_majority_warning
from common.report.thumbnails import create_thumbnail
from common.utils.arrays import Array, Arrays

UNKNOWN_CLASS = "(not in training)"

_METRIC_NAMES = ("accuracy", "mean_class_accuracy", "f1", "average_precision", "unadapted_accuracy")
_MAX_PAIRS, _MAX_MISTAKES_SINGLE_HEAD, _MAX_MISTAKES_PER_HEAD = 3, 12, 8


def select_main_split(metrics: Mapping[str, Metrics]) -> str | None:
    """Returns the name of the labelled split that is closest to the deployment data, or None without labels."""
    labelled = [name for name, heads in metrics.items() if any(head["count"] for head in heads.values())]
    return next((name for name in (TARGET, TEST, VAL, TRAIN, *labelled) if name in labelled), None)


def summarize_split(
    model: Model, split: str, data: Split, outputs: Arrays, metrics: Mapping[str, Metrics]
) -> SplitResults:
    heads, split_metrics = model.heads, metrics[split]
    labelled_heads = [head for head in heads if split_metrics[head.name]["count"]]
    plotted = _select_worst_heads(labelled_heads, split_metrics, MAX_PLOTTED)
    listed = _select_worst_heads(heads, split_metrics, MAX_TABLE_ROWS)
    is_perfect = all(split_metrics[head.name]["accuracy"] == 1 for head in plotted)
    curves, sample = ([], None) if is_perfect else compute_head_curves(plotted, outputs, data.labels, split_metrics)
    max_mistakes = _MAX_MISTAKES_SINGLE_HEAD if len(plotted) == 1 else _MAX_MISTAKES_PER_HEAD
    is_labelled = np.zeros(len(data), bool)
    for head in labelled_heads:  # avoids a (heads, rows) array
        is_labelled |= data.labels[head.name] >= 0
    return SplitResults(
        split=split,
        source=str(data.table.source),
        seen=len(find_shared_rows(data.table, model.seen_digests)),
        heads=len(heads),
        exact_match=split_metrics[heads[0].name]["exact_match"],
        mean=replace(_summarize_heads(labelled_heads, split, metrics), name="Mean", count=int(is_labelled.sum())),
        listed=[_summarize_heads([head], split, metrics) for head in listed],
        details=[_collect_errors(head, data, outputs, max_mistakes) for head in plotted],
        curves=curves,
        sample=sample,
        majority_warning=format_majority_warning(model, split_metrics),
    )


def _select_worst_heads(heads: Sequence[Head], metrics: Metrics, limit: int) -> list[Head]:
    """Returns all heads if at most `limit`, else those with the lowest F1, which exposes failures on rare labels."""
    if len(heads) <= limit:
        return list(heads)
    return sorted(heads, key=lambda head: np.inf if (f1 := metrics[head.name]["f1"]) is None else f1)[:limit]


def _summarize_heads(heads: Sequence[Head], split: str, metrics: Mapping[str, Metrics]) -> HeadSummary:
    def average_metric(split_name: str, key: str) -> float | None:
        return mean_or_none(metrics[split_name][head.name].get(key) for head in heads)

    means = {key: average_metric(split, key) for key in _METRIC_NAMES}
    others = {name: average_metric(name, "accuracy") for name in metrics if name != split}
    return HeadSummary(heads[0].name, metrics[split][heads[0].name]["count"], **means, others=others)


def _collect_errors(head: Head, data: Split, outputs: Arrays, max_mistakes: int) -> HeadDetail:
    class_names, labels = (*head.classes, UNKNOWN_CLASS), data.labels[head.name]
    predictions = head.get_softmax_logits(outputs).argmax(axis=1)
    is_labelled = labels >= 0
    error_rows = np.flatnonzero(is_labelled & (labels != predictions))
    log_odds = compute_head_score(replace(head, offset=0), {head.node: head.get_logits(outputs)[error_rows]}, "softmax")
    top = np.argsort(-log_odds, kind="stable")[:max_mistakes]
    mistakes = []
    for row, confidence in zip(error_rows[top].tolist(), expit(log_odds[top]).tolist(), strict=True):
        item, picture = data.table.items[row], create_thumbnail(data.table, row)
        mistakes.append(Mistake(item, class_names[labels[row]], class_names[predictions[row]], confidence, picture))
    matrix = compute_confusion_matrix(class_names, labels[is_labelled], predictions[is_labelled])
    return HeadDetail(head.name, int(is_labelled.sum()), len(error_rows), matrix, mistakes)


def compute_confusion_matrix(names: Sequence[str], labels: Array, predictions: Array) -> ConfusionMatrix:
    """Counts (label, prediction) pairs of the classes present. Past `MAX_CLASSES`, keeps the most often confused."""
    is_error = labels != predictions
    pair_codes = labels[is_error].astype(np.int64) * len(names) + predictions[is_error]
    codes, counts = np.unique(pair_codes, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    pairs = np.stack(np.divmod(codes[order], len(names)), axis=1)
    present = np.flatnonzero(np.bincount(np.concatenate([labels, predictions])))
    candidates = np.concatenate([pairs.ravel(), present])
    shown = np.sort(candidates[np.sort(np.unique(candidates, return_index=True)[1])[:MAX_CLASSES]])
    indices, size = np.full(len(names), len(shown)), len(shown) + 1
    indices[shown] = np.arange(len(shown))
    matrix = np.bincount(indices[labels] * size + indices[predictions], minlength=size**2).reshape(size, size)[:-1]
    top_pairs = [(names[a], names[b], int(n)) for (a, b), n in zip(pairs[:_MAX_PAIRS], counts[order], strict=False)]
    return ConfusionMatrix([names[index] for index in shown], matrix.tolist(), len(present) - len(shown), top_pairs)
