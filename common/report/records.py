"""Reads the report's inputs from the other files of a run directory. Each file is optional."""

import csv
import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from common.config.loading import read_yaml
from common.data.splits import VAL
from common.metrics.classification import mean_or_none
from common.model import run_files
from common.objectives.term import SOURCE
from common.report.charts import COLORS, Chart, Line, create_epoch_chart
from common.report.data import MAX_CLASSES, MAX_PLOTTED, MAX_TABLE_ROWS, ReportData
from common.training.run_directory import RunDirectory

_MAX_PHASES = 2

_History: TypeAlias = Sequence[Mapping[str, Any]]


def read_run_records(directory: Path, report_data: ReportData) -> dict[str, Any]:
    """Returns template variables. All are None if `directory` has no config file, as it is then not a run."""
    if not (config_path := directory / run_files.CONFIG_FILE).exists():
        return dict.fromkeys(("config", "config_text", "environment", "learning", "decisions", "merge", "rewards"))
    # A closed-form fit has no loss terms, and no curve.
    history = [record for record in RunDirectory(directory).read_history() if record["losses"]]
    decisions = _read_optional_json(directory / run_files.ADAPTATION_FILE)
    is_adapted = any(decision["adapted"] for decision in decisions or ())
    return {
        "config": read_yaml(config_path),
        "config_text": config_path.read_text(encoding="utf-8"),
        "environment": _read_optional_json(directory / run_files.ENVIRONMENT_FILE),
        "learning": list(_plot_learning_curves(history, report_data, append_final=not is_adapted)),
        "decisions": decisions,
        "merge": _read_teacher_comparison(directory, report_data),
        "rewards": _read_rewards_table(directory / run_files.REWARDS_FILE),
    }


def _read_optional_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else None


def _plot_learning_curves(history: _History, report_data: ReportData, *, append_final: bool) -> Iterator[Chart]:
    """Plots the last phases. `append_final` says that the saved model is the last step's, so its accuracy is added."""
    phases: dict[str, list[Mapping[str, Any]]] = defaultdict(list)
    for record in history:
        phases[record["stage"]].append(record)
    for phase, records in list(phases.items())[-_MAX_PHASES:]:
        suffix = f", {phase}" * (len(phases) > 1)
        yield create_epoch_chart(f"Training loss{suffix}", _get_loss_lines(records, set(report_data.nodes)))
        if lines := _get_accuracy_lines(records, report_data, append_final and records[-1] is history[-1]):
            yield create_epoch_chart(f"Validation accuracy{suffix}", lines, as_percent=True)


def _get_loss_lines(records: _History, nodes: Collection[str]) -> list[Line]:
    """Returns a line per loss term, summed over the heads."""
    terms: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(records))
    for index, record in enumerate(records):
        for name, loss in record["losses"].items():
            stream, _, suffix = name.partition("/")
            term = stream if suffix in nodes or not suffix else suffix
            terms["labels" if term == SOURCE else term][index] += loss
    epochs = [record["epoch"] for record in records]
    if len(terms) > MAX_PLOTTED:
        return [Line("total", COLORS[-1], epochs, [record["loss"] for record in records])]
    # Grey (the last colour) comes first, because the other colours identify heads elsewhere on the page.
    return [Line(term, COLORS[n - 1], epochs, losses) for n, (term, losses) in enumerate(terms.items())]


def _get_accuracy_lines(records: _History, report_data: ReportData, append_final: bool) -> list[Line]:
    by_epoch = {record["epoch"]: record["val_accuracy"] for record in records if "val_accuracy" in record}
    if not by_epoch:
        return []
    results, final = report_data.results, {}
    if results and append_final:
        summaries = [results.mean] if results.heads > MAX_PLOTTED else results.listed
        final = {head.name: head.accuracy if results.split == VAL else head.others.get(VAL) for head in summaries}
    if len(heads := list(next(iter(by_epoch.values())))) > MAX_PLOTTED:
        means = {epoch: mean_or_none(accuracies.values()) for epoch, accuracies in by_epoch.items()}
        heads, by_epoch = ["Mean"], {epoch: {"Mean": mean} for epoch, mean in means.items() if mean is not None}
    by_epoch.setdefault(records[-1]["epoch"], final)
    lines = []
    for color, head in zip(COLORS, heads, strict=False):
        if points := {epoch: values[head] for epoch, values in by_epoch.items() if values.get(head) is not None}:
            lines.append(Line(head, color, list(points), list(points.values())))
    return lines


def _read_teacher_comparison(directory: Path, report_data: ReportData) -> dict[str, Any] | None:
    """Returns the teachers' comparison, with per-class recalls. Past `MAX_CLASSES`, keeps the student's lowest."""
    if not (comparison := _read_optional_json(directory / run_files.TEACHERS_FILE)):
        return None
    baselines = comparison["scores"].get(report_data.results.split, {}) if report_data.results else {}
    teacher_classes = {f"teacher {k}": set(teacher["classes"]) for k, teacher in enumerate(comparison["teachers"], 1)}
    rows: list[tuple[str, int, list[Any]]] = []
    if report_data.results and baselines:
        (student,) = _read_optional_json(directory / run_files.METRICS_FILE)[report_data.results.split].values()
        for name, class_metrics in student["classes"].items():
            if class_metrics["count"]:
                recalls = [
                    scores["recall"].get(name) if name in teacher_classes.get(baseline, [name]) else None
                    for baseline, scores in baselines.items()
                ]
                rows.append((name, class_metrics["count"], [class_metrics["recall"], *recalls]))
    shown = sorted(rows, key=lambda row: row[2][0])[:MAX_CLASSES] if len(rows) > MAX_CLASSES else rows
    return comparison | {"baselines": baselines, "rows": shown, "omitted_count": len(rows) - len(shown)}


def _read_rewards_table(path: Path) -> list[list[str]] | None:
    if not path.exists():
        return None
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))[: 1 + MAX_TABLE_ROWS]
