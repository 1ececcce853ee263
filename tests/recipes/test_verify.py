"""`verify` accepts a correct import, and identifies the fault injected into an incorrect one."""

import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest

import backends
from common.model.serialization import load_model, save_model
from tests import legacy
from tests.legacy import NORMALIZATION_FLAGS
from tests.support import write_lst

pytestmark = pytest.mark.needs("mxnet")


@pytest.fixture(scope="module")
def directory(tmp_path_factory, tercet):
    """Returns a directory with a checkpoint, its import, and non-square images above and below the input size."""
    directory, rng = tmp_path_factory.mktemp("verify"), np.random.default_rng(0)
    names = [f"{n}.{'png' if n % 2 else 'jpg'}" for n in range(12)]
    for name in names:
        cv2.imwrite(str(directory / name), rng.integers(0, 256, (*rng.integers(9, 60, 2), 3), np.uint8))
    write_lst(directory / "data.lst", [[0]] * 12, names)
    legacy.save_checkpoint(directory / "net", legacy.build_classifier(5, 2))
    tercet(
        "convert", "--model", directory / "net", "--image-size", 16, *NORMALIZATION_FLAGS, "--out", directory / "model"
    )
    return directory


@pytest.fixture
def verify(tercet, directory):
    def run_verify(model, *flags, against=("--against", directory / "net"), backend=("--backend", "mxnet"), code=0):
        arguments = ("--model", model, "--data", directory / "data.lst", *against, *backend, *flags)
        result = tercet("verify", *arguments, code=code)
        return result.out or result.err

    return run_verify


@pytest.fixture
def model_copy(directory, tmp_path):
    return shutil.copytree(directory / "model", tmp_path / "model")


def set_epsilon(model, value):
    def edit(content):
        next(node for node in content["graph"]["nodes"] if node["name"] == "bn1")["epsilon"] = value

    legacy.edit_json(model / "model.json", edit)


def parse_results(text, source):
    return [line.split()[-1] for line in text.splitlines() if f"  {source}  " in line]


def test_verify_correct_import_matches_on_all_backends(verify, directory, backend_names):
    text = verify(directory / "model", backend=("--backend", *backend_names))
    assert (
        parse_results(text, "identical tensors") == parse_results(text, "image files") == ["match"] * len(backend_names)
    )


@pytest.mark.parametrize("epsilon", [0.1, 1e-5, 0.00101])
def test_verify_wrong_epsilon_reports_attribute(epsilon, verify, model_copy):
    set_epsilon(model_copy, epsilon)
    text = verify(model_copy, code=1)
    assert "First diverging layer: bn1 " in text and f"epsilon is {epsilon}, and should be 0.001" in text
    assert "preprocessing differs" not in text


def test_verify_wrong_weight_reports_layer_and_changed_rows(verify, model_copy):
    model = load_model(model_copy)
    negated = {name: -model.weights[name] for name in ("fc1.weight", "fc1.bias")}
    save_model(model.replace_weights(negated), model_copy)
    text = verify(model_copy, code=1)
    assert "First diverging layer: fc1 " in text and "its weights" in text
    assert text.count(": task2 was ") == 12 and "  11.png: task2 was " in text


@pytest.mark.parametrize(("key", "value"), [("fit", "stretch"), ("interpolation", "linear"), ("margin", 1.25)])
def test_verify_wrong_resize_reports_only_preprocessing(key, value, verify, model_copy):
    legacy.edit_json(model_copy / "model.json", lambda content: content["image"]["resize"].update({key: value}))
    text = verify(model_copy, code=1)
    assert (parse_results(text, "identical tensors"), parse_results(text, "image files")) == (["match"], ["MISMATCH"])
    assert f"resize.{key} is {value} here" in text and "network differs" not in text
    verify(model_copy, f"--resize.{key}", value)


@pytest.mark.parametrize(("step", "code"), [(5, 0), (1, 1)])
def test_verify_decoder_difference_passes_only_if_small(step, code, verify, directory, monkeypatch):
    runner = backends.load_legacy_runner()
    read_pixels = runner.read_pixels

    def read_perturbed_pixels(*arguments):
        pixels = read_pixels(*arguments)
        pixels[::step] ^= 1
        return pixels

    monkeypatch.setattr(runner, "read_pixels", read_perturbed_pixels)
    assert ("in the image decoders" if code else "libraries' rounding") in verify(directory / "model", code=code)


def test_verify_wrong_mean_reports_mean(verify, directory):
    text = verify(directory / "model", "--mean", 0, code=1)
    assert "the mean is 120 115 100 here and 0 0 0 there" in text and "network differs" not in text


def test_verify_recording_works_without_mxnet(verify, model_copy, directory, tmp_path, monkeypatch, backend_name):
    verify(model_copy, "--record", tmp_path / "recording")
    assert "never overwrites" in verify(model_copy, "--record", tmp_path / "recording", code=2)
    monkeypatch.delattr(backends, "load_legacy_runner")
    options = {"against": ("--recorded", tmp_path / "recording"), "backend": ("--backend", backend_name)}
    assert "Match" in verify(model_copy, **options)
    assert "same --data" in verify(model_copy, "--rows", 5, **options, code=2)
    set_epsilon(model_copy, 0.1)
    assert "First diverging layer: bn1 " in verify(model_copy, **options, code=1)
    next((tmp_path / "recording").glob("batch-*")).write_bytes(b"cut")
    assert "whole safetensors" in verify(model_copy, **options, code=2)


def test_verify_backend_recording_detects_mismatch(verify, model_copy, tmp_path, backend_name):
    verify(model_copy, "--record", tmp_path / "recording", against=())
    options = {"against": ("--recorded", tmp_path / "recording"), "backend": ("--backend", backend_name)}
    assert "Match" in verify(model_copy, **options)
    set_epsilon(model_copy, 0.1)
    assert "First diverging layer: bn1 " in verify(model_copy, **options, code=1)


def test_verify_single_backend_fails(verify, directory):
    assert "two sides" in verify(directory / "model", against=(), code=2)


@pytest.mark.needs("torch")
def test_verify_faulty_backend_reports_layer(verify, directory, monkeypatch):
    options = {"against": (), "backend": ("--backend", "mxnet", "torch")}
    assert "Reference: MXNet" in verify(directory / "model", **options)
    torch_backend = backends.load("torch")
    create_predictor = torch_backend.create_predictor

    def create_faulty_predictor(graph, weights, runtime):
        nodes = [replace(node, function="tanh") if node.name == "relu0" else node for node in graph.nodes]
        return create_predictor(replace(graph, nodes=tuple(nodes)), weights, runtime)

    monkeypatch.setattr(torch_backend, "create_predictor", create_faulty_predictor)
    assert "First diverging layer: relu0 " in verify(directory / "model", **options, code=1)


def test_verify_nan_weight_fails(verify, model_copy):
    model = load_model(model_copy)
    save_model(model.replace_weights({"fc0.bias": model.weights["fc0.bias"] * np.nan}), model_copy)
    assert "fc0 " in verify(model_copy, code=1)


def test_verify_different_network_fails(verify, directory, tmp_path):
    legacy.save_checkpoint(tmp_path / "other", legacy.build_classifier(5, 3))
    assert "outputs" in verify(directory / "model", against=("--against", tmp_path / "other"), code=1)
