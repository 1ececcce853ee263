"""Runs the Python examples of release 3dd5370's docs, from the frozen copies in format_1/examples/."""

import importlib
from pathlib import Path

import numpy as np
import pytest

from tests.support import assert_close, import_torchvision, write_images, write_lst

pytestmark = pytest.mark.charts

EXAMPLE_DIRECTORY = Path(__file__).parent / "format_1" / "examples"
TRAINING_LOOPS = {"torch": "python_5", "tf": "python_6", "mxnet": "python_7"}


def run_examples(*names, **variables):
    """Runs the examples in one namespace that starts with `variables`, and returns it."""
    for name in names:
        path = EXAMPLE_DIRECTORY / f"{name}.txt"
        exec(compile(path.read_text("utf-8"), str(path), "exec"), variables)
    return variables


@pytest.fixture(scope="module")
def api_example(tmp_path_factory):
    """The directory in which the training and prediction examples of python.md ran, and their variables."""
    directory = tmp_path_factory.mktemp("released_examples")
    names = write_images(directory / "photos", 330)
    rows = [f"photos/{name},{['blue', 'green', 'red'][index % 3]}" for index, name in enumerate(names)]
    for split, lines in {"train": rows[:150], "test": rows[150:180], "calibration": rows[180:]}.items():
        (directory / f"{split}.csv").write_text("\n".join(["path,colour", *lines]))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        return directory, run_examples("python_1", "python_2")


def test_examples_every_frozen_block_has_a_test():
    source = Path(__file__).read_text("utf-8")
    names = [path.stem for path in EXAMPLE_DIRECTORY.iterdir()]
    assert names and [name for name in names if f'"{name}"' not in source] == []


def test_api_example_generated_images_trains_predicts_and_certifies(api_example):
    directory, variables = api_example
    assert variables["accuracy"] == variables["metrics"]["colour"]["accuracy"] == 1
    assert variables["colour"].labels == ["blue", "green"]
    assert len(variables["accepted"]) == 330 and variables["accepted"].mean() > 0.9
    assert (directory / "evaluation" / "report.html").is_file()


def test_certify_example_trained_run_certifies_head(api_example, monkeypatch):
    monkeypatch.chdir(api_example[0])
    model = run_examples("abstain_1")["model"]
    assert model.predict("photos")["colour"].accepted.mean() > 0.9


def test_threshold_example_own_scores_gives_curve():
    scores, labels = np.linspace(0, 1, 1000), np.zeros(1000, int)
    variables = run_examples("abstain_2", scores=scores, labels=labels, predictions=scores < 0.1, new_scores=scores)
    assert variables["curve"].error_at(1.0) == pytest.approx(0.1)
    assert variables["curve"].error_at(0.9) == 0
    threshold = variables["certify_threshold"](scores, scores >= 0.1, risk=0.02)
    assert threshold.accepts(np.array([0.0, 1.0])).tolist() == [False, True]


@pytest.mark.needs("torch")
def test_to_module_example_trained_run_matches_predict(api_example, monkeypatch):
    directory, variables = api_example
    monkeypatch.chdir(directory)
    expected = variables["model"].predict(np.zeros((4, 16, 16, 3), np.uint8))["colour"].logits
    assert_close(run_examples("python_3")["logits"].detach().numpy(), expected, 1e-4)


@pytest.mark.needs("torch")
def test_to_module_example_imported_model_has_gradients(tercet, tmp_path, monkeypatch):
    import torch

    monkeypatch.chdir(tmp_path)
    flags = ["--epoch", 3, "--image-size", 16, "--mean", 120, "--std", 60, "--out", "runs/net"]
    tercet("convert", "--model", EXAMPLE_DIRECTORY.parent / "data" / "legacy", *flags)
    images = torch.tensor(np.random.default_rng(0).integers(0, 256, (3, 16, 16, 3), np.uint8))
    variables = run_examples("mxnet_1", torch=torch, images=images, labels=torch.arange(3))
    variables["loss"].backward()
    assert any(weight.grad is not None and weight.grad.any() for weight in variables["module"].parameters())


@pytest.mark.needs("mxnet")
def test_image_iter_example_lst_file_yields_labels_per_head(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lst(tmp_path / "train.lst", [[index % 3, index % 2] for index in range(32)], write_images(tmp_path, 32))
    variables = run_examples("training_1")
    assert variables["images"].shape == (32, 3, 224, 224)
    assert [labels.shape for labels in variables["labels"]] == [(32,), (32,)]


def test_loss_example_native_training_loop_learns_target(backend_name, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "tensorflow")
    importlib.import_module(f"backends.{backend_name}.losses")
    if backend_name == "torch":
        import_torchvision()  # torch.optim would load Triton
    variables = run_examples("python_4", TRAINING_LOOPS[backend_name], "python_8")
    assert variables["logits"].shape == (512, 6)
    assert variables["curve"].error_at(1) < 0.1
