"""Architectures by name. Each function adds its layers, up to the pooled features, to a GraphBuilder."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from common.graph.builder import GraphBuilder
from common.graph.graph import BACKBONE, Graph
from common.graph.nodes import Normalize, Shape
from common.networks.resnet import build_resnet, build_wide_resnet
from common.networks.rocket import ROCKET_ARCHITECTURES
from common.networks.small import build_convnet, build_lstm, build_mlp
from common.networks.vgg import build_vgg16
from common.utils.arrays import InputKind
from common.utils.errors import TercetError, format_suggestion

NORMALIZE = "normalize"


@dataclass(frozen=True)
class HiddenSize:
    """The width and depth of the configurable architectures: `lstm` and `mlp`."""

    units: int = 64
    layers: int = 1


_RESNEXT50 = partial(build_resnet, depths=(3, 4, 6, 3), bottleneck=True, groups=32, group_width=4)
_IMAGE_BUILDERS: dict[str, Callable[[GraphBuilder], None]] = {
    "resnet18": partial(build_resnet, depths=(2, 2, 2, 2), bottleneck=False),
    "resnet34": partial(build_resnet, depths=(3, 4, 6, 3), bottleneck=False),
    "resnet50": partial(build_resnet, depths=(3, 4, 6, 3), bottleneck=True),
    "resnet101": partial(build_resnet, depths=(3, 4, 23, 3), bottleneck=True),
    "resnet152": partial(build_resnet, depths=(3, 8, 36, 3), bottleneck=True),
    "resnext50": _RESNEXT50,
    "resnext50_32x4d": _RESNEXT50,
    "wrn28_2": build_wide_resnet,
    "vgg16": partial(build_vgg16, batch_norm=False),
    "vgg16_bn": partial(build_vgg16, batch_norm=True),
    "convnet": build_convnet,
}
ARCHITECTURES: dict[str, InputKind] = dict.fromkeys(_IMAGE_BUILDERS, "image")
ARCHITECTURES |= {"lstm": "sequence", "mlp": "vector", "linear": "vector"}
ARCHITECTURES |= dict.fromkeys(ROCKET_ARCHITECTURES, "sequence")


def get_input_kind(architecture: str) -> InputKind:
    if architecture not in ARCHITECTURES:
        suggestion = format_suggestion(architecture, ARCHITECTURES)
        raise TercetError(f"There is no architecture {architecture!r}. {suggestion}")
    return ARCHITECTURES[architecture]


def build_backbone(architecture: str, input_shape: Shape, size: HiddenSize | None = None) -> Graph:
    """Returns a backbone: a graph that normalises its input and ends in a feature vector."""
    if architecture in ROCKET_ARCHITECTURES:
        raise TercetError(f"{architecture} samples its constants from training series. Give a trained run instead.")
    builder, size = GraphBuilder(input_shape), size or HiddenSize()
    builder.add(Normalize, NORMALIZE)
    if get_input_kind(architecture) == "image":
        _IMAGE_BUILDERS[architecture](builder)
    elif architecture != "linear":
        (build_lstm if architecture == "lstm" else build_mlp)(builder, size.units, size.layers)
    builder.end_stage(BACKBONE)
    return builder.build()
