"""Which default model a run gets, and the operation count behind the time estimate."""

from types import SimpleNamespace

import numpy as np
import pytest

from common.config.run import RunConfig
from common.data.images import ArrayImages
from common.data.splits import TARGET, TRAIN
from common.graph.builder import GraphBuilder
from common.graph.nodes import Attention, Conv, Dense, PatchEmbedding
from common.preparation.defaults import foundation
from common.preparation.defaults.general import DEFAULT_MODELS, resolve_model_defaults
from common.preparation.time_estimate import count_flops


class FakeTable(SimpleNamespace):
    """The attributes of a table of images that select the model."""

    def __len__(self):
        return len(self.sizes)


def resolve(row_count, side, *, has_target=False, channel_count=3, **values):
    images = ArrayImages(np.random.default_rng(0).integers(0, 256, (row_count, 2, 2, channel_count), np.uint8))
    table = FakeTable(kind="image", sizes=np.full((row_count, 2), side), digests=np.arange(row_count), inputs=images)
    tables = {TRAIN: table, TARGET: table} if has_target else {TRAIN: table}
    return resolve_model_defaults(RunConfig(**{"device": "cpu"} | values), tables)


@pytest.mark.parametrize(
    ("row_count", "side", "values", "role", "input_side"),
    [
        (300, 80, {}, "foundation", 112),
        (100, 150, {}, "foundation", 154),
        (100, 600, {"device": "gpu"}, "foundation_gpu", 224),
        (100, 600, {"image_size": 140}, "foundation", 140),
        (5000, 300, {"has_target": True}, "foundation", 224),
        (5000, 300, {"recipe": "bnm", "epochs": 3}, "foundation", 224),
        (5000, 300, {"adapt": {"keep_labels": 40}}, "foundation", 224),
        (5000, 300, {"lora_rank": 4}, "foundation", 224),
        (5000, 80, {"preset": "best"}, "best", None),
        (100, 32, {"preset": "best"}, "best_tiny", None),
        (100, 300, {"recipe": "bnm", "freeze": "layer3"}, "adaptation_resnet", None),
        (100, 300, {"recipe": "bnm", "adapt": {"method": "batchnorm"}}, "adaptation_resnet", None),
        (100, 300, {"recipe": "bnm", "adapt": {"adversary": "dann"}}, "adaptation_resnet", None),
        (100, 300, {"recipe": "bnm", "adapt": {"classifier_rows": "rows.npz"}}, "adaptation_resnet", None),
    ],
)
def test_resolve_model_defaults_data_and_device_select_model(row_count, side, values, role, input_side):
    config = resolve(row_count, side, **values)
    assert (config.model, config.image_size) == (DEFAULT_MODELS[role], input_side and (input_side, input_side))


@pytest.mark.parametrize(
    ("row_count", "side", "values"),
    [
        (301, 80, {}),
        (1874, 80, {}),
        (1874, 80, {"has_target": True}),
        (100, 28, {}),
        (100, 28, {"preset": "best", "channel_count": 1}),
        (100, 300, {"epochs": 8}),
        (100, 300, {"freeze": "none"}),
        (100, 300, {"image_size": 128}),
        (100, 300, {"augment": {"flip": True}}),
        (100, 300, {"teacher": "run"}),
        (100, 300, {"model": "convnet", "preset": "best"}),
    ],
)
def test_resolve_model_defaults_many_labels_tiny_images_or_resnet_settings_keep_model(row_count, side, values):
    assert resolve(row_count, side, **values).model == values.get("model")


@pytest.mark.parametrize(("device", "role"), [("auto", "foundation_gpu"), ("cpu", "foundation")])
def test_resolve_model_defaults_visible_gpu_selects_larger_model(monkeypatch, device, role):
    monkeypatch.setattr(foundation, "has_nvidia_gpu", lambda: True)
    assert resolve(100, 300, device=device).model == DEFAULT_MODELS[role]


def test_count_flops_patches_and_attention_match_hand_count():
    builder = GraphBuilder((8, 8, 3))
    builder.add(Conv, "patches", channels=6, kernel=(4, 4), stride=(4, 4))
    builder.add(PatchEmbedding, "tokens")
    builder.add(Dense, "qkv", units=18)
    builder.add(Attention, "attention", heads=2)
    assert count_flops(builder.build()) == 2 * (4 * 6 * 48 + 5 * 6 * 18 + 2 * 5 * 5 * 6)
