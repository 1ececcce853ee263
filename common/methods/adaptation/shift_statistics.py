"""Test statistics for the `auto` method. None of them is a loss that a candidate was trained on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from common.metrics.margins import MarginReference, compute_margins
from common.utils.arrays import Array


class Estimate(NamedTuple):
    """A point estimate and its standard error."""

    value: float
    standard_error: float

    @classmethod
    def from_samples(cls, values: Array) -> "Estimate":
        return cls(float(values.mean()), float(values.std() / np.sqrt(len(values))))

    def __str__(self) -> str:
        return f"{self.value:+.2f} ± {self.standard_error:.2f}"

    def is_above(self, threshold: float, z_score: float) -> bool:
        """Returns whether the value exceeds `threshold` by more than `z_score` standard errors."""
        return self.value - z_score * self.standard_error > threshold


def estimate_margin_drop(reference: MarginReference, logits: Array) -> Estimate | None:
    """Estimates the probability that a target row has a smaller margin than a source row of the same predicted class.

    This stratified Mann-Whitney statistic is ½ without a shift, even if the class distribution changes. Returns None
    if source and target share no predicted class.
    """
    is_same_class = reference.predicted[:, None] == logits.argmax(axis=1)
    if not is_same_class.any():
        return None
    weights = is_same_class / np.maximum(is_same_class.sum(axis=0), 1)
    weights /= weights.sum()
    is_smaller = (np.sign(reference.margins[:, None] - compute_margins(logits)) + 1) / 2
    probability = float((weights * is_smaller).sum())
    residuals = weights * (is_smaller - probability)
    variance = np.square(residuals.sum(axis=0)).sum() + np.square(residuals.sum(axis=1)).sum()
    # The empirical variance is unreliable for few rows, so the variance under the null hypothesis is its lower bound.
    null_variance = (np.square(weights.sum(axis=0)).sum() + np.square(weights.sum(axis=1)).sum()) / 12
    return Estimate(probability, float(np.sqrt(max(variance, null_variance))))


def estimate_agreement_gain(before: Sequence[Array], after: Sequence[Array], neighbors: Array) -> Estimate:
    """Estimates the change in Cohen's kappa between rows and their `neighbors` (N×k), from N×C logits per head."""
    old, new = (np.array([_cohen_kappa(logits, neighbors) for logits in heads]) for heads in (before, after))
    return Estimate.from_samples((new - old).mean(axis=0))


def _cohen_kappa(logits: Array, neighbors: Array) -> Array:
    """Returns each row's chance-corrected agreement with its neighbours' predictions."""
    labels = logits.argmax(axis=1)
    chance_agreement = np.square(np.bincount(labels) / len(labels)).sum()
    agreement = (labels[:, None] == labels[neighbors]).mean(axis=1)
    return (agreement - chance_agreement) / max(1 - chance_agreement, 1 / len(labels))


def estimate_margin_gain(before: Sequence[Array], after: Sequence[Array]) -> Estimate:
    """Estimates the fraction of rows whose margin grows minus the fraction whose margin shrinks, over all heads."""
    signs = [np.sign(compute_margins(new) - compute_margins(old)) for old, new in zip(before, after, strict=True)]
    return Estimate.from_samples(np.mean(signs, axis=0))


def compute_confident_flip_rate(before: Array, after: Array) -> float:
    """Returns the fraction of changed predictions in the half of the rows with the largest margins in `before`."""
    confident_rows = np.argsort(-compute_margins(before), kind="stable")[: max(len(before) // 2, 1)]
    return float(np.mean(before[confident_rows].argmax(axis=1) != after[confident_rows].argmax(axis=1)))
