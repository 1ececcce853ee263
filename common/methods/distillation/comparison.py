"""Compares the student with its teacher: both accuracies, and the fraction of rows on which they agree."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from common.data.splits import TARGET, TEST, TRAIN, VAL
from common.methods.distillation.job import DistillationJob
from common.methods.distillation.teacher import compute_teacher_outputs
from common.metrics.classification import mean_or_none
from common.metrics.tables import format_percent
from common.model.model import Model
from common.preparation.datasets import read_labelled_target
from common.training.trainer import Trainer
from common.utils.arrays import Array
from common.utils.console import format_table

# Split name -> head name -> `rows`, `student`, `teacher` and `agreement`.
Comparison: TypeAlias = Mapping[str, Mapping[str, Mapping[str, Any]]]

COMPARISON_FILE = "distillation.json"

_COLUMNS = ("student", "teacher", "agreement")


def compare_with_teacher(distillation: DistillationJob, trainer: Trainer, student: Model) -> Comparison:
    """Compares on the splits that score the run, or else on the training rows. Accuracy without labels is None."""
    job, teacher = distillation.job, distillation.teacher
    splits = {name: job.splits[name] for name in (VAL, TEST) if name in job.splits}
    if TARGET in job.splits and (target := read_labelled_target(job, student)):
        splits[TARGET] = target
    comparison: dict[str, dict[str, dict[str, Any]]] = {}
    for name, split in (splits or {TRAIN: job.splits[TRAIN]}).items():
        student_outputs = trainer.compute_outputs(student, split.table, job.frozen_node)
        teacher_outputs = compute_teacher_outputs(teacher, trainer, split.table)
        for head, teacher_head in zip(student.heads, teacher.heads, strict=True):
            student_classes = head.get_softmax_logits(student_outputs).argmax(axis=1)
            teacher_classes = teacher_head.get_softmax_logits(teacher_outputs).argmax(axis=1)
            comparison.setdefault(name, {})[head.name] = {
                "rows": len(split),
                "student": _compute_accuracy(student_classes, split.labels[head.name]),
                "teacher": _compute_accuracy(teacher_classes, split.labels[head.name]),
                "agreement": _compute_accuracy(student_classes, teacher_classes),
            }
    return comparison


def _compute_accuracy(predicted: Array, labels: Array) -> float | None:
    return float((predicted == labels)[labels >= 0].mean()) if (labels >= 0).any() else None


def format_comparison(comparison: Comparison) -> str:
    """Formats one table per split, with a row per head and their mean."""
    tables = []
    for split, heads in comparison.items():
        rows = [[name, f"{h['rows']:,}", *(format_percent(h[key]) for key in _COLUMNS)] for name, h in heads.items()]
        if len(heads) > 1:
            means = (mean_or_none(values[key] for values in heads.values()) for key in _COLUMNS)
            rows.append(["mean", "", *map(format_percent, means)])
        tables.append(format_table([split, "rows", *_COLUMNS], rows))
    return "\n\n".join(tables)
