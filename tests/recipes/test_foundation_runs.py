"""Runs with the default foundation model and with `--preset best`, on tiny random models."""

import json

import numpy as np
import pytest
import yaml

from common.interop.pretrained.text import TextEmbeddings
from common.methods.adaptation import class_names
from common.methods.adaptation.name_weight import NameMixture
from common.model.serialization import load_model
from common.preparation.defaults import foundation
from common.preparation.defaults.general import DEFAULT_MODELS
from tests.pretrained.support import ROOT
from tests.support import assert_close, write_images

COLORS = ("blue", "green", "red")


@pytest.fixture(autouse=True)
def tiny_models(monkeypatch):
    monkeypatch.setitem(DEFAULT_MODELS, "foundation", str(ROOT / "dinov2"))
    monkeypatch.setitem(DEFAULT_MODELS, "best", str(ROOT / "siglip"))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("photos")
    rows = [f"{name},{COLORS[index % 3]}" for index, name in enumerate(write_images(directory, 96, size=64))]
    for name, lines in {"train": rows[:48], "test": rows[48:]}.items():
        (directory / f"{name}.csv").write_text("\n".join(["path,color", *lines]))
    return directory


def run_mlmt(tercet, data, *flags):
    return tercet("mlmt", "--data-train", data / "train.csv", "--device", "cpu", *flags)


def test_default_few_labels_fits_ridge_head_and_resumes(tercet, data, tmp_path, backend_name):
    flags = ["--data-test", data / "test.csv", "--backend", backend_name, "--out", tmp_path]
    result = run_mlmt(tercet, data, *flags)
    assert "ridge:" in result.err and "epoch" not in result.err
    assert json.loads((tmp_path / "metrics.json").read_text())["test"]["color"]["accuracy"] == 1
    expected = load_model(tmp_path).weights["heads.0.weight"]
    (tmp_path / "metrics.json").unlink()
    run_mlmt(tercet, data, *flags, "--resume")
    assert_close(load_model(tmp_path).weights["heads.0.weight"], expected)


@pytest.mark.parametrize(
    "flags", [["--model", ROOT / "dinov2"], ["--reward", 2], ["--adapt.keep-labels", 9, "--adapt.method", "bnm"]]
)
def test_default_named_model_or_loss_term_trains_by_gradient(tercet, data, flags):
    config = yaml.safe_load(run_mlmt(tercet, data, *flags, "--print-config").out)
    assert (config["model"], config["freeze"]) == (str(ROOT / "dinov2"), "backbone") and config["epochs"] > 0


def test_best_target_prints_estimate_first_and_adapts(tercet, data, tmp_path, backend_name):
    flags = ["--preset", "best", "--data-target", data / "test.csv", "--backend", backend_name, "--out", tmp_path]
    log = run_mlmt(tercet, data, *flags).err
    assert log.index("Estimated time") < log.index("Training with") < log.index("color: the class names are not used")
    metrics = json.loads((tmp_path / "metrics.json").read_text())["target"]["color"]
    assert metrics["accuracy"] == metrics["unadapted_accuracy"] == 1


def test_best_class_names_are_stored_in_dense_head(tercet, data, tmp_path, monkeypatch):
    embeddings = np.eye(3, 8, dtype=np.float32)
    monkeypatch.setattr(class_names, "encode_texts", lambda *_: TextEmbeddings(embeddings, 10.0, 0.0))
    models = []
    for weight in (0.0, 0.5):
        monkeypatch.setattr(class_names, "select_name_mixture", lambda *_, weight=weight: NameMixture(weight, 2.0, 1.0))
        run_mlmt(tercet, data, "--preset", "best", "--out", tmp_path / str(weight))
        models.append(load_model(tmp_path / str(weight)))
    ridge, mixed = (model.weights for model in models)
    name_kernel = mixed["heads.0.weight"] - ridge["heads.0.weight"] / 2
    assert ridge.keys() == mixed.keys()
    assert_close(name_kernel / name_kernel.max(), (embeddings - embeddings.mean(axis=0)) * 1.5, 1e-3)


def test_best_many_labels_fine_tunes_last_blocks_from_ridge_head(tercet, data, tmp_path, monkeypatch):
    monkeypatch.setattr(foundation, "_MIN_FINE_TUNING_ROWS", 40)
    log = run_mlmt(tercet, data, "--preset", "best", "--steps", 2, "--out", tmp_path / "run").err
    assert "frozen up to block1" in log and "ridge:" in log
    assert json.loads((tmp_path / "run/metrics.json").read_text())["val"]["color"]["accuracy"] == 1
    flags = ["--preset", "best", "--model", tmp_path / "run", "--steps", 1, "--out", tmp_path / "further"]
    assert "ridge:" not in run_mlmt(tercet, data, *flags).err  # a run keeps its trained heads
