"""Source-domain information stored in the run that `--model` names."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from common.data.splits import LABELLED, TRAIN
from common.metrics.margins import MarginReference, load_margin_references
from common.model.run_files import MODEL_DESCRIPTION_FILE
from common.model.serialization import load_run_model
from common.preparation.job import Job


def is_trained_on_source(job: Job) -> bool:
    """Returns whether supervised training can be skipped: there is no source, or `--model` was trained on all of it."""
    if TRAIN not in job.splits:
        return True
    directory = Path(job.config.model or "")
    if LABELLED in job.splits or not np.isin(job.splits[TRAIN].table.digests, job.model.seen_digests).all():
        return False
    if not (job.is_pretrained and (directory / MODEL_DESCRIPTION_FILE).exists()):
        return False
    stored_heads = [replace(head, encoding=None) for head in load_run_model(directory).heads]
    return stored_heads == [replace(head, encoding=None) for head in job.model.heads]


def load_source_references(job: Job) -> dict[str, MarginReference]:
    """Returns the held-out margins of `--model` by head name, or {} if its heads will be retrained."""
    names = [head.name for head in job.model.heads]
    return load_margin_references(Path(job.config.model or ""), names) if is_trained_on_source(job) else {}
