"""Linear classifiers on fixed features in closed form: ridge regression, tuned and calibrated by leave-one-out.

Leave-one-out predictions come from the one fit (Rifkin and Lippert, 2007). Scaling them to minimize the log loss
makes ridge regression probabilistic (Dempster et al., 2024).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import linalg
from scipy.special import log_softmax

from common.utils.arrays import Array, create_rng

# Relative to the mean squared norm of the centred rows. Smaller values would amplify float32 rounding.
_PENALTIES = 10.0 ** np.arange(-4, 1.1, 0.5)
# With more rows, a sample of this size selects the penalty and the calibration.
_MAX_LEAVE_ONE_OUT_ROWS = 1500
_CHUNK_ELEMENTS = 16_000_000
# A constant feature of this squared relative size acts as an unpenalized intercept.
_INTERCEPT_SCALE = 1e3
_MIN_LOGIT_SCALE, _MAX_NEWTON_STEPS = 0.01, 50
_STD_FLOOR_FRACTION = 0.05
# Above this fraction of rows that are alone in their class, leave-one-out predictions cannot select the offsets.
_ONE_SHOT_ROW_FRACTION = 0.15


@dataclass(frozen=True)
class LinearHead:
    """The calibrated logits `features @ weight.T + bias`.

    Attributes:
        weight: Classes × dimensions, float32.
        bias: (classes,), float32.
        accuracy: The leave-one-out accuracy, against each target's most probable class.
        loss: The leave-one-out cross-entropy.
    """

    weight: Array
    bias: Array
    accuracy: float
    loss: float


def standardize_in_place(features: Array) -> tuple[Array, Array]:
    """Applies (x − mean) / std to float32 rows × dimensions, and returns both. Rows get a mean squared norm near 1."""
    chunks = [features[rows[0] : rows[-1] + 1] for rows in _split_rows(features, np.arange(len(features)))]
    mean = _compute_mean(features, np.arange(len(features)))
    variance = np.zeros(features.shape[1])
    for chunk in chunks:
        chunk -= mean
        variance += np.einsum("nd,nd->d", chunk, chunk) / len(features)
    # The floor keeps a feature that is almost constant in training from dominating elsewhere.
    floor = _STD_FLOOR_FRACTION * np.sqrt(variance).mean() or 1
    std = np.sqrt((variance + floor**2) * len(variance)).astype(np.float32)
    for chunk in chunks:
        chunk /= std
    return mean, std


def fit_linear_heads(features: Array, targets: Sequence[Array], seed: int = 0) -> list[LinearHead | None]:
    """Returns one head per target, or None for a target without labelled rows.

    Memory grows with min(rows, dimensions)², and heads with the same labelled rows share one decomposition.

    Args:
        features: Rows × dimensions, float32. It is read in chunks, so it may be a memory map.
        targets: Each rows × classes, one-hot or soft, with a row of zeros for a missing label. A sigmoid head has
            two classes, and its logit is the second minus the first.
        seed: Selects the leave-one-out sample of a large dataset.
    """
    groups: dict[bytes, list[int]] = {}
    for index, target in enumerate(targets):
        if target.any():
            groups.setdefault(target.any(axis=1).tobytes(), []).append(index)
    heads: dict[int, LinearHead] = {}
    for indices in groups.values():
        rows = np.flatnonzero(targets[indices[0]].any(axis=1))
        group_heads = _fit_group(features, rows, [targets[index][rows].astype(np.float64) for index in indices], seed)
        heads |= zip(indices, group_heads, strict=True)
    return [heads.get(index) for index in range(len(targets))]


def _fit_group(features: Array, rows: Array, targets: Sequence[Array], seed: int) -> Iterator[LinearHead]:
    y = np.hstack(targets)
    y_mean, edges = y.mean(axis=0), np.cumsum([0, *(target.shape[1] for target in targets)])
    columns = [slice(start, stop) for start, stop in pairwise(edges)]
    x_mean = _compute_mean(features, rows)
    sample = np.sort(create_rng(seed, "leave-one-out").permutation(len(rows))[:_MAX_LEAVE_ONE_OUT_ROWS])
    x_sample = features[rows[sample]] - x_mean
    penalties, coefficients, residuals = _select_penalties(x_sample, y[sample] - y_mean, columns)
    if len(sample) == len(rows):
        weight = coefficients.T.astype(np.float32) @ x_sample
    else:
        # A penalty on the sum of squares is a prior on the weights, so it holds for any number of rows.
        penalty = float(np.exp(np.log(penalties).mean()))
        solve = _solve_dual if len(rows) <= features.shape[1] else _solve_primal
        weight, residuals = solve(features, rows, x_mean, y - y_mean, penalty, sample)
    bias = y_mean - weight @ x_mean
    for target, column in zip(targets, columns, strict=True):
        predictions = target[sample] - residuals[:, column]
        if _is_one_shot(target):
            fitted = x_sample @ weight[column].T + y_mean[column]
            scale, offsets = _fit_one_shot_calibration(fitted, predictions, target[sample], target.sum(axis=0))
        else:
            scale, offsets = _fit_calibration(predictions, target[sample], target.sum(axis=0))
        logits = log_softmax(scale * predictions + offsets, axis=1)
        accuracy = np.mean(logits.argmax(axis=1) == target[sample].argmax(axis=1))
        loss = -np.mean(np.sum(target[sample] * logits, axis=1))
        arrays = (scale * weight[column]).astype(np.float32), (scale * bias[column] + offsets).astype(np.float32)
        yield LinearHead(*arrays, float(accuracy), float(loss))


def _is_one_shot(target: Array) -> bool:
    single_row_class_count = np.count_nonzero(np.bincount(target.argmax(axis=1)) == 1)
    return bool(single_row_class_count > _ONE_SHOT_ROW_FRACTION * len(target))


def _split_rows(features: Array, rows: Array) -> list[Array]:
    chunk_size = max(_CHUNK_ELEMENTS // features.shape[1], 1)
    return [rows[start : start + chunk_size] for start in range(0, len(rows), chunk_size)]


def _compute_mean(features: Array, rows: Array) -> Array:
    sums = [features[chunk].sum(axis=0, dtype=np.float64) for chunk in _split_rows(features, rows)]
    return (np.sum(sums, axis=0) / len(rows)).astype(np.float32)


def _compute_gram(x: Array) -> tuple[Array, float]:
    """Returns x xᵀ with the intercept's constant feature, and the mean squared norm of the rows."""
    gram = (x @ x.T).astype(np.float64)
    norm = float(gram.diagonal().mean()) or 1.0
    gram += _INTERCEPT_SCALE * norm
    return gram, norm


def _select_penalties(x: Array, y: Array, columns: Sequence[slice]) -> tuple[Array, Array, Array]:
    """Returns each head's penalty of least leave-one-out squared error, its dual coefficients and those residuals."""
    gram, norm = _compute_gram(x)
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    inverses = 1 / (eigenvalues.clip(0)[:, None] + norm * _PENALTIES)
    diagonals, rotated = np.square(eigenvectors) @ inverses, eigenvectors.T @ y
    penalties, coefficients, residuals = [], np.empty_like(y), np.empty_like(y)
    for column in columns:
        candidates = np.tensordot(eigenvectors, inverses[:, :, None] * rotated[:, None, column], axes=1)
        errors = candidates / diagonals[:, :, None]
        best = np.square(errors).sum(axis=(0, 2)).argmin()
        penalties.append(norm * _PENALTIES[best])
        coefficients[:, column], residuals[:, column] = candidates[:, best], errors[:, best]
    return np.array(penalties), coefficients, residuals


def _factorize(matrix: Array, penalty: float) -> Array:
    """Returns the lower Cholesky factor of `matrix` + `penalty` · I, in the memory of the symmetric `matrix`."""
    matrix[np.diag_indices_from(matrix)] += penalty
    return linalg.cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)


def _solve_dual(
    features: Array, rows: Array, x_mean: Array, y: Array, penalty: float, sample: Array
) -> tuple[Array, Array]:
    """Returns the weight (outputs × dimensions), and the leave-one-out residuals of the rows `sample`."""
    x = features[rows] - x_mean
    factor = _factorize(_compute_gram(x)[0], penalty)
    coefficients = linalg.cho_solve((factor, True), y, check_finite=False)
    unit_vectors = (np.arange(len(rows))[:, None] == sample).astype(np.float64)
    diagonal = np.square(linalg.solve_triangular(factor, unit_vectors, lower=True, check_finite=False)).sum(axis=0)
    return coefficients.T.astype(np.float32) @ x, coefficients[sample] / diagonal[:, None]


def _solve_primal(
    features: Array, rows: Array, x_mean: Array, y: Array, penalty: float, sample: Array
) -> tuple[Array, Array]:
    """Like `_solve_dual`, in one pass over more rows than dimensions."""
    scatter, moments = np.zeros((len(x_mean), len(x_mean))), np.zeros((len(x_mean), y.shape[1]))
    for chunk in _split_rows(features, np.arange(len(rows))):
        x = features[rows[chunk]] - x_mean
        scatter += x.T @ x
        moments += x.T @ y[chunk].astype(np.float32)
    factor = _factorize(scatter, penalty)
    weight, x = linalg.cho_solve((factor, True), moments, check_finite=False), features[rows[sample]] - x_mean
    leverages = np.square(linalg.solve_triangular(factor, x.T, lower=True, check_finite=False)).sum(axis=0)
    return weight.T, (y[sample] - x @ weight) / (1 - 1 / len(rows) - leverages)[:, None]


def _fit_calibration(predictions: Array, targets: Array, class_counts: Array) -> tuple[float, Array]:
    """Returns the scale and offsets that minimize the log loss of softmax(scale · `predictions` + offsets).

    The offsets are a multiple of the log class frequencies, so uninformative features predict those frequencies.
    """
    row_count, class_count = targets.shape
    # As in Platt (1999), smoothing keeps the scale finite if no row is misclassified.
    targets = targets + (1 / class_count - targets) / (row_count + 2)
    log_prior = np.log(class_counts + 0.5)
    log_prior -= log_prior.mean()
    inputs = np.stack([predictions, np.broadcast_to(log_prior, predictions.shape)], axis=2)
    precision = np.array([1e-6, 1.0])  # of a Gaussian prior on the two parameters

    def compute_loss(parameters: Array) -> float:
        return float(precision @ parameters**2 / 2 - np.sum(targets * log_softmax(inputs @ parameters, axis=1)))

    parameters = np.array([1.0, 0.0])
    loss = compute_loss(parameters)
    for _ in range(_MAX_NEWTON_STEPS):
        probabilities = np.exp(log_softmax(inputs @ parameters, axis=1))[:, :, None]
        centered = (inputs - (probabilities * inputs).sum(axis=1, keepdims=True)).reshape(-1, 2)
        gradient = precision * parameters - targets.ravel() @ centered
        hessian = np.diag(precision) + centered.T @ (centered * probabilities.reshape(-1, 1))
        step = np.linalg.solve(hessian, gradient)
        if step[0] > parameters[0] - _MIN_LOGIT_SCALE:  # the scale stops at its bound
            step[0] = parameters[0] - _MIN_LOGIT_SCALE
            step[1] = (gradient[1] - hessian[1, 0] * step[0]) / hessian[1, 1]
        if gradient @ step < 1e-9 * row_count:
            break
        while (new_loss := compute_loss(parameters - step)) > loss and np.abs(step).max() > 1e-9:
            step /= 2
        parameters, loss = parameters - step, new_loss
    return float(parameters[0]), parameters[1] * log_prior


def _fit_one_shot_calibration(
    fitted: Array, predictions: Array, targets: Array, class_counts: Array
) -> tuple[float, Array]:
    """Like `_fit_calibration`, but the in-sample outputs `fitted` select the offsets relative to the scale.

    Leaving out a class's only row removes the class, so the features would seem uninformative and the most frequent
    class would always win. The leave-one-out `predictions` still set the temperature, which avoids overconfidence.
    """
    scale, offsets = _fit_calibration(fitted, targets, class_counts)
    factor, _ = _fit_calibration(scale * predictions + offsets, targets, np.ones_like(class_counts))
    return factor * scale, factor * offsets
