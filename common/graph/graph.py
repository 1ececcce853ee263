"""The Graph: nodes in topological order, with shape inference and subgraph extraction."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

from common.graph.nodes import Layout, Node, Shape, WeightSpec
from common.utils.errors import TercetError

BACKBONE = "backbone"

_DEFAULT_INPUT_LAYOUTS = {3: Layout.FEATURE_MAP, 2: Layout.SEQUENCE}


@dataclass(frozen=True)
class Graph:
    """A network with one input and no weights of its own.

    Attributes:
        input: The name by which nodes refer to the input.
        input_shape: One example's shape, channels last.
        nodes: In topological order.
        outputs: The names of the values that a forward pass returns.
        stages: Stage name -> its last node, in order, for `--freeze`. `BACKBONE` marks the pooled features.
        input_layout: Required for tokens and token ids. None stands for an image, a sequence or a vector, by the
            rank of `input_shape`. Read `layouts[input]` for the resolved value.
    """

    input: str
    input_shape: Shape
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    stages: dict[str, str] = field(default_factory=dict)
    input_layout: Layout | None = None

    @cached_property
    def layouts(self) -> dict[str, Layout]:
        """The layout of the input and of every node's output. Raises TercetError if the graph is invalid."""
        layout = self.input_layout or _DEFAULT_INPUT_LAYOUTS.get(len(self.input_shape), Layout.VECTOR)
        if layout.rank != len(self.input_shape):
            raise TercetError(f"Expected {layout.rank} axes for a {layout.value} input, got shape {self.input_shape}.")
        layouts = {self.input: layout}
        for node in self.nodes:
            if node.name in layouts or not node.inputs or not all(name in layouts for name in node.inputs):
                raise TercetError(f"Layer {node.name!r} needs a unique name and inputs that precede it.")
            try:
                layouts[node.name] = node.infer_output_layout(*(layouts[name] for name in node.inputs))
            except ValueError as error:
                raise TercetError(f"Layer {node.name!r} cannot take its inputs: {error}.") from error
        return layouts

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """The shape of the input and of every node's output. Raises TercetError if the graph is invalid."""
        shapes, layouts = {self.input: self.input_shape}, self.layouts
        for node in self.nodes:
            inputs = [shapes[name] for name in node.inputs]
            try:
                shapes[node.name] = shape = node.infer_output_shape(*inputs)
            except (ValueError, TypeError, ZeroDivisionError) as error:
                raise TercetError(f"Layer {node.name!r} cannot take inputs of shape {inputs}: {error}.") from error
            if layouts[node.name] is Layout.FEATURE_MAP and min(shape) < 1:
                raise TercetError(f"Layer {node.name!r}: empty output for input shape {inputs[0]}. Use larger images.")
        return shapes

    @cached_property
    def weights(self) -> dict[str, WeightSpec]:
        """The spec of every weight, named `node.array` as in a PyTorch state dict."""
        return {f"{node.name}.{key}": spec for node in self.nodes for key, spec in self.get_node_weights(node).items()}

    @cached_property
    def consumer_counts(self) -> Counter[str]:
        """The number of uses of each value, as a node's input or as a graph output."""
        return Counter([*self.outputs, *(name for node in self.nodes for name in node.inputs)])

    def is_feature_map(self, name: str) -> bool:
        return self.layouts[name] is Layout.FEATURE_MAP

    def get_node_weights(self, node: Node) -> dict[str, WeightSpec]:
        return node.get_weight_specs(self.shapes[node.inputs[0]])

    def extract_subgraph(self, outputs: Iterable[str]) -> "Graph":
        """Returns the subgraph that computes `outputs`."""
        output_names = tuple(dict.fromkeys(outputs))
        required = set(output_names)
        for node in reversed(self.nodes):
            if node.name in required:
                required.update(node.inputs)
        nodes = tuple(node for node in self.nodes if node.name in required)
        stages = {stage: name for stage, name in self.stages.items() if name in required}
        return replace(self, nodes=nodes, outputs=output_names, stages=stages)

    def split_after(self, name: str) -> "Graph":
        """Returns the subgraph whose input is `name`. Raises TercetError if a skip connection bypasses `name`."""
        upstream = self.extract_subgraph([name]).shapes.keys() - {name}
        nodes = tuple(node for node in self.nodes if node.name not in upstream and node.name != name)
        if skip_inputs := upstream & {*self.outputs, *(source for node in nodes for source in node.inputs)}:
            raise TercetError(f"The network cannot be cut at {name!r}: later layers also read {min(skip_inputs)!r}.")
        stages = {stage: last for stage, last in self.stages.items() if last not in upstream}
        return Graph(name, self.shapes[name], nodes, self.outputs, stages, self.layouts[name])
