"""Image transforms: the resize that all backends share, and the training augmentations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np
from PIL import Image

from common.config.images import AugmentConfig, ImageSide, ResizeConfig
from common.data.images import Images
from common.utils.arrays import Array
from common.utils.errors import TercetError

_MAX_ASPECT_RATIO = 4 / 3
# Unlike OpenCV's, these filters antialias when they downscale. transformers and timm use them.
_PILLOW_FILTERS = {"pillow_linear": Image.Resampling.BILINEAR, "pillow_cubic": Image.Resampling.BICUBIC}
# The number of uniform random values that `load_image` uses to augment one image.
RANDOM_VALUE_COUNT = 7


@dataclass(frozen=True)
class Preprocessing:
    """The part of a model that runs before its graph. The result is uint8; the graph normalises it."""

    height: ImageSide
    width: ImageSide
    resize: ResizeConfig
    channels: Literal[1, 3] = 3

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels


def check_pixel_scale(mean: Sequence[float] | None, std: Sequence[float] | None) -> None:
    """Raises `TercetError` for a `mean` or `std` on the 0-1 scale, which would silently give chance accuracy."""
    statistics = {"mean": mean or (), "std": std or ()}
    if unscaled := {key: values for key, values in statistics.items() if 0 < max(values, default=0) < 1}:
        flags = " ".join(f"--{key} {' '.join(f'{255 * v:.7g}' for v in values)}" for key, values in unscaled.items())
        raise TercetError(f"Expected --mean and --std on the 0-255 scale, got values below 1. Did you mean {flags}?")


def load_image(
    images: Images, row: int, spec: Preprocessing, augment: AugmentConfig | None = None, uniforms: Array | None = None
) -> Array:
    """Decodes, resizes and crops one image to uint8 of `spec.shape`.

    The image is augmented if both `augment` and `uniforms`, `RANDOM_VALUE_COUNT` random values in [0, 1), are given.
    """
    # Area averaging needs at most twice the output size; the other filters need the full resolution.
    min_side = math.ceil(2 * max(spec.height, spec.width) * spec.resize.margin)
    is_smooth = spec.resize.interpolation == "smooth"
    image = images.read_pixels(
        row, upright=spec.resize.upright, min_side=min_side if is_smooth else None, rules=spec.resize
    )
    if spec.channels == 1:
        image = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    image = _resize_with_margin(image, spec)
    if augment is None or uniforms is None:
        return _crop_image(image, spec.height, spec.width).reshape(spec.shape)
    return _augment_image(image, spec, augment, uniforms).reshape(spec.shape)


def _resize_with_margin(image: Array, spec: Preprocessing) -> Array:
    """Resizes the image so that it covers the input size times `resize.margin`."""
    height, width = round(spec.height * spec.resize.margin), round(spec.width * spec.resize.margin)
    if spec.resize.fit == "crop":
        max_side = 64 * min(image.shape[:2])  # a more extreme aspect ratio would be enlarged to gigabytes
        old_height, old_width = (min(side, max_side) for side in image.shape[:2])
        image = _crop_image(image, old_height, old_width)
        height, width = max(height, width * old_height // old_width), max(width, height * old_width // old_height)
    return _resize_image(image, height, width, spec.resize)


def _resize_image(image: Array, height: int, width: int, resize: ResizeConfig) -> Array:
    if image.shape[:2] == (height, width):
        return image
    if resize.interpolation in _PILLOW_FILTERS:
        return np.array(Image.fromarray(image).resize((width, height), _PILLOW_FILTERS[resize.interpolation]))
    is_doubled = height >= 2 * image.shape[0] and width >= 2 * image.shape[1]
    if resize.interpolation == "cubic" or (resize.interpolation == "smooth" and is_doubled):
        return _resize_cubic(image, height, width)
    # Up to a factor of two, linear interpolation reads every pixel, in a third of the time.
    if resize.interpolation == "linear" or (image.shape[0] < 2 * height and image.shape[1] < 2 * width):
        return cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
    # OpenCV averages areas only when neither side grows.
    area_size = min(width, image.shape[1]), min(height, image.shape[0])
    if area_size != image.shape[1::-1]:
        image = cv2.resize(image, area_size, interpolation=cv2.INTER_AREA)
    return image if area_size == (width, height) else cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)


def _resize_cubic(image: Array, height: int, width: int) -> Array:
    """Disables Intel IPP, which rounds 2 % of pixels differently and is absent from some builds, such as MXNet's."""
    was_enabled = cv2.ipp.useIPP()  # the setting is thread-local
    cv2.ipp.setUseIPP(False)
    try:
        return cv2.resize(image, (width, height), interpolation=cv2.INTER_CUBIC)
    finally:
        cv2.ipp.setUseIPP(was_enabled)


def _crop_image(image: Array, height: int, width: int, position: Array | None = None) -> Array:
    """Crops at the centre, or at a position given as two numbers in [0, 1)."""
    excess = image.shape[0] - height, image.shape[1] - width
    top, left = (n // 2 if position is None else int((n + 1) * position[axis]) for axis, n in enumerate(excess))
    return image[top : top + height, left : left + width]


def _augment_image(image: Array, spec: Preprocessing, augment: AugmentConfig, uniforms: Array) -> Array:
    position, offset, (area, aspect, flip) = uniforms[:2], uniforms[2:4], uniforms[4:]
    if augment.min_area < 1:
        side, stretch = math.sqrt(1 - area * (1 - augment.min_area)), _MAX_ASPECT_RATIO ** (aspect - 0.5)
        height, width = image.shape[:2]
        height, width = min(height, math.ceil(height * side / stretch)), min(width, math.ceil(width * side * stretch))
        image = _resize_image(_crop_image(image, height, width, position), spec.height, spec.width, spec.resize)
    else:
        image = _crop_image(image, spec.height, spec.width, position if augment.crop else None)
    if shift := augment.shift:
        fill = cv2.BORDER_CONSTANT if augment.shift_fill == "zero" else cv2.BORDER_REFLECT_101
        padded = cv2.copyMakeBorder(image, shift, shift, shift, shift, fill)
        image = _crop_image(padded, spec.height, spec.width, offset)
    return cv2.flip(np.ascontiguousarray(image), 1) if augment.flip and flip < 0.5 else image
