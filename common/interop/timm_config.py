"""Reads the `config.json` of a timm model, and rejects settings that would build another network than ours."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from common.utils.errors import TercetError
from common.utils.files import read_bytes

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

# The arguments of timm's ResNet that change its function, with the values that give the network that we build.
_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "in_chans": (3,),
    "output_stride": (32,),
    "global_pool": ("avg", "fast", "fastavg"),
    "act_layer": ("relu",),
    "norm_layer": ("batchnorm", "batchnorm2d"),
    "aa_layer": (None,),
    "stem_type": ("",),
    "replace_stem_pool": (False,),
    "avg_down": (False,),
    "block_reduce_first": (1,),
    "down_kernel_size": (1,),
    "block_args": ({},),
}
# These affect only training or the discarded classifier.
_IRRELEVANT_ARGUMENTS = {"num_classes", "drop_rate", "drop_path_rate", "drop_block_rate", "zero_init_last"}
# These set the names or shapes of weights, which are matched strictly.
_SHAPE_ARGUMENTS = {"layers", "channels", "cardinality", "base_width", "stem_width"}


@dataclass(frozen=True)
class TimmConfig:
    """The architecture, and the mean and std (on the 0-1 scale) that the model was trained with."""

    architecture: str
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD


def read_config_values(path: Path, source: str) -> dict[str, Any]:
    """Returns the JSON object in `path`. Raises TercetError, naming `source`, if there is none."""
    try:
        values = json.loads(read_bytes(path))
    except ValueError as error:
        raise TercetError(f"{source}: {path.name} is not valid JSON: {error}.") from error
    if not isinstance(values, dict):
        raise TercetError(f"{source}: expected an object in {path.name}, got {type(values).__name__}.")
    return values


def get_architecture(values: dict[str, Any]) -> str:
    """Returns the architecture's name, without a tag such as `.a1_in1k`."""
    return str(values.get("architecture", "not a timm model")).partition(".")[0]


def parse_resnet_config(values: dict[str, Any], source: str) -> TimmConfig:
    """Raises TercetError if a key would change the network, or the normalization is invalid."""
    model_args = _get_section(values, "model_args", source)
    settings = values | _get_section(values, "pretrained_cfg", source)  # older files have only the top level
    known_settings = {key: value for key, value in settings.items() if key in _SUPPORTED_VALUES}
    if isinstance(input_size := settings.get("input_size"), list) and len(input_size) == 3:
        known_settings.setdefault("in_chans", input_size[0])
    architecture = get_architecture(values)
    for key, value in (known_settings | model_args).items():
        # timm drops an argument that is null.
        if value is None or key in _IRRELEVANT_ARGUMENTS | _SHAPE_ARGUMENTS:
            continue
        if (value.lower() if isinstance(value, str) else value) not in (supported := _SUPPORTED_VALUES.get(key, ())):
            expected = f"has {key}={supported[0]!r}" if supported else "has no such setting"
            raise TercetError(
                f"{source}: config.json sets {key}={value!r}, and Tercet's {architecture} {expected}, so it would "
                "compute other features. Choose another model, or train on this one's embeddings, saved as .npz."
            )
    mean = _parse_channel_values(settings, "mean", IMAGENET_MEAN, source)
    return TimmConfig(architecture, mean, _parse_channel_values(settings, "std", IMAGENET_STD, source))


def _get_section(values: dict[str, Any], key: str, source: str) -> dict[str, Any]:
    if not isinstance(section := values.get(key) or {}, dict):
        raise TercetError(f"{source}: expected an object as {key} in config.json, got {section!r}.")
    return section


def _parse_channel_values(
    settings: dict[str, Any], key: str, default: tuple[float, ...], source: str
) -> tuple[float, ...]:
    value = default if settings.get(key) is None else settings[key]
    try:
        values = np.broadcast_to(np.array(value, np.float64), 3)
    except (TypeError, ValueError):
        values = np.full(3, np.nan)
    if not np.isfinite(values).all() or (key == "std" and values.min() <= 0):
        expected = "positive numbers" if key == "std" else "numbers"
        raise TercetError(f"{source}: expected 1 or 3 {expected} as {key} in config.json, got {value!r}.")
    return tuple(values.tolist())
