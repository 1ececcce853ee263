"""Feature transforms for refitting a head: PCA, class statistics, whitening and L2 normalization."""

from dataclasses import dataclass

import numpy as np

from common.utils.arrays import Array

_MAX_COMPONENTS = 256
_EPSILON = 1e-12


@dataclass(frozen=True)
class Projection:
    """The map x ↦ (x − center) · matrix."""

    center: Array
    matrix: Array

    def __call__(self, x: Array) -> Array:
        return ((x - self.center) @ self.matrix).astype(np.float32)

    def compose(self, second: "Projection") -> tuple[Array, Array]:
        """Returns the weight (outputs × inputs) and bias of a dense layer that applies `self`, then `second`."""
        matrix = self.matrix @ second.matrix
        return matrix.T, -self.center @ matrix - second.center @ second.matrix


def l2_normalize(x: Array) -> Array:
    """Scales each row to length 1, as the `UnitNorm` node does."""
    return x / np.sqrt(np.square(x).sum(axis=1, keepdims=True) + _EPSILON)


def fit_pca(x: Array) -> Projection:
    """Returns the projection of `x` (N×D) onto at most 256 principal components."""
    from sklearn.utils.extmath import randomized_svd  # imported lazily: it takes about 1 s

    center = x.mean(axis=0)
    _, _, components = randomized_svd(x - center, min(_MAX_COMPONENTS, *x.shape), n_iter=4, random_state=0)
    return Projection(center, components.T)


def compute_class_fractions(labels: Array, class_count: int) -> Array:
    """Returns the fraction of `labels` in each class, of shape (`class_count`,)."""
    return np.bincount(labels, minlength=class_count) / len(labels)


def compute_class_moments(x: Array, labels: Array, class_count: int) -> tuple[Array, Array]:
    """Returns the class means (C×D, zero for an empty class) and the pooled within-class covariance (D×D)."""
    sums = np.zeros((class_count, x.shape[1]))
    np.add.at(sums, labels, x)
    means = sums / np.maximum(np.bincount(labels, minlength=class_count), 1)[:, None]
    residuals = x - means[labels]
    return means, residuals.T @ residuals / len(x)


def compute_whitening_matrix(covariance: Array, shrinkage: float) -> Array:
    """Returns the D×D matrix (covariance + shrinkage · mean eigenvalue · I)^(−½)."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    return eigenvectors / np.sqrt(eigenvalues.clip(0) + shrinkage * eigenvalues.mean() + _EPSILON) @ eigenvectors.T
