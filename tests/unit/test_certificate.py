"""The certified threshold: its guarantee, its statistical power and edge cases."""

import numpy as np
import pytest
from scipy.stats import binom

from benchmarks.abstention_simulation import simulate_calibration
from common.metrics import certify_threshold
from common.utils.errors import TercetError


def sample_predictions(row_count, seed=0):
    """Returns scores and correctness, with more errors at lower scores. The true risk at coverage c is c⁴ / 10."""
    rng = np.random.default_rng(seed)
    scores = rng.random(row_count)
    return scores, rng.random(row_count) >= 0.5 * (1 - scores) ** 4


@pytest.mark.parametrize(("row_count", "confidence"), [(100, 0.95), (1000, 0.8)])
def test_certify_threshold_repeated_trials_violation_rate_within_confidence(row_count, confidence):
    trial_count = 400
    outcomes = list(simulate_calibration(trial_count, row_count, 0.05, confidence))
    assert (
        max(outcome.violation_rate for outcome in outcomes)
        <= binom.ppf(0.99, trial_count, 1 - confidence) / trial_count
    )
    assert max(outcome.plain_violation_rate for outcome in outcomes) > 0.4  # the simulation does detect an invalid rule
    assert max(outcome.coverage for outcome in outcomes) > 0.05


def test_certify_threshold_large_sample_approaches_optimal_coverage():
    optimal_coverage = 0.2**0.25
    for row_count, min_fraction in ((2000, 0.7), (200_000, 0.97)):
        assert (
            min_fraction * optimal_coverage
            < 1 - certify_threshold(*sample_predictions(row_count), 0.02).threshold
            < optimal_coverage
        )


@pytest.mark.parametrize("risk", [1e-6, 0.01, 0.3, 0.999])
@pytest.mark.parametrize("confidence", [0.01, 0.95, 0.999999])
def test_certify_threshold_any_target_and_size_is_consistent(risk, confidence):
    for row_count in (1, 2, 30, 700):
        scores, correct = sample_predictions(row_count)
        result = certify_threshold(scores, correct, risk, confidence)
        assert result.accepts(scores).sum() == result.accepted
        assert not result.certified or binom.cdf(result.errors, result.accepted, risk) <= 1 - confidence


def test_certify_threshold_confident_errors_still_accepts_all():
    scores, correct = -np.arange(3000.0), np.arange(3000) >= 30
    assert certify_threshold(scores, correct, 0.05).accepted == 3000


def test_certify_threshold_five_percent_risk_needs_59_correct_rows():
    certified = certify_threshold(np.arange(59), np.ones(59, bool), 0.05)
    assert certified.accepts([-1e9]).all()
    assert certified.bound == pytest.approx(1 - 0.05 ** (1 / 59))
    uncertified = certify_threshold(np.arange(40), np.ones(40, bool), 0.05)
    assert not uncertified.accepts([1e9]).any()
    assert 19 <= uncertified.more_labels <= 23
    assert certify_threshold([], [], 0.05).more_labels == 59


def test_certify_threshold_too_few_rows_estimates_extra_labels():
    def certify_uniform_errors(row_count):
        return certify_threshold(-np.arange(row_count), np.arange(row_count) % 40 != 5, 0.05)

    estimated_rows = 200 + certify_uniform_errors(200).more_labels
    assert certify_uniform_errors(round(1.2 * estimated_rows)).certified
    assert not certify_uniform_errors(round(0.7 * estimated_rows)).certified
    assert certify_threshold(np.arange(500), np.arange(500) % 5 > 0, 0.05).more_labels is None


def test_certify_threshold_tied_scores_is_order_invariant():
    scores, correct = sample_predictions(3000)
    scores, order = scores.round(1), np.random.default_rng(1).permutation(3000)
    result = certify_threshold(scores, correct, 0.03, tolerance=1e-4)
    assert result == certify_threshold(scores[order], correct[order], 0.03, tolerance=1e-4)
    accepted = result.accepts(scores)
    assert (accepted.sum(), (accepted & ~correct).sum()) == (result.accepted, result.errors)
    assert 0 < result.accepted < 3000
    assert (result.accepts(scores + 1e-5) == accepted).all()


def test_certify_threshold_masked_rows_still_counts_errors():
    correct = np.arange(1000) >= 100
    result = certify_threshold(np.zeros(1000), correct, 0.3, sample_mask=np.arange(1000) >= 500)
    assert (result.rows, result.errors) == (600, 100)


@pytest.mark.parametrize(("risk", "confidence"), [(0, 0.95), (5, 0.95), (np.nan, 0.95), (0.05, 95), (0.05, 1)])
def test_certify_threshold_target_out_of_range_raises(risk, confidence):
    with pytest.raises(TercetError, match="between 0 and 1"):
        certify_threshold([1.0], [True], risk, confidence)
