"""Losses for PyTorch, usable in any training loop.

They take logits of shape (N, C) and any float dtype, and compute in float32. Those with labels return one value per
example, which is 0 where the label is negative (missing). A wrong shape or option raises ValueError.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from backends import _arguments as arguments
from backends._arguments import Divisor, resolve_divisor


def cross_entropy(logits: Tensor, labels: Tensor, *, smoothing: float = 0.0) -> Tensor:
    """Returns the cross-entropy (N,) against class indices (N,), with label smoothing."""
    arguments.check_labels(logits.shape, labels.shape, per_class=False)
    labels = labels.long().clamp(min=-1)
    return F.cross_entropy(logits.float(), labels, ignore_index=-1, reduction="none", label_smoothing=smoothing)


def soft_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Returns the cross-entropy (N,) against the probabilities `targets` (N, C)."""
    arguments.check_labels(logits.shape, targets.shape, per_class=True)
    return F.cross_entropy(logits.float(), targets.float(), reduction="none")


def binary_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Returns the element-wise binary cross-entropy (N, C) against `labels` (N, C) of 0 or 1."""
    arguments.check_labels(logits.shape, labels.shape, per_class=True)
    return F.binary_cross_entropy_with_logits(logits.float(), labels.float(), reduction="none") * (labels >= 0)


def gambler_loss(logits: Tensor, labels: Tensor, *, reward: float) -> Tensor:
    """Deep Gamblers (Liu et al., 2019): −log(f_y + f_abstain / reward), of shape (N,). The last logit abstains."""
    arguments.check_labels(logits.shape, labels.shape, per_class=False)
    arguments.check_reward(reward)
    log_f = logits.float().log_softmax(dim=1)
    log_correct = log_f.gather(1, labels.long().clamp(min=0)[:, None])[:, 0]
    return -torch.logaddexp(log_correct, log_f[:, -1] - math.log(reward)) * (labels >= 0)


def bnm_loss(logits: Tensor, *, divisor: Divisor = "min", weights: Tensor | None = None) -> Tensor:
    """BNM (Cui et al., 2020): the negative nuclear norm of the softmax matrix, divided by `divisor`. A scalar.

    `divisor` is min(N, C) ("min"), N ("batch"), √(N · C) ("geometric"), or a positive number.
    `weights`, (1, C) or (N, 1), scales the matrix first. Pass √prior per class to target those class priors.
    """
    return _nuclear_norm(_softmax(logits, weights)) / -resolve_divisor(divisor, logits.shape)


def fast_bnm_loss(logits: Tensor, *, divisor: Divisor = "min", weights: Tensor | None = None) -> Tensor:
    """FBNM (Cui et al., 2021): `bnm_loss` with the min(N, C) largest column norms as the singular values."""
    norms = (_softmax(logits, weights).square().sum(dim=0) + arguments.SQRT_EPSILON).sqrt()
    return -norms.topk(min(logits.shape)).values.sum() / resolve_divisor(divisor, logits.shape)


def frobenius_loss(logits: Tensor, *, divisor: Divisor = "min", weights: Tensor | None = None) -> Tensor:
    """BFM (Cui et al., 2020): the negative Frobenius norm of the softmax matrix, divided by √divisor. A scalar."""
    return -_softmax(logits, weights).square().sum().sqrt() / resolve_divisor(divisor, logits.shape) ** 0.5


def entropy(logits: Tensor) -> Tensor:
    """Returns the entropy (N,) of each row's softmax, in nats."""
    arguments.check_logits(logits.shape)
    log_p = logits.float().log_softmax(dim=1)
    return -(log_p.exp() * log_p).sum(dim=1)


def entropy_loss(logits: Tensor, *, nats: bool = False) -> Tensor:
    """Returns the mean entropy of the batch, divided by log(C) unless `nats` is set."""
    return entropy(logits).mean() / (1 if nats else math.log(logits.shape[1]))


def kl_divergence(logits: Tensor, other_logits: Tensor) -> Tensor:
    """Returns KL(softmax(logits) ‖ softmax(other_logits)) per row, of shape (N,)."""
    arguments.check_labels(logits.shape, other_logits.shape, per_class=True)
    log_p = logits.float().log_softmax(dim=1)
    return (log_p.exp() * (log_p - other_logits.float().log_softmax(dim=1))).sum(dim=1)


def mcc_loss(logits: Tensor, *, temperature: float = 2.5) -> Tensor:
    """Minimum class confusion (Jin et al., 2020): the mean off-diagonal fraction of each class's correlation."""
    scaled_logits = logits.float() / temperature
    p, certainty = _softmax(scaled_logits), 1 + (-entropy(scaled_logits.detach())).exp()
    correlation = (p * certainty[:, None]).T @ p
    row_sums = correlation.sum(dim=1)
    return ((row_sums - correlation.diagonal()) / (row_sums + arguments.DIVISION_EPSILON)).mean()


def balance_loss(logits: Tensor, source_logits: Tensor, *, unknown_fraction: float = 0.1) -> Tensor:
    """The balance loss (Zhuo et al., 2019), a scalar.

    It is minimal when rows that match no known class put a mean probability of `unknown_fraction` on unknown ones.
    `source_logits` (M, K) has the K known classes, which come first in `logits`. See `common.reference.balance_loss`.
    """
    p, known_count = _softmax(logits), source_logits.shape[1]
    agreement = (p[:, :known_count] @ _softmax(source_logits).T).amax(dim=1)
    is_unknown = ((agreement <= arguments.AGREEMENT_THRESHOLD) | (p[:, :known_count].amax(dim=1) <= 0.5)).float()
    mass = (p[:, known_count:].sum(dim=1) * is_unknown).sum() / is_unknown.sum().clamp(min=1)
    return (mass + unknown_fraction**2 / (mass + arguments.DIVISION_EPSILON)) * is_unknown.max()


def _softmax(logits: Tensor, weights: Tensor | None = None) -> Tensor:
    arguments.check_logits(logits.shape)
    probabilities = logits.float().softmax(dim=1)
    return probabilities if weights is None else probabilities * weights.float()


def _nuclear_norm(matrix: Tensor) -> Tensor:
    if min(matrix.shape) < arguments.GRAM_MIN_SIZE:
        try:
            return torch.linalg.svdvals(matrix).sum()
        except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
            # Raised for NaN input, which should propagate to the loss.
            return matrix.sum() * math.nan
    wide = matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T
    # With UVᵀ held constant, Σ A∘UVᵀ has the nuclear norm's value and gradient.
    matrix64 = wide.detach().nan_to_num().double()
    eigvals, eigvecs = torch.linalg.eigh(matrix64 @ matrix64.T)
    scales = torch.where(eigvals > eigvals[-1] * arguments.RANK_TOLERANCE, eigvals.rsqrt(), 0)
    return (wide * ((eigvecs * scales) @ eigvecs.T @ matrix64).float()).sum()
