"""The four multi-task recipes, `predict` and `evaluate`, through the command line and the Python API."""

import csv
import json

import numpy as np
import pytest
import yaml

from common.model.serialization import load_model
from recipes import RunConfig, TercetError, load, train
from tests.support import write_images, write_lst

QUICK_FLAGS = ["--model", "convnet", "--steps", 2]
EXPECTED_HEADS = {
    "slst": ["task1"],
    "slmt": ["task1", "task2"],
    "mlst": ["label1", "label2", "label3"],
    "mlmt": ["task1", "task2", "task3"],
}


def read_metrics(run):
    return json.loads((run / "metrics.json").read_text())


def read_csv_rows(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("recipe", EXPECTED_HEADS)
def test_recipe_built_in_sample_reaches_accuracy(tercet, backend_name, recipe, tmp_path):
    result = tercet(recipe, "--backend", backend_name, "--epochs", 3, "--out", tmp_path)
    metrics = read_metrics(tmp_path)["test"]
    assert list(metrics) == EXPECTED_HEADS[recipe]
    for head, head_metrics in metrics.items():
        assert head_metrics["count"] == 500
        assert head_metrics["accuracy"] > 0.85
        assert f"{100 * head_metrics['accuracy']:.2f} %" in next(
            line for line in result.out.splitlines() if line.startswith(head) and " 500 " in line
        )


@pytest.fixture(scope="module")
def catalog(tmp_path_factory):
    """A directory with CSV files that have class names, a yes/no tag and missing labels."""
    directory = tmp_path_factory.mktemp("catalog")
    for split, count, seed in (("train", 60, 0), ("test", 9, 1)):
        lines = ["path,Colour,size,sale"]
        for n, name in enumerate(write_images(directory / split, count, seed=seed)):
            colour = "" if n == 4 else ["=1+1", "grün", "no"][n % 3]
            lines.append(f"{split}/{name},{colour},{10 * (n % 3) + 10},{'yes' if n % 3 else 'no'}")
        (directory / f"{split}.csv").write_text("\n".join(lines), encoding="utf-8")
    (directory / "heads.yaml").write_text(
        "model: convnet\nsteps: 60\nbatch-size: 12\nlr: 5e-3\nheads:\n  sale: {kind: sigmoid, weight: 2}\n"
        "  large: {column: size, threshold: 25}\n  plain: {column: colour, mapping: {no: yes, grün: no, =1+1: null}}\n",
        encoding="utf-8",
    )
    return directory


def test_mlmt_mixed_heads_train_predict_and_evaluate(tercet, backend_name, catalog, tmp_path):
    run, data = tmp_path / "run", ["--data-train", catalog / "train.csv", "--data-test", catalog / "test.csv"]
    tercet("mlmt", "--config", catalog / "heads.yaml", *data, "--backend", backend_name, "--out", run)
    metrics = read_metrics(run)["test"]
    assert {head: (m["count"], m["accuracy"]) for head, m in metrics.items()} == {
        "Colour": (8, 1.0),
        "size": (9, 1.0),
        "sale": (9, 1.0),
        "large": (9, 1.0),
        "plain": (5, 1.0),
    }

    model = ["--model", run, "--data", catalog / "test.csv", "--backend", backend_name]
    tercet("predict", *model, "--out", tmp_path / "p.csv", "--logits", tmp_path / "p.npz")
    rows = read_csv_rows(tmp_path / "p.csv")
    assert list(rows[0])[:3] == ["item", "Colour", "Colour_confidence"]
    assert [row["item"] for row in rows] == [f"test/{n}.png" for n in range(9)]
    assert [[row[head] for head in ("Colour", "size", "sale", "large")] for row in rows[:3]] == [
        ["'=1+1", "10", "no", "0"],
        ["grün", "20", "yes", "0"],
        ["no", "30", "yes", "1"],
    ]
    shapes = {head: logits.shape for head, logits in np.load(tmp_path / "p.npz").items()}
    assert shapes == {"Colour": (9, 3), "size": (9, 3), "sale": (9, 1), "large": (9, 2), "plain": (9, 2)}

    (catalog / "corrected.csv").write_bytes((tmp_path / "p.csv").read_bytes())
    retrained = tercet("mlmt", "--data-train", catalog / "corrected.csv", "--model", run, "--print-config")
    assert "Colour (3 classes): =1+1 3, grün 3, no 3." in retrained.err

    tercet("evaluate", *model, "--out", tmp_path / "scored")
    for head, head_metrics in read_metrics(tmp_path / "scored")["test"].items():
        assert (head_metrics["count"], head_metrics["accuracy"]) == (metrics[head]["count"], 1.0)


def test_python_api_vector_inputs_predicts_labels(backend_name, tmp_path):
    rng = np.random.default_rng(0)
    labels = np.arange(90) % 3
    x = (np.eye(3, 8)[labels] * 400 + rng.normal(1000, 40, (90, 8))).astype(np.float32)
    np.savez(tmp_path / "train.npz", x=x[:60], y=labels[:60])
    run = train(
        RunConfig(
            recipe="slst", data_train=tmp_path / "train.npz", steps=150, backend=backend_name, out=tmp_path / "run"
        )
    )
    assert run.metrics["val"]["task1"]["count"] == 6
    assert load(run.path, backend_name).predict(x[60:])["task1"].labels == [str(label) for label in labels[60:]]


def test_mlmt_original_tool_flags_map_to_config(tercet, digits, tmp_path):
    for name in ("tasks_train.lst", "tasks_val.lst"):
        (tmp_path / name).write_bytes((digits / name).read_bytes())
    lists = ["--data-train", tmp_path / "tasks_train.lst", "--data-val", tmp_path / "tasks_val.lst"]
    flags = (
        "--model convnet --epoch 0 --num-epoch 1 --batch-size 250 --lr 0.001 --mom 0.8 --wd 0.0001 --num-examples 246"
    )
    flags += " --num-labels 3 --num-classes-mt1 26 --num-classes-mt3 8 --kv-store device --image-shape 3,12,16 --gpus="
    roots = ["--image-train", digits, "--image-val", digits]
    tercet("mlmt", *flags.split(), *lists, *roots, "--save-result", tmp_path / "coat")
    config, model = yaml.safe_load((tmp_path / "coat/config.yaml").read_text()), load_model(tmp_path / "coat")
    assert [len(head.classes) for head in model.heads] == [26, 2, 8]
    assert model.graph.input_shape == (12, 16, 3)
    assert (config["epochs"], config["lr"], config["device"]) == (1, 0.001, "cpu")
    assert config["optimizer"].items() >= {"kind": "sgd", "momentum": 0.8, "weight_decay": 1e-4}.items()
    assert config["schedule"].items() >= {"kind": "step", "milestones": [5, 10, 15], "epoch_rows": 246}.items()


def test_print_config_used_as_config_reproduces_run(tercet, digits, tmp_path):
    flags = ["--data-train", digits / "digit_val.lst", "--threshold", 4, "--heads.task2.weight", 0.5, *QUICK_FLAGS]
    (tmp_path / "printed.yaml").write_text(tercet("slmt", *flags, "--print-config").out)
    tercet("slmt", *flags, "--out", tmp_path / "a")
    tercet("slmt", "--config", tmp_path / "printed.yaml", "--out", tmp_path / "b")
    for name in ("config.yaml", "model.json", "model.safetensors"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()


def test_preset_paper_sets_original_hyperparameters(tercet, digits):
    flags = ["--preset", "paper", "--model", "resnet18", "--data-train", digits / "digit_val.lst", "--print-config"]
    config = yaml.safe_load(tercet("slst", *flags).out)
    assert (config["image_size"], config["epochs"], config["freeze"]) == ([224, 224], 30, "none")
    assert (config["optimizer"]["kind"], config["optimizer"]["new_layer_rate"]) == ("sgd", 1)


@pytest.mark.charts
def test_slst_from_run_with_fewer_classes_keeps_class_weights(tercet, digits, tmp_path):
    data = ["--data-train", digits / "digit_val.lst"]
    tercet("slst", *data, "--classes", 7, 3, *QUICK_FLAGS, "--out", tmp_path / "a")
    tercet("slst", *data, "--model", tmp_path / "a", "--steps", 1, "--lr", 1e-12, "--out", tmp_path / "b")
    first, second = load_model(tmp_path / "a"), load_model(tmp_path / "b")
    assert (first.heads[0].classes, len(second.heads[0].classes)) == (("7", "3"), 10)
    np.testing.assert_allclose(second.weights["heads.0.weight"][:2], first.weights["heads.0.weight"], atol=1e-8)
    assert second.heads[0].classes[:3] == ("7", "3", "0")
    assert set(first.seen_digests) < set(second.seen_digests)
    arguments = ["slst", *data, "--model", tmp_path / "a", "--print-config"]
    assert yaml.safe_load(tercet(*arguments, "--resize.fit", "crop").out)["resize"]["fit"] == "crop"
    assert "keeps its training values" in tercet(*arguments, "--mean", 0, code=2).err


def test_slst_tiny_dataset_unknown_test_class_counts_as_error(tercet, backend_name, tmp_path):
    names = write_images(tmp_path, 6)
    train_list = write_lst(tmp_path / "train.lst", [[0], [1], [0]], names[:3])
    test_list = write_lst(tmp_path / "test.lst", [[2], [2], [2]], names[3:])
    data = ["--data-train", train_list, "--data-test", test_list]
    result = tercet("slst", *data, *QUICK_FLAGS, "--backend", backend_name, "--out", tmp_path / "run")
    assert "3 rows have a class that training lacks" in result.err
    assert read_metrics(tmp_path / "run")["test"]["task1"].items() >= {"count": 3, "accuracy": 0}.items()


def test_keep_best_worse_last_epoch_saves_best_epoch(tercet, digits, tmp_path):
    data = ["--data-train", digits / "digit_val.lst", "--data-val", digits / "digit_test.lst", "--model", "convnet"]
    diverging_schedule = ["--schedule.kind", "step", "--schedule.milestones", 4, "--schedule.gamma", 200]
    tercet("slst", *data, *diverging_schedule, "--epochs", 5, "--keep", "best", "--out", tmp_path)
    history = [
        json.loads(line)["val_accuracy"]["task1"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()
    ]
    assert history[-1] < max(history) == read_metrics(tmp_path)["val"]["task1"]["accuracy"]


def test_holdout_with_id_column_keeps_its_size(tercet, tmp_path):
    lines = (f"{name},SKU{n},{n % 3}\n" for n, name in enumerate(write_images(tmp_path, 100)))
    (csv_path := tmp_path / "stock.csv").write_text("path,sku,kind\n" + "".join(lines))
    assert "'sku' is left out: it has 100 different values" in tercet("check", "--data", csv_path).err
    tercet("mlmt", "--data-train", csv_path, "--columns", "kind", *QUICK_FLAGS, "--out", tmp_path / "run")
    assert read_metrics(tmp_path / "run")["val"]["kind"]["count"] == 10


def test_predict_unrelated_output_file_is_not_overwritten(tercet, catalog, tmp_path):
    tercet("mlmt", "--data-train", catalog / "train.csv", *QUICK_FLAGS, "--out", tmp_path / "run")
    predict = ["predict", "--model", tmp_path / "run", "--data", catalog / "test.csv", "--out"]
    np.savez(tmp_path / "data.npz", x=np.zeros(3))
    original_bytes = {
        path: path.read_bytes() for path in (catalog / "train.csv", tmp_path / "run/model.json", tmp_path / "data.npz")
    }
    for path in original_bytes:
        assert "something other than" in tercet(*predict, path, code=2).err
        assert "something other than" in tercet(*predict, tmp_path / "a.csv", "--logits", path, code=2).err
    assert original_bytes == {path: path.read_bytes() for path in original_bytes}

    for _ in range(2):
        tercet(*predict, tmp_path / "a.csv", "--shard", "0/2", "--logits", tmp_path / "a.npz")
    assert "its own --out" in tercet(*predict, tmp_path / "a.csv", "--shard", "1/2", code=2).err
    assert len(read_csv_rows(tmp_path / "a.csv")) == 4
    with pytest.raises(TercetError, match="one uint8 array"):
        load(tmp_path / "run").predict([np.zeros((16, 16, 3), np.uint8)])
