"""Adaptation through the commands, on clustered embeddings and on the built-in digits."""

import json

import numpy as np
import pytest
import yaml

from common.config.run import RunConfig
from common.data.read import read_table
from common.model.serialization import load_model
from common.preparation.defaults.general import get_adversary_defaults
from recipes import load
from tests.support import assert_all_close, assert_close

CLASS_COUNT, FEATURE_COUNT = 8, 32
CENTERS = 1.2 * np.random.default_rng(0).standard_normal((CLASS_COUNT, FEATURE_COUNT))
SHIFT = 1.5 * (CENTERS[0] - CENTERS[1]) / 2 + 0.6 * (CENTERS[2] - CENTERS[3])
FAST_FLAGS = ("--steps", 60, "--lr", 0.02, "--batch-size", 64)


def make_blobs(row_count, seed, classes=range(CLASS_COUNT), shifted=False):
    rng = np.random.default_rng(seed)
    y = rng.choice(list(classes), row_count)
    x = CENTERS[y] + rng.standard_normal((row_count, FEATURE_COUNT))
    return {"x": (0.6 * x + 0.6 * SHIFT if shifted else x).astype(np.float32), "y": y}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("adaptation")
    shifted = make_blobs(400, 2, shifted=True)
    files = {
        "source": make_blobs(1000, 1),
        "shifted": shifted,
        "shuffled": {"x": shifted["x"], "y": np.random.default_rng(0).permutation(shifted["y"])},
        "unlabelled": {"x": shifted["x"][::-1]},
        "partial": make_blobs(200, 3, (2, 4, 5), shifted=True),
        "same": make_blobs(300, 4, (0, 0, 0, 0, 1, 2)),
        "few": make_blobs(24, 5, shifted=True),
        "known": make_blobs(600, 6, (0, 1, 2, 4, 5, 7)),
        "all": make_blobs(400, 7),
    }
    for name, arrays in files.items():
        np.savez(directory / f"{name}.npz", **arrays)
    return directory


@pytest.fixture
def bnm(tercet, data_directory, tmp_path, backend_names):
    """Runs `bnm` and returns its run directory, or stderr on failure. `source` and `target` are data file stems."""
    runs = []

    def run(*flags, source="source", target="shifted", backend=backend_names[0], code=0):
        runs.append(out := tmp_path / f"run{len(runs)}")
        data_files = {"--data-train": source, "--data-target": target}
        inputs = [
            argument for flag, name in data_files.items() if name for argument in (flag, data_directory / f"{name}.npz")
        ]
        result = tercet("bnm", *inputs, *FAST_FLAGS, "--backend", backend, "--out", out, *flags, code=code)
        assert out.exists() == (not code)
        return result.err if code else out

    return run


def read_metric(run, metric="accuracy", head="task1"):
    return json.loads((run / "metrics.json").read_text())["target"][head][metric]


def read_decisions(run):
    return {decision["subject"]: decision for decision in json.loads((run / "adaptation.json").read_text())}


def test_auto_shifted_target_improves_accuracy_on_every_backend(bnm, data_directory, backend_name):
    baseline, first, run = bnm("--method", "none"), bnm(), bnm(backend=backend_name)
    assert read_metric(baseline) < 0.9 < 0.97 < read_metric(run)
    assert read_decisions(run)["task1"]["adapted"]
    x = np.load(data_directory / "shifted.npz")["x"]
    batch_logits = load(run, backend_name).predict(x)["task1"].logits
    assert_close(batch_logits, load(first, backend_name).predict(x)["task1"].logits, 0.02)
    assert_close(load(run, backend_name).predict(x[:1])["task1"].logits, batch_logits[:1])


def test_auto_target_with_three_of_eight_classes_improves_accuracy(bnm):
    assert read_metric(bnm("--method", "none", target="partial")) < 0.97 < read_metric(bnm(target="partial"))


def test_auto_changed_class_distribution_keeps_model(bnm):
    run = bnm(target="same")
    assert "no significant shift" in read_decisions(run)["task1"]["reason"]
    assert_all_close(load_model(run).weights, load_model(bnm("--method", "none", target="same")).weights, 0)


@pytest.mark.parametrize("method", ["auto", "BNM"])
def test_adaptation_changed_target_labels_or_order_gives_same_weights(bnm, method):
    first, *others = (bnm("--method", method, target=name) for name in ("shifted", "shuffled", "unlabelled"))
    for other in others:
        assert (other / "model.safetensors").read_bytes() == (first / "model.safetensors").read_bytes()


@pytest.mark.parametrize("source", [None, "source"])
def test_auto_finished_run_adapts_without_training(bnm, source):
    trained = bnm("--method", "none")
    run = bnm("--model", trained, source=source)
    assert read_metric(run) > read_metric(trained) + 0.04
    assert not (run / "metrics.jsonl").exists()
    assert not read_decisions(bnm("--model", trained, source=source, target="same"))["task1"]["adapted"]


def test_auto_too_few_rows_or_no_reference_keeps_model(bnm):
    trained = bnm("--method", "none")
    run = bnm("--model", trained, source=None, target="few")
    assert "32 distinct target rows" in read_decisions(run)["model"]["reason"]
    (trained / "margins.safetensors").unlink()
    assert "no held-out source rows" in read_decisions(bnm("--model", trained, source=None))["task1"]["reason"]
    assert read_metric(bnm("--model", trained, "--method", "refit", source=None)) > read_metric(trained)


def test_auto_source_rows_seen_in_training_are_not_a_reference(bnm):
    trained = bnm("--holdout", 0, target=None)
    assert "no held-out source rows" in read_decisions(bnm("--model", trained))["task1"]["reason"]


def test_bnm_without_source_improves_accuracy(bnm):
    trained = bnm("--method", "none")
    assert read_metric(bnm("--model", trained, "--method", "BNM", source=None)) > read_metric(trained)


def test_auto_multiple_heads_refits_only_clustered_head(tercet, tmp_path):
    """One head predicts the cluster and abstains, one is independent of the clusters, and one is a multi-hot label."""
    for name, arrays in (("source", make_blobs(1500, 1)), ("target", make_blobs(400, 2, shifted=True))):
        noise = np.random.default_rng(len(name)).standard_normal(len(arrays["y"]))
        x = np.column_stack([arrays["x"], (0.15 if name == "source" else 0.06) * noise]).astype(np.float32)
        np.savez(tmp_path / f"{name}.npz", x=x, y=np.column_stack([arrays["y"], noise > 0, arrays["y"] % 2]))
    flags = ["mlmt", "--data-train", tmp_path / "source.npz", "--data-target", tmp_path / "target.npz", "--steps", 300]
    flags += ["--lr", 0.2, "--heads.task1.reward", 4, "--heads.task3.kind", "sigmoid"]
    tercet(*flags, "--out", before := tmp_path / "none", "--adapt.method", "none")
    tercet(*flags, "--out", after := tmp_path / "auto")
    assert read_metric(after) > read_metric(before)
    assert "But a refit" in read_decisions(after)["task2"]["reason"]
    old, new = (load(run).predict(tmp_path / "target.npz") for run in (before, after))
    for head in ("task2", "task3"):
        assert_close(new[head].logits, old[head].logits)
    assert new["task1"].logits.shape == (400, CLASS_COUNT + 1)


def test_batchnorm_method_sets_target_statistics(tercet, digits, tmp_path, backend_name):
    train_flags = ["--data-train", digits / "digit_train.lst", "--model", "convnet", "--epochs", 2]
    tercet("slst", *train_flags, "--out", tmp_path / "a")
    flags = ["--model", tmp_path / "a", "--data-target", digits / "camera.lst", "--backend", backend_name]
    tercet("bnm", *flags, "--method", "batchnorm", "--out", tmp_path / "b")
    before, after = (load_model(tmp_path / name).weights for name in "ab")
    changed = {name.rpartition(".")[2] for name in before if (before[name] != after[name]).any()}
    assert changed == {"running_mean", "running_var"}
    images = read_table(digits / "camera.lst").inputs
    pixels = np.stack([images.read_pixels(row) for row in range(len(images))])
    x = (pixels - after["normalize.mean"]) / after["normalize.std"]
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
    conv_outputs = np.tensordot(windows, after["block1.conv1.weight"], ([3, 4, 5], [1, 2, 3])).reshape(-1, 16)
    assert_close(after["block1.bn1.running_mean"], conv_outputs.mean(axis=0), 0.01)
    assert_close(after["block1.bn1.running_var"], conv_outputs.var(axis=0), 0.01)


@pytest.mark.charts
def test_auto_builtin_sample_improves_accuracy(tercet, tmp_path):
    result = tercet("bnm", "--epochs", 4, "--out", tmp_path)
    assert "batch norm: adapted" in result.err
    assert read_metric(tmp_path) > read_metric(tmp_path, "unadapted_accuracy") + 0.1


def test_ten_crop_accuracy_matches_manual_crops(tercet, digits, tmp_path):
    """At image size 14 the ten-crop resize gives the sample's native 16 pixels, so the crops are plain slices."""
    flags = ["--data-train", digits / "digit_train.lst", "--data-test", digits / "digit_val.lst", "--model", "convnet"]
    tercet("slst", *flags, "--image-size", 14, "--epochs", 1, "--adapt.ten-crop", "--out", tmp_path)
    table, classifier = read_table(digits / "digit_val.lst"), load(tmp_path)
    x = np.stack([table.inputs.read_pixels(row) for row in range(len(table))])
    crops = [x[:, top : top + 14, left : left + 14] for top, left in [(0, 0), (0, 2), (2, 0), (2, 2), (1, 1)]]
    total = sum(
        classifier.predict(crop[:, :, ::direction])["task1"].probabilities for crop in crops for direction in (1, -1)
    )
    (column,) = table.columns
    expected = np.mean(total.argmax(axis=1) == np.array(column.values, int)[column.codes])
    assert json.loads((tmp_path / "metrics.json").read_text())["test"]["task1"]["accuracy"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("flags", "weight_flag", "loss_name"),
    [
        ("--method FBNM --adapt.batches 2", "--adapt.source-weight", "source/norm/heads.0"),
        ("--method MCC --adapt.temperature 0.1", "--adapt.weight", "target/confusion/heads.0"),
        ("--method ENT --ema 0.9", "--vat", "target/vat"),
        (
            "--method NO --CDAN CDAN+E --random --adapt.bottleneck 16 --steps 5",
            "--adapt.adversary-weight",
            "target/adversary",
        ),
    ],
)
def test_loss_term_nonzero_weight_changes_training(bnm, flags, weight_flag, loss_name):
    """The control run has a negligible weight, not 0, so it logs the term and draws the same random numbers."""
    losses, kernels = [], []
    for weight in (0.5, 1e-12):
        run = bnm(*flags.split(), weight_flag, weight)
        losses.append(json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["losses"][loss_name] / weight)
        kernels.append(load_model(run).weights["heads.0.weight"])
    assert losses[0] > 0
    assert np.abs(kernels[0] - kernels[1]).max() > 0.01 * np.abs(kernels[1]).max()
    if loss_name != "target/adversary":  # The features maximize that loss, and the discriminator minimizes it.
        assert losses[0] < losses[1]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, (256, 0.15)),
        ({"freeze": "backbone", "adapt": {"adversary": "dann"}}, (256, 0.15)),
        ({"freeze": "backbone", "adapt": {"adversary": "cdan"}}, (64, 0.15)),
        ({"optimizer": {"kind": "sgd"}}, (256, 1)),
        ({"preset": "paper"}, (1024, 1)),
        ({"format": 1, "freeze": "backbone", "adapt": {"adversary": "cdan"}}, (1024, 1)),
    ],
)
def test_adversary_defaults_paper_preset_and_format_1_keep_original_values(values, expected):
    assert get_adversary_defaults(RunConfig.model_validate({"recipe": "bnm", **values})) == pytest.approx(expected)


def test_adaptation_labelled_target_rows_improve_accuracy(bnm, data_directory):
    labelled_flags = ("--data-target-labelled", data_directory / "few.npz")
    assert (
        read_metric(bnm("--method", "none"))
        < read_metric(bnm("--method", "none", *labelled_flags))
        <= read_metric(bnm(*labelled_flags))
    )


def test_keep_labels_small_count_reaches_high_accuracy(bnm):
    run = bnm("--adapt.keep-labels", 16, "--method", "BNM", target=None)
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics.keys() == {"val"}
    assert metrics["val"]["task1"]["accuracy"] > 0.9


def test_open_domain_classifier_rows_recognizes_unknown_classes(bnm, tmp_path):
    """The rows are biased towards known classes, so the unknown classes are recognized only after adaptation."""
    rows = 0.3 * CENTERS[[3, 6]] + 0.7 * CENTERS[[0, 1]]
    np.savez(path := tmp_path / "rows.npz", classes=[3, 6], rows=np.pad(rows, [(0, 0), (0, 1)]))
    unadapted, adapted, balanced = (
        bnm("--adapt.classifier-rows", path, "--method", *method, source="known", target="all")
        for method in (["none"], ["auto"], ["balance", "--adapt.unknown-share", 0.99])
    )
    assert load_model(adapted).heads[0].classes == tuple("01245736")
    assert read_metric(unadapted, "unknown_accuracy") < 0.5
    assert read_metric(adapted, "unknown_accuracy") > 0.9
    assert read_metric(adapted, "known_accuracy") > 0.9
    assert read_metric(balanced, "unknown_accuracy") > 0.8


def test_open_domain_class_graph_recognizes_unknown_classes(bnm, tmp_path, backend_name):
    """The 200 auxiliary classes train the graph network to map a class's vector to its classifier row."""
    vectors = np.vstack([CENTERS, np.random.default_rng(1).standard_normal((200, FEATURE_COUNT))])
    np.savez(tmp_path / "graph.npz", vectors=vectors, edges=[[100, 101]])
    np.savez(tmp_path / "rows.npz", classes=np.arange(8, 208), rows=np.pad(vectors[8:], [(0, 0), (0, 1)]))
    flags = ["--adapt.class-graph", tmp_path / "graph.npz", "--adapt.classifier-rows", tmp_path / "rows.npz"]
    run = bnm(*flags, "--adapt.unknown", 3, 6, source="known", target="all", backend=backend_name)
    assert read_metric(run, "unknown_accuracy") > 0.8


@pytest.mark.needs("torch")
def test_open_domain_original_torch_file_skips_source_phase(bnm, tmp_path):
    import torch

    torch.save({"fc50": torch.tensor(np.pad(CENTERS, [(0, 0), (0, 1)])).float()}, path := tmp_path / "awa_50_cls_basic")
    run = bnm("--adapt.classifier-rows", path, source="known", target="all")
    assert read_metric(run) > 0.95
    assert {json.loads(line)["stage"] for line in (run / "metrics.jsonl").read_text().splitlines()} == {"train"}


@pytest.mark.parametrize(
    ("flag", "arrays", "message"),
    [
        ("classifier-rows", {"rows": np.ones((9, 5))}, "32 weights and a bias, got 5"),
        ("classifier-rows", {"rows": np.full((9, 33), np.nan)}, "finite"),
        ("classifier-rows", {"rows": np.ones((2, 33)), "classes": ["a", "a"]}, "2 unique names"),
        ("classifier-rows", {"rows": np.ones((2, 33))}, "a class that the source lacks"),
        ("classifier-rows", {"rows": np.array([{}], object)}, "Pickled"),
        ("class-graph", {"vectors": np.ones((9, 3))}, "named edges"),
        ("class-graph", {"vectors": np.ones((9, 3)), "edges": [[0, 9]]}, "from 0 to 8"),
    ],
)
def test_class_file_invalid_arrays_reports_error(bnm, tmp_path, flag, arrays, message):
    np.savez(tmp_path / "bad.npz", **arrays)
    assert message in bnm(f"--adapt.{flag}", tmp_path / "bad.npz", code=2)


@pytest.mark.parametrize(
    ("flags", "target", "message"),
    [
        ("--method BNM", None, "Give --data-target"),
        ("--method ENT --adapt.batches 2", "shifted", "need the method bnm"),
        ("--method balance", "shifted", "need --adapt.classifier-rows"),
        ("--method batchnorm", "shifted", "no batch norm"),
        ("--adapt.ten-crop", "shifted", "expected images"),
        ("--adapt.keep-labels 5000", None, "at most the 900"),
        ("--adapt.divisor rows", "shifted", "adapt.divisor"),
        ("--net VGG16", "shifted", "expected a pretrained ResNet"),
    ],
)
def test_bnm_invalid_config_fails_without_run_directory(bnm, flags, target, message):
    assert message in bnm(*flags.split(), target=target, code=2)


def test_bnm_original_flags_resolve_to_paper_config(tercet, digits):
    flags = ["--s_dset_path", digits / "digit_train.lst", "--t_dset_path", digits / "camera.lst", "--model", "resnet18"]
    flags += ["--preset", "paper", "--gpu_id", 0, "--dset", "visda", "--test_interval", 400]
    flags += ["--num_iterations", 8004, "--print-config"]
    config = yaml.safe_load(tercet("bnm", *flags, "--CDAN", "CDAN", "--method", "BFM", "--trade_off", 2).out)
    assert (config["steps"], config["batch_size"], config["heads"]["task1"]["num_classes"]) == (8004, 36, 12)
    expected = {"method": "bfm", "weight": 0.1, "adversary": "cdan", "adversary_weight": 2, "bottleneck": 256}
    assert config["adapt"].items() >= expected.items()


def test_bnm_semi_supervised_flags_resolve_to_vat_config(tercet, digits):
    flags = ["--data-train", digits / "digit_train.lst", "--adapt.keep-labels", 50, "--print-config"]
    flags += ["--trainer", "vat", "--method", 0, "--train_kimg", 2, "--batch", 32]
    config = yaml.safe_load(tercet("bnm", *flags).out)
    assert (config["model"], config["steps"], config["precision"]) == ("wrn28_2", 64, "fp32")
    assert config["adapt"].items() >= {"method": "ent", "vat": 0.3, "vat_radius": 6, "average": 0.999}.items()


def test_refit_changed_predictions_preserve_mean_confidence(bnm, data_directory):
    runs = bnm("--method", "none"), bnm()
    before, after = (load(run).predict(data_directory / "shifted.npz")["task1"] for run in runs)
    assert before.labels != after.labels
    assert after.confidence.mean() == pytest.approx(before.confidence.mean(), abs=0.005)
