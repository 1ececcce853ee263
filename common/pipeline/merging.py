"""A `ska` run: the student trains on its teachers' merged probabilities, and is then compared with them."""

from dataclasses import replace

from common.config.run import RunConfig
from common.methods.merging.comparison import format_comparison_table, read_comparison
from common.methods.merging.job import prepare_merge_job
from common.methods.merging.train import train_student
from common.pipeline.run import Run, run_job
from common.training.trainer import ContextGetter


def run_merge(config: RunConfig, get_context: ContextGetter) -> Run:
    """Runs the merge. The summary is the student's recall per class, beside each teacher's."""
    merge = prepare_merge_job(config)
    run = run_job(merge.job, get_context, lambda _, trainer: train_student(merge, trainer))
    return replace(run, summary=format_comparison_table(run.metrics, read_comparison(run.path)))
