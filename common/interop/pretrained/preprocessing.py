"""Converts transformers' image processors and timm's `pretrained_cfg` to Tercet's preprocessing."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, ConfigDict, Field, PositiveFloat, PositiveInt

from common.config.images import ResizeConfig
from common.interop.pretrained.repository import Repository
from common.interop.pretrained.schema import Schema, create_unsupported_error, parse_config
from common.interop.timm_config import IMAGENET_MEAN, IMAGENET_STD

PROCESSOR_FILENAMES = ("preprocessor_config.json", "processor_config.json")
IMAGENET_STATISTICS = {"image_mean": IMAGENET_MEAN, "image_std": IMAGENET_STD}

_BILINEAR, _BICUBIC = 2, 3  # Pillow's codes
_INTERPOLATIONS = {_BILINEAR: "pillow_linear", _BICUBIC: "pillow_cubic"}
_CONVNEXT_STRETCH_SIDE = 384  # from this size, ConvNeXt's processor does not crop
_CLIP_DEFAULTS = {
    "size": {"shortest_edge": 224},
    "default_to_square": False,
    "do_center_crop": True,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
# Where each processor's defaults differ from those of `_ProcessorSchema`.
_PROCESSOR_DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": {"resample": _BILINEAR},
    "DeiT": {"size": 256, "do_center_crop": True},
    "Siglip": {},
    "Bit": _CLIP_DEFAULTS,
    "CLIP": _CLIP_DEFAULTS,
    "ConvNext": {"size": _CONVNEXT_STRETCH_SIDE, "default_to_square": False},
}


@dataclass(frozen=True)
class InputSpec:
    """The input that weights expect.

    Attributes:
        size: Height and width.
        mean: Per channel, on the 0-255 scale, like `std`. None if the repository does not determine it.
    """

    size: tuple[int, int]
    resize: ResizeConfig
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None


def _broadcast_channels(value: Any) -> Any:
    values = list(value) if isinstance(value, list | tuple) else [value]
    return values * 3 if len(values) == 1 else values


def _drop_nulls(value: Any) -> Any:
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


_Mean: TypeAlias = Annotated[tuple[float, float, float], BeforeValidator(_broadcast_channels)]
_Std: TypeAlias = Annotated[tuple[PositiveFloat, PositiveFloat, PositiveFloat], BeforeValidator(_broadcast_channels)]
_CropFraction: TypeAlias = Annotated[float, Field(ge=0.25, le=1)]
_ProcessorSize: TypeAlias = Annotated[
    PositiveInt | tuple[PositiveInt, PositiveInt] | dict[str, PositiveInt], BeforeValidator(_drop_nulls)
]


class _ProcessorSchema(Schema):
    irrelevant_keys = frozenset(
        {"image_processor_type", "feature_extractor_type", "processor_class", "do_convert_rgb", "return_tensors"}
        | {"data_format", "input_data_format", "device", "disable_grouping"}
    )

    do_resize: Literal[True] = True
    size: _ProcessorSize = 224
    default_to_square: bool = True
    resample: Literal[2, 3] = 3
    do_center_crop: bool = False
    crop_size: _ProcessorSize = 224
    crop_pct: _CropFraction = 0.875
    do_pad: Literal[False] = False
    use_square_size: Literal[False] = False
    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    do_normalize: bool = True
    image_mean: _Mean = (0.5, 0.5, 0.5)
    image_std: _Std = (0.5, 0.5, 0.5)


class _TimmInputSchema(Schema):
    model_config = ConfigDict(extra="ignore")  # timm's other keys are metadata, and do not reach its transform

    input_size: tuple[Literal[3], PositiveInt, PositiveInt] = (3, 224, 224)
    interpolation: Literal["bilinear", "bicubic"] = "bicubic"
    crop_pct: _CropFraction = 0.875
    crop_mode: Literal["center", "squash"] = "center"
    mean: _Mean = IMAGENET_MEAN
    std: _Std = IMAGENET_STD


def read_processor(repository: Repository, default_type: str, fallback: Mapping[str, Any]) -> InputSpec:
    """Reads a transformers repository's image processor. Raises TercetError for a step that Tercet lacks.

    Args:
        default_type: The family's processor, for a file that names none.
        fallback: The settings for a local directory without a processor. Mean and std are None unless it has them.
    """
    source, is_missing = f"{repository.name}: the image processor", repository.lacks_files(*PROCESSOR_FILENAMES)
    values = dict(fallback) if is_missing else repository.read_json(*PROCESSOR_FILENAMES)
    values = _drop_nulls(nested if isinstance(nested := values.get("image_processor"), dict) else values)
    class_name = str(values.get("image_processor_type") or values.get("feature_extractor_type") or default_type)
    kind = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", class_name)
    if kind not in _PROCESSOR_DEFAULTS:
        reason = f"expected the processor of {', '.join(_PROCESSOR_DEFAULTS)}"
        raise create_unsupported_error(source, "image_processor_type", class_name, reason)
    config = parse_config(_ProcessorSchema, _PROCESSOR_DEFAULTS[kind] | values, source)
    size, fit, margin = _resolve_geometry(config, kind, source)
    resize = _create_resize_config(fit, margin, config.resample)
    if is_missing and "image_mean" not in fallback:
        return InputSpec(size, resize, None, None)
    scale = 1 / config.rescale_factor if config.do_rescale else 1
    mean, std = (config.image_mean, config.image_std) if config.do_normalize else ((0, 0, 0), (1, 1, 1))
    return InputSpec(size, resize, tuple(scale * value for value in mean), tuple(scale * value for value in std))


def _resolve_geometry(config: _ProcessorSchema, kind: str, source: str) -> tuple[tuple[int, int], str, float]:
    """Returns the input size, `resize.fit` and `resize.margin`."""
    resized, is_shortest_edge = _parse_size(config.size, config.default_to_square, "size", source)
    if kind == "ConvNext" and is_shortest_edge and not config.do_center_crop:
        if resized[0] >= _CONVNEXT_STRETCH_SIDE:
            return resized, "stretch", 1.0
        return resized, "crop", int(resized[0] / config.crop_pct) / resized[0]
    if is_shortest_edge and not config.do_center_crop:
        raise create_unsupported_error(source, "do_center_crop", False, "the input size would vary by image")
    size = _parse_size(config.crop_size, True, "crop_size", source)[0] if config.do_center_crop else resized
    margin = resized[0] / size[0]
    if not 1 <= margin <= 4 or round(size[1] * margin) != resized[1]:
        reason = f"expected the aspect ratio of size={config.size}, and a quarter to all of its sides"
        raise create_unsupported_error(source, "crop_size", config.crop_size, reason)
    return size, "crop" if is_shortest_edge else "stretch", margin


def _parse_size(size: _ProcessorSize, is_square: bool, key: str, source: str) -> tuple[tuple[int, int], bool]:
    """Returns the height and width, and whether they stand for the shortest edge."""
    if isinstance(size, int):
        return (size, size), not is_square
    if isinstance(size, tuple):
        return size, False
    if size.keys() == {"shortest_edge"}:
        return (size["shortest_edge"], size["shortest_edge"]), True
    if size.keys() == {"height", "width"}:
        return (size["height"], size["width"]), False
    raise create_unsupported_error(source, key, size, "expected height and width, or shortest_edge")


def parse_timm_input(values: Mapping[str, Any], source: str) -> InputSpec:
    """Returns the evaluation transform in a timm `config.json`. Older files have its keys at the top level."""
    config = parse_config(_TimmInputSchema, _drop_nulls(values.get("pretrained_cfg") or values), source)
    _, height, width = config.input_size
    fit, margin = "crop" if config.crop_mode == "center" else "stretch", math.floor(height / config.crop_pct) / height
    resize = _create_resize_config(fit, margin, _BICUBIC if config.interpolation == "bicubic" else _BILINEAR)
    mean, std = (tuple(255 * value for value in statistic) for statistic in (config.mean, config.std))
    return InputSpec((height, width), resize, mean, std)


def _create_resize_config(fit: str, margin: float, resample: int) -> ResizeConfig:
    return ResizeConfig.model_validate({"fit": fit, "margin": margin, "interpolation": _INTERPOLATIONS[resample]})
