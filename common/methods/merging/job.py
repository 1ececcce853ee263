"""Validates and prepares a merge, before any framework is loaded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from common.config.run import RunConfig
from common.data.checks import find_shared_rows
from common.data.readers.columns import normalize_label
from common.data.splits import SPLIT_DESCRIPTIONS, TRAIN, VAL
from common.data.table import CheckedTable
from common.methods.merging.combine import find_teacher_groups
from common.methods.merging.datasets import EVAL_SPLITS, TRAINING_SPLITS, create_student_splits, read_merge_tables
from common.methods.merging.teachers import Teacher, collect_classes, load_teachers
from common.model.heads import Head, LabelEncoding
from common.model.model import Model
from common.preparation.defaults.series import resolve_student_defaults
from common.preparation.job import Job
from common.preparation.label_columns import select_label_columns
from common.preparation.prepare import create_job
from common.training.trainer import Trainer
from common.utils.arrays import Array
from common.utils.console import log
from common.utils.errors import TercetError


@dataclass(frozen=True)
class MergeJob:
    """A merge that is ready to run.

    Attributes:
        job: The student's training job.
        classes: The student's classes, followed by those that only teachers have.
    """

    job: Job
    teachers: Sequence[Teacher]
    classes: tuple[str, ...]

    @property
    def head(self) -> Head:
        return self.job.model.heads[0]

    @property
    def train_table(self) -> CheckedTable:
        """The student's training rows."""
        return self.job.splits[TRAIN].table

    @property
    def labels(self) -> Array:
        return self.job.splits[TRAIN].labels[self.head.name]

    @property
    def teacher_class_mask(self) -> Array:
        """Boolean teachers × classes: whether each teacher has each class."""
        return np.array([np.isin(self.classes, teacher.classes) for teacher in self.teachers])

    def compute_teacher_probabilities(self, table: CheckedTable, trainer: Trainer) -> Array:
        """Returns rows × teachers × classes, with NaN for a probabilities file that does not cover `table`."""
        class_indices = {name: index for index, name in enumerate(self.classes)}
        probabilities = np.zeros((len(table), len(self.teachers), len(self.classes)))
        for index, teacher in enumerate(self.teachers):
            values = teacher.compute_probabilities(table, trainer)
            columns = [class_indices[name] for name in teacher.classes]
            probabilities[:, index, columns] = np.nan if values is None else values
        return probabilities


def prepare_merge_job(config: RunConfig) -> MergeJob:
    """Reads the data and the teachers, and builds the student.

    Raises:
        TercetError: The options conflict, or the method needs labels and there are none.
    """
    _validate_config(config)
    tables = read_merge_tables(config)
    if config.keep == "best" and VAL not in tables:
        raise TercetError("--keep best needs --data-val: a student is never chosen on its test rows.")
    train_tables = [tables[name] for name in TRAINING_SPLITS if name in tables]
    teachers = load_teachers(config, train_tables, [tables[name] for name in EVAL_SPLITS if name in tables])
    requested = config.classes and tuple(normalize_label(name) for name in config.classes)
    classes = collect_classes(teachers, requested)
    column, columns = _select_label_column(config, tables, teachers)
    encoding = (
        LabelEncoding(config.missing_values, ignore_case=config.label_case != "keep") if config.format > 1 else None
    )
    head = Head(column, "softmax", requested or classes, column, "heads.0", reward=config.reward, encoding=encoding)
    splits = create_student_splits(config, tables, head, columns)

    job = create_job(resolve_student_defaults(config, splits[TRAIN].table), splits, [head], columns)
    for teacher in teachers:  # rows that trained a teacher cannot certify its student
        job = replace(job, model=job.model.add_seen_digests(teacher.seen))
    fingerprints = {f"teacher {index}": teacher.compute_fingerprint() for index, teacher in enumerate(teachers, 1)}
    merge = MergeJob(replace(job, extra_fingerprints=fingerprints), teachers, classes)
    _validate_method(merge)
    _log_summary(merge)
    return merge


def _validate_config(config: RunConfig) -> None:
    if config.heads or config.threshold is not None or len(config.columns or ()) > 1:
        raise TercetError("A student has one head, with its teachers' classes. Leave out --heads and --threshold.")
    if config.merge.targets == "soft" and (config.reward or config.label_smoothing):
        raise TercetError("--reward and --label-smoothing need one class per row. Add --targets hard.")


def _select_label_column(
    config: RunConfig, tables: Mapping[str, CheckedTable], teachers: Sequence[Teacher]
) -> tuple[str, tuple[str, ...]]:
    """Returns the student's label column and all label columns. Among several, the teachers' head name selects."""
    head_names = [teacher.source.heads[0].name for teacher in teachers if isinstance(teacher.source, Model)]
    table = next((table for table in tables.values() if table.columns), None)
    if table is None:
        name = next(iter([*(config.columns or ()), *head_names]), "task1")
        return name, (name,)
    columns = tuple(column.name for column in table.columns)
    if table.has_header and not config.columns and len(set(head_names)) == 1 and head_names[0] in columns:
        return head_names[0], columns
    return select_label_columns(config, table)[0].name, columns


def _validate_method(merge: MergeJob) -> None:
    method, groups = merge.job.config.merge.method, find_teacher_groups(merge.teacher_class_mask)
    has_labels = (merge.labels >= 0).any()
    if method == "tc" and not has_labels:
        raise TercetError("--method tc learns from labelled rows, and there are none. Label a few, or use uhc.")
    if groups.max() == 0:
        return
    first, other = merge.teachers[0], merge.teachers[int(np.argmax(groups != groups[0]))]
    names = " and ".join(f"{teacher.path} ({_format_classes(teacher.classes)})" for teacher in (first, other))
    problem = f"No shared class connects {names}"
    if method == "uhc":
        log.warning(f"{problem}, so uhc cannot weight them. Use --method auto, with a few labelled rows.")
    elif not has_labels:
        raise TercetError(f"{problem}, so weighting them requires labels. Label a few rows of each class.")


def _format_classes(classes: Sequence[str]) -> str:
    return ", ".join(classes[:12]) + ", ..." * (len(classes) > 12)


def _log_summary(merge: MergeJob) -> None:
    labels, splits = merge.labels, merge.job.splits
    for index, teacher in enumerate(merge.teachers, 1):
        log.info(f"Teacher {index}: {teacher.path}, with the classes {_format_classes(teacher.classes)}.")
        for name in splits.keys() & set(EVAL_SPLITS):
            if seen := len(find_shared_rows(splits[name].table, teacher.seen)):
                log.warning(f"It has seen {seen:,} rows of the {SPLIT_DESCRIPTIONS[name]}, which inflates the scores.")
    eval_counts = "".join(f", {len(splits[name]):,} {name}" for name in EVAL_SPLITS if name in splits)
    log.info(f"Rows: {len(labels):,} train ({np.count_nonzero(labels >= 0):,} with a label){eval_counts}.")
    log.info(f"Student: {merge.job.config.model}, with the classes {_format_classes(merge.head.classes)}.")
