"""Compares a default `mlmt` run with complete runs of the stock and tuned loops, each timed from start to exit."""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from benchmarks.baselines.job import load_pretrained_weights
from benchmarks.processes import ProcessResult, run_module
from benchmarks.throughput import Contender, create_baseline, format_comparison, has_bf16, run_interleaved
from common.metrics.classification import compute_mean_accuracy

_LEARNING_RATES = (2e-3, 4e-3, 8e-3)


def run_mlmt(directory: Path, backend: str) -> ProcessResult:
    with tempfile.TemporaryDirectory() as output_directory:
        data_argv = [f"--data-{split}={directory / split}.lst" for split in ("train", "val", "test")]
        result = run_module("recipes.mlmt", *data_argv, "--backend", backend, "--out", output_directory)
        accuracy = compute_mean_accuracy(json.loads(Path(output_directory, "metrics.json").read_bytes())["test"])
        return replace(result, output=json.dumps({"test": accuracy}))


def search_hyperparameters(run_timm: Callable[..., ProcessResult], learning_rates: Sequence[float]) -> list[object]:
    """Returns `--rate` with the best validation accuracy, plus `--crop` if that improves it. Not timed."""

    @cache
    def compute_val_accuracy(*hyperparameter_argv: object) -> float:
        result = run_timm(*hyperparameter_argv)
        print("timm", *hyperparameter_argv, result.metrics, f"{result.seconds:.0f} s", file=sys.stderr)
        return result.metrics["val"]

    if len(learning_rates) == 1:
        return ["--rate", *learning_rates]
    best_learning_rate = max(learning_rates, key=partial(compute_val_accuracy, "--rate"))
    best_argv: list[object] = ["--rate", best_learning_rate]
    should_crop = compute_val_accuracy(*best_argv, "--crop") > compute_val_accuracy(*best_argv)
    return [*best_argv, *["--crop"] * should_crop]


def benchmark_time_to_accuracy(args: argparse.Namespace) -> Iterator[list[str]]:
    load_pretrained_weights()  # excludes the download from all timings
    argv = ["fit", args.labelled, "--size", args.size, "--epochs", args.epochs, "--batch", 64]
    run_timm = partial(
        run_module, "benchmarks.baselines.timm_recipe", *argv, "--tuned", *["--bf16"] * has_bf16("torch")
    )
    hyperparameter_argv = search_hyperparameters(run_timm, args.rates or _LEARNING_RATES)
    for backend in args.backends:
        tuned = create_baseline(backend, *argv, *hyperparameter_argv, tuned=True, bf16=has_bf16(backend))
        contenders: dict[str, Contender] = {"ours": partial(run_mlmt, args.labelled, backend)}
        contenders |= {"tuned": partial(run_timm, *hyperparameter_argv) if backend == "torch" else tuned}
        results = run_interleaved(contenders, args.repeats)
        if not args.no_stock:  # run once: it is the slowest, and no speed target depends on it
            results["stock"] = [create_baseline(backend, *argv, *hyperparameter_argv)()]
        cells = format_comparison({name: [result.seconds for result in runs] for name, runs in results.items()}, " s")
        for index, name in enumerate(("ours", "stock", "tuned")):
            if name in results:
                cells[index] += f", {statistics.median(result.metrics['test'] for result in results[name]):.2%}"
        peak_memory = f"{results['ours'][0].peak_megabytes:,.0f} MB"
        yield [f"Fine-tune on {args.labelled.name}", backend, *cells, peak_memory, ""]
