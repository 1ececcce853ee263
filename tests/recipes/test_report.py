"""report.html: its content, size, escaping and browser layout."""

import csv
import html
import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import matplotlib as mpl
import numpy as np
import pytest

from common.data.splits import Split
from common.data.table import CheckedTable
from common.metrics.classification import compute_metrics
from common.model.heads import Head
from common.report import write_report
from common.report.data import load_report_data
from common.report.results import UNKNOWN_CLASS, compute_confusion_matrix
from recipes import load
from tests.browser import evaluate_in_browser
from tests.support import write_images

pytestmark = pytest.mark.charts

HEADS = ("<b>colour</b>", "$x$ 种类")
COLOR_CLASSES = ("<script>1</script>", "$\\frac{", "红色")
LONG_CLASSES = [f"a rather long name of class {index}" for index in range(40)]
TINY_RUN_FLAGS = ("--model", "convnet", "--epochs", 3, "--batch-size", 8)


def read_html(directory):
    return (directory / "report.html").read_text(encoding="utf-8")


def read_section(directory, section="headline"):
    """Returns the visible text of one section."""
    content = re.search(rf'id="{section}">(.*?)(</section>|<nav>)', read_html(directory), re.DOTALL)[1]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", re.sub("</?bdi>", "", content))).split())


def format_percent(fraction):
    return f"{100 * fraction:.2f} %"


def read_json(directory, name="metrics.json"):
    return json.loads((directory / name).read_bytes())


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tercet):
    """A run whose names need escaping, with one learnable head and one unlearnable head of 40 classes."""
    directory = tmp_path_factory.mktemp("shop")
    rows = [[name, COLOR_CLASSES[n % 3], LONG_CLASSES[n % 40]] for n, name in enumerate(write_images(directory, 360))]
    for name, part in {"train": rows[:120], "val": rows[120:140], "test": rows[140:220], "new": rows[220:]}.items():
        with (directory / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([["path", *HEADS], *part])
    data = [argument for name in ("train", "val", "test") for argument in (f"--data-{name}", directory / f"{name}.csv")]
    tercet("mlmt", *data, *TINY_RUN_FLAGS, "--out", directory / "<i>run")
    return SimpleNamespace(directory=directory, run=directory / "<i>run", test_rows=rows[140:220])


@pytest.fixture
def run_copy(trained, tmp_path):
    return Path(shutil.copytree(trained.run, tmp_path / "run"))


def test_report_training_run_shows_stored_metrics(trained):
    metrics = read_json(trained.run)
    mean = np.mean([head_metrics["accuracy"] for head_metrics in metrics["test"].values()])
    assert read_section(trained.run).startswith(f"{format_percent(mean)} mean accuracy of 2 heads on 80 test rows")
    for head in HEADS:
        cells = [metrics["test"][head][key] for key in ("accuracy", "mean_class_accuracy", "f1", "average_precision")]
        row = " ".join([head, *map(format_percent, cells), "80", format_percent(metrics["val"][head]["accuracy"])])
        assert row in read_section(trained.run, "scores")
        assert head in read_section(trained.run, "learning")
    assert "batch_size: 8" in read_section(trained.run, "settings")


def test_report_confusion_and_mistakes_match_predictions(trained):
    prediction = load(trained.run).predict(trained.directory / "test.csv")[HEADS[1]]
    detail = load_report_data(trained.run).results.details[1]
    pairs = [(row[2], predicted) for row, predicted in zip(trained.test_rows, prediction.labels, strict=True)]
    classes = detail.confusion.classes
    assert detail.confusion.counts == [[*(pairs.count((a, b)) for b in classes), 0] for a in classes]
    error_rows = [row for row in np.argsort(-prediction.confidence) if pairs[row][0] != pairs[row][1]][:8]
    assert [(m.item, m.label, m.answer) for m in detail.mistakes] == [
        (trained.test_rows[n][0], *pairs[n]) for n in error_rows
    ]
    assert [m.confidence for m in detail.mistakes] == pytest.approx(prediction.confidence[error_rows], abs=1e-5)


def test_report_markup_in_names_is_escaped_and_self_contained(trained):
    page = read_html(trained.run)
    assert all(link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="([^"]*)"', page))
    assert not re.search(r"<script|<b>colour|<i>run|@import|url\((?!#)", page)
    assert all(name in read_section(trained.run, "mistakes") for name in (*HEADS, *COLOR_CLASSES))


def test_report_certified_model_shows_certificate(trained, run_copy, tercet):
    before = read_section(run_copy, "mistakes")
    tercet("certify", "--model", run_copy, "--data", trained.directory / "new.csv", "--risk", 0.1)
    rule = read_json(run_copy, "certificate.json")["heads"][HEADS[0]]
    point = rule["accepted"] / rule["rows"], rule["errors"] / rule["accepted"]
    assert " ".join([HEADS[0], *map(format_percent, [*point, rule["bound"]])]) in read_section(run_copy, "certificate")
    assert f"{HEADS[1]} Not certified" in read_section(run_copy, "certificate")
    assert read_section(run_copy, "mistakes") == before

    tercet("evaluate", "--model", run_copy, "--data", trained.directory / "test.csv", "--out", out := run_copy / "eval")
    achieved = read_json(out)["test"][HEADS[0]]["certified"]
    assert load_report_data(out).certified.lines[0].curve.point == (achieved["coverage"], achieved["error"])
    assert read_section(out, "mistakes") == before

    tercet(
        "certify", "--model", run_copy, "--data", trained.directory / "new.csv", "--risk", 0.1, "--whole-row", code=1
    )
    assert "Not certified" in read_section(run_copy) and "Whole row Not certified" in read_section(
        run_copy, "certificate"
    )


def test_report_training_rows_evaluated_shows_warning(trained, tmp_path, tercet):
    tercet("evaluate", "--model", trained.run, "--data", trained.directory / "train.csv", "--out", tmp_path)
    assert "already seen 120 of these rows" in read_section(tmp_path) and "already seen" not in read_section(
        trained.run
    )


def test_report_model_without_run_shows_certificate(trained, run_copy, tercet):
    for name in ("config.yaml", "report.html", "report.json"):
        (run_copy / name).unlink()
    tercet("certify", "--model", run_copy, "--data", trained.directory / "new.csv", "--risk", 0.1)
    assert "accepted, with at most 10 % wrong" in read_section(run_copy)


def test_report_adaptation_run_shows_accuracies_and_decisions(trained, tmp_path, tercet):
    tercet("bnm", "--model", trained.run, "--data-target", trained.directory / "new.csv", "--out", tmp_path)
    section = read_section(tmp_path, "adaptation")
    for head, head_metrics in read_json(tmp_path)["target"].items():
        assert (
            f"{head} {format_percent(head_metrics['unadapted_accuracy'])} {format_percent(head_metrics['accuracy'])}"
            in section
        )
    assert all(decision["reason"] in section for decision in read_json(tmp_path, "adaptation.json"))


def test_report_unlabelled_run_shows_not_scored(trained, tmp_path, tercet):
    (paths := trained.directory / "paths.csv").write_text("\n".join(["path", *(row[0] for row in trained.test_rows)]))
    tercet("bnm", "--model", trained.run, "--data-target", paths, "--out", tmp_path)
    assert read_section(tmp_path).startswith("Not scored") and "cannot be measured" in read_section(
        tmp_path, "adaptation"
    )


def test_report_merge_run_compares_student_with_teachers(tmp_path, tercet):
    tercet("ska", "--model", "lstm", "--epochs", 1, "--out", tmp_path)
    section, (student,) = read_section(tmp_path, "teachers"), read_json(tmp_path)["test"].values()
    assert f"Student {len(student['classes'])} {format_percent(student['accuracy'])}" in section
    assert (
        f"average {format_percent(read_json(tmp_path, 'teachers.json')['scores']['test']['average']['accuracy'])}"
        in section
    )
    assert 'src="data:image/png' in read_html(tmp_path)


def test_report_reward_sweep_lists_each_reward(trained, tmp_path, tercet):
    data = ("--data-train", trained.directory / "train.csv", "--columns", HEADS[1])
    tercet("gamblers", *data, *TINY_RUN_FLAGS, "--rewards", 2.5, 7, "--out", tmp_path)
    assert re.search(r" 2\.5 val .* 7 val ", read_section(tmp_path, "rewards"))
    assert {"softmax", "reservation"} <= {curve.score for curve in load_report_data(tmp_path).results.curves}


def test_report_render_failure_only_warns(trained, tmp_path, tercet, monkeypatch):
    monkeypatch.setattr("common.report.page.render_page", lambda *_: 1 / 0)
    result = tercet("mlmt", "--data-train", trained.directory / "val.csv", *TINY_RUN_FLAGS, "--out", tmp_path)
    assert "report.html was not written" in result.err and "accuracy" in result.out
    assert load(tmp_path).predict([trained.directory / "0.png"])[HEADS[0]].labels[0] in COLOR_CLASSES


def write_logits_report(directory, heads, logits, labels, item="row"):
    """Writes the report for `logits`. Metrics on the first 100 rows are enough for its tables."""
    zeros, model = (
        np.zeros(len(logits), np.uint64),
        SimpleNamespace(
            graph=SimpleNamespace(nodes=()), input_kind="vector", heads=heads, seen_digests=np.zeros(0, np.uint64)
        ),
    )
    table = CheckedTable(Path(item), [item] * len(logits), zeros, zeros[:, None], (), False, zeros, zeros, zeros, zeros)
    metrics = compute_metrics(heads, {"out": logits[:100]}, {name: column[:100] for name, column in labels.items()})
    write_report(directory, model, {"test": Split(table, labels)}, {"test": {"out": logits}}, {"test": metrics})


@pytest.mark.parametrize(
    ("head_count", "class_count", "row_count"), [(1000, 2, 200), (1, 1000, 3000), (1, 10, 1_000_000)]
)
def test_report_large_inputs_size_stays_bounded(tmp_path, head_count, class_count, row_count):
    rng, kind = np.random.default_rng(0), "sigmoid" if head_count > 1 else "softmax"
    heads = [Head(f"head {n}", kind, tuple(map(str, range(class_count))), "", "out", n) for n in range(head_count)]
    logits = rng.standard_normal((row_count, max(head_count, class_count)), np.float32)
    labels = {head.name: head.get_softmax_logits({"out": logits}).argmax(axis=1) for head in heads}
    labels[heads[-1].name][::4] = 1
    write_logits_report(tmp_path, heads, logits, labels)
    assert len(read_html(tmp_path)) < 150_000 and (tmp_path / "report.json").stat().st_size < 100_000
    error_count = np.count_nonzero(
        labels[heads[-1].name] != heads[-1].get_softmax_logits({"out": logits}).argmax(axis=1)
    )
    assert f"{heads[-1].name} {error_count:,} wrong of {row_count:,}" in read_section(tmp_path, "mistakes")
    assert ("random sample" in read_section(tmp_path, "coverage")) == (head_count == 1)


def test_report_unusual_labels_names_and_rcparams_renders(tmp_path):
    heads = [Head(name, "softmax", ("a" * 10**6, "b"), "", "out") for name in ("scored", "unlabelled")]
    labels = {"scored": np.array([0, 2, -1]), "unlabelled": np.full(3, -1)}
    with mpl.rc_context({"text.usetex": True}):
        write_logits_report(tmp_path, heads, np.float32([[1, 0]] * 3), labels, item="caf\udce9.png")
        assert mpl.rcParams["text.usetex"]
    assert read_section(tmp_path).startswith("50.00 %") and len(read_html(tmp_path)) < 50_000
    assert f"Label {UNKNOWN_CLASS}" in read_section(tmp_path, "mistakes") and "caf\\udce9.png" in read_section(
        tmp_path, "mistakes"
    )


def test_confusion_matrix_many_classes_keeps_most_frequent_errors():
    labels, predictions = np.r_[np.arange(100), [97] * 5, [98] * 2], np.r_[np.arange(100), [99] * 5, [50] * 2]
    matrix = compute_confusion_matrix([str(index) for index in range(100)], labels, predictions)
    assert matrix.pairs == [("97", "99", 5), ("98", "50", 2)]
    assert (matrix.classes[-4:], len(matrix.classes), matrix.left_out) == (["50", "97", "98", "99"], 40, 60)
    assert matrix.counts[-3][-4:] == [1, 0, 5, 0]


def test_tensorboard_resumed_run_logs_each_step_once(trained, tmp_path, tercet):
    from tensorboardX.proto.event_pb2 import Event

    tercet("mlmt", "--data-train", trained.directory / "train.csv", *TINY_RUN_FLAGS, "--tensorboard", "--out", tmp_path)
    log = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    for _ in ("events of the run", "events rewritten by --resume"):
        (path,), events = (tmp_path / "tensorboard").iterdir(), []
        data = path.read_bytes()
        while data:  # a length, the event, and a checksum after each
            end = 12 + int.from_bytes(data[:8], "little")
            events, data = [*events, Event.FromString(data[12:end])], data[end + 4 :]
        losses = [(e.step, v.simple_value) for e in events for v in e.summary.value if v.tag == "train/loss"]
        assert losses == [(record["step"], pytest.approx(record["loss"])) for record in log]
        tercet("mlmt", "--resume", "--out", tmp_path)


def test_tensorboard_missing_library_fails_before_run(tmp_path, tercet, monkeypatch):
    monkeypatch.setattr("common.training.tensorboard.find_spec", lambda _: None)
    assert ".[tensorboard]" in tercet("mlmt", "--tensorboard", "--out", tmp_path / "run", code=2).err
    assert not (tmp_path / "run").exists()


@pytest.mark.browser
def test_report_desktop_and_phone_widths_fit_viewport(trained, run_copy, tmp_path, tercet):
    tercet("certify", "--model", run_copy, "--data", trained.directory / "new.csv", "--risk", 0.1)
    function = """({document: page}) => {
        const all = selector => [...page.querySelectorAll(selector)];
        const overflows = element => element.scrollWidth > element.clientWidth;
        return {
            pageOverflows: overflows(page.documentElement),
            overflowCount: all(".detail .scroll").filter(overflows).length,
            headline: page.querySelector(".lead").getBoundingClientRect().bottom,
            imageWidths: all("img").map(image => image.naturalWidth),
            charts: all("svg").map(chart => chart.getBoundingClientRect().width),
            fontSize: Math.min(...all(".matrix td").map(cell => parseFloat(getComputedStyle(cell).fontSize))),
            text: page.body.innerText,
        };
    }"""
    desktop, phone = evaluate_in_browser(run_copy / "report.html", function, [1280, 375], tmp_path)
    assert not desktop["overflowCount"]
    for layout in (desktop, phone):
        assert not layout["pageOverflows"] and layout["headline"] < 300 and layout["fontSize"] >= 10
        assert set(layout["imageWidths"]) == {16} and len(layout["charts"]) == 4 and min(layout["charts"]) > 300
        assert all(name in layout["text"] for name in (*HEADS, *COLOR_CLASSES))
