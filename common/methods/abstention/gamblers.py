"""Builds one job per reward from a `gamblers` config."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeAlias

from common.config.run import RunConfig
from common.data.named_datasets import get_dataset_files
from common.data.splits import TEST, TRAIN, VAL
from common.data.splitting import sample_like_python_shuffle, split_table
from common.data.table import CheckedTable
from common.metrics.confidence import check_score_name
from common.preparation.datasets import read_tables
from common.preparation.defaults.general import DEFAULT_REWARD, get_default_reward, resolve_paper_warmup
from common.preparation.heads import create_heads
from common.preparation.job import Job
from common.utils.console import log
from common.utils.errors import TercetError

JobPreparer: TypeAlias = Callable[[RunConfig, Mapping[str, CheckedTable]], Job]

_PAPER_SPLIT_SEED, _MAX_VAL_FRACTION = 10, 0.4


def get_configured_rewards(config: RunConfig) -> tuple[float, ...]:
    """Returns the values of `--rewards`, else of `--reward`, else an empty tuple."""
    return config.abstain.rewards or ((config.reward,) if config.reward else ())


def read_gamblers_tables(config: RunConfig) -> dict[str, CheckedTable]:
    """Reads the data files or `--dataset`, and splits validation rows off the training or the test table."""
    abstain = config.abstain
    overrides: dict[str, object] = {"reward": DEFAULT_REWARD}  # any reward enables the validation holdout
    if abstain.dataset:
        if config.data_train:
            raise TercetError(f"Expected --dataset or --data-train, got both: {abstain.dataset}, {config.data_train}.")
        files = get_dataset_files(abstain.dataset, abstain.data_dir)
        overrides |= {"data_train": files[TRAIN], "data_test": config.data_test or files[TEST]}
    if abstain.val_from_test:
        overrides["holdout"] = 0
    tables = read_tables(config.model_copy(update=overrides))
    if abstain.val_from_test and TEST in tables and VAL not in tables:
        row_count = len(tables[TEST])
        if val_count := min(abstain.val_from_test, int(_MAX_VAL_FRACTION * row_count)):
            log.info(f"{val_count:,} of the {row_count:,} test rows are moved to the validation split.")
            val_rows = sample_like_python_shuffle(row_count, val_count, _PAPER_SPLIT_SEED)
            test, val = split_table(tables.pop(TEST), val_rows)
            tables |= {VAL: val, TEST: test}
    return tables


def prepare_reward_jobs(config: RunConfig, prepare: JobPreparer) -> tuple[Job, dict[float, Job]]:
    """Returns the root job, which represents the whole run, and the job of each reward.

    Raises:
        TercetError: `--reward` and `--rewards` conflict, or there is no training data.
    """
    if config.reward and config.abstain.rewards not in ((), (config.reward,)):
        raise TercetError("Expected --reward or --rewards, got both.")
    tables = read_gamblers_tables(config)
    if TRAIN not in tables:
        raise TercetError("Expected labelled data to train on. Give --data-train or --dataset.")
    rewards = get_configured_rewards(config) or (get_default_reward(create_heads(config, tables[TRAIN])[0]),)
    jobs = {reward: _prepare_reward_job(config, tables, reward, prepare) for reward in rewards}
    first_job = jobs[rewards[0]]
    if len(jobs) == 1:
        return first_job, jobs
    sweep_fields = {name: getattr(config, name) for name in ("reward", "warmup_epochs", "abstain")}
    return replace(first_job, config=first_job.config.model_copy(update=sweep_fields)), jobs


def _prepare_reward_job(
    config: RunConfig, tables: Mapping[str, CheckedTable], reward: float, prepare: JobPreparer
) -> Job:
    overrides = {"reward": reward, "abstain": config.abstain.model_copy(update={"rewards": ()})}
    job = prepare(config.model_copy(update=overrides), tables)
    check_score_name(job.model.heads, config.abstain.score)
    phase = job.create_supervised_phase()
    epochs = phase.steps / phase.primary_stream.steps_per_epoch
    if config.warmup_epochs and config.warmup_epochs >= epochs:
        log.warning(f"The warm-up lasts all {epochs:g} epochs, so the gambler's loss is never used.")
    return replace(job, config=resolve_paper_warmup(job.config, epochs))
