"""A run with `--teacher`: the student trains on that run's outputs, and is then compared with it."""

import json
from dataclasses import replace

from common.config.run import RunConfig
from common.methods.distillation.comparison import COMPARISON_FILE, compare_with_teacher, format_comparison
from common.methods.distillation.job import prepare_distillation_job
from common.methods.distillation.train import train_student
from common.model.model import Model
from common.pipeline.run import Run, run_job
from common.preparation.job import Job
from common.training.trainer import ContextGetter, Trainer
from common.utils.files import format_json
from common.utils.outputs import check_replaceable, write_output_text


def run_distillation(config: RunConfig, get_context: ContextGetter) -> Run:
    """Distils `config.teacher`. The summary ends with the student beside the teacher."""
    if config.out and not config.resume:
        check_replaceable(config.out / COMPARISON_FILE, "--out")
    distillation = prepare_distillation_job(config)

    def train(job: Job, trainer: Trainer) -> Model:
        student = train_student(distillation, trainer)
        comparison = compare_with_teacher(distillation, trainer, student)
        write_output_text(trainer.run_directory.path / COMPARISON_FILE, format_json(comparison))
        return student

    run = run_job(distillation.job, get_context, train)
    table = format_comparison(json.loads((run.path / COMPARISON_FILE).read_bytes()))
    has_metrics = any(head["count"] for metrics in run.metrics.values() for head in metrics.values())
    return replace(run, summary=f"{run.summary}\n\n{table}" if has_metrics else table)


def resolve_distillation_config(config: RunConfig) -> RunConfig:
    """Returns `config` with every default resolved."""
    return prepare_distillation_job(config).job.config
