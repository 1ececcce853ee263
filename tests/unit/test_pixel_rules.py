"""Transparency, bit depth and orientation, and the digests and stored rules that depend on them."""

import hashlib
import io
import struct

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps

from common.config.images import DecodeConfig, ResizeConfig
from common.config.migrations import read_stored_config
from common.config.run import RunConfig
from common.data import image_headers
from common.data.checks import check_table, convert_to_format_1, find_shared_rows
from common.data.decode import ImageDecodeError, decode_image
from common.data.images import ArrayImages
from common.data.read import read_table
from common.data.transforms import load_image
from common.model.migrations import migrate_description
from common.preparation.backbone import load_backbone
from common.utils.errors import DataError

OPENCV_RULES = DecodeConfig(decoder="opencv")
RGB = np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8)
RGBA = np.dstack([RGB, np.random.default_rng(1).integers(0, 256, (16, 24), np.uint8)])
GREY = RGB[..., 0]
IS_INK = GREY > 128


def encode_pillow(image, image_format, **options):
    image, file = Image.fromarray(image) if isinstance(image, np.ndarray) else image, io.BytesIO()
    if image_format == "HEIF":
        pillow_heif.from_pillow(image).save(file, quality=-1, chroma=444, **options)
    else:
        lossless = {"WEBP": {"lossless": True}, "AVIF": {"quality": 100, "subsampling": "4:4:4", "speed": 10}}
        image.save(file, image_format, **lossless.get(image_format, {}), **options)
    return file.getvalue()


def encode_opencv(samples, suffix):
    samples = samples[..., [2, 1, 0, 3][: samples.shape[2]]] if samples.ndim == 3 else samples
    return cv2.imencode(suffix, samples, [cv2.IMWRITE_TIFF_COMPRESSION, 1] * (suffix == ".tif"))[1].tobytes()


def create_ink_image(value, is_ink=IS_INK):
    return np.dstack([np.full_like(RGB, value), is_ink * np.uint8(255)])


def check_files(directory, *contents):
    for index, data in enumerate(contents):
        (directory / f"{index}.png").write_bytes(data)
    return check_table(read_table(directory))


def assert_pixels(actual, expected, tolerance=0):
    np.testing.assert_allclose(actual, np.broadcast_to(np.atleast_3d(expected), actual.shape), atol=tolerance)


@pytest.mark.parametrize("image_format", ["PNG", "WEBP", "TIFF", "JPEG2000", "HEIF", "AVIF", "array", "16-bit"])
def test_decode_image_rgba_composites_on_white(image_format):
    if image_format == "array":
        pixels = ArrayImages(RGBA[None]).read_pixels(0)
    elif image_format == "16-bit":
        pixels = decode_image(encode_opencv(RGBA * np.uint16(257), ".png"))
    else:
        pixels = decode_image(encode_pillow(RGBA, image_format))
    opacity = RGBA[..., 3:] / 255
    assert_pixels(pixels, RGB * opacity + 255 * (1 - opacity), 3 if image_format in ("HEIF", "AVIF") else 0.5)


def test_decode_image_associated_alpha_tiff_composites_once():
    premultiplied = np.array(Image.fromarray(RGBA).convert("RGBa"))
    entry = b"\x52\x01\x03\0\x01\0\0\0"  # ExtraSamples
    data = encode_pillow(premultiplied, "TIFF").replace(entry + b"\x02", entry + b"\x01")
    assert_pixels(decode_image(data), decode_image(encode_pillow(RGBA, "PNG")), 1)


@pytest.mark.parametrize(
    ("mode", "image_format", "key"),
    [
        ("LA", "PNG", None),
        ("LA", "TIFF", None),
        ("P", "PNG", 1),
        ("P", "GIF", 1),
        ("L", "PNG", 1),
        ("RGB", "PNG", (1, 1, 1)),
    ],
)
def test_decode_image_black_ink_on_transparent_returns_ink_on_white(mode, image_format, key):
    image = Image.fromarray(create_ink_image(0) if key is None else (~IS_INK).astype(np.uint8)).convert(mode)
    data = encode_pillow(image, image_format, **({} if key is None else {"transparency": key}))
    assert_pixels(decode_image(data), 255 * ~IS_INK)
    assert decode_image(data, rules=OPENCV_RULES).max() <= 1


def test_decode_image_white_ink_on_transparent_composites_on_black():
    data = encode_pillow(create_ink_image(255), "PNG")
    assert_pixels(decode_image(data), 255 * IS_INK)
    assert_pixels(decode_image(data, rules=DecodeConfig(background="white")), 255)
    assert_pixels(decode_image(encode_pillow(np.zeros_like(RGBA), "PNG")), 255)


@pytest.mark.parametrize("maximum", [255, 1023, 4095, 16383, 65535])
@pytest.mark.parametrize(("pixels", "suffix"), [(GREY, ".png"), (RGB, ".png"), (RGB, ".tif"), (GREY, ".pgm")])
def test_decode_image_16_bit_file_scales_by_bit_depth(pixels, suffix, maximum):
    assert_pixels(decode_image(encode_opencv((pixels / 255 * maximum).round().astype(np.uint16), suffix)), pixels)


@pytest.mark.parametrize(
    "samples", [GREY / np.float32(255), GREY.astype(np.float32), GREY / 127.5 - 1, GREY.astype(np.int32) * 257]
)
def test_decode_image_float_or_32_bit_tiff_scales(samples):
    assert_pixels(decode_image(encode_opencv(samples, ".tif")), GREY)


def test_decode_image_planar_16_bit_tiff_returns_rgb():
    plane_size = 2 * GREY.size
    arrays = struct.pack("<6I", 32, 32 + plane_size, 32 + 2 * plane_size, *[plane_size] * 3)
    content = arrays + (RGB.transpose(2, 0, 1).astype("<u2") * 257).tobytes()
    tags = {256: 24, 257: 16, 258: 16, 262: 2, 273: 8, 277: 3, 279: 20, 284: 2}
    directory = b"".join(struct.pack("<HHII", tag, 4, 3 if tag in (273, 279) else 1, v) for tag, v in tags.items())
    data = (
        b"II*\0" + struct.pack("<I", 8 + len(content)) + content + struct.pack("<H", len(tags)) + directory + bytes(4)
    )
    assert_pixels(decode_image(data), RGB)


def test_decode_image_float_rgb_tiff_scales():
    assert_pixels(decode_image(encode_opencv(RGB / np.float32(255), ".tif")), RGB)


@pytest.mark.parametrize("data", [b"P5 1 1 4095\n\x03\x33", b"P2\n# note\n1 1\n15\n3\n", b"P6 1 1 100\n\x14\x14\x14"])
def test_decode_image_netpbm_scales_by_declared_maximum(data):
    assert_pixels(decode_image(data), 51)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("image_format", ["PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
def test_decode_image_orientation_applies_only_if_upright(image_format, orientation):
    image = Image.fromarray(RGB)
    image.getexif()[274] = orientation
    data = encode_pillow(RGB, image_format, exif=image.getexif().tobytes())
    tolerance = 3 * (image_format in ("HEIF", "AVIF"))
    assert_pixels(decode_image(data), np.array(ImageOps.exif_transpose(image)), tolerance)
    assert_pixels(decode_image(data, upright=False), RGB, tolerance)


@pytest.mark.parametrize("image_format", ["HEIF", "AVIF", "JPEG2000", "TIFF"])
def test_decode_image_truncated_or_above_pixel_limit_raises(image_format, monkeypatch):
    data = encode_pillow(RGB, image_format)
    with pytest.raises(ImageDecodeError):
        decode_image(data[: len(data) // 2])
    monkeypatch.setattr(image_headers, "MAX_PIXELS", 100)
    with pytest.raises(ImageDecodeError, match="limit"):
        decode_image(data)


def test_check_table_same_format_1_pixels_separates_digests(tmp_path):
    images = [
        create_ink_image(0),
        create_ink_image(0, ~IS_INK),
        GREY.astype(np.uint16),
        GREY.astype(np.uint16) // 2,
        RGB,
    ]
    table = check_files(
        tmp_path, *(encode_pillow(image, "PNG") for image in images), encode_pillow(RGB // 2, "JPEG2000")
    )
    black_digest = int.from_bytes(hashlib.sha256(b"(16, 24, 3)" + bytes(RGB.size)).digest()[:8], "little")
    assert len(set(table.digests.tolist())) == 6 and table.digests[4] == table.format_1_digests[4]
    assert convert_to_format_1(table).digests.tolist() == [black_digest] * 4 + [int(table.digests[4])]
    assert find_shared_rows(table, table.digests[:1]).tolist() == [0]
    assert find_shared_rows(table, [black_digest]).tolist() == [0, 1, 2, 3]


def test_load_backbone_12_bit_images_stores_range_of_all_rows(tmp_path):
    table = check_files(tmp_path, *(encode_opencv(np.full((16, 16), v, np.uint16), ".png") for v in (160, 4000)))
    spec = load_backbone("convnet", RunConfig(), table.take(np.array([0]))).model.image
    assert spec.resize.integer_range == (0, 4095)
    assert [load_image(table.inputs, row, spec).max() for row in (0, 1)] == [10, 249]
    with pytest.raises(ImageDecodeError, match="integer-range 0 65535"):
        decode_image(encode_opencv(np.full((2, 2), 32768, np.uint16), ".png"), rules=spec.resize)
    with pytest.raises(DataError, match=r"1\.png: it has the value 4000"):
        load_backbone("convnet", RunConfig(resize=ResizeConfig(integer_range=(0, 1023))), table)


def test_migrations_format_1_selects_opencv_decoder(tmp_path):
    (tmp_path / "config.yaml").write_text("resize: {fit: crop}\n")
    description = migrate_description({"format": 1, "image": {"resize": {"fit": "crop"}}})
    expected = {"fit": "crop", "decoder": "opencv"}
    assert read_stored_config(tmp_path / "config.yaml")["resize"] == description["image"]["resize"] == expected
