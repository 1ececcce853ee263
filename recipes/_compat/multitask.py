"""What `slst`, `slmt`, `mlst` and `mlmt` share: the original MXNet tool's flags and its training recipe."""

import argparse

from common.utils.errors import TercetError
from recipes._recipe import ConfigValues, Flag, validate_run_config

_STEP_SCHEDULE = {"kind": "step", "milestones": (5, 10, 15), "gamma": 0.1}
_SGD = {"kind": "sgd", "momentum": 0.9, "weight_decay": 5e-4}

PAPER_PRESET: ConfigValues = {
    "model": "timm/resnext50_32x4d.a1h_in1k",
    "freeze": "none",
    "image_size": 224,
    "resize": {"fit": "crop", "interpolation": "cubic"},
    "augment": {"crop": True},  # the original also flips, even digits; --augment.flip does that
    "head_std": None,
    "epochs": 30,
    "batch_size": 32,
    "lr": 0.001,
    "optimizer": _SGD,
    "schedule": _STEP_SCHEDULE,
}


def _translate_gpus(gpus: str, flags: argparse.Namespace) -> ConfigValues:
    return {"device": "gpu", "gpu": gpus} if gpus.strip() else {"device": "cpu"}


def parse_image_shape(shape: str) -> list[str]:
    """Returns the height and width of `3,HEIGHT,WIDTH`, as strings for pydantic to validate."""
    channels, *size = shape.split(",")
    if channels.strip() != "3" or len(size) != 2:
        raise TercetError(f"--image-shape: expected 3,HEIGHT,WIDTH, got {shape}.")
    return size


def _get_first_epoch(flags: argparse.Namespace) -> int:
    return validate_run_config({"epoch": getattr(flags, "epoch", None)}).epoch or 0


def _translate_num_epoch(last_epoch: int, flags: argparse.Namespace) -> ConfigValues:
    if last_epoch <= (first_epoch := _get_first_epoch(flags)):
        raise TercetError(f"--num-epoch is the epoch to stop at: expected more than {first_epoch}, got {last_epoch}.")
    return {"epochs": last_epoch - first_epoch}


def _translate_num_examples(row_count: str, flags: argparse.Namespace) -> ConfigValues:
    milestones = [epoch - _get_first_epoch(flags) for epoch in (5, 10, 15)]
    return {"schedule": _STEP_SCHEDULE | {"milestones": milestones, "epoch_rows": row_count}}


def _translate_sgd(value: str, flags: argparse.Namespace) -> ConfigValues:
    """The original's momentum and weight decay are SGD's, so either flag selects SGD."""
    overrides = {"momentum": getattr(flags, "mom", None), "weight_decay": getattr(flags, "wd", None)}
    return {"optimizer": _SGD | {key: value for key, value in overrides.items() if value is not None}}


def create_class_count_flag(name: str, task_number: int) -> Flag:
    return Flag(name, f"heads.task{task_number}.num_classes", f"classes of task {task_number}; default: from the data")


FLAGS = (
    Flag("--num-epoch", _translate_num_epoch, "the epoch to stop at", {"type": int}),
    Flag("--mom", _translate_sgd, "train with SGD and this momentum"),
    Flag("--wd", _translate_sgd, "train with SGD and this weight decay"),
    Flag("--num-examples", _translate_num_examples, "divide --lr by 10 after 5, 10 and 15 epochs of this many rows"),
    Flag("--gpus", _translate_gpus, "a list such as 0,1; empty for the CPU"),
    Flag("--save-result", "out", "the run directory"),
    Flag("--image-shape", lambda shape, _: {"image_size": parse_image_shape(shape)}, "3,HEIGHT,WIDTH"),
)
