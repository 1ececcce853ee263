"""`--cut-after`, and the defaults that reduce training time on small images."""

import numpy as np
import pytest
import yaml

import recipes
from common.model.serialization import load_model
from common.preparation.defaults.general import DEFAULT_MODELS
from tests.support import assert_close, write_images, write_lst


@pytest.fixture
def write_list(tmp_path):
    names = write_images(tmp_path, 6)
    return lambda row_count: write_lst(
        tmp_path / "train.lst", [[n % 2] for n in range(row_count)], (names * row_count)[:row_count]
    )


@pytest.mark.parametrize(
    ("row_count", "flags", "cut_after", "batch_size", "side"),
    [
        (999, [], None, 64, 96),
        (1000, [], "layer4.0", 64, 96),
        (20_000, [], "layer4.0", 128, 112),
        (20_000, ["--batch-size", 64, "--image-size", 64], "layer4.0", 64, 64),
        (20_000, ["--model", "resnet18"], None, 64, 96),
        (1000, ["--freeze", "none"], None, 64, 96),
        (1000, ["--image-size", 160], None, 64, 160),
        (1000, ["--adapt.keep-labels", 10], None, 64, 96),
    ],
)
def test_defaults_small_images_truncate_only_default_backbone(
    tercet, write_list, monkeypatch, row_count, flags, cut_after, batch_size, side
):
    monkeypatch.setitem(DEFAULT_MODELS, "image", "resnet18")  # the tests download nothing
    config = yaml.safe_load(
        tercet("mlmt", "--data-train", write_list(row_count), "--holdout", 0, *flags, "--print-config").out
    )
    assert (config.get("cut_after"), config["batch_size"], *config["image_size"]) == (cut_after, batch_size, side, side)


@pytest.mark.parametrize(("cut_after", "width"), [("layer2.0", 128), ("layer1", 64)])
def test_cut_after_valid_block_trains_and_loads_on_any_backend(
    tercet, write_list, tmp_path, backend_name, cut_after, width
):
    flags = ["--model", "resnet18", "--cut-after", cut_after, "--freeze", "layer1", "--image-size", 32, "--steps", 2]
    tercet("mlmt", "--data-train", write_list(6), *flags, "--backend", backend_name, "--out", run := tmp_path / "run")
    model = load_model(run)
    assert model.weights["heads.0.weight"].shape == (2, width)
    assert not [name for name in model.weights if name.startswith(("layer2.1", "layer3", "layer4"))]
    assert model.graph.stages[cut_after[:6]] == next(n.inputs[0] for n in model.graph.nodes if n.name == "global_pool")
    images = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)
    assert_close(*(recipes.load(run, name).predict(images)["task1"].probabilities for name in (backend_name, None)))
    result = tercet("mlmt", "--data-train", write_list(6), "--model", run, "--cut-after", "stem", code=2)
    assert "keeps its layers" in result.err


@pytest.mark.parametrize(
    ("model", "cut_after", "message"),
    [("resnet18", "layer4.2", "no stage or block 'layer4.2'"), ("vgg16_bn", "block1", "ends in global pooling")],
)
def test_cut_after_invalid_block_fails(tercet, write_list, model, cut_after, message):
    assert (
        message in tercet("mlmt", "--data-train", write_list(6), "--model", model, "--cut-after", cut_after, code=2).err
    )
