"""Reads an image file's format and size without decoding it."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from PIL import Image, TiffImagePlugin

from common.data.limits import MAX_PIXELS

_PILLOW_FORMATS = ("BMP", "GIF", "PPM", "WEBP", "JPEG2000", "AVIF")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEG_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_SCAN_MARKER = 0xDA


class ImageDecodeError(Exception):
    """The bytes are not a valid image. The message gives the cause, and the caller adds the location."""


class ImageHeader(NamedTuple):
    format: str
    height: int
    width: int


def read_header(data: bytes) -> ImageHeader:
    """Reads the format and the stored size without decoding. Raises `ImageDecodeError` above `MAX_PIXELS`."""
    if not data:
        raise ImageDecodeError("the file is empty")
    # Pillow takes longer to open a small JPEG or PNG than OpenCV takes to decode it, and holds the GIL meanwhile.
    if data.startswith(b"\xff\xd8"):
        header = _read_jpeg_header(data)
    elif data.startswith(b"\x89PNG") and len(data) >= 24:
        width, height = struct.unpack_from(">II", data, 16)
        header = ImageHeader("PNG", height, width)
    elif data.startswith(_TIFF_SIGNATURES):
        with translate_decoder_errors("TIFF"):
            tags = read_tiff_tags(data)
            header = ImageHeader("TIFF", int(tags[TiffImagePlugin.IMAGELENGTH]), int(tags[TiffImagePlugin.IMAGEWIDTH]))
    elif data[4:8] == b"ftyp" and not any(
        brand in data[8 : int.from_bytes(data[:4], "big")] for brand in (b"avif", b"avis")
    ):
        with translate_decoder_errors("HEIF"):
            width, height = open_heif(data).size
        header = ImageHeader("HEIF", height, width)
    else:
        header = _read_pillow_header(data)
    if header.height * header.width > MAX_PIXELS:
        raise ImageDecodeError(f"it has {header.width}×{header.height} pixels, and the limit is {MAX_PIXELS:,}")
    return header


@contextmanager
def translate_decoder_errors(image_format: str) -> Iterator[None]:
    """Raises `ImageDecodeError` for the many exception types that decoders raise on corrupt data."""
    try:
        yield
    except (ImageDecodeError, ImportError, MemoryError):
        raise
    except Exception as error:
        raise ImageDecodeError(f"the {image_format} data is corrupt or truncated") from error


def read_tiff_tags(data: bytes) -> TiffImagePlugin.ImageFileDirectory_v2:
    """Returns the first page's tags. `Image.open` rejects layouts that OpenCV decodes, such as floating-point RGB."""
    tags = TiffImagePlugin.ImageFileDirectory_v2(data[: 16 if b"+" in data[2:4] else 8])
    file = io.BytesIO(data)
    file.seek(tags.next)
    tags.load(file)
    return tags


def open_heif(data: bytes) -> Any:
    """Returns a lazily decoded `HeifFile`. No Pillow plugin is registered, because that is process-wide."""
    import pillow_heif

    return pillow_heif.open_heif(io.BytesIO(data), convert_hdr_to_8bit=True)


def _read_jpeg_header(data: bytes) -> ImageHeader:
    """Parses the segments. Some OpenCV releases fill a truncated JPEG with grey, so its end marker is required."""
    header, offset = None, 2
    while 0 <= (offset := data.find(b"\xff", offset)) <= len(data) - 9:
        marker = data[offset + 1]
        if marker in (0x00, 0x01, 0xFF) or 0xD0 <= marker <= 0xD8:  # padding, or a marker with no length
            offset += 1
            continue
        if marker == _JPEG_SCAN_MARKER:
            if header and data.rfind(b"\xff\xd9", offset) > 0:
                return header
            break
        if marker in _JPEG_FRAME_MARKERS and header is None:
            header = ImageHeader("JPEG", *struct.unpack_from(">HH", data, offset + 5))
        offset += 2 + (data[offset + 2] << 8 | data[offset + 3])
    raise ImageDecodeError("the JPEG data is corrupt or truncated")


def _read_pillow_header(data: bytes) -> ImageHeader:
    try:
        with Image.open(io.BytesIO(data), formats=_PILLOW_FORMATS) as image:
            return ImageHeader(str(image.format), image.height, image.width)
    except Image.DecompressionBombError as error:
        raise ImageDecodeError(str(error).rstrip(".")) from error
    except Exception as error:  # Pillow's parsers raise many exception types on corrupt data
        raise ImageDecodeError(
            "it is not a JPEG, PNG, BMP, GIF, PPM, TIFF, WebP, HEIC, AVIF or JPEG 2000 image"
        ) from error
