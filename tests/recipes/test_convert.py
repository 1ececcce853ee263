"""Importing legacy checkpoints, and training from them."""

import json
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

from common.model.serialization import load_model
from recipes import load
from tests import legacy
from tests.legacy import MEAN, NORMALIZATION_FLAGS, STD, add_conv, add_dense
from tests.support import assert_close, write_images, write_lst

pytestmark = pytest.mark.needs("mxnet")

PREPROCESSING_FLAGS = ("--image-size", 16, *NORMALIZATION_FLAGS)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    return write_lst(directory / "data.lst", [[n % 3] for n in range(48)], write_images(directory, 48))


@pytest.fixture(scope="module")
def pixels(data):
    return np.stack([cv2.imread(str(data.parent / f"{n}.png"))[..., ::-1] for n in range(48)])


@pytest.fixture
def prefix(tmp_path):
    return tmp_path / "net"


def preprocess(pixels):
    return ((pixels - MEAN) / STD).transpose(0, 3, 1, 2)


def test_convert_multiple_heads_match_mxnet(tercet, prefix, pixels, backend_name, tmp_path):
    params = legacy.save_checkpoint(prefix, symbol := legacy.build_classifier(4, 2), epoch=3)
    names = ("--columns", "kind", "big", "--classes", *"abcd", "--classes", "no", "yes")
    tercet("convert", "--model", prefix, "--epoch", 3, *PREPROCESSING_FLAGS, *names, "--out", tmp_path / "out")
    predictions = load(tmp_path / "out", backend_name).predict(pixels)
    assert {name: p.classes for name, p in predictions.items()} == {"kind": tuple("abcd"), "big": ("no", "yes")}
    for prediction, expected in zip(
        predictions.values(), legacy.run_symbol(symbol, params, preprocess(pixels)), strict=True
    ):
        assert_close(prediction.probabilities, expected)


def test_convert_without_frameworks_succeeds(prefix, tmp_path):
    legacy.save_checkpoint(prefix, legacy.build_classifier(3))
    script = "import sys; sys.modules.update(mxnet=None, torch=None, tensorflow=None)\n"
    script += "from recipes.__main__ import main; main()"
    arguments = map(str, ("convert", "--model", prefix, *PREPROCESSING_FLAGS, "--out", tmp_path / "out"))
    subprocess.run([sys.executable, "-c", script, *arguments], check=True, cwd=Path(__file__).parents[2])
    assert load_model(tmp_path / "out").graph.stages == {"stage1": "relu0", "stage2": "plus", "backbone": "pool1"}


def test_convert_custom_loss_is_dropped(tercet, prefix, pixels, data, tmp_path):
    params = legacy.save_checkpoint(
        prefix, symbol := legacy.import_mxnet().sym.sigmoid(add_dense(legacy.build_backbone(), "fc", 2), name="sig")
    )
    legacy.append_operator(prefix, "Custom", {"op_type": "CrossEntropyLoss"}, label=True)
    tercet("convert", "--model", prefix, *PREPROCESSING_FLAGS, "--out", tmp_path / "out")
    predictions = load(tmp_path / "out").predict(pixels)
    probabilities = np.stack([predictions[name].probabilities[:, 1] for name in ("label1", "label2")], axis=1)
    assert_close(probabilities, legacy.run_symbol(symbol, params, preprocess(pixels))[0])
    tercet("verify", "--model", tmp_path / "out", "--data", data, "--against", prefix, "--backend", "mxnet")


def test_convert_loss_output_is_not_a_head(tercet, prefix, tmp_path):
    s, logits = legacy.import_mxnet().sym, add_dense(legacy.build_backbone(), "fc", 3)
    legacy.save_checkpoint(prefix, s.Group([s.MakeLoss(s.sum(s.square(logits))), s.BlockGrad(s.softmax(logits))]))
    tercet("convert", "--model", prefix, *PREPROCESSING_FLAGS, "--out", tmp_path / "out")
    assert [(head.node, head.kind) for head in load_model(tmp_path / "out").heads] == [("fc", "softmax")]


def test_convert_unknown_operator_suggests_working_cut_and_outputs(tercet, prefix, data, tmp_path):
    legacy.save_checkpoint(prefix, add_dense(legacy.build_backbone(), "fc", 3))
    legacy.append_operator(prefix, "Custom", {"op_type": "Rescale"})
    error = tercet("convert", "--model", prefix, *PREPROCESSING_FLAGS, "--out", tmp_path / "out", code=2).err
    assert "Custom (Rescale)" in error and "--cut fc " in error and "--outputs fc." in error
    assert not (tmp_path / "out").exists()
    tercet("convert", "--model", prefix, *PREPROCESSING_FLAGS, "--outputs", "fc", "--out", tmp_path / "logits")
    assert load_model(tmp_path / "logits").heads[0].width == 3
    tercet("convert", "--model", prefix, *PREPROCESSING_FLAGS, "--cut", "plus_output", "--out", tmp_path / "cut")
    tercet("verify", "--model", tmp_path / "cut", "--data", data, "--against", prefix, "--backend", "mxnet")
    tercet("slst", "--model", tmp_path / "cut", "--data-train", data, "--epochs", 1, "--out", tmp_path / "run")
    assert load_model(tmp_path / "run").weights["heads.0.weight"].shape == (3, 8)


def test_convert_quantized_symbol_fails_before_reading_params(tercet, prefix, tmp_path):
    s = legacy.import_mxnet().sym
    s.contrib.dequantize(*s.contrib.quantize_v2(s.var("data"))).save(f"{prefix}-symbol.json")
    assert "quantized (int8)" in tercet("convert", "--model", prefix, "--out", tmp_path / "out", code=2).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--image-size", 16), "both --mean and --std"),
        (("--image-size", 16, "--mean", 0), "both --mean and --std"),
        (NORMALIZATION_FLAGS, "Give --image-size"),
        (("--image-size", 16, "--mean", 0, 1, "--std", 1), "expected 1 or 3 values"),
        (("--image-size", 16, "--mean", 0, "--std", 0), "greater than 0"),
        (("--image-size", 16, "--mean", "nan", "--std", 1), "finite"),
        (("--image-size", 20, *NORMALIZATION_FLAGS), "Check --image-size"),
        ((*PREPROCESSING_FLAGS, "--epoch", 7), "Epochs with a .params file: 0."),
        ((*PREPROCESSING_FLAGS, "--classes", "a", "b"), "expected 3 distinct names"),
        ((*PREPROCESSING_FLAGS, "--cut", "convv"), "Did you mean 'conv'?"),
    ],
)
def test_convert_missing_or_invalid_flags_fails(flags, message, tercet, prefix, tmp_path):
    legacy.save_checkpoint(prefix, add_dense(add_conv(legacy.import_mxnet().sym.var("data"), "conv", 2), "fc", 3))
    assert message in tercet("convert", "--model", prefix, *flags, "--out", tmp_path / "out", code=2).err
    assert not (tmp_path / "out").exists()


def test_convert_existing_output_fails(tercet, prefix, tmp_path):
    legacy.save_checkpoint(prefix, legacy.build_classifier(3))
    tercet("convert", "--model", prefix, *PREPROCESSING_FLAGS, "--out", tmp_path / "out")
    assert (
        "already holds"
        in tercet("convert", "--model", prefix, *PREPROCESSING_FLAGS, "--out", tmp_path / "out", code=2).err
    )


def test_convert_labeled_data_selects_preprocessing(tercet, prefix, data, tmp_path):
    """The class is the brightest BGR channel. Green has a bias of -100, so it is predicted only with raw pixels."""
    s = legacy.import_mxnet().sym
    symbol = add_dense(
        s.Pooling(add_conv(s.var("data"), "conv", 3, 1, no_bias=True), global_pool=True, pool_type="avg"), "fc", 3
    )
    weights = {"conv_weight": np.eye(3).reshape(3, 3, 1, 1), "fc_weight": np.eye(3), "fc_bias": np.array([0, -100, 0])}
    legacy.save_checkpoint(
        prefix, symbol, params={f"arg:{name}": array.astype(np.float32) for name, array in weights.items()}
    )
    flags = ("convert", "--model", prefix, "--image-size", 16, "--data", data)
    result = tercet(*flags, "--out", tmp_path / "out")
    assert ", BGR, with 100.0%" in result.out and "--std 1 --bgr" in result.out
    tercet("evaluate", "--model", tmp_path / "out", "--data", data, "--out", tmp_path / "scores")
    assert json.loads((tmp_path / "scores" / "metrics.json").read_bytes())["test"]["task1"]["accuracy"] == 1
    assert len(load_model(tmp_path / "out").seen_digests) == 48
    tercet("verify", "--model", tmp_path / "out", "--data", data, "--against", prefix)
    assert "is clearly better" in tercet(*flags, "--mean", 0, "--std", 255).err


def test_convert_chance_accuracy_selects_no_preset(tercet, prefix, data, tmp_path):
    params = legacy.create_random_params(symbol := legacy.build_classifier(3), (3, 16, 16))
    legacy.save_checkpoint(prefix, symbol, params=params | {"arg:fc0_weight": 0 * params["arg:fc0_weight"]})
    result = tercet("convert", "--model", prefix, "--image-size", 16, "--data", data, "--out", tmp_path / "out", code=1)
    assert "guessing" in result.out and not (tmp_path / "out").exists()


def test_mlmt_legacy_prefix_and_rec_file_fine_tunes_backbone(tercet, prefix, data, backend_name, tmp_path):
    mx, params = legacy.import_mxnet(), legacy.save_checkpoint(prefix, legacy.build_classifier(7))
    prefix.mkdir()  # the original tool keeps its log in a directory of this name
    writer = mx.recordio.MXIndexedRecordIO(str(tmp_path / "data.idx"), str(tmp_path / "data.rec"), "w")
    for n in range(48):
        header = mx.recordio.IRHeader(0, [n % 3, n % 3 == 1], n, 0)
        writer.write_idx(n, mx.recordio.pack(header, (data.parent / f"{n}.png").read_bytes()))
    writer.close()
    model_flags = ("--model", prefix, "--epoch", 0, "--image-size", 16, "--freeze", "stage1", "--backend", backend_name)
    data_flags = (
        "--data-train",
        tmp_path / "data.rec",
        "--data-test",
        tmp_path / "data.rec",
        "--out",
        tmp_path / "run",
    )
    result = tercet("mlmt", *model_flags, *data_flags, "--steps", 40, "--lr", 0.03)
    assert "--mean, --std are the original multi-task tool's" in result.err
    model = load_model(tmp_path / "run")
    assert [head.width for head in model.heads] == [3, 2] and "fc0.weight" not in model.weights
    assert np.array_equal(model.weights["conv0.weight"], params["arg:conv0_weight"])
    assert not np.array_equal(model.weights["conv1.weight"], params["arg:conv1_weight"])
    assert_close(model.weights["normalize.std"], (58.395, 57.12, 57.375))
    assert (model.image.resize.interpolation, model.image.resize.upright) == ("cubic", False)
    assert json.loads((tmp_path / "run" / "metrics.json").read_bytes())["test"]["task1"]["accuracy"] > 0.9


def test_slst_legacy_checkpoint_of_same_task_keeps_heads(tercet, prefix, data, tmp_path):
    params = legacy.save_checkpoint(prefix, legacy.build_classifier(3), epoch=5)
    flags = ("--model", prefix, "--epoch", 5, *PREPROCESSING_FLAGS, "--steps", 1, "--lr", 1e-9)
    tercet("slst", *flags, "--data-train", data, "--out", tmp_path / "run")
    assert_close(load_model(tmp_path / "run").weights["heads.0.weight"], params["arg:fc0_weight"])


@pytest.mark.parametrize("recipe", ["gamblers", "bnm"])
def test_other_recipes_legacy_prefix_requires_preprocessing_flags(recipe, tercet, prefix, data, tmp_path):
    params = legacy.save_checkpoint(prefix, legacy.build_classifier(7))
    flags = (recipe, "--model", prefix, "--epoch", 0, "--data-train", data, "--steps", 2, "--freeze", "backbone")
    flags += ("--data-target", data) * (recipe == "bnm")
    assert "--mean, --std" in tercet(*flags, "--out", tmp_path / "rejected", code=2).err
    tercet(*flags, *PREPROCESSING_FLAGS, "--out", tmp_path / "run")
    assert np.array_equal(load_model(tmp_path / "run").weights["conv1.weight"], params["arg:conv1_weight"])


def test_evaluate_named_classes_accepts_numeric_labels(tercet, prefix, data, tmp_path):
    legacy.save_checkpoint(prefix, legacy.build_classifier(3))
    for out, names in {"bare": [], "named": ["--classes", "z", "y", "x"]}.items():
        tercet("convert", "--model", prefix, *PREPROCESSING_FLAGS, *names, "--out", tmp_path / out)
    unnamed, named = (load(tmp_path / out).evaluate(data)["task1"]["classes"] for out in ("bare", "named"))
    assert named == dict(zip("zyx", unnamed.values(), strict=True))


def test_commands_unit_scale_mean_and_std_fail(tercet, prefix, data, tmp_path):
    legacy.save_checkpoint(prefix, legacy.build_classifier(3))
    flags = ["--image-size", 16, "--mean", 0.4, "--std", 0.2, "--out", tmp_path / "out"]
    for command in (["convert", "--model", prefix], ["slst", "--model", "convnet", "--data-train", data]):
        assert "Did you mean --mean 102 --std 51?" in tercet(*command, *flags, code=2).err
