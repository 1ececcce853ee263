"""Constants and argument checks of the `losses` modules.

It imports nothing from `common`, so the losses also work in a project that has its own `common` package.
"""

from collections.abc import Sequence
from typing import Literal, TypeAlias

Divisor: TypeAlias = Literal["min", "batch", "geometric"] | float
Shape: TypeAlias = Sequence[int | None]

# From this many rows and classes on, an eigendecomposition of the Gram matrix is faster than an SVD.
GRAM_MIN_SIZE = 48
# Gram eigenvalues below this fraction of the largest are float32 rounding error, and count as zero.
RANK_TOLERANCE = 1e-14
# Keeps the gradient of a square root finite at zero.
SQRT_EPSILON = 1e-30
# The same for a division. It is larger because the gradient contains the squared denominator.
DIVISION_EPSILON = 1e-8
# In the balance loss, a target row whose inner product with a source row exceeds this may be of a known class.
AGREEMENT_THRESHOLD = 0.6


def check_logits(shape: Shape) -> None:
    if len(shape) != 2:
        raise ValueError(f"Expected logits of shape (rows, classes), got {tuple(shape)}.")


def check_labels(logits_shape: Shape, labels_shape: Shape, *, per_class: bool) -> None:
    """Raises ValueError unless `labels_shape` is (N,), or (N, C) if `per_class`. A size of None matches any."""
    check_logits(logits_shape)
    logits, labels = tuple(logits_shape), tuple(labels_shape)
    expected = logits if per_class else logits[:1]
    if len(labels) != len(expected) or any(a and b and a != b for a, b in zip(labels, expected, strict=True)):
        raise ValueError(f"Expected labels of shape {expected} for logits {logits}, got {labels}.")


def check_reward(reward: float) -> None:
    if not reward > 1:
        raise ValueError(f"Expected a reward above 1, got {reward}: always abstaining would minimize the loss.")


def resolve_divisor(divisor: Divisor, shape: Sequence[float], min_size: float | None = None) -> float:
    """Returns the value of `divisor` for logits of `shape` (N, C).

    If the sizes are symbolic tensors, pass their minimum as `min_size`.
    """
    if divisor == "min":
        return min(shape) if min_size is None else min_size
    if divisor == "batch":
        return shape[0]
    if divisor == "geometric":
        return (shape[0] * shape[1]) ** 0.5
    if isinstance(divisor, str) or not divisor > 0:
        raise ValueError(f"Expected the divisor 'min', 'batch', 'geometric' or a positive number, got {divisor!r}.")
    return divisor
