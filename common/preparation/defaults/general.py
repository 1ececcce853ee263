"""The defaults that every run shares, and those of the methods. `docs/training.md` gives the reasons.

Fixed defaults are in the schemas of `common.config`, and a recipe may override them.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from common.config.images import AugmentConfig
from common.config.run import RunConfig
from common.data.splits import TARGET, TRAIN
from common.data.table import CheckedTable
from common.graph.graph import BACKBONE
from common.graph.stages import get_frozen_node
from common.model.heads import Head
from common.model.model import Model
from common.networks import ARCHITECTURES
from common.preparation.defaults.finetuning import requests_fine_tuning, resolve_finetuning_defaults
from common.preparation.defaults.foundation import (
    MIN_PHOTO_SIDE,
    get_median_side,
    resolve_foundation_model,
    select_foundation_role,
)

# By input kind or by role. `series.py` selects the model for series.
DEFAULT_MODELS = {
    "image": "timm/resnet18.a1_in1k",
    "vector": "linear",
    "adaptation_resnet": "timm/resnet50.a1_in1k",
    "foundation": "facebook/dinov2-small",
    "foundation_gpu": "facebook/dinov2-base",
    "best": "google/siglip-base-patch16-224",
    "best_tiny": "facebook/dinov2-base",
}
DEFAULT_REWARD = 2.2

# On small images the default model's last block gets at most 4×4 pixels. With enough rows it adds no accuracy.
_MAX_SMALL_SIDE, _SMALL_IMAGE_CUT, _MIN_ROWS_TO_CUT = 128, "layer4.0", 1000
# On such maps the weight update is a third of a step at any batch size, so large datasets use larger batches.
# They also gain more accuracy from a larger input than from another epoch.
_LARGE_DATASET_ROWS, _LARGE_DATASET_BATCH_SIZE, _LARGE_DATASET_SIDE = 20_000, 128, 112

_FROZEN_STAGE = "layer2"
# Fine-tuning runs for two to five epochs, which together hold about this many rows.
_FINE_TUNING_ROWS = 75_000
_FROM_SCRATCH_LR, _HEAD_LR, _SGD_LR = 5e-3, 6e-3, 0.01
# Adam changes a weight by about the learning rate, and the std of pretrained kernels differs tenfold between models.
_LR_PER_KERNEL_STD = 0.02

_ADVERSARY_BOTTLENECK, _DISCRIMINATOR_DIM, _ORIGINAL_DISCRIMINATOR_DIM = 256, 256, 1024
# On a frozen backbone, narrow layers make CDAN's exact outer product cheap. Its random projection is less accurate.
_NARROW_BOTTLENECK, _NARROW_DISCRIMINATOR_DIM = 128, 64
_HIDDEN_KERNEL_STD = 0.045  # the initial std of the bottleneck and the discriminator is 0.03 to 0.06
# Deep Gamblers warms up for 100 of its 300 epochs on CIFAR-10 if the reward is below 6.1, and otherwise not at all.
_PAPER_WARMUP_EPOCHS, _PAPER_WARMUP_MAX_REWARD = 100, 6.1


def resolve_model_defaults(config: RunConfig, tables: Mapping[str, CheckedTable]) -> RunConfig:
    """Resolves the values that are needed before the initial model is loaded."""
    if role := select_foundation_role(config, tables):
        return resolve_foundation_model(config, DEFAULT_MODELS[role], tables[TRAIN])
    are_photos = all(get_median_side(table) >= MIN_PHOTO_SIDE for table in tables.values())
    if config.recipe == "bnm" and are_photos and config.model not in ARCHITECTURES and not config.teacher:
        # A frozen backbone's features are computed once, and adapt well.
        freeze = config.freeze or (None if requests_fine_tuning(config) else BACKBONE)
        name = config.model or DEFAULT_MODELS["adaptation_resnet"]
        return config.model_copy(update={"model": name, "freeze": freeze})
    if TARGET in tables or config.adapt.keep_labels:  # adaptation relies on the whole pretrained network
        return config
    return _resolve_small_image_defaults(config, tables[TRAIN])


def _resolve_small_image_defaults(config: RunConfig, table: CheckedTable) -> RunConfig:
    """Truncates the default backbone, unless `model`, `freeze` or `cut_after` is given."""
    if config.model or config.freeze or config.cut_after or table.kind != "image" or len(table) < _MIN_ROWS_TO_CUT:
        return config
    side = max(config.image_size or [get_default_image_size(table, "resnet18")])
    if side > _MAX_SMALL_SIDE:
        return config
    values: dict[str, Any] = {"cut_after": _SMALL_IMAGE_CUT}
    if len(table) >= _LARGE_DATASET_ROWS:
        values["image_size"] = config.image_size or (max(side, _LARGE_DATASET_SIDE),) * 2
        if "batch_size" not in config.model_fields_set:
            values["batch_size"] = _LARGE_DATASET_BATCH_SIZE
    return config.model_copy(update=values)


def get_default_image_size(table: CheckedTable, architecture: str) -> int:
    """Returns the median longer side in pixels, rounded up and clipped to the range that suits the architecture."""
    side = get_median_side(table)
    minimum, multiple, maximum = (96, 32, 224) if architecture.startswith("res") else (32, 32, 64)
    if architecture == "convnet":
        minimum, multiple = 16, 4
    return int(np.clip(np.ceil(side / multiple) * multiple, minimum, maximum))


def resolve_defaults(config: RunConfig, model: Model, *, is_pretrained: bool, row_count: int) -> RunConfig:
    """Resolves the frozen stage, the augmentation, the learning rates and the number of epochs."""
    config = resolve_finetuning_defaults(config, model, is_pretrained=is_pretrained, row_count=row_count)
    stages = model.graph.stages
    freeze = config.freeze or (_FROZEN_STAGE if is_pretrained and _FROZEN_STAGE in stages else "none")
    values: dict[str, Any] = {"freeze": freeze}
    frozen_node = get_frozen_node(model.graph, freeze)
    if model.image:
        values["image_size"] = (model.image.height, model.image.width)
        values["resize"] = model.image.resize
        values["augment"] = config.augment or AugmentConfig(shift=0 if frozen_node else min(values["image_size"]) // 12)

    is_fine_tuning = is_pretrained and frozen_node != stages[BACKBONE]
    values["lr"] = config.lr or _get_default_learning_rate(config, model, frozen_node, is_fine_tuning=is_fine_tuning)
    if config.optimizer.new_layer_rate is None:
        is_scaled = is_fine_tuning and config.optimizer.kind != "sgd"
        factor = round(float(np.clip(_HEAD_LR / values["lr"], 1, 10)), 2) if is_scaled else 1.0
        values["optimizer"] = config.optimizer.model_copy(update={"new_layer_rate": factor})

    if not config.steps and not config.epochs:
        epochs = int(np.clip(round(_FINE_TUNING_ROWS / row_count), 2, 5)) if is_fine_tuning else 15
        min_steps, steps_per_epoch = 150 if is_fine_tuning else 1000, math.ceil(row_count / config.batch_size)
        values["epochs"] = max(epochs, min(math.ceil(min_steps / steps_per_epoch), 10 * epochs))
    return config.model_copy(update=values)


def _get_default_learning_rate(
    config: RunConfig, model: Model, frozen_node: str | None, *, is_fine_tuning: bool
) -> float:
    if config.optimizer.kind == "sgd":
        return _SGD_LR
    backbone = model.graph.extract_subgraph([model.graph.stages[BACKBONE]])
    specs = (backbone.split_after(frozen_node) if frozen_node else backbone).weights
    kernel_stds = [model.weights[name].std() for name, spec in specs.items() if spec.role == "kernel"]
    if not is_fine_tuning or not kernel_stds:
        return _FROM_SCRATCH_LR
    return float(f"{np.clip(_LR_PER_KERNEL_STD * np.median(kernel_stds), 1e-4, _FROM_SCRATCH_LR):.2g}")


def resolve_adaptation_defaults(config: RunConfig) -> RunConfig:
    """Resolves the values of the `adapt` section that depend on other values."""
    adapt = config.adapt
    if adapt.is_open_domain and adapt.method == "auto":
        adapt = adapt.model_copy(update={"method": "bnm"})
    # With a frozen backbone, the adversary's gradient needs a trainable layer.
    if adapt.adversary != "none" and config.freeze == BACKBONE and not adapt.bottleneck:
        width = _NARROW_BOTTLENECK if _uses_narrow_layers(config) else _ADVERSARY_BOTTLENECK
        adapt = adapt.model_copy(update={"bottleneck": width})
    # VAT's perturbation is below bf16's rounding error.
    precision = "fp32" if adapt.vat and config.precision == "auto" else config.precision
    return config.model_copy(update={"adapt": adapt, "precision": precision})


class AdversaryDefaults(NamedTuple):
    """The size and the learning rate of the domain discriminator.

    Attributes:
        hidden_dim: The width of its hidden layers.
        hidden_lr_factor: Its learning rate and the bottleneck's, as a multiple of the heads'.
    """

    hidden_dim: int
    hidden_lr_factor: float


def uses_original_terms(config: RunConfig) -> bool:
    """Returns whether the adaptation terms are the original trainers', as they also were in format 1."""
    return config.preset == "paper" or config.format == 1


def _uses_narrow_layers(config: RunConfig) -> bool:
    return config.adapt.adversary != "dann" and config.freeze == BACKBONE and not uses_original_terms(config)


def get_adversary_defaults(config: RunConfig) -> AdversaryDefaults:
    if uses_original_terms(config):
        return AdversaryDefaults(_ORIGINAL_DISCRIMINATOR_DIM, hidden_lr_factor=1.0)
    # Adam at the heads' rate would change a hidden kernel by over a tenth of its std in each step.
    lr_factor = 1.0 if config.optimizer.kind == "sgd" else _LR_PER_KERNEL_STD * _HIDDEN_KERNEL_STD / _HEAD_LR
    return AdversaryDefaults(
        _NARROW_DISCRIMINATOR_DIM if _uses_narrow_layers(config) else _DISCRIMINATOR_DIM, lr_factor
    )


def get_default_reward(heads: Sequence[Head]) -> float:
    """Returns `DEFAULT_REWARD`, or less: abstention lowers the loss only if the reward is below the class count."""
    return min(DEFAULT_REWARD, (1 + min(len(head.classes) for head in heads)) / 2)


def resolve_paper_warmup(config: RunConfig, epochs: float) -> RunConfig:
    """Resolves `warmup_epochs` for `gamblers --preset paper` in a run of `epochs` epochs."""
    if config.warmup_epochs is not None or config.preset != "paper":
        return config
    has_warmup = config.abstain.dataset == "cifar10" and (config.reward or 0) < _PAPER_WARMUP_MAX_REWARD
    warmup_epochs = _PAPER_WARMUP_EPOCHS if epochs > _PAPER_WARMUP_EPOCHS else round(epochs / 3, 2)
    return config.model_copy(update={"warmup_epochs": float(warmup_epochs * has_warmup)})
