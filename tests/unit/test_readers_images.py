"""Decoding images, and checking a table's inputs."""

import struct

import numpy as np
import pytest
from PIL import Image

from common.data.checks import check_table, find_shared_rows
from common.data.decode import ImageDecodeError, decode_image
from common.data.images import ArrayImages, ImageFiles
from common.data.limits import MAX_IMAGE_BYTES
from common.data.read import read_table
from common.utils.errors import DataError
from tests.unit.reader_helpers import create_noise_image, encode_image, get_labels, write_and_read, write_image

ORANGE = (200, 100, 30)


def create_orange_image(mode):
    return Image.new("RGB", (24, 16), ORANGE).convert(mode, palette=Image.Palette.ADAPTIVE)


@pytest.mark.parametrize(
    ("image", "image_format", "colour"),
    [
        *(
            (create_orange_image("RGB"), image_format, ORANGE)
            for image_format in ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM", "GIF")
        ),
        (create_orange_image("P"), "PNG", ORANGE),
        (create_orange_image("RGBA"), "PNG", ORANGE),
        (create_orange_image("CMYK"), "JPEG", ORANGE),
        (create_orange_image("CMYK"), "TIFF", ORANGE),
        *((Image.new("L", (24, 16), 77), image_format, (77,) * 3) for image_format in ("JPEG", "PNG")),
        (Image.new("LA", (24, 16), (77, 255)), "PNG", (77,) * 3),
        (Image.new("1", (24, 16), 1), "PNG", (255,) * 3),
        *((np.full((16, 24), 32768, np.uint16), image_format, (128,) * 3) for image_format in ("PNG", "TIFF")),
    ],
)
def test_read_pixels_any_format_named_jpg_returns_rgb(tmp_path, image, image_format, colour):
    (tmp_path / "a.jpg").write_bytes(encode_image(image, image_format))
    pixels = ImageFiles([tmp_path / "a.jpg"]).read_pixels(0)
    assert (pixels.shape, pixels.dtype) == ((16, 24, 3), np.uint8)
    assert np.abs(pixels - np.array(colour)).max() <= 3


def test_decode_image_exif_orientation_rotates_only_if_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encode_image(create_noise_image(height=16, width=32), "JPEG", exif=exif)
    stored = decode_image(data, upright=False)
    assert stored.shape == (16, 32, 3)
    np.testing.assert_array_equal(decode_image(data), np.rot90(stored, -1))
    assert decode_image(data, min_side=8).shape == (16, 8, 3)


@pytest.mark.parametrize(("min_side", "height"), [(None, 64), (8, 8), (9, 16), (32, 32), (33, 64), (500, 64)])
def test_decode_image_reduced_jpeg_respects_min_side(min_side, height):
    data = encode_image(create_noise_image(height=64, width=128), "JPEG")
    assert decode_image(data, min_side=min_side).shape == (height, 2 * height, 3)


@pytest.mark.parametrize("image_format", ["JPEG", "progressive", "PNG", "BMP", "GIF", "WEBP"])
def test_decode_image_truncated_data_raises(image_format):
    image = create_noise_image(height=40, width=40)
    data = (
        encode_image(image, "JPEG", progressive=True)
        if image_format == "progressive"
        else encode_image(image, image_format)
    )
    for length in range(0, len(data) - 20, 37):
        with pytest.raises(ImageDecodeError):
            decode_image(data[:length])


def test_decode_image_truncated_jpeg_with_thumbnail_raises():
    data, thumbnail = (
        encode_image(create_noise_image(height=64, width=64), "JPEG"),
        encode_image(create_noise_image(), "JPEG"),
    )
    data = data[:2] + b"\xff\xe5" + struct.pack(">H", len(thumbnail) + 2) + thumbnail + data[2:]
    assert decode_image(data + b"trailing bytes").shape == (64, 64, 3)
    with pytest.raises(ImageDecodeError, match="truncated"):
        decode_image(data[:-500])


@pytest.mark.parametrize(
    ("image_format", "marker", "offset", "layout"),
    [("PNG", b"IHDR", 4, ">II"), ("JPEG", b"\xff\xc0", 5, ">HH"), ("BMP", b"BM", 18, "<ii")],
)
def test_decode_image_header_above_pixel_limit_raises(image_format, marker, offset, layout):
    data = bytearray(encode_image(create_noise_image(), image_format))
    struct.pack_into(layout, data, data.index(marker) + offset, 32000, 32000)
    with pytest.raises(ImageDecodeError, match="limit"):
        decode_image(bytes(data))


def test_array_images_grey_returns_rgb_and_float_raises():
    grey = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    np.testing.assert_array_equal(ArrayImages(grey)[np.array([1])].read_pixels(0), np.dstack([grey[1]] * 3))
    with pytest.raises(ValueError, match="uint8"):
        ArrayImages(grey.astype(float))


@pytest.fixture
def table_with_bad_files(tmp_path):
    write_image(tmp_path / "good.jpg")
    jpeg = encode_image(create_noise_image(height=64, width=64), "JPEG")
    for name, data in {"empty.jpg": b"", "half.jpg": jpeg[: len(jpeg) // 2], "page.jpg": b"<html>"}.items():
        (tmp_path / name).write_bytes(data)
    with (tmp_path / "huge.jpg").open("wb") as file:
        file.truncate(MAX_IMAGE_BYTES + 1)
    return write_and_read(
        tmp_path / "a.txt", "gone.jpg 0\nempty.jpg 1\ngood.jpg 2\nhalf.jpg 3\npage.jpg 4\nhuge.jpg 5\n"
    )


def test_check_table_bad_files_lists_all(table_with_bad_files, tmp_path):
    with pytest.raises(DataError) as raised:
        check_table(table_with_bad_files)
    assert str(raised.value).replace(f"{tmp_path}/", "").splitlines() == [
        "a.txt, line 1: gone.jpg: not found.",
        "a.txt, line 2: empty.jpg: cannot decode: the file is empty.",
        "a.txt, line 4: half.jpg: cannot decode: the JPEG data is corrupt or truncated.",
        "a.txt, line 5: page.jpg: cannot decode: it is not a JPEG, PNG, BMP, GIF, PPM, TIFF, WebP, HEIC, AVIF or "
        "JPEG 2000 image.",
        "a.txt, line 6: huge.jpg: cannot decode: it has 536,870,913 bytes, and the limit is 536,870,912.",
    ]


def test_check_table_skip_bad_drops_rows_and_warns(table_with_bad_files, caplog):
    table = check_table(table_with_bad_files, skip_bad=True)
    assert (table.items, get_labels(table), table.lines.tolist()) == (["good.jpg"], [["2"]], [3])
    assert table.sizes.tolist() == [[6, 8]] and table.inputs.read_pixels(0).shape == (6, 8, 3)
    assert "skipped 5 of 6 images" in caplog.text


def test_check_table_skip_bad_without_valid_rows_raises(tmp_path):
    with pytest.raises(DataError, match="--image-root"):
        check_table(write_and_read(tmp_path / "a.txt", "gone.jpg 0\n"), skip_bad=True)


def test_find_shared_rows_renamed_or_array_image_matches(tmp_path):
    for name, seed in {"a/1.png": 1, "a/2.jpg": 2, "b/x.png": 3, "b/y.jpg": 2, "b/z.png": 1}.items():
        write_image(tmp_path / name, seed)
    np.savez(tmp_path / "c.npz", images=[create_noise_image(4), create_noise_image(1)])
    first, second, third = (check_table(read_table(tmp_path / name)) for name in ("a", "b", "c.npz"))
    assert find_shared_rows(second, first.digests).tolist() == [1, 2]
    assert find_shared_rows(third, first.digests).tolist() == [1]


def test_find_shared_rows_different_padding_matches(tmp_path):
    first = check_table(write_and_read(tmp_path / "a.txt", "1 5 6\n2 1 2 3 4\n"))
    second = check_table(write_and_read(tmp_path / "b.txt", "1 5 7\n2 5 6\n"))
    assert find_shared_rows(second, first.digests).tolist() == [1]
