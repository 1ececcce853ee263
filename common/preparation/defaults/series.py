"""The config values that are derived from series data."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from common.config.loading import merge_configs
from common.config.optimizer import OptimizerConfig
from common.config.run import RunConfig
from common.config.scheduler import SchedulerConfig
from common.data.splits import TARGET, TRAIN, Split
from common.data.table import CheckedTable
from common.graph.graph import BACKBONE
from common.model.model import Model
from common.networks.rocket import ROCKET_ARCHITECTURES
from common.preparation.defaults.foundation import has_closed_form_start
from common.preparation.defaults.general import DEFAULT_MODELS, resolve_defaults
from common.training.batches import limit_training_batch_size

# The closed form holds a float64 matrix of min(rows, features)², and `rocket_large` has 28,160 features.
_MAX_LARGE_MODEL_ROWS = 10_000
_LSTM_FIELDS = {"hidden_units", "hidden_layers"}
# The closed form already fits the training rows, so more or larger steps only make it overconfident.
_REFINEMENT_LR, _REFINEMENT_STEPS = 3e-4, 100
# With gradient clipping a small LSTM tolerates a high learning rate, and converges in fewer steps.
_STUDENT_LSTM = {"hidden_units": 32, "lr": 0.02, "head_std": 0.2, "optimizer": {"clip_norm": 1, "beta2": 0.99}}
_STUDENT_LSTM_EPOCHS, _STUDENT_LSTM_STEPS = 30, 600


def select_model_name(config: RunConfig, table: CheckedTable) -> str:
    """Returns `--model`, or the default for the table. Setting an LSTM's size selects the LSTM."""
    if config.model or table.kind != "sequence":
        return config.model or DEFAULT_MODELS[table.kind]
    if config.format == 1 or config.preset == "paper" or _LSTM_FIELDS & config.model_fields_set:
        return "lstm"
    return "rocket_large" if config.preset == "best" and len(table) <= _MAX_LARGE_MODEL_ROWS else "rocket"


def starts_in_closed_form(config: RunConfig) -> bool:
    """Returns whether the heads are first fitted by `fit_closed_form`. `config` must be resolved."""
    return config.model in ROCKET_ARCHITECTURES or has_closed_form_start(config)


def needs_gradient_steps(config: RunConfig) -> bool:
    """Returns False if the closed form is the whole training: the resolved `config` then has no length."""
    return bool(config.epochs or config.steps)


def resolve_rocket_defaults(
    config: RunConfig, model: Model, splits: Mapping[str, Split], *, is_pretrained: bool
) -> RunConfig:
    """Replaces `resolve_defaults` for a random-convolution backbone, which has nothing to train."""
    row_count, adapt = len(splits.get(TRAIN) or splits[TARGET]), config.adapt
    has_reward = any(head.reward for head in model.heads)
    has_optimizer = (config.optimizer, config.schedule) != (OptimizerConfig(), SchedulerConfig())
    is_requested = config.lr or config.lora_rank or needs_gradient_steps(config) or has_optimizer
    if not (is_pretrained or is_requested or has_reward or TARGET in splits or adapt.keep_labels):
        return config
    values: dict[str, Any] = {"freeze": BACKBONE if config.freeze in (None, "none") else config.freeze}
    has_new_layers = adapt.bottleneck or adapt.temperature or adapt.adversary != "none" or adapt.is_open_domain
    if not (is_pretrained or has_new_layers):
        values["lr"] = config.lr or (None if config.optimizer.kind == "sgd" else _REFINEMENT_LR)
        if not needs_gradient_steps(config):
            values["epochs"] = math.ceil(_REFINEMENT_STEPS / math.ceil(row_count / config.batch_size))
        if has_reward and config.warmup_epochs is None:
            values["warmup_epochs"] = 0.0  # the closed form replaces the warm-up
    return resolve_defaults(config.model_copy(update=values), model, is_pretrained=is_pretrained, row_count=row_count)


def resolve_sequence_batch_size(config: RunConfig, model: Model, tables: Sequence[CheckedTable]) -> RunConfig:
    """Reduces the default batch size for long sequences. Training pads each batch to its table's length."""
    if model.input_kind != "sequence" or config.format == 1 or "batch_size" in config.model_fields_set:
        return config
    length = max(np.asarray(table.inputs).shape[1] for table in tables)
    return config.model_copy(update={"batch_size": limit_training_batch_size(config.batch_size, model.graph, length)})


def resolve_student_defaults(config: RunConfig, table: CheckedTable) -> RunConfig:
    """Resolves the values for an LSTM student that trains on `table`. Other students use the general defaults."""
    if select_model_name(config, table) != "lstm":
        return config
    epochs = max(_STUDENT_LSTM_EPOCHS, math.ceil(_STUDENT_LSTM_STEPS / math.ceil(len(table) / config.batch_size)))
    length = {} if config.steps else {"epochs": epochs}
    return RunConfig.model_validate(merge_configs(_STUDENT_LSTM, length, config.model_dump(exclude_unset=True)))
