"""Chooses a repository's family from its `config.json`, and loads it as a `Model` without heads."""

from collections.abc import Sequence

import numpy as np

from common.data.transforms import Preprocessing
from common.graph.nodes import PatchEmbedding
from common.interop import hub
from common.interop.pretrained import convnext, dinov2, siglip, timm_vit, vit
from common.interop.pretrained.encoder import ImageEncoder
from common.interop.pretrained.positions import check_patch_multiple
from common.interop.pretrained.repository import Repository
from common.interop.pretrained.schema import ALTERNATIVES
from common.interop.timm_config import get_architecture
from common.model.model import Model
from common.networks import ARCHITECTURES, NORMALIZE
from common.utils.errors import TercetError

_TRANSFORMERS_FAMILIES = {
    "dinov2": dinov2.open_dinov2,
    "dinov2_with_registers": dinov2.open_dinov2,
    "vit": vit.open_vit,
    "siglip": siglip.open_siglip,
    "siglip_vision_model": siglip.open_siglip,
    "convnext": convnext.open_convnext,
}


def get_builtin_architecture(name: str) -> str | None:
    """Returns the architecture of the repository `name` if `common.networks` names it, as it does timm's ResNets."""
    architecture = get_architecture(Repository(name).read_json(hub.CONFIG_FILENAME))
    return architecture if architecture in ARCHITECTURES else None


def open_encoder(name: str) -> ImageEncoder:
    """Validates the configuration of a hub name or local hub directory, without reading its weights.

    Raises:
        TercetError: The files are missing or invalid, or describe a network that Tercet would compute differently.
    """
    repository = Repository(name)
    values = repository.read_json(hub.CONFIG_FILENAME)
    if "architecture" in values:
        architecture = get_architecture(values)
        if timm_vit.ARCHITECTURE_PATTERN.fullmatch(architecture):
            return timm_vit.open_timm_vit(repository, values, architecture)
        if architecture in convnext.TIMM_ARCHITECTURES:
            return convnext.open_timm_convnext(repository, values, architecture)
        raise TercetError(
            f"{name}: expected a timm ResNet, ViT, DINOv2, SigLIP or ConvNeXt that docs/models.md lists, "
            f"got {architecture}. {ALTERNATIVES}"
        )
    if (model_type := str(values.get("model_type"))) not in _TRANSFORMERS_FAMILIES:
        raise TercetError(
            f"{name}: expected config.json to have a timm architecture or one of the model_type values "
            f"{', '.join(_TRANSFORMERS_FAMILIES)}, got model_type={values.get('model_type')!r}. {ALTERNATIVES}"
        )
    return _TRANSFORMERS_FAMILIES[model_type](repository, values)


def load_pretrained(
    name: str,
    size: tuple[int, int] | None = None,
    *,
    default_side: int | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
) -> Model:
    """Loads a hub name or local hub directory with its own preprocessing. The graph's output is the feature vector.

    Args:
        size: The input's height and width. For a transformer, multiples of the patch size.
        default_side: Without `size`, the input side to use if it is below the weights' own, for small images. It is
            rounded up to a multiple of the patch size or total stride.
        mean: 1 or 3 values on the 0-255 scale that replace the repository's. Likewise `std`.

    Raises:
        TercetError: `open_encoder` raises, an argument is invalid, or the weights do not fit the configuration.
    """
    encoder = open_encoder(name)
    spec, statistics = encoder.input, {}
    for key, values in (("mean", mean or spec.mean), ("std", std or spec.std)):
        if values is None:
            raise TercetError(
                f"{name}: preprocessor_config.json is missing, so the input's normalisation is unknown. Save the "
                "image processor into the directory, or give --mean and --std."
            )
        if len(values) not in (1, 3):
            raise TercetError(f"--{key}: expected 1 or 3 values, got {len(values)}.")
        statistics[f"{NORMALIZE}.{key}"] = np.full(3, values, np.float32)
    if size is None:
        side = -(-default_side // encoder.stride) * encoder.stride if default_side else min(spec.size)
        size = (side, side) if side < min(spec.size) else spec.size
    graph = encoder.build_graph(size)
    # Some models were trained at a size that is not a multiple, such as SigLIP's 384 pixels in patches of 14.
    if size != spec.size and any(isinstance(node, PatchEmbedding) for node in graph.nodes):
        check_patch_multiple(size, encoder.stride, name)
    if min(size) < encoder.stride:
        raise TercetError(f"--image-size: expected at least {encoder.stride} for {name}, got {min(size)}.")
    return Model(graph, statistics | encoder.load_weights(graph), (), Preprocessing(*size, spec.resize))
