"""The config values of `gamblers`: the original's recipe, and the defaults for each named data set."""

from common.config.loading import merge_configs
from common.config.run import RunConfig
from recipes._recipe import ConfigValues

COVERAGES = (100, 99, 98, 97, 95, 90, 85, 80, 75, 70, 60, 50, 40, 30, 20, 10)
SGD = {"kind": "sgd", "momentum": 0.9, "weight_decay": 5e-4, "decay_biases": True}
STEP_SCHEDULE = {"kind": "step", "milestones": tuple(range(25, 300, 25)), "gamma": 0.5}

PAPER_PRESET: ConfigValues = {
    "model": "vgg16_bn",
    "freeze": "none",
    "reward": 2.2,
    "epochs": 300,
    "batch_size": 128,
    "lr": 0.1,
    "optimizer": SGD,
    "schedule": STEP_SCHEDULE,
    "augment": {"shift": 4, "shift_fill": "zero"},
}

_FLIP: ConfigValues = {"augment": {"flip": True}}
_CIFAR = {"image_size": 32, "mean": (125.307, 122.961, 113.8575), "std": (51.5865, 50.847, 51.255), **_FLIP}
_PAPER_BY_DATASET: dict[str, ConfigValues] = {
    "cifar10": _CIFAR,
    "cifar100": _CIFAR,
    "svhn": {"image_size": 32, "mean": (127.5,), "std": (127.5,)},
    "catsdogs": {"image_size": 64, "resize": {"fit": "crop"}, "augment": {"shift": 6, "flip": True}},
}

# Small images are upscaled, because the first strides of an ImageNet network discard most of their resolution.
_SMALL_IMAGES: ConfigValues = {
    "model": "timm/resnet50.a1_in1k",
    "freeze": "layer2",
    "image_size": 128,
    "resize": {"interpolation": "cubic"},
    "epochs": 1,
    "batch_size": 32,
    "lr": 0.002,
    "reward": 6.0,
}
_DEFAULTS_BY_DATASET: dict[str, ConfigValues] = {
    "cifar10": merge_configs(_SMALL_IMAGES, _FLIP),
    "cifar100": merge_configs(_SMALL_IMAGES, _FLIP),
    "svhn": _SMALL_IMAGES,
    "catsdogs": {"reward": 1.5, **_FLIP},
}


def get_dataset_defaults(requested: RunConfig) -> ConfigValues:
    """Returns the defaults for the preset, named data set and model in `requested`."""
    name = requested.abstain.dataset
    values = PAPER_PRESET if requested.preset == "paper" else {}
    if name and requested.preset == "paper":
        values = merge_configs(values, _PAPER_BY_DATASET[name], {"abstain": {"val_from_test": 2000}})
    elif name:
        # Apart from the reward, these defaults are tuned for the default backbone.
        defaults = _DEFAULTS_BY_DATASET[name]
        values = {key: value for key, value in defaults.items() if not requested.model or key == "reward"}
        values = merge_configs(values, {} if name == "catsdogs" else {"holdout": 0.04})
    return {key: value for key, value in values.items() if key != "reward" or not requested.abstain.rewards}
