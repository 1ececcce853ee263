"""Scores that only adaptation reports: ten-crop outputs, open-domain accuracy and accuracy before adaptation."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product

import numpy as np
from scipy.special import log_softmax, logsumexp

from common.config.adaptation import POST_TRAINING_METHODS
from common.config.images import AugmentConfig
from common.data.images import Images
from common.data.loaders import BatchLoader
from common.data.splits import TARGET, TEST, Split
from common.data.table import CheckedTable
from common.data.transforms import RANDOM_VALUE_COUNT, Preprocessing, load_image
from common.graph.graph import BACKBONE
from common.methods.adaptation.source_model import is_trained_on_source
from common.metrics.classification import Metrics, compute_metrics
from common.metrics.confidence import is_correct
from common.metrics.tables import format_percent
from common.model.labels import encode_labels
from common.model.model import Model
from common.preparation.defaults.series import needs_gradient_steps
from common.preparation.job import Job
from common.runtime.inference import create_predictor, get_inference_batch_size, predict_rows
from common.training.trainer import Trainer
from common.utils.arrays import Array, Arrays
from common.utils.console import log

_END = 1 - 1e-9
_CROP_POSITIONS = ((0, 0), (0, _END), (_END, 0), (_END, _END), (0.5, 0.5))
_TEN_CROP_MARGIN = 256 / 224


def compute_open_domain_metrics(job: Job, model: Model, name: str, split: Split, outputs: Arrays) -> Metrics:
    """Scores one split on all of the model's classes, and on the known and the unknown classes separately."""
    (head,), known_count = model.heads, len(job.model.heads[0].classes)
    labels = encode_labels(split.table, model.heads, model.columns)
    metrics = compute_metrics(model.heads, outputs, labels)
    true_labels, correct = labels[head.name], is_correct(head, outputs, labels)
    masks = {"known": (true_labels >= 0) & (true_labels < known_count), "unknown": true_labels >= known_count}
    accuracies = {part: float(correct[mask].mean()) if mask.any() else None for part, mask in masks.items()}
    known, unknown = map(format_percent, accuracies.values())
    log.info(f"{name}: accuracy {known} on known classes, {unknown} on unknown ones.")
    metrics[head.name] |= {f"{part}_accuracy": accuracy for part, accuracy in accuracies.items()}
    return metrics


def add_unadapted_accuracy(
    job: Job, trainer: Trainer, splits: Mapping[str, Split], metrics: Mapping[str, Metrics]
) -> None:
    """Adds `unadapted_accuracy` to the target and test metrics, if a model from before adaptation exists."""
    adapt = job.config.adapt
    if adapt.is_open_domain or adapt.ten_crop:
        return
    is_closed_form = not needs_gradient_steps(job.config) and adapt.method in POST_TRAINING_METHODS
    if is_closed_form or (is_trained_on_source(job) and not (adapt.bottleneck or adapt.temperature)):
        source_model = job.model
    elif adapt.method in POST_TRAINING_METHODS and (checkpoint := trainer.run_directory.load_checkpoint("train")):
        source_model = checkpoint[1]
    else:
        return
    for name in splits.keys() & {TARGET, TEST}:
        source_metrics = trainer.evaluate(source_model, splits[name], source_model.graph.stages[BACKBONE])
        for head, head_metrics in source_metrics.items():
            metrics[name][head]["unadapted_accuracy"] = head_metrics["accuracy"]


def compute_ten_crop_outputs(trainer: Trainer, model: Model, table: CheckedTable) -> dict[str, Array]:
    """Returns logits whose softmax is the mean over ten views. Multi-hot labels get their mean logit."""
    assert model.image and not isinstance(table.inputs, np.ndarray)
    spec = model.image
    if spec.resize.margin == 1:
        spec = replace(spec, resize=spec.resize.model_copy(update={"margin": _TEN_CROP_MARGIN}))
    predict = create_predictor(trainer.backend, model.graph, model.weights, replace(trainer.runtime, precision="fp32"))
    batch_size = get_inference_batch_size(model.graph, trainer.runtime)
    loaders = [_create_view_loader(table.inputs, spec, *view) for view in product(_CROP_POSITIONS, (False, True))]
    views = [predict_rows(predict, loader, len(table), batch_size) for loader in loaders]
    outputs = {node: np.stack([view[node] for view in views]) for node in model.graph.outputs}
    softmax_nodes = {head.node for head in model.heads if head.kind == "softmax"}
    for node, logits in outputs.items():
        outputs[node] = logsumexp(log_softmax(logits, axis=2), axis=0) if node in softmax_nodes else logits.mean(axis=0)
    return outputs


def _create_view_loader(images: Images, spec: Preprocessing, position: tuple[float, float], flip: bool) -> BatchLoader:
    augment, random_values = AugmentConfig(crop=True, flip=flip), np.pad(position, (0, RANDOM_VALUE_COUNT - 2))
    return BatchLoader(
        lambda rows, _: np.stack([load_image(images, row, spec, augment, random_values) for row in rows.tolist()]), True
    )
