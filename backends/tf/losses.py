"""Losses for TensorFlow, usable in any training loop or in Keras.

They take logits of shape (N, C) and any float dtype, and compute in float32. Those with labels return one value per
example, which is 0 where the label is negative (missing). A wrong shape or option raises ValueError.
"""

import math

import tensorflow as tf

from backends import _arguments as arguments
from backends._arguments import Divisor


def cross_entropy(logits: tf.Tensor, labels: tf.Tensor, *, smoothing: float = 0.0) -> tf.Tensor:
    """Returns the cross-entropy (N,) against class indices (N,), with label smoothing."""
    arguments.check_labels(logits.shape, labels.shape, per_class=False)
    logits = _to_float(logits)
    loss = tf.nn.sparse_softmax_cross_entropy_with_logits(_to_class_indices(labels), logits)
    if smoothing:
        loss = (1 - smoothing) * loss - smoothing * tf.reduce_mean(tf.nn.log_softmax(logits), axis=1)
    return loss * _to_float(labels >= 0)


def soft_cross_entropy(logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Returns the cross-entropy (N,) against the probabilities `targets` (N, C)."""
    arguments.check_labels(logits.shape, targets.shape, per_class=True)
    return -tf.reduce_sum(_to_float(targets) * tf.nn.log_softmax(_to_float(logits)), axis=1)


def binary_cross_entropy(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Returns the element-wise binary cross-entropy (N, C) against `labels` (N, C) of 0 or 1."""
    arguments.check_labels(logits.shape, labels.shape, per_class=True)
    logits = _to_float(logits)
    return (tf.nn.softplus(logits) - logits * _to_float(labels)) * _to_float(labels >= 0)


def gambler_loss(logits: tf.Tensor, labels: tf.Tensor, *, reward: float) -> tf.Tensor:
    """Deep Gamblers (Liu et al., 2019): −log(f_y + f_abstain / reward), of shape (N,). The last logit abstains."""
    arguments.check_labels(logits.shape, labels.shape, per_class=False)
    arguments.check_reward(reward)
    log_f = tf.nn.log_softmax(_to_float(logits))
    log_payoffs = tf.stack([tf.gather(log_f, _to_class_indices(labels), batch_dims=1), log_f[:, -1] - math.log(reward)])
    return -tf.reduce_logsumexp(log_payoffs, axis=0) * _to_float(labels >= 0)


def bnm_loss(logits: tf.Tensor, *, divisor: Divisor = "min", weights: tf.Tensor | None = None) -> tf.Tensor:
    """BNM (Cui et al., 2020): the negative nuclear norm of the softmax matrix, divided by `divisor`. A scalar.

    `divisor` is min(N, C) ("min"), N ("batch"), √(N · C) ("geometric"), or a positive number.
    `weights`, (1, C) or (N, 1), scales the matrix first. Pass √prior per class to target those class priors.
    """
    return -_nuclear_norm(_softmax(logits, weights)) / _resolve_divisor(divisor, logits)


def fast_bnm_loss(logits: tf.Tensor, *, divisor: Divisor = "min", weights: tf.Tensor | None = None) -> tf.Tensor:
    """FBNM (Cui et al., 2021): `bnm_loss` with the min(N, C) largest column norms as the singular values."""
    norms = tf.sqrt(tf.reduce_sum(tf.square(_softmax(logits, weights)), axis=0) + arguments.SQRT_EPSILON)
    top_norms = tf.math.top_k(norms, tf.reduce_min(tf.shape(logits))).values
    return -tf.reduce_sum(top_norms) / _resolve_divisor(divisor, logits)


def frobenius_loss(logits: tf.Tensor, *, divisor: Divisor = "min", weights: tf.Tensor | None = None) -> tf.Tensor:
    """BFM (Cui et al., 2020): the negative Frobenius norm of the softmax matrix, divided by √divisor. A scalar."""
    return -tf.norm(_softmax(logits, weights)) / _resolve_divisor(divisor, logits) ** 0.5


def entropy(logits: tf.Tensor) -> tf.Tensor:
    """Returns the entropy (N,) of each row's softmax, in nats."""
    arguments.check_logits(logits.shape)
    log_p = tf.nn.log_softmax(_to_float(logits))
    return -tf.reduce_sum(tf.exp(log_p) * log_p, axis=1)


def entropy_loss(logits: tf.Tensor, *, nats: bool = False) -> tf.Tensor:
    """Returns the mean entropy of the batch, divided by log(C) unless `nats` is set."""
    return tf.reduce_mean(entropy(logits)) / (1 if nats else tf.math.log(_to_float(tf.shape(logits)[1])))


def kl_divergence(logits: tf.Tensor, other_logits: tf.Tensor) -> tf.Tensor:
    """Returns KL(softmax(logits) ‖ softmax(other_logits)) per row, of shape (N,)."""
    arguments.check_labels(logits.shape, other_logits.shape, per_class=True)
    log_p = tf.nn.log_softmax(_to_float(logits))
    return tf.reduce_sum(tf.exp(log_p) * (log_p - tf.nn.log_softmax(_to_float(other_logits))), axis=1)


def mcc_loss(logits: tf.Tensor, *, temperature: float = 2.5) -> tf.Tensor:
    """Minimum class confusion (Jin et al., 2020): the mean off-diagonal fraction of each class's correlation."""
    scaled_logits = _to_float(logits) / temperature
    p, certainty = _softmax(scaled_logits), 1 + tf.exp(-entropy(tf.stop_gradient(scaled_logits)))
    correlation = tf.matmul(p * certainty[:, None], p, transpose_a=True)
    row_sums = tf.reduce_sum(correlation, axis=1)
    return tf.reduce_mean((row_sums - tf.linalg.diag_part(correlation)) / (row_sums + arguments.DIVISION_EPSILON))


def balance_loss(logits: tf.Tensor, source_logits: tf.Tensor, *, unknown_fraction: float = 0.1) -> tf.Tensor:
    """The balance loss (Zhuo et al., 2019), a scalar.

    It is minimal when rows that match no known class put a mean probability of `unknown_fraction` on unknown ones.
    `source_logits` (M, K) has the K known classes, which come first in `logits`. See `common.reference.balance_loss`.
    """
    p, known_count = _softmax(logits), tf.shape(source_logits)[1]
    p_known = p[:, :known_count]
    agreement = tf.reduce_max(tf.matmul(p_known, _softmax(source_logits), transpose_b=True), axis=1)
    is_unknown = _to_float((agreement <= arguments.AGREEMENT_THRESHOLD) | (tf.reduce_max(p_known, axis=1) <= 0.5))
    mass = tf.reduce_sum(p[:, known_count:] * is_unknown[:, None]) / tf.maximum(tf.reduce_sum(is_unknown), 1)
    return (mass + unknown_fraction**2 / (mass + arguments.DIVISION_EPSILON)) * tf.reduce_max(is_unknown)


def _to_float(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, tf.float32)


def _to_class_indices(labels: tf.Tensor) -> tf.Tensor:
    return tf.maximum(tf.cast(labels, tf.int32), 0)


def _softmax(logits: tf.Tensor, weights: tf.Tensor | None = None) -> tf.Tensor:
    arguments.check_logits(logits.shape)
    probabilities = tf.nn.softmax(_to_float(logits))
    return probabilities if weights is None else probabilities * _to_float(weights)


def _resolve_divisor(divisor: Divisor, logits: tf.Tensor) -> tf.Tensor:
    if None not in tuple(logits.shape):
        return arguments.resolve_divisor(divisor, logits.shape)
    sizes = _to_float(tf.shape(logits))
    return arguments.resolve_divisor(divisor, sizes, tf.reduce_min(sizes))


def _nuclear_norm(matrix: tf.Tensor) -> tf.Tensor:
    # With UVᵀ held constant, Σ A∘UVᵀ has the nuclear norm's value and gradient, from one factorisation.
    detached, (row_count, class_count) = tf.stop_gradient(matrix), (size or 0 for size in matrix.shape)
    if min(row_count, class_count) < arguments.GRAM_MIN_SIZE:
        _, u, v = tf.linalg.svd(_replace_nan(detached))
        return tf.reduce_sum(matrix * tf.matmul(u, v, transpose_b=True))
    matrix64, is_tall = tf.cast(detached, tf.float64), row_count > class_count
    gram = tf.matmul(matrix64, matrix64, transpose_a=is_tall, transpose_b=not is_tall)
    eigvals, eigvecs = tf.linalg.eigh(_replace_nan(gram))
    scales = tf.where(eigvals > eigvals[-1] * arguments.RANK_TOLERANCE, tf.math.rsqrt(eigvals), 0)
    inverse_sqrt = tf.matmul(eigvecs * scales, eigvecs, transpose_b=True)
    return tf.reduce_sum(matrix * _to_float(matrix64 @ inverse_sqrt if is_tall else inverse_sqrt @ matrix64))


def _replace_nan(matrix: tf.Tensor) -> tf.Tensor:
    """Replaces NaN by 0: the factorization would raise, and the NaN should propagate to the loss."""
    return tf.where(tf.math.is_nan(matrix), tf.zeros_like(matrix), matrix)
