"""A `gamblers` run: one model per reward, with a shared warm-up."""

import shutil
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from common.config.run import RunConfig
from common.data.splits import TARGET
from common.methods.abstention import reward_sweep
from common.methods.abstention.gamblers import prepare_reward_jobs
from common.model.model import Model
from common.model.run_files import (
    CONFIG_FILE,
    ENVIRONMENT_FILE,
    LOG_FILE,
    METRICS_FILE,
    MODEL_DESCRIPTION_FILE,
    ORIGINAL_COVERAGE_FILE,
    REWARDS_FILE,
    SEEN_FILE,
    SIGNATURES_FILE,
    WEIGHTS_FILE,
)
from common.model.serialization import load_model
from common.pipeline.run import Run, load_finished_run, prepare_run, run_job, train_model
from common.preparation.job import Job
from common.report import regenerate_report
from common.training.run_directory import check_output_directory
from common.training.trainer import ContextGetter, Trainer, open_trainer
from common.utils.console import log
from common.utils.files import write_atomically
from common.utils.outputs import write_output
from common.utils.spreadsheet import write_csv

# The root run has its own, or `save_results` writes them.
_UNCOPIED_FILES = (
    CONFIG_FILE,
    ENVIRONMENT_FILE,
    METRICS_FILE,
    MODEL_DESCRIPTION_FILE,
    WEIGHTS_FILE,
    SEEN_FILE,
    SIGNATURES_FILE,
)


def run_gamblers(config: RunConfig, get_context: ContextGetter) -> Run:
    """Trains one model, or a sweep if `config` has several rewards."""
    root, jobs = prepare_reward_jobs(config, prepare_run)
    return _run_reward_sweep(root, jobs, get_context) if len(jobs) > 1 else _run_single_reward(root, get_context)


def resolve_gamblers_config(config: RunConfig) -> RunConfig:
    """Returns `config` with every default resolved."""
    return prepare_reward_jobs(config, prepare_run)[0].config


def _run_single_reward(job: Job, get_context: ContextGetter, warmup_trainer: Trainer | None = None) -> Run:
    """Trains one reward as a separate run, from the warm-up checkpoint of `warmup_trainer` if that is given."""

    def train(job: Job, trainer: Trainer) -> Model:
        if warmup_trainer:
            reward_sweep.copy_warmup_checkpoint(job, trainer, warmup_trainer)
        return train_model(job, trainer)

    run = run_job(job, get_context, train)
    if not (run.path / ORIGINAL_COVERAGE_FILE).exists():
        reward_sweep.write_original_coverage_csv(run.path, run.metrics)
    return run


def _run_reward_sweep(root: Job, jobs: Mapping[float, Job], get_context: ContextGetter) -> Run:
    """Trains every reward, then copies the run with the lowest validation AUGRC into the root run directory."""

    def get_job(reward: float, root_directory: Path) -> Job:
        out = reward_sweep.get_reward_directory(root_directory, list(jobs), reward)
        return replace(jobs[reward], config=jobs[reward].config.model_copy(update={"out": out}))

    if root.config.out:
        for reward in jobs:
            check_output_directory(get_job(reward, root.config.out).config)
    # With a target split, adaptation builds its own training phase, so the warm-up is not shared.
    warmup_counts = Counter(reward_sweep.get_warmup_steps(job) for job in jobs.values() if TARGET not in job.splits)
    with open_trainer(root.config, get_context, root.compute_fingerprints()) as trainer:
        directory, runs = trainer.run_directory.path, {}
        if run := load_finished_run(directory):
            return run
        for reward, job in jobs.items():
            steps = reward_sweep.get_warmup_steps(job)
            warmup_trainer = trainer if steps and warmup_counts[steps] > 1 else None
            runs[reward] = _run_single_reward(get_job(reward, directory), get_context, warmup_trainer)
        metrics = {reward: run.metrics for reward, run in runs.items()}
        best = min(metrics, key=lambda reward: reward_sweep.get_validation_augrc(metrics[reward]))
        log.info(f"Selected the reward {best:g}. Its model is saved in {directory}.")
        write_csv(directory / REWARDS_FILE, *reward_sweep.tabulate_reward_errors(metrics))
        for path in runs[best].path.iterdir():
            if path.is_file() and path.name not in _UNCOPIED_FILES and not path.name.startswith("."):
                # The root's history is the warm-up's, which has no record because it is appended to.
                write = write_atomically if path.name == LOG_FILE else write_output
                with write(directory / path.name) as temporary_path:
                    shutil.copyfile(path, temporary_path)
        trainer.run_directory.save_results(load_model(runs[best].path), metrics[best])
        regenerate_report(directory)
    return Run(directory, metrics[best], reward_sweep.format_rewards_summary(metrics))
