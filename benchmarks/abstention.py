"""Measures the results in docs/abstain.md by running the command-line recipes.

Run `python -m benchmarks.abstention DATA PART...`. DATA holds cifar10/ (the official files), cats_vs_dogs/ (train/ and
test/, with one directory per class) and products/ (train.csv, val.csv and test.csv). Runs are saved in --work
and resumed.
"""

import argparse
import csv
import json
from pathlib import Path

import numpy as np

import backends
import recipes
from benchmarks.abstention_simulation import simulate_calibration
from benchmarks.processes import run_module
from common.certification.score_selection import get_score_selection
from common.data.named_datasets import get_dataset_files
from common.data.read import read_table
from common.metrics import certify_threshold, risk_coverage
from common.metrics.confidence import compute_head_score, is_correct
from common.metrics.tables import format_percent
from common.model.labels import encode_labels
from common.utils.arrays import Array, create_rng
from common.utils.console import format_table

_TRIAL_COUNT, _PAPER_ERRORS = 1000, {"100": 0.0612, "90": 0.0219, "80": 0.0066}


def measure_validity(args: argparse.Namespace) -> None:
    """Prints the fraction of calibration sets whose true risk exceeds the target, at 95 % confidence."""
    for row_count, risk in ((200, 0.05), (2000, 0.02), (20_000, 0.05)):
        rows = [
            [result.name, *map(format_percent, (result.violation_rate, result.plain_violation_rate, result.coverage))]
            for result in simulate_calibration(_TRIAL_COUNT, row_count, risk)
        ]
        header = [f"{_TRIAL_COUNT} sets of {row_count} rows, risk {risk}", "certified", "plain", "coverage"]
        print(format_table(header, rows), "\n")


def estimate_original_time(args: argparse.Namespace) -> None:
    """Prints the duration of the original implementation's 300 epochs, extrapolated from a few steps."""
    seconds = run_module("benchmarks.baselines.torch_gamblers").metrics
    print(f"A step takes {seconds['step']:.2f} s, and a test batch {seconds['test batch']:.2f} s.")
    print(f"300 epochs: {seconds['total'] / 3600:.0f} hours. A fiftieth: {seconds['total'] / 3000:.0f} minutes.")


def benchmark_cifar10(args: argparse.Namespace) -> None:
    """Trains the default preset on CIFAR-10. A resumed run reports only the time since it resumed."""
    output_directory = args.work / "cifar10"
    result = run_module(
        "recipes.gamblers", "-d", "cifar10", "--data-dir", args.data / "cifar10", "--out", output_directory, "--resume"
    )
    metrics = json.loads((output_directory / "metrics.json").read_bytes())["test"]["task1"]["abstention"]
    coverage_points = metrics["scores"][metrics["score"]]["at"]
    rows = [
        [key, format_percent(coverage_points[key]["error"]), format_percent(error)]
        for key, error in _PAPER_ERRORS.items()
    ]
    print(result.output, format_table(["coverage", "error", "paper"], rows), sep="\n")
    print(f"{result.seconds / 60:.1f} minutes")


def measure_power(args: argparse.Namespace) -> None:
    """Compares certified coverage with the oracle coverage. Calibration rows are sampled from the test set."""
    scores, correct_mask = _compute_cifar10_scores(args)
    rng, best_coverage = create_rng(0, "power"), risk_coverage(scores, correct_mask).coverage_at(0.02)
    calibration_indices = (rng.integers(len(scores), size=2000) for _ in range(_TRIAL_COUNT))
    accepted_masks = [
        certify_threshold(scores[indices], correct_mask[indices], 0.02).accepts(scores)
        for indices in calibration_indices
    ]
    coverage = float(np.mean(accepted_masks))
    violation_rate = float(np.mean([(mask & ~correct_mask).sum() > 0.02 * mask.sum() for mask in accepted_masks]))
    certified, best, ratio = map(format_percent, (coverage, best_coverage, coverage / best_coverage))
    print(f"Certified coverage {certified}, best {best}, ratio {ratio}.")
    print(f"The risk is exceeded in {format_percent(violation_rate)} of {_TRIAL_COUNT} sets of 2,000 rows.")


def _compute_cifar10_scores(args: argparse.Namespace) -> tuple[Array, Array]:
    classifier = recipes.load(args.model or args.work / "cifar10")
    test_table = read_table(get_dataset_files("cifar10", args.data / "cifar10")["test"])
    (head,) = classifier.model.heads
    outputs = classifier.compute_outputs(test_table)
    labels = encode_labels(test_table, [head], classifier.model.columns)
    score_name = get_score_selection(head, classifier.score_selections).score
    return compute_head_score(head, outputs, score_name), is_correct(head, outputs, labels)


def benchmark_paper_preset(args: argparse.Namespace) -> None:
    """Prints the loss per epoch under `--preset paper`, without warm-up so that all epochs use one loss function."""
    rows = []
    for name, directory, reward in (
        ("cifar10", _write_cifar10_subset(args), 6.3),
        ("catsdogs", args.data / "cats_vs_dogs", 1.8),
    ):
        for backend in args.backends:
            output_directory = args.work / f"paper-{name}-{backend}"
            recipe_argv = ["--preset", "paper", "--epochs", args.epochs, "--rewards", reward, "--pretrain", 0]
            data_argv = ["--dataset", name, "--data-dir", directory, "--backend", backend]
            run_module("recipes.gamblers", *recipe_argv, *data_argv, "--out", output_directory, "--resume")
            history = map(json.loads, (output_directory / "metrics.jsonl").read_text().splitlines())
            rows.append([name, backend, " ".join(f"{record['loss']:.3f}" for record in history)])
    print(format_table(["set", "backend", "loss by epoch"], rows))


def _write_cifar10_subset(args: argparse.Namespace) -> Path:
    (directory := args.work / f"few-cifar10-{args.rows}").mkdir(exist_ok=True)
    for split, file_names in (("train", [f"data_batch_{n}.bin" for n in range(1, 6)]), ("test", ["test_batch.bin"])):
        with np.load(get_dataset_files("cifar10", args.data / "cifar10")[split]) as archive:
            row_count = args.rows if split == "train" else 100
            planes = archive["images"][:row_count].transpose(0, 3, 1, 2).reshape(row_count, -1)
            records = np.column_stack([archive["labels"][:row_count], planes]).astype(np.uint8)
        for file_name, chunk in zip(file_names, np.array_split(records, len(file_names)), strict=True):
            chunk.tofile(directory / file_name)
    return directory


def benchmark_products(args: argparse.Namespace) -> None:
    """Trains five abstaining heads with an unlabelled target, certifies them and prints the error on accepted rows."""
    output_directory = args.work / "products"
    train_path, val_path, test_path = (args.data / f"products/{split}.csv" for split in ("train", "val", "test"))
    data_argv = ["--data-train", train_path, "--data-target", test_path]
    run_module("recipes.mlmt", *data_argv, "--reward", 2.2, "--out", output_directory, "--resume")
    result = run_module(
        "recipes.certify", "--model", output_directory, "--data", val_path, "--risk", 0.05, "--skip-seen"
    )
    print(result.output)
    run_module(
        "recipes.predict", "--model", output_directory, "--data", test_path, "--out", output_directory / "test.csv"
    )
    label_rows, prediction_rows = (
        list(csv.DictReader(path.read_text().splitlines())) for path in (test_path, output_directory / "test.csv")
    )
    rows = []
    for head in list(label_rows[0])[1:]:
        pairs = [
            (row[head], prediction) for row, prediction in zip(label_rows, prediction_rows, strict=True) if row[head]
        ]
        is_error = np.array([label != prediction[head] for label, prediction in pairs])
        is_accepted = np.array([prediction[f"{head}_accepted"] == "1" for _, prediction in pairs])
        accepted_error = is_error[is_accepted].mean() if is_accepted.any() else None
        rows.append(
            [head, format_percent(is_error.mean()), format_percent(is_accepted.mean()), format_percent(accepted_error)]
        )
    print(format_table(["test rows", "error", "accepted", "error on accepted"], rows))


_PARTS = {
    "validity": measure_validity,
    "original": estimate_original_time,
    "cifar": benchmark_cifar10,
    "power": measure_power,
    "paper": benchmark_paper_preset,
    "products": benchmark_products,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="+", choices=_PARTS)
    parser.add_argument("--work", type=Path, default=Path("runs/abstention"))
    parser.add_argument("--model", type=Path, help="power: a CIFAR-10 model; default: the one that cifar trained")
    parser.add_argument("--backends", nargs="+", default=backends.list_installed(), help="paper: backends to run")
    parser.add_argument("--rows", type=int, default=2048, help="paper: number of CIFAR-10 training rows")
    parser.add_argument("--epochs", type=int, default=5, help="paper: number of epochs")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    for name in args.parts:
        print(f"\n{name}: {_PARTS[name].__doc__}\n")
        _PARTS[name](args)


if __name__ == "__main__":
    main()
