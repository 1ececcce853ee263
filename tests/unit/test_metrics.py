import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics as sk

from common.metrics.classification import compute_head_metrics, compute_metrics
from common.model.heads import Head

SOFTMAX_HEAD = Head("kind", "softmax", tuple("abcd"), "kind", "kind")
SIGMOID_HEADS = [Head(name, "sigmoid", ("0", "1"), name, "tags", offset) for offset, name in enumerate(["red", "big"])]


def test_head_metrics_softmax_head_match_scikit_learn():
    rng = np.random.default_rng(0)
    logits, labels = rng.standard_normal((20, 4))[rng.integers(0, 20, 200)], rng.integers(-1, 3, 200)
    metrics = compute_head_metrics(SOFTMAX_HEAD, logits, labels)
    p, y = softmax(logits, axis=1)[labels >= 0], labels[labels >= 0]
    assert metrics["count"] == len(y)
    assert metrics["accuracy"] == pytest.approx(sk.accuracy_score(y, p.argmax(1)))
    assert metrics["f1"] == pytest.approx(sk.f1_score(y, p.argmax(1), labels=[0, 1, 2], average="macro"))
    assert metrics["average_precision"] == pytest.approx(
        np.mean([sk.average_precision_score(y == c, p[:, c]) for c in range(3)])
    )
    recalls = sk.recall_score(y, p.argmax(1), labels=[0, 1, 2], average=None)
    assert [metrics["classes"][name]["recall"] for name in "abc"] == pytest.approx(recalls)
    assert metrics["mean_class_accuracy"] == pytest.approx(recalls.mean())
    assert metrics["classes"]["d"]["recall"] is None


def test_metrics_sigmoid_heads_match_hand_computed_values():
    outputs = {"tags": np.array([[2, 1], [-1, 3], [1, -2], [0, 5], [9, 9]], np.float32)}
    labels = {"red": np.array([1, 1, 1, 0, -1]), "big": np.array([1, 1, -1, 0, -1])}
    red, big = compute_metrics(SIGMOID_HEADS, outputs, labels).values()
    assert (red["count"], red["accuracy"], red["f1"]) == (4, 0.75, 0.8)
    assert red["average_precision"] == pytest.approx((1 + 1 + 3 / 4) / 3)
    assert (big["count"], big["exact_match"]) == (3, 0.5)


def test_metrics_unlabelled_head_are_none():
    metrics = compute_metrics([SOFTMAX_HEAD], {"kind": np.zeros((2, 4))}, {"kind": np.array([-1, -1])})["kind"]
    assert (metrics["count"], metrics["accuracy"], metrics["f1"], metrics["exact_match"]) == (0, None, None, None)
