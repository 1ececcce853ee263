"""Measures merging: accuracy with the original's teachers, and accuracy by class overlap.

Run `python -m benchmarks.merging DATA [syn] [overlap]`. DATA holds `ska/` (the original's `syn_train.txt`,
`syn_test.txt` and two teachers) and `timeseries/` (the directories MelbournePedestrian and JapaneseVowels).
"""

import argparse
import csv
import json
import logging
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import backends
from common.config.loading import merge_configs
from common.data.read import read_table
from common.utils.console import format_table, log
from recipes import RunConfig, train
from recipes._cli.process import configure_process

_MELBOURNE = "timeseries/MelbournePedestrian/MelbournePedestrian_{}.tsv"
_VOWELS = "timeseries/JapaneseVowels/JapaneseVowels_{}.ts"
# Per dataset: the teachers' training file, the student's file, and the numbers of classes that the teachers share.
_DATASETS = {
    "SYN": ("ska/syn_train.txt", "ska/syn_test.txt", (0, 2, 4)),
    "MelbournePedestrian": (_MELBOURNE.format("TRAIN"), _MELBOURNE.format("TEST"), (0, 3, 7)),
    "JapaneseVowels": (_VOWELS.format("TRAIN"), _VOWELS.format("TEST"), (0, 3, 6)),
}
_TEACHER_CONFIG = {
    "recipe": "slst",
    "model": "lstm",
    "hidden_units": 32,
    "steps": 1000,
    "lr": 0.01,
    "optimizer": {"clip_norm": 1},
}
# The original implementation's "2 %" labels 8 of 240 rows.
_EIGHT_LABELS = {"merge": {"labelled_share": 0.033}}
_FIVE_LABELS = {"merge": {"label_every_class": False}}
_PAPER = {"preset": "paper"}


def get_method_config(name: str) -> dict[str, Any]:
    return {"merge": {"method": name}}


def get_original_config(data_directory: Path) -> dict[str, Any]:
    teachers = [data_directory / f"ska/exp1_syn_t{index}.sav" for index in (1, 2)]
    series_path = data_directory / "ska/syn_test.txt"
    return {"merge": {"teachers": teachers, "teacher_classes": list("12343456"), "data": series_path}}


def run_merge(config: dict[str, Any]) -> list[float]:
    """Returns three accuracies: the student's on the test split, its training targets', and the teacher average's."""
    with tempfile.TemporaryDirectory() as output_directory:
        run = train(RunConfig(**merge_configs({"recipe": "ska", "model": "lstm", "out": output_directory}, config)))
        teacher_scores = json.loads((run.path / "teachers.json").read_bytes())["scores"]["test"]
        with (run.path / "targets.csv").open(encoding="utf-8") as file:
            targets = {row["item"]: row["task1"] for row in csv.DictReader(file)}
    table = read_table(config["merge"]["data"])
    labels = {
        item: table.columns[0].values[code] for item, code in zip(table.items, table.columns[0].codes, strict=True)
    }
    target_accuracy = statistics.mean(labels[item] == name for item, name in targets.items())
    return [run.metrics["test"]["task1"]["accuracy"], target_accuracy, teacher_scores["average"]["accuracy"]]


def run_merge_per_seed(args: argparse.Namespace, *configs: dict[str, Any]) -> Any:
    """Returns the accuracies of `run_merge` for the merged `configs`, with shape (3, args.seeds)."""
    return np.array([run_merge(merge_configs(*configs, {"seed": seed})) for seed in range(args.seeds)]).T


def benchmark_syn(args: argparse.Namespace) -> Iterator[list[str]]:
    yield ["run", "backend", "student", "lowest", "highest", "targets", "average"]
    first_backend = args.backends[:1]
    cases = [
        ("default", {}, args.backends),
        ("tc", get_method_config("tc"), args.backends),
        ("uhc", get_method_config("uhc"), first_backend),
    ]
    cases += [
        (f"{name}, 5 labels", merge_configs(get_method_config(name), _FIVE_LABELS), first_backend)
        for name in ("auto", "tc")
    ]
    cases += [
        ("tc, 8 labels", merge_configs(get_method_config("tc"), _EIGHT_LABELS), first_backend),
        ("paper", _PAPER, first_backend),
    ]
    for name, config, backend_names in cases:
        for backend in backend_names if name in (args.runs or [name]) else ():
            student, targets, average = run_merge_per_seed(
                args, get_original_config(args.data), config, {"backend": backend}
            )
            accuracies = (student.mean(), student.min(), student.max(), targets.mean(), average.mean())
            yield [name, backend, *(f"{accuracy:.3f}" for accuracy in accuracies)]


def benchmark_overlap(args: argparse.Namespace) -> Iterator[list[str]]:
    yield ["data", "shared classes", "default", "tc", "uhc", "average"]
    backend_config = {"backend": args.backends[0]}
    for name in args.sets:
        teacher_file, student_file, overlaps = _DATASETS[name]
        classes = read_table(args.data / teacher_file).columns[0].values
        for shared_count in overlaps:
            split_index = (len(classes) + shared_count + 1) // 2
            with tempfile.TemporaryDirectory() as directory:
                teachers = [Path(directory, "first"), Path(directory, "second")]
                class_subsets = classes[:split_index], classes[split_index - shared_count :]
                for seed, (output_directory, teacher_classes) in enumerate(zip(teachers, class_subsets, strict=True)):
                    overrides = {
                        "data_train": args.data / teacher_file,
                        "classes": teacher_classes,
                        "out": output_directory,
                        "seed": seed,
                    }
                    train(RunConfig(**merge_configs(_TEACHER_CONFIG, backend_config, overrides)))
                files_config = {"merge": {"teachers": teachers, "data": args.data / student_file}}
                scores = [
                    run_merge_per_seed(args, backend_config, files_config, get_method_config(m)).mean(axis=1)
                    for m in ("auto", "tc", "uhc")
                ]
            accuracies = (*(score[0] for score in scores), scores[0][2])
            yield [name, f"{shared_count} of {len(classes)}", *(f"{accuracy:.3f}" for accuracy in accuracies)]


def main() -> None:
    parts = {"syn": benchmark_syn, "overlap": benchmark_overlap}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    parser.add_argument("--backends", nargs="+", default=list(backends.list_installed()), choices=backends.NAMES)
    parser.add_argument("--sets", nargs="+", default=list(_DATASETS), choices=list(_DATASETS))
    parser.add_argument("--runs", nargs="+", help="only the rows of syn with these names")
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    configure_process()
    log.setLevel(logging.ERROR)
    for name in args.parts or parts:
        header, *rows = parts[name](args)
        print(format_table(header, rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
