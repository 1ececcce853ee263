"""When images get a foundation model instead of a ResNet, and how it trains. `docs/training.md` gives the reasons."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from common.config.optimizer import OptimizerConfig
from common.config.run import RunConfig
from common.config.scheduler import SchedulerConfig
from common.data.splits import LABELLED, TARGET, TRAIN, Split
from common.data.table import CheckedTable
from common.graph.graph import BACKBONE
from common.model.model import Model
from common.model.run_files import MODEL_DESCRIPTION_FILE
from common.preparation.defaults.finetuning import requests_fine_tuning
from common.training.precision import has_layer_norm
from common.utils.hardware import has_nvidia_gpu

FoundationRole = Literal["foundation", "foundation_gpu", "best", "best_tiny"]

MIN_PHOTO_SIDE = 128
# Smaller images, such as digits, are far from what foundation models were trained on.
_MIN_FOUNDATION_SIDE = 64
_MAX_FEW_LABEL_ROWS = 300
_DINOV2_PATCH_SIZE, _MIN_INPUT_SIDE, _MAX_INPUT_SIDE = 14, 112, 224
_MIN_FINE_TUNING_ROWS, _FROZEN_BLOCK_FRACTION = 1000, 2 / 3
_BLOCK_PREFIX = "block"
_COLOR_SAMPLE_ROWS = 16


def get_median_side(table: CheckedTable) -> float:
    """Returns the median of the images' longer sides, in pixels."""
    return float(np.median(table.sizes.max(axis=1)))


def expects_gpu(config: RunConfig) -> bool:
    """Returns whether the run will probably use a GPU. It loads no framework, so it cannot tell if one is usable."""
    return config.device == "gpu" or (config.device == "auto" and (bool(config.gpu) or has_nvidia_gpu()))


def select_foundation_role(config: RunConfig, tables: Mapping[str, CheckedTable]) -> FoundationRole | None:
    """Returns the key in `DEFAULT_MODELS` of the foundation model for the run, or None if it should not get one."""
    train = tables.get(TRAIN)
    if train is None or train.kind != "image" or config.model or config.teacher or config.preset == "paper":
        return None
    side = min(get_median_side(table) for table in tables.values())
    if config.preset == "best":
        return "best" if side >= _MIN_FOUNDATION_SIDE else None if _is_grayscale(train) else "best_tiny"
    if side < _MIN_FOUNDATION_SIDE or _requires_resnet(config):
        return None
    adapts_photos = side >= MIN_PHOTO_SIDE and (TARGET in tables or config.recipe == "bnm")
    has_few_labels = (config.adapt.keep_labels or len(train)) <= _MAX_FEW_LABEL_ROWS
    # Outside `bnm`, the training settings of a command without `--model` are meant for fine-tuning a ResNet.
    is_tuned = _has_training_settings(config) and not (adapts_photos and config.recipe == "bnm")
    if _requests_blocks(config) or ((adapts_photos or has_few_labels) and not is_tuned):
        return "foundation_gpu" if expects_gpu(config) else "foundation"
    return None


def resolve_foundation_model(config: RunConfig, name: str, table: CheckedTable) -> RunConfig:
    """Sets `model` to `name`, and the input size for the training images in `table`."""
    # An explicit `epochs=None` requests the closed form. A resumed run's stored config has it too.
    values: dict[str, Any] = {"model": name, "epochs": config.epochs}
    if config.preset != "best" and not config.image_size:
        patch_count = math.ceil(np.clip(get_median_side(table), _MIN_INPUT_SIDE, _MAX_INPUT_SIDE) / _DINOV2_PATCH_SIZE)
        values["image_size"] = (patch_count * _DINOV2_PATCH_SIZE,) * 2
    return config.model_copy(update=values)


def resolve_foundation_training(config: RunConfig, model: Model, splits: Mapping[str, Split]) -> RunConfig:
    """Resolves `freeze` for `--preset best`. With many labels and no target, the last third of the blocks train."""
    if config.preset != "best" or config.freeze or requests_fine_tuning(config) or not _is_foundation(config, model):
        return config
    blocks = [stage for stage in model.graph.stages if stage.startswith(_BLOCK_PREFIX)]
    if len(blocks) < 2 or TARGET in splits or config.adapt.keep_labels or len(splits[TRAIN]) < _MIN_FINE_TUNING_ROWS:
        return config
    return config.model_copy(update={"freeze": blocks[int(len(blocks) * _FROZEN_BLOCK_FRACTION) - 1]})


def resolve_closed_form_config(config: RunConfig, model: Model, splits: Mapping[str, Split]) -> RunConfig | None:
    """Returns the resolved config if ridge heads on the frozen backbone are the whole training, and otherwise None."""
    adapt = config.adapt
    is_requested = config.preset == "best" or "epochs" in config.model_fields_set
    is_frozen = config.freeze in (None, BACKBONE) and not requests_fine_tuning(config)
    has_loss_terms = adapt.trains_on_target or LABELLED in splits or any(head.reward for head in model.heads)
    has_new_layers = adapt.bottleneck or adapt.temperature or adapt.is_open_domain
    needs_gradients = not is_frozen or has_loss_terms or has_new_layers or _has_training_settings(config)
    if not (model.image and is_requested and _is_foundation(config, model)) or needs_gradients:
        return None
    size = (model.image.height, model.image.width)
    return config.model_copy(update={"freeze": BACKBONE, "image_size": size, "resize": model.image.resize})


def has_closed_form_start(config: RunConfig) -> bool:
    """Returns whether the resolved `config` of an image model starts from ridge heads.

    Fine-tuning from them distorts the features less than from random heads (Kumar et al., 2022).
    """
    is_fine_tuning = config.preset == "best" and (config.freeze or "").startswith(_BLOCK_PREFIX)
    return _has_new_heads(config) and (is_fine_tuning or not (config.epochs or config.steps))


def _is_foundation(config: RunConfig, model: Model) -> bool:
    return has_layer_norm(model.graph) and _has_new_heads(config)


def _has_new_heads(config: RunConfig) -> bool:
    """Returns False for a run as `model`, whose heads are trained, and for a student, which learns from teachers."""
    is_run = Path(config.model or "", MODEL_DESCRIPTION_FILE).expanduser().exists()
    return not (is_run or config.teacher or config.merge.teachers)


def _requests_blocks(config: RunConfig) -> bool:
    return bool(config.lora_rank) or (config.freeze or "").startswith(_BLOCK_PREFIX)


def _requires_resnet(config: RunConfig) -> bool:
    """Returns whether a setting refers to a ResNet's stages, batch norm, feature width or input."""
    has_layers = config.cut_after or (config.freeze not in (None, BACKBONE) and not _requests_blocks(config))
    has_input = config.mean or config.std or any(side % _DINOV2_PATCH_SIZE for side in config.image_size or ())
    adapt = config.adapt
    # On frozen DINOv2 features, DANN and CDAN lose accuracy.
    has_method = adapt.method == "batchnorm" or adapt.classifier_rows or adapt.adversary != "none"
    return bool(has_layers or has_input or has_method)


def _has_training_settings(config: RunConfig) -> bool:
    """Returns whether `config` sets a field that only gradient descent uses."""
    has_optimizer = (config.optimizer, config.schedule) != (OptimizerConfig(), SchedulerConfig())
    values = (config.epochs, config.steps, config.lr, config.layer_decay, config.augment, config.adapt.average)
    return has_optimizer or config.keep == "best" or any(value is not None for value in values)


def _is_grayscale(table: CheckedTable) -> bool:
    assert not isinstance(table.inputs, np.ndarray)
    rows = np.argsort(table.digests)[:_COLOR_SAMPLE_ROWS].tolist()
    return not any(np.ptp(table.inputs.read_pixels(row), axis=2).any() for row in rows)
