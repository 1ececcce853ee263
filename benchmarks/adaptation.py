"""Measures the accuracy and run time of adaptation by running the command-line recipes.

Run `python -m benchmarks.adaptation DATA OUT [GROUP ...]`. DATA holds `office31/{amazon,webcam}.txt` (`path label`)
and `digits/{mnist,usps}_{train,test}.lst`. Finished runs in OUT are reused.
"""

import argparse
import contextlib
import hashlib
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from common.interop.timm_weights import load_from_hub
from common.model.run_files import WEIGHTS_FILE
from common.preparation.defaults.general import DEFAULT_MODELS
from common.utils import console
from common.utils.arrays import Array
from recipes.__main__ import dispatch
from recipes._cli.process import configure_process

_DOMAIN_PAIRS = (("amazon", "webcam"), ("webcam", "amazon"))
_CLASS_COUNT = 31
# Office-31 classes that ImageNet also has, mapped to their ImageNet indices. Model-labelled, by class name.
_TO_IMAGENET = {0: 414, 1: 671, 3: 453, 9: 553, 11: 508, 16: 673, 17: 504, 21: 742, 22: 745, 24: 446, 27: 632, 30: 412}
_DIGEST_FILE = "weights.sha256"
_NO_ADAPTATION = ("--method", "none")

Arguments = Sequence[object]


@dataclass(frozen=True)
class Case:
    """A baseline run and an adapted run that share `shared_argv`, compared by `metric_names` on `split`."""

    name: str
    shared_argv: Arguments
    adapted_argv: Arguments = ()
    baseline_argv: Arguments = _NO_ADAPTATION
    split: str = "target"
    metric_names: tuple[str, ...] = ("accuracy",)


class Workspace:
    """A directory of list files and runs for one seed and backend. `model` applies to cases that name none."""

    def __init__(self, data_directory: Path, directory: Path, seed: int, backend: str, model: str | None) -> None:
        self.model = model
        self.data_directory, self.directory, self.seed, self.backend = data_directory, directory, seed, backend
        directory.mkdir(parents=True, exist_ok=True)

    def run_bnm(self, extra_argv: Arguments, *, keep_weights: bool = False) -> Path:
        """Returns the run directory. The weights file is replaced by its SHA-256 digest unless `keep_weights`."""
        argv = [str(argument) for argument in ("bnm", *extra_argv, "--seed", self.seed, "--backend", self.backend)]
        argv += ["--model", self.model] if self.model and "--model" not in argv else []
        output_directory = self.directory / hashlib.sha256(repr(argv).encode()).hexdigest()[:12]
        if not (output_directory / _DIGEST_FILE).exists():
            with contextlib.redirect_stdout(io.StringIO()):
                dispatch([*argv, "--out", str(output_directory), "--resume"])
            digest = hashlib.sha256((output_directory / WEIGHTS_FILE).read_bytes()).hexdigest()
            (output_directory / _DIGEST_FILE).write_text(digest)
            if not keep_weights:
                (output_directory / WEIGHTS_FILE).unlink()
        return output_directory

    def create_rng(self) -> np.random.Generator:
        return np.random.default_rng([31, self.seed])

    def read_labels(self, domain: str) -> Array:
        return np.array([int(line.split()[-1]) for line in self._read_lines(f"office31/{domain}.txt")])

    def write_office(self, domain: str, name: str = "all", mask: Array | None = None) -> Path:
        lines = [f"{self.data_directory}/office31/{line}" for line in self._read_lines(f"office31/{domain}.txt")]
        return self.write_list(f"{domain}-{name}.txt", lines if mask is None else list(np.array(lines)[mask]))

    def write_digits(self, name: str, row_count: int | None = None) -> Path:
        return self.write_list(f"{name}-{row_count}.lst", self._read_lines(f"digits/{name}.lst")[:row_count])

    def _read_lines(self, name: str) -> list[str]:
        return (self.data_directory / name).read_text(encoding="utf-8").splitlines()

    def write_list(self, name: str, lines: list[str]) -> Path:
        (self.directory / name).write_text("\n".join(lines) + "\n", encoding="utf-8")
        return self.directory / name


def _get_domain_argv(source: Path, target: Path) -> list[object]:
    return ["--data-train", source, "--data-target", target]


def iter_office_cases(workspace: Workspace) -> Iterator[Case]:
    for source, target in _DOMAIN_PAIRS:
        argv = _get_domain_argv(workspace.write_office(source), workspace.write_office(target))
        yield Case(f"{source} to {target}", argv)


def iter_best_preset_cases(workspace: Workspace) -> Iterator[Case]:
    for case in iter_office_cases(workspace):
        yield Case(f"{case.name}, best", [*case.shared_argv, "--preset", "best"])


def iter_harm_cases(workspace: Workspace) -> Iterator[Case]:
    for source, target in _DOMAIN_PAIRS:
        labels, rng = workspace.read_labels(target), workspace.create_rng()
        rank = rng.permutation(_CLASS_COUNT)[labels]
        subsets = {"10 classes": rank < 10, "skew": rng.random(len(rank)) < 20 ** (-rank / (_CLASS_COUNT - 1))}
        for name, mask in subsets.items():
            argv = _get_domain_argv(workspace.write_office(source), workspace.write_office(target, name, mask))
            yield Case(f"{source} to {target}, {name}", argv)
        holdout_mask = rng.random(len(workspace.read_labels(source))) < 0.3
        train_list = workspace.write_office(source, "first", ~holdout_mask)
        holdout_list = workspace.write_office(source, "second", holdout_mask)
        yield Case(f"{source}, no shift", _get_domain_argv(train_list, holdout_list))


def iter_loss_term_cases(workspace: Workspace) -> Iterator[Case]:
    argv = _get_domain_argv(workspace.write_office("amazon"), workspace.write_office("webcam"))
    for method in ("BNM", "FBNM", "BFM", "ENT", "MCC"):
        yield Case(f"amazon to webcam, {method}", argv, ("--method", method))


def iter_adversarial_cases(workspace: Workspace) -> Iterator[Case]:
    argv = _get_domain_argv(workspace.write_office("amazon"), workspace.write_office("webcam"))
    # The default backbone depends on the adversary, so the baseline needs the model by name.
    for model, adversary in product(("timm/resnet50.a1_in1k", "facebook/dinov2-small"), ("dann", "cdan", "cdan+e")):
        flags = (*_NO_ADAPTATION, "--adapt.adversary", adversary)
        yield Case(f"amazon to webcam, {Path(model).name}, {adversary}", (*argv, "--model", model), flags)
    yield Case("amazon to webcam, VAT", argv, (*_NO_ADAPTATION, "--adapt.vat", 1))


def iter_few_label_cases(workspace: Workspace) -> Iterator[Case]:
    for source, target in _DOMAIN_PAIRS:
        labels, rng = workspace.read_labels(target), workspace.create_rng()
        indices = [rng.choice(np.flatnonzero(labels == label)) for label in range(_CLASS_COUNT)]
        labelled_mask = np.isin(np.arange(len(labels)), indices)
        unlabelled_list = workspace.write_office(target, "unlabelled", ~labelled_mask)
        argv = _get_domain_argv(workspace.write_office(source), unlabelled_list)
        argv += ["--data-target-labelled", workspace.write_office(target, "labelled", labelled_mask)]
        yield Case(f"{source} to {target}, 1 label a class", argv)


def iter_open_domain_cases(workspace: Workspace) -> Iterator[Case]:
    unknown_classes = workspace.create_rng().choice(list(_TO_IMAGENET), 6, replace=False)
    imagenet_weights = load_from_hub(DEFAULT_MODELS["adaptation_resnet"]).arrays
    imagenet_rows = np.column_stack([imagenet_weights["fc.weight"], imagenet_weights["fc.bias"]])
    classifier_rows = imagenet_rows[[_TO_IMAGENET[label] for label in unknown_classes]]
    np.savez(path := workspace.directory / "rows.npz", classes=unknown_classes, rows=classifier_rows)
    source_list = workspace.write_office("amazon", "known", ~np.isin(workspace.read_labels("amazon"), unknown_classes))
    argv = _get_domain_argv(source_list, workspace.write_office("webcam"))
    metric_names = ("known_accuracy", "unknown_accuracy", "accuracy")
    argv += ["--adapt.classifier-rows", path]
    yield Case("amazon to webcam, 6 classes withheld", argv, metric_names=metric_names)


def _get_convnet_argv(workspace: Workspace, test_path: Path) -> list[object]:
    argv = ["--data-train", workspace.write_digits("mnist_train", 10_000), "--data-test", test_path]
    return [*argv, "--image-root", workspace.data_directory / "digits", "--model", "convnet", "--image-size", 20]


def iter_usps_cases(workspace: Workspace) -> Iterator[Case]:
    argv = _get_convnet_argv(workspace, workspace.write_digits("usps_test"))
    argv += ["--data-target", workspace.write_digits("usps_train")]
    for method in ("BNM", "auto"):
        yield Case(f"MNIST to USPS, {method}", [*argv, "--epochs", 4], ("--method", method), split="test")


def iter_semi_supervised_cases(workspace: Workspace) -> Iterator[Case]:
    argv = _get_convnet_argv(workspace, workspace.write_digits("mnist_test"))
    argv += ["--adapt.keep-labels", 100, "--holdout", 0]
    yield Case("MNIST, 100 labels, BNM", [*argv, "--steps", 600], ("--method", "BNM"), split="test")


def iter_source_free_cases(workspace: Workspace) -> Iterator[Case]:
    for source, target in _DOMAIN_PAIRS:
        source_run = workspace.run_bnm(["--data-train", workspace.write_office(source)], keep_weights=True)
        argv = ["--model", source_run, "--data-target", workspace.write_office(target)]
        yield Case(f"{source} to {target}, no source", argv)


def check_target_label_independence(workspace: Workspace) -> None:
    """Prints how many distinct sets of weights result from true, shuffled and absent target labels."""
    true_list = workspace.write_office("webcam")
    lines = true_list.read_text(encoding="utf-8").splitlines()
    paths, labels = zip(*(line.rsplit(" ", 1) for line in lines), strict=True)
    shuffled_labels = workspace.create_rng().permutation(labels)
    shuffled_lines = [f"{path} {label}" for path, label in zip(paths, shuffled_labels, strict=True)]
    shuffled_list = workspace.write_list("shuffled.txt", shuffled_lines)
    targets = (true_list, shuffled_list, workspace.write_list("absent.txt", list(paths)))
    runs = (workspace.run_bnm(_get_domain_argv(workspace.write_office("amazon"), target)) for target in targets)
    digests = [(run / _DIGEST_FILE).read_text() for run in runs]
    print(f"True, shuffled and absent target labels give {len(set(digests))} different set(s) of weights.")


def measure_cost(workspace: Workspace) -> None:
    """Times the `bnm` and `predict` processes from start to exit, starting with an empty feature cache."""

    def time_command(*argv: object) -> float:
        start = time.perf_counter()
        command = [sys.executable, "-m", "recipes", *map(str, argv), "--backend", workspace.backend]
        subprocess.run(command, check=True, capture_output=True, env=os.environ | {"TERCET_CACHE": temporary_directory})
        return time.perf_counter() - start

    source, target = workspace.write_office("amazon"), workspace.write_office("webcam")
    with tempfile.TemporaryDirectory() as temporary_directory:
        (combined_list := Path(temporary_directory, "both.txt")).write_bytes(source.read_bytes() + target.read_bytes())
        run_directory, csv_path = Path(temporary_directory, "run"), Path(temporary_directory, "both.csv")
        train_seconds = time_command("bnm", *_get_domain_argv(source, target), "--out", run_directory)
        predict_seconds = time_command("predict", "--model", run_directory, "--data", combined_list, "--out", csv_path)
    ratio = train_seconds / predict_seconds
    print(f"amazon to webcam: {train_seconds:.0f} s; predicting both: {predict_seconds:.0f} s; {ratio:.2f} times")


GROUPS: dict[str, Callable[[Workspace], Iterator[Case]]] = {
    "office": iter_office_cases,
    "best": iter_best_preset_cases,
    "harm": iter_harm_cases,
    "source_free": iter_source_free_cases,
    "terms": iter_loss_term_cases,
    "adversarial": iter_adversarial_cases,
    "few_labels": iter_few_label_cases,
    "open_domain": iter_open_domain_cases,
    "usps": iter_usps_cases,
    "semi_supervised": iter_semi_supervised_cases,
}
_CHECKS = {"same_model": check_target_label_independence, "cost": measure_cost}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("groups", nargs="*", help=f"default: {' '.join(GROUPS)}; also: {' '.join(_CHECKS)}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--backend", default="torch")
    parser.add_argument("--model", help="the backbone for Office-31; default: the product's choice")
    args = parser.parse_args()
    configure_process()
    data_directory, output_directory = args.data.absolute(), args.out.absolute()
    workspaces = [
        Workspace(data_directory, output_directory / f"seed{seed}", seed, args.backend, args.model)
        for seed in args.seeds
    ]
    scores: dict[tuple[str, str], list[list[float]]] = {}
    for group in args.groups or GROUPS:
        if group in _CHECKS:
            _CHECKS[group](workspaces[0])
            continue
        for workspace in workspaces:
            for case in GROUPS[group](workspace):
                runs = [
                    workspace.run_bnm([*case.shared_argv, *argv]) for argv in (case.baseline_argv, case.adapted_argv)
                ]
                run_metrics = [json.loads((run / "metrics.json").read_bytes()) for run in runs]
                for metric_name in case.metric_names:
                    pair = [100 * metrics[case.split]["task1"][metric_name] for metrics in run_metrics]
                    print(f"{case.name}, seed {workspace.seed}: {pair[0]:.1f} to {pair[1]:.1f}", file=sys.stderr)
                    scores.setdefault((case.name, metric_name), []).append(pair)
    rows = []
    for key, pairs in scores.items():
        baseline_scores, adapted_scores = np.transpose(pairs)
        by_seed = " ".join(f"{score:.1f}" for score in adapted_scores)
        minimum_gain = f"{(adapted_scores - baseline_scores).min():+.1f}"
        rows.append([*key, f"{baseline_scores.mean():.1f}", f"{adapted_scores.mean():.1f}", by_seed, minimum_gain])
    if rows:
        print(console.format_table(["case", "metric", "baseline", "adapted", "by seed", "minimum gain"], rows))


if __name__ == "__main__":
    main()
