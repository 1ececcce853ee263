"""The ResNets match torchvision's: the same weights give the same logits on every backend."""

import json
import os
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pytest
from packaging.version import Version
from safetensors.numpy import save_file

from common import networks
from common.graph.builder import GraphBuilder
from common.graph.nodes import Dense
from common.graph.weights import initialize_weights
from common.interop import timm_weights
from common.model.serialization import load_model
from common.runtime.inference import create_predictor
from common.runtime.protocol import Runtime
from common.utils.errors import TercetError
from tests.support import assert_close, import_torchvision

IMAGES = np.random.default_rng(0).integers(0, 256, (2, 64, 64, 3), np.uint8)
MEAN, STD = (255 * np.array(values, np.float32) for values in (timm_weights.IMAGENET_MEAN, timm_weights.IMAGENET_STD))


@pytest.fixture(scope="module", params=["resnet18", "resnext50_32x4d"])
def torchvision_checkpoint(request, tmp_path_factory):
    """A torchvision model with non-default batch norm statistics, loaded from a .pth file, and its logits."""
    torchvision = import_torchvision()
    import torch

    torch.manual_seed(0)
    model, x = torchvision.models.get_model(request.param), torch.tensor((IMAGES - MEAN) / STD).permute(0, 3, 1, 2)
    with torch.no_grad():
        model(torch.randn(4, 3, 64, 64))
        logits = model.eval()(x).numpy()
    torch.save(model.state_dict(), path := tmp_path_factory.mktemp("weights") / "weights.pth")
    return timm_weights.load_from_file(path, request.param), logits


@pytest.mark.needs("torch")
def test_resnet_torchvision_weights_give_same_logits(backend, torchvision_checkpoint):
    pretrained, expected = torchvision_checkpoint
    backbone = networks.build_backbone(pretrained.architecture, (64, 64, 3))
    builder = GraphBuilder.from_graph(backbone)
    builder.add(Dense, "fc", units=1000)
    weights = pretrained.select_weights(backbone) | {"normalize.mean": MEAN, "normalize.std": STD}
    weights |= {name: pretrained.arrays[name] for name in ("fc.weight", "fc.bias")}
    assert_close(create_predictor(backend, builder.build(), weights, Runtime())(IMAGES)["fc"], expected, 1e-4)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("name", ["resnet34", "resnet50", "resnet101", "resnet152"])
def test_resnet_deeper_variants_match_torchvision_shapes(name):
    torchvision = import_torchvision()
    import torch

    with torch.device("meta"):
        state_dict = torchvision.models.get_model(name).state_dict()
    specs = networks.build_backbone(name, (64, 64, 3)).split_after(networks.NORMALIZE).weights
    expected = {key: tuple(t.shape) for key, t in state_dict.items() if not key.startswith("fc.") and t.ndim}
    assert {key: weight.shape for key, weight in specs.items()} == expected


@pytest.mark.parametrize(("stored", "requested"), [("resnet34", "resnet18"), ("resnet18", "resnet34")])
def test_select_weights_wrong_depth_raises(stored, requested):
    specs = networks.build_backbone(stored, (64, 64, 3)).split_after(networks.NORMALIZE).weights
    pretrained = timm_weights.PretrainedWeights(
        "w.pth", requested, {name: np.empty(spec.shape) for name, spec in specs.items()}
    )
    with pytest.raises(TercetError, match=r"w\.pth.*layer"):
        pretrained.select_weights(networks.build_backbone(requested, (64, 64, 3)))


@pytest.fixture(scope="module")
def hub_cache(tmp_path_factory):
    """A hub cache that holds `acme/tiny`, laid out as the hub's client does."""
    root = tmp_path_factory.mktemp("hub")
    snapshot = root / "models--acme--tiny/snapshots" / ("0" * 40)
    snapshot.mkdir(parents=True)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text("0" * 40)
    config = {"architecture": "resnet18", "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.25] * 3}}
    (snapshot / "config.json").write_text(json.dumps(config))
    weights = initialize_weights(
        networks.build_backbone("resnet18", (32, 32, 3)).split_after(networks.NORMALIZE), seed=7
    )
    save_file(weights, snapshot / "model.safetensors")
    return root, weights


def test_training_hub_weights_imports_only_chosen_framework(backend_name, hub_cache, digits, tmp_path):
    root, weights = hub_cache
    program = f"""
import sys
from recipes.__main__ import dispatch
dispatch([*sys.argv[1:], "--backend", {backend_name!r}])
print(sorted({{"torch", "tensorflow", "mxnet"}} & set(sys.modules)))
"""
    flags = ["--model", "acme/tiny", "--data-train", digits / "digit_val.lst", "--image-size", "32", "--steps", "2"]
    command = [sys.executable, "-c", program, "slst", *flags, "--out", tmp_path / "run"]
    result = subprocess.run(command, env=os.environ | {"HF_HUB_CACHE": str(root)}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[-1] == str([backend_name.replace("tf", "tensorflow")])
    # TensorFlow 2.18 announces its first XLA compilation whatever the log level.
    has_xla_notice = backend_name == "tf" and Version(version("tensorflow")) < Version("2.21")
    assert ("WARNING" not in result.stderr or has_xla_notice) and "Warning" not in result.stderr
    model = load_model(tmp_path / "run")
    assert model.weights["normalize.mean"].tolist() == [127.5] * 3
    for frozen in ("conv1.weight", "layer2.1.bn2.running_var"):
        np.testing.assert_array_equal(model.weights[frozen], weights[frozen])
    assert not np.array_equal(model.weights["layer4.1.conv2.weight"], weights["layer4.1.conv2.weight"])
