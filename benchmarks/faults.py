"""Kills runs at random times and resumes them, and measures peak memory against the number of images."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import backends
from benchmarks import processes
from common.model.serialization import load_model
from common.utils.console import format_table


def start_training(argv: Sequence[object], cache_directory: Path) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-m", "recipes.slst", *map(str, argv)]
    environment = os.environ | {"TERCET_CACHE": str(cache_directory)}
    return subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def run_training(argv: Sequence[object], cache_directory: Path) -> float:
    """Runs `slst` to completion and returns its duration in seconds. Exits if it fails."""
    start_time = time.monotonic()
    if start_training(argv, cache_directory).wait():
        sys.exit(f"recipes.slst failed with arguments: {' '.join(map(str, argv))}")
    return time.monotonic() - start_time


def measure_kill_recovery(backend: str, train_list: Path, kill_count: int, temporary_directory: Path) -> list[object]:
    """Returns the backend, kill count, run count and the number of runs with an uninterrupted run's weights.

    Kill times are uniform over a run's duration, from start-up and caching to the last write.
    """
    argv = ["--data-train", train_list, "--model", "convnet", "--freeze", "block1", "--steps", 60, "--backend", backend]
    argv += ["--checkpoint-seconds", 0, "--resume", "--out"]
    run_seconds = run_training([*argv, temporary_directory / "uninterrupted"], temporary_directory / "cache")
    expected_weights = load_model(temporary_directory / "uninterrupted").weights
    rng, killed_count, identical_count, run_count = random.Random(0), 0, 0, 0
    while killed_count < kill_count:
        run_directory = temporary_directory / f"run{run_count}"
        cache_directory = temporary_directory / f"cache{run_count}"
        while killed_count < kill_count and not (run_directory / "metrics.json").exists():
            process = start_training([*argv, run_directory], cache_directory)
            try:
                process.wait(rng.uniform(0, run_seconds))
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
                killed_count += 1
        run_training([*argv, run_directory], cache_directory)
        weights = load_model(run_directory).weights
        run_count += 1
        identical_count += all(np.array_equal(weights[name], expected_weights[name]) for name in expected_weights)
    return [backend, killed_count, run_count, identical_count]


def measure_peak_memory(
    backend: str, list_paths: Sequence[Path], row_count: int, temporary_directory: Path
) -> list[object]:
    """Trains one epoch on the first `row_count` images of `list_paths`, which are `.lst` files in one directory."""
    lines = [line for path in list_paths for line in path.read_text().splitlines()][:row_count]
    (temporary_directory / "train.lst").write_text("\n".join(lines))
    argv = ["--data-train", temporary_directory / "train.lst", "--image-root", list_paths[0].parent]
    argv += ["--model", "convnet", "--epochs", 1, "--backend", backend]
    result = processes.run_module("recipes.slst", *argv, "--out", temporary_directory / "run")
    return [backend, f"{len(lines):,}", f"{result.peak_megabytes:.0f} MB"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["kills", "memory"])
    parser.add_argument("lists", type=Path, nargs="+", help="single-label .lst files; kills uses the first")
    parser.add_argument("--backends", nargs="+", default=backends.list_installed())
    parser.add_argument("--kills", type=int, default=20)
    args = parser.parse_args()
    rows = []
    for backend in args.backends:
        for row_count in [0] if args.measure == "kills" else [7_000, 70_000]:
            with tempfile.TemporaryDirectory() as temporary_directory:
                if row_count:
                    rows.append(measure_peak_memory(backend, args.lists, row_count, Path(temporary_directory)))
                else:
                    rows.append(measure_kill_recovery(backend, args.lists[0], args.kills, Path(temporary_directory)))
    columns = ["kills", "runs", "runs with identical weights"] if args.measure == "kills" else ["images", "peak"]
    print(format_table(["backend", *columns], rows))


if __name__ == "__main__":
    main()
