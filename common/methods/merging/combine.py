"""Rules that combine the teachers' probabilities into one distribution over the student's classes.

Throughout, `probabilities` is rows × teachers × classes, with zeros at the classes that a teacher lacks, and
`class_mask` is a boolean teachers × classes matrix of each teacher's classes. Combined results are rows × classes.
"""

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.special import expit, softmax

from common.utils.arrays import Array

# Files round small probabilities to zero, and the ratio of two zeros is undefined.
MIN_PROBABILITY = 1e-12

_MAX_NEWTON_STEPS, _NEWTON_TOLERANCE = 200, 1e-7
# The minimum keeps an uninformative teacher from being sharpened.
_CONFIDENT_QUANTILE, _MIN_MARGIN = 0.9, 2.0


def average_teachers(probabilities: Array) -> Array:
    return probabilities.mean(axis=1)


def compute_trust(logits: Array) -> Array:
    """The Teacher Coordinator's softmax(sigmoid(z)). With two teachers it stays within [0.269, 0.731]."""
    return softmax(expit(logits), axis=1)


def average_by_trust(probabilities: Array, trust: Array) -> Array:
    """q(c) = Σ_k t_k p_k(c), for a trust of shape rows × teachers (Thadajarassiri et al., AAAI 2021)."""
    return np.einsum("nk,nkc->nc", trust, probabilities)


def find_teacher_groups(class_mask: Array) -> Array:
    """Returns a component index per teacher, in the graph whose edges join teachers that share a class."""
    return connected_components(class_mask @ class_mask.T, directed=False)[1]


def floor_probabilities(probabilities: Array, class_mask: Array) -> Array:
    """Clips each teacher's own classes to at least `MIN_PROBABILITY` and renormalizes, in float64."""
    clipped = np.maximum(probabilities.astype(np.float64), MIN_PROBABILITY) * class_mask
    return clipped / clipped.sum(axis=2, keepdims=True)


def equalize_temperatures(probabilities: Array, class_mask: Array) -> Array:
    """Rescales the logits so that all ridge teachers have the same margin on their most confident rows.

    A teacher with easier classes is calibrated to larger logits, and would otherwise claim the others' rows too.
    """
    clipped, equalized = floor_probabilities(probabilities, class_mask), np.zeros(probabilities.shape)
    logits = [np.log(clipped[:, teacher, mask]) for teacher, mask in enumerate(class_mask)]
    # A margin is the top logit minus the mean of the others.
    margins = [(z.max(axis=1) - z.mean(axis=1)) * z.shape[1] / max(z.shape[1] - 1, 1) for z in logits]
    scales = np.maximum(np.quantile(margins, _CONFIDENT_QUANTILE, axis=1), _MIN_MARGIN)
    for teacher, (z, mask) in enumerate(zip(logits, class_mask, strict=True)):
        # The minimum is a ridge output of 0. Lower ones are extrapolation, and no further evidence against a class.
        unit_logits = np.maximum((z - z.mean(axis=1, keepdims=True)) / scales[teacher], -1 / z.shape[1])
        equalized[:, teacher, mask] = softmax(unit_logits * np.exp(np.log(scales).mean()), axis=1)
    return equalized


def unify_probabilities(probabilities: Array, class_mask: Array) -> Array:
    """Per row, the q that minimises Σ_k CE(p_k, q restricted to k's classes) (Vongkulbhisal et al., CVPR 2019).

    At the minimum q(c) = Σ_k p_k(c) / Σ_{k has c} w_k, where 1 / w_k is the mass of teacher k's classes. That leaves
    one unknown per teacher, however many classes there are. Groups of teachers with no class in common get equal mass.
    """
    probabilities = floor_probabilities(probabilities, class_mask)
    weights = np.exp(_solve_log_weights(probabilities, class_mask))
    unified = probabilities.sum(axis=1) / (weights @ class_mask)
    groups = find_teacher_groups(class_mask)
    for group in np.unique(groups):
        classes = class_mask[groups == group].any(axis=0)
        unified[:, classes] /= unified[:, classes].sum(axis=1, keepdims=True)
    return unified / unified.sum(axis=1, keepdims=True)


def _solve_log_weights(probabilities: Array, class_mask: Array) -> Array:
    """Returns log w (rows × teachers), by Newton's method on a convex problem.

    At the solution, the shared-class mass that w assigns to each teacher equals the mass that the teacher predicted.
    """
    log_weights = np.zeros(probabilities.shape[:2])
    shared_classes = np.flatnonzero(class_mask.sum(axis=0) > 1)
    if not len(shared_classes):
        return log_weights
    # Classes with the same set of teachers are pooled into one group.
    membership, group_index = np.unique(class_mask[:, shared_classes], axis=1, return_inverse=True)
    mass = probabilities[:, :, shared_classes] @ np.eye(membership.shape[1])[group_index.ravel()]
    off_diagonal = 1 - np.eye(len(class_mask))
    rows = np.arange(len(probabilities))
    for _ in range(_MAX_NEWTON_STEPS):
        assignment = softmax(np.where(membership, log_weights[rows, :, None], -np.inf), axis=1)
        # Both are sums over pairs of teachers, which avoids cancellation between small and large masses.
        flow = assignment @ mass[rows].transpose(0, 2, 1) * off_diagonal
        coupling = (assignment * mass[rows].sum(axis=1, keepdims=True)) @ assignment.transpose(0, 2, 1) * off_diagonal
        gradient, degree = flow.sum(axis=2) - flow.sum(axis=1), coupling.sum(axis=2)
        hessian = (degree * (1 + 1e-12) + 1e-300)[:, :, None] * (1 - off_diagonal) - coupling
        step = np.linalg.solve(hessian, gradient[:, :, None])[:, :, 0]
        step -= step.mean(axis=1, keepdims=True)
        step_size = np.maximum(np.ptp(step, axis=1, keepdims=True), 1e-300)
        log_weights[rows] -= step * np.log1p(step_size) / step_size  # damped, so that a logistic loss always decreases
        if not len(rows := rows[step_size[:, 0] > _NEWTON_TOLERANCE]):
            break
    return log_weights
