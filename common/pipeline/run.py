"""A training run from top to bottom: prepare, train, apply the methods, score, save, report."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from common.certification.tables import format_run_summary
from common.config.adaptation import AdaptationConfig
from common.config.run import RunConfig
from common.data.splits import LABELLED, TARGET, TEST, TRAIN, VAL, Split
from common.data.table import CheckedTable
from common.methods.abstention.scoring import select_abstention_scores
from common.methods.adaptation.class_names import add_class_names
from common.methods.adaptation.configure import configure_adaptation
from common.methods.adaptation.scoring import (
    add_unadapted_accuracy,
    compute_open_domain_metrics,
    compute_ten_crop_outputs,
)
from common.methods.adaptation.train import train_with_adaptation
from common.metrics.classification import Metrics, compute_metrics
from common.metrics.margins import save_margin_references
from common.model.model import Model
from common.model.run_files import METRICS_FILE
from common.preparation.datasets import read_labelled_target
from common.preparation.defaults.series import needs_gradient_steps, starts_in_closed_form
from common.preparation.job import Job
from common.preparation.prepare import prepare_job
from common.preparation.seen_rows import record_seen_rows
from common.report import write_report
from common.report.majority_baseline import format_majority_warning
from common.report.results import select_main_split
from common.training.closed_form import fit_closed_form
from common.training.trainer import ContextGetter, Trainer, open_trainer
from common.utils.arrays import Arrays
from common.utils.console import log


@dataclass(frozen=True)
class Run:
    """A finished run.

    Attributes:
        path: The run directory, which also serves as the model.
        metrics: By split, head and metric name, as in `metrics.json`.
        summary: The tables that the command prints.
    """

    path: Path
    metrics: Mapping[str, Metrics]
    summary: str


def run_training(config: RunConfig, get_context: ContextGetter) -> Run:
    """Runs any recipe but `gamblers` and `ska`, which prepare their own jobs for `run_job`."""
    return run_job(prepare_run(config), get_context, train_model)


def prepare_run(config: RunConfig, tables: Mapping[str, CheckedTable] | None = None) -> Job:
    """Returns the job with the splits and layers that its methods need. No framework is loaded."""
    job = prepare_job(config, tables)
    uses_adaptation = job.splits.keys() & {TARGET, LABELLED} or config.adapt != AdaptationConfig()
    return configure_adaptation(job) if uses_adaptation else job


def train_model(job: Job, trainer: Trainer) -> Model:
    """Trains on the labels, and adapts to the target split if there is one."""
    if TARGET in job.splits:
        return train_with_adaptation(job, trainer)
    if needs_gradient_steps(job.config):
        return trainer.fit(job.model, job.create_supervised_phase())
    return add_class_names(job, trainer).model


def run_job(job: Job, get_context: ContextGetter, train: Callable[[Job, Trainer], Model]) -> Run:
    """Trains with `train`, then scores, saves and reports. On `--resume`, finished phases return their checkpoints."""
    with open_trainer(job.config, get_context, job.compute_fingerprints()) as trainer:
        directory = trainer.run_directory.path
        if run := load_finished_run(directory):
            return run

        is_student = job.config.merge.teachers or job.config.teacher  # a student fits its own targets
        if starts_in_closed_form(job.config) and not is_student:
            cached_node = job.frozen_node if job.model.image else None
            job = replace(job, model=fit_closed_form(trainer, job.model, job.splits[TRAIN], cached_node))
        model = train(job, trainer)

        splits = _select_scored_splits(job, model)
        outputs = {name: _compute_outputs(job, trainer, model, split.table) for name, split in splits.items()}
        metrics = {name: _score_split(job, model, name, split, outputs[name]) for name, split in splits.items()}
        if TARGET in job.splits:
            add_unadapted_accuracy(job, trainer, splits, metrics)
        if any(head.reward for head in model.heads):
            model = select_abstention_scores(job.config, model, splits, outputs, metrics, directory)

        # Ten-crop margins are not comparable with those of ordinary predictions.
        if (held_out := VAL if VAL in splits else TEST) in splits and not job.config.adapt.ten_crop:
            save_margin_references(model.heads, splits[held_out], outputs[held_out], job.config.seed, directory)
        trainer.run_directory.save_results(record_seen_rows(model, job.config, job.splits), metrics)

        if trainer.context.is_main_process:
            write_report(directory, model, splits, outputs, metrics)
        if (main_split := select_main_split(metrics)) and (text := format_majority_warning(model, metrics[main_split])):
            log.warning(text)
        return Run(directory, metrics, format_run_summary(metrics))


def load_finished_run(directory: Path) -> Run | None:
    """Returns the stored result, or None if the run in `directory` is unfinished."""
    if not (directory / METRICS_FILE).exists():
        return None
    log.info("The run is already finished.")
    metrics = json.loads((directory / METRICS_FILE).read_bytes())
    return Run(directory, metrics, format_run_summary(metrics))


def _select_scored_splits(job: Job, model: Model) -> dict[str, Split]:
    """Returns every labelled split whose labels did not train the model, or else the training split."""
    splits = {name: split for name, split in job.splits.items() if name not in (TRAIN, TARGET, LABELLED)}
    if job.config.data_target and (target := read_labelled_target(job, model)):
        splits[TARGET] = target
    if not splits and TRAIN in job.splits:
        log.warning("There is no other labelled data, so the scores are those of the training rows.")
        splits[TRAIN] = job.splits[TRAIN]
    return splits


def _compute_outputs(job: Job, trainer: Trainer, model: Model, table: CheckedTable) -> Arrays:
    if job.config.adapt.ten_crop:
        return compute_ten_crop_outputs(trainer, model, table)
    return trainer.compute_outputs(model, table, job.frozen_node)


def _score_split(job: Job, model: Model, name: str, split: Split, outputs: Arrays) -> Metrics:
    if job.config.adapt.is_open_domain:
        return compute_open_domain_metrics(job, model, name, split, outputs)
    return compute_metrics(model.heads, outputs, split.labels)
