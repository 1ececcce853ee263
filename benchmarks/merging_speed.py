"""Compares complete `ska` runs with the original's 6,500 steps in a plain loop, of which only the steps are timed."""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import backends
from benchmarks.baselines.job import print_metrics_and_exit
from benchmarks.processes import run_module
from benchmarks.throughput import format_comparison, run_interleaved
from common.methods.merging.charts_sample import SERIES_FILE, TEACHERS, get_charts_sample
from recipes.__main__ import dispatch
from recipes._cli.process import configure_process


def benchmark_merging(args: argparse.Namespace) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as temporary_directory:
        series_path, teacher_argv = (
            _get_original_inputs(args.series) if args.series else _generate_inputs(Path(temporary_directory))
        )
        labelled_fraction = 8 / (0.8 * len(series_path.read_text().splitlines()))
        argv_by_name: dict[str, list[object]] = {
            "the original's steps": ["--preset", "paper", "--steps", 6000, "-plabel", labelled_fraction],
            "auto with an LSTM": ["--model", "lstm"],
            "default": [],
        }
        for backend in args.backends:
            run_ours = partial(run_module, "benchmarks.merging_speed", backend, "-data", series_path, *teacher_argv)
            contenders = {name: partial(run_ours, *argv) for name, argv in argv_by_name.items()}
            contenders["loop"] = partial(run_module, "benchmarks.baselines.torch_lstm", series_path)
            results = run_interleaved(contenders, args.repeats)
            seconds = {name: [result.metrics["seconds"] for result in results[name]] for name in contenders}
            for name in argv_by_name:
                cells = format_comparison({"ours": seconds[name], "stock": seconds["loop"]}, " s")
                yield [f"Merge, {name}", backend, *cells, f"{results[name][0].peak_megabytes:,.0f} MB", ""]


def _get_original_inputs(directory: Path) -> tuple[Path, list[object]]:
    teachers = [directory / f"exp1_syn_t{index}.sav" for index in (1, 2)]
    return directory / "syn_test.txt", ["--teachers", *teachers, "-t_class", *"12343456"]


def _generate_inputs(temporary_directory: Path) -> tuple[Path, list[object]]:
    directory = get_charts_sample(temporary_directory)
    return directory / SERIES_FILE, ["--teachers", *(directory / name for name in TEACHERS)]


def _time_run(backend: str, *argv: str) -> None:
    """Times everything after the framework import: reading, teachers, targets, training, scoring, plots and saving."""
    configure_process()
    backends.load(backend)
    with tempfile.TemporaryDirectory() as output_directory:
        start = time.perf_counter()
        if exit_code := dispatch(["ska", *argv, "--backend", backend, "--out", output_directory]):
            sys.exit(exit_code)
        print_metrics_and_exit(seconds=time.perf_counter() - start)


if __name__ == "__main__":
    _time_run(*sys.argv[1:])
