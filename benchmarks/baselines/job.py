"""Shared by all contenders: the job arguments, list files, pretrained weights and throughput meter."""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import NoReturn

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file

PRETRAINED_REPOSITORY = "timm/resnet18.a1_in1k"
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# Blocks per stage, and the convolution groups of a bottleneck block (0 for basic blocks).
RESNET_SPECS = {"resnet18": ((2, 2, 2, 2), 0), "resnet50": ((3, 4, 6, 3), 1), "resnext50_32x4d": ((3, 4, 6, 3), 32)}
# Deep Gamblers' VGG-16. Per block: channels, convolutions, and the dropout rate between them.
VGG_BLOCKS = ((64, 2, 0.3), (128, 2, 0.4), (256, 3, 0.4), (512, 3, 0.4), (512, 3, 0.4))

_WARMUP_BATCH_COUNT, _MIN_BATCH_COUNT = 2, 2


class Job(argparse.Namespace):
    """The parsed arguments of a benchmark process.

    Task `fit` fine-tunes pretrained weights for all epochs and reports accuracy. `train`, `predict` and `load` report
    throughput, and exit after at least `seconds` of measurement.
    """

    task: str
    data_directory: Path
    model: str
    image_size: int
    batch_size: int
    epochs: int
    learning_rate: float
    tuned: bool
    bf16: bool
    crop: bool
    seconds: float

    def read_list(self, split: str) -> tuple[list[str], NDArray[np.int64]]:
        """Returns the image paths and the labels, with shape (rows, heads), of `{split}.lst`."""
        rows = [line.split("\t") for line in (self.data_directory / f"{split}.lst").read_text().splitlines()]
        labels = np.array([row[1:-1] for row in rows], float).astype(np.int64)
        return [str(self.data_directory / row[-1]) for row in rows], labels

    def count_classes(self) -> list[int]:
        return (np.max([self.read_list(split)[1].max(axis=0) for split in ("train", "val", "test")], 0) + 1).tolist()

    def compute_accuracy(self, split: str, logits: NDArray[np.float32]) -> float:
        """Returns the mean accuracy over the heads, whose `logits` are concatenated on axis 1."""
        head_logits = np.split(logits, np.cumsum(self.count_classes())[:-1], axis=1)
        return float((np.stack([head.argmax(1) for head in head_logits], 1) == self.read_list(split)[1]).mean())


def parse_job() -> Job:
    parser = argparse.ArgumentParser()
    parser.add_argument("task", choices=["fit", "train", "predict", "load"])
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--size", dest="image_size", type=int, default=96)
    parser.add_argument("--batch", dest="batch_size", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=1000)
    parser.add_argument("--rate", dest="learning_rate", type=float, default=1e-3)
    for switch in ("tuned", "bf16", "crop"):
        parser.add_argument(f"--{switch}", action="store_true")
    parser.add_argument("--seconds", type=float, default=3)
    return parser.parse_known_args(namespace=Job())[0]


def load_pretrained_weights() -> dict[str, NDArray[np.float32]]:
    return load_file(hf_hub_download(PRETRAINED_REPOSITORY, "model.safetensors"))


def print_metrics_and_exit(**metrics: float) -> NoReturn:
    print(json.dumps(metrics))
    sys.exit()


class ThroughputMeter:
    """Counts rows after the warm-up batches. Except in `fit`, prints rows per second and exits after `job.seconds`."""

    def __init__(self, job: Job, queued_batch_count: int = 0) -> None:
        """`queued_batch_count` is the number of batches that are still executing when `update` counts them."""
        self._job = job
        self._batch_count = -_WARMUP_BATCH_COUNT - queued_batch_count
        self._row_count, self._start_time = 0, 0.0

    def update(self, row_count: int) -> None:
        self._batch_count, self._row_count = self._batch_count + 1, self._row_count + row_count
        if self._batch_count <= 0:
            self._row_count, self._start_time = 0, time.perf_counter()
        seconds = time.perf_counter() - self._start_time
        if self._job.task != "fit" and self._batch_count >= _MIN_BATCH_COUNT and seconds >= self._job.seconds:
            print_metrics_and_exit(rate=self._row_count / seconds)
