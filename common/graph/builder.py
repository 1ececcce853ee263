"""Builds a Graph one node at a time."""

from collections.abc import Callable
from typing import Any

from common.graph.graph import Graph
from common.graph.nodes import Activation, BatchNorm, Conv, Layout, Node, Shape


class GraphBuilder:
    """Appends nodes. A node's input is `last_node` unless `inputs` are given; each `add*` returns the node's name."""

    def __init__(self, input_shape: Shape, name: str = "input", layout: Layout | None = None) -> None:
        self._input, self._input_shape, self._input_layout = name, input_shape, layout
        self._nodes: list[Node] = []
        self._stages: dict[str, str] = {}
        self.last_node = name

    @classmethod
    def from_graph(cls, graph: Graph) -> "GraphBuilder":
        """Returns a builder that appends to the first output of `graph`."""
        builder = cls(graph.input_shape, graph.input, graph.input_layout)
        builder._nodes, builder._stages, builder.last_node = list(graph.nodes), dict(graph.stages), graph.outputs[0]
        return builder

    def add(self, node_type: Callable[..., Node], name: str, *inputs: str, **attributes: Any) -> str:
        self._nodes.append(node_type(name, inputs or (self.last_node,), **attributes))
        self.last_node = name
        return name

    def add_conv(self, name: str, *inputs: str, channels: int, kernel: int, stride: int = 1, **attributes: Any) -> str:
        """Adds a square convolution with padding `kernel // 2`, so that only `stride` shrinks the feature map."""
        geometry = {"kernel": (kernel, kernel), "stride": (stride, stride), "padding": (kernel // 2, kernel // 2)}
        return self.add(Conv, name, *inputs, channels=channels, **geometry, **attributes)

    def add_patch_conv(self, name: str, *, channels: int, patch_size: int) -> str:
        """Adds an unpadded convolution with bias that projects non-overlapping square patches."""
        size = (patch_size, patch_size)
        return self.add(Conv, name, channels=channels, kernel=size, stride=size, bias=True)

    def add_batch_norm_relu(self, name: str) -> str:
        self.add(BatchNorm, name)
        return self.add(Activation, f"{name}.relu")

    def end_stage(self, stage: str) -> None:
        self._stages[stage] = self.last_node

    def build(self, *outputs: str) -> Graph:
        """Returns the graph built so far. `outputs` defaults to `last_node`."""
        outputs = outputs or (self.last_node,)
        return Graph(
            self._input, self._input_shape, tuple(self._nodes), outputs, dict(self._stages), self._input_layout
        )
