"""The `resize` and `augment` sections of the config."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, BeforeValidator, Field

from common.config.base import BaseConfig


def _expand_image_size(size: Any) -> Any:
    sides = list(size) if isinstance(size, list | tuple) else [size]
    return sides * 2 if len(sides) == 1 else sides


def _check_ascending(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] >= bounds[1]:
        raise ValueError("expected the value of black, then a larger value of white")
    return bounds


MAX_IMAGE_SIZE = 4096

ImageSide: TypeAlias = Annotated[int, Field(ge=1, le=MAX_IMAGE_SIZE)]
ImageSize = Annotated[tuple[ImageSide, ImageSide], BeforeValidator(_expand_image_size)]
ValueRange: TypeAlias = Annotated[tuple[float, float], AfterValidator(_check_ascending)]


class DecodeConfig(BaseConfig):
    """Conversion of an image's stored samples to 8-bit RGB."""

    decoder: Literal["standard", "opencv"] = Field(
        "standard", description="opencv: as cv2.imread, which drops alpha and keeps the upper 8 of 16 bits"
    )
    background: Literal["auto", "white", "black"] = Field(
        "auto", description="behind transparent pixels; auto: white, or black if the image is invisible on white"
    )
    integer_range: ValueRange | None = Field(
        None, description="black and white in 16- and 32-bit images, such as 0 4095; default: from the training images"
    )
    float_range: ValueRange | None = Field(
        None, description="black and white in floating-point images, such as 0 1; default: from the training images"
    )


class ResizeConfig(DecodeConfig):
    """Decoding of images, and resizing to the input size."""

    fit: Literal["stretch", "crop"] = Field("stretch", description="crop preserves the aspect ratio")
    margin: float = Field(1.0, ge=1, le=4, description="resize to this multiple of the input size, then crop")
    interpolation: Literal["smooth", "linear", "cubic", "pillow_linear", "pillow_cubic"] = Field(
        "smooth", description="smooth: linear, but area to downscale 2x and cubic to upscale 2x; pillow_*: antialiased"
    )
    upright: bool = Field(True, description="apply the EXIF orientation tag")


class AugmentConfig(BaseConfig):
    """Random augmentation of training images."""

    flip: bool = Field(False, description="flip horizontally with probability 0.5")
    crop: bool = Field(False, description="crop at a random position instead of the centre")
    min_area: float = Field(1.0, gt=0, le=1, description="minimum area fraction of a random resized crop")
    shift: int = Field(0, ge=0, description="maximum random translation, in pixels")
    shift_fill: Literal["zero", "reflect"] = "reflect"

    @property
    def is_active(self) -> bool:
        return self.flip or self.crop or self.min_area < 1 or self.shift > 0
