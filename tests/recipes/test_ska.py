"""`tercet ska`, from the command line to its output files."""

import csv
import json
import shutil

import numpy as np
import pytest
from scipy.special import softmax

from common.model.serialization import load_model
from common.training.loop import TrainingLoop
from recipes import RunConfig, load, train
from tests.pickles import encode_sav_file
from tests.support import assert_all_close, write_images

FAST_FLAGS = ["--hidden-units", 16, "--steps", 120, "--lr", 0.05]
TEACHER_CLASSES = {"a": "1234", "b": "3456"}


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def ska(tercet, backend_names):
    return lambda *arguments, **options: tercet("ska", "--backend", backend_names[0], *arguments, **options)


def make_series(row_count, seed=0):
    """Six classes of short series, each with a different constant mean."""
    classes = np.arange(row_count) % 6 + 1
    return classes, (classes[:, None] - 3.5) / 2 + np.random.default_rng(seed).normal(size=(row_count, 6)) / 20


def write_series(path, classes, series):
    lines = (" ".join([str(name), *map(str, row)]) + "\n" for name, row in zip(classes, series, strict=True))
    with open(path, "w") as file:  # noqa: PTH123
        file.writelines(lines)
    return path


def make_probabilities(labels, classes):
    """Returns the probabilities of a teacher that favours its class nearest to the true label."""
    return softmax(-4.0 * abs(np.asarray(labels)[:, None] - [int(name) for name in classes]), axis=1)


def write_rows(path, header, rows, **dialect):
    with open(path, "w", newline="", encoding="utf-8") as file:  # noqa: PTH123
        csv.writer(file, **dialect).writerows([header, *rows])
    return path


def write_teachers(labels, teachers=TEACHER_CLASSES):
    return [
        "--teachers",
        *(write_rows(f"{n}.csv", list(c), make_probabilities(labels, c)) for n, c in teachers.items()),
    ]


def read_output(path):
    with open(path, encoding="utf-8") as file:  # noqa: PTH123
        return json.load(file) if str(path).endswith(".json") else list(csv.DictReader(file))


def read_accuracy(run, split="test"):
    return next(iter(read_output(f"{run}/metrics.json")[split].values()))["accuracy"]


@pytest.fixture
def series_flags():
    labels, values = make_series(120)
    return ["-data", write_series("series.txt", labels, values), *write_teachers(labels)]


@pytest.fixture(scope="module")
def teacher_directory(tmp_path_factory, tercet, backend_names):
    """Two teachers as run directories, from different backends, and the same two as the original's `.sav` files."""
    directory = tmp_path_factory.mktemp("teachers")
    data = write_series(directory / "old.txt", *make_series(120, seed=1))
    for (name, classes), backend in zip(TEACHER_CLASSES.items(), (backend_names[0], backend_names[-1]), strict=True):
        flags = ["--classes", *classes, "--mean", 0, "--std", 1, "--backend", backend, *FAST_FLAGS]
        tercet("slst", "--data-train", data, "--model", "lstm", *flags, "--out", directory / name)
        weights = {key.replace("heads.0", "fc"): array for key, array in load_model(directory / name).weights.items()}
        (directory / f"{name}.sav").write_bytes(encode_sav_file(weights))
    labels, values = make_series(300)
    write_series(directory / "new.txt", [f"{name:.7e}" for name in labels], values)
    return directory


def build_original_flags(directory):
    classes = ["-t_numclass", 4, 4, "-t_class", *"12343456", "-s_class", *"123456"]
    return [
        "-expname",
        "exp",
        "-t_model",
        directory / "a.sav",
        directory / "b.sav",
        *classes,
        "-data",
        directory / "new.txt",
    ]


@pytest.mark.charts
def test_ska_without_data_trains_on_builtin_sample(ska):
    result = ska("--steps", 300, "--out", "run")
    assert read_accuracy("run") > 0.85
    assert " ".join(result.out.split()).startswith("test class rows student teacher 1 teacher 2 average")


def test_ska_original_command_trains_student_and_writes_outputs(ska, teacher_directory, tmp_path):
    result = ska(*build_original_flags(teacher_directory), *FAST_FLAGS)
    assert "240 train (6 with a label), 60 test" in result.err
    assert "each class gets one, which is 2.5% of the rows" in result.err
    assert read_accuracy("output/exp") == 1
    lines = [line.replace(" %", "").split() for line in result.out.splitlines()]
    assert lines[2][:5] == ["1", "10", "100.00", "100.00", "-"]
    assert lines[-1][:3] == ["all", "60", "100.00"]
    assert all(60 < float(teacher) <= 66.67 for teacher in lines[-1][3:5])  # each has four of the six classes
    assert (tmp_path / "output/exp/plot/student_loss.png").read_bytes().startswith(b"\x89PNG")
    assert load("output/exp").predict(make_series(6)[1][:, :, None])["task1"].labels == list("123456")

    strict = ["--merge.label-every-class", "false"]
    assert (
        "(5 with a label)"
        in ska(*build_original_flags(teacher_directory), *strict, "--model", "lstm", "--steps", 1).err
    )
    assert read_accuracy("output/exp") == 1 > read_accuracy("output/exp-2")


def test_ska_original_flags_configure_student_and_trust_learner(ska, teacher_directory, tmp_path):
    student = "-lr 0.02 -ep 2 -bs 40 -layers 3 -hiddim 5 -inputsize 1 -seed 4 -plabel 0.1 --save"
    trust = "-lrTTL 0.03 -epTTL 4 -bsTTL 6 -layersTTL 1 -hiddimTTL 7"
    ska(*build_original_flags(teacher_directory), "--preset", "paper", *student.split(), *trust.split())
    run = tmp_path / "output/exp"
    assert read_output(run / "teachers.json")["labelled"] == 24
    assert {row["network"]: row["step"] for row in read_output(run / "log.csv")} == {"trust": "16", "student": "12"}
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    assert {record["stage"]: record["rate"] for record in records} == {"trust": 0.03, "student": 0.02}
    assert load_model(run).weights["lstm.weight_hh_l2"].shape == (20, 5)
    assert sorted(path.name for path in (run / "plot").glob("*.png")) == ["student_loss.png", "trust_loss.png"]


def test_teachers_run_directory_and_sav_file_give_same_targets(ska, teacher_directory):
    flags = ["-data", teacher_directory / "new.txt", "--steps", 1]
    ska(*flags, "--teachers", teacher_directory / "a", teacher_directory / "b", "--out", "runs")
    ska(
        *flags,
        "--teachers",
        teacher_directory / "a",
        teacher_directory / "b.sav",
        "-t_class",
        *"3456",
        "--out",
        "mixed",
    )
    assert read_output("runs/targets.csv") == read_output("mixed/targets.csv")


@pytest.mark.parametrize(("method", "targets"), [("auto", "soft"), ("tc", "hard")])
def test_ska_every_backend_trains_same_student(tercet, backend_names, series_flags, method, targets, tmp_path):
    flags = ["--method", method, "--targets", targets, "-epTTL", 5, "--hidden-units", 4, "--steps", 5]
    for name in backend_names:
        tercet("ska", *series_flags, *flags, "--backend", name, "--out", name)
    first, *others = (load_model(tmp_path / name).weights for name in backend_names)
    for weights in others:
        assert_all_close(weights, first, 1e-3)


@pytest.mark.parametrize("method", ["auto", "tc"])
def test_ska_disjoint_teachers_with_labels_beats_average(ska, method):
    labels, values = make_series(120)
    teachers = write_teachers(labels, {"a": "123", "b": "456"})
    flags = ["-plabel", 0.1, "--method", method, "-epTTL", 60, *FAST_FLAGS, "--out", "run"]
    ska("-data", write_series("series.txt", labels, values), *teachers, *flags)
    assert read_accuracy("run") == 1 > 0.8 > read_output("run/teachers.json")["scores"]["test"]["average"]["accuracy"]


def test_ska_changed_target_labels_give_same_student(ska, tmp_path):
    labels, values = make_series(120)
    write_series("few.txt", labels[:6], values[:6])
    teachers = write_teachers(labels)
    for name, classes in {"true": labels[6:], "shuffled": labels[6:][::-1], "none": ["?"] * 114}.items():
        target = write_series(f"{name}.txt", classes, values[6:])
        ska("--data-train", "few.txt", "--data-target", target, *teachers, *FAST_FLAGS, "--out", name)
        assert_all_close(load_model(tmp_path / name).weights, load_model(tmp_path / "true").weights, 0)
    assert read_accuracy("true", "target") == 1 > read_accuracy("shuffled", "target")


def test_uhc_changed_labelled_fraction_gives_same_student(ska, series_flags, tmp_path):
    for fraction in (0, 1):
        ska(*series_flags, "--method", "uhc", "-plabel", fraction, *FAST_FLAGS, "--out", fraction)
    assert_all_close(load_model(tmp_path / "0").weights, load_model(tmp_path / "1").weights, 0)
    assert read_accuracy("0") == 1


def test_ska_partly_labelled_file_keeps_all_labels(ska):
    labels, values = make_series(120)
    write_series("series.txt", [*labels[:30], *["?"] * 90], values)
    result = ska("-data", "series.txt", *write_teachers(labels), "--steps", 1)
    assert "114 train (24 with a label), 6 test" in result.err


def test_ska_without_labels_prints_class_counts(ska):
    labels, values = make_series(60)
    result = ska("--data-target", write_series("x.txt", ["?"] * 60, values), *write_teachers(labels), "--steps", 1)
    assert [line.split() for line in result.out.splitlines()[2:]] == [[name, "10"] for name in "123456"]


def test_ska_three_teachers_multichannel_variable_length_trains_student(ska, tmp_path):
    labels, values = make_series(90)
    header = "@problemName x\n@univariate false\n@equalLength false\n@classLabel true 1 2 3 4 5 6\n@data\n"
    truncated = [",".join(map(str, row[: 2 + n % 5])) for n, row in enumerate(values)]
    lines = [f"{row}:{row}:{name}\n" for row, name in zip(truncated, labels, strict=True)]
    for name, part in {"few": lines[:2], "many": lines[2:60], "test": lines[60:]}.items():
        (tmp_path / f"{name}.ts").write_text(header + "".join(part))
    teachers = write_teachers(labels, {"a": "321", "b": "345", "c": "56"})
    data = ["--data-train", "few.ts", "--data-target", "many.ts", "--data-test", "test.ts"]
    result = ska(*data, *teachers, "-inputsize", 2, *FAST_FLAGS, "--out", "run")
    assert read_accuracy("run") > 0.9
    assert "teacher 3" in result.out


def test_ska_class_subset_drops_other_rows(ska, series_flags):
    ska(*series_flags, "-s_class", 5, 2, *FAST_FLAGS, "--out", "run")
    scores = read_output("run/metrics.json")["test"]["task1"]
    assert (list(scores["classes"]), scores["count"], scores["accuracy"]) == (["5", "2"], 8, 1)


@pytest.mark.parametrize("method", ["auto", "tc"])
def test_ska_image_data_trains_student(ska, tercet, backend_names, tmp_path, method):
    names, colours = write_images(tmp_path, 60, size=8), ["blue", "green", "=red"]
    for file, rows in {"old": range(30), "few": range(30, 36), "many": range(36, 60)}.items():
        write_rows(f"{file}.csv", ["path", "colour"], [[names[n], colours[n % 3]] for n in rows])
    flags = ["--model", "convnet", "--steps", 30, "--batch-size", 12, "--backend", backend_names[0]]
    tercet("slst", "--data-train", "old.csv", "--classes", *colours[:2], *flags, "--out", "a")
    probabilities = [[name, *[(0.5, 0.5), (0.99, 0.01), (0.01, 0.99)][n % 3]] for n, name in enumerate(names)]
    write_rows("b.csv", ["item", *colours[1:]], probabilities[::-1])
    model_flags = ["--model", "a"] if method == "tc" else []
    data = ["--data-train", "few.csv", "--data-target", "many.csv", "--holdout", 0]
    ska("--teachers", "a", "b.csv", *data, *flags, *model_flags, "--method", method, "-epTTL", 30, "--out", "run")
    assert read_accuracy("run", "target") == 1
    assert {row["colour"] for row in read_output("run/targets.csv")} == {"blue", "green", "'=red"}
    assert np.isin(load_model(tmp_path / "a").seen_digests, load_model(tmp_path / "run").seen_digests).all()


def test_train_vectors_with_npy_teachers_trains_student(backend_names):
    labels, values = make_series(120)
    np.savez("vectors.npz", x=values, y=labels)
    for name, classes in TEACHER_CLASSES.items():
        np.save(name, make_probabilities(labels, classes))
    merge = {"data": "vectors.npz", "teachers": ["a.npy", "b.npy"], "teacher_classes": list("12343456")}
    run = train(RunConfig(recipe="ska", model="mlp", steps=150, lr=0.1, backend=backend_names[0], merge=merge))
    assert run.metrics["test"]["task1"]["accuracy"] == 1


def test_probabilities_spreadsheet_or_savetxt_format_gives_same_targets(ska, series_flags):
    ska(*series_flags, "--steps", 1, "--out", "clean")
    rows = [
        [n, *(str(p).replace(".", ",") for p in row)]
        for n, row in enumerate(make_probabilities(make_series(120)[0], "3456"))
    ]
    write_rows("b.csv", ["\ufeffItem", " 3", "4.0", "5", "6 "], [*rows, [""] * 5], delimiter=";")
    ska(*series_flags, "--steps", 1, "--out", "sheet")
    np.savetxt("b.txt", make_probabilities(make_series(120)[0], "3456"), header="3 4 5 6")
    ska(*series_flags, "--teachers", "a.csv", "b.txt", "--steps", 1, "--out", "numpy")
    assert read_output("sheet/targets.csv") == read_output("numpy/targets.csv") == read_output("clean/targets.csv")


def test_ska_interrupted_run_resumes_to_same_student(ska, series_flags, tmp_path, monkeypatch):
    flags = [*series_flags, "--method", "tc", "-epTTL", 5, "--steps", 6, "--checkpoint-seconds", 0]
    uninterrupted = ska(*flags, "--out", "whole")
    save = TrainingLoop._save_checkpoint

    def save_and_interrupt(loop, state, **options):
        save(loop, state, **options)
        if (tmp_path / "run/checkpoints/student").exists() and state.step == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(TrainingLoop, "_save_checkpoint", save_and_interrupt)
        ska(*flags, "--out", "run", code=130)
    shutil.copy("a.csv", "backup.csv")
    write_teachers(make_series(120)[0][::-1], {"a": "1234"})
    assert "the teacher 1 changed" in ska("--resume", "--out", "run", code=2).err
    shutil.copy("backup.csv", "a.csv")
    assert ska("--resume", "--out", "run").out == uninterrupted.out == ska("--resume", "--out", "run").out
    assert_all_close(load_model(tmp_path / "run").weights, load_model(tmp_path / "whole").weights, 0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-t_numclass 4 3", "the teachers have 4 4 classes, got 4 3"),
        ("-t_class 1 2 3", "(4 for a.csv, then 4 for b.csv), got 3 names"),
        ("-t_class 1 1 3 4 3 4 5 6", "got '1' twice"),
        ("-s_class 1 2 7", "no teacher has the class '7'"),
        ("-s_class 1", "two or more classes"),
        ("--teachers a.csv", "series.txt, line 5"),
        ("--teachers a.csv c.sav", "c.sav: not found"),
        ("--teachers series.txt", "sum to 1"),
        ("--method tc -plabel 0", "Label a few, or use uhc"),
        ("-t_class 1 2 3 4 5 6 7 8 -plabel 0", "No shared class connects"),
        ("-plabel 2", "labelled_share"),
        ("-inputsize 3", "-inputsize is 3, the data's is 1"),
        ("--keep best", "never chosen on its test rows"),
        ("--reward 2", "--targets hard"),
        ("--data-train series.txt", "got both"),
    ],
)
def test_ska_invalid_config_fails_without_run_directory(ska, series_flags, tmp_path, flags, message):
    base_flags = series_flags[:2] if flags.startswith("--teachers") else series_flags  # a repeated flag appends
    assert message in ska(*base_flags, *flags.split(), "--out", "run", code=2).err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("header", "rows", "message"),
    [
        ("3456", [[0.25] * 4] * 119, "expected 120 rows under a header of class names, for series.txt, got 119"),
        ("3456", [[2.0, -1, 0, 0]] * 120, "line 2: expected probabilities that sum to 1"),
        ("3456", [[0.5, 0.5, 0, ""]] * 120, "line 2: expected probabilities that sum to 1"),
        ("3456", [[0.5, 0.5, 0]] * 120, "line 2: expected 4 cells"),
        (["item", "task1", "task1_confidence"], [[0, "cat", 0.9]], "one column of probabilities for each class"),
        (["item", "5", "6"], [[119 - n, 0.5, 0.5] for n in range(120)], "the data's row order: item 0, got '119'"),
    ],
)
def test_probabilities_malformed_file_reports_error(ska, series_flags, header, rows, message):
    write_rows("b.csv", list(header), rows)
    assert message in ska(*series_flags, code=2).err


def test_probabilities_pickled_array_is_rejected(ska, series_flags):
    np.save("b.npy", np.array([[{}, {}]]))
    assert "numpy.save" in ska(*series_flags, "--teachers", "a.csv", "b.npy", code=2).err


def test_sav_teacher_without_class_names_reports_error(ska, teacher_directory):
    error = ska(
        "-t_model", teacher_directory / "a.sav", teacher_directory / "b", "-data", teacher_directory / "new.txt", code=2
    ).err
    assert "-t_class: expected class names in output order (4 for a.sav), got 0" in error
