"""Seen rows across shared, moved and closed-form models, and the value ranges of a model that stores none."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from safetensors.numpy import save_file

import recipes
from common.certification.independence import check_calibration_accuracy
from common.data.value_ranges import infer_value_ranges
from common.metrics.margins import MARGINS_FILE, load_margin_references
from common.model.serialization import load_model
from common.preparation.seen_rows import load_format_1_digests, recover_seen_rows
from common.utils.errors import TercetError
from common.utils.files import load_arrays

RELEASED_DIRECTORY = Path(__file__).parents[1] / "compatibility/format_1"


def write_vectors(path, seed, dtype=np.float32):
    rng = np.random.default_rng(seed)
    labels = np.arange(60) % 2
    np.savez(path, x=(3 * np.eye(2, 6)[labels] + rng.normal(size=(60, 6))).astype(dtype), y=labels)
    return path


@pytest.fixture(scope="module")
def project(tmp_path_factory, tercet, backend_names):
    directory = tmp_path_factory.mktemp("project")
    train, rounded = write_vectors(directory / "train.npz", 0), write_vectors(directory / "rounded.npz", 0, np.float16)
    flags = ["--data-train", train, "--data-test", rounded, "--steps", 2, "--backend", backend_names[0]]
    tercet("slst", *flags, "--out", directory / "run")
    return directory


def test_train_test_split_of_inexact_copies_is_replaced_by_holdout(project):
    metrics = json.loads((project / "run/metrics.json").read_bytes())
    assert {split: heads["task1"]["count"] for split, heads in metrics.items()} == {"val": 6}


def test_certify_descendant_of_shared_model_needs_exact_copies_only(tercet, project, tmp_path, backend_names):
    tercet("convert", "--model", project / "run", "--format", "tercet", "--out", tmp_path / "shared")
    flags = ["--data-train", write_vectors(tmp_path / "more.npz", 1), "--steps", 1, "--backend", backend_names[0]]
    tercet("slst", *flags, "--model", tmp_path / "shared", "--out", tmp_path / "next")
    with pytest.raises(TercetError, match=r"60 of the 120 .* --exact-copies-only"):
        recipes.load(tmp_path / "next", backend_names[0]).certify(project / "rounded.npz", 0.5)


def test_train_closed_form_records_validation_rows(tercet, tmp_path, backend_names):
    np.savez(tmp_path / "series.npz", x=np.random.default_rng(0).normal(size=(20, 12, 1)), y=np.arange(20) % 2)
    flags = ["--data-train", tmp_path / "series.npz", "--model", "rocket", "--backend", backend_names[0]]
    tercet("slst", *flags, "--out", tmp_path / "run")
    assert np.bincount(load_model(tmp_path / "run").seen.usages).tolist() == [0, 0, 2, 18]


def test_recover_seen_rows_moved_released_project_finds_training_data(tmp_path):
    assert recover_seen_rows(RELEASED_DIRECTORY / "finished/series").has_signature.tolist() == [True] * 64
    alone = shutil.copytree(RELEASED_DIRECTORY / "finished/series", tmp_path / "a/b/c/series")
    assert not recover_seen_rows(alone).has_signature.any()
    assert len(load_format_1_digests(alone)) == 64


def test_certify_released_run_without_training_data_accepts_new_rows(tmp_path, backend_names):
    alone = shutil.copytree(RELEASED_DIRECTORY / "finished/series", tmp_path / "a/b/c/series")
    (alone / "report.json").unlink()
    model, data = recipes.load(alone, backend_names[0]), RELEASED_DIRECTORY / "data/series_calibration.npz"
    assert "Only exact copies" in " ".join(model.certify(data, 0.4).assumptions)
    (alone / "metrics.json").write_text(json.dumps({"val": {"task1": {"accuracy": 0.1, "count": 200}}}))
    with pytest.raises(TercetError, match="may be copies of training rows"):
        model.certify(data, 0.4)


def test_check_calibration_accuracy_only_significant_excess_is_refused(tmp_path):
    (tmp_path / "metrics.json").write_text(json.dumps({"val": {"kind": {"accuracy": 0.91, "count": 200}}}))
    check_calibration_accuracy({"kind": {"accuracy": 0.94, "count": 600}}, tmp_path)
    with pytest.raises(TercetError, match=r"99\.0% on the calibration rows, but 91\.0%"):
        check_calibration_accuracy({"kind": {"accuracy": 0.99, "count": 600}}, tmp_path)


def test_load_margin_references_stripped_checksum_is_refused(project, tmp_path):
    directory = shutil.copytree(project / "run", tmp_path / "run")
    save_file(load_arrays(directory / MARGINS_FILE), directory / MARGINS_FILE)
    with pytest.raises(TercetError, match="checksum is missing"):
        load_margin_references(directory, ["task1"])


@pytest.mark.parametrize(
    ("maxima", "expected"),
    [([4000, 3000, 700, 200], {"integer_range": (0, 4095)}), ([65535, 60000, 4090, 4095, 3000], {})],
)
def test_infer_value_ranges_distinguishes_dark_images_from_mixed_depths(maxima, expected):
    extrema = np.full((len(maxima), 2, 2), np.nan)
    extrema[:, 0] = [(0, maximum) for maximum in maxima]
    assert infer_value_ranges(extrema) == expected


def test_predict_dark_16_bit_image_on_8_bit_model_matches_8_bit_image(tercet, tmp_path, backend_names):
    images = np.random.default_rng(0).integers(0, 256, (8, 16, 16, 3), np.uint8)
    images[0] //= 8
    np.savez(tmp_path / "train.npz", x=images, y=np.arange(8) % 2)
    flags = ["--model", "convnet", "--steps", 1, "--holdout", 0, "--backend", backend_names[0]]
    tercet("slst", "--data-train", tmp_path / "train.npz", *flags, "--out", tmp_path / "run")
    paths = [tmp_path / f"{index}.png" for index in range(2)]
    for path, image in zip(paths, images, strict=False):
        cv2.imwrite(str(path), image[..., ::-1].astype(np.uint16) * 257)
    model = recipes.load(tmp_path / "run", backend_names[0])
    np.testing.assert_array_equal(model.predict(paths)["task1"].logits, model.predict(images[:2])["task1"].logits)
