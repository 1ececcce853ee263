"""Times the Python API and checkpoint writing, with no process-wide setting changed, for a small and a large model."""

import argparse
import json
import statistics
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np

import backends
import recipes
from benchmarks.generated import write_synthetic_dataset
from benchmarks.processes import run_module
from common.config.run import RunConfig
from common.model.serialization import save_model
from common.preparation.prepare import prepare_job
from common.training.run_directory import RunDirectory
from common.utils.arrays import add_prefix, create_rng
from common.utils.console import format_table

# Per network: the image size in pixels, and the row count of the large `predict` call.
_NETWORKS = {"convnet": (32, 5000), "resnet50": (224, 50)}


def measure_milliseconds(call: Callable[[], object]) -> float:
    """Returns the median duration of three calls, after one warm-up call."""
    call()
    return 1000 * statistics.median(timeit.repeat(call, number=1, repeat=3))


def time_calls(backend: str, network: str, temporary_directory: Path) -> dict[str, float]:
    image_size, row_count = _NETWORKS[network]
    train_list = write_synthetic_dataset(temporary_directory / "photos", 30, image_size, image_size) / "train.lst"
    model = prepare_job(RunConfig(data_train=train_list, model=network)).model
    (model_directory := temporary_directory / "model").mkdir()
    save_model(model, model_directory)
    classifier = recipes.load(model_directory, backend)
    images = create_rng(0, "images").integers(0, 256, (row_count, image_size, image_size, 3), np.uint8)
    optimizer_state, steps = add_prefix("mean", model.weights) | add_prefix("square", model.weights), iter(range(9))
    calls = {
        "load and first prediction": lambda: recipes.load(model_directory, backend).predict(images[:1]),
        "predict 1 image": lambda: classifier.predict(images[:1]),
        f"predict {row_count:,} images": lambda: classifier.predict(images),
        "write a checkpoint": lambda: RunDirectory(temporary_directory).save_checkpoint(
            "train", next(steps), model, optimizer_state
        ),
    }
    return {f"{network}: {name}": measure_milliseconds(call) for name, call in calls.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", default=backends.list_installed(), choices=backends.NAMES)
    parser.add_argument("--network", choices=_NETWORKS, help="time one network on the first backend and print JSON")
    args = parser.parse_args()
    if args.network:
        with tempfile.TemporaryDirectory() as temporary_directory:
            print(json.dumps(time_calls(args.backends[0], args.network, Path(temporary_directory))))
        return
    rows = []
    for network in _NETWORKS:
        columns = [
            run_module("benchmarks.calls", "--backends", name, "--network", network).metrics for name in args.backends
        ]
        rows += [[call, *(f"{column[call]:,.1f}" for column in columns)] for call in columns[0]]
    print(format_table(["milliseconds", *args.backends], rows))


if __name__ == "__main__":
    main()
