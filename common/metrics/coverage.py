"""Risk-coverage curves: the error rate as a function of the fraction of rows that are accepted."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from common.utils.arrays import Array
from common.utils.errors import TercetError


@dataclass(frozen=True)
class RiskCoverage:
    """A risk-coverage curve, with one point per distinct score, in descending order of score.

    Attributes:
        thresholds: Each point accepts the rows with score >= threshold, so ties are never split.
        accepted: The number of accepted rows at each point.
        errors: The number of incorrect predictions among them.
    """

    thresholds: Array
    accepted: Array
    errors: Array

    @property
    def coverage(self) -> Array:
        """The fraction of the rows that each point accepts."""
        return self.accepted / self.accepted[-1]

    @property
    def risk(self) -> Array:
        """The error rate among the accepted rows at each point."""
        return self.errors / self.accepted

    @property
    def aurc(self) -> float:
        """The area under the curve: the mean, over the rows, of the risk at the point that first accepts them."""
        return float(np.diff(self.coverage, prepend=0) @ self.risk)

    @property
    def augrc(self) -> float:
        """The area under the generalised risk, errors / all rows (Traub et al., 2024)."""
        generalized_risk = np.append(0, self.errors / self.accepted[-1])
        return float(np.diff(self.coverage, prepend=0) @ (generalized_risk[:-1] + generalized_risk[1:]) / 2)

    def find_point_index(self, coverage: float) -> int:
        """Returns the first point that accepts at least `round(coverage * row_count)` rows; ties can add more."""
        if not 0 < coverage <= 1:
            raise TercetError(f"Expected a coverage above 0 and at most 1, got {coverage}.")
        return int(np.searchsorted(self.accepted, round(coverage * int(self.accepted[-1]))))

    def error_at(self, coverage: float) -> float:
        """Returns the risk when the most confident fraction `coverage` of the rows is accepted."""
        return float(self.risk[self.find_point_index(coverage)])

    def coverage_at(self, risk: float) -> float:
        """Returns the largest coverage with at most `risk` on these rows. It is no guarantee for other rows."""
        return float(self.coverage[self.risk <= risk].max(initial=0))


def risk_coverage(scores: ArrayLike, correct: ArrayLike) -> RiskCoverage:
    """Returns the curve, which does not depend on the order of the rows.

    Args:
        scores: Shape (rows,); higher is more confident.
        correct: Shape (rows,); whether each prediction is correct.

    Raises:
        TercetError: The arrays are empty or differ in shape, a score is NaN, or `correct` is not boolean.
    """
    scores, correct = validate_scores(scores, correct)
    distinct, inverse = np.unique(scores, return_inverse=True)
    accepted = np.bincount(inverse, minlength=len(distinct))[::-1].cumsum()
    errors = np.bincount(inverse[~correct], minlength=len(distinct))[::-1].cumsum()
    return RiskCoverage(distinct[::-1], accepted, errors)


def validate_scores(scores: ArrayLike, correct: ArrayLike) -> tuple[Array, Array]:
    """Returns `scores` as a float64 vector and `correct` as a bool vector, or raises TercetError."""
    scores, correct = np.asarray(scores, np.float64), np.asarray(correct)
    if scores.ndim != 1 or scores.shape != correct.shape or not len(scores):
        raise TercetError(f"Expected scores and correct of shape (rows,), got {scores.shape} and {correct.shape}.")
    if np.isnan(scores).any():
        raise TercetError(f"Expected a number as each row's score, got NaN in row {np.isnan(scores).argmax()}.")
    if correct.dtype != bool and not np.isin(correct, (0, 1)).all():
        raise TercetError("Expected `correct` to be true or false for each row. Pass predictions == labels.")
    return scores, correct.astype(bool)
