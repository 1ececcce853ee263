"""Losses for MXNet NDArrays, usable in any Gluon loop.

They take logits of shape (N, C) and any float dtype, and compute in float32. Those with labels return one value per
example, which is 0 where the label is negative (missing). A wrong shape or option raises ValueError.
"""

import math
from functools import cache

from mxnet import autograd, nd, sym

from backends import _arguments as arguments
from backends._arguments import Divisor, resolve_divisor


def cross_entropy(logits: nd.NDArray, labels: nd.NDArray, *, smoothing: float = 0.0) -> nd.NDArray:
    """Returns the cross-entropy (N,) against class indices (N,), with label smoothing."""
    arguments.check_labels(logits.shape, labels.shape, per_class=False)
    log_p, labels = nd.log_softmax(_to_float(logits)), _to_float(labels)
    log_likelihood = nd.pick(log_p, labels)
    if smoothing:
        log_likelihood = log_likelihood * (1 - smoothing) + log_p.mean(axis=1) * smoothing
    return -log_likelihood * (labels >= 0)


def soft_cross_entropy(logits: nd.NDArray, targets: nd.NDArray) -> nd.NDArray:
    """Returns the cross-entropy (N,) against the probabilities `targets` (N, C)."""
    arguments.check_labels(logits.shape, targets.shape, per_class=True)
    return -(_to_float(targets) * nd.log_softmax(_to_float(logits))).sum(axis=1)


def binary_cross_entropy(logits: nd.NDArray, labels: nd.NDArray) -> nd.NDArray:
    """Returns the element-wise binary cross-entropy (N, C) against `labels` (N, C) of 0 or 1."""
    arguments.check_labels(logits.shape, labels.shape, per_class=True)
    logits, labels = _to_float(logits), _to_float(labels)
    return (nd.Activation(logits, "softrelu") - logits * labels) * (labels >= 0)


def gambler_loss(logits: nd.NDArray, labels: nd.NDArray, *, reward: float) -> nd.NDArray:
    """Deep Gamblers (Liu et al., 2019): −log(f_y + f_abstain / reward), of shape (N,). The last logit abstains."""
    arguments.check_labels(logits.shape, labels.shape, per_class=False)
    arguments.check_reward(reward)
    log_f, labels = nd.log_softmax(_to_float(logits)), _to_float(labels)
    log_correct, log_abstain = nd.pick(log_f, labels), log_f.slice_axis(1, -1, None).reshape(-1) - math.log(reward)
    maximum = nd.stop_gradient(nd.maximum(log_correct, log_abstain))
    return -(maximum + ((log_correct - maximum).exp() + (log_abstain - maximum).exp()).log()) * (labels >= 0)


def bnm_loss(logits: nd.NDArray, *, divisor: Divisor = "min", weights: nd.NDArray | None = None) -> nd.NDArray:
    """BNM (Cui et al., 2020): the negative nuclear norm of the softmax matrix, divided by `divisor`. A scalar.

    `divisor` is min(N, C) ("min"), N ("batch"), √(N · C) ("geometric"), or a positive number.
    `weights`, (1, C) or (N, 1), scales the matrix first. Pass √prior per class to target those class priors.
    """
    return _nuclear_norm(_softmax(logits, weights)) / -resolve_divisor(divisor, logits.shape)


def fast_bnm_loss(logits: nd.NDArray, *, divisor: Divisor = "min", weights: nd.NDArray | None = None) -> nd.NDArray:
    """FBNM (Cui et al., 2021): `bnm_loss` with the min(N, C) largest column norms as the singular values."""
    norms = (_softmax(logits, weights).square().sum(axis=0) + arguments.SQRT_EPSILON).sqrt()
    return norms.topk(k=min(logits.shape), ret_typ="value").sum() / -resolve_divisor(divisor, logits.shape)


def frobenius_loss(logits: nd.NDArray, *, divisor: Divisor = "min", weights: nd.NDArray | None = None) -> nd.NDArray:
    """BFM (Cui et al., 2020): the negative Frobenius norm of the softmax matrix, divided by √divisor. A scalar."""
    return _softmax(logits, weights).square().sum().sqrt() / -math.sqrt(resolve_divisor(divisor, logits.shape))


def entropy(logits: nd.NDArray) -> nd.NDArray:
    """Returns the entropy (N,) of each row's softmax, in nats."""
    arguments.check_logits(logits.shape)
    log_p = nd.log_softmax(_to_float(logits))
    return -(log_p.exp() * log_p).sum(axis=1)


def entropy_loss(logits: nd.NDArray, *, nats: bool = False) -> nd.NDArray:
    """Returns the mean entropy of the batch, divided by log(C) unless `nats` is set."""
    return entropy(logits).mean() / (1 if nats else math.log(logits.shape[1]))


def kl_divergence(logits: nd.NDArray, other_logits: nd.NDArray) -> nd.NDArray:
    """Returns KL(softmax(logits) ‖ softmax(other_logits)) per row, of shape (N,)."""
    arguments.check_labels(logits.shape, other_logits.shape, per_class=True)
    log_p = nd.log_softmax(_to_float(logits))
    return (log_p.exp() * (log_p - nd.log_softmax(_to_float(other_logits)))).sum(axis=1)


def mcc_loss(logits: nd.NDArray, *, temperature: float = 2.5) -> nd.NDArray:
    """Minimum class confusion (Jin et al., 2020): the mean off-diagonal fraction of each class's correlation."""
    scaled_logits = _to_float(logits) / temperature
    p, certainty = _softmax(scaled_logits), 1 + (-entropy(scaled_logits.detach())).exp()
    correlation = nd.dot(p * certainty.expand_dims(1), p, transpose_a=True)
    row_sums = correlation.sum(axis=1)
    return ((row_sums - nd.diag(correlation)) / (row_sums + arguments.DIVISION_EPSILON)).mean()


def balance_loss(logits: nd.NDArray, source_logits: nd.NDArray, *, unknown_fraction: float = 0.1) -> nd.NDArray:
    """The balance loss (Zhuo et al., 2019), a scalar.

    It is minimal when rows that match no known class put a mean probability of `unknown_fraction` on unknown ones.
    `source_logits` (M, K) has the K known classes, which come first in `logits`. See `common.reference.balance_loss`.
    """
    p, known_count = _softmax(logits), source_logits.shape[1]
    with autograd.pause():
        p_known = p.slice_axis(1, 0, known_count)
        agreement = nd.dot(p_known, _softmax(source_logits), transpose_b=True).max(axis=1)
        is_unknown = nd.logical_or(agreement <= arguments.AGREEMENT_THRESHOLD, p_known.max(axis=1) <= 0.5)
    mass = (p.slice_axis(1, known_count, None).sum(axis=1) * is_unknown).sum() / nd.maximum(is_unknown.sum(), 1)
    return (mass + unknown_fraction**2 / (mass + arguments.DIVISION_EPSILON)) * is_unknown.max()


def _to_float(x: nd.NDArray) -> nd.NDArray:
    return x.astype("float32", copy=False)


def _softmax(logits: nd.NDArray, weights: nd.NDArray | None = None) -> nd.NDArray:
    arguments.check_logits(logits.shape)
    probabilities = nd.softmax(_to_float(logits))
    return probabilities if weights is None else probabilities * _to_float(weights)


def _nuclear_norm(matrix: nd.NDArray) -> nd.NDArray:
    # With UVᵀ held constant, Σ A∘UVᵀ has the nuclear norm's value and gradient.
    with autograd.pause():
        polar = _build_polar_op(is_tall=matrix.shape[0] > matrix.shape[1])(matrix)
    return (matrix * polar).sum()


@cache
def _build_polar_op(*, is_tall: bool) -> nd.CachedOp:
    """Returns one operator that computes UVᵀ: on a small matrix, the overhead of a dozen Python calls dominates."""
    matrix64 = sym.var("matrix").astype("float64")
    gram = sym.linalg.syrk(matrix64, transpose=is_tall)  # NDArrays have no SVD
    eigvecs, eigvals = sym.linalg.syevd(sym.where(gram == gram, gram, gram.zeros_like()))  # syevd raises on NaN
    is_nonzero = sym.broadcast_greater(eigvals, eigvals.max() * arguments.RANK_TOLERANCE)
    scales = sym.where(is_nonzero, eigvals**-0.25, eigvals.zeros_like())
    inverse_sqrt = sym.linalg.syrk(sym.broadcast_mul(eigvecs, scales.expand_dims(1)), transpose=True)
    polar = sym.dot(matrix64, inverse_sqrt) if is_tall else sym.dot(inverse_sqrt, matrix64)
    return nd.CachedOp(polar.astype("float32"), [("static_alloc", True), ("static_shape", True)])
