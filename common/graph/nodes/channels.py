"""Nodes that rearrange channels."""

from dataclasses import dataclass
from typing import Literal

from common.graph.nodes.base import UNPADDED_LAYOUTS, BaseNode, Layout, Shape, require


@dataclass(frozen=True, kw_only=True)
class Concat(BaseNode):
    """Concatenates its inputs along the channel axis."""

    input_layouts = (*UNPADDED_LAYOUTS, Layout.SEQUENCE)

    kind: Literal["concat"] = "concat"

    def infer_output_shape(self, *shapes: Shape) -> Shape:
        require(len({shape[:-1] for shape in shapes}) == 1, "the inputs may differ only in their channels")
        return (*shapes[0][:-1], sum(shape[-1] for shape in shapes))


@dataclass(frozen=True, kw_only=True)
class Slice(BaseNode):
    """Channels `start` up to `stop`."""

    input_layouts = (*UNPADDED_LAYOUTS, Layout.SEQUENCE)

    kind: Literal["slice"] = "slice"
    start: int
    stop: int

    def infer_output_shape(self, *shapes: Shape) -> Shape:
        (shape,) = shapes
        require(0 <= self.start < self.stop <= shape[-1], "the slice must lie within the channels")
        return (*shape[:-1], self.stop - self.start)
