"""Loading the initial model that `--model` names."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from common import networks
from common.config.run import RunConfig
from common.data.table import CheckedTable
from common.data.transforms import Preprocessing, check_pixel_scale
from common.data.value_ranges import check_value_ranges, resolve_value_ranges
from common.graph.nodes import ANY_LENGTH, Shape
from common.graph.stages import truncate_backbone
from common.graph.weights import initialize_weights
from common.interop import hub, timm_weights
from common.interop.mxnet.model_import import is_legacy_prefix
from common.interop.pretrained.loading import get_builtin_architecture, load_pretrained
from common.interop.pretrained.positions import resize_model
from common.interop.pretrained.repository import Repository, is_hub_directory
from common.model.model import Model, check_input_kind, check_inputs
from common.model.serialization import load_run_model
from common.preparation.defaults.general import get_default_image_size
from common.preparation.legacy_backbone import load_legacy_backbone
from common.utils.arrays import Array
from common.utils.console import log
from common.utils.errors import TercetError, format_suggestion

_WEIGHT_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".tar", ".ckpt")


@dataclass(frozen=True)
class Backbone:
    """The initial model. It has heads if it comes from a run."""

    model: Model
    is_pretrained: bool


def load_backbone(name: str, config: RunConfig, table: CheckedTable, *, default_side: int | None = None) -> Backbone:
    """Loads an architecture, run, legacy prefix, weights file, hub name or hub directory for the inputs of `table`.

    Args:
        default_side: A smaller input side for DINOv2, ViT, SigLIP and ConvNeXt than their own, as in `load_pretrained`.

    Raises:
        TercetError: `name` is none of these, or the model does not accept the table's inputs.
    """
    path, is_legacy = Path(name).expanduser(), is_legacy_prefix(name, config.epoch)
    is_run = name not in networks.ARCHITECTURES and path.is_dir() and not is_hub_directory(path)
    if config.cut_after and (is_legacy or is_run):
        raise TercetError(f"--cut-after: {name} is a trained classifier, which keeps its layers. Omit the flag.")
    if is_legacy:
        check_input_kind("image", table)
        model = _resolve_decoding(load_legacy_backbone(name, config, table), config, table)
    elif name in networks.ARCHITECTURES:
        return Backbone(_build_model(name, config, table), is_pretrained=False)
    elif is_run:
        model = _resolve_decoding(_apply_image_config(load_run_model(path), config), config, table)
        check_inputs(model, table)
    elif path.is_file():
        if not config.arch:
            hint = f", or give its directory: --model {path.parent}" if is_hub_directory(path.parent) else ""
            raise TercetError(
                f"{name}: a weights file needs its architecture. Add, for example, --arch resnet50{hint}."
            )
        pretrained = timm_weights.load_from_file(path, config.arch, is_format_1=config.format == 1)
        model = _build_model(pretrained.architecture, config, table, pretrained)
    elif path.is_dir() or _is_hub_name(name):
        model = _load_repository(name, config, table, default_side)
    elif config.epoch is not None:
        raise TercetError(f"--model {name}: with --epoch, expected a legacy prefix, but found no {name}-symbol.json.")
    else:
        hint = format_suggestion(name, networks.ARCHITECTURES)
        raise TercetError(f"--model {name}: expected an architecture, a hub name, a run or a file that exists. {hint}")
    return Backbone(model, is_pretrained=True)


def _load_repository(name: str, config: RunConfig, table: CheckedTable, default_side: int | None) -> Model:
    """Loads a hub name or hub directory. The values that `config` sets explicitly override its preprocessing."""
    check_input_kind("image", table)
    if architecture := get_builtin_architecture(name):
        if (repository := Repository(name)).directory:
            pretrained = timm_weights.load_from_file(repository.find_file(*hub.WEIGHT_FILENAMES), architecture)
        else:
            pretrained = timm_weights.load_from_hub(name, is_format_1=config.format == 1)
        return _build_model(architecture, config, table, pretrained)
    if config.cut_after:
        raise TercetError(f"--cut-after: expected a ResNet, got {name}. Omit the flag.")
    check_pixel_scale(config.mean, config.std)
    model = load_pretrained(name, config.image_size, default_side=default_side, mean=config.mean, std=config.std)
    return _resolve_decoding(_override_resize(model, config), config, table)


def _is_hub_name(name: str) -> bool:
    """Returns whether `name` has the form `owner/model` and does not look like a mistyped path."""
    path = Path(name)
    is_path_like = path.suffix in _WEIGHT_SUFFIXES or (path.parent.is_dir() and path.parent.name != "timm")
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not is_path_like


def _apply_image_config(model: Model, config: RunConfig) -> Model:
    """Overrides the run's resizing and image size with the values that `config` sets explicitly."""
    if config.mean or config.std:
        raise TercetError(f"--mean, --std: the run {config.model} keeps its training values. Omit these flags.")
    return resize_model(_override_resize(model, config), config.image_size, str(config.model))


def _override_resize(model: Model, config: RunConfig) -> Model:
    if not model.image:
        return model
    resize = model.image.resize.model_copy(update=config.resize.model_dump(exclude_unset=True))
    return replace(model, image=replace(model.image, resize=resize))


def _resolve_decoding(model: Model, config: RunConfig, table: CheckedTable) -> Model:
    """Stores the value ranges of `table` in the model, unless the model or `config` sets them."""
    if not model.image:
        return model
    flags = config.resize
    if model.image.resize.decoder == "opencv" and (
        flags.background != "auto" or flags.integer_range or flags.float_range
    ):
        raise TercetError(
            "--resize.background, --resize.integer-range and --resize.float-range do not apply to the model's "
            "decoder, opencv. Add --resize.decoder standard."
        )
    resize = resolve_value_ranges(model.image.resize, table)
    check_value_ranges(resize, table)
    for name, value_range in (("integer", resize.integer_range), ("float", resize.float_range)):
        if value_range:
            log.info(
                f"Pixel values: {value_range[0]:.10g} is black, {value_range[1]:.10g} white (--resize.{name}-range)."
            )
    return replace(model, image=replace(model.image, resize=resize))


def _build_model(
    architecture: str, config: RunConfig, table: CheckedTable, pretrained: timm_weights.PretrainedWeights | None = None
) -> Model:
    check_input_kind(networks.get_input_kind(architecture), table)
    image = None
    shape: Shape
    if isinstance(table.inputs, np.ndarray):
        shape = (ANY_LENGTH, table.inputs.shape[-1]) if table.kind == "sequence" else table.inputs.shape[1:]
        mean, std = _compute_mean_std(table)
    else:
        check_pixel_scale(config.mean, config.std)
        height, width = config.image_size or (get_default_image_size(table, architecture),) * 2
        image = Preprocessing(height, width, config.resize)
        shape = image.shape
        mean = 255 * np.array(pretrained.mean if pretrained else timm_weights.IMAGENET_MEAN)
        std = 255 * np.array(pretrained.std if pretrained else timm_weights.IMAGENET_STD)
    graph = networks.build_backbone(architecture, shape, networks.HiddenSize(config.hidden_units, config.hidden_layers))
    weights = pretrained.select_weights(graph) if pretrained else {}
    graph = truncate_backbone(graph, config.cut_after) if config.cut_after else graph
    for key, configured, default in (("mean", config.mean, mean), ("std", config.std, std)):
        if configured and len(configured) not in (1, shape[-1]):
            raise TercetError(f"--{key}: expected 1 or {shape[-1]} values, got {len(configured)}.")
        weights[f"{networks.NORMALIZE}.{key}"] = np.full(shape[-1], configured or default, np.float32)
    return _resolve_decoding(Model(graph, initialize_weights(graph, config.seed, weights), (), image), config, table)


def _compute_mean_std(table: CheckedTable) -> tuple[Array, Array]:
    """Returns the per-channel mean and std. Vectors get one std for all dimensions, which preserves their geometry."""
    values = np.asarray(table.inputs)
    values = values.reshape(-1, values.shape[-1])
    mean, variance = np.nanmean(values, axis=0, dtype=np.float64), np.nanvar(values, axis=0, dtype=np.float64)
    std = np.sqrt(variance if table.kind == "sequence" else variance.mean(keepdims=True))
    return mean, np.where(std > 0, std, 1)
