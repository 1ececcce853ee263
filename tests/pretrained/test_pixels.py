"""Preprocessed pixels against those of transformers' Pillow processors and timm's transforms."""

import numpy as np
import pytest

from common.data.images import ArrayImages
from common.data.transforms import load_image
from common.interop.pretrained.loading import load_pretrained
from tests.pretrained.support import ROOT, create_pixels, load_expected


@pytest.mark.parametrize("name", ["dinov2", "vit_bf16", "siglip", "convnext", "timm_convnext"])
def test_load_pretrained_preprocessing_matches_reference_pixels(name):
    pixels = load_image(ArrayImages(create_pixels((48, 80))), 0, load_pretrained(str(ROOT / name)).image)
    np.testing.assert_array_equal(pixels, load_expected(name)["processed"])
