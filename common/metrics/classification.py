"""Accuracy, recall, F1, average precision and exact match. Unlabelled rows (label < 0) are ignored."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from scipy.special import log_softmax

from common.model.heads import Head
from common.utils.arrays import Array, Arrays

# Head name -> metric name -> value.
Metrics: TypeAlias = dict[str, dict[str, Any]]


def compute_metrics(heads: Sequence[Head], outputs: Arrays, labels: Arrays) -> Metrics:
    """Returns each head's metrics. `exact_match`, the fraction of rows with all labels correct, is shared by all."""
    logits = {head.name: head.get_softmax_logits(outputs) for head in heads}
    is_labelled = np.any([labels[name] >= 0 for name in logits], axis=0)
    correct = np.all([(labels[name] < 0) | (labels[name] == z.argmax(axis=1)) for name, z in logits.items()], axis=0)
    exact_match = _safe_divide(correct[is_labelled].sum(), is_labelled.sum())
    return {head.name: compute_head_metrics(head, logits[head.name], labels[head.name], exact_match) for head in heads}


def compute_head_metrics(head: Head, logits: Array, labels: Array, exact_match: float | None = None) -> dict[str, Any]:
    """Returns one head's metrics from `logits` (rows, classes) and `labels` (rows,).

    F1 and average precision are those of the positive class for a sigmoid head. For a softmax head they are macro
    averages over the classes that have labelled rows, like `mean_class_accuracy`. A metric without rows is None.
    """
    logits, labels = logits[labels >= 0], labels[labels >= 0]
    class_count, predicted = len(head.classes), logits.argmax(axis=1)
    support = np.bincount(labels, minlength=class_count)
    predicted_counts = np.bincount(predicted, minlength=class_count)
    true_positives = np.bincount(labels[labels == predicted], minlength=class_count)
    log_probabilities = log_softmax(logits.astype(np.float64), axis=1) if len(logits) else logits
    per_class = {
        name: {
            "count": int(support[c]),
            "recall": _safe_divide(true_positives[c], support[c]),
            "precision": _safe_divide(true_positives[c], predicted_counts[c]),
            "f1": _safe_divide(2 * true_positives[c], support[c] + predicted_counts[c]),
            "average_precision": average_precision(log_probabilities[:, c], labels == c) if support[c] else None,
        }
        for c, name in enumerate(head.classes)
    }
    present = [entry for entry in per_class.values() if entry["count"]]
    averaged = [per_class[head.classes[1]]] if head.kind == "sigmoid" else present
    return {
        "accuracy": _safe_divide(true_positives.sum(), len(labels)),
        "count": len(labels),
        "mean_class_accuracy": mean_or_none(entry["recall"] for entry in present),
        **{key: mean_or_none(entry[key] for entry in averaged) for key in ("f1", "average_precision")},
        "exact_match": exact_match,
        "classes": per_class,
    }


def compute_mean_accuracy(metrics: Metrics) -> float | None:
    """Returns the mean accuracy of the heads that have labelled rows."""
    return mean_or_none(head_metrics["accuracy"] for head_metrics in metrics.values() if head_metrics["count"])


def average_precision(scores: Array, is_positive: Array) -> float:
    """Returns the mean, over the positive rows, of the precision among rows that score at least as high."""
    positive_scores = np.sort(scores[is_positive])
    true_positives = len(positive_scores) - np.searchsorted(positive_scores, positive_scores)
    return float(np.mean(true_positives / (len(scores) - np.searchsorted(np.sort(scores), positive_scores))))


def _safe_divide(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None


def mean_or_none(values: Iterable[float | None]) -> float | None:
    """Returns the mean of the values that are not None, or None if there are none."""
    present = [value for value in values if value is not None]
    return float(np.mean(present)) if present else None
