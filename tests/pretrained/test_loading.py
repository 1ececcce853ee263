"""Repository layouts, refused configurations, and `--model` with a hub name or directory."""

import json
import subprocess
import sys

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import recipes
from common import networks
from common.config.run import RunConfig
from common.data.splits import TRAIN
from common.interop.pretrained.loading import load_pretrained, open_encoder
from common.model.serialization import load_run_model
from common.preparation.backbone import load_backbone
from common.preparation.datasets import read_tables
from common.utils.errors import TercetError
from tests.pretrained.support import ROOT, copy_repository
from tests.support import assert_all_close, write_images, write_lst

PROCESSOR = "preprocessor_config.json"


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("dinov2", {"use_swiglu_ffn": True}, "use_swiglu_ffn=True"),
        ("dinov2", {"hidden_act": "silu"}, "hidden_act='silu'"),
        ("dinov2", {"rope_theta": 100}, "rope_theta=100.*unknown key"),
        ("dinov2", {"num_register_tokens": 4}, "num_register_tokens=4"),
        ("dinov2", {"auto_map": {"AutoModel": "custom.Model"}}, "auto_map="),
        ("dinov2", {"model_type": "clip"}, "model_type='clip'"),
        ("dinov2", {"num_hidden_layers": 1}, "has the tensor 'blocks.1.attn.proj.bias'"),
        ("dinov2", {"num_hidden_layers": 3}, "'blocks.2.norm1.weight', which is missing"),
        ("dinov2", {"image_size": 48}, "positions for 6x6 patches, got 50"),
        ("dinov2", {"num_attention_heads": 3}, "3 heads must divide"),
        ("vit_bf16", {"num_channels": 1}, "num_channels=1"),
        ("vit_bf16", {"patch_size": [8, 4]}, r"patch_size=\[8, 4\]"),
        ("vit_bf16", {"pruned_heads": {"0": [1]}}, "pruned_heads="),
        ("siglip", {"vision_config": {"vision_use_head": False}}, "vision_use_head=False"),
        ("convnext", {"num_stages": 3}, "num_stages=3"),
        ("timm_siglip", {"architecture": "vit_base_patch16_clip_224"}, "got vit_base_patch16_clip_224"),
        ("timm_siglip", {"model_args": {"pre_norm": True}}, "pre_norm=True"),
        ("timm_siglip", {"model_args": {"reg_tokens": 1}}, "global_pool='map'"),
        ("timm_siglip", {"model_args": {"norm_layer": "rmsnorm"}}, "norm_layer='rmsnorm'"),
        ("timm_vit_mean", {"model_args": {"global_pool": "max"}}, "global_pool='max'"),
        ("timm_convnext", {"model_args": {"output_stride": 8}}, "output_stride=8"),
        ("timm_convnext", {"pretrained_cfg": {"crop_mode": "border"}}, "crop_mode='border'"),
        ("timm_convnext", {"pretrained_cfg": {"std": [0, 1, 1]}}, "std="),
        ("dinov2", {"filename": PROCESSOR, "resample": 1}, "resample=1"),
        ("dinov2", {"filename": PROCESSOR, "do_flip_channel_order": True}, "do_flip_channel_order=True"),
        ("dinov2", {"filename": PROCESSOR, "do_center_crop": False}, "do_center_crop=False"),
        ("dinov2", {"filename": PROCESSOR, "crop_size": 64}, "crop_size=64"),
        ("dinov2", {"filename": PROCESSOR, "image_processor_type": "DonutImageProcessor"}, "DonutImageProcessor"),
    ],
)
def test_load_pretrained_unsupported_config_raises_with_key(tmp_path, name, values, message):
    with pytest.raises(TercetError, match=message):
        load_pretrained(str(copy_repository(name, tmp_path, **values)))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"size": 32, "image_mean": 0.5}, ((32, 32), "stretch", 1, 127.5, 127.5)),
        ({"do_rescale": False, "do_normalize": False}, ((224, 224), "stretch", 1, 0, 1)),
        ({"feature_extractor_type": "DeiTFeatureExtractor"}, ((224, 224), "stretch", 256 / 224, 127.5, 127.5)),
        ({"image_processor_type": "ConvNextImageProcessorFast"}, ((384, 384), "stretch", 1, 127.5, 127.5)),
        ({"image_processor": {"size": {"height": 16, "width": 24}}}, ((16, 24), "stretch", 1, 127.5, 127.5)),
    ],
)
def test_open_encoder_processor_forms_give_input_spec(tmp_path, values, expected):
    directory = copy_repository("vit_bf16", tmp_path)
    (directory / PROCESSOR).write_text(json.dumps(values))
    spec = open_encoder(str(directory)).input
    assert (spec.size, spec.resize.fit, spec.resize.margin, spec.mean[0], spec.std[0]) == expected


def test_load_pretrained_missing_processor_uses_convention_or_needs_flags(tmp_path):
    siglip, vit = (copy_repository(name, tmp_path) for name in ("siglip", "vit_bf16"))
    for directory in (siglip, vit):
        (directory / PROCESSOR).unlink()
    assert open_encoder(str(siglip)).input == open_encoder(str(ROOT / "siglip")).input
    with pytest.raises(TercetError, match="give --mean and --std"):
        load_pretrained(str(vit))
    assert load_pretrained(str(vit), mean=[100], std=[50]).weights["normalize.std"].tolist() == [50] * 3


@pytest.mark.parametrize(("default_side", "expected"), [(None, 32), (17, 24), (16, 16), (100, 32)])
def test_load_pretrained_default_side_rounds_up_to_patch_and_stays_below_native(default_side, expected):
    assert load_pretrained(str(ROOT / "dinov2"), default_side=default_side).image.shape == (expected, expected, 3)


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("dinov2", (32, 20), "multiple of 8, the patch size .* got 20. Use 16 or 24"),
        ("dinov2", (4, 4), "got 4. Use 8"),
        ("convnext", (16, 64), "at least 32"),
    ],
)
def test_load_pretrained_invalid_size_raises(name, size, message):
    with pytest.raises(TercetError, match=message):
        load_pretrained(str(ROOT / name), size)


def test_load_pretrained_hub_name_downloads_only_needed_shards(monkeypatch):
    downloaded = set()

    def download(_, filename):
        if not (ROOT / "siglip" / filename).exists():
            raise huggingface_hub.utils.LocalEntryNotFoundError("404")
        downloaded.add(filename)
        return ROOT / "siglip" / filename

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_all_close(load_pretrained("acme/siglip").weights, load_pretrained(str(ROOT / "siglip")).weights, 0)
    shards = json.loads((ROOT / "siglip/model.safetensors.index.json").read_text())["weight_map"]
    expected = {shard for name, shard in shards.items() if name.startswith("vision_model.")}
    assert downloaded & {*shards.values()} == expected < {*shards.values()}


@pytest.mark.needs("torch")
def test_load_pretrained_torch_file_matches_safetensors(tmp_path):
    import torch

    path = copy_repository("dinov2", tmp_path) / "model.safetensors"
    torch.save({name: torch.tensor(x) for name, x in load_file(path).items()}, path.with_name("pytorch_model.bin"))
    path.unlink()
    assert_all_close(load_pretrained(str(path.parent)).weights, load_pretrained(str(ROOT / "dinov2")).weights, 0)


def test_load_pretrained_incomplete_weights_raises(tmp_path):
    path = copy_repository("dinov2", tmp_path) / "model.safetensors"
    save_file({name: array for name, array in load_file(path).items() if ".key." not in name}, path)
    with pytest.raises(TercetError, match=r"'blocks.0.attn.k.bias', which is missing"):
        load_pretrained(str(path.parent))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(TercetError, match="expected a whole safetensors file"):
        load_pretrained(str(path.parent))


def test_load_pretrained_imports_no_framework():
    code = (
        "import sys; from common.interop.pretrained.loading import load_pretrained; load_pretrained(sys.argv[1]);"
        "print({'torch', 'timm', 'transformers', 'sentencepiece'} & sys.modules.keys())"
    )
    command = [sys.executable, "-c", code, ROOT / "vit_bf16"]
    assert subprocess.check_output(command, cwd=ROOT.parents[2], text=True).strip() == "set()"


def test_train_hub_directory_keeps_preprocessing_and_run_can_be_resized(tercet, tmp_path, backend_name):
    names = write_images(tmp_path, 30, 32)
    data = write_lst(tmp_path / "train.lst", [[row % 3] for row in range(30)], names)
    flags = ["mlmt", "--data-train", data, "--backend", backend_name, "--freeze", "backbone", "--precision", "fp32"]
    tercet(*flags, "--model", ROOT / "timm_siglip", "--steps", 150, "--lr", 0.05, "--out", tmp_path / "first")
    model, pretrained = load_run_model(tmp_path / "first"), load_pretrained(str(ROOT / "timm_siglip"))
    assert model.image == pretrained.image
    assert_all_close({name: model.weights[name] for name in pretrained.weights}, pretrained.weights, 0)
    predictions = recipes.load(tmp_path / "first", backend_name).predict([tmp_path / name for name in names])
    assert np.mean(next(iter(predictions.values())).probabilities.argmax(axis=1) == np.arange(30) % 3) > 0.9

    flags += ["--model", tmp_path / "first", "--steps", 1, "--out", tmp_path / "second"]
    assert "multiple of 8" in tercet(*flags, "--image-size", 20, code=2).err
    tercet(*flags, "--image-size", 16)
    assert load_run_model(tmp_path / "second").weights["embed.pos_embed"].shape == (4, 8)


@pytest.fixture
def table(tmp_path):
    data = write_lst(tmp_path / "train.lst", [[row % 3] for row in range(6)], write_images(tmp_path, 6))
    return read_tables(RunConfig(data_train=data))[TRAIN]


def test_load_backbone_explicit_flags_override_only_their_values(table):
    config = RunConfig(resize={"margin": 1}, mean=[100], image_size=16)
    model = load_backbone(str(ROOT / "dinov2"), config, table).model
    resize = model.image.resize
    assert (model.image.shape, resize.fit, resize.margin, resize.interpolation) == (
        (16, 16, 3),
        "crop",
        1,
        "pillow_cubic",
    )
    assert model.weights["normalize.mean"].tolist() == [100] * 3
    np.testing.assert_allclose(model.weights["normalize.std"], [58.395, 57.12, 57.375], rtol=1e-6)


def test_load_backbone_timm_resnet_directory_loads_weights_and_mean(tmp_path, table):
    specs = networks.build_backbone("resnet18", (32, 32, 3)).split_after(networks.NORMALIZE).weights
    save_file(
        {name: np.full(spec.shape, 2, np.float16) for name, spec in specs.items()}, tmp_path / "model.safetensors"
    )
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet18", "pretrained_cfg": {"mean": 0.2}}))
    weights = load_backbone(str(tmp_path), RunConfig(), table).model.weights
    assert (weights["conv1.weight"].min(), weights["normalize.mean"].tolist()) == (2, [51] * 3)
