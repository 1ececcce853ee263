"""Runs that release 3dd5370 wrote still open, predict, certify, train, export and resume.

create_fixtures.py made format_1/ with the released code. A failure means that users' runs break: fix the code, and do
not regenerate the fixtures. The tests use only the released commands and `recipes` API.
"""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from recipes import RunConfig, TercetError, load, train
from tests.support import assert_close

pytestmark = pytest.mark.charts

FIXTURE_DIRECTORY = Path(__file__).parent / "format_1"
# Relative to the largest logit. They allow for other CPUs' kernels and for OpenCV builds that round pixels differently.
PREDICTION_TOLERANCE, RESUME_TOLERANCE = 1e-3, 5e-3
SENTINEL_LOSS = 12345.0

# The training data, the calibration data and the probe inputs of each finished model.
MODELS = {
    "multi_head": ("train.csv", "calibration.npz", "probe.csv"),
    "imported": ("colour.csv", "colour_calibration.npz", "probe.csv"),
    "adapted": ("colour.csv", "colour_calibration.npz", "probe.csv"),
    "series": ("series_train.npz", "series_calibration.npz", "series_probe.npz"),
}
# The command with its data flags, and the probe inputs, of each unfinished run.
UNFINISHED_RUNS = {
    "mlmt": ("mlmt --data-train data/train.csv", "probe.csv"),
    "mlmt_frozen_resnet": ("mlmt --data-train data/train.csv", "probe.csv"),
    "slst_fine_tuning": ("slst --data-train data/colour.csv", "probe.csv"),
    "bnm": ("bnm --data-train data/colour.csv --data-target data/target.npz", "probe.csv"),
    "ska": ("ska --data-train data/series_few_labels.npz", "series_probe.npz"),
    "ska_tc": ("ska --data-train data/series_few_labels.npz", "series_probe.npz"),
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Runs each test in its own copy of the fixtures."""
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "format_1"))


@pytest.fixture
def runtime_flags(backend_names):
    return ["--backend", backend_names[0], "--device", "cpu", "--precision", "fp32"]


def read_expected(name):
    """Returns the release's predictions as {head: {field: array}}."""
    expected = {}
    with np.load(f"expected/{name}.npz") as arrays:
        for key, array in arrays.items():
            head, _, field = key.rpartition(".")
            expected.setdefault(head, {})[field] = array
    return expected


def read_history(path):
    return [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def relocate_model_paths(config_path):
    """Points `model` and `merge.teachers` at this copy: unlike the data, they may not move before a resume."""
    text = config_path.read_text("utf-8")
    config_path.write_text(text.replace("/data/finished/", f"{Path.cwd().as_posix()}/finished/"), "utf-8")


@pytest.mark.parametrize("name", MODELS)
def test_predict_released_model_matches_release(backend_name, name):
    files = read_files(f"finished/{name}")
    predictions = load(f"finished/{name}", backend_name, device="cpu").predict(f"data/{MODELS[name][2]}")
    expected_by_head = read_expected(name)
    assert list(predictions) == list(expected_by_head)
    for head, expected in expected_by_head.items():
        prediction = predictions[head]
        assert_close(prediction.logits, expected["logits"], PREDICTION_TOLERANCE, head)
        assert_close(prediction.probabilities, expected["probabilities"], PREDICTION_TOLERANCE, head)
        assert list(prediction.classes) == expected["classes"].tolist()
        assert list(prediction.labels) == expected["labels"].tolist()
        if "accepted" in expected:
            np.testing.assert_array_equal(prediction.accepted, expected["accepted"], head)
        else:
            assert prediction.accepted is None
    assert read_files(f"finished/{name}") == files  # a certificate hashes model.json, so migration stays in memory


@pytest.mark.parametrize("name", ["multi_head", "imported"])
def test_predict_command_released_certificate_writes_accepted_column(tercet, runtime_flags, name):
    tercet("predict", "--model", f"finished/{name}", "--data", "data/probe.csv", "--out", "out.csv", *runtime_flags)
    table = np.genfromtxt("out.csv", delimiter=",", names=True, dtype=None, encoding="utf-8-sig")
    expected = read_expected(name)["colour"]
    assert set(expected["accepted"]) == {True, False}
    np.testing.assert_array_equal(table["colour_accepted"], expected["accepted"])
    np.testing.assert_array_equal(table["colour"], expected["labels"])


@pytest.mark.parametrize("name", MODELS)
def test_certify_training_data_is_refused(tercet, runtime_flags, name):
    # With --skip-seen, the exit code is 2 only if every row is recognised: the RGBA, 16-bit and EXIF files too.
    flags = ["--model", f"finished/{name}", "--data", f"data/{MODELS[name][0]}", "--risk", 0.2, "--skip-seen"]
    error = tercet("certify", *flags, *runtime_flags, code=2).err
    row_count = 64 if name == "series" else 54
    assert len(re.findall(rf"\b{row_count}\b", error)) >= 2, error  # "54 of the 54"


@pytest.mark.parametrize("name", ["multi_head", "adapted", "series"])
def test_certify_new_data_redraws_released_report(tercet, runtime_flags, name):
    directory = Path("finished", name)
    tercet("certify", "--model", directory, "--data", f"data/{MODELS[name][1]}", "--risk", 0.4, *runtime_flags)
    assert json.loads((directory / "certificate.json").read_bytes())["risk"] == 0.4
    page = (directory / "report.html").read_text("utf-8")
    assert all(head in page for head in read_expected(name))
    assert name == "series" or "data:image/" in page  # thumbnails can come only from the released report.json


@pytest.mark.parametrize("name", MODELS)
def test_train_from_released_model_keeps_weights_and_seen_rows(tercet, backend_names, runtime_flags, name):
    training_data, _, probe = (f"data/{file}" for file in MODELS[name])
    heads = {"colour": {"reward": 2.5}, "bright": {"kind": "sigmoid"}} if name == "multi_head" else {}
    columns = None if name == "series" else list(read_expected(name))
    settings = {
        "columns": columns,
        "model": f"finished/{name}",
        "data_train": probe,
        "heads": heads,
        "out": "continued",
    }
    runtime = {"backend": backend_names[0], "device": "cpu", "precision": "fp32"}
    run = train(RunConfig(recipe="mlmt", freeze="backbone", steps=2, lr=1e-9, **settings, **runtime))
    predictions = load(run.path, backend_names[0], device="cpu").predict(probe)
    # The release replaces a refitted head with a new one, so `adapted` keeps only its backbone.
    for head, expected in read_expected(name).items() if name != "adapted" else ():
        class_indices = [predictions[head].classes.index(label) for label in expected["classes"]]
        # Only rows with plain RGB pixels: a new model may decode the first three probe images by newer rules.
        probabilities = predictions[head].probabilities[3:, class_indices]
        assert_close(probabilities, expected["probabilities"][3:], PREDICTION_TOLERANCE, head)
    tercet("certify", "--model", run.path, "--data", training_data, "--risk", 0.2, *runtime_flags, code=2)


@pytest.mark.parametrize("name", MODELS)
def test_convert_released_model_to_onnx_matches_predict(tercet, backend_names, name):
    import onnxruntime

    tercet("convert", "--model", f"finished/{name}", "--format", "onnx", "--out", "model.onnx")
    if name == "series":
        inputs = np.load("data/series_probe.npz")["x"]
    else:
        inputs = np.random.default_rng(0).integers(0, 256, (4, 16, 16, 3), np.uint8)
    predictions = load(f"finished/{name}", backend_names[0], device="cpu").predict(inputs)
    outputs = onnxruntime.InferenceSession("model.onnx").run(list(predictions), {"input": inputs})
    for (head, prediction), logits in zip(predictions.items(), outputs, strict=True):
        assert_close(logits, prediction.logits, PREDICTION_TOLERANCE, head)
    description = json.loads(Path("model.onnx.json").read_bytes())
    assert ("certificate" in description) == (name in ("multi_head", "imported"))


@pytest.mark.parametrize("name", UNFINISHED_RUNS)
def test_load_unfinished_run_predicts_from_named_checkpoint(backend_name, name):
    with pytest.raises(TercetError, match="unfinished") as error:
        load(f"unfinished/{name}", backend_name, device="cpu")
    checkpoint = str(error.value).rpartition(": ")[2]
    predictions = load(checkpoint, backend_name, device="cpu").predict(f"data/{UNFINISHED_RUNS[name][1]}")
    for head, expected in read_expected(f"{name}_resumed").items():
        assert predictions[head].logits.shape == expected["logits"].shape
        assert np.isfinite(predictions[head].logits).all()


@pytest.mark.parametrize("name", UNFINISHED_RUNS)
def test_resume_unfinished_run_continues_to_release_result(tercet, backend_names, runtime_flags, name):
    (command_line, probe), directory = UNFINISHED_RUNS[name], Path("unfinished", name)
    relocate_model_paths(directory / "config.yaml")
    # A restart ends with the same weights, but it logs the stored steps again, which overwrites the sentinel.
    stored = [record | {"loss": SENTINEL_LOSS} for record in read_history(directory / "metrics.jsonl")]
    (directory / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in stored), "utf-8")

    tercet(*command_line.split(), "--resume", "--out", directory, *runtime_flags)

    history, expected_history = (
        read_history(directory / "metrics.jsonl"),
        read_history(f"expected/{name}_resumed.jsonl"),
    )
    assert 0 < len(stored) < len(expected_history)
    assert history[: len(stored)] == stored, "the run restarted instead of resuming"
    assert [(r["stage"], r["step"]) for r in history] == [(r["stage"], r["step"]) for r in expected_history]
    losses, expected_losses = ([r["loss"] for r in records[len(stored) :]] for records in (history, expected_history))
    assert_close(losses, expected_losses, RESUME_TOLERANCE, "loss")
    predictions = load(directory, backend_names[0], device="cpu").predict(f"data/{probe}")
    for head, expected in read_expected(f"{name}_resumed").items():
        assert_close(predictions[head].logits, expected["logits"], RESUME_TOLERANCE, head)


def test_resume_changed_data_is_refused(tercet, runtime_flags):
    path = Path("data/train.csv")
    path.write_text(path.read_text("utf-8").replace(",red,", ",green,", 1), "utf-8")
    result = tercet("mlmt", "--data-train", path, "--resume", "--out", "unfinished/mlmt", *runtime_flags, code=2)
    assert "resume" in result.err.replace(str(Path.cwd()), "")


@pytest.mark.parametrize("name", UNFINISHED_RUNS)
def test_config_flag_released_yaml_is_accepted(tercet, name):
    relocate_model_paths(config_path := Path("unfinished", name, "config.yaml"))
    result = tercet(*UNFINISHED_RUNS[name][0].split(), "--config", config_path, "--print-config")
    assert "batch_size: 16" in result.out
