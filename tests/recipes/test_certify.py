"""`certify`, and what it changes in `predict` and `evaluate`, on every backend."""

import csv
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import recipes
from common.model.serialization import load_model, save_model
from recipes import predict


def write_points(path, row_count, seed):
    """Three overlapping clusters. The second label is noise, which no threshold can certify."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, 3, (row_count, 2))
    np.savez(path, x=2.2 * np.eye(3, 4)[labels[:, 0]] + rng.normal(size=(row_count, 4)), y=labels)
    return path


def read_columns(path):
    header, *rows = csv.reader(path.read_text().splitlines())
    assert len(set(header)) == len(header)
    return {name: np.array(cells) for name, cells in zip(header, zip(*rows, strict=True), strict=True)}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory, tercet, backend_names):
    directory = tmp_path_factory.mktemp("points")
    for seed, (name, row_count) in enumerate({"train": 600, "calibration": 2000, "test": 6000}.items()):
        write_points(directory / f"{name}.npz", row_count, seed)
    flags = ["--data-train", directory / "train.npz", "--steps", 150, "--lr", 0.03, "--backend", backend_names[0]]
    tercet("mlmt", *flags, "--heads.task1.reward", 2.5, "--out", directory / "run")
    tercet("mlmt", *flags, "--heads.task2.column", "task1", "--heads.task2.threshold", 0, "--out", directory / "easy")
    return directory


@pytest.fixture
def run_directory(data_directory, tmp_path):
    return shutil.copytree(data_directory / "run", tmp_path / "run")


@pytest.fixture
def run_command(tercet, data_directory, run_directory, backend_names):
    def run_command(name, dataset, *flags, code=0, model=run_directory, backend=backend_names[0]):
        source = data_directory / f"{dataset}.npz" if isinstance(dataset, str) else dataset
        return tercet(name, "--model", model, "--data", source, "--backend", backend, *flags, code=code)

    return run_command


@pytest.fixture
def predict_columns(run_command, tmp_path):
    def run_predict(*flags, **options):
        run_command("predict", "test", "--out", tmp_path / "p.csv", *flags, **options)
        return read_columns(tmp_path / "p.csv")

    return run_predict


def test_certify_any_backend_accepted_rows_meet_risk(
    run_command, predict_columns, data_directory, run_directory, backend_name
):
    assert list(predict_columns()) == ["item", "task1", "task1_confidence", "task2", "task2_confidence"]
    result = run_command("certify", "calibration", "--risk", 0.05, backend=backend_name)
    assert "task2: its most confident rows exceed the risk" in result.out
    columns, labels = predict_columns(backend=backend_name), np.load(data_directory / "test.npz")["y"]
    accepted = columns["task1_accepted"] == "1"
    error = np.mean(columns["task1"].astype(int)[accepted] != labels[accepted, 0])
    assert accepted.mean() > 0.5
    assert error <= 0.05 < np.mean(columns["task1"].astype(int) != labels[:, 0])
    assert set(columns["task2_accepted"]) == {"0"}
    assert np.array_equal(predict_columns()["task1_accepted"], columns["task1_accepted"])

    run_command("evaluate", "test", "--out", run_directory / "eval", backend=backend_name)
    metrics = json.loads((run_directory / "eval/metrics.json").read_text())["test"]["task1"]
    assert metrics["certified"] == pytest.approx({"risk": 0.05, "coverage": accepted.mean(), "error": error})
    certificate = json.loads((run_directory / "certificate.json").read_text())
    selected_score = json.loads((run_directory / "metrics.json").read_text())["val"]["task1"]["abstention"]["score"]
    assert certificate["heads"]["task1"]["score"] == metrics["abstention"]["score"] == selected_score
    assert certificate["assumptions"]


def test_certify_whole_row_accepts_heads_jointly(data_directory, tmp_path, backend_name):
    model = recipes.load(shutil.copytree(data_directory / "easy", tmp_path / "easy"), backend_name)
    certificate = model.certify(data_directory / "calibration.npz", 0.05, whole_row=True)
    assert certificate == recipes.load(tmp_path / "easy", backend_name).certificate
    test = np.load(data_directory / "test.npz")
    first, second = model.predict(test["x"]).values()
    labels = test["y"][:, 0]
    is_error = (np.array(first.labels, int) != labels) | (np.array(second.labels, int) != (labels > 0))
    assert np.array_equal(first.accepted, second.accepted)
    assert first.accepted.mean() > 0.5
    assert is_error[first.accepted].mean() <= 0.05


def test_certify_too_few_rows_advises_and_replaces_certificate(run_command, predict_columns, run_directory, tmp_path):
    run_command("certify", "calibration", "--risk", 0.05)
    previous = (run_directory / "certificate.json").read_bytes()
    result = run_command("certify", write_points(tmp_path / "few.npz", 40, 9), "--risk", 0.05, code=1)
    assert "more labelled rows" in result.out
    assert set(predict_columns()["task1_accepted"]) == {"0"}
    assert (run_directory / "certificate.previous.json").read_bytes() == previous


def test_certify_seen_rows_fails_unless_skipped(run_command, data_directory, run_directory, tmp_path):
    assert "600 of the 600" in run_command("certify", "train", "--risk", 0.05, code=2).err
    unseen, seen = np.load(data_directory / "calibration.npz"), np.load(data_directory / "train.npz")
    np.savez(tmp_path / "mixed.npz", **{key: np.concatenate([unseen[key], seen[key][:1]]) for key in "xy"})
    assert "item 2000" in run_command("certify", tmp_path / "mixed.npz", "--risk", 0.05, code=2).err
    run_command("certify", "train", "--risk", 0.05, "--skip-seen", code=2)
    assert not (run_directory / "certificate.json").exists()
    assert "1 of the 2,001" in run_command("certify", tmp_path / "mixed.npz", "--risk", 0.05, "--skip-seen").err
    assert json.loads((run_directory / "certificate.json").read_text())["heads"]["task1"]["rows"] == 2000


@pytest.mark.charts
def test_certify_adapted_model_needs_new_certificate(tercet, run_command, predict_columns, run_directory, tmp_path):
    run_command("certify", "calibration", "--risk", 0.05)
    target, adapted = write_points(tmp_path / "target.npz", 100, 8), tmp_path / "adapted"
    tercet("bnm", "--model", run_directory, "--data-target", target, "--out", adapted)
    assert "task1_accepted" not in predict_columns(model=adapted)
    assert "100 of the 100" in run_command("certify", target, "--risk", 0.05, model=adapted, code=2).err
    run_command("certify", "calibration", "--risk", 0.05, model=adapted)
    assert "1" in predict_columns(model=adapted)["task1_accepted"]


def test_certify_duplicate_rows_count_once(run_command, run_directory, tmp_path):
    inputs, labels = np.tile(9 * np.eye(3, 4), (500, 1)), np.tile([[0, -1], [1, -1], [2, -1]], (500, 1))
    np.savez(tmp_path / "copies.npz", x=inputs, y=labels)
    assert "1,497 rows repeat" in run_command("certify", tmp_path / "copies.npz", "--risk", 0.05, code=1).err
    heads = json.loads((run_directory / "certificate.json").read_text())["heads"]
    assert (heads["task1"]["rows"], heads["task2"]["rows"]) == (3, 0)


@pytest.mark.parametrize("change", ["heads.0.bias", "normalize.mean", "classes"])
def test_certificate_modified_model_is_ignored(run_command, predict_columns, run_directory, change):
    run_command("certify", "calibration", "--risk", 0.05)
    save_model(model := load_model(run_directory), run_directory)
    assert "task1_accepted" in predict_columns()
    if change == "classes":
        save_model(
            replace(model, heads=(replace(model.heads[0], classes=("2", "1", "0")), model.heads[1])), run_directory
        )
    else:
        save_model(model.replace_weights({change: model.weights[change] + np.float32(1e-3)}), run_directory)
    assert "task1_accepted" not in predict_columns()
    assert "other weights or preprocessing" in run_command("evaluate", "test").err


def test_certify_retrained_model_drops_certificate_and_keeps_seen_rows(
    tercet, run_command, predict_columns, run_directory, tmp_path
):
    run_command("certify", "calibration", "--risk", 0.05)
    new_data = write_points(tmp_path / "more.npz", 50, 7)
    tercet("mlmt", "--model", run_directory, "--data-train", new_data, "--steps", 2, "--out", tmp_path / "next")
    assert "task1_accepted" not in predict_columns(model=tmp_path / "next")
    run_command("certify", "train", "--risk", 0.05, model=tmp_path / "next", code=2)


def test_evaluate_corrupt_certificate_fails(run_command, run_directory):
    (run_directory / "certificate.json").write_text('{"risk": 0.05')
    assert "certify again" in run_command("evaluate", "test", code=2).err


def test_evaluate_requested_coverages_are_reported_without_overwriting_run(run_command, run_directory):
    before = (run_directory / "metrics.json").read_bytes()
    assert "holds a run" in run_command("evaluate", "test", "--out", run_directory, code=2).err
    run_command("predict", "test", "--out", run_directory / "metrics.json", code=2)
    assert (run_directory / "metrics.json").read_bytes() == before
    assert "at most 100" in run_command("evaluate", "test", "--coverage", 101, code=2).err

    text = run_command("evaluate", "test", "--coverage", 100, 62.5, "--out", run_directory / "eval").out
    assert all(word in text for word in ("coverage 62.5 %", "softmax", "reservation", "AUGRC", "fixed"))
    metrics = json.loads((run_directory / "eval/metrics.json").read_text())["test"]["task1"]
    ranked, fixed = metrics["abstention"]["scores"]["softmax"]["at"], metrics["abstention"]["fixed"]
    assert ranked["100"] == fixed["100"] == pytest.approx({"coverage": 1, "error": 1 - metrics["accuracy"]})
    assert ranked["62.5"]["coverage"] == 0.625 != fixed["62.5"]["coverage"] == pytest.approx(0.625, abs=0.2)
    assert ranked["62.5"]["error"] < ranked["100"]["error"] / 2


@pytest.mark.parametrize(
    ("names", "expected_names"),
    [
        (("Item", "b"), ("Item_2", "b")),
        (("a", "a_confidence"), ("a", "a_confidence_2")),
        (("a_accepted", "a"), ("a_accepted", "a_2")),
    ],
)
def test_predict_colliding_head_names_writes_unique_columns(
    run_command, predict_columns, run_directory, names, expected_names
):
    model = load_model(run_directory)
    save_model(
        replace(model, heads=tuple(replace(h, name=n) for h, n in zip(model.heads, names, strict=True))), run_directory
    )
    run_command("certify", "calibration", "--risk", 0.05)
    columns = predict_columns()
    assert list(columns) == [
        "item",
        *(name + suffix for name in expected_names for suffix in ("", "_confidence", "_accepted")),
    ]
    assert columns["item"][5] == "5"


def test_predict_shards_and_chunks_write_each_row_once(run_command, run_directory, tmp_path, monkeypatch):
    def predict_rows(*flags):
        (tmp_path / "p.csv").unlink(missing_ok=True)
        run_command(
            "predict", tmp_path / "few.npz", "--out", tmp_path / "p.csv", "--logits", tmp_path / "p.npz", *flags
        )
        rows = [(row[0], row[1], row[3]) for row in csv.reader((tmp_path / "p.csv").read_text().splitlines())]
        with np.load(tmp_path / "p.npz") as logits:
            return rows[1:], np.hstack([logits["task1"], logits["task2"]])

    inputs = np.load(write_points(tmp_path / "few.npz", 7, 5))["x"]
    expected_rows, logits = predict_rows()
    assert logits == pytest.approx(
        np.hstack([p.logits for p in recipes.load(run_directory).predict(inputs).values()]), abs=1e-5
    )
    monkeypatch.setattr(predict, "_CHUNK_ROWS", 2)
    for shard_count in (2, 8):  # 8 shards of 7 rows leave one empty
        shards = [predict_rows("--shard", f"{index}/{shard_count}") for index in range(shard_count)]
        assert [row for rows, _ in shards for row in rows] == expected_rows
        assert np.vstack([part for _, part in shards]) == pytest.approx(logits, abs=1e-5)
    assert "I from 0" in run_command("predict", "test", "--out", tmp_path / "p.csv", "--shard", "2/2", code=2).err


def test_predict_and_evaluate_legacy_flags_are_accepted(run_command, predict_columns):
    unused = ["--gpus", "0", "--num-classes", 10, "--lr", 0.1, "--num-epoch", 2, "--kv-store", "device", "--mom", 0.9]
    flags = [*unused, "--wd", 0, "--num-examples", 9, "--num-classes-mt5", 4, "--epoch", 3, "--batch-size", 1000]
    assert np.array_equal(predict_columns(*flags)["task1"], predict_columns()["task1"])
    assert "--epoch has no effect" in run_command("evaluate", "test", *flags).err
    assert "takes no images" in run_command("evaluate", "test", "--image-shape", "3,224,224", code=2).err
    assert "batch_size" in run_command("evaluate", "test", "--batch-size", 0, code=2).err


def test_convert_certified_model_exports_documented_threshold(
    tercet, run_command, predict_columns, run_directory, tmp_path
):
    run_command("certify", "calibration", "--risk", 0.05, "--score", "softmax")
    tercet("convert", "--model", run_directory, "--format", "onnx", "--out", tmp_path / "m.onnx")
    threshold = json.loads((tmp_path / "m.onnx.json").read_text())["certificate"]["heads"]["task1"]["threshold"]
    columns = predict_columns()
    p = columns["task1_confidence"].astype(float).clip(max=1 - 1e-7)
    assert np.array_equal(np.log(p / (1 - p)) > threshold, columns["task1_accepted"] == "1")


@pytest.fixture
def rounded_copies(data_directory, tmp_path):
    """The training rows as float16."""
    train = np.load(data_directory / "train.npz")
    np.savez(tmp_path / "rounded.npz", x=train["x"].astype(np.float16), y=train["y"])
    return tmp_path / "rounded.npz"


def test_certify_rounded_training_rows_are_refused(run_command, run_directory, rounded_copies):
    assert "600 of the 600" in run_command("certify", rounded_copies, "--risk", 0.05, code=2).err
    (run_directory / "signatures.safetensors").unlink()  # they are recomputed from the data in config.yaml
    assert "600 of the 600" in run_command("certify", rounded_copies, "--risk", 0.05, code=2).err


def test_certify_shared_model_needs_exact_copies_only(tercet, run_command, run_directory, tmp_path):
    tercet("convert", "--model", run_directory, "--format", "tercet", "--out", shared := tmp_path / "shared")
    assert not (shared / "signatures.safetensors").exists()
    assert "--exact-copies-only" in run_command("certify", "calibration", "--risk", 0.05, model=shared, code=2).err
    run_command("certify", "train", "--risk", 0.05, "--exact-copies-only", model=shared, code=2)
    run_command("certify", "calibration", "--risk", 0.05, "--exact-copies-only", model=shared)
    assert "Only exact copies" in (shared / "certificate.json").read_text()


def test_evaluate_partly_seen_rows_scores_new_rows(
    data_directory, run_directory, rounded_copies, tmp_path, backend_names
):
    new, seen = np.load(data_directory / "calibration.npz"), np.load(rounded_copies)
    np.savez(tmp_path / "mixed.npz", **{key: np.concatenate([new[key], seen[key]]) for key in "xy"})
    model = recipes.load(run_directory, backend_names[0])
    assert model.evaluate(tmp_path / "mixed.npz") == model.evaluate(data_directory / "calibration.npz")
    assert model.evaluate(data_directory / "train.npz")["task1"]["count"] == 600


def test_train_from_run_inherits_signatures_and_holds_out_new_rows(
    tercet, data_directory, run_directory, tmp_path, backend_names
):
    old, new = np.load(data_directory / "train.npz"), np.load(write_points(tmp_path / "new.npz", 200, 7))
    np.savez(tmp_path / "both.npz", **{key: np.concatenate([old[key][:300], new[key]]) for key in "xy"})
    flags = ["--data-train", tmp_path / "both.npz", "--steps", 1, "--backend", backend_names[0]]
    tercet("mlmt", *flags, "--model", run_directory, "--out", tmp_path / "next")
    assert json.loads((tmp_path / "next/metrics.json").read_text())["val"]["task1"]["count"] == 20
    seen = load_model(tmp_path / "next").seen
    assert len(seen) == seen.has_signature.sum() == 800
