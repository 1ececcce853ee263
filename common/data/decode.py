"""Decodes the bytes of an image file to RGB pixels."""

import io

import cv2
import numpy as np
from PIL import Image

from common.config.images import DecodeConfig
from common.data.image_formats import decode_raster, is_plain_file
from common.data.image_headers import ImageDecodeError, ImageHeader, read_header
from common.data.raster import render_raster
from common.utils.arrays import Array

__all__ = ["DEFAULT_RULES", "OPENCV_FORMATS", "ImageDecodeError", "decode_image", "decode_with_opencv", "read_header"]

DEFAULT_RULES = DecodeConfig()
# The formats to which `decoder="opencv"` applies. OpenCV reads the others only in some builds.
OPENCV_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_JPEG_REDUCTIONS = ((8, cv2.IMREAD_REDUCED_COLOR_8), (4, cv2.IMREAD_REDUCED_COLOR_4), (2, cv2.IMREAD_REDUCED_COLOR_2))


def decode_image(
    data: bytes, *, upright: bool = True, min_side: int | None = None, rules: DecodeConfig = DEFAULT_RULES
) -> Array:
    """Returns RGB uint8, H×W×3, or raises `ImageDecodeError`. For the options see `Images.read_pixels`."""
    header = read_header(data)
    if is_plain_file(data, header.format) or (rules.decoder == "opencv" and header.format in OPENCV_FORMATS):
        return decode_with_opencv(data, header, upright=upright, min_side=min_side)
    return render_raster(decode_raster(data, header.format), rules, upright=upright)


def decode_with_opencv(data: bytes, header: ImageHeader, *, upright: bool = True, min_side: int | None = None) -> Array:
    """Decodes as `cv2.imread` does. Format-1 models and their digests depend on these exact pixels."""
    if header.format == "GIF":
        return _decode_gif(data)
    flags = cv2.IMREAD_COLOR
    if min_side and header.format == "JPEG":
        short_side = min(header.height, header.width)
        flags = next((flag for factor, flag in _JPEG_REDUCTIONS if short_side // factor >= min_side), flags)
    if not upright:
        flags |= cv2.IMREAD_IGNORE_ORIENTATION
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error as error:
        raise ImageDecodeError(f"OpenCV raised an error ({error.err})") from error
    if pixels is None:
        raise ImageDecodeError(f"the {header.format} data is corrupt or truncated")
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, dst=pixels)


def _decode_gif(data: bytes) -> Array:
    """Returns the first frame. Not every OpenCV build reads GIF, and scraped datasets contain GIFs named `.jpg`."""
    try:
        with Image.open(io.BytesIO(data), formats=["GIF"]) as image:
            return np.array(image.convert("RGBA"))[..., :3].copy()
    except Exception as error:
        raise ImageDecodeError("the GIF data is corrupt or truncated") from error
