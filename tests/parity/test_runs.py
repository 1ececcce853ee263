"""Whole runs: the same numbers on each backend, and a run that moves between them."""

import itertools
import json
import signal
from functools import cache

import numpy as np
import pytest

import backends
from common.model.serialization import load_model
from common.training.phase import TrainingPhase
from recipes import load
from tests.support import GRADIENT_TOLERANCE, assert_all_close, assert_close, save_smooth_model

PAIRS = [pytest.param(*pair, marks=pytest.mark.needs(*pair)) for pair in itertools.product(backends.NAMES, repeat=2)]
DISTINCT_PAIRS = [
    pytest.param(*pair, marks=pytest.mark.needs(*pair)) for pair in itertools.combinations(backends.NAMES, 2)
]


@pytest.fixture(scope="module")
def flags(digits, tmp_path_factory):
    model = save_smooth_model(tmp_path_factory.mktemp("model"))
    # Adam's usual epsilon would turn rounding noise in a near-zero gradient into a whole step.
    options = ["--model", model, "--steps", 6, "--batch-size", 8, "--optimizer.epsilon", 3e-3]
    return ["mlmt", "--data-train", digits / "tasks_val.lst", *options]


@pytest.fixture(scope="module")
def uninterrupted_runs(tercet, flags, backend_names, tmp_path_factory):
    directory = tmp_path_factory.mktemp("unbroken")
    for name in backend_names:
        tercet(*flags, "--backend", name, "--out", directory / name)
    return {name: directory / name for name in backend_names}


def interrupt_at(monkeypatch, step, signal_number=signal.SIGTERM):
    get_learning_rate = TrainingPhase.get_learning_rate

    def raise_signal_at_step(phase, current_step):
        if current_step == step - 1:
            monkeypatch.undo()
            signal.raise_signal(signal_number)
        return get_learning_rate(phase, current_step)

    monkeypatch.setattr(TrainingPhase, "get_learning_rate", raise_signal_at_step)


@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_checkpoint_other_backend_predicts_and_resumes(
    tercet, flags, uninterrupted_runs, digits, monkeypatch, tmp_path, first, second
):
    interrupt_at(monkeypatch, 3)
    stopped = tercet(*flags, "--backend", first, "--out", tmp_path, code=128 + signal.SIGTERM)
    assert "saved at step 3 of 6" in stopped.err

    images = sorted((digits / "images").iterdir())[:5]
    (checkpoint,) = tmp_path.glob("checkpoints/train/step-*")
    first_result, second_result = (load(checkpoint, name).predict(images) for name in (first, second))
    for head in ("task1", "task2", "task3"):
        assert_close(second_result[head].logits, first_result[head].logits)

    assert "resuming at step 3" in tercet("mlmt", "--resume", "--out", tmp_path, "--backend", second).err
    resumed, expected = load_model(tmp_path).weights, load_model(uninterrupted_runs[first]).weights
    if first == second:
        for name in expected:
            np.testing.assert_array_equal(resumed[name], expected[name], name)
    assert_all_close(resumed, expected, GRADIENT_TOLERANCE)


@pytest.mark.parametrize(("first", "second"), DISTINCT_PAIRS)
def test_training_smooth_model_backends_agree(uninterrupted_runs, first, second):
    first_result, second_result = (load_model(uninterrupted_runs[name]) for name in (first, second))
    assert first_result.heads == second_result.heads
    assert_all_close(first_result.weights, second_result.weights, GRADIENT_TOLERANCE)


@pytest.fixture(scope="module")
def train_with_defaults(tercet, digits, tmp_path_factory):
    """Trains the built-in convnet (ReLU, max pooling) with the default optimizer, schedule and augmentation."""

    @cache
    def train(backend_name, seed=0):
        output_directory = tmp_path_factory.mktemp("defaults")
        # The default precision depends on the CPU and the backend.
        flags = ["--model", "convnet", "--steps", 20, "--precision", "fp32", "--seed", seed, "--backend", backend_name]
        tercet("mlmt", "--data-train", digits / "tasks_train.lst", *flags, "--out", output_directory)
        predictions = load(output_directory, backend_name, precision="fp32").predict(digits / "tasks_val.lst")
        losses = [json.loads(line)["loss"] for line in (output_directory / "metrics.jsonl").read_text().splitlines()]
        return np.hstack([head.probabilities for head in predictions.values()]), losses

    return train


@pytest.mark.parametrize(("first", "second"), DISTINCT_PAIRS)
def test_training_default_settings_backends_differ_less_than_seeds(train_with_defaults, first, second):
    # At Adam's default epsilon, and at the kinks of ReLU and max pooling, a rounding error changes a whole update.
    # Single weights therefore diverge, so this compares predictions, relative to the effect of another seed.
    expected, expected_losses = train_with_defaults(first)
    actual, losses = train_with_defaults(second)
    reseeded, _ = train_with_defaults(first, seed=1)
    assert np.abs(actual - expected).mean() < 0.2 * np.abs(reseeded - expected).mean()
    assert_close(losses, expected_losses, 0.01)
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.needs("mxnet")
def test_training_imageiter_loader_gives_identical_weights(tercet, flags, uninterrupted_runs, tmp_path):
    tercet(*flags, "--backend", "mxnet", "--loader", "imageiter", "--out", tmp_path)
    assert_all_close(load_model(tmp_path).weights, load_model(uninterrupted_runs["mxnet"]).weights, tolerance=0)
