"""Features, pixels and text embeddings against the stored outputs of transformers and timm."""

import json

import numpy as np
import pytest

from common.interop.pretrained import convnext, timm_vit
from common.interop.pretrained.loading import load_pretrained
from common.interop.pretrained.positions import interpolate_positions, resize_model
from common.interop.pretrained.repository import Repository
from common.interop.pretrained.text import encode_texts, has_text_tower, tokenize_texts
from common.runtime.protocol import Runtime
from common.utils.errors import TercetError
from tests.pretrained.support import NAMES, ROOT, compute_features, copy_repository, load_expected
from tests.support import assert_close


@pytest.mark.parametrize("name", NAMES)
def test_load_pretrained_native_and_other_size_matches_reference(backend, name):
    expected = load_expected(name)
    for key, size in {"native": None, "other": (40, 70) if "convnext" in name else (16, 56)}.items():
        assert_close(compute_features(backend, load_pretrained(str(ROOT / name), size)), expected[key], 2e-5, key)


def test_encode_texts_siglip_matches_reference_logits(backend):
    name, expected = str(ROOT / "siglip"), load_expected("siglip", "expected_text.npz")
    texts = encode_texts(name, expected["texts"].tolist(), backend, Runtime())
    assert_close(texts.embeddings, expected["embeddings"], 2e-5)
    features = load_expected("siglip")["native"]
    similarities = features / np.linalg.norm(features, axis=1, keepdims=True) @ texts.embeddings.T
    assert_close(texts.logit_scale * similarities + texts.logit_bias, expected["logits"], 2e-5)


def test_tokenize_texts_punctuation_empty_and_long_texts_match_reference():
    expected = load_expected("siglip", "expected_text.npz")
    token_ids = tokenize_texts(Repository(str(ROOT / "siglip")), expected["texts"].tolist(), 16)
    np.testing.assert_array_equal(token_ids, expected["token_ids"])


def test_tokenize_texts_other_tokenizer_raises(tmp_path):
    directory = copy_repository("siglip", tmp_path, "tokenizer_config.json", tokenizer_class="GemmaTokenizer")
    with pytest.raises(TercetError, match="tokenizer_class='GemmaTokenizer'"):
        tokenize_texts(Repository(str(directory)), ["a cat"], 16)


def test_encode_texts_image_only_model_raises():
    assert [name for name in NAMES if has_text_tower(str(ROOT / name))] == ["siglip"]
    with pytest.raises(TercetError, match="expected a model with a text tower"):
        encode_texts(str(ROOT / "dinov2"), ["a cat"], None, Runtime())


@pytest.mark.needs("torch")
@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("grid", [(16, 16), (1, 50), (37, 5)])
def test_interpolate_positions_dinov2_grid_matches_torch(grid, antialias):
    import torch

    positions = np.random.default_rng(0).standard_normal((2 + 37 * 37, 3), np.float32)
    patches = torch.tensor(positions[2:].T.reshape(1, 3, 37, 37), dtype=torch.float64)
    expected = torch.nn.functional.interpolate(patches, grid, mode="bicubic", antialias=antialias).reshape(3, -1).T
    actual = interpolate_positions(positions, (37, 37), grid, antialias=antialias)
    assert_close(actual, np.concatenate([positions[:2], expected]))


def test_resize_model_same_token_count_other_grid_interpolates():
    model = load_pretrained(str(ROOT / "timm_siglip"))
    resized = resize_model(model, (16, 64), "run")
    expected = load_pretrained(str(ROOT / "timm_siglip"), (16, 64))
    assert resized.graph == expected.graph
    np.testing.assert_array_equal(resized.weights["embed.pos_embed"], expected.weights["embed.pos_embed"])


def test_timm_architectures_every_accepted_name_matches_registry():
    defaults = {"mlp_ratio": 4, "reg_tokens": 0, "act_layer": "gelu", "fc_norm": False, "no_embed_class": False}
    for name, arguments in json.loads((ROOT / "timm_registry.json").read_text()).items():
        if name in convnext.TIMM_ARCHITECTURES:
            depths, width = convnext.TIMM_ARCHITECTURES[name]
            assert (arguments.pop("depths"), arguments.pop("dims")) == ([*depths], [width << n for n in range(4)])
            assert arguments.pop("norm_eps", 1e-6) == (1e-5 if name == "convnext_xxlarge" else 1e-6)
            assert arguments.keys() <= {"conv_mlp"}
        else:
            assert defaults | timm_vit.get_registered_arguments(name) == defaults | arguments | {
                "no_embed_class": False
            }
