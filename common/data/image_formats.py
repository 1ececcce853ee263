"""Decodes each file format to a `Raster`.

OpenCV's handling of alpha and orientation varies by format and release, so it only ever returns stored samples here.
"""

import io
import re
import struct
from dataclasses import replace

import cv2
import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin, TiffTags

from common.data.image_headers import open_heif, read_tiff_tags, translate_decoder_errors
from common.data.raster import Raster, apply_orientation, create_raster, scale_to_uint8
from common.utils.arrays import Array

_ORIENTATION = ExifTags.Base.Orientation
_INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # the others are their own inverse
_PNG_BIT_DEPTH_OFFSET, _PNG_COLOR_TYPE_OFFSET, _PNG_ALPHA_BIT = 24, 25, 4
_TIFF_WHITE_IS_ZERO, _TIFF_CMYK, _TIFF_SEPARATE_PLANES = 0, 5, 2
_TIFF_UNSPECIFIED_SAMPLE, _TIFF_ASSOCIATED_ALPHA = 0, 1
# Size, bit depth, compression, rows per strip, predictor, tile size and sample format; then offsets and byte counts.
_TIFF_LAYOUT_TAGS, _TIFF_SEGMENT_TAGS = (256, 257, 258, 259, 278, 317, 322, 323, 339), {273, 279, 324, 325}
_match_netpbm_header = re.compile(rb"P([2356])" + rb"(?:\s|#[^\r\n]*[\r\n])+(\d+)" * 3 + rb"\s").match


def is_plain_file(data: bytes, image_format: str) -> bool:
    """Returns whether every OpenCV release decodes the file as every rule requires. False is always safe."""
    if image_format == "PNG":
        if len(data) <= _PNG_COLOR_TYPE_OFFSET or data[_PNG_BIT_DEPTH_OFFSET] > 8:
            return False
        return not (data[_PNG_COLOR_TYPE_OFFSET] & _PNG_ALPHA_BIT or _read_png_chunks(data))
    if image_format == "BMP":
        return data[28:30] == b"\x18\0"  # 24 bits per pixel
    return image_format == "JPEG"


def decode_raster(data: bytes, image_format: str) -> Raster:
    """Returns the first frame of a file that `read_header` accepted, or raises `ImageDecodeError`."""
    with translate_decoder_errors(image_format):
        if image_format == "PNG":
            return _decode_png(data)
        if image_format == "TIFF":
            return _decode_tiff(data)
        if image_format == "HEIF":
            return _decode_heif(data)
        if header := _match_netpbm_header(data):
            return _decode_netpbm(data, header)
        with Image.open(io.BytesIO(data), formats=[image_format]) as image:
            raster = create_raster(_read_pillow_samples(image), _read_orientation(image.info.get("exif")))
        if image_format == "BMP" and raster.alpha is not None and not raster.alpha.any():
            return replace(raster, alpha=None)  # many writers leave the fourth byte at 0
        return raster


def _read_pillow_samples(image: Image.Image) -> Array:
    if image.mode.startswith(("I", "F")):
        samples = np.array(image)
        return samples.astype(samples.dtype.newbyteorder("="), copy=False)
    return np.array(image.convert("RGBA" if image.has_transparency_data else "RGB"))


def _read_opencv_samples(data: bytes) -> Array:
    samples = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if samples is None:
        raise ValueError("cv2.imdecode returned None")
    if samples.dtype == np.uint8 and samples.shape[2:] == (4,):  # the common case, which NumPy would slow down
        return cv2.cvtColor(samples, cv2.COLOR_BGRA2RGBA, dst=samples)
    if samples.ndim == 3 and samples.shape[2] >= 3:
        samples[..., 0], samples[..., 2] = samples[..., 2].copy(), samples[..., 0].copy()
    return samples


def _read_orientation(exif_data: bytes | None) -> int:
    if not exif_data:
        return 1
    try:
        exif = Image.Exif()
        exif.load(exif_data)
        return int(exif.get(_ORIENTATION, 1))
    except Exception:  # corrupt metadata does not invalidate the pixels
        return 1


def _read_png_chunks(data: bytes) -> dict[bytes, bytes]:
    """Returns the chunks for transparency, EXIF and animation that the file has."""
    chunks, offset = {}, 8
    while offset + 8 <= len(data):
        length, name = struct.unpack_from(">I4s", data, offset)
        if name == b"IEND":
            break
        if name in (b"tRNS", b"eXIf", b"acTL"):
            chunks[name] = data[offset + 8 : offset + 8 + length]
        offset += length + 12
    return chunks


def _decode_png(data: bytes) -> Raster:
    chunks, bit_depth = _read_png_chunks(data), data[_PNG_BIT_DEPTH_OFFSET]
    if b"acTL" in chunks or (b"tRNS" in chunks and bit_depth <= 8):
        with Image.open(io.BytesIO(data), formats=["PNG"]) as image:
            if image.mode == "L" and b"tRNS" in chunks:  # Pillow scales 2- and 4-bit samples, but not this key
                image.info["transparency"] = int.from_bytes(chunks[b"tRNS"], "big") * 255 // (2**bit_depth - 1)
            samples = _read_pillow_samples(image)
    else:
        samples = _read_opencv_samples(data)  # Pillow truncates 16-bit colour to 8 bits
    if samples.ndim == 2 and b"tRNS" in chunks:
        is_opaque = samples != int.from_bytes(chunks[b"tRNS"], "big")
        samples = np.dstack([samples, is_opaque * np.uint16(65535)])
    return create_raster(samples, _read_orientation(chunks.get(b"eXIf")))


def _decode_tiff(data: bytes) -> Raster:
    tags = read_tiff_tags(data)
    orientation = tags.get(_ORIENTATION, 1)
    if orientation != 1:  # both libraries would apply the tag, so it is overwritten in a copy
        byte_order, count_type = "<" if data.startswith(b"II") else ">", "Q" if b"+" in data[2:4] else "I"
        tag_type = tags.tagtype[_ORIENTATION]
        layout = f"{byte_order}HH{count_type}{'H' if tag_type == 3 else 'I'}"
        old, new = (struct.pack(layout, _ORIENTATION, tag_type, 1, value) for value in (orientation, 1))
        data = data[: tags.offset] + data[tags.offset :].replace(old, new, 1)
    bit_depth, channel_count = (
        tags.get(TiffImagePlugin.BITSPERSAMPLE, (1,))[0],
        tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1),
    )
    photometric, extra_samples = (
        tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION),
        tags.get(TiffImagePlugin.EXTRASAMPLES, ()),
    )
    if bit_depth <= 8 or photometric == _TIFF_CMYK or (bit_depth == 32 and channel_count == 1):
        try:
            with Image.open(io.BytesIO(data), formats=["TIFF"]) as image:
                samples = _read_pillow_samples(image)  # Pillow divides associated alpha out
            if samples.dtype == np.int32 and tags.get(TiffImagePlugin.SAMPLEFORMAT, (1,))[0] == 1:
                samples = samples.view(np.uint32)
            return create_raster(samples, orientation, is_inverted=bit_depth > 8 and photometric == _TIFF_WHITE_IS_ZERO)
        except (OSError, Image.DecompressionBombError):
            pass  # OpenCV supports more layouts, and `read_header` has checked the size
    if bit_depth > 8 and channel_count > 1 and tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == _TIFF_SEPARATE_PLANES:
        planes = [_read_opencv_samples(_extract_tiff_plane(data, tags, index)) for index in range(channel_count)]
        samples = np.dstack(planes[:4])
    else:
        samples = _read_opencv_samples(data)
    if bit_depth in (10, 12, 14):  # OpenCV shifts packed samples to 16 bits
        samples = scale_to_uint8(samples, 0, 65535)
    if samples.ndim == 3 and extra_samples == (_TIFF_UNSPECIFIED_SAMPLE,):
        samples = samples[..., : channel_count - 1]
    return create_raster(
        samples,
        orientation,
        is_premultiplied=bit_depth <= 8 or extra_samples == (_TIFF_ASSOCIATED_ALPHA,),
        is_inverted=bit_depth > 8 and photometric == _TIFF_WHITE_IS_ZERO,
    )


def _extract_tiff_plane(data: bytes, tags: TiffImagePlugin.ImageFileDirectory_v2, index: int) -> bytes:
    """Returns a grey TIFF of one plane, by appending a new directory. OpenCV scrambles planes of more than 8 bits."""
    entries = {tag: np.ravel(tags[tag])[:1] for tag in _TIFF_LAYOUT_TAGS if tag in tags}
    for tag in _TIFF_SEGMENT_TAGS & set(tags):
        entries[tag] = np.reshape(tags[tag], (tags[TiffImagePlugin.SAMPLESPERPIXEL], -1))[index]
    entries[TiffImagePlugin.PHOTOMETRIC_INTERPRETATION] = np.array([1])
    byte_order, arrays, directory = "<" if data.startswith(b"II") else ">", b"", b""
    for tag, values in sorted(entries.items()):
        value_or_offset = values[0] if len(values) == 1 else len(data) + len(arrays)
        directory += struct.pack(f"{byte_order}HHII", tag, TiffTags.LONG, len(values), value_or_offset)
        arrays += values.astype(f"{byte_order}u4").tobytes()
    header = data[:2] + struct.pack(f"{byte_order}HI", 42, len(data) + len(arrays))
    return header + data[8:] + arrays + struct.pack(f"{byte_order}H", len(entries)) + directory + bytes(4)


def _decode_heif(data: bytes) -> Raster:
    """libheif always applies the container's rotation. The EXIF tag repeats it, and so gives the stored layout."""
    image = open_heif(data)
    orientation = _read_orientation(image.info.get("exif"))
    orientation = orientation if orientation in range(1, 9) else 1
    samples = apply_orientation(np.array(image), _INVERSE_ORIENTATIONS.get(orientation, orientation))
    return create_raster(samples, orientation, is_premultiplied=image.premultiplied_alpha)


def _decode_netpbm(data: bytes, header: re.Match[bytes]) -> Raster:
    """OpenCV ignores the declared maximum of binary files, and Pillow applies it in a Python loop."""
    variant, width, height, maximum = map(int, header.groups())
    shape, dtype = (height, width, 3 if variant in (3, 6) else 1), np.dtype(np.uint8 if maximum < 256 else np.uint16)
    count = height * width * shape[2]
    if variant < 5:
        values = np.array(re.sub(rb"#[^\r\n]*", b"", data[header.end() :]).split()[:count])
    else:
        values = np.frombuffer(data, dtype.newbyteorder(">"), count, header.end())
    samples = values.astype(dtype).reshape(shape)
    # Writers declare 65535 for any uint16 array, so that maximum says nothing about the bit depth.
    return create_raster(samples if maximum in (255, 65535) else scale_to_uint8(samples, 0, maximum))
