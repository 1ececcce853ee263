"""The rules that combine teachers, and the choice of labelled rows."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from common.data.splitting import sample_stratified
from common.methods.merging import propagation
from common.methods.merging.combine import (
    average_by_trust,
    average_teachers,
    compute_trust,
    find_teacher_groups,
    unify_probabilities,
)
from common.methods.merging.propagation import propagate_labels
from common.methods.merging.similarity_features import compute_segment_means

SEEDS = st.integers(0, 10**6)


def make_class_mask(*class_lists):
    return np.array([np.isin(np.arange(max(map(max, class_lists)) + 1), classes) for classes in class_lists])


def make_probabilities(logits, class_mask):
    """Returns the teachers' probabilities, from logits of shape rows × teachers (or 1) × classes."""
    return softmax(np.where(class_mask, logits, -np.inf), axis=2)


@pytest.mark.parametrize(
    ("trust", "first", "second", "expected"),
    [
        ((0.27, 0.73), [0, 0, 0.99, 0, 0, 0], [0, 0, 0, 0, 0.99, 0], [0, 0, 0.267, 0, 0.723, 0]),
        ((0.5, 0.5), [0, 0, 0, 0.99, 0, 0], [0, 0, 0, 0.99, 0, 0], [0, 0, 0, 0.99, 0, 0]),
        ((0.72, 0.28), [0.99, 0, 0, 0, 0, 0], [0, 0, 0.63, 0.02, 0, 0.34], [0.713, 0, 0.176, 0.006, 0, 0.095]),
    ],
)
def test_average_by_trust_original_case_studies_match(trust, first, second, expected):
    assert average_by_trust(np.array([[first, second]]), np.array([trust]))[0] == pytest.approx(expected, abs=5e-4)


def test_compute_trust_case_study_logits_match():
    trust = compute_trust(np.array([[-20.0, 20], [20, 20], [20, -2.8]]))
    assert trust.round(2).tolist() == [[0.27, 0.73], [0.5, 0.5], [0.72, 0.28]]


@given(SEEDS, st.sampled_from([0.1, 1, 3]))
def test_unify_probabilities_consistent_teacher_chain_recovers_distribution(seed, sharpness):
    class_mask = make_class_mask([0, 1, 2], [2, 3], [3, 4, 5], [5, 6, 7], [4, 7, 8])
    logits = np.random.default_rng(seed).normal(size=(6, 1, 9)) * sharpness
    np.testing.assert_allclose(
        unify_probabilities(make_probabilities(logits, class_mask), class_mask),
        softmax(logits[:, 0], axis=1),
        rtol=1e-4,
    )


@pytest.mark.parametrize("seed", range(3))
def test_unify_probabilities_disagreeing_teachers_minimizes_paper_loss(seed):
    class_mask = make_class_mask([0, 1, 2, 3], [2, 3, 4], [0, 3, 4, 5])
    probabilities = make_probabilities(np.random.default_rng(seed).normal(size=(1, 3, 6)) * 2, class_mask)

    def compute_loss(logits):
        return -sum(p[mask] @ log_softmax(logits[mask]) for p, mask in zip(probabilities[0], class_mask, strict=True))

    expected = softmax(minimize(compute_loss, np.zeros(6), tol=1e-9).x)
    assert unify_probabilities(probabilities, class_mask)[0] == pytest.approx(expected, abs=1e-4)


def test_unify_probabilities_contradicted_shared_class_gets_no_mass():
    probabilities = np.array([[[0, 0, 1, 0, 0, 0], [0, 0, 0, 0, 1, 0]]], float)
    assert unify_probabilities(probabilities, make_class_mask([0, 1, 2, 3], [2, 3, 4, 5]))[0] == pytest.approx(
        [0, 0, 0, 0, 1, 0], abs=1e-6
    )


@given(SEEDS, st.integers(1, 6), st.sampled_from([1, 30, 1000]))
def test_merge_rules_random_teachers_return_distributions(seed, teacher_count, sharpness):
    rng = np.random.default_rng(seed)
    class_mask = np.array([rng.permutation(8) < rng.integers(2, 5) for _ in range(teacher_count)])
    class_mask = class_mask[:, class_mask.any(axis=0)]
    row_count = rng.integers(1, 15)
    probabilities = make_probabilities(rng.normal(size=(row_count, *class_mask.shape)) * sharpness, class_mask)
    labels, features = rng.integers(-1, 1, row_count), rng.integers(0, 2, (row_count, 1))
    for merged in (
        average_teachers(probabilities),
        unify_probabilities(probabilities, class_mask),
        propagate_labels(probabilities, class_mask, labels, features, 0),
    ):
        assert (merged >= 0).all()
        assert merged.sum(axis=1) == pytest.approx(1)


def test_unify_probabilities_disconnected_groups_get_equal_mass():
    class_mask = make_class_mask([0, 1], [2, 3], [1, 4])
    assert find_teacher_groups(class_mask).tolist() == [0, 1, 0]
    merged = unify_probabilities(
        make_probabilities(np.random.default_rng(0).normal(size=(4, 3, 5)), class_mask), class_mask
    )
    assert merged[:, 2:4].sum(axis=1) == pytest.approx(0.5)


def make_clusters(sizes, class_mask):
    """Each teacher is correct on its own classes, and equally confident of a fixed wrong class on each other class."""
    rng = np.random.default_rng(0)
    true_labels = np.repeat(np.arange(len(sizes)), sizes)
    predictions = [
        [c if mask[c] else np.flatnonzero(mask)[(c + 1) % mask.sum()] for mask in class_mask] for c in range(len(sizes))
    ]
    logits = (
        5 * np.eye(len(sizes))[np.array(predictions)[true_labels]]
        + rng.normal(size=(len(true_labels), *class_mask.shape)) / 2
    )
    return (
        true_labels,
        make_probabilities(logits, class_mask),
        6 * np.eye(len(sizes))[true_labels] + rng.normal(size=(len(true_labels), len(sizes))),
    )


@pytest.mark.parametrize("sizes", [(50, 50, 50, 50), (200, 20, 30, 60)])
@pytest.mark.parametrize("candidates", [10_000, 150])
def test_propagate_labels_disjoint_teachers_needs_one_label_per_class(monkeypatch, sizes, candidates):
    monkeypatch.setattr(propagation, "_MAX_CANDIDATES", candidates)
    class_mask = make_class_mask([0, 1], [2, 3])
    true_labels, probabilities, features = make_clusters(sizes, class_mask)
    labels = np.where(np.diff(true_labels, append=-1), true_labels, -1)
    assert (unify_probabilities(probabilities, class_mask).argmax(axis=1) == true_labels).mean() < 0.6
    assert (
        propagate_labels(probabilities, class_mask, labels, features, 0).argmax(axis=1) == true_labels
    ).mean() > 0.97


@pytest.mark.parametrize("sizes", [(50, 50, 50, 50), (300, 4, 30, 0)])
def test_propagate_labels_without_labels_keeps_teacher_consensus(sizes):
    class_mask = make_class_mask([0, 1, 2], [1, 2, 3])
    true_labels, probabilities, features = make_clusters(sizes, class_mask)
    assert (
        propagate_labels(probabilities, class_mask, np.full(len(true_labels), -1), features, 0).argmax(axis=1)
        == true_labels
    ).all()


def test_propagate_labels_conflicting_label_overrides_teachers():
    class_mask = make_class_mask([0, 1, 2], [1, 2, 3])
    true_labels, probabilities, features = make_clusters((20, 20, 20, 20), class_mask)
    labels = np.where(np.arange(80) == 0, 3, -1)
    assert propagate_labels(probabilities, class_mask, labels, features, 0).argmax(axis=1).tolist() == [
        3,
        *true_labels[1:],
    ]


def test_compute_segment_means_padded_or_stretched_series_match():
    series = np.full((3, 48, 1), np.nan, np.float32)
    series[0, :12, 0], series[1, :, 0], series[2, :1] = np.arange(12), np.arange(12).repeat(4), 3
    means = compute_segment_means(series)
    assert means[0] == pytest.approx(means[1])
    assert means[2] == pytest.approx(means[0, 3])


@given(SEEDS, st.integers(0, 130))
def test_sample_stratified_any_count_preserves_count_and_proportions(seed, count):
    labels = np.repeat([0, 1, 2, -1], [80, 20, 2, 9])
    is_selected = sample_stratified(labels, count, np.random.default_rng(seed))
    assert is_selected.sum() == min(count, 102)
    assert len(set(labels[is_selected]) - {-1}) == min(count, 3)
    assert (
        abs(np.bincount(labels[is_selected], minlength=3) - is_selected.sum() * np.array([80, 20, 2]) / 102) < 2
    ).all()
