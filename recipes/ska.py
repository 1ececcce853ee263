"""Merge classifiers with overlapping classes into one student, with few labels or none."""

import argparse
from functools import partial
from itertools import count
from pathlib import Path

from common.methods.merging.charts_sample import SERIES_FILE, TEACHERS, get_charts_sample
from common.methods.merging.job import prepare_merge_job
from common.pipeline.merging import run_merge
from common.utils.console import log
from common.utils.files import get_cache_directory
from recipes._cli.process import run_command
from recipes._cli.training import run_training_command
from recipes._recipe import ConfigValues, Flag, Recipe, has_data_paths, ignore_flag

_MULTIPLE = {"nargs": "+"}


def _get_sample_config() -> ConfigValues:
    directory = get_charts_sample(get_cache_directory() / "samples")
    log.info(f"No data was given, so this merges the sample in {directory}")
    return {"merge": {"data": directory / SERIES_FILE, "teachers": [directory / name for name in TEACHERS]}}


def _has_data(values: ConfigValues) -> bool:
    merge = values.get("merge") or {}
    return bool(merge.get("data") or merge.get("teachers") or has_data_paths(values))


def _translate_expname(name: str, flags: argparse.Namespace) -> ConfigValues:
    """The original appends to one log per name. Here each repeat gets a new directory; `--resume` uses the last."""
    last_directory = Path("output", name)
    for suffix in count(1):
        directory = Path("output", name if suffix == 1 else f"{name}-{suffix}")
        if not directory.exists():
            break
        last_directory = directory
    return {"out": last_directory if getattr(flags, "resume", False) else directory}


FLAGS = (
    Flag("--teachers -t_model", "merge.teachers", "run directories, .sav files or probability files", _MULTIPLE),
    Flag("--method", "merge.method", "auto (the default), tc (the paper's) or uhc (reads no labels)"),
    Flag("--targets", "merge.targets", "soft (the default), or hard as in the original's code"),
    Flag("-t_numclass", "merge.teacher_widths", "each teacher's number of classes", _MULTIPLE),
    Flag("-t_class", "merge.teacher_classes", "all teachers' classes in output order; for .sav files", _MULTIPLE),
    Flag("-s_class", "classes", "the student's classes; default: all that a teacher has", _MULTIPLE),
    Flag("-data", "merge.data", "one file: a fifth of its labelled rows tests the student, which learns from the rest"),
    Flag("-plabel", "merge.labelled_share", "fraction of training rows that keep their label; with -data, 0.02"),
    Flag("-expname", _translate_expname, "the run goes to output/NAME"),
    Flag("-lr", "lr", "the student's learning rate"),
    Flag("-ep", "epochs", "the student's epochs"),
    Flag("-bs", "batch_size", "the student's batch size"),
    Flag("-layers", "hidden_layers", "the student's layers"),
    Flag("-hiddim", "hidden_units", "the student's hidden units"),
    Flag("-lrTTL", "merge.trust.lr", "the trust learner's learning rate (tc)"),
    Flag("-epTTL", "merge.trust.epochs", "the trust learner's epochs (tc)"),
    Flag("-bsTTL", "merge.trust.batch_size", "the trust learner's batch size (tc)"),
    Flag("-layersTTL", "merge.trust.hidden_layers", "the trust learner's layers (tc)"),
    Flag("-hiddimTTL", "merge.trust.hidden_units", "the trust learner's hidden units (tc)"),
    Flag("-inputsize", "merge.channels", "values per time step; default: from the data"),
    Flag("-seed", "seed", "seeds the splits, the initial weights and the row order"),
    Flag("--save", ignore_flag, "accepted; the student is always saved", {"action": "store_true"}),
)

PAPER_PRESET: ConfigValues = {
    "merge": {"method": "tc", "targets": "hard", "trust": {"epochs": 500}},
    "hidden_units": 8,
    "hidden_layers": 2,
    "head_std": 0.2,  # the standard deviation of PyTorch's U(±1 / sqrt(8))
    "epochs": 200,
    "batch_size": 8,
    "lr": 0.01,
    "optimizer": {
        "kind": "adam",
        "beta2": 0.999,
        "weight_decay": 1e-4,
        "decay_biases": True,
        "clip_norm": 5,
        "new_layer_rate": 10,
    },
    "schedule": {"kind": "constant"},
}

RECIPE = Recipe(
    name="ska",
    summary=__doc__,
    example="--teachers runs/indoor runs/outdoor --data-train series.tsv --out runs/merged",
    get_sample_config=_get_sample_config,
    defaults={"labels": "single", "holdout": 0.2, "batch_size": 32},
    paper_preset=PAPER_PRESET,
    flags=FLAGS,
    has_data=_has_data,
    resolve_config=lambda config: prepare_merge_job(config).job.config,
    run_pipeline=run_merge,
)
main = partial(run_training_command, RECIPE)

if __name__ == "__main__":
    run_command(main)
