"""`gamblers`: the original's commands and recipe, the shared warm-up, and the same run on every backend."""

import csv
import json
import random

import numpy as np
import pytest
import yaml

import recipes
from common import networks
from common.graph.nodes import BatchNorm, Conv, Dropout
from common.model.serialization import load_model
from common.training import loop
from tests.support import assert_all_close, write_images


@pytest.fixture(scope="module")
def vector_flags(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("points"), np.random.default_rng(0)
    for name in ("train", "test"):
        labels = rng.integers(0, 4, 200)
        np.savez(directory / f"{name}.npz", x=2 * np.eye(4)[labels] + rng.normal(size=(200, 4)), y=labels)
    return ["--data-train", directory / "train.npz", "--data-test", directory / "test.npz", "--epochs", 4, "--lr", 0.05]


@pytest.fixture(scope="module")
def cifar_flags(tmp_path_factory):
    """Ten noise images in each of the official files."""
    (directory := tmp_path_factory.mktemp("data") / "cifar-10-batches-bin").mkdir()
    rng = np.random.default_rng(0)
    for name in [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]:
        records = np.column_stack([np.arange(10), rng.integers(0, 256, (10, 3072))])
        records.astype(np.uint8).tofile(directory / f"{name}.bin")
    return ["--dataset", "cifar10", "--data-dir", directory.parent]


def read_metrics(directory):
    return json.loads((directory / "metrics.json").read_text())


def resolve_config(tercet, *flags):
    return yaml.safe_load(tercet("gamblers", *flags, "--print-config").out)


def test_gamblers_builtin_sample_abstention_lowers_error(tercet, tmp_path, backend_name):
    result = tercet("gamblers", "--epochs", 2, "--backend", backend_name, "--out", tmp_path)
    assert all(word in result.out for word in ("reservation", "softmax", "coverage 99 %", "fixed"))
    assert "warning" not in result.err
    metrics = read_metrics(tmp_path)["test"]["task1"]
    assert metrics["accuracy"] > 0.7
    for score in ("softmax", "reservation"):
        assert metrics["abstention"]["scores"][score]["at"]["50"]["error"] < (1 - metrics["accuracy"]) / 2
    augrc = {name: s["augrc"] for name, s in read_metrics(tmp_path)["val"]["task1"]["abstention"]["scores"].items()}
    assert augrc[metrics["abstention"]["score"]] == pytest.approx(min(augrc.values()))


def test_reward_sweep_shared_warmup_matches_standalone_run(
    tercet, vector_flags, tmp_path, backend_name, backend_names, monkeypatch
):
    queried_steps, get_learning_rate = [], loop.TrainingPhase.get_learning_rate
    monkeypatch.setattr(
        loop.TrainingLoop, "_report_progress", lambda *_: None
    )  # only training steps query the learning rate
    monkeypatch.setattr(
        loop.TrainingPhase,
        "get_learning_rate",
        lambda phase, step: queried_steps.append(step) or get_learning_rate(phase, step),
    )
    tercet(
        "gamblers", *vector_flags, "-o", 1.5, 3, "--pretrain", 3, "--backend", backend_name, "--out", tmp_path / "both"
    )
    assert queried_steps == [*range(18), *range(18, 24), *range(18, 24)]

    tercet(
        "gamblers", *vector_flags, "-o", 3, "--pretrain", 3, "--backend", backend_names[0], "--out", tmp_path / "alone"
    )
    low, high, standalone = (load_model(tmp_path / name) for name in ("both/o=1.50", "both/o=3.00", "alone"))
    assert (low.heads[0].reward, high.heads[0].reward) == (1.5, 3)
    assert_all_close(high.weights, standalone.weights, 1e-4)
    assert np.array_equal(high.seen_digests, standalone.seen_digests)
    assert not np.allclose(low.weights["heads.0.bias"], high.weights["heads.0.bias"])


@pytest.mark.charts
def test_reward_sweep_selects_lowest_validation_augrc_and_resumes(tercet, vector_flags, tmp_path):
    flags = ["gamblers", *vector_flags, "--rewards", 1.1, 3.5, "--pretrain", 1, "--out", tmp_path]
    tercet(*flags)
    results = [read_metrics(tmp_path / name) for name in ("o=1.10", "o=3.50")]
    entries = [result["val"]["task1"]["abstention"] for result in results]
    best = results[np.argmin([entry["scores"][entry["score"]]["augrc"] for entry in entries])]
    assert read_metrics(tmp_path) == best
    assert recipes.load(tmp_path).evaluate(vector_flags[3], [90])["task1"]["abstention"]["fixed"][
        "90"
    ] == pytest.approx(best["test"]["task1"]["abstention"]["fixed"]["90"])
    rows = csv.DictReader((tmp_path / "rewards.csv").read_text().splitlines())
    assert [row["reward"] for row in rows] == ["1.1", "3.5"]

    assert "already holds a run" in tercet(*flags, code=2).err
    for name in ("metrics.json", "o=3.50/metrics.json"):
        (tmp_path / name).unlink()
    tercet("gamblers", "--resume", "--out", tmp_path)
    assert read_metrics(tmp_path / "o=3.50") == results[1]
    assert "Reward 1.1" in tercet("gamblers", "-e", "--out", tmp_path).out


def test_gamblers_original_commands_write_original_files(tercet, cifar_flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["gamblers", *cifar_flags, "--preset", "paper", "-a", "convnet", "--epochs", 1, "-j", 2, "--manualSeed", 3]
    assert "Train first" in tercet(*flags, "--evaluate", code=2).err
    tercet(*flags, "--rewards", 2.2, 6.3, "--test-batch", 5, "--gpu-id", 0)
    directory = tmp_path / "save/cifar10/convnet_gambling_o=6.30"
    rows = list(csv.reader((directory / "coverage VS err.csv").read_text().splitlines()))
    assert [rows[1][:2], rows[17][:2], rows[-1][0]] == [["valid100", "100.0"], ["test100", "100.0"], "test10"]
    assert [read_metrics(directory)[split]["task1"]["count"] for split in ("val", "test")] == [4, 6]
    random.Random(10).shuffle(order := list(range(10)))
    classes = read_metrics(directory)["val"]["task1"]["classes"]
    assert {int(name) for name in classes if classes[name]["count"]} == set(order[:4])

    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert tercet(*flags, "-o", 2.2, 6.3, "-e", "--coverage", 100, 33).out.count("coverage 33 %") == 2
    assert tercet(*flags, "-o", 6.3, "--save", "save", "-e", "--coverage", 33).out.count("coverage 33 %") == 1
    assert "already holds a run" in tercet(*flags, "--rewards", 3, 6.3, code=2).err
    assert files == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_paper_preset_resolves_to_original_config(tercet, cifar_flags, tmp_path):
    paper = resolve_config(tercet, *cifar_flags, "--preset", "paper")
    expected = {"model": "vgg16_bn", "epochs": 300, "batch_size": 128, "lr": 0.1, "reward": 2.2, "warmup_epochs": 100}
    assert expected.items() <= paper.items()
    sgd = {"kind": "sgd", "momentum": 0.9, "nesterov": False, "weight_decay": 5e-4, "decay_biases": True}
    assert (sgd | {"new_layer_rate": 1}).items() <= paper["optimizer"].items()
    assert (paper["schedule"]["milestones"], paper["schedule"]["gamma"]) == (list(range(25, 276, 25)), 0.5)
    assert {"shift": 4, "shift_fill": "zero", "flip": True}.items() <= paper["augment"].items()
    assert np.array(paper["mean"] + paper["std"]) / 255 == pytest.approx(
        [0.4914, 0.4822, 0.4465, 0.2023, 0.1994, 0.201]
    )

    for split in ("train", "test"):
        for seed, name in enumerate(("cats", "dogs")):
            write_images(tmp_path / split / name, 3, seed=seed + len(split) * 2)
    pets = resolve_config(tercet, "-d", "catsdogs", "--data-dir", tmp_path, "--preset", "paper", "--model", "convnet")
    assert (pets["image_size"], pets["resize"]["fit"], pets["augment"]["shift"]) == ([64, 64], "crop", 6)
    assert pets["warmup_epochs"] == 0
    assert resolve_config(tercet, "--data-train", tmp_path / "train", "--model", "convnet")["reward"] == 1.5


@pytest.mark.parametrize(("flags", "warmup"), [(["-o", 6.1], 0), (["--pretrain", 0], 0), (["--epochs", 6], 2)])
def test_paper_preset_cifar_warmup_follows_original_rule(tercet, cifar_flags, flags, warmup):
    assert resolve_config(tercet, *cifar_flags, "--preset", "paper", "-a", "convnet", *flags)["warmup_epochs"] == warmup


def test_gamblers_original_optimizer_flags_select_sgd_and_step_schedule(tercet, vector_flags):
    flags = ["--momentum", 0.5, "--wd", 0.01, "--schedule", 1, 3, "--gamma", 0.2, "--train-batch", 7]
    config = resolve_config(tercet, *vector_flags, *flags)
    assert {"kind": "sgd", "momentum": 0.5, "weight_decay": 0.01}.items() <= config["optimizer"].items()
    assert {"kind": "step", "milestones": [1, 3], "gamma": 0.2}.items() <= config["schedule"].items()
    assert config["batch_size"] == 7


def test_build_backbone_vgg16_matches_original_layers():
    graph, plain = (networks.build_backbone(name, (64, 64, 3)) for name in ("vgg16_bn", "vgg16"))
    assert [n.channels for n in graph.nodes if isinstance(n, Conv)] == [64] * 2 + [128] * 2 + [256] * 3 + [512] * 6
    assert [n.rate for n in graph.nodes if isinstance(n, Dropout)] == [0.3, *[0.4] * 7, 0.5, 0.5]
    assert [n.inputs[0][-4:] for n in graph.nodes if isinstance(n, BatchNorm)] == ["relu"] * 14
    assert [n.name for n in plain.nodes if isinstance(n, BatchNorm)] == ["hidden.bn"]
    assert graph.weights["hidden.weight"].shape == (512, 2048)


def test_gamblers_unusable_rewards_report_error_or_warning(tercet, vector_flags, tmp_path):
    assert "greater than 1" in tercet("gamblers", *vector_flags, "-o", 2, 1, code=2).err
    assert "differ" in tercet("gamblers", *vector_flags, "-o", 2, 2.001, code=2).err
    assert "never pays" in tercet("gamblers", *vector_flags, "-o", 5, "--print-config").err
    np.savez(tmp_path / "noise.npz", x=np.random.default_rng(0).normal(size=(400, 2)), y=np.arange(400) % 10)
    flags = ["--data-train", tmp_path / "noise.npz", "-o", 1.5, "--pretrain", 0, "--epochs", 8, "--lr", 0.1]
    result = tercet("gamblers", *flags, "--out", tmp_path / "run")
    assert "abstains on everything" in result.err


def test_train_multiple_rewards_writes_run_per_reward(vector_flags, tmp_path):
    config = recipes.RunConfig(
        recipe="gamblers",
        data_train=vector_flags[1],
        epochs=2,
        abstain={"rewards": [2, 3], "score": "margin"},
        out=tmp_path,
    )
    assert recipes.train(config).metrics["val"]["task1"]["abstention"]["score"] == "margin"
    assert (tmp_path / "o=3.00/model.json").exists()
