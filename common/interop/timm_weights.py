"""Loads pretrained torchvision and timm weights from the Hugging Face hub or from a file, without torch."""

from dataclasses import dataclass
from pathlib import Path

from common.graph.graph import Graph
from common.graph.weights import select_weights
from common.interop import hub, timm_config
from common.interop.weight_files import read_weights
from common.networks import ARCHITECTURES, NORMALIZE
from common.utils.arrays import Array, Arrays
from common.utils.errors import TercetError

IMAGENET_MEAN, IMAGENET_STD = timm_config.IMAGENET_MEAN, timm_config.IMAGENET_STD
_SUPPORTED_ARCHITECTURES = [name for name in ARCHITECTURES if name.startswith("res")]


@dataclass(frozen=True)
class PretrainedWeights:
    """A state dict, and the mean and std (on the 0-1 scale) that it was trained with."""

    source: str
    architecture: str
    arrays: Arrays
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD

    def select_weights(self, backbone: Graph) -> dict[str, Array]:
        """Returns the weights of `backbone`, matched strictly by name and shape. Ignores the ImageNet classifier."""
        arrays = {name.removeprefix("module."): array for name, array in self.arrays.items()}
        for name in arrays.keys() - backbone.weights.keys():
            if not name.startswith("fc.") and not name.endswith(".num_batches_tracked"):
                raise TercetError(f"{self.source}: {self.architecture} has no weight {name!r}. Check --arch.")
        return select_weights(backbone.split_after(NORMALIZE), arrays, f"{self.source} as {self.architecture}")


def load_from_file(path: Path, architecture: str, *, is_format_1: bool = False) -> PretrainedWeights:
    """Loads a safetensors or `torch.save` file, with ImageNet normalization unless it is part of a timm repository.

    Args:
        is_format_1: Ignore the repository's `config.json`, as a resumed format-1 run did.
    """
    _check_architecture(str(path), architecture)
    config, config_path = timm_config.TimmConfig(architecture), path.with_name(hub.CONFIG_FILENAME)
    if path.name in hub.WEIGHT_FILENAMES and config_path.is_file() and not is_format_1:
        values = timm_config.read_config_values(config_path, str(path.parent))
        if "architecture" in values:
            _check_architecture(str(config_path), timm_config.get_architecture(values))
            config = timm_config.parse_resnet_config(values, str(path.parent))
    return PretrainedWeights(str(path), architecture, read_weights(path), config.mean, config.std)


def load_from_hub(name: str, *, is_format_1: bool = False) -> PretrainedWeights:
    """Loads the timm repository `name`. Raises TercetError if its `config.json` describes another network than ours.

    Args:
        is_format_1: Read only `pretrained_cfg`'s mean and std, as a resumed format-1 run did.
    """
    values = timm_config.read_config_values(hub.download_file(name, hub.CONFIG_FILENAME), name)
    _check_architecture(name, architecture := timm_config.get_architecture(values))
    if is_format_1:
        values = {key: values.get("pretrained_cfg", {}).get(key) for key in ("mean", "std")}
    config = timm_config.parse_resnet_config(values, name)
    arrays = read_weights(hub.download_file(name, *hub.WEIGHT_FILENAMES))
    return PretrainedWeights(name, architecture, arrays, config.mean, config.std)


def _check_architecture(source: str, architecture: str) -> None:
    if architecture not in _SUPPORTED_ARCHITECTURES:
        expected = ", ".join(_SUPPORTED_ARCHITECTURES)
        raise TercetError(f"{source}: expected timm or torchvision weights of {expected}, got {architecture}.")
