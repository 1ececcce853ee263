"""The Teacher Coordinator's trust learner, which predicts from few labels which teachers have an input's class."""

from dataclasses import replace

import numpy as np

from common.config.optimizer import OptimizerConfig
from common.config.scheduler import SchedulerConfig
from common.data.splits import Split
from common.graph.graph import BACKBONE
from common.methods.merging.combine import compute_trust
from common.methods.merging.job import MergeJob
from common.model.head_layers import attach_heads
from common.model.heads import Head
from common.networks.rocket import ROCKET_ARCHITECTURES
from common.objectives.supervised import SupervisedLoss
from common.objectives.term import SOURCE
from common.preparation.backbone import load_backbone
from common.training.phase import DataStream, TrainingPhase
from common.training.trainer import Trainer
from common.utils.arrays import Array

TRUST = "trust"

_MAX_EPOCHS, _MIN_EPOCHS, _TARGET_STEPS = 500, 10, 2000
_OPTIMIZER = OptimizerConfig(kind="adam", weight_decay=0, clip_norm=5)


def fit_trust(merge: MergeJob, trainer: Trainer) -> Array:
    """Returns trust weights, rows × teachers. Uses the student's architecture; a pretrained backbone is frozen."""
    config, trust, count = merge.job.config, merge.job.config.merge.trust, len(merge.teachers)
    overrides = {"hidden_units": trust.hidden_units, "hidden_layers": trust.hidden_layers}
    # Random convolutions have no size to configure, so their students get the paper's trust learner.
    name = "lstm" if config.model in ROCKET_ARCHITECTURES else str(config.model)
    backbone = load_backbone(name, config.model_copy(update=overrides), merge.train_table)
    heads = tuple(Head(f"teacher {k + 1}", "sigmoid", ("0", "1"), "", TRUST, k, 1 / count) for k in range(count))
    model = attach_heads(replace(backbone.model, heads=()), heads, config.seed, config.head_std)
    frozen_node = model.graph.stages[BACKBONE] if backbone.is_pretrained else None

    rows = np.flatnonzero(merge.labels >= 0)
    has_class = merge.teacher_class_mask[:, merge.labels[rows]].astype(np.int32)
    split = Split(merge.train_table.take(rows), {head.name: has_class[head.offset] for head in heads})
    stream = DataStream(split, trust.batch_size)
    epochs = trust.epochs or int(np.clip(_TARGET_STEPS // stream.steps_per_epoch, _MIN_EPOCHS, _MAX_EPOCHS))
    steps, scheduler = epochs * stream.steps_per_epoch, SchedulerConfig(kind="constant")
    terms = (SupervisedLoss(heads),)
    phase = TrainingPhase(TRUST, terms, {SOURCE: stream}, steps, trust.lr, _OPTIMIZER, scheduler, frozen_node)
    return compute_trust(trainer.compute_outputs(trainer.fit(model, phase), merge.train_table, frozen_node)[TRUST])
