"""The default series model, through the commands."""

import json
import sys

import numpy as np
import pytest
import yaml

from common.methods.merging.combine import equalize_temperatures, unify_probabilities
from common.model.serialization import load_run_model
from common.networks import rocket
from common.report.majority_baseline import _compare_with_majority
from common.training import closed_form
from recipes import load
from tests.support import assert_close


@pytest.fixture(scope="module", autouse=True)
def narrow_rocket():
    """Few groups trace and export in a fraction of the time."""
    branches = {
        "series": rocket._Branch(2, 48, level_count=8, threshold_count=2),
        "argmax": rocket._Branch(1, 16, difference=True, statistic="argmax"),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(rocket.ROCKET_ARCHITECTURES, "rocket", branches)
        yield


def create_waves(row_count, seed, noise=0.2):
    """Returns two-channel sines of 30 to 50 steps with a random phase, and their class, which sets the frequency."""
    rng, labels = np.random.default_rng(seed), np.arange(row_count) % 4
    angles = 0.2 * 1.8 ** labels[:, None, None] * np.arange(50)[:, None] + rng.uniform(0, 7, (row_count, 1, 2))
    x = np.sin(angles) + noise * rng.standard_normal(angles.shape)
    x[np.arange(50) >= rng.integers(30, 51, (row_count, 1))] = np.nan
    return x.astype(np.float32), labels


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("waves")
    for seed, (name, row_count) in enumerate({"train": 60, "test": 80}.items()):
        x, labels = create_waves(row_count, seed)
        np.savez(directory / f"{name}.npz", x=x, y=labels)
    np.savez(directory / "unlabelled.npz", x=create_waves(60, 2, noise=0.4)[0])
    return directory


@pytest.fixture(scope="module")
def run_recipe(tercet, data, backend_names, tmp_path_factory):
    """Returns a function that trains, and returns the run directory, its test accuracy and its log."""

    def run(recipe, *flags, backend=backend_names[0], train=data / "train.npz"):
        out = tmp_path_factory.mktemp(recipe)
        files = ("--data-train", train, "--data-test", data / "test.npz", "--out", out)
        log = tercet(recipe, *files, "--backend", backend, *flags).err
        (metrics,) = json.loads((out / "metrics.json").read_bytes())["test"].values()
        return out, metrics["accuracy"], log

    return run


@pytest.fixture(scope="module")
def default_run(run_recipe):
    return run_recipe("slst")


def test_slst_series_fit_in_closed_form_on_all_rows(default_run):
    directory, accuracy, log = default_run
    config = yaml.safe_load((directory / "config.yaml").read_text())
    assert (config["model"], config["epochs"], config["lr"], accuracy) == ("rocket", None, None, 1)
    assert "Rows: 60 train, 80 test" in log
    assert "most frequent class" not in log
    assert len(load_run_model(directory).seen_digests) == 60
    assert "Closed form" in (directory / "report.html").read_text(encoding="utf-8")


def test_slst_series_every_backend_fits_the_same_model(run_recipe, default_run, backend_name, monkeypatch):
    monkeypatch.setattr(closed_form, "_MAX_RESIDENT_ELEMENTS", 15_000)  # two chunks, in a temporary file
    expected, actual = (
        load_run_model(run[0]).weights for run in (default_run, run_recipe("slst", backend=backend_name))
    )
    for name in expected:
        assert_close(actual[name], expected[name], 1e-4, name)


def test_gamblers_series_train_from_the_closed_form(run_recipe, backend_name):
    directory, accuracy, log = run_recipe("gamblers", "--steps", 3, backend=backend_name)
    assert accuracy == 1
    assert log.index("leave-one-out") < log.index("train: epoch")
    assert load_run_model(directory).weights["heads.0.weight"][-1].any()  # the abstention logit starts at zero


def test_slst_series_resume_keeps_the_closed_form(tercet, data, default_run, backend_names, tmp_path, monkeypatch):
    flags = ("--data-train", data / "train.npz", "--data-test", data / "test.npz", "--backend", backend_names[0])
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("common.pipeline.run._select_scored_splits", lambda *_: sys.exit(1))
        tercet("slst", *flags, "--out", tmp_path)
    assert "leave-one-out" not in tercet("slst", "--resume", "--out", tmp_path).err
    assert (tmp_path / "model.safetensors").read_bytes() == (default_run[0] / "model.safetensors").read_bytes()


@pytest.mark.parametrize("flags", [("--adapt.method", "refit"), ("--adapt.method", "bnm")])
def test_bnm_series_adapt_on_frozen_features(run_recipe, data, flags):
    assert run_recipe("bnm", "--data-target", data / "unlabelled.npz", "--steps", 3, *flags)[1] >= 0.97


def test_ska_series_student_learns_without_labels(run_recipe, data):
    teachers = [run_recipe("slst", "--classes", *classes)[0] for classes in ("012", "123")]
    directory, accuracy, log = run_recipe("ska", "--teachers", *teachers, train=data / "unlabelled.npz")
    assert "Student: rocket" in log
    assert (directory / "plot/student_loss.png").exists()
    assert accuracy >= 0.97


def test_mlmt_series_sigmoid_heads_with_missing_labels(tercet, backend_names, tmp_path):
    (x, labels), (new_x, new_labels) = create_waves(60, 0), create_waves(20, 1)
    tags = np.stack([labels >= 2, labels == 0], axis=1).astype(int)
    tags[:9, 1] = -1
    np.savez(tmp_path / "tags.npz", x=x, y=tags)
    tercet("mlst", "--data-train", tmp_path / "tags.npz", "--backend", backend_names[0], "--out", tmp_path / "run")
    predictions = load(tmp_path / "run", backend_names[0]).predict(new_x).values()
    actual = [prediction.probabilities[:, 1] > 0.5 for prediction in predictions]
    assert np.array_equal(actual, [new_labels >= 2, new_labels == 0])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [(("--preset", "best"), "rocket_large"), (("--hidden-units", 64), "lstm")],
)
def test_print_config_series_flags_select_the_model(tercet, data, flags, expected):
    config = yaml.safe_load(tercet("slst", "--data-train", data / "train.npz", *flags, "--print-config").out)
    assert config["model"] == expected


def test_slst_shuffled_labels_warn_of_majority_rate(run_recipe, tmp_path):
    np.savez(tmp_path / "shuffled.npz", x=create_waves(60, 0)[0], y=np.arange(60) // 4 % 4)
    directory, _, log = run_recipe("slst", train=tmp_path / "shuffled.npz")
    for text in (log, (directory / "report.html").read_text(encoding="utf-8")):
        assert "always predicting the most frequent class" in text
        assert "rocket_large" in text


@pytest.mark.parametrize(
    ("counts", "accuracy", "expected"),
    [
        ((900, 100), 0.905, True),
        ((900, 100), 0.93, False),
        ((15, 15), 0.6, True),
        ((15, 15), 0.7, False),
        ((98, 2), 1.0, False),
        ((50, 0), 0.5, False),
    ],
)
def test_compare_with_majority_small_gain_is_reported(counts, accuracy, expected):
    metrics = {"count": sum(counts), "accuracy": accuracy, "classes": dict(enumerate({"count": n} for n in counts))}
    assert bool(_compare_with_majority(metrics)) is expected


def test_equalize_temperatures_sharper_teacher_loses_a_foreign_row():
    class_mask = np.array([[True, True, False], [False, True, True]])
    # Logit margins of the unshared classes. Row 0 is typical of teacher 1's class, and foreign to teacher 2.
    margins = np.array([[4, 6], [1, 16], [4, 2], [1, 16]], float)
    probabilities = np.zeros((4, 2, 3))
    probabilities[:, :, 1] = 1 / (1 + np.exp(margins))
    probabilities[:, [0, 1], [0, 2]] = 1 - probabilities[:, :, 1]
    assert unify_probabilities(probabilities, class_mask).argmax(axis=1).tolist() == [2, 2, 0, 2]
    equalized = equalize_temperatures(probabilities, class_mask)
    assert unify_probabilities(equalized, class_mask).argmax(axis=1).tolist() == [0, 2, 0, 2]
    assert equalized[0, 0, 0] == pytest.approx(1 / (1 + np.exp(-8)))
