"""Times every command from start to exit, on a small and a large generated input."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import backends
from benchmarks.generated import write_synthetic_dataset
from benchmarks.processes import run_module
from common.utils.arrays import create_rng
from common.utils.console import format_table

_Case = tuple[str, list[object]]


def iter_sample_commands(directory: Path, backend: str) -> Iterator[_Case]:
    for recipe in ("slst", "slmt", "mlst", "mlmt", "bnm", "gamblers", "ska"):
        yield f"{recipe}, built-in sample", [recipe, "--backend", backend, "--out", directory / f"{recipe}-{backend}"]


def iter_image_commands(directory: Path, backend: str) -> Iterator[_Case]:
    model_argv = ["--model", directory / f"photos-{backend}"]
    for row_count in (300, 30_000):
        data_directory = directory / f"photos{row_count}"
        if not data_directory.exists():
            write_synthetic_dataset(data_directory, row_count, 32, 32)
        network_argv = ["--model", "convnet", "--backend", backend, "--epochs", 1]
        output_directory = model_argv[1] if row_count == 300 else directory / f"large-{backend}"
        yield (
            f"mlmt, one epoch, {row_count:,} JPEGs",
            ["mlmt", "--data-train", data_directory / "train.lst", *network_argv, "--out", output_directory],
        )
        yield f"check, {row_count:,} JPEGs", ["check", "--data", data_directory / "train.lst"]
        inference_argv = [*model_argv, "--data", data_directory / "train.lst", "--backend", backend]
        yield f"predict, {row_count:,} JPEGs", ["predict", *inference_argv, "--out", directory / "out.csv"]
        yield f"evaluate, {row_count:,} JPEGs", ["evaluate", *inference_argv]
    yield "verify, 300 JPEGs", ["verify", *model_argv, "--data", directory / "photos300/train.lst"]
    yield "convert", ["convert", *model_argv, "--format", "onnx", "--out", directory / f"{backend}.onnx"]


def iter_embedding_commands(directory: Path, backend: str) -> Iterator[_Case]:
    rng, model_directory = create_rng(0, "embeddings"), directory / f"embeddings-{backend}"
    for row_count in (2000, 100_000, 1_000_000):
        labels, data_path = rng.integers(0, 10, row_count), directory / f"{row_count}.npz"
        np.savez(
            data_path, x=3 * np.eye(10, 16, dtype="f")[labels] + rng.standard_normal((row_count, 16), "f"), y=labels
        )
        if not model_directory.exists():
            argv = ["gamblers", "--data-train", data_path, "--backend", backend, "--out", model_directory]
            yield f"gamblers, {row_count:,} vectors", argv
            continue
        inference_argv = ["--model", model_directory, "--data", data_path, "--backend", backend]
        yield f"evaluate, {row_count:,} vectors", ["evaluate", *inference_argv]
        yield f"certify, {row_count:,} vectors", ["certify", *inference_argv, "--risk", 0.02]
        yield f"predict, {row_count:,} vectors", ["predict", *inference_argv, "--out", directory / "out.csv"]


def main() -> None:
    parts = {"samples": iter_sample_commands, "photos": iter_image_commands, "embeddings": iter_embedding_commands}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts), help="default: all")
    parser.add_argument("--backends", nargs="+", default=backends.list_installed(), choices=backends.NAMES)
    args, cells = parser.parse_args(), {"--help": [f"{run_module('recipes.mlmt', '--help').seconds:.1f} s"]}
    with tempfile.TemporaryDirectory() as temporary_directory:
        for part in args.parts or parts:
            for backend in args.backends:
                for name, argv in parts[part](Path(temporary_directory), backend):
                    result = run_module("recipes", *argv)
                    cells.setdefault(name, []).append(f"{result.seconds:.1f} s, {result.peak_megabytes:,.0f} MB")
    print(format_table(["command", *args.backends], [[name, *row] for name, row in cells.items()]))


if __name__ == "__main__":
    main()
