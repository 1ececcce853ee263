"""Simulated calibration sets whose true risk is known exactly, to test the certificate's guarantee."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from common.metrics import certify_threshold, risk_coverage
from common.utils.arrays import Array, create_rng

_SCORE_LEVEL_COUNT = 20_000


@dataclass(frozen=True)
class SimulationResult:
    """The results for one error model.

    A violation rate is the fraction of calibration sets whose threshold has a true risk above the target: first for
    the certified threshold, then for the plain one. `coverage` is the mean true coverage of the certified thresholds.
    """

    name: str
    violation_rate: float
    plain_violation_rate: float
    coverage: float


def create_error_models(risk: float) -> dict[str, Array]:
    """Returns each model's error probability per score level, for equally likely levels in descending confidence.

    The names are seed keys: changing one changes the simulated data.
    """
    rank = (np.arange(_SCORE_LEVEL_COUNT) + 0.5) / _SCORE_LEVEL_COUNT
    return {
        "rising": 10 * risk * rank**4,
        "just above the risk everywhere": np.full(_SCORE_LEVEL_COUNT, 1.001 * risk),
        "crossing the risk slowly": risk * (0.5 + 2 * rank),
        "surest rows wrong": np.where(rank < 0.03, 6 * risk, 6 * risk * rank**3),
        "waves": risk * (0.9 + 0.9 * np.sin(25 * rank) + rank**2),
        "five tied scores": risk * np.array([0.1, 0.4, 2.6, 1.0, 6.0]),
        "ties, not monotone": risk * np.array([2.1, 0.0, 1.0, 0.0, 0.1, 3.0, 0.9, 5.0]),
        "one score, just above the risk": np.array([1.001 * risk]),
    }


def simulate_calibration(
    trial_count: int, row_count: int, risk: float, confidence: float = 0.95
) -> Iterator[SimulationResult]:
    """Yields one result per error model, from `trial_count` calibration sets of `row_count` rows.

    The empirical ("plain") threshold is the lowest one whose error on the calibration rows is at most `risk`.
    """
    for name, error_rates in create_error_models(risk).items():
        rng, scores = create_rng(0, name, row_count), -np.arange(len(error_rates), dtype=float)
        # Indexed by the number of accepted score levels.
        true_risk = np.append(0, error_rates.cumsum() / np.arange(1, len(error_rates) + 1))
        certified_counts, plain_counts = [], []
        for _ in range(trial_count):
            indices = rng.integers(len(error_rates), size=row_count)
            is_correct = rng.random(row_count) >= error_rates[indices]
            certified_counts.append(
                certify_threshold(scores[indices], is_correct, risk, confidence).accepts(scores).sum()
            )
            curve = risk_coverage(scores[indices], is_correct)
            plain_counts.append((scores >= curve.thresholds[curve.risk <= risk].min(initial=np.inf)).sum())
        violation_rates = (float(np.mean(true_risk[counts] > risk)) for counts in (certified_counts, plain_counts))
        yield SimulationResult(
            name, next(violation_rates), next(violation_rates), float(np.mean(certified_counts)) / len(error_rates)
        )
