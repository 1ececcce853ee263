"""Compares the student's per-class recall with each teacher's and with the teachers' average."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from common.data.splits import TARGET, Split
from common.methods.merging.combine import average_teachers
from common.methods.merging.datasets import EVAL_SPLITS
from common.methods.merging.job import MergeJob
from common.metrics.classification import Metrics
from common.metrics.tables import format_percent
from common.model.run_files import TEACHERS_FILE
from common.preparation.datasets import read_labelled_target
from common.training.trainer import Trainer
from common.utils.arrays import Array
from common.utils.console import format_table


def compare_teachers(merge: MergeJob, trainer: Trainer, targets: Array) -> dict[str, Any]:
    """Returns the contents of `teachers.json`, with the teachers' metrics on every split that scores the student."""
    job, classes = merge.job, merge.head.classes
    splits = {name: split for name, split in job.splits.items() if name in EVAL_SPLITS}
    if TARGET in job.splits and (target := read_labelled_target(job, job.model)):
        splits[TARGET] = target
    labelled_splits = {name: split for name, split in splits.items() if (split.labels[merge.head.name] >= 0).any()}
    return {
        "teachers": [{"path": str(teacher.path), "classes": teacher.classes} for teacher in merge.teachers],
        "labelled": int(np.count_nonzero(merge.labels >= 0)),
        "targets": dict(zip(classes, np.bincount(targets.argmax(axis=1), None, len(classes)).tolist(), strict=True)),
        "scores": {name: _evaluate_teachers(merge, trainer, split) for name, split in labelled_splits.items()},
    }


def read_comparison(run_directory: Path) -> dict[str, Any]:
    return json.loads((run_directory / TEACHERS_FILE).read_bytes())


def _evaluate_teachers(merge: MergeJob, trainer: Trainer, split: Split) -> dict[str, Any]:
    classes, labels = merge.head.classes, split.labels[merge.head.name]
    probabilities = merge.compute_teacher_probabilities(split.table, trainer)[labels >= 0, :, : len(classes)]
    baselines = {f"teacher {k + 1}": probabilities[:, k] for k in range(len(merge.teachers))}
    baselines["average"] = average_teachers(probabilities)
    labels = labels[labels >= 0]
    return {name: _compute_metrics(p, labels, classes) for name, p in baselines.items() if not np.isnan(p).any()}


def _compute_metrics(probabilities: Array, labels: Array, classes: tuple[str, ...]) -> dict[str, Any]:
    correct = (probabilities.argmax(axis=1) == labels) & probabilities.any(axis=1)
    recall = {name: float(correct[labels == c].mean()) for c, name in enumerate(classes) if (labels == c).any()}
    return {"accuracy": float(correct.mean()), "recall": recall}


def format_comparison_table(metrics: Mapping[str, Metrics], comparison: dict[str, Any]) -> str:
    """Formats one table per scored split or, without any, the number of training rows per target class."""
    teacher_classes = {f"teacher {k}": teacher["classes"] for k, teacher in enumerate(comparison["teachers"], 1)}
    parts = []
    for split, baselines in comparison["scores"].items():
        (student,) = metrics[split].values()
        rows = []
        for name, class_metrics in student["classes"].items():
            recalls = [class_metrics["recall"]]
            for baseline, scores in baselines.items():
                recalls.append(scores["recall"].get(name) if name in teacher_classes.get(baseline, [name]) else None)
            rows.append([name, f"{class_metrics['count']:,}", *map(format_percent, recalls)])
        accuracies = [student["accuracy"], *(scores["accuracy"] for scores in baselines.values())]
        rows.append(["all", f"{student['count']:,}", *map(format_percent, accuracies)])
        parts.append(format_table([f"{split} class", "rows", "student", *baselines], rows))
    counts = [[name, f"{count:,}"] for name, count in comparison["targets"].items()]
    return "\n\n".join(parts) or format_table(["class", "training rows"], counts)
