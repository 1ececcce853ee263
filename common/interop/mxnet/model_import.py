"""Imports a legacy MXNet checkpoint as a Model with heads, stages and preprocessing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from common import networks
from common.config.images import ResizeConfig
from common.data.transforms import Preprocessing, check_pixel_scale
from common.graph.graph import Graph
from common.graph.stages import find_stages
from common.interop.mxnet.checkpoint import LegacyCheckpoint, is_checkpoint
from common.interop.mxnet.outputs import Output, find_outputs
from common.model.heads import Head
from common.model.model import Model
from common.model.run_files import MODEL_DESCRIPTION_FILE
from common.networks import NORMALIZE
from common.utils.console import log
from common.utils.errors import TercetError

# Equivalent to `mx.image.CreateAugmenter(shape, resize=side)`.
MXNET_RESIZE = ResizeConfig(fit="crop", interpolation="cubic", upright=False, decoder="opencv")
# Its values for `mean=True, std=True`.
MXNET_MEAN, MXNET_STD = (123.68, 116.28, 103.53), (58.395, 57.12, 57.375)


@dataclass(frozen=True)
class OutputHints:
    """User-supplied information about a checkpoint's outputs that its files do not record.

    Attributes:
        layers: The logit layers. By default, the inputs of the symbol's loss nodes.
        cut: The last layer to keep, to import a backbone without heads.
        multi_hot: Whether logits that no softmax or sigmoid consumes are independent binary labels.
        names: The head names, which are also the names of their label columns.
        classes: The class names of each softmax head, in order.
        threshold: If set, the second head predicts `first label > threshold`, as in `slmt`.
    """

    layers: Sequence[str] = ()
    cut: str | None = None
    multi_hot: bool = False
    names: Sequence[str] = ()
    classes: Sequence[Sequence[str]] = ()
    threshold: float | None = None


def import_model(
    checkpoint: LegacyCheckpoint,
    size: tuple[int, int],
    resize: ResizeConfig,
    hints: OutputHints | None = None,
    *,
    bgr: bool = False,
) -> Model:
    """Returns a model for images of `size` (height, width), with mean 0 and std 1 until `set_normalization`."""
    hints, symbol = hints or OutputHints(), checkpoint.symbol
    layer_names = [hints.cut] if hints.cut else hints.layers
    outputs = [Output(symbol.find_layer(name)) for name in layer_names] or find_outputs(symbol, checkpoint.params)
    network = checkpoint.translate([output.port for output in outputs], size, bgr=bgr, pool=bool(hints.cut))
    graph = replace(network.graph, stages=find_stages(network.graph, has_heads=not hints.cut))
    heads = () if hints.cut else _apply_hints(_create_heads(graph, outputs, hints.multi_hot), hints)
    image = Preprocessing(*size, resize, 1 if graph.input_shape[-1] == 1 else 3)
    return Model(graph, network.weights, heads, image, tuple(dict.fromkeys(head.column for head in heads)))


def set_normalization(model: Model, mean: Sequence[float], std: Sequence[float]) -> Model:
    """Returns `model` with this per-channel `mean` and `std`, on the 0-255 scale and in RGB order."""
    check_pixel_scale(mean, std)
    channels, arrays = model.graph.input_shape[-1], {}
    for key, values in (("mean", mean), ("std", std)):
        if len(values) != channels and len(set(values)) != 1:
            expected = "1 value, as the model takes grey images" if channels == 1 else f"1 or {channels} values"
            raise TercetError(f"--{key}: expected {expected}, got {len(values)}.")
        arrays[f"{NORMALIZE}.{key}"] = np.full(channels, values[:channels], np.float32)
    return model.replace_weights(arrays)


def format_resize(image: Preprocessing) -> str:
    resize, size = image.resize, f"{image.height}x{image.width}"
    scaled_size = f"{round(image.height * resize.margin)}x{round(image.width * resize.margin)}"
    action = f"stretch to {scaled_size}" if resize.fit == "stretch" else f"scale to cover {scaled_size}"
    crop = f", crop the centre {size}" * (resize.fit == "crop" or scaled_size != size)
    return f"{action} ({resize.interpolation}){crop}, {'obey' if resize.upright else 'ignore'} EXIF orientation"


def _create_heads(graph: Graph, outputs: Sequence[Output], multi_hot: bool) -> list[Head]:
    heads: list[Head] = []
    for node, output in zip(graph.outputs, outputs, strict=True):
        (width,) = graph.shapes[node]
        if output.kind == "regression":
            log.warning(
                f"{node} is a regression. Its values are kept as logits; its predicted classes are meaningless."
            )
        if output.kind == "sigmoid" or width == 1 or (multi_hot and output.kind == "unknown"):
            numbers = enumerate(range(len(heads) + 1, len(heads) + 1 + width))
            heads += [Head(f"label{n}", "sigmoid", ("0", "1"), f"task{n}", node, offset) for offset, n in numbers]
        else:
            name = f"task{len(heads) + 1}"
            heads.append(Head(name, "softmax", tuple(map(str, range(width))), name, node))
    return heads


def _apply_hints(heads: list[Head], hints: OutputHints) -> tuple[Head, ...]:
    if hints.names:
        if not len(set(hints.names)) == len(hints.names) == len(heads):
            raise TercetError(f"--columns: expected {len(heads)} distinct names, one per head, got {len(hints.names)}.")
        heads = [replace(head, name=name, column=name) for head, name in zip(heads, hints.names, strict=True)]
    indices = [index for index, head in enumerate(heads) if head.kind == "softmax"]
    if hints.classes and len(hints.classes) != len(indices):
        raise TercetError(f"Expected --classes once per softmax head ({len(indices)}), got {len(hints.classes)}.")
    for index, classes in zip(indices, hints.classes, strict=False):
        head = heads[index]
        if not len(classes) == len(set(classes)) == head.width:
            received = f"{len(set(classes))} among {len(classes)}"
            raise TercetError(f"--classes: expected {head.width} distinct names for {head.name!r}, got {received}.")
        heads[index] = replace(head, classes=tuple(classes), numbered=True)
    if hints.threshold is not None:
        if len(heads) != 2 or heads[1].classes != ("0", "1"):
            raise TercetError("--threshold: expected a model of two heads, the second with the classes 0 and 1.")
        heads[1] = replace(heads[1], column=heads[0].column, threshold=hints.threshold)
    return tuple(heads)


def is_legacy_prefix(name: str | Path, epoch: int | None) -> bool:
    """Returns whether `name` refers to a legacy checkpoint.

    An architecture or a run directory of the same name takes precedence unless `epoch` is given. A plain directory does
    not, because the original tool writes its log to one named after the prefix.
    """
    is_ambiguous = name in networks.ARCHITECTURES or (Path(name).expanduser() / MODEL_DESCRIPTION_FILE).exists()
    return is_checkpoint(name) and (epoch is not None or not is_ambiguous)
