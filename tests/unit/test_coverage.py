"""The risk-coverage curve and the confidence scores, against hand-computed values."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax

from common.certification.score_selection import ScoreSelection, select_score
from common.metrics import risk_coverage
from common.metrics.confidence import compute_head_score, compute_row_score, get_score_names
from common.model.heads import Head
from common.utils.errors import TercetError

ABSTAINING_HEAD = Head("h", "softmax", ("a", "b", "c"), "h", "out", reward=2.0)


def test_risk_coverage_distinct_scores_matches_hand_computed_values():
    curve = risk_coverage([0.6, 0.9, 0.7, 0.8], [False, True, True, False])
    assert curve.coverage.tolist() == [0.25, 0.5, 0.75, 1]
    assert curve.risk == pytest.approx([0, 1 / 2, 1 / 3, 1 / 2])
    assert curve.aurc == pytest.approx((0 + 1 / 2 + 1 / 3 + 1 / 2) / 4)
    assert curve.augrc == pytest.approx((0 + 1 / 8 + 1 / 4 + 3 / 8) / 4)
    assert [curve.error_at(c) for c in (0.01, 0.5, 0.7, 1)] == pytest.approx([0, 1 / 2, 1 / 3, 1 / 2])
    assert [curve.coverage_at(r) for r in (0, 0.4, 0.5)] == [0.25, 0.75, 1]


def test_risk_coverage_tied_scores_accepts_whole_tie():
    curve = risk_coverage([1, 1, 1, 0], [1, 1, 0, 0])
    assert curve.coverage[curve.find_point_index(0.25)] == 0.75
    assert curve.error_at(0.25) == pytest.approx(1 / 3)
    assert curve.coverage_at(0.3) == 0
    all_tied = risk_coverage(np.zeros(10), np.arange(10) > 1)
    assert (all_tied.aurc, all_tied.augrc) == pytest.approx((0.2, 0.1))


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()), min_size=1, max_size=40))
def test_risk_coverage_any_row_order_matches_definition(rows):
    scores, correct = map(np.array, zip(*rows, strict=True))
    for curve in (risk_coverage(scores, correct), risk_coverage(scores[::-1], correct[::-1])):
        assert curve.thresholds.tolist() == sorted(set(scores), reverse=True)
        assert curve.risk == pytest.approx([1 - correct[scores >= t].mean() for t in curve.thresholds])
        assert curve.aurc == pytest.approx(np.mean([1 - correct[scores >= s].mean() for s in scores]))


@pytest.mark.parametrize(("scores", "correct"), [([], []), ([1, 2], [True]), ([np.nan], [True]), ([1, 2], [0, 7])])
def test_risk_coverage_invalid_input_raises(scores, correct):
    with pytest.raises(TercetError, match="Expected"):
        risk_coverage(scores, correct)


def test_confidence_scores_random_logits_match_formulas():
    logits = np.random.default_rng(0).normal(0, 2, (20, 4)).astype(np.float32)
    probabilities, class_logits = softmax(logits.astype(float), axis=1), np.sort(logits[:, :3].astype(float))
    scores = {
        name: compute_head_score(ABSTAINING_HEAD, {"out": logits}, name) for name in get_score_names(ABSTAINING_HEAD)
    }
    error_probability = 1 - probabilities[:, :3].max(axis=1) - probabilities[:, 3] / 2
    assert expit(scores["softmax"]) == pytest.approx(softmax(class_logits, axis=1)[:, -1])
    assert expit(scores["reservation"]) == pytest.approx(1 - probabilities[:, 3])
    assert scores["payoff"] == pytest.approx(-np.log(error_probability))
    assert scores["margin"] == pytest.approx(class_logits[:, 2] - class_logits[:, 1])
    assert scores["max_logit"] == pytest.approx(
        (class_logits[:, 2] - class_logits.mean(1)) / class_logits.std(1) / 3**0.5
    )
    sigmoid_head = Head("tag", "sigmoid", ("0", "1"), "tag", "tags", offset=1)
    row_score = compute_row_score([ABSTAINING_HEAD, sigmoid_head], {"out": logits, "tags": logits})
    assert np.exp(-row_score) == pytest.approx(error_probability + expit(-np.abs(logits[:, 1])), rel=1e-5)


@pytest.mark.parametrize("name", ["softmax", "reservation", "payoff", "margin"])
def test_head_score_large_logits_stays_distinct(name):
    lower, higher = compute_head_score(
        ABSTAINING_HEAD, {"out": np.array([[120, 0, 0, 0], [121, 0, 0, 0]], np.float32)}, name
    )
    assert lower < higher < np.inf


def test_select_score_validation_errors_picks_informative_score():
    is_error = np.arange(40) % 4 == 0
    labels = {"h": is_error.astype(int)}
    informative_abstention = np.stack([3.0 + is_error, 0 * is_error, 0 * is_error, 5.0 * is_error], axis=1)
    informative_classes = np.stack([3.0 - is_error, 0 * is_error, 0 * is_error, -5.0 * is_error], axis=1)
    assert select_score(ABSTAINING_HEAD, {"out": informative_abstention}, labels).score == "reservation"
    assert select_score(ABSTAINING_HEAD, {"out": informative_classes}, labels).score == "softmax"
    assert select_score(ABSTAINING_HEAD, {"out": informative_classes}, labels, "margin").score == "margin"


def test_get_threshold_any_coverage_returns_validation_score():
    selection = ScoreSelection("softmax", np.arange(10.0)[::-1])
    assert [selection.get_threshold(c) for c in (0.001, 0.3, 1)] == [9, 7, -np.inf]
