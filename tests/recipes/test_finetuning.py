"""Frozen, last-blocks, LoRA and full fine-tuning of the tiny pretrained models."""

import json
from dataclasses import replace

import numpy as np
import pytest
import yaml

from common.config.run import RunConfig
from common.graph.builder import GraphBuilder
from common.graph.graph import BACKBONE
from common.graph.nodes import Dense
from common.interop.pretrained.loading import load_pretrained
from common.model.serialization import load_model
from common.networks import build_backbone
from common.networks.vit import VitConfig, build_vit
from common.runtime.protocol import Runtime
from common.training.layer_decay import compute_layer_lr_factors
from common.training.lora import add_lora_adapters, merge_lora_weights
from common.training.precision import select_frozen_precision
from common.training.run_directory import RunDirectory
from common.utils.errors import TercetError
from tests.pretrained.support import ROOT, compute_features
from tests.support import assert_all_close, assert_close, create_random_weights, write_images, write_lst

LORA_LAYERS = ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("colours")
    names = write_images(directory, 36)
    train = write_lst(directory / "train.lst", [[index % 3] for index in range(24)], names[:24])
    return train, write_lst(directory / "val.lst", [[index % 3] for index in range(12)], names[24:])


@pytest.fixture(scope="module")
def flags(data):
    return ["--data-train", data[0], "--data-val", data[1], "--image-size", 32, "--batch-size", 8, "--device", "cpu"]


def load_initial_model(name="dinov2"):
    return load_pretrained(str(ROOT / name), (32, 32))


def find_changed_weights(run, name="dinov2"):
    trained = load_model(run).weights
    return {key for key, array in load_initial_model(name).weights.items() if not np.array_equal(trained[key], array)}


@pytest.mark.parametrize("name", ["dinov2", "convnext"])
def test_merge_lora_weights_random_adapters_equals_adapted_graph(backend, name):
    model = load_initial_model(name)
    graph = add_lora_adapters(model.graph, 2)
    weights = {key: array / 4 for key, array in create_random_weights(graph).items() if "lora" in key}
    weights |= {key: np.ones_like(array) if "gamma" in key else array for key, array in model.weights.items()}
    merged = merge_lora_weights(weights)
    assert merged.keys() == model.weights.keys()
    expected = compute_features(backend, replace(model, graph=graph, weights=weights))
    assert_close(compute_features(backend, replace(model, weights=merged)), expected, 1e-4)
    assert np.abs(compute_features(backend, replace(model, weights=weights)) - expected).max() > 1e-3


def test_layer_lr_factors_transformer_decay_by_block():
    factors = compute_layer_lr_factors(load_initial_model().graph, 0.5)
    names = ("patch_embed.proj", "embed", "blocks.0.norm1", "blocks.0.mlp.fc2", "blocks.1.attn.qkv", "norm")
    assert [factors.get(name, 1) for name in names] == [0.25, 0.25, 0.5, 0.5, 1, 1]


@pytest.mark.parametrize(
    ("values", "expected"),
    [({}, "bf16"), ({"data_target": "a"}, "fp32"), ({"data_target": "a", "teacher": "b"}, "bf16")],
)
def test_frozen_precision_pooled_features_bf16_only_for_transformer(values, expected):
    builder = GraphBuilder((16, 16, 3))
    build_vit(builder, VitConfig(width=128, depth=1, heads=2, mlp_width=128, patch_size=8))
    config, runtime, precisions = RunConfig(**values), Runtime(precision="bf16"), []
    for backbone in (builder.build(), build_backbone("resnet18", (32, 32, 3))):
        builder = GraphBuilder.from_graph(backbone)
        builder.add(Dense, "head", units=2)
        precisions.append(select_frozen_precision(config, runtime, builder.build(), backbone.stages[BACKBONE]))
    assert precisions == [expected, "fp32"]


@pytest.mark.parametrize(
    ("name", "extra_flags", "expected"),
    [
        ("dinov2", [], (BACKBONE, 2e-3, None, None, 0)),
        ("dinov2", ["--lora-rank", 4], ("none", 5e-4, 1.0, 1.0, 2)),
        ("dinov2", ["--freeze", "block1"], ("block1", 5e-5, 0.8, 1.0, 0)),
        ("dinov2", ["--layer-decay", 0.5, "--optimizer.clip-norm", "null"], ("none", 5e-5, 0.5, None, 2)),
        ("convnext", ["--freeze", "none"], ("none", 2e-4, 0.7, 1.0, 2)),
    ],
)
def test_finetuning_defaults_by_mode_resolved(tercet, flags, name, extra_flags, expected):
    config = yaml.safe_load(tercet("mlmt", *flags, "--model", ROOT / name, *extra_flags, "--print-config").out)
    values = [config["freeze"], config["lr"], config["layer_decay"], config["optimizer"]["clip_norm"]]
    assert (*values, config["augment"]["shift"]) == expected
    assert not config["augment"]["flip"]


@pytest.mark.parametrize(
    ("model", "extra_flags", "message"),
    [("convnet", [], "expected a pretrained transformer"), (ROOT / "dinov2", ["--freeze", "block2"], "no block")],
)
def test_lora_without_target_layers_exits(tercet, flags, model, extra_flags, message):
    result = tercet("mlmt", *flags, "--model", model, "--lora-rank", 2, *extra_flags, "--print-config", code=2)
    assert message in result.err


def test_lora_last_block_each_backend_gives_same_low_rank_update(tercet, flags, backend_names, tmp_path):
    flags = [*flags, "--model", ROOT / "dinov2", "--lora-rank", 2, "--freeze", "block1", "--steps", 4]
    initial, updates = load_initial_model().weights, []
    for name in backend_names:
        tercet("mlmt", *flags, "--optimizer.kind", "sgd", "--lr", 0.3, "--backend", name, "--out", tmp_path / name)
        changed = find_changed_weights(tmp_path / name)
        assert changed == {f"blocks.1.{layer}.weight" for layer in LORA_LAYERS}
        model = load_model(tmp_path / name)
        assert not any("lora" in node.name for node in model.graph.nodes)
        updates.append({key: model.weights[key] - initial[key] for key in changed})
        assert all(np.linalg.matrix_rank(update, tol=1e-6) <= 2 for update in updates[-1].values())
        assert_all_close(updates[-1], updates[0], 1e-2)


def test_layer_decay_one_adam_step_scales_updates(tercet, flags, backend_names, tmp_path):
    options = ["--layer-decay", 0.5, "--steps", 1, "--lr", 0.01, "--optimizer.weight-decay", 0]
    tercet("mlmt", *flags, "--model", ROOT / "dinov2", *options, "--backend", backend_names[0], "--out", tmp_path)
    initial, trained = load_initial_model().weights, load_model(tmp_path).weights
    names = ("patch_embed.proj.weight", "blocks.0.mlp.fc1.weight", "blocks.1.mlp.fc1.weight")
    assert [np.abs(trained[n] - initial[n]).max() for n in names] == pytest.approx([0.0025, 0.005, 0.01], rel=0.01)


@pytest.mark.parametrize("mode", ["best", "average"])
def test_lora_resume_equals_uninterrupted_run(tercet, flags, data, backend_names, tmp_path, monkeypatch, mode):
    command = ["mlmt", "--keep", "best", "--reward", 2]
    if mode == "average":
        command = ["bnm", "--data-target", data[1], "--adapt.method", "bnm", "--adapt.average", 0.9]
    command += [*flags, "--model", ROOT / "dinov2", "--lora-rank", 2, "--steps", 12, "--lr", 0.01]
    command += ["--backend", backend_names[0]]
    tercet(*command, "--out", tmp_path / "whole")
    save_checkpoint = RunDirectory.save_checkpoint

    def save_and_stop(self, phase, step, model, state):
        if step == 9:
            save_checkpoint(self, phase, step, model, state)
            raise TercetError("stopped")

    with monkeypatch.context() as patch:
        patch.setattr(RunDirectory, "save_checkpoint", save_and_stop)
        tercet(*command, "--checkpoint-seconds", 0, "--out", tmp_path / "resumed", code=2)
    expected_changes = {f"blocks.{index}.{layer}.weight" for index in (0, 1) for layer in LORA_LAYERS}
    assert find_changed_weights(tmp_path / "resumed/checkpoints/train/step-000000009") == expected_changes
    assert "resuming at step 9" in tercet(command[0], "--resume", "--out", tmp_path / "resumed").err
    assert find_changed_weights(tmp_path / "resumed") == expected_changes
    assert_all_close(load_model(tmp_path / "resumed").weights, load_model(tmp_path / "whole").weights, 0)
    whole, resumed = (json.loads((tmp_path / name / "metrics.json").read_text()) for name in ("whole", "resumed"))
    assert resumed == whole
