"""Selects the weight of a class-name classifier beside a ridge head, from source labels and an unlabelled target."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import log_softmax

from common.embeddings.linear_heads import fit_linear_heads, standardize_in_place
from common.embeddings.neighbors import find_nearest_neighbors
from common.methods.adaptation.shift_statistics import Estimate, estimate_agreement_gain
from common.utils.arrays import Array, create_rng

_FOLD_COUNT = 5
_WEIGHTS, _SCALES = np.arange(10) / 10, np.geomspace(0.25, 4, 17)
# Below this mean class accuracy the prompt does not describe the classes, as for colours or seasons.
_MIN_NAME_ACCURACY = 0.5
# Predictions can be smooth on the target and yet wrong, so only names that are accurate on the source may gain weight
# from the target, and only at a small cost in source accuracy.
_MIN_TRANSFER_ACCURACY, _MAX_SOURCE_ACCURACY_LOSS = 0.75, 0.02
_MIN_TARGET_ROWS, _NEIGHBOR_COUNT = 32, 5
_SOURCE_Z_THRESHOLD, _TARGET_Z_THRESHOLD = 1.0, 2.5


@dataclass(frozen=True)
class NameMixture:
    """The logits (1 − `weight`) · ridge logits + `weight` · `scale` · name logits.

    Attributes:
        scale: Calibrates the name logits on the source.
        accuracy: The mean class accuracy of the names alone on the source.
    """

    weight: float
    scale: float
    accuracy: float

    def combine(self, ridge_values: Array, name_values: Array) -> Array:
        """Combines logits or, as both classifiers are linear, their kernels or biases."""
        return (1 - self.weight) * ridge_values + self.weight * self.scale * name_values


def predict_out_of_fold(features: Array, targets: Sequence[Array], seed: int) -> list[Array]:
    """Returns, per N×C one-hot target, the N×C logits of ridge heads that were fitted without each row's fold."""
    features = features.astype(np.float32)
    standardize_in_place(features)
    folds = create_rng(seed, "folds").permutation(len(features)) % _FOLD_COUNT
    logits = [np.zeros(target.shape) for target in targets]
    for is_held_out in (folds == fold for fold in range(_FOLD_COUNT)):
        training_targets = [(target * ~is_held_out[:, None]).astype(np.float32) for target in targets]
        for head_logits, head in zip(logits, fit_linear_heads(features, training_targets, seed), strict=True):
            if head:
                head_logits[is_held_out] = features[is_held_out] @ head.weight.T + head.bias
    return logits


def select_name_mixture(
    ridge_logits: Array, name_logits: Array, labels: Array, target: tuple[Array, Array, Array] | None = None
) -> NameMixture:
    """Returns the mixture of least source log loss, or one with more weight whose target predictions are smoother.

    Args:
        ridge_logits: N×C, out of fold, on source rows.
        name_logits: N×C, on the same rows.
        labels: Their N class indices. Rows with an index outside [0, C) are ignored.
        target: The features, ridge logits and name logits of unlabelled target rows.
    """
    is_valid = (labels >= 0) & (labels < name_logits.shape[1])
    ridge_logits, name_logits, labels = ridge_logits[is_valid], name_logits[is_valid], labels[is_valid]
    is_correct = name_logits.argmax(axis=1) == labels
    recalls = [is_correct[labels == label].mean() for label in np.unique(labels)]
    accuracy = float(np.mean(recalls)) if len(recalls) > 1 else 0.0
    if accuracy <= _MIN_NAME_ACCURACY:
        return NameMixture(0.0, 1.0, accuracy)
    scale = float(min(_SCALES, key=lambda scale: _compute_log_losses(scale * name_logits, labels).mean()))
    mixtures = [NameMixture(float(weight), scale, accuracy) for weight in _WEIGHTS]
    logits = np.array([mixture.combine(ridge_logits, name_logits) for mixture in mixtures])
    losses = np.array([_compute_log_losses(values, labels) for values in logits])
    index = int(losses.mean(axis=1).argmin())
    if not Estimate.from_samples(losses[0] - losses[index]).is_above(0, _SOURCE_Z_THRESHOLD):
        index = 0
    if target is None or len(target[0]) < _MIN_TARGET_ROWS or accuracy < _MIN_TRANSFER_ACCURACY:
        return mixtures[index]
    accuracies = (logits.argmax(axis=2) == labels).mean(axis=1)
    is_allowed = (accuracies >= accuracies[index] - _MAX_SOURCE_ACCURACY_LOSS) & (_WEIGHTS[index] <= _WEIGHTS)
    return _select_on_target(mixtures[index], _WEIGHTS[is_allowed], *target)


def _select_on_target(
    initial: NameMixture, weights: Array, features: Array, ridge_logits: Array, name_logits: Array
) -> NameMixture:
    """Returns the mixture whose predictions agree most with their neighbours', if that is significantly more."""
    neighbors = find_nearest_neighbors(features - features.mean(axis=0), _NEIGHBOR_COUNT)
    before = [initial.combine(ridge_logits, name_logits)]
    candidates = [replace(initial, weight=float(weight)) for weight in weights]
    gains = [estimate_agreement_gain(before, [c.combine(ridge_logits, name_logits)], neighbors) for c in candidates]
    index = int(np.argmax([gain.value for gain in gains]))
    return candidates[index] if gains[index].is_above(0, _TARGET_Z_THRESHOLD) else initial


def _compute_log_losses(logits: Array, labels: Array) -> Array:
    return -log_softmax(logits, axis=1)[np.arange(len(labels)), labels]
