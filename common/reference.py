"""Reference implementations of the losses in float64 NumPy. Each backend's native losses are tested against them.

Losses take logits of shape (rows, classes). Those with labels return one value per label, which is 0 where the label
is negative (missing).
"""

import numpy as np
from scipy.special import log_expit, log_softmax, softmax

from common.objectives.native import Divisor
from common.utils.arrays import Array


def soft_cross_entropy(logits: Array, targets: Array) -> Array:
    """−Σ_c targets_c · log softmax(logits)_c."""
    return -(targets * log_softmax(logits.astype(np.float64), axis=1)).sum(axis=1)


def cross_entropy(logits: Array, labels: Array, *, smoothing: float = 0.0) -> Array:
    """Cross-entropy against the label, with the fraction `smoothing` spread over all classes."""
    class_count = logits.shape[1]
    targets = (1 - smoothing) * np.eye(class_count)[labels] + smoothing / class_count
    return soft_cross_entropy(logits, targets) * (labels >= 0)


def binary_cross_entropy(logits: Array, labels: Array) -> Array:
    """−y · log σ(z) − (1 − y) · log σ(−z), elementwise."""
    z = logits.astype(np.float64)
    return -(labels * log_expit(z) + (1 - labels) * log_expit(-z)) * (labels >= 0)


def gambler_loss(logits: Array, labels: Array, *, reward: float) -> Array:
    """−log(f_y + f_abstain / reward), where f is the softmax and its last entry is the abstention output."""
    f = softmax(logits.astype(np.float64), axis=1)
    return -np.log(f[np.arange(len(f)), labels] + f[:, -1] / reward) * (labels >= 0)


def bnm_loss(logits: Array, *, divisor: Divisor = "min", weights: Array | None = None) -> float:
    """Minus the sum of the singular values of the softmax matrix times `weights`, divided by `divisor`."""
    return -np.linalg.svd(_softmax(logits, weights), compute_uv=False).sum() / _resolve_divisor(divisor, *logits.shape)


def fast_bnm_loss(logits: Array, *, divisor: Divisor = "min", weights: Array | None = None) -> float:
    """Like `bnm_loss`, with the min(rows, classes) largest column norms in place of the singular values."""
    norms = np.linalg.norm(_softmax(logits, weights), axis=0)
    return -np.sort(norms)[-min(logits.shape) :].sum() / _resolve_divisor(divisor, *logits.shape)


def frobenius_loss(logits: Array, *, divisor: Divisor = "min", weights: Array | None = None) -> float:
    """−√(Σ P² / divisor), where P is the softmax matrix times `weights`."""
    return -np.sqrt(np.square(_softmax(logits, weights)).sum() / _resolve_divisor(divisor, *logits.shape))


def entropy(logits: Array) -> Array:
    """−Σ_c p_c · log p_c, for each row."""
    return soft_cross_entropy(logits, _softmax(logits))


def entropy_loss(logits: Array, *, nats: bool = False) -> float:
    """The mean entropy, divided by log(classes) unless `nats` is true."""
    return entropy(logits).mean() / (1 if nats else np.log(logits.shape[1]))


def kl_divergence(logits: Array, other_logits: Array) -> Array:
    """Σ_c p_c · log(p_c / q_c) for each row, where p comes from `logits` and q from `other_logits`."""
    return soft_cross_entropy(other_logits, _softmax(logits)) - entropy(logits)


def mcc_loss(logits: Array, *, temperature: float = 2.5) -> float:
    """The mean over classes of the off-diagonal fraction of PᵀWP.

    P is the softmax of logits / temperature. W weights each row by 1 + exp(−entropy), and passes no gradient.
    """
    p = _softmax(logits / temperature)
    correlation = (p * (1 + np.exp(-entropy(logits / temperature)))[:, None]).T @ p
    row_sums = correlation.sum(axis=1)
    return np.mean((row_sums - correlation.diagonal()) / (row_sums + 1e-8))


def balance_loss(logits: Array, source_logits: Array, *, unknown_fraction: float = 0.1) -> float:
    """m + unknown_fraction² / m, where m is the mean probability of the unknown classes on unfamiliar rows.

    `source_logits` has the known classes, which come first in `logits`. A row is familiar if a known class has more
    than half of its probability, and its predictions' dot product with some source row's is above 0.6. Without
    unfamiliar rows, the loss is 0.
    """
    known, unknown = np.split(_softmax(logits), [source_logits.shape[1]], axis=1)
    is_familiar = (known.max(axis=1) > 0.5) & ((known @ _softmax(source_logits).T).max(axis=1) > 0.6)
    if is_familiar.all():
        return 0.0
    mass = unknown[~is_familiar].sum(axis=1).mean()
    return mass + unknown_fraction**2 / (mass + 1e-8)


def _softmax(logits: Array, weights: Array | None = None) -> Array:
    return softmax(logits.astype(np.float64), axis=1) * (1 if weights is None else weights)


def _resolve_divisor(divisor: Divisor, row_count: int, class_count: int) -> float:
    named = {"min": min(row_count, class_count), "batch": row_count, "geometric": (row_count * class_count) ** 0.5}
    return named[divisor] if isinstance(divisor, str) else divisor
