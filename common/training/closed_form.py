"""Fitting a model's heads on frozen features in closed form, instead of gradient descent or as its start."""

import tempfile
from collections.abc import Sequence

import numpy as np

from common.data.splits import Split
from common.data.table import CheckedTable
from common.embeddings.linear_heads import LinearHead, fit_linear_heads, standardize_in_place
from common.graph.graph import BACKBONE, Graph
from common.graph.nodes import Dense
from common.metrics.tables import format_percent
from common.model.heads import Head
from common.model.model import Model
from common.networks.rocket import FEATURE_NORMALIZE
from common.training.trainer import Trainer
from common.utils.arrays import Array
from common.utils.console import log

CLOSED_FORM = "ridge"

# More feature values than this are computed in chunks, into a temporary file.
_MAX_RESIDENT_ELEMENTS = 64_000_000


def fit_closed_form(
    trainer: Trainer, model: Model, split: Split, frozen_node: str | None = None, name: str = CLOSED_FORM
) -> Model:
    """Returns `model` with calibrated ridge heads on its pooled features. On resume, returns the checkpoint `name`.

    A backbone that ends in `FEATURE_NORMALIZE` gets the features' statistics there. Otherwise they are folded into
    the heads. A head keeps its weights if it has no labels, or is not a dense layer with bias on the features.

    Args:
        trainer: Computes the features.
        model: The initial model.
        split: Its labels are class indices with -1 for missing, or soft targets (rows × classes).
        frozen_node: Features up to this node are cached.
        name: Unique within the run.
    """
    if checkpoint := trainer.run_directory.load_checkpoint(name):
        return checkpoint[1]
    features = _compute_features(trainer, model, split.table, frozen_node)
    mean, std = standardize_in_place(features)
    weights = dict(model.weights)
    if model.graph.stages[BACKBONE] == FEATURE_NORMALIZE:
        old_mean, old_std = weights[f"{FEATURE_NORMALIZE}.mean"], weights[f"{FEATURE_NORMALIZE}.std"]
        weights |= {f"{FEATURE_NORMALIZE}.mean": old_mean + mean * old_std, f"{FEATURE_NORMALIZE}.std": old_std * std}
        mean, std = np.zeros_like(mean), np.ones_like(std)
    heads = [head for head in model.heads if _is_linear_head(model.graph, head)]
    targets = [_create_targets(head, split.labels[head.name], trainer.config.label_smoothing) for head in heads]
    results = zip(heads, fit_linear_heads(features, targets, trainer.config.seed), strict=True)
    fits = [(head, fit) for head, fit in results if fit]
    weights |= {key: weights[key].copy() for head in heads for key in (f"{head.node}.weight", f"{head.node}.bias")}
    for head, fit in fits:
        kernel = fit.weight / std
        for key, array in (("weight", kernel), ("bias", fit.bias - kernel @ mean)):
            weights[f"{head.node}.{key}"][head.offset : head.offset + head.width] = _to_head_logits(head, array)
    model = model.replace_weights(weights).add_seen_digests(split.table.digests)
    _record_fits(trainer, name, [fit for _, fit in fits], features.shape[1])
    trainer.run_directory.save_checkpoint(name, 1, model, {})
    return model


def _compute_features(trainer: Trainer, model: Model, table: CheckedTable, frozen_node: str | None) -> Array:
    node = model.graph.stages[BACKBONE]
    (dimension_count,) = model.graph.shapes[node]

    def compute(rows: CheckedTable) -> Array:
        return trainer.compute_outputs(model, rows, frozen_node, [node], is_training=True)[node]

    if len(table) <= (chunk_size := _MAX_RESIDENT_ELEMENTS // dimension_count):
        return np.require(compute(table), np.float32, "W")
    with tempfile.TemporaryFile() as file:
        for start in range(0, len(table), chunk_size):  # unlike a write to a map, this reports a full disk
            rows = np.arange(start, min(start + chunk_size, len(table)))
            file.write(np.ascontiguousarray(compute(table.take(rows)), np.float32).data)
        file.flush()
        return np.memmap(file, np.float32, "r+", shape=(len(table), dimension_count))


def _is_linear_head(graph: Graph, head: Head) -> bool:
    layer = next(node for node in graph.nodes if node.name == head.node)
    return isinstance(layer, Dense) and layer.bias and layer.inputs == (graph.stages[BACKBONE],)


def _create_targets(head: Head, labels: Array, smoothing: float) -> Array:
    """Returns rows × classes, with a row of zeros for a missing label."""
    if labels.ndim == 2:
        return labels
    one_hot = (labels[:, None] == np.arange(len(head.classes))).astype(np.float32)
    smoothing *= head.kind == "softmax"
    return one_hot * (1 - smoothing) + smoothing * one_hot.mean(axis=1, keepdims=True)


def _to_head_logits(head: Head, array: Array) -> Array:
    """Converts a kernel or a bias with one row per class. An abstention logit starts as the mean class logit."""
    if head.kind == "sigmoid":
        return array[1:] - array[:1]
    centered = array - array.mean(axis=0)
    return np.concatenate([centered, np.zeros_like(array[:1])]) if head.reward else centered


def _record_fits(trainer: Trainer, name: str, fits: Sequence[LinearHead], dimension_count: int) -> None:
    if fits:
        accuracy = format_percent(float(np.mean([fit.accuracy for fit in fits])))
        loss = float(np.mean([fit.loss for fit in fits]))
        trainer.run_directory.truncate_history(name, 0)
        trainer.run_directory.append_history(
            {"stage": name, "step": 1, "epoch": 1.0, "rate": 0.0, "loss": loss, "losses": {}}
        )
        log.info(f"{name}: {dimension_count:,} features, leave-one-out loss {loss:.4f} and accuracy {accuracy}")
