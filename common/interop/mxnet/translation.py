"""The state of a translation from MXNet operators to graph nodes, shared by all translation rules."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from common.data.limits import MAX_ARRAY_BYTES
from common.graph.nodes import Flatten, Layout, Node, Shape
from common.interop.mxnet.symbol import INPUT, Operator, Port, Symbol
from common.utils.arrays import Array, Arrays

MAX_VALUES = 1 << 30


class WeightsError(ValueError):
    """The `.params` file does not match the symbol, so the error message does not suggest `--cut`."""


@dataclass(frozen=True)
class Value:
    """A tensor that depends on the input image.

    Attributes:
        node: The graph node that computes it. A pooled C×1×1 map is a vector in the graph.
        shape: The shape in MXNet, without the batch axis.
        channels_last: Whether it is still an H×W×C image, the input layout of Gluon exports with preprocessing.
    """

    node: str
    shape: Shape
    channels_last: bool = False


@dataclass(frozen=True)
class ChannelView:
    """A tensor whose channel axis MXNet has split into several axes, as split attention does. It has no node yet.

    Attributes:
        indices: For each position on those axes, the channel of `node`.
        spatial_shape: The remaining axes: (H, W), or () if `node` is a vector.
    """

    node: str
    indices: Array
    spatial_shape: Shape = ()

    @property
    def shape(self) -> Shape:
        return (*self.indices.shape, *self.spatial_shape)


Operand: TypeAlias = Value | ChannelView | Array


class TranslationContext:
    """Accumulates nodes, shapes and weights. Methods raise ValueError if an operator cannot be translated."""

    def __init__(self, symbol: Symbol, params: Arrays, input_shape: Shape) -> None:
        self.symbol, self.params = symbol, params
        self.nodes: list[Node] = []
        self.shapes = {INPUT: input_shape}
        self._layouts = {INPUT: Layout.FEATURE_MAP}
        self.weights: dict[str, Array] = {}
        self.operands: dict[Port, Operand] = {}
        self._weight_bytes = 0

    def add_node(
        self, node_type: Callable[..., Node], name: str, *inputs: str, arrays: Arrays | None = None, **attrs: Any
    ) -> Value:
        """Appends a node with the weights `arrays`, and returns its output with a channels-first shape."""
        node, input_shapes = node_type(name, inputs, **attrs), [self.shapes[source] for source in inputs]
        self._layouts[name] = node.infer_output_layout(*(self._layouts[source] for source in inputs))
        shape = node.infer_output_shape(*input_shapes)
        if min(shape) < 1:
            raise WeightsError(f"the output is empty for the input shape {input_shapes[0]}. Check --image-size")
        if math.prod(shape) > MAX_VALUES:
            raise ValueError(f"its output has the shape {shape}, and the limit is {MAX_VALUES:,} values")
        for key, spec in node.get_weight_specs(input_shapes[0]).items():
            self.weights[f"{name}.{key}"] = self._validate_weight((arrays or {})[key], key, spec.shape)
        self.nodes.append(node)
        self.shapes[name] = shape
        return Value(name, (shape[-1], *shape[:-1]))

    def _validate_weight(self, array: Array, key: str, shape: Shape) -> Array:
        if array.shape != shape:
            advice = "Check --image-size, and that both files belong to one model"
            raise WeightsError(f"expected its {key} to have the shape {shape}, got {array.shape}. {advice}")
        self._weight_bytes += 4 * array.size  # layers may share an array, and each gets its own copy
        if self._weight_bytes > MAX_ARRAY_BYTES:
            raise WeightsError(f"the weights exceed the limit of {MAX_ARRAY_BYTES:,} bytes")
        with np.errstate(over="ignore", invalid="ignore"):
            values = array.astype(np.float32)
        if not np.isfinite(values).all():
            raise WeightsError(f"its {key} contains NaN or infinity. The file is damaged, or training had diverged")
        return values

    def get_operand(self, op: Operator, index: int = 0) -> Operand:
        """Returns input `index` of `op`: a translated value, or an array from the `.params` file."""
        if index >= len(op.inputs):
            raise ValueError(f"expected {index + 1} inputs, got {len(op.inputs)}")
        if (port := op.inputs[index]) in self.operands:
            return self.operands[port]
        source = self.symbol.get_operator(port)
        if not source.is_variable:
            raise ValueError(f"it reads output {port.output_index} of {source.label!r}, which is not supported")
        return self._get_param(source.name)

    def get_value(self, op: Operator, index: int = 0, *, any_layout: bool = False) -> Value:
        """Returns input `index` of `op`, which must depend on the image."""
        value = self.get_operand(op, index)
        if isinstance(value, ChannelView):
            raise ValueError(f"its input has the shape {value.shape}, which is supported only in split attention")
        if not isinstance(value, Value):
            raise ValueError(f"its input {index + 1} is a stored array, which is not supported there")
        if value.channels_last and not any_layout:
            raise ValueError("it works on channels-last data, which is not supported")
        return value

    def get_weight(self, op: Operator, index: int, suffix: str) -> Array:
        """Returns input `index` of `op`, or `{op.name}_{suffix}`: before MXNet 0.9, statistics were not inputs."""
        array = self.get_operand(op, index) if index < len(op.inputs) else self._get_param(f"{op.name}_{suffix}")
        if isinstance(array, Value | ChannelView):
            raise ValueError(f"its {suffix} is computed from the image, which is not supported")
        return array

    def _get_param(self, name: str) -> Array:
        if name not in self.params:
            raise WeightsError(f"it reads {name!r}, which is neither the image nor in the .params file")
        return self.params[name]

    def is_vector(self, value: Value | ChannelView) -> bool:
        return self._layouts[value.node] is Layout.VECTOR

    def to_vector(self, value: Value, name: str) -> str:
        """Returns the node that computes `value` as a vector, adding a Flatten node `name` if needed."""
        return value.node if self.is_vector(value) else self.add_node(Flatten, name, value.node).node

    def align_inputs(self, op: Operator) -> list[str]:
        """Returns the input nodes of `op`. If any is a pooled vector, 1×1 maps are flattened to match."""
        values = [self.get_value(op, index) for index in range(max(len(op.inputs), 1))]
        if len({value.shape[1:] for value in values}) > 1:
            raise ValueError(f"broadcasting the shapes {[value.shape for value in values[:4]]} is not supported")
        if not any(map(self.is_vector, values)):
            return [value.node for value in values]
        return [self.to_vector(value, f"{op.label}.input{index}") for index, value in enumerate(values)]
