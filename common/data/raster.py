"""An image's stored samples, and the rules that convert them to 8-bit RGB: value range, transparency, orientation."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

import cv2
import numpy as np

from common.config.images import DecodeConfig
from common.data.image_headers import ImageDecodeError
from common.utils.arrays import Array

RangeField: TypeAlias = Literal["integer_range", "float_range"]

_BIT_DEPTHS = (8, 10, 12, 14, 16, 20, 24, 32)
# Resampled floating-point images overshoot their range. Up to this fraction of the range is clipped.
_FLOAT_TOLERANCE = 0.1
# With fewer grey levels between its darkest pixel and white, an image is invisible on a white background.
_MIN_CONTRAST = 16


@dataclass(frozen=True)
class Raster:
    """Decoded samples before any rule is applied.

    Attributes:
        color: H×W×3, in the stored dtype. Values of any dtype but uint8 need a value range.
        alpha: H×W uint8, or None if every pixel is opaque.
        orientation: The EXIF orientation, 1 to 8, which is not yet applied.
        is_premultiplied: Whether `color` is already multiplied by `alpha`.
        is_inverted: Whether the lowest value is white.
    """

    color: Array
    alpha: Array | None = None
    orientation: int = 1
    is_premultiplied: bool = False
    is_inverted: bool = False

    @property
    def range_field(self) -> RangeField | None:
        """The field of `DecodeConfig` that scales this image."""
        if self.color.dtype == np.uint8:
            return None
        return "float_range" if self.color.dtype.kind == "f" else "integer_range"

    @property
    def is_plain(self) -> bool:
        """Whether every rule returns `color` unchanged."""
        return self.alpha is None and self.orientation == 1 and not self.range_field and not self.is_inverted

    def compute_extrema(self) -> tuple[float, float]:
        """Returns the minimum and maximum of the finite values and 0."""
        values = self.color[np.isfinite(self.color)] if self.color.dtype.kind == "f" else self.color
        return float(values.min(initial=0)), float(values.max(initial=0))


def create_raster(
    samples: Array, orientation: int = 1, *, is_premultiplied: bool = False, is_inverted: bool = False
) -> Raster:
    """Splits H×W, or H×W×C samples (grey, grey and alpha, RGB or RGBA), into colour and alpha."""
    samples, alpha = np.atleast_3d(samples), None
    if samples.shape[2] in (2, 4):
        alpha = np.ascontiguousarray(samples[..., -1])
        is_rgba_8 = samples.shape[2] == 4 and samples.dtype == np.uint8  # OpenCV copies these many times faster
        samples = cv2.cvtColor(samples, cv2.COLOR_RGBA2RGB) if is_rgba_8 else samples[..., :-1]
        if alpha.dtype != np.uint8:  # alpha has its own range: 12-bit colour often comes with 16-bit alpha
            peak = infer_value_range(0, float(alpha.max()), is_float=alpha.dtype.kind == "f")[1]
            alpha = scale_to_uint8(alpha, 0, max(peak, 1))
        alpha = None if alpha.min() == 255 else alpha
    color = samples if samples.shape[2] == 3 else samples.repeat(3, axis=2)
    orientation = orientation if orientation in range(1, 9) else 1
    return Raster(color, alpha, orientation, is_premultiplied and alpha is not None, is_inverted)


def render_raster(raster: Raster, rules: DecodeConfig, *, upright: bool = True) -> Array:
    """Returns RGB uint8, H×W×3. Raises `ImageDecodeError` for values outside the range in `rules`."""
    pixels = raster.color
    if field := raster.range_field:
        extrema = raster.compute_extrema()
        value_range = getattr(rules, field) or infer_value_range(*extrema, is_float=field == "float_range")
        if cause := find_range_violation(extrema, value_range, field):
            raise ImageDecodeError(cause)
        pixels = scale_to_uint8(pixels, *value_range)
    if raster.is_inverted:
        pixels = 255 - pixels
    if raster.alpha is not None:
        pixels = _composite_alpha(pixels, raster.alpha, rules.background, is_premultiplied=raster.is_premultiplied)
    return np.ascontiguousarray(apply_orientation(pixels, raster.orientation) if upright else pixels)


def infer_value_range(minimum: float, maximum: float, *, is_float: bool) -> tuple[float, float]:
    """Returns the narrowest usual range that holds the values. It is symmetric about 0 for signed data."""
    magnitude, tolerance = max(maximum, -minimum), _FLOAT_TOLERANCE * is_float
    limits = [1.0, 4.0, 16.0] * is_float + [2.0**bit_depth - 1 for bit_depth in _BIT_DEPTHS]
    limit = next((limit for limit in limits if magnitude <= limit * (1 + tolerance)), magnitude)
    if is_float and 0 < magnitude < 1 / 64:  # physical units, which 0 to 1 would reduce to a few grey levels
        limit = 2.0 ** math.ceil(math.log2(magnitude))
    return -limit if minimum < -tolerance * limit else 0.0, limit


def find_range_violation(
    extrema: tuple[float, float], value_range: tuple[float, float], field: RangeField
) -> str | None:
    """Returns an error message if `extrema`, from `Raster.compute_extrema`, exceed `value_range`."""
    (minimum, maximum), (low, high), is_float = extrema, value_range, field == "float_range"
    tolerance = _FLOAT_TOLERANCE * is_float * (high - low)
    is_above, is_below = maximum > max(high + tolerance, 0), minimum < min(low - tolerance, 0)
    if not (is_above or is_below):
        return None
    required = infer_value_range(min(minimum, low), max(maximum, high), is_float=is_float)
    return (
        f"it has the value {maximum if is_above else minimum:.10g}, outside the model's range of {low:.10g} to "
        f"{high:.10g}. Rescale the image, or train with --resize.{field.replace('_', '-')} "
        f"{required[0]:.10g} {required[1]:.10g}"
    )


def scale_to_uint8(values: Array, low: float, high: float) -> Array:
    """Maps `low` to 0 and `high` to 255, and clips. NaN becomes 0."""
    scaled = (values.astype(np.float32) - np.float32(low)) * np.float32(255 / (high - low))
    return np.asarray(np.nan_to_num(scaled, copy=False).clip(0, 255).round(), np.uint8)


def apply_orientation(pixels: Array, orientation: int) -> Array:
    """Returns an upright view of H×W×C `pixels` that are stored with the EXIF `orientation`."""
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _composite_alpha(color: Array, alpha: Array, background: str, *, is_premultiplied: bool) -> Array:
    alpha = cv2.cvtColor(alpha, cv2.COLOR_GRAY2RGB)
    # Integer arithmetic rounds identically in every build.
    on_black = color if is_premultiplied else ((color.astype(np.uint16) * alpha + 127) // 255).astype(np.uint8)
    on_white = cv2.add(on_black, 255 - alpha)
    if background == "auto" and on_white.min() > 255 - _MIN_CONTRAST:
        background = "black" if np.ptp(on_black) >= _MIN_CONTRAST else "white"
    return on_black if background == "black" else on_white
