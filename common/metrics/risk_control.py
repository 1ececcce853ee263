"""Finds a score threshold above which the true risk is at most a target, with a given confidence.

Candidates are the scores at ranks that depend only on the number of rows. Given the score at such a rank, the rows
strictly above it are independent draws from all inputs that score above it, ties or not, so their errors are exactly
binomial. Each candidate is tested at an equal fraction of the allowed failure rate (Bonferroni, as in Learn then Test,
Angelopoulos et al., 2021), so the risk need not fall as the score rises.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import bdtr, bdtrik, bdtrin, betaincinv

from common.metrics.coverage import risk_coverage, validate_scores
from common.utils.arrays import Array
from common.utils.errors import TercetError

_MAX_LABELS = 10**9


@dataclass(frozen=True)
class Threshold:
    """The result of `certify_threshold`.

    Attributes:
        threshold: Rows that score strictly above it are accepted. None with `certified` accepts every row.
        rows: The number of labelled rows in the test.
        accepted: The number of accepted rows, of which `errors` are incorrect.
        bound: The upper confidence bound on the true risk, at most the target.
        more_labels: Without a certificate, an estimate of the extra rows needed. None if even the most confident
            rows exceed the target risk.
    """

    certified: bool
    threshold: float | None
    rows: int
    accepted: int = 0
    errors: int = 0
    bound: float | None = None
    more_labels: int | None = None

    def accepts(self, scores: ArrayLike) -> Array:
        """Returns the mask of the rows that need no review. It is all false unless `certified`."""
        threshold = -np.inf if self.threshold is None else self.threshold
        return (np.asarray(scores, np.float64) > threshold) & self.certified


def certify_threshold(
    scores: ArrayLike,
    correct: ArrayLike,
    risk: float,
    confidence: float = 0.95,
    *,
    sample_mask: ArrayLike | None = None,
    tolerance: float = 0.0,
) -> Threshold:
    """Returns the lowest candidate threshold that passes an exact binomial test.

    Args:
        scores: Shape (rows,), finite; higher is more confident. The rows must be i.i.d. samples of the deployment
            distribution that were not used to fit or select the model or the score.
        correct: Shape (rows,); whether each prediction is correct.
        risk: The maximum error rate among accepted rows.
        confidence: The probability, over the sampling of the rows, that the bound holds or nothing is certified.
        sample_mask: Shape (rows,); correct rows where it is false are ignored. Errors always count.
        tolerance: Added to each candidate, so that rounding error cannot lift tied, rejected rows above it.

    Raises:
        TercetError: `risk` or `confidence` is outside (0, 1), or `scores` or `correct` is invalid.
    """
    check_risk_target(risk, confidence)
    if not np.size(scores) and not np.size(correct):
        return Threshold(False, None, 0, more_labels=_get_min_rows(risk, 1 - confidence))
    scores, correct = validate_scores(scores, correct)
    if np.isinf(scores).any():
        raise TercetError(f"Expected finite scores, got an infinite one in row {np.isinf(scores).argmax()}.")
    alpha = (1 - confidence) / _count_candidates(len(scores), risk, confidence)
    ranks = _get_candidate_ranks(len(scores), risk, confidence)
    thresholds = np.append(np.sort(scores)[::-1] + tolerance, -np.inf)[ranks]
    if sample_mask is not None:
        is_counted = np.asarray(sample_mask, bool) | ~correct
        scores, correct = scores[is_counted], correct[is_counted]
    accepted, errors = (len(v) - np.searchsorted(np.sort(v), thresholds, "right") for v in (scores, scores[~correct]))
    passed = np.flatnonzero(bdtr(errors, accepted, risk) <= alpha)
    if not len(passed):
        more_labels = _estimate_extra_labels(scores, correct, risk, confidence)
        return Threshold(False, None, len(scores), more_labels=more_labels)
    best = passed[-1]
    threshold = float(thresholds[best]) if thresholds[best] > -np.inf else None
    accepted_count, error_count = int(accepted[best]), int(errors[best])
    bound = float(betaincinv(error_count + 1, accepted_count - error_count, 1 - alpha))  # Clopper-Pearson
    return Threshold(True, threshold, len(scores), accepted_count, error_count, min(bound, risk))


def check_risk_target(risk: float, confidence: float) -> None:
    """Raises TercetError unless both values are in [1e-9, 1)."""
    for name, value, example in (("risk", risk, 0.05), ("confidence", confidence, 0.95)):
        if not 1e-9 <= value < 1:
            raise TercetError(f"Expected a {name} between 0 and 1, such as {example} for {example:.0%}, got {value:g}.")


def _count_candidates(row_count: int, risk: float, confidence: float) -> int:
    """More candidates get closer to the best threshold but make each test stricter, so small samples get few."""
    return max(int(min(math.sqrt(row_count) / 2, 1.5 * row_count / _get_min_rows(risk, 1 - confidence))), 1)


@lru_cache(maxsize=16)
def _get_candidate_ranks(row_count: int, risk: float, confidence: float) -> Array:
    """Returns the number of rows that each candidate accepts without ties. The last candidate accepts all rows.

    Error counts are integers, so a test reaches its significance level only at a rank that just allows one more
    error. Evenly spaced ranks are moved to the nearest such rank.
    """
    candidate_count = _count_candidates(row_count, risk, confidence)
    alpha = (1 - confidence) / candidate_count
    evenly_spaced = np.linspace(min(_get_min_rows(risk, alpha), row_count), row_count, candidate_count)[:-1]
    errors = np.nan_to_num(bdtrik(alpha, evenly_spaced, risk)).round()
    return np.append(np.fmin(np.ceil(bdtrin(errors, alpha, risk)), row_count), row_count).astype(int)


def _get_min_rows(risk: float, alpha: float) -> int:
    """Returns the smallest number of error-free rows that passes the test at significance level `alpha`."""
    return math.ceil(math.log(alpha) / math.log1p(-risk))


def _estimate_extra_labels(scores: Array, correct: Array, risk: float, confidence: float) -> int | None:
    """Assumes that new rows have the same error rate as these at each decile of coverage."""
    curve, row_count = risk_coverage(scores, correct), len(scores)
    min_coverage = min(20 / row_count, 1)  # fewer rows give no usable error rate
    points = [curve.find_point_index(max(tenths / 10, min_coverage)) for tenths in range(1, 11)]
    coverage, error_rates = curve.coverage[points], curve.risk[points]
    total = row_count
    while error_rates.min() < risk and total < _MAX_LABELS:
        total = math.ceil(total * 1.05)
        accepted, alpha = (coverage * total).astype(int), (1 - confidence) / _count_candidates(total, risk, confidence)
        if (bdtr(np.ceil(error_rates * accepted), accepted, risk) <= alpha).any():
            return total - row_count
    return None
