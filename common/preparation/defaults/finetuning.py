"""The defaults for pretrained transformers and ConvNeXt. `docs/finetuning.md` gives the reasons.

Their augmentation is the general default, a small shift. A flip, a crop or a colour change could alter a label.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from common.config.run import RunConfig
from common.graph.graph import BACKBONE, Graph
from common.graph.nodes import Layout
from common.graph.stages import get_frozen_node
from common.model.model import Model
from common.training.lora import find_lora_targets
from common.training.precision import has_layer_norm
from common.utils.errors import TercetError


class _LearningRates(NamedTuple):
    """Adam's peak learning rate in the last block or stage, and its factor for each earlier one."""

    lr: float
    layer_decay: float


_TRANSFORMER, _CONVNEXT, _LORA = _LearningRates(5e-5, 0.8), _LearningRates(2e-4, 0.7), _LearningRates(5e-4, 1.0)
_HEAD_LR, _FROZEN_HEAD_LR = 1e-3, 2e-3
_SGD_LR, _SGD_HEAD_LR = 1e-3, 1e-2
_CLIP_NORM = 1.0
_TOTAL_ROWS, _MIN_EPOCHS, _MAX_EPOCHS, _MIN_STEPS, _MAX_EXTENDED_EPOCHS = 50_000, 2, 6, 100, 30


def requests_fine_tuning(config: RunConfig) -> bool:
    """Returns whether `config` sets a field that has no effect on a frozen backbone."""
    return bool(config.lora_rank or config.layer_decay)


def resolve_finetuning_defaults(config: RunConfig, model: Model, *, is_pretrained: bool, row_count: int) -> RunConfig:
    """Resolves the frozen stage, learning rates, clipping and epochs. For other networks, returns `config`."""
    graph = model.graph
    if not (is_pretrained and has_layer_norm(graph)):
        return config
    freeze = config.freeze or ("none" if requests_fine_tuning(config) else BACKBONE)
    if get_frozen_node(graph, freeze) == graph.stages[BACKBONE]:
        values = {"lr": config.lr or (None if config.optimizer.kind == "sgd" else _FROZEN_HEAD_LR)}
    else:
        values = _resolve_training_values(config, graph, row_count)
    return config.model_copy(update={"freeze": freeze, **values})


def _resolve_training_values(config: RunConfig, graph: Graph, row_count: int) -> dict[str, Any]:
    rates = _LORA if config.lora_rank else _TRANSFORMER if Layout.TOKENS in graph.layouts.values() else _CONVNEXT
    optimizer, is_sgd = config.optimizer, config.optimizer.kind == "sgd"
    lr = config.lr or (_SGD_LR if is_sgd else rates.lr)
    head_factor = round(max((_SGD_HEAD_LR if is_sgd else _HEAD_LR) / lr, 1.0), 2)
    clip_norm = optimizer.clip_norm if "clip_norm" in optimizer.model_fields_set else _CLIP_NORM
    optimizer_values = {"new_layer_rate": optimizer.new_layer_rate or head_factor, "clip_norm": clip_norm}
    values: dict[str, Any] = {"lr": lr, "layer_decay": config.layer_decay or rates.layer_decay}
    if not config.steps and not config.epochs:
        epochs = int(np.clip(round(_TOTAL_ROWS / row_count), _MIN_EPOCHS, _MAX_EPOCHS))
        epochs_for_min_steps = math.ceil(_MIN_STEPS / math.ceil(row_count / config.batch_size))
        values["epochs"] = max(epochs, min(epochs_for_min_steps, _MAX_EXTENDED_EPOCHS))
    return values | {"optimizer": optimizer.model_copy(update=optimizer_values)}


def check_lora_targets(config: RunConfig, graph: Graph, *, is_pretrained: bool) -> None:
    """Raises TercetError unless `graph` has pretrained attention or MLP layers after `config.freeze`."""
    if not is_pretrained or not find_lora_targets(graph):
        raise TercetError(
            f"--lora-rank: expected a pretrained transformer or ConvNeXt as --model, got {config.model}. "
            "Omit the flag, or use, for example, --model facebook/dinov2-small."
        )
    frozen_node = get_frozen_node(graph, config.freeze or "none")
    if frozen_node and not find_lora_targets(graph.split_after(frozen_node)):
        raise TercetError(f"--lora-rank: --freeze {config.freeze} leaves no block to adapt. Freeze fewer blocks.")
