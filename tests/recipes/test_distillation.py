"""`--teacher`: the loss, and runs on images and series."""

import json
import shutil

import numpy as np
import pytest
from scipy.special import expit, log_expit, log_softmax, softmax

from common.config.optimizer import OptimizerConfig
from common.graph.builder import GraphBuilder
from common.graph.nodes import Dense
from common.model.heads import Head
from common.model.serialization import load_model, save_model
from common.objectives.distill import DistillationLoss, compute_soft_targets
from common.objectives.term import SOURCE, BatchContext
from common.training.run_directory import RunDirectory
from common.utils.errors import TercetError
from tests.pretrained.support import ROOT
from tests.support import assert_all_close, assert_close, create_learner, write_images


@pytest.mark.parametrize("kind", ["softmax", "sigmoid"])
def test_distillation_loss_temperature_and_weights_match_formula(backend, kind):
    x, teacher_logits = np.random.default_rng(0).normal(size=(2, 5, 3)).astype(np.float32)
    builder = GraphBuilder((3,))
    head = Head("y", kind, ("a", "b"), "y", builder.add(Dense, "out", units=3), reward=1.5 * (kind == "softmax"))
    weights = np.array([0.5, 1, 2] if kind == "sigmoid" else [0.5])
    term = DistillationLoss(head, SOURCE, "targets", 2.0, tuple(weights))
    labels = {SOURCE: {"targets": compute_soft_targets(head, teacher_logits, 2.0)}}
    initial = {"out.weight": np.eye(3, dtype=np.float32), "out.bias": np.zeros(3, np.float32)}
    optimizer = OptimizerConfig(kind="sgd", momentum=0, weight_decay=0)
    learner = create_learner(backend, builder.build(), initial, [term], optimizer)
    (loss,) = learner.step({SOURCE: x, **term.prepare_batch(BatchContext(0, 1, None, {}, labels))}, 1.0).values()
    if kind == "sigmoid":
        p, q = expit(teacher_logits / 2), expit(x / 2)
        expected = -p * log_expit(x / 2) - (1 - p) * log_expit(-x / 2)
    else:
        p, q = softmax(teacher_logits / 2, axis=1), softmax(x / 2, axis=1)
        expected = -p * log_softmax(x / 2, axis=1)
    assert float(loss) == pytest.approx(4 * (expected * weights).sum() / 5, rel=1e-5)
    assert_close(learner.get_state().weights["out.bias"], 2 * weights * (p - q).mean(axis=0), 1e-4)


@pytest.fixture(scope="module")
def directory(tmp_path_factory, tercet, backend_names):
    """Images, their lists, and a transformer teacher with an abstaining head and two sigmoid heads."""
    directory = tmp_path_factory.mktemp("distillation")
    names, colours = write_images(directory / "images", 90), ("Blue", "Green", "Red")
    rows = [f"images/{name},{colours[i % 3]},{int(i % 3 == 0)},{int(i % 3 != 1)}\n" for i, name in enumerate(names)]
    for name, part in (("train", rows[:30]), ("new", rows[30:60]), ("test", rows[60:])):
        (directory / f"{name}.csv").write_text("path,colour,cold,dark\n" + "".join(part))
    (directory / "unlabelled.csv").write_text("path\n" + "".join(f"images/{name}\n" for name in names[30:60]))
    heads = ["--heads.colour.reward", 2.5, "--heads.cold.kind", "sigmoid", "--heads.dark.kind", "sigmoid"]
    options = ["--model", ROOT / "dinov2", "--image-size", 32, "--freeze", "none", "--steps", 40, "--lr", 0.02]
    options += ["--backend", backend_names[0], "--out", directory / "teacher"]
    tercet("mlmt", "--data-train", directory / "train.csv", *heads, *options)
    return directory


@pytest.fixture(scope="module")
def flags(directory, backend_names):
    return ["--teacher", directory / "teacher", "--model", "convnet", "--batch-size", 8, "--backend", backend_names[0]]


def test_teacher_unlabelled_rows_student_matches_all_heads(tercet, directory, flags, tmp_path):
    data = ["--data-target", directory / "unlabelled.csv", "--data-test", directory / "test.csv"]
    result = tercet("mlmt", *flags, *data, "--steps", 40, "--out", tmp_path)
    student, teacher = load_model(tmp_path), load_model(directory / "teacher")
    assert student.heads == teacher.heads
    assert (student.image.height, teacher.image.height) == (16, 32)
    expected = {"rows": 30, "student": 1.0, "teacher": 1.0, "agreement": 1.0}
    comparison = json.loads((tmp_path / "distillation.json").read_text())
    assert comparison == {"test": dict.fromkeys(["colour", "cold", "dark"], expected)}
    assert result.out.splitlines()[-1].split() == ["mean", *["100.00", "%"] * 3]
    assert len(student.seen_digests) == 60
    assert np.isin(teacher.seen_digests, student.seen_digests).all()
    tercet("certify", "--model", tmp_path, "--data", directory / "train.csv", "--risk", 0.2, *flags[-2:], code=2)


def test_teacher_only_unlabelled_training_file_reports_agreement(tercet, directory, flags, tmp_path):
    result = tercet("mlmt", *flags, "--data-train", directory / "unlabelled.csv", "--steps", 2, "--out", tmp_path)
    assert result.out.split()[:5] == ["train", "rows", "student", "teacher", "agreement"]
    assert json.loads((tmp_path / "distillation.json").read_text())["train"]["colour"]["student"] is None


def test_teacher_resume_equals_uninterrupted_run(tercet, directory, flags, tmp_path, monkeypatch):
    teacher = shutil.copytree(directory / "teacher", tmp_path / "teacher")
    command = ["mlmt", *flags[2:], "--teacher", teacher, "--data-train", directory / "train.csv", "--steps", 4]
    command += ["--data-target", directory / "new.csv"]
    whole = tercet(*command, "--out", tmp_path / "whole")
    history = json.loads((tmp_path / "whole/metrics.jsonl").read_text().splitlines()[0])
    assert len(history["losses"]) == 4  # soft targets and labels, for each of two output nodes
    save_checkpoint = RunDirectory.save_checkpoint

    def save_and_stop(*arguments):
        save_checkpoint(*arguments)
        raise TercetError("stopped")

    with monkeypatch.context() as patch:
        patch.setattr(RunDirectory, "save_checkpoint", save_and_stop)
        tercet(*command, "--checkpoint-seconds", 0, "--out", tmp_path / "resumed", code=2)
    model = load_model(teacher)
    save_model(model.replace_weights({"norm.bias": model.weights["norm.bias"] + 1}), teacher)
    assert "the teacher changed" in tercet("mlmt", "--resume", "--out", tmp_path / "resumed", code=2).err
    save_model(model, teacher)
    assert tercet("mlmt", "--resume", "--out", tmp_path / "resumed").out == whole.out
    assert_all_close(load_model(tmp_path / "resumed").weights, load_model(tmp_path / "whole").weights, 0)


def test_teacher_series_default_student_fits_soft_targets(tercet, backend_names, tmp_path):
    rng, classes = np.random.default_rng(0), np.arange(40) % 2
    for name in ("old", "new", "test"):
        series = np.sin(np.arange(24) * (0.3 + classes[:, None])) + rng.normal(0, 0.1, (40, 24))
        np.savetxt(tmp_path / f"{name}.tsv", np.column_stack([classes, series]), "%g", "\t")
    common_flags = ["--data-test", tmp_path / "test.tsv", "--backend", backend_names[0]]
    tercet("slst", "--data-train", tmp_path / "old.tsv", *common_flags, "--out", tmp_path / "teacher")
    data = ["--teacher", tmp_path / "teacher", "--data-target", tmp_path / "new.tsv", "--steps", 2]
    tercet("slst", *data, *common_flags, "--out", tmp_path / "student")
    (values,) = json.loads((tmp_path / "student/distillation.json").read_text())["test"].values()
    assert values == {"rows": 40, "student": 1.0, "teacher": 1.0, "agreement": 1.0}


@pytest.mark.parametrize(
    ("label", "extra_flags", "message"),
    [
        ("Pink", [], "The student has the classes of --teacher"),
        ("Red", ["--reward", 2], "--reward: the student has the heads of --teacher"),
        ("Red", ["--adapt.method", "bnm"], "does not combine with --adapt"),
        (None, [], "Give --data-train or --data-target"),
    ],
)
def test_teacher_invalid_input_exits_before_training(tercet, directory, flags, tmp_path, label, extra_flags, message):
    (tmp_path / "rows.csv").write_text(f"path,colour\n{directory}/images/0.png,{label}\n")
    data = ["--data-train", tmp_path / "rows.csv"] if label else []
    assert message in tercet("mlmt", *flags, *data, *extra_flags, "--out", tmp_path / "run", code=2).err
    assert not (tmp_path / "run").exists()
