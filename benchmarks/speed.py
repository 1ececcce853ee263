"""`make bench`: compares Tercet with its baselines, each in a separate process. See docs/speed.md."""

import argparse
import sys
import tempfile
from pathlib import Path

import backends
from benchmarks.generated import write_synthetic_dataset
from benchmarks.merging_speed import benchmark_merging
from benchmarks.throughput import (
    COLUMNS,
    benchmark_loading,
    benchmark_nuclear_norm,
    benchmark_prediction,
    benchmark_training,
)
from benchmarks.time_to_accuracy import benchmark_time_to_accuracy
from common.utils.console import format_table

_PARTS = {
    "time_to_accuracy": benchmark_time_to_accuracy,
    "training": benchmark_training,
    "predicting": benchmark_prediction,
    "loading": benchmark_loading,
    "nuclear_norm": benchmark_nuclear_norm,
    "merging": benchmark_merging,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(_PARTS), help="default: all")
    directory_help = "a directory with train.lst, val.lst and test.lst; default: generated files"
    parser.add_argument("--labelled", type=Path, help=f"for time_to_accuracy: {directory_help}")
    parser.add_argument("--photos", type=Path, help=f"for the throughput parts: {directory_help}")
    parser.add_argument("--series", type=Path, help="for merging: directory with SKA's syn_test.txt and two teachers")
    parser.add_argument("--backends", nargs="+", default=backends.list_installed(), choices=backends.NAMES)
    parser.add_argument("--repeats", type=int, default=3, help="runs per contender; shows their median and range")
    parser.add_argument("--models", nargs="+", help="training: only these networks")
    parser.add_argument("--size", type=int, default=96, help="time_to_accuracy: the baselines' input size")
    parser.add_argument("--epochs", type=int, default=5, help="time_to_accuracy: the baselines' epochs")
    parser.add_argument("--rates", type=float, nargs="+", help="time_to_accuracy: the learning rates to search")
    parser.add_argument("--no-stock", action="store_true", help="time_to_accuracy: skip the stock loops")
    args, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as temporary_directory:
        args.labelled = args.labelled or write_synthetic_dataset(Path(temporary_directory, "stripes"), 1800, 80, 60)
        args.photos = args.photos or write_synthetic_dataset(Path(temporary_directory, "photos"), 1800, 256, 341)
        for name in args.parts or _PARTS:
            for row in _PARTS[name](args):
                print(*row, sep=" | ", file=sys.stderr)
                rows.append(row)
    print(format_table(COLUMNS, rows))


if __name__ == "__main__":
    main()
