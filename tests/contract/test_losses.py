"""Each backend's losses against the float64 reference, in value and in gradient."""

import inspect
from functools import partial

import numpy as np
import pytest
from scipy.special import softmax

from common import reference
from tests.support import (
    GRADIENT_TOLERANCE,
    assert_close,
    compute_numeric_gradient,
    compute_value_and_gradient,
    import_backend_module,
)

RNG = np.random.default_rng(0)
LOGITS = (2 * RNG.standard_normal((6, 4))).astype(np.float32)
CLASSES = np.array([0, 2, -1, 1, 2, 0], np.int32)
TAGS = RNG.integers(-1, 2, (6, 4)).astype(np.int32)
PAPER_MATRIX = np.log([[0.7, 0.2, 0.1], [0.1, 0.8, 0.1], [0.2, 0.2, 0.6], [0.5, 0.4, 0.1]]).astype(np.float32)
NORM_LOSSES = ("bnm_loss", "fast_bnm_loss", "frobenius_loss")

CASES = {
    "cross-entropy": ("cross_entropy", {}, LOGITS, CLASSES),
    "smoothed": ("cross_entropy", {"smoothing": 0.2}, LOGITS, CLASSES),
    "soft": ("soft_cross_entropy", {}, LOGITS, softmax(LOGITS[::-1], axis=1)),
    "binary": ("binary_cross_entropy", {}, LOGITS, TAGS),
    "binary at zero": ("binary_cross_entropy", {}, 0 * LOGITS, TAGS),
    "gambler": ("gambler_loss", {"reward": 2.2}, LOGITS, CLASSES),
    "entropy": ("entropy", {}, LOGITS),
    "mean entropy": ("entropy_loss", {}, LOGITS),
    "mean entropy in nats": ("entropy_loss", {"nats": True}, LOGITS),
    "divergence": ("kl_divergence", {}, LOGITS, LOGITS[::-1].copy()),
    "balance": ("balance_loss", {"unknown_fraction": 0.2}, LOGITS, 3 * LOGITS[:3, :3]),
    **{
        f"{name} {shape} {divisor}": (name, {"divisor": divisor}, (2 * RNG.standard_normal(shape)).astype(np.float32))
        for name in NORM_LOSSES
        for shape, divisor in [
            ((6, 4), "min"),
            ((3, 7), "min"),
            ((6, 4), "batch"),
            ((5, 5), "geometric"),
            ((1, 3), 2.0),
        ]
    },
}


@pytest.fixture
def losses(backend_name):
    return import_backend_module(backend_name, "losses")


@pytest.mark.parametrize("case", CASES)
def test_loss_each_case_matches_reference_value_and_gradient(backend_name, losses, case):
    name, options, logits, *rest = CASES[case]
    value, gradient = compute_value_and_gradient(backend_name, partial(getattr(losses, name), **options), logits, *rest)
    compute_expected = lambda x: getattr(reference, name)(x, *rest, **options)  # noqa: E731
    assert_close(value, compute_expected(logits))
    assert_close(gradient, compute_numeric_gradient(compute_expected, logits), GRADIENT_TOLERANCE)


@pytest.mark.parametrize("shape", [(64, 200), (200, 64)])
def test_bnm_loss_large_matrix_matches_svd(backend_name, losses, shape):
    logits = (3 * np.random.default_rng(1).standard_normal(shape)).astype(np.float32)
    value, gradient = compute_value_and_gradient(backend_name, losses.bnm_loss, logits)
    p = softmax(logits.astype(np.float64), axis=1)
    u, _, vt = np.linalg.svd(p, full_matrices=False)
    outer = -(u @ vt) / 64
    assert_close(value, reference.bnm_loss(logits))
    assert_close(gradient, p * (outer - (outer * p).sum(axis=1, keepdims=True)), GRADIENT_TOLERANCE)


def test_reference_worked_example_gives_known_values():
    assert reference.bnm_loss(PAPER_MATRIX, divisor=1) == pytest.approx(-2.317312, abs=1e-6)
    assert reference.bnm_loss(PAPER_MATRIX) == pytest.approx(-0.772437, abs=1e-6)
    assert reference.bnm_loss(PAPER_MATRIX, divisor="batch") == pytest.approx(-0.579328, abs=1e-6)
    assert reference.fast_bnm_loss(PAPER_MATRIX) == pytest.approx(-0.817134, abs=1e-6)
    assert reference.frobenius_loss(PAPER_MATRIX) == pytest.approx(-0.828654, abs=1e-6)
    assert reference.entropy_loss(PAPER_MATRIX) == pytest.approx(0.758791, abs=1e-6)


@pytest.mark.parametrize("weights", [[[1.5, 0.2, 0, 1]], [[0], [0], [1], [1], [1], [1]]], ids=["columns", "rows"])
@pytest.mark.parametrize("name", NORM_LOSSES)
def test_norm_losses_weighted_match_reference(backend_name, losses, name, weights):
    weights = np.array(weights, np.float32)
    value, gradient = compute_value_and_gradient(
        backend_name, lambda x, w: getattr(losses, name)(x, weights=w), LOGITS, weights
    )
    compute_expected = partial(getattr(reference, name), weights=weights)
    assert_close(value, compute_expected(LOGITS))
    assert_close(gradient, compute_numeric_gradient(compute_expected, LOGITS), GRADIENT_TOLERANCE)


def test_bnm_loss_column_weights_set_optimal_class_fractions():
    weights = np.sqrt([[0.8, 0.2]])
    confident_logits = [60 * np.eye(2)[(np.arange(10) >= split_index).astype(int)] for split_index in range(11)]
    assert np.argmin([reference.bnm_loss(logits) for logits in confident_logits]) == 5
    assert np.argmin([reference.bnm_loss(logits, weights=weights) for logits in confident_logits]) == 8


def test_mcc_loss_row_weights_get_no_gradient(backend_name, losses):
    certainty = 1 + np.exp(-reference.entropy(LOGITS / 2.5))

    def compute_confusion(logits):
        p = softmax(logits / 2.5, axis=1)
        correlation = p.T @ np.diag(certainty) @ p
        return 1 - np.trace(correlation / correlation.sum(axis=1)) / 4

    value, gradient = compute_value_and_gradient(backend_name, losses.mcc_loss, LOGITS)
    assert_close(value, reference.mcc_loss(LOGITS))
    assert_close(gradient, compute_numeric_gradient(compute_confusion, LOGITS), GRADIENT_TOLERANCE)


def test_balance_loss_all_rows_known_is_zero(backend_name, losses):
    logits = 20 * np.eye(3, dtype=np.float32)[:2]
    value, gradient = compute_value_and_gradient(backend_name, losses.balance_loss, logits, logits[::-1, :2].copy())
    assert value == 0 == reference.balance_loss(logits, logits[:, :2])
    assert not gradient.any()


def test_l2_normalize_extreme_magnitudes_gives_unit_rows(backend_name):
    x = np.array([[[3e-25, 4e-25]], [[0, 0]], [[-3e20, 4e20]]], np.float32)
    value, _ = compute_value_and_gradient(backend_name, import_backend_module(backend_name, "ops").l2_normalize, x)
    assert_close(value, [[0.6, 0.8], [0, 0], [-0.6, 0.8]])


DEGENERATE_LOGITS = {
    "nearly equal rows": (RNG.standard_normal(1000) + 1e-6 * RNG.standard_normal((128, 1000))),
    "equal rows": np.zeros((36, 31)),
    "a class far below": RNG.standard_normal((8, 5)) - [0, 0, 0, 60, 200],
}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("case", DEGENERATE_LOGITS)
@pytest.mark.parametrize("name", [*NORM_LOSSES, "entropy_loss", "mcc_loss"])
def test_prediction_losses_degenerate_logits_stay_finite(backend_name, losses, name, case, dtype):
    logits = DEGENERATE_LOGITS[case].astype(dtype).astype(np.float32)
    value, gradient = compute_value_and_gradient(backend_name, getattr(losses, name), logits, dtype=dtype)
    assert_close(value, getattr(reference, name)(logits), 1e-4)
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("shape", [(4, 3), (64, 64)])
def test_bnm_loss_nan_logits_returns_nan(backend_name, losses, shape):
    value, _ = compute_value_and_gradient(backend_name, losses.bnm_loss, np.full(shape, np.nan, np.float32))
    assert np.isnan(value).all()


def test_gambler_loss_confident_mistake_stays_accurate(backend_name, losses):
    logits, labels = np.array([[0, 120, 0]], np.float32), np.array([0], np.int32)
    value, gradient = compute_value_and_gradient(backend_name, partial(losses.gambler_loss, reward=2.0), logits, labels)
    assert_close(value, 120 - np.log(1.5))
    assert_close(gradient, [[-2 / 3, 1, -1 / 3]], GRADIENT_TOLERANCE)


@pytest.mark.parametrize(
    ("name", "options", "labels", "message"),
    [
        ("cross_entropy", {}, [TAGS], r"labels of shape \(6,\)"),
        ("binary_cross_entropy", {}, [TAGS[:, :1]], r"labels of shape \(6, 4\)"),
        ("gambler_loss", {"reward": 1.0}, [CLASSES], "reward above 1"),
        ("bnm_loss", {"divisor": "rows"}, [], "divisor"),
    ],
)
def test_loss_invalid_arguments_raises(backend_name, losses, name, options, labels, message):
    with pytest.raises(ValueError, match=message):
        compute_value_and_gradient(backend_name, partial(getattr(losses, name), **options), LOGITS, *labels)


def test_losses_public_signatures_match_reference(losses):
    def get_public_signatures(module):
        return {
            name: [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
            for name, function in inspect.getmembers(module, inspect.isfunction)
            if function.__module__ == module.__name__ and not name.startswith("_")
        }

    assert get_public_signatures(losses) == get_public_signatures(reference)
