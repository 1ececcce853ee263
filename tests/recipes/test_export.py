"""Exports run without Tercet, and `to_module` gives modules that train."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from common.config.images import ResizeConfig
from common.data.transforms import Preprocessing
from common.graph import nodes
from common.graph.builder import GraphBuilder
from common.graph.graph import BACKBONE
from common.model.heads import Head
from common.model.model import Model
from common.model.serialization import load_model, save_model
from common.networks.convnext import ConvNextConfig, build_convnext
from common.networks.vit import VitConfig, build_vit
from recipes import load
from tests.support import assert_all_close, create_random_weights, import_backend_module

RUNNER = Path(__file__).parents[2] / "benchmarks" / "run_export.py"
HEADS = (
    Head("base colour", "softmax", ("a", "b", "c"), "task1", "heads.0", reward=2),
    Head("input", "sigmoid", ("0", "1"), "task2", "heads.multi_hot"),
    Head("data", "sigmoid", ("0", "1"), "task3", "heads.multi_hot", offset=1),
)


def add_all_image_layers(builder):
    builder.add_conv("conv", channels=4, kernel=3)
    x = builder.add_batch_norm_relu("norm")
    branches = []
    pools = [("max", 1, 1), ("average", 1, 1), ("average", 1, 0), ("average", 0, 1)]
    for index, (function, padding, count_padding) in enumerate(pools):
        sizes = {
            "window": (3, 3),
            "stride": (2, 2),
            "padding": (padding, padding),
            "count_padding": bool(count_padding),
        }
        builder.add(nodes.Pool, f"pool{index}", x, function=function, ceil=True, **sizes)
        branches.append(builder.add(nodes.Flatten, f"flat{index}"))
    builder.add(
        nodes.Conv, "grouped", x, channels=4, kernel=(3, 1), padding=(2, 0), dilation=(2, 1), groups=2, bias=True
    )
    for function in ("leaky_relu", "relu6", "tanh"):
        builder.add(nodes.Activation, function, function=function, slope=0.1)
    builder.add(nodes.Add, "add", "tanh", x)
    builder.add(nodes.BatchNorm, "unfolded", epsilon=0.01)
    builder.add(nodes.GlobalPool, "squeeze")
    builder.add(nodes.Activation, "gate", function="sigmoid")
    builder.add(nodes.Multiply, "excite", "unfolded", "gate")
    builder.add(nodes.Multiply, "product", "excite", x)
    builder.add(nodes.Slice, "slice", start=1, stop=3)
    builder.add(nodes.Concat, "concat", *branches, builder.add(nodes.GlobalPool, "peak", function="max"))
    builder.add(nodes.UnitNorm, "unit", length=3)
    builder.add(nodes.Dropout, "drop", rate=0.1)


def add_grouped_convolutions(builder):
    """Each has a bias once batch norm is folded, so TensorFlow's graph optimizer selects a fused convolution."""
    builder.add_conv("stem", channels=128, kernel=1)
    for name, options in {
        "resnext": {"channels": 128, "groups": 32},
        "depthwise": {"channels": 128, "groups": 128, "stride": 2},
        "wide_groups": {"channels": 6, "groups": 2},
    }.items():
        builder.add_conv(name, kernel=3, **options)
        builder.add_batch_norm_relu(f"{name}_norm")
    builder.add(nodes.Conv, "depth_multiplier", channels=12, kernel=(3, 3), padding=(1, 1), groups=6, bias=True)
    builder.add(nodes.GlobalPool, "features")
    builder.end_stage(BACKBONE)


def add_transformer_layers(builder):
    convnext = ConvNextConfig(depths=(1,), widths=(6,), patch_size=1, kernel_size=3, layer_scale=1.0)
    build_convnext(builder, convnext)
    vectors = [builder.add(nodes.RadixSoftmax, "radix", radix=2)]
    builder.add(nodes.LocalResponseNorm, "lrn", "stages.0.blocks.0.add", size=3, alpha=0.5)
    builder.add(nodes.LayerScale, "unfolded", builder.add(nodes.PRelu, "prelu"))
    for function in ("elu", "selu", "gelu_tanh", "quick_gelu"):
        builder.add(nodes.Activation, function, function=function, slope=0.5)
    config = VitConfig(width=8, depth=1, heads=2, mlp_width=6, patch_size=2, layer_scale=1.0, pooling="attention")
    build_vit(builder, config)
    vectors.append(builder.last_node)
    builder.add(nodes.Concat, "tokens", builder.add(nodes.Slice, "slice", "norm", start=1, stop=3), "norm")
    vectors.append(builder.add(nodes.TokenPool, "mean", function="mean", prefix_count=1))
    builder.add(nodes.TokenPool, "class", builder.add(nodes.Dense, "pruned", "tokens", units=3))
    builder.add(nodes.Concat, "features", "class", *vectors)


def add_sequence_layers(builder):
    x, lstm = builder.last_node, builder.add(nodes.Lstm, "lstm", units=5, layers=2)
    ppv = builder.add(nodes.RandomConv, "ppv", x, dilations=(2,), kernel_count=3, difference=True, input_limit=64)
    fields = {"dilations": (1,), "kernel_count": 8, "mixture_count": 2, "statistic": "argmax", "input_limit": 64}
    builder.add(nodes.Concat, "features", lstm, ppv, builder.add(nodes.RandomConv, "argmax", x, **fields))


def add_text_layers(builder):
    builder.add(nodes.TokenEmbedding, "embed", vocabulary_size=9, channels=12)
    builder.add(nodes.TokenPool, "pool", builder.add(nodes.Attention, "attention", heads=2), function="last")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Returns (model directory, inputs) by input kind."""
    directory, rng = tmp_path_factory.mktemp("models"), np.random.default_rng(0)
    sequences = rng.normal(size=(6, 9, 2)).astype(np.float32)
    sequences[1, 4:] = sequences[2, 1:] = np.nan
    kinds = {
        "image": ((8, 10, 3), add_all_image_layers, rng.integers(0, 256, (6, 8, 10, 3), np.uint8)),
        "sequence": (
            (nodes.ANY_LENGTH, 2),
            add_sequence_layers,
            sequences,
        ),
        "vector": ((4,), lambda builder: None, rng.normal(size=(6, 4)).astype(np.float32)),
        "grouped": ((8, 10, 3), add_grouped_convolutions, rng.integers(0, 256, (6, 8, 10, 3), np.uint8)),
        "transformer": ((8, 10, 3), add_transformer_layers, rng.integers(0, 256, (6, 8, 10, 3), np.uint8)),
        "text": ((5,), add_text_layers, rng.integers(0, 9, (6, 5)).astype(np.float32)),
    }
    for kind, (shape, add_layers, inputs) in kinds.items():
        builder = GraphBuilder(shape, layout=nodes.Layout.TOKEN_IDS if kind == "text" else None)
        if kind != "text":
            builder.add(nodes.Normalize, "normalize")
        add_layers(builder)
        features = builder.last_node
        graph = builder.build(
            *(builder.add(nodes.Dense, f"heads.{n}", features, units=u) for n, u in (("0", 4), ("multi_hot", 2)))
        )
        weights, image = create_random_weights(graph), Preprocessing(8, 10, ResizeConfig()) if len(shape) == 3 else None
        if image:
            weights |= {"normalize.mean": np.float32([120, 110, 100]), "normalize.std": np.float32([50, 60, 70])}
        save_model(Model(graph, weights, HEADS, image), directory / kind)
        np.save(directory / f"{kind}.npy", inputs)
    return {kind: (directory / kind, inputs) for kind, (_, _, inputs) in kinds.items()}


def predict_logits(path, inputs):
    return {name: prediction.logits for name, prediction in load(path).predict(inputs).items()}


def run_python(*arguments, onednn, directory):
    """Sets TF_ENABLE_ONEDNN_OPTS to `onednn`, because TensorFlow's default depends on the CPU."""
    environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": onednn}
    command = [sys.executable, *arguments]
    process = subprocess.run(command, capture_output=True, text=True, cwd=directory, env=environment)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    "export_format", ["onnx", *(pytest.param(n, marks=pytest.mark.needs(n)) for n in ("torch", "tf", "mxnet"))]
)
def test_export_without_tercet_matches_predict(export_format, models, tercet, tmp_path):
    sys.modules.setdefault("triton", None)  # torch.export loads it, which crashes a process that has TensorFlow 2.21
    paths, models = [], dict(models)
    if export_format == "torch" and not find_spec("torch.export._patches"):
        arguments = ("--model", models.pop("sequence")[0], "--format", "torch", "--out", tmp_path / "lstm.pt2")
        assert "cannot export an LSTM" in tercet("convert", *arguments, code=2).err
    for kind, (path, _) in models.items():
        tercet("convert", "--model", path, "--format", export_format, "--out", out := tmp_path / f"{kind}.pt2")
        paths += [out, path.with_suffix(".npy"), tmp_path / f"{kind}.npz"]
    for onednn in ("0", "1") if export_format == "tf" else ("0",):
        run_python("-I", RUNNER, export_format, *paths, onednn=onednn, directory=tmp_path)
        for kind, (path, inputs) in models.items():
            assert_all_close(dict(np.load(tmp_path / f"{kind}.npz")), predict_logits(path, inputs))
    description = json.loads((tmp_path / "image.pt2.json").read_bytes())
    assert description["input"]["shape"] == [None, 8, 10, 3]
    assert description["outputs"]["base colour"] == {
        "kind": "softmax",
        "classes": list("abc"),
        "last_logit_abstains": True,
    }


@pytest.mark.needs("mxnet")
def test_export_existing_file_is_not_overwritten(models, tercet, tmp_path):
    (tmp_path / "net-0000.params").write_text("the only copy")
    result = tercet("convert", "--model", models["vector"][0], "--format", "mxnet", "--out", tmp_path / "net", code=2)
    assert "never overwrites" in result.err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["the only copy"]


def test_export_import_only_flag_fails(models, tercet, tmp_path):
    flags = ("--format", "onnx", "--image-size", 32, "--out", tmp_path / "a.onnx")
    assert "--image-size is for importing" in tercet("convert", "--model", models["image"][0], *flags, code=2).err


def create_torch_functions(module, x):
    import torch

    def predict():
        return {name: y.detach().numpy() for name, y in module.eval()(torch.from_numpy(x)).items()}

    def step():
        module.train().zero_grad()
        module(torch.from_numpy(x))["data"].mean().backward()
        with torch.no_grad():
            for parameter in module.parameters():
                parameter -= 0.05 * (0 if parameter.grad is None else parameter.grad)

    return predict, step


def create_tf_functions(module, x):
    import tensorflow as tf

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(module(x, training=True)["data"])
        variables = module.trainable_variables
        gradients = tape.gradient(loss, variables, unconnected_gradients="zero")
        for variable, gradient in zip(variables, gradients, strict=True):
            variable.assign_sub(0.05 * gradient)

    return lambda: {name: y.numpy() for name, y in module(x).items()}, step


def create_mxnet_functions(module, x):
    import mxnet as mx

    x = mx.nd.array(x, dtype=x.dtype)
    trainer = mx.gluon.Trainer(module.collect_params(), "sgd", {"learning_rate": 0.05})

    def step():
        with mx.autograd.record():
            loss = module(x)["data"].mean()
        loss.backward()
        trainer.step(1)

    return lambda: {name: y.asnumpy() for name, y in module(x).items()}, step


@pytest.mark.parametrize("kind", ["image", "sequence"])
def test_to_module_checkpoint_predicts_and_trains(kind, models, backend_name):
    path, inputs = models[kind]
    module = import_backend_module(backend_name, "network").to_module(path)
    factories = {"torch": create_torch_functions, "tf": create_tf_functions, "mxnet": create_mxnet_functions}
    predict, step = factories[backend_name](module, inputs)
    assert_all_close(before := predict(), predict_logits(path, inputs))
    for _ in range(3):
        step()
    after = predict()
    assert after["data"].mean() < before["data"].mean() - 0.1
    assert not np.allclose(after["base colour"], before["base colour"], atol=1e-4), "the backbone did not train"


TF_API_SCRIPT = """
import sys

import numpy as np
import tensorflow as tf

from backends.tf.network import to_module
from recipes import RunConfig, load, train

path, inputs = sys.argv[1], np.load(sys.argv[1] + ".npy")
np.savez("predict.npz", **{name: head.logits for name, head in load(path, "tf").predict(inputs).items()})
module = to_module(path)
np.savez("eager.npz", **module(inputs))
np.savez("traced.npz", **tf.function(lambda x: module(x), autograph=False)(inputs))
with tf.GradientTape() as tape:
    loss = tf.reduce_sum(module(inputs, training=True)["data"])
np.save("gradient.npy", tape.gradient(loss, module.network.tensors["resnext.weight"]))
np.savez("train.npz", x=inputs, y=np.arange(len(inputs)) % 2)
options = {"backend": "tf", "freeze": "none", "steps": 2, "batch_size": 4}
train(RunConfig(recipe="slst", data_train="train.npz", model=path, out="run", **options))
"""


@pytest.mark.needs("tf")
def test_tf_api_grouped_convolutions_without_onednn_predicts_and_trains(models, tmp_path):
    path, inputs = models["grouped"]
    run_python("-c", TF_API_SCRIPT, path, onednn="0", directory=tmp_path)
    for name in ("predict", "eager", "traced"):
        assert_all_close(dict(np.load(tmp_path / f"{name}.npz")), predict_logits(path, inputs))
    assert np.abs(np.load(tmp_path / "gradient.npy")).max() > 0
    initial, trained = (load_model(directory).weights for directory in (path, tmp_path / "run"))
    for name in ("resnext", "depthwise", "wide_groups", "depth_multiplier"):
        assert (trained[f"{name}.weight"] != initial[f"{name}.weight"]).any()
