"""Runs a benchmark job through Tercet's commands, with the baselines' `ThroughputMeter` as the progress bar."""

import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock, patch

import numpy as np

from benchmarks.baselines.job import Job, ThroughputMeter, parse_job
from common.config.images import ResizeConfig
from common.config.run import RunConfig
from common.data.loaders import create_image_loader
from common.data.read import read_table
from common.data.transforms import Preprocessing
from common.model.serialization import save_model
from common.preparation.prepare import prepare_job
from common.runtime.inference import iter_batches
from recipes.__main__ import dispatch
from recipes._cli.process import configure_process


def patch_progress_bar(module: str, meter: ThroughputMeter, rows_per_unit: int = 1) -> Any:
    """Returns a patch of `module.create_progress_bar` that forwards each `update` to `meter`, in rows."""
    bar = MagicMock()
    bar.update = lambda units: meter.update(units * rows_per_unit)
    bar.__enter__.return_value = bar
    return patch(f"{module}.create_progress_bar", return_value=bar)


def train(job: Job, backend: str, temporary_directory: Path) -> None:
    argv = ["mlmt", "--data-train", job.data_directory / "train.lst", "--holdout", 0]
    argv += ["--model", job.model, "--freeze", "none"]
    argv += ["--image-size", job.image_size, "--batch-size", job.batch_size, "--epochs", job.epochs, "--augment.flip"]
    meter = ThroughputMeter(job, queued_batch_count=backend == "mxnet")
    with patch_progress_bar("common.training.loop", meter, job.batch_size):
        dispatch([*map(str, argv), "--backend", backend, "--out", str(temporary_directory / "run")])


def predict(job: Job, backend: str, temporary_directory: Path) -> None:
    image_size = (job.image_size, job.image_size)
    config = RunConfig(data_train=job.data_directory / "val.lst", model=job.model, image_size=image_size, holdout=0)
    save_model(prepare_job(config).model, temporary_directory)
    argv = ["predict", "--model", temporary_directory, "--data", job.data_directory / "test.lst"]
    argv += ["--out", temporary_directory / "out.csv"]
    with patch_progress_bar("common.runtime.inference", ThroughputMeter(job)):
        while not dispatch([*map(str, argv), "--backend", backend, "--precision", "bf16" if job.bf16 else "fp32"]):
            pass


def load_images(job: Job, backend: str, temporary_directory: Path) -> None:
    images = read_table(job.data_directory / "test.lst").inputs
    assert not isinstance(images, np.ndarray)
    loader = create_image_loader(images, Preprocessing(job.image_size, job.image_size, ResizeConfig()))
    with patch_progress_bar("common.runtime.inference", ThroughputMeter(job)):
        while True:
            for _ in iter_batches(loader, np.arange(len(images)), job.batch_size, ""):
                pass


if __name__ == "__main__":
    configure_process()
    job = parse_job()
    run_task = {"train": train, "predict": predict, "load": load_images}[job.task]
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_task(job, sys.argv[-1], Path(temporary_directory))
