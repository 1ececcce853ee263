"""Class names as prompts, and the selection of their weight."""

from types import SimpleNamespace

import numpy as np
import pytest

from common.methods.adaptation.class_names import format_prompt, get_class_names
from common.methods.adaptation.name_weight import predict_out_of_fold, select_name_mixture
from common.model.heads import Head

LABELS = np.arange(300) % 3


def create_logits(labels, strength, seed):
    """Returns calibrated logits: the larger `strength`, the more accurate."""
    return strength * (strength * np.eye(3)[labels] + np.random.default_rng(seed).normal(size=(len(labels), 3)))


def create_target(ridge_strength, name_strength):
    features = 10 * np.eye(3)[LABELS] + np.random.default_rng(5).normal(size=(300, 3))
    return features, create_logits(LABELS, ridge_strength, 6), create_logits(LABELS, name_strength, 7)


@pytest.mark.parametrize("name", ["back_pack", "back-pack", "BackPack", " Back  Pack"])
def test_format_prompt_joined_words_are_separated(name):
    assert format_prompt(name) == "a photo of a back pack."


@pytest.mark.parametrize(
    ("classes", "items", "expected"),
    [
        (("cat", "dog"), ["a/1.jpg", "b/2.jpg"], ("cat", "dog")),
        (("0", "1"), ["x/cat/1.jpg", "x/dog/2.jpg"], ("cat", "dog")),
        (("0", "1"), ["images/1.jpg", "images/2.jpg"], ()),
        (("0", "1"), ["0/1.jpg", "1/2.jpg"], ()),
        (("0", "1", "2"), ["cat/1.jpg", "dog/2.jpg"], ()),
    ],
)
def test_get_class_names_numbered_classes_use_distinct_directories(classes, items, expected):
    split = SimpleNamespace(table=SimpleNamespace(items=items), labels={"kind": np.arange(2)})
    assert get_class_names(Head("kind", "softmax", classes, "kind", "heads.0"), split) == expected


def test_predict_out_of_fold_random_labels_are_not_memorized():
    features = np.random.default_rng(0).normal(size=(90, 200))
    features[:, :20] += 3 * (np.arange(90) % 2)[:, None]
    labels = [np.arange(90) % 2, np.random.default_rng(1).integers(0, 2, 90)]
    logits = predict_out_of_fold(features, [np.eye(2)[values] for values in labels], seed=0)
    accuracies = [np.mean(z.argmax(axis=1) == values) for z, values in zip(logits, labels, strict=True)]
    assert accuracies[0] == 1 and accuracies[1] < 0.65


def test_select_name_mixture_weak_ridge_head_gets_large_weight():
    assert select_name_mixture(create_logits(LABELS, 0.7, 0), create_logits(LABELS, 2.5, 1), LABELS).weight >= 0.7


@pytest.mark.parametrize("name_logits", [create_logits(LABELS, 0.1, 1), create_logits((LABELS + 1) % 3, 3, 1)])
def test_select_name_mixture_wrong_names_are_unused_despite_smooth_target(name_logits):
    assert select_name_mixture(create_logits(LABELS, 2, 0), name_logits, LABELS, create_target(1, 4)).weight == 0


def test_select_name_mixture_majority_guess_is_unused():
    labels = (np.arange(300) % 10 == 0).astype(int)
    mixture = select_name_mixture(np.zeros((300, 2)), np.tile([2.0, 0], (300, 1)), labels)
    assert (mixture.weight, mixture.accuracy) == (0, 0.5)


def test_select_name_mixture_target_raises_weight_only_if_names_are_smoother():
    source = create_logits(LABELS, 6, 0), create_logits(LABELS, 3, 1), LABELS
    assert select_name_mixture(*source).weight == 0
    assert select_name_mixture(*source, create_target(4, 1)).weight == 0
    assert select_name_mixture(*source, create_target(1, 2)).weight >= 0.3
