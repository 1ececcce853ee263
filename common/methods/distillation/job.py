"""Validates and prepares a distillation run, before any framework is loaded."""

from dataclasses import dataclass, replace

import numpy as np
from pydantic_core import to_json

from common.config.adaptation import AdaptationConfig
from common.config.run import RunConfig
from common.data.splits import TEST, TRAIN, VAL
from common.methods.distillation.datasets import create_student_splits
from common.methods.distillation.teacher import check_teacher_inputs, load_teacher
from common.metrics.confidence import check_score_name
from common.model.fingerprints import compute_model_fingerprint
from common.model.model import Model
from common.preparation.datasets import read_tables
from common.preparation.defaults.general import resolve_model_defaults
from common.preparation.defaults.series import resolve_student_defaults
from common.preparation.heads import assign_head_nodes
from common.preparation.job import Job
from common.preparation.prepare import create_job
from common.utils.arrays import compute_sha256
from common.utils.console import log
from common.utils.errors import TercetError


@dataclass(frozen=True)
class DistillationJob:
    """The student's training job, and the teacher. Their heads have the same names, classes and order."""

    job: Job
    teacher: Model


def prepare_distillation_job(config: RunConfig) -> DistillationJob:
    """Loads the teacher, reads the data and builds the student.

    Raises:
        TercetError: The options conflict with `teacher`, or the data does not fit the teacher.
    """
    teacher = load_teacher(config)
    _validate_config(config, teacher)
    tables = read_tables(config)  # without a holdout, because `teacher` is set
    check_teacher_inputs(teacher, tables.values())
    splits = create_student_splits(config, tables, teacher)
    config = resolve_model_defaults(config, {TRAIN: splits[TRAIN].table})
    config = resolve_student_defaults(config, splits[TRAIN].table)
    job = create_job(config, splits, assign_head_nodes(teacher.heads), teacher.columns)
    description = compute_model_fingerprint(teacher, config.format, include_weights=True)
    fingerprint = compute_sha256(description + to_json(teacher.image).decode(), [teacher.seen_digests])
    _log_summary(job, teacher)
    return DistillationJob(replace(job, extra_fingerprints={"teacher": fingerprint}), teacher)


def _validate_config(config: RunConfig, teacher: Model) -> None:
    if not (config.data_train or config.data_target or config.data_target_labelled):
        raise TercetError("--teacher needs rows for the student to train on. Give --data-train or --data-target.")
    head_fields = {name: getattr(config, name) for name in ("heads", "classes", "columns", "reward")}
    head_fields |= {"threshold": config.threshold is not None, "rewards": config.abstain.rewards}
    if name := next((name for name, value in head_fields.items() if value), None):
        raise TercetError(f"--{name}: the student has the heads of --teacher. Omit the flag.")
    if config.adapt != AdaptationConfig():
        raise TercetError("--teacher does not combine with --adapt options. Adapt the teacher, then distil that run.")
    if config.recipe == "ska":
        raise TercetError("--teacher distils one run: use it with mlmt. To merge several, give ska --teachers.")
    if config.abstain.dataset:
        raise TercetError("--teacher does not combine with --dataset. Give the files as --data-train and --data-test.")
    if any(head.reward for head in teacher.heads):
        check_score_name(teacher.heads, config.abstain.score)
    elif config.recipe == "gamblers":
        raise TercetError(f"--teacher {config.teacher} cannot abstain, so neither can its student. Use mlmt.")


def _log_summary(job: Job, teacher: Model) -> None:
    train = job.splits[TRAIN]
    labelled_count = np.any([labels >= 0 for labels in train.labels.values()], axis=0).sum()
    counts = "".join(f", {len(job.splits[name]):,} {name}" for name in (VAL, TEST) if name in job.splits)
    log.info(f"Rows: {len(train):,} train ({labelled_count:,} with a label){counts}.")
    log.info(f"Teacher: {job.config.teacher}. Student: {job.config.model}.")
