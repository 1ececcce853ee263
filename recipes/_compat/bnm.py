"""The flags and the training recipes of the BNM authors' four trainers."""

import argparse
import re
from pathlib import Path

from common.config.loading import merge_configs
from common.data.named_datasets import get_dataset_files
from common.utils.errors import TercetError, format_suggestion
from recipes._recipe import ConfigValues, Flag, ignore_flag

_NESTEROV = {"kind": "sgd", "nesterov": True, "momentum": 0.9, "decay_biases": True}

PAPER_PRESET: ConfigValues = {
    "model": "timm/resnet50.tv_in1k",
    "freeze": "none",
    "holdout": 0,
    "image_size": 224,
    "resize": {"margin": 256 / 224},
    "augment": {"crop": True, "flip": True},
    "head_std": None,
    "steps": 6002,
    "batch_size": 36,
    "lr": 0.001,
    "optimizer": _NESTEROV | {"weight_decay": 1e-3, "new_layer_rate": 10},
    "schedule": {"kind": "inverse", "gamma": 0.001, "power": 0.75},
    "adapt": {"method": "bnm", "ramp": 0},
}
# Each trainer's differences from PAPER_PRESET.
_TRAINERS: dict[str, ConfigValues] = {
    "uda": {},
    "cdan": {
        "steps": 10_000,
        "adapt": {"adversary": "cdan+e", "weight": 0.1, "bottleneck": 256, "reversal_steps": 10_000},
    },
    "ssda": {
        "model": "timm/resnet34.tv_in1k",
        "steps": 50_000,
        "batch_size": 24,
        "optimizer": {"weight_decay": 5e-4},
        "schedule": {"gamma": 1e-4},
        "adapt": {"batch_size": 48, "bottleneck": 512, "temperature": 0.05},
    },
    "uodr": {
        "steps": 6000,
        "batch_size": 48,
        "lr": 1e-4,
        "optimizer": {"weight_decay": 1e-4, "new_layer_rate": 5},
        "schedule": {"gamma": 5e-4},
        "adapt": {"weight": 2, "divisor": "batch", "unknown_rate": 2, "graph_steps": 3000},
    },
    "ssl": {
        "model": "wrn28_2",
        "image_size": 32,
        "resize": {"margin": 1},
        "mean": [127.5],
        "std": [127.5],
        "augment": {"crop": False, "shift": 4},
        "steps": 32768 * 1024 // 64,
        "batch_size": 64,
        "lr": 0.002,
        "optimizer": {"kind": "adamw", "weight_decay": 0, "decay_biases": False, "new_layer_rate": 1},
        "schedule": {"kind": "constant"},
        "adapt": {"weight": 0.06, "divisor": "batch", "nats": True, "target_statistics": False},
    },
}
_TRAINERS["vat"] = merge_configs(
    _TRAINERS["ssl"],
    {
        "steps": 65536 * 1024 // 64,
        "optimizer": {"weight_decay": 0.02},
        "adapt": {"divisor": 100, "vat": 0.3, "vat_radius": 6, "average": 0.999},
    },
)
_CLASS_COUNTS = {"office": 31, "office-home": 65, "visda": 12, "image-clef": 12}
_METHOD_ALIASES = {"no": "none", "entmin": "ent", "1": "bnm"}


def _translate_trainer(name: str, flags: argparse.Namespace) -> ConfigValues:
    return merge_configs(PAPER_PRESET, _TRAINERS[name], {"preset": "paper"})


def _translate_cdan(name: str, flags: argparse.Namespace) -> ConfigValues:
    """Only the CDAN trainer has this flag, and it adds BNM with weight 0.1 unless `--method` overrides that."""
    trainer = _TRAINERS["cdan"] if getattr(flags, "preset", None) == "paper" else {}
    return merge_configs(trainer, {"adapt": {"adversary": name.lower(), "method": "bnm", "weight": 0.1}})


def _translate_method(name: str, flags: argparse.Namespace) -> ConfigValues:
    """The semi-supervised scripts take a number: 1 for BNM, and any other for entropy."""
    method = _METHOD_ALIASES.get(name.lower(), "ent" if name.isdigit() else name.lower())
    return {"adapt": {"method": method}}


def _translate_trade_off(weight: str, flags: argparse.Namespace) -> ConfigValues:
    is_adversarial = hasattr(flags, "CDAN") or getattr(flags, "trainer", None) == "cdan"
    return {"adapt": {"adversary_weight" if is_adversarial else "weight": weight}}


def _translate_dset(name: str, flags: argparse.Namespace) -> ConfigValues:
    return {"heads": {"task1": {"num_classes": _CLASS_COUNTS[name]}}}


def _translate_net(name: str, flags: argparse.Namespace) -> ConfigValues:
    supported_names = [f"ResNet{depth}" for depth in (18, 34, 50, 101, 152)]
    if name not in supported_names:
        raise TercetError(
            f"--net: expected a pretrained ResNet, got {name}. {format_suggestion(name, supported_names)}"
        )
    return {"model": f"timm/{name.lower()}.tv_in1k"}


def _translate_output_dir(name: str, flags: argparse.Namespace) -> ConfigValues:
    return {"out": Path(getattr(flags, "dset", ""), name)}


def _translate_train_kimg(kilo_images: int, flags: argparse.Namespace) -> ConfigValues:
    size = str(getattr(flags, "batch_size", 64))
    size = size if size.isdigit() and int(size) else "64"  # RunConfig reports an invalid --batch-size
    return {"steps": kilo_images * 1024 // int(size), "batch_size": size}


def _translate_dataset(text: str, flags: argparse.Namespace) -> ConfigValues:
    if not (match := re.fullmatch(r"(\w+)\.(\d+)@(\d+)-(\d+)", text)):
        raise TercetError(f"--dataset: expected NAME.SEED@LABELS-VALIDATION, such as cifar10.3@250-5000, got {text}.")
    name, seed, label_count, val_row_count = match.groups()
    row_counts = {"cifar10": 50_000, "cifar100": 50_000, "svhn": 73_257}
    if name not in row_counts:
        raise TercetError(f"--dataset: there is no data set {name!r}. {format_suggestion(name, row_counts)}")
    data_directory = getattr(flags, "abstain", {}).get("data_dir")
    files = get_dataset_files(name, data_directory and Path(data_directory).expanduser())
    holdout = (int(val_row_count) + 0.5) / row_counts[name]
    split = {"seed": seed, "holdout": holdout, "adapt": {"keep_labels": label_count}}
    return {"data_train": files["train"], "data_test": files["test"], **split}


def _create_fixed_flag(name: str, *allowed: int) -> Flag:
    return Flag(name, ignore_flag, f"WRN-28-2 has {allowed[-1]}", {"type": int, "choices": allowed})


def _create_ignored_flag(name: str, reason: str) -> Flag:
    return Flag(name, ignore_flag, f"no effect: {reason}", {"nargs": "?"})


# A later flag overrides an earlier one.
FLAGS = (
    Flag(
        "--trainer", _translate_trainer, "the paper's recipe for: " + ", ".join(_TRAINERS), {"choices": list(_TRAINERS)}
    ),
    Flag("--CDAN", _translate_cdan, "CDAN, CDAN+E or DANN"),
    Flag("--method", _translate_method, "auto, none, BNM, FBNM, BFM, ENT, MCC, balance, refit or batchnorm"),
    Flag("--s_dset_path", "data_train", "the source's list"),
    Flag("--t_dset_path", "data_target", "the target's list"),
    Flag("--dset", _translate_dset, "sets the class count of: " + ", ".join(_CLASS_COUNTS), {"choices": _CLASS_COUNTS}),
    Flag("--net", _translate_net, "ResNet18, 34, 50, 101 or 152, with torchvision's weights"),
    Flag("--num_iterations", "steps", "steps to train"),
    Flag("--batch_size --batch", "batch_size", "rows per step and domain"),
    Flag("--trade_off", _translate_trade_off, "weight of the adversary if there is one, else of the method"),
    Flag("--lambda_method --w_transfer --entmin_weight", "adapt.weight", "weight of the method"),
    Flag("--random", "adapt.random_projection", "project CDAN's input at random", {"nargs": "?", "const": True}),
    Flag("--output_dir", _translate_output_dir, "the run directory, inside a directory named after --dset"),
    Flag("--gpu_id", "gpu", "which GPU, if there is one"),
    Flag("--dataset", _translate_dataset, "NAME.SEED@LABELS-VALIDATION, such as cifar10.3@250-5000"),
    Flag("--train_kimg", _translate_train_kimg, "length of the run, in units of 1,024 images", {"type": int}),
    Flag("--vat", "adapt.vat", "weight of VAT"),
    Flag("--vat_eps", "adapt.vat_radius", "VAT's radius"),
    Flag("--warmup_pos", "adapt.vat_ramp", "fraction of the run over which VAT's weight rises"),
    Flag("--wd", "optimizer.weight_decay", "weight decay"),
    Flag("--ema", "adapt.average", "decay of the weights' moving average"),
    _create_fixed_flag("--filters", 32),
    _create_fixed_flag("--repeat", 4),
    _create_fixed_flag("--scales", 0, 3),
    _create_ignored_flag("--test_interval", "the target's labels score only the final model"),
    _create_ignored_flag("--snapshot_interval", "see --checkpoint-seconds"),
    _create_ignored_flag("--print_num", "a run logs up to 20 times"),
    _create_ignored_flag("--show", "losses are always in metrics.jsonl"),
    _create_ignored_flag("--img_size", "also ignored by the original; see --image-size"),
    _create_ignored_flag("--smoothing", "also ignored by the original; see --label-smoothing"),
)
