"""Closed-form heads against brute-force ridge regression, and their calibration."""

import numpy as np
import pytest
from scipy.special import softmax

from common.embeddings import linear_heads
from common.embeddings.linear_heads import fit_linear_heads, standardize_in_place


def create_blobs(row_count, dimension_count, seed=0, frequencies=(1 / 3,) * 3, separation=1.5):
    rng = np.random.default_rng(seed)
    labels = rng.choice(len(frequencies), row_count, p=frequencies)
    features = rng.standard_normal((row_count, dimension_count)) + separation * np.eye(dimension_count)[labels] + 3
    return features.astype(np.float32), np.eye(len(frequencies))[labels]


def solve_ridge(x, y, penalty):
    centered = x - x.mean(axis=0, dtype=np.float64)
    weight = np.linalg.solve(centered.T @ centered + penalty * np.eye(x.shape[1]), centered.T @ y)
    return weight, y.mean(axis=0) - x.mean(axis=0) @ weight


def compute_leave_one_out_residuals(x, y, penalty):
    fits = [solve_ridge(np.delete(x, row, 0), np.delete(y, row, 0), penalty) for row in range(len(x))]
    return y - np.array([row @ weight + bias for row, (weight, bias) in zip(x, fits, strict=True)])


def test_select_penalties_residuals_match_refitting():
    x, y = create_blobs(25, 40)
    (penalty,), _, residuals = linear_heads._select_penalties(x - x.mean(axis=0), y - y.mean(axis=0), [slice(0, 3)])
    np.testing.assert_allclose(residuals, compute_leave_one_out_residuals(x, y, penalty), atol=2e-3)


@pytest.mark.parametrize("solve", [linear_heads._solve_dual, linear_heads._solve_primal])
def test_solvers_chunked_rows_match_refitting(monkeypatch, solve):
    monkeypatch.setattr(linear_heads, "_CHUNK_ELEMENTS", 70)
    (x, y), sample = create_blobs(30, 10), np.array([1, 7, 29])
    weight, residuals = solve(x, np.arange(30), x.mean(axis=0), y - y.mean(axis=0), 2.0, sample)
    np.testing.assert_allclose(weight, solve_ridge(x, y, 2.0)[0].T, atol=1e-4)
    np.testing.assert_allclose(residuals, compute_leave_one_out_residuals(x, y, 2.0)[sample], atol=1e-3)


@pytest.mark.parametrize(("row_count", "dimension_count"), [(300, 400), (500, 600), (900, 20)])
def test_fit_linear_heads_new_rows_are_calibrated(monkeypatch, row_count, dimension_count):
    monkeypatch.setattr(linear_heads, "_MAX_LEAVE_ONE_OUT_ROWS", 400)
    x, y = create_blobs(row_count, dimension_count, separation=2.5)
    (head,), (new_x, new_y) = fit_linear_heads(x, [y]), create_blobs(3000, dimension_count, 1, separation=2.5)
    probabilities = softmax(new_x @ head.weight.T + head.bias, axis=1)
    accuracy = np.mean(probabilities.argmax(axis=1) == new_y.argmax(axis=1))
    assert accuracy > 0.8
    assert probabilities.max(axis=1).mean() == pytest.approx(accuracy, abs=0.04)
    assert head.accuracy == pytest.approx(accuracy, abs=0.04)


def test_fit_linear_heads_uninformative_features_predict_class_frequencies():
    x, y = create_blobs(300, 50, frequencies=(0.85, 0.15), separation=0)
    (head,) = fit_linear_heads(x, [y])
    assert softmax(x @ head.weight.T + head.bias, axis=1).mean(axis=0) == pytest.approx(y.mean(axis=0), abs=0.03)


@pytest.mark.parametrize("class_counts", [(1, 1, 1), (2, 1), (2, 1, 1, 1, 1), (2, 2, 1, 1, 1, 1)])
def test_fit_linear_heads_single_row_classes_are_predicted(class_counts):
    class_count = len(class_counts)
    x, y = create_blobs(300, 100, frequencies=(1 / class_count,) * class_count, separation=12)
    rows = np.concatenate([np.flatnonzero(y[:, label])[:count] for label, count in enumerate(class_counts)])
    (head,) = fit_linear_heads(x[rows], [y[rows]])
    assert np.mean((x @ head.weight.T + head.bias).argmax(axis=1) == y.argmax(axis=1)) > 0.95


def test_fit_linear_heads_single_row_classes_with_uninformative_features_are_not_overconfident():
    x, _ = create_blobs(300, 100, separation=0)
    (head,) = fit_linear_heads(x[:12], [np.eye(8)[np.arange(12) % 8]])
    assert softmax(x @ head.weight.T + head.bias, axis=1).max(axis=1).mean() < 0.2


def test_fit_linear_heads_missing_labels_are_ignored():
    x, y = create_blobs(60, 10)
    _, partial, empty = fit_linear_heads(x, [y, y * (np.arange(60) < 40)[:, None], 0 * y])
    np.testing.assert_allclose(partial.weight, fit_linear_heads(x[:40], [y[:40]])[0].weight, atol=1e-5)
    assert empty is None


def test_fit_linear_heads_soft_targets_are_reproduced():
    x, _ = create_blobs(300, 5)
    targets = softmax(0.5 * x[:, :3], axis=1)
    (head,) = fit_linear_heads(x, [targets])
    assert np.abs(softmax(x @ head.weight.T + head.bias, axis=1) - targets).mean() < 0.01


@pytest.mark.parametrize("row_count", [1, 2, 5])
def test_fit_linear_heads_constant_features_give_finite_weights(row_count):
    x = np.ones((row_count, 4), np.float32)
    standardize_in_place(x)
    (head,) = fit_linear_heads(x, [np.eye(3)[np.arange(row_count) % 2]])
    assert not head.weight.any()
    assert np.isfinite(head.bias).all()


def test_standardize_in_place_rows_get_unit_norm():
    x, _ = create_blobs(50, 8)
    original = x.copy()
    mean, std = standardize_in_place(x)
    np.testing.assert_allclose(x, (original - mean) / std)
    assert np.square(x).sum(axis=1).mean() == pytest.approx(1, abs=0.01)
