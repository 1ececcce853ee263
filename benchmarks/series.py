"""Measures the series models beside aeon's MiniRocket and MultiRocket-Hydra, and merging with them.

Run `python -m benchmarks.series DIRECTORY... --peer-python AEON_PYTHON [--syn SKA_DIRECTORY]`. Each directory is one
dataset, NAME, with the files `NAME_TRAIN` and `NAME_TEST` (.ts or .tsv), or with `pendigits.tra`, which is halved.
The peer's environment needs aeon and PyTorch. Times are wall-clock seconds, with CPU seconds in brackets.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.merging import get_original_config
from common.data.read import read_table
from common.preparation.rocket_backbone import build_rocket_backbone
from common.training.closed_form import fit_closed_form
from common.utils.arrays import Array
from common.utils.console import format_table, log
from recipes import RunConfig, load, train
from recipes._cli.process import configure_process

_PEER_SCRIPT = Path(__file__).parent / "baselines" / "aeon_classifier.py"
_PEERS = {"MiniRocket": "MiniRocketClassifier", "MultiRocket-Hydra": "MultiRocketHydraClassifier"}
_PEN_DIGITS = "pendigits.tra"
_BIN_COUNT, _MIN_MERGE_CLASSES = 10, 4


def convert_dataset(source: Path, directory: Path) -> Path:
    """Writes `train.npz` and `test.npz`, padded with NaN to one length, so that all contenders read the same files."""
    if (source / _PEN_DIGITS).exists():  # eight (x, y) points, then the class
        rows = np.loadtxt(source / _PEN_DIGITS, np.float32, delimiter=",")
        splits = [(half[:, :-1].reshape(-1, 8, 2), half[:, -1].astype(int).astype(str)) for half in np.split(rows, 2)]
    else:
        tables = [read_table(min(source.glob(f"{source.name}_{split}.ts*"))) for split in ("TRAIN", "TEST")]
        splits = [(np.asarray(t.inputs), np.array(t.columns[0].values)[t.columns[0].codes]) for t in tables]
    length = max(x.shape[1] for x, _ in splits)
    directory.mkdir()
    for name, (x, y) in zip(("train", "test"), splits, strict=True):
        padded = np.pad(x, ((0, 0), (0, length - x.shape[1]), (0, 0)), constant_values=np.nan)
        np.savez(directory / f"{name}.npz", x=padded, y=y)
    return directory


def compute_calibration_error(confidence: Array, is_correct: Array) -> float:
    """Returns the expected calibration error over bins of equal width."""
    bins = np.minimum(confidence * _BIN_COUNT, _BIN_COUNT - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidence - is_correct)).sum() / len(bins))


def train_run(directory: Path, args: argparse.Namespace, **values: Any) -> Any:
    files = {"data_train": directory / "train.npz", "data_test": directory / "test.npz"}
    defaults = {"recipe": "slst", "backend": args.backend, "out": tempfile.mkdtemp(dir=directory), **files}
    return train(RunConfig(**(defaults | values)))


def measure_tercet(directory: Path, args: argparse.Namespace, preset: str) -> dict[str, Any]:
    """The fit is the sampling of the constants, the transform and the ridge regression."""
    times = {"fit": 0.0, "fit_cpu": 0.0}

    def add_timer(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start, start_cpu = time.perf_counter(), time.process_time()
            result = function(*arguments)
            times["fit"] += time.perf_counter() - start
            times["fit_cpu"] += time.process_time() - start_cpu
            return result

        return call

    with (
        mock.patch("common.preparation.prepare.build_rocket_backbone", add_timer(build_rocket_backbone)),
        mock.patch("common.pipeline.run.fit_closed_form", add_timer(fit_closed_form)),
    ):
        run = train_run(directory, args, preset=preset)
    with np.load(directory / "test.npz") as test:
        (prediction,) = load(run.path, args.backend).predict(test["x"]).values()
        return {"correct": np.array(prediction.labels) == test["y"], "confidence": prediction.confidence, **times}


def run_timed(*command: object) -> tuple[str, str]:
    """Returns the command's output, and its formatted times."""
    start, before = time.perf_counter(), os.times()
    output = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True).stdout
    cpu_seconds = sum(os.times()[2:4]) - sum(before[2:4])
    return output, f"{time.perf_counter() - start:.1f} ({cpu_seconds:.1f})"


def benchmark_accuracy(directories: Sequence[Path], args: argparse.Namespace) -> Iterator[list[str]]:
    train_run(directories[0], args)  # loads the framework, as the peer's warm-up compiles
    results = {preset: [measure_tercet(path, args, preset) for path in directories] for preset in ("default", "best")}
    for name in args.peers:
        output, _ = run_timed(args.peer_python, _PEER_SCRIPT, _PEERS[name], "warm", *directories)
        results[name] = [json.loads(line) for line in output.splitlines()]
    yield ["data", *(f"{name}: {column}" for name in results for column in ("accuracy", "ECE", "fit"))]
    scores = np.array([[_score_result(result) for result in column] for column in results.values()]).swapaxes(0, 1)
    for name, row in zip([*(path.name for path in directories), "mean"], [*scores, scores.mean(axis=0)], strict=True):
        cells = [(f"{accuracy:.1f}", f"{error:.1f}", f"{wall:.2f} ({cpu:.2f})") for accuracy, error, wall, cpu in row]
        yield [name, *(cell for group in cells for cell in group)]


def _score_result(result: dict[str, Any]) -> list[float]:
    confidence, is_correct = np.array(result["confidence"]), np.array(result["correct"])
    error = compute_calibration_error(confidence, is_correct)
    return [100 * is_correct.mean(), 100 * error, result["fit"], result["fit_cpu"]]


def benchmark_commands(directories: Sequence[Path], args: argparse.Namespace) -> Iterator[list[str]]:
    yield ["data", "default", "best", *args.peers]
    for path in directories:
        command = [sys.executable, "-m", "recipes", "slst", "--backend", args.backend]
        command += ["--data-train", path / "train.npz", "--data-test", path / "test.npz"]
        times = [run_timed(*command, "--preset", name, "--out", path / name)[1] for name in ("default", "best")]
        times += [run_timed(args.peer_python, _PEER_SCRIPT, _PEERS[name], "cold", path)[1] for name in args.peers]
        yield [path.name, *times]


def benchmark_merging(directories: Sequence[Path], args: argparse.Namespace) -> Iterator[list[str]]:
    """The teachers share a third of the classes, at least two. The student sees the training rows without labels."""
    yield ["data", "shared classes", "student", "all labels"]
    for path in directories:
        with np.load(path / "train.npz") as arrays:
            classes = np.unique(arrays["y"]).tolist()
            np.savez(path / "unlabelled.npz", x=arrays["x"])
        if len(classes) >= _MIN_MERGE_CLASSES:
            shared_count = max(len(classes) // 3, 2)
            stop = (len(classes) + shared_count + 1) // 2
            subsets = classes[:stop], classes[stop - shared_count :]
            teachers = [train_run(path, args, classes=subset, seed=seed).path for seed, subset in enumerate(subsets, 1)]
            values = {"recipe": "ska", "merge": {"teachers": teachers}, "data_train": path / "unlabelled.npz"}
            runs = train_run(path, args, **values), train_run(path, args)
            yield [path.name, f"{shared_count} of {len(classes)}", *(f"{_get_accuracy(run):.1f}" for run in runs)]
    if args.syn:
        values = {**get_original_config(args.syn.parent), "recipe": "ska", "data_train": None, "data_test": None}
        runs_by_seed = [train_run(directories[0], args, **values, seed=seed) for seed in range(5)]
        yield ["SYN, the original's teachers", "2 of 6", f"{np.mean(list(map(_get_accuracy, runs_by_seed))):.1f}", ""]


def _get_accuracy(run: Any) -> float:
    return 100 * next(iter(run.metrics["test"].values()))["accuracy"]


def main() -> None:
    parts = {"accuracy": benchmark_accuracy, "commands": benchmark_commands, "merging": benchmark_merging}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--peer-python", type=Path, help="the Python of an environment with aeon")
    parser.add_argument("--peers", nargs="+", default=list(_PEERS), choices=list(_PEERS))
    parser.add_argument("--syn", type=Path, help="the directory `ska`, with the original's SYN files and teachers")
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=list(parts))
    parser.add_argument("--backend", default="torch")
    args = parser.parse_args()
    args.peers = args.peers if args.peer_python else []
    configure_process()
    log.setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as root:
        directories = [convert_dataset(source, Path(root, source.name)) for source in args.directories]
        for name in args.parts:
            header, *rows = parts[name](directories, args)
            print(f"{name}\n{format_table(header, rows)}", end="\n\n", flush=True)


if __name__ == "__main__":
    main()
