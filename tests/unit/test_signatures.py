"""Tests near-duplicate detection on generated images."""

import cv2
import numpy as np
import pytest
from PIL import Image

from common.data.signatures import SIGNATURE_LENGTH, compute_signature, find_matches, group_near_duplicates
from common.utils.arrays import Array


def create_image(seed: int, height: int = 120, width: int = 161) -> Array:
    rng = np.random.default_rng(seed)
    luma_and_chroma = rng.integers(0, 200, (6, 8, 1)) + rng.integers(0, 56, (6, 8, 3))
    return cv2.resize(luma_and_chroma.astype(np.uint8), (width, height), interpolation=cv2.INTER_CUBIC)


def reencode_image(pixels: Array, suffix: str, quality: int) -> Array:
    option = cv2.IMWRITE_WEBP_QUALITY if suffix == ".webp" else cv2.IMWRITE_JPEG_QUALITY
    return cv2.imdecode(cv2.imencode(suffix, pixels[..., ::-1], [option, quality])[1], cv2.IMREAD_COLOR)[..., ::-1]


def compute_signatures(images: list[Array]) -> Array:
    return np.stack([compute_signature(pixels) for pixels in images])


IMAGES = [create_image(seed) for seed in range(8)]
SIGNATURES = compute_signatures(IMAGES)
TRANSFORMATIONS = {
    "jpeg_repeated": lambda x: reencode_image(reencode_image(x, ".jpg", 90), ".jpg", 50),
    "webp": lambda x: reencode_image(x, ".webp", 80),
    "opencv_nearest": lambda x: cv2.resize(x, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_NEAREST),
    "pillow_double": lambda x: np.asarray(Image.fromarray(x).resize((322, 240))),
    "square_jpeg": lambda x: reencode_image(cv2.resize(x, (224, 224)), ".jpg", 60),
}


@pytest.mark.parametrize("size", [(1, 1), (3, 700), (300, 400), (1, 70_000)])
def test_compute_signature_any_size_returns_240_finite_bytes(size: tuple[int, int]) -> None:
    signature = compute_signature(create_image(0, *size))
    assert signature.nbytes == 240
    assert np.isfinite(signature).all()


def test_compute_signature_horizontal_step_equals_cosine_series() -> None:
    pixels = np.zeros((200, 200, 3), np.uint8)
    pixels[:, :100] = 100
    expected = np.zeros(SIGNATURE_LENGTH)
    expected[:10], expected[-2:] = 50 * np.sqrt(2) * np.sinc(np.arange(10) / 2), 200
    expected[0] = 50
    np.testing.assert_allclose(compute_signature(pixels), expected, atol=0.05)


def test_compute_signature_reduced_decode_matches_full_decode() -> None:
    data = cv2.imencode(".jpg", create_image(0, 257, 321))[1]
    full, reduced = (cv2.imdecode(data, flag) for flag in (cv2.IMREAD_COLOR, cv2.IMREAD_REDUCED_COLOR_8))
    assert find_matches(compute_signature(reduced, (257, 321))[None], compute_signature(full)[None]) == [0]


def test_compute_signature_transposed_full_size_returns_same_signature() -> None:
    np.testing.assert_array_equal(compute_signature(IMAGES[0], (161, 120)), SIGNATURES[0])


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_find_matches_transformed_copies_returns_originals(name: str) -> None:
    copies = compute_signatures([TRANSFORMATIONS[name](pixels) for pixels in IMAGES])
    assert find_matches(copies, SIGNATURES).tolist() == list(range(8))


def test_find_matches_distinct_images_returns_no_match() -> None:
    assert (find_matches(SIGNATURES[:4], SIGNATURES[4:], probable=True) == -1).all()


def test_find_matches_other_color_with_equal_luma_returns_no_match() -> None:
    images = [np.full((80, 60, 3), 255, np.uint8) for _ in range(2)]
    images[0][30:50, 10:50], images[1][30:50, 10:50] = (160, 60, 60), (60, 111, 60)
    assert group_near_duplicates(compute_signatures(images)).tolist() == [0, 1]


def test_find_matches_intermediate_distance_matches_only_if_probable() -> None:
    original = compute_signature(create_image(0, 32, 32))[None]
    copy = original.copy()
    copy[0, 99] += 7
    copy[0, -2:] = 16
    assert find_matches(copy, original) == [-1]
    assert find_matches(copy, original, probable=True) == [0]


def test_find_matches_blank_images_returns_no_match() -> None:
    blank = compute_signatures([np.full((40, 40, 3), 255, np.uint8)] * 2)
    assert find_matches(blank, blank).tolist() == [-1, -1]


def test_find_matches_empty_input_returns_no_match() -> None:
    assert find_matches(SIGNATURES, SIGNATURES[:0]).tolist() == [-1] * 8
    assert len(find_matches(SIGNATURES[:0], SIGNATURES)) == len(group_near_duplicates(SIGNATURES[:0])) == 0


def test_group_near_duplicates_many_identical_rows_returns_lowest_indices() -> None:
    rows = np.arange(16_000) % 8
    np.testing.assert_array_equal(group_near_duplicates(SIGNATURES[rows]), rows)


def test_group_near_duplicates_clusters_above_neighbor_count_returns_one_group() -> None:
    rng = np.random.default_rng(0)
    rows = np.repeat(SIGNATURES[:1], 600, axis=0)
    rows[:, :-2] += np.repeat(rng.normal(0, 0.1, (30, 118)), 20, axis=0) + rng.normal(0, 0.01, (600, 118))
    assert not group_near_duplicates(rows).any()
