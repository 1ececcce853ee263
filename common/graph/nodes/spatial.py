"""Nodes that read the height and width of a feature map."""

import math
from dataclasses import dataclass
from typing import Literal

from common.graph.nodes.base import BaseNode, Layout, Pair, Shape, WeightSpec, require


@dataclass(frozen=True, kw_only=True)
class Conv(BaseNode):
    """A 2-D convolution with zero padding on both sides."""

    input_layouts = (Layout.FEATURE_MAP,)

    kind: Literal["conv"] = "conv"
    channels: int
    kernel: Pair
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1
    bias: bool = False

    def infer_output_shape(self, *shapes: Shape) -> Shape:
        ((*spatial_shape, channels),) = shapes
        require(channels % self.groups == 0 == self.channels % self.groups, "the groups must divide the channels")
        axes = zip(spatial_shape, self.kernel, self.stride, self.padding, self.dilation, strict=True)
        return (*((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes), self.channels)

    def get_weight_specs(self, shape: Shape) -> dict[str, WeightSpec]:
        std = math.sqrt(2 / (self.channels * math.prod(self.kernel)))
        kernel = WeightSpec((self.channels, shape[-1] // self.groups, *self.kernel), "kernel", std=std)
        return {"weight": kernel} | ({"bias": WeightSpec((self.channels,), "bias")} if self.bias else {})


@dataclass(frozen=True, kw_only=True)
class Pool(BaseNode):
    """Max or average pooling.

    With `ceil`, a last window may extend past the padded edge. An average never counts that overhang, and counts
    the padding only with `count_padding`.
    """

    input_layouts = (Layout.FEATURE_MAP,)

    kind: Literal["pool"] = "pool"
    function: Literal["max", "average"] = "max"
    window: Pair
    stride: Pair
    padding: Pair = (0, 0)
    ceil: bool = False
    count_padding: bool = True

    def get_overhang(self, shape: Shape) -> Pair:
        """Returns how many pixels the last window extends past the padded bottom and right edges."""
        axes = zip(shape[:2], self.window, self.stride, self.padding, strict=True)
        bottom, right = ((k - n - 2 * p) % s if self.ceil else 0 for n, k, s, p in axes)
        return bottom, right

    def infer_output_shape(self, *shapes: Shape) -> Shape:
        (shape,) = shapes
        axes = list(zip(shape[:2], self.window, self.stride, self.padding, self.get_overhang(shape), strict=True))
        require(all(2 * p <= k and p + extra < k for _, k, _, p, extra in axes), "every window must cover a pixel")
        return (*((n + 2 * p + extra - k) // s + 1 for n, k, s, p, extra in axes), shape[-1])


@dataclass(frozen=True, kw_only=True)
class GlobalPool(BaseNode):
    """Pools a whole feature map to a vector."""

    input_layouts = (Layout.FEATURE_MAP,)
    output_layout = Layout.VECTOR

    kind: Literal["global_pool"] = "global_pool"
    function: Literal["max", "average"] = "average"

    def infer_output_shape(self, *shapes: Shape) -> Shape:
        return shapes[0][-1:]


@dataclass(frozen=True, kw_only=True)
class Flatten(BaseNode):
    """Flattens a feature map in channels-first order."""

    input_layouts = (Layout.FEATURE_MAP,)
    output_layout = Layout.VECTOR

    kind: Literal["flatten"] = "flatten"

    def infer_output_shape(self, *shapes: Shape) -> Shape:
        return (math.prod(shapes[0]),)
