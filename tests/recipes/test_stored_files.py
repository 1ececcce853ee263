"""Commands keep users' files, refuse corrupt or unfinished models, and share a model without private data."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from common.model.serialization import load_model, load_run_model, save_model
from common.report import regenerate_report
from common.training.run_directory import RunDirectory
from common.utils.errors import TercetError
from common.utils.outputs import get_record_path
from recipes import load

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "compatibility/format_1"
PROBE = FIXTURE_DIRECTORY / "data/probe.csv"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(FIXTURE_DIRECTORY / "finished/multi_head", tmp_path / "run")


@pytest.mark.parametrize("has_record", [True, False])
def test_predict_corrected_label_is_kept(tercet, run, tmp_path, has_record):
    path = tmp_path / "out.csv"
    arguments = ["predict", "--model", run, "--data", PROBE, "--out", path, "--logits", tmp_path / "out.npz"]
    for _ in range(2):
        tercet(*arguments)
        for output_path in () if has_record else (path, tmp_path / "out.npz"):
            get_record_path(output_path).unlink()
    path.write_bytes(edited := path.read_bytes().replace(b",red,", b",blue,", 1))
    assert "out.csv" in tercet(*arguments, code=2).err
    assert path.read_bytes() == edited


@pytest.mark.parametrize("name", ["report.html", "report.json", "metrics.json", "coverage.csv"])
def test_evaluate_foreign_file_is_kept(tercet, run, tmp_path, name):
    (directory := tmp_path / "out").mkdir()
    (directory / name).write_text("{}")
    assert name in tercet("evaluate", "--model", run, "--data", PROBE, "--out", directory, code=2).err
    assert {path.name: path.read_text() for path in directory.iterdir()} == {name: "{}"}


@pytest.mark.parametrize(
    ("recipe", "name"), [("ska", "log.csv"), ("gamblers", "coverage.csv"), ("mlmt", "environment.json")]
)
def test_train_foreign_file_is_kept(tercet, tmp_path, recipe, name):
    (tmp_path / name).write_text("{}")
    assert name in tercet(recipe, "--data-train", PROBE, "--resume", "--out", tmp_path, code=2).err
    assert (tmp_path / name).read_text() == "{}"


@pytest.mark.charts
@pytest.mark.parametrize("note", ["", "<p>Reviewed</p>"])
def test_regenerate_report_moved_release_page_is_replaced_unless_edited(run, note):
    regenerate_report(run)
    page = (run / "report.html").read_text("utf-8").replace("<span>Predicted</span>", "<span>Said</span>") + note
    get_record_path(run / "report.html").unlink()
    path = run.rename(run.with_name("moved")) / "report.html"
    path.write_text(page, "utf-8")
    regenerate_report(path.parent)
    assert (path.read_text("utf-8") == page) == bool(note)
    assert "<span>Predicted</span>" in path.with_name("report.new.html" if note else path.name).read_text("utf-8")


def test_load_model_format_2_without_checksum_raises(run):
    save_model(load_model(run), run)
    save_file(load_file(run / "model.safetensors"), run / "model.safetensors")
    with pytest.raises(TercetError, match="checksum is missing"):
        load_model(run)


def test_load_unfinished_run_raises_unless_checkpoint_is_named(run, tmp_path):
    run_directory = RunDirectory(tmp_path / "unfinished")
    run_directory.save_checkpoint("train", 3, model := load_model(run), {"slot": np.ones(4)})
    with pytest.raises(TercetError, match=r"--resume.*step-000000003$"):
        load(run_directory.path)
    checkpoint = run_directory.path / "checkpoints/train/step-000000003"
    assert load_run_model(checkpoint).heads == model.heads
    (checkpoint / "state.safetensors").write_bytes((checkpoint / "state.safetensors").read_bytes()[:-8] + bytes(8))
    with pytest.raises(TercetError, match=r"delete .*step-000000003 and use --resume"):
        run_directory.load_checkpoint("train")


def test_convert_tercet_format_keeps_certificate_and_omits_private_data(tercet, backend_names, run, tmp_path):
    (run / "signatures.safetensors").write_text("private")
    tercet("convert", "--model", run, "--format", "tercet", "--out", shared := tmp_path / "shared")
    assert {path.stem for path in shared.iterdir()} == {"model", "seen", "abstention", "certificate"}
    content = b"".join(path.read_bytes() for path in shared.iterdir())
    assert not any(text in content for text in (b"/data/", b".png", b".csv", b".npz", b"data:image"))
    original, copy = (load(path, backend_names[0]).predict(PROBE)["colour"] for path in (run, shared))
    np.testing.assert_array_equal(copy.logits, original.logits)
    assert copy.accepted.tolist() == original.accepted.tolist()


def test_export_and_logits_unsafe_head_name_is_replaced(tercet, run, tmp_path):
    model = load_model(run)
    save_model(replace(model, heads=(replace(model.heads[0], name="../../h"),)), directory := tmp_path / "model")
    tercet("predict", "--model", directory, "--data", PROBE, "--out", run / "a.csv", "--logits", run / "a.npz")
    with np.load(run / "a.npz") as arrays:
        assert arrays.files == ["______h"]
    tercet("convert", "--model", directory, "--format", "onnx", "--out", run / "a.onnx")
    assert json.loads((run / "a.onnx.json").read_bytes())["outputs"]["______h"]["head"] == "../../h"
