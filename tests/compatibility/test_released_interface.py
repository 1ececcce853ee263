"""Every Python name, flag and YAML key of release 3dd5370 still exists."""

import argparse
import importlib
import inspect
import json
import logging
import shutil
from functools import reduce
from pathlib import Path
from unittest import mock

import numpy as np
import pydantic
import pytest

import recipes

FIXTURE_DIRECTORY = Path(__file__).parent / "format_1"
FLAGS = json.loads((FIXTURE_DIRECTORY / "flags.json").read_bytes())
CONFIG_KEYS = json.loads((FIXTURE_DIRECTORY / "config_keys.json").read_bytes())

# What README.md and docs/*.md (without architecture.md) mention, as "module:name": parameters. The parameters before
# `*` keep their position and name; those after it must be accepted as keywords.
DOCUMENTED_NAMES = {
    "recipes:train": "config",
    "recipes:load": "path backend * device precision",
    "recipes:RunConfig": "",
    "recipes:TercetError": "",
    "recipes:Run": "",
    "recipes:Prediction": "",
    "recipes:Certificate": "",
    "recipes:Classifier.predict": "self data",
    "recipes:Classifier.evaluate": "self data coverage * report",
    "recipes:Classifier.certify": "self data risk confidence * whole_row score",
    "common.metrics:risk_coverage": "",
    "common.metrics:certify_threshold": "* risk",
    "common.report:write_report": "",
}
DOCUMENTED_BACKEND_NAMES = {
    "network:to_module": "",
    "losses:gambler_loss": "logits labels * reward",
    "losses:cross_entropy": "logits labels",
    "losses:bnm_loss": "logits",
    "losses:fast_bnm_loss": "logits",
    "losses:frobenius_loss": "logits",
    "losses:entropy_loss": "logits",
    "losses:mcc_loss": "logits",
}
NATIVE_MODULE_TYPES = {"torch": "torch.nn.Module", "tf": "tensorflow.Module", "mxnet": "mxnet.gluon.Block"}
# adapt.md names the file common/reference.py, and README.md names `python -m recipes.NAME`.
DOCUMENTED_MODULES = ["common.reference", *(f"recipes.{command}" for command in FLAGS["commands"])]


def assert_signature(qualified_name, expected_parameters):
    module, _, name = qualified_name.partition(":")
    function = reduce(getattr, name.split("."), importlib.import_module(module))
    assert callable(function)
    if expected_parameters:
        positional, _, keywords = (part.split() for part in expected_parameters.partition("*"))
        signature = inspect.signature(function)
        assert list(signature.parameters)[: len(positional)] == positional
        signature.bind_partial(*positional, **dict.fromkeys(keywords))


def assert_attributes(instance, names):
    assert [name for name in names.split() if not hasattr(instance, name)] == []


def capture_parser(tercet, command):
    """Returns the argparse parser that `command` builds."""
    # The flags of a head exist only if the command line names that head.
    arguments = ["--heads.NAME.weight", 1] if FLAGS["commands"][command]["trains"] else []
    patch = mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit)
    with patch as parse, pytest.raises(SystemExit):
        tercet(command, *arguments)
    return parse.call_args.args[0]


@pytest.mark.parametrize("module", DOCUMENTED_MODULES)
def test_module_documented_in_release_imports(module):
    importlib.import_module(module)


@pytest.mark.parametrize("name", DOCUMENTED_NAMES)
def test_name_documented_in_release_keeps_signature(name):
    assert_signature(name, DOCUMENTED_NAMES[name])


@pytest.mark.parametrize("name", DOCUMENTED_BACKEND_NAMES)
def test_backend_name_documented_in_release_keeps_signature(backend_name, name):
    assert_signature(f"backends.{backend_name}.{name}", DOCUMENTED_BACKEND_NAMES[name])


@pytest.mark.needs("mxnet")
def test_image_iter_documented_in_release_subclasses_mxnet_iterator():
    from backends.mxnet.feed import MultiLabelImageIter

    assert issubclass(MultiLabelImageIter, importlib.import_module("mxnet").image.ImageIter)
    inspect.signature(MultiLabelImageIter.from_list).bind(32, (3, 224, 224), "train.lst", shuffle=True)


def test_to_module_released_model_returns_native_module(backend_name):
    to_module = importlib.import_module(f"backends.{backend_name}.network").to_module
    module = to_module(str(FIXTURE_DIRECTORY / "finished" / "multi_head"))
    package, *path = NATIVE_MODULE_TYPES[backend_name].split(".")
    assert isinstance(module, reduce(getattr, path, importlib.import_module(package)))
    if backend_name == "tf":
        assert set(module(np.zeros((2, 16, 16, 3), np.uint8), training=True)) == {"colour", "bright"}


def test_result_types_documented_in_release_keep_attributes(tmp_path, caplog, backend_names):
    data = shutil.copytree(FIXTURE_DIRECTORY / "data", tmp_path / "data")
    settings = {"data_train": data / "series_train.npz", "steps": 2, "backend": backend_names[0]}
    with caplog.at_level(logging.INFO):
        run = recipes.train(recipes.RunConfig(recipe="slst", hidden_units=4, out=tmp_path / "run", **settings))
    assert any(record.name.partition(".")[0] == "tercet" for record in caplog.records)
    assert isinstance(run, recipes.Run)
    assert_attributes(run, "summary metrics")
    model = recipes.load(tmp_path / "run", backend_names[0])
    assert isinstance(model, recipes.Classifier)
    certificate = model.certify(data / "series_calibration.npz", 0.5, 0.9, whole_row=False, score="softmax")
    assert isinstance(certificate, recipes.Certificate)
    assert_attributes(certificate.heads["task1"], "certified score threshold")
    prediction = model.predict(data / "series_probe.npz")["task1"]
    assert isinstance(prediction, recipes.Prediction)
    assert_attributes(prediction, "labels confidence probabilities classes logits accepted")


def test_metrics_results_documented_in_release_keep_attributes():
    from common.metrics import certify_threshold, risk_coverage

    scores, is_correct = np.arange(100.0), np.arange(100) > 9
    assert_attributes(risk_coverage(scores, is_correct), "error_at coverage_at aurc augrc")
    assert_attributes(certify_threshold(scores, is_correct, risk=0.1), "accepts")


def test_api_invalid_input_raises_documented_errors(tmp_path):
    with pytest.raises(recipes.TercetError):
        recipes.load(tmp_path / "missing")
    with pytest.raises(pydantic.ValidationError):
        recipes.RunConfig(epochs=0)


@pytest.mark.parametrize("command", FLAGS["commands"])
def test_parser_released_flags_are_accepted(tercet, command):
    entry, parser = FLAGS["commands"][command], capture_parser(tercet, command)
    for usage in entry["usages"] + (FLAGS["training_usages"] if entry["trains"] else []):
        _, unknown = parser.parse_known_args([*entry["required"], *usage.split()])
        assert unknown == [], usage
        # argparse would also read an unknown `-lrTTL` as an abbreviation, or as `-l` with a value.
        assert usage.split()[0] in parser._option_string_actions, usage


def test_run_config_released_keys_and_values_are_accepted():
    for key, values in CONFIG_KEYS.items():
        for value in values:
            nested = reduce(lambda inner, name: {name: inner}, reversed(key.split(".")), value)
            # Only `gamblers` accepts every key of the `abstain` section.
            recipes.RunConfig(**{"recipe": "gamblers", **nested})
