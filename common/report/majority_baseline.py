"""Detecting heads that do little better than always predicting the most frequent class."""

import math
from collections.abc import Mapping
from typing import Any

from common.graph.nodes import Lstm
from common.metrics.classification import Metrics
from common.metrics.tables import format_percent
from common.model.model import Model

# A head should remove this fraction of the baseline's errors, and a fraction that chance rarely removes.
_MIN_ERROR_REDUCTION, _CHANCE_Z, _SUFFICIENT_ERROR_REDUCTION = 0.1, 1.645, 0.5
_MAX_NAMED_HEADS = 3

_ADVICE = {
    "image": "a pretrained --model, more --epochs, another --lr or a larger --image-size",
    "sequence": "--model rocket_large, or series that are cut to the steps that matter",
    "vector": "--model mlp, more --epochs or another --lr",
}
_LSTM_ADVICE = "--model rocket, more --epochs or another --lr"


def format_majority_warning(model: Model, metrics: Metrics) -> str | None:
    """Returns a message with what to try if any head in one split's `metrics` is near the majority-class rate."""
    findings = [f"{name}: {text}" for name, head in metrics.items() if (text := _compare_with_majority(head))]
    if not findings:
        return None
    omitted = f"; and {len(findings) - _MAX_NAMED_HEADS:,} more heads" * (len(findings) > _MAX_NAMED_HEADS)
    advice = _LSTM_ADVICE if any(isinstance(node, Lstm) for node in model.graph.nodes) else _ADVICE[model.input_kind]
    return (
        f"The model is not clearly better than always predicting the most frequent class "
        f"({'; '.join(findings[:_MAX_NAMED_HEADS])}{omitted}). Check that the labels belong to their rows, and that "
        f"these rows resemble the training rows. Then try more labelled rows, {advice}."
    )


def _compare_with_majority(metrics: Mapping[str, Any]) -> str | None:
    if not (row_count := metrics["count"]) or not metrics.get("classes"):
        return None
    rate = max(entry["count"] for entry in metrics["classes"].values()) / row_count
    if rate == 1:  # rows of one class allow no comparison
        return None
    chance_reduction = _CHANCE_Z * math.sqrt(rate / (1 - rate) / row_count)
    required_reduction = min(max(_MIN_ERROR_REDUCTION, chance_reduction), _SUFFICIENT_ERROR_REDUCTION)
    if metrics["accuracy"] - rate >= required_reduction * (1 - rate):
        return None
    return f"{format_percent(metrics['accuracy'])} against {format_percent(rate)} on {row_count:,} rows"
