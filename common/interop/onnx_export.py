"""Lowers a graph to an ONNX model for inference. Requires no deep learning framework."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from typing_extensions import assert_never

from common.graph import nodes
from common.graph.execution import execute_graph
from common.graph.random_conv import lower_random_conv
from common.interop import onnx_tokens
from common.interop.export import Export
from common.interop.onnx_series import OnnxSeriesOps
from common.utils.arrays import Array

OPSET, IR_VERSION = 17, 8

_ACTIVATIONS = {"relu": "Relu", "sigmoid": "Sigmoid", "tanh": "Tanh", "selu": "Selu"}


def get_output_paths(output_path: Path) -> list[Path]:
    return [output_path]


def write(export: Export, paths: Sequence[Path]) -> None:
    lowering, graph = _Lowering(export), export.graph
    input_name = "input"
    while input_name in export.outputs:
        input_name += "_"
    x = lowering.emit("Cast", input_name, to=TensorProto.FLOAT)
    x = lowering.emit("Transpose", x, perm=(0, 3, 1, 2)) if graph.is_feature_map(graph.input) else x
    values = execute_graph(graph, x, lowering.lower, {})
    lowering.nodes += [helper.make_node("Identity", [values[node]], [head]) for head, node in export.outputs.items()]
    input_shape = [size or ("batch", "steps")[axis] for axis, size in enumerate(export.input_shape)]
    input_type = helper.np_dtype_to_tensor_dtype(np.dtype(export.dtype))
    inputs = [helper.make_tensor_value_info(input_name, input_type, input_shape)]
    shapes = {head: graph.shapes[node] for head, node in export.outputs.items()}
    outputs = [helper.make_tensor_value_info(head, TensorProto.FLOAT, ["batch", *shapes[head]]) for head in shapes]
    onnx_graph = helper.make_graph(lowering.nodes, "tercet", inputs, outputs, lowering.constants)
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(onnx_graph, producer_name="tercet", opset_imports=opsets, ir_version=IR_VERSION)
    paths[0].write_bytes(model.SerializeToString())


class _Lowering:
    """Collects ONNX nodes. Tensors are referenced by name, and feature maps are channels first."""

    def __init__(self, export: Export) -> None:
        self._export = export
        self._node_name = export.graph.input
        self.nodes: list[Any] = []
        self.constants: list[TensorProto] = []

    def emit(self, op_type: str, *inputs: str | Array, **attributes: Any) -> str:
        """Appends an ONNX node and returns its output name. Array inputs become initializers."""
        names = [x if isinstance(x, str) else self._add_constant(x) for x in inputs]
        name = f"/{self._node_name}/{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, names, [name], name, **attributes))
        return name

    def _add_constant(self, array: Array) -> str:
        name = f"/{self._node_name}/constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def lower(self, node: nodes.Node, inputs: list[str]) -> str:
        graph, emit, self._node_name = self._export.graph, self.emit, node.name
        x, shape = inputs[0], graph.shapes[node.inputs[0]]
        weights = {key: self._export.weights[f"{node.name}.{key}"] for key in graph.get_node_weights(node)}
        is_map = graph.is_feature_map(node.inputs[0])
        channel_axis, channel_shape = (1, (-1, 1, 1)) if is_map else (-1, (-1,))
        match node:
            case nodes.Normalize():
                mean, std = (value.reshape(channel_shape) for value in weights.values())
                return emit("Div", emit("Sub", x, mean), std)
            case nodes.Conv():
                attributes = {"strides": node.stride, "pads": node.padding * 2, "dilations": node.dilation}
                return emit("Conv", x, *weights.values(), kernel_shape=node.kernel, group=node.groups, **attributes)
            case nodes.BatchNorm():
                return emit("BatchNormalization", x, *weights.values(), epsilon=float(node.epsilon))
            case nodes.Dense() if is_map:
                return emit("Conv", x, weights.pop("weight")[:, :, None, None], *weights.values(), kernel_shape=(1, 1))
            case nodes.Dense() if graph.layouts[node.name] is nodes.Layout.TOKENS:
                y = emit("MatMul", x, weights["weight"].T)
                return emit("Add", y, weights["bias"]) if node.bias else y
            case nodes.Dense():
                return emit("Gemm", x, *weights.values(), transB=1)
            case nodes.LayerNorm():
                x = emit("Transpose", x, perm=(0, 2, 3, 1)) if is_map else x
                y = emit("LayerNormalization", x, *weights.values(), epsilon=float(node.epsilon))
                return emit("Transpose", y, perm=(0, 3, 1, 2)) if is_map else y
            case nodes.LocalResponseNorm():
                constants = {"alpha": float(node.alpha), "beta": float(node.beta), "bias": float(node.offset)}
                return emit("LRN", x, size=node.size, **constants)
            case nodes.RadixSoftmax():
                splits = emit("Reshape", x, _to_int64(0, node.radix, -1))
                return emit("Flatten", emit("Softmax", splits, axis=1))
            case nodes.LayerScale():
                return emit("Mul", x, weights["gamma"].reshape(channel_shape))
            case nodes.Scale():
                return emit("Mul", x, _to_float32(node.factor))
            case nodes.PRelu():
                return emit("PRelu", x, weights["weight"].reshape(channel_shape))
            case nodes.Activation():
                return self._lower_activation(node, x)
            case nodes.Pool():
                return self._lower_pool(node, x, shape)
            case nodes.GlobalPool():
                return emit("Flatten", emit("GlobalMaxPool" if node.function == "max" else "GlobalAveragePool", x))
            case nodes.Add():
                return emit("Add", *inputs)
            case nodes.Multiply() if graph.shapes[node.inputs[1]] == shape:
                return emit("Mul", *inputs)
            case nodes.Multiply():
                return emit("Mul", x, emit("Unsqueeze", inputs[1], _to_int64(2, 3)))
            case nodes.Dropout():
                return x
            case nodes.Concat():
                return emit("Concat", *inputs, axis=channel_axis)
            case nodes.Slice():
                return emit("Slice", x, _to_int64(node.start), _to_int64(node.stop), _to_int64(channel_axis))
            case nodes.Flatten():
                return emit("Flatten", x)
            case nodes.UnitNorm():
                norm = emit("Sqrt", emit("Add", emit("ReduceSumSquare", x, axes=[1]), _to_float32(node.epsilon)))
                return emit("Mul", emit("Div", x, norm), _to_float32(node.length))
            case nodes.Lstm():
                return self._lower_lstm(node, x, weights)
            case nodes.RandomConv():
                return lower_random_conv(OnnxSeriesOps(emit), node, x, weights, shape[-1])
            case nodes.PatchEmbedding():
                return onnx_tokens.embed_patches(emit, node, x, weights)
            case nodes.TokenEmbedding():
                rows = emit("Gather", weights["weight"], emit("Cast", x, to=TensorProto.INT64))
                return emit("Add", rows, weights["pos_embed"])
            case nodes.Attention():
                return onnx_tokens.attend(emit, x, shape, node.heads)
            case nodes.AttentionPool():
                return onnx_tokens.pool_by_attention(emit, x, weights["query"], node.heads)
            case nodes.TokenPool():
                start, stop = node.get_token_range(shape)
                selected = emit("Slice", x, _to_int64(start), _to_int64(stop), _to_int64(1))
                return emit("ReduceMean", selected, axes=[1], keepdims=0)
            case _:
                assert_never(node)

    def _lower_activation(self, node: nodes.Activation, x: str) -> str:
        emit = self.emit
        match node.function:
            case "leaky_relu" | "elu":
                return emit("Elu" if node.function == "elu" else "LeakyRelu", x, alpha=float(node.slope))
            case "relu6":
                return emit("Clip", x, _to_float32(0), _to_float32(6))
            case "gelu":  # the pattern that ONNX Runtime fuses; the Gelu operator needs opset 20
                erf = emit("Erf", emit("Div", x, _to_float32(2**0.5)))
                return emit("Mul", emit("Mul", x, emit("Add", erf, _to_float32(1))), _to_float32(0.5))
            case "gelu_tanh":
                linear, cubic = map(_to_float32, nodes.GELU_TANH_COEFFICIENTS)
                factor = emit("Add", emit("Mul", emit("Mul", x, x), cubic), linear)
                return emit("Mul", x, emit("Sigmoid", emit("Mul", x, factor)))
            case "quick_gelu":
                return emit("Mul", x, emit("Sigmoid", emit("Mul", x, _to_float32(nodes.QUICK_GELU_FACTOR))))
            case _:
                return emit(_ACTIVATIONS[node.function], x)

    def _lower_pool(self, node: nodes.Pool, x: str, shape: nodes.Shape) -> str:
        """Runtimes disagree on `ceil_mode`, so the overhang is written as padding that is not counted."""
        padding = node.padding
        if node.function == "average" and node.count_padding and any(padding):
            x, padding = self.emit("Pad", x, _to_int64(0, 0, *padding, 0, 0, *padding)), (0, 0)
        pads = [*padding, *(p + overhang for p, overhang in zip(padding, node.get_overhang(shape), strict=True))]
        op_type = "MaxPool" if node.function == "max" else "AveragePool"
        return self.emit(op_type, x, kernel_shape=node.window, strides=node.stride, pads=pads)

    def _lower_lstm(self, node: nodes.Lstm, x: str, weights: Mapping[str, Array]) -> str:
        emit = self.emit
        is_padding = emit("IsNaN", x)
        is_valid = emit("Not", emit("Gather", is_padding, np.array(0, np.int64), axis=2))
        lengths = emit("ReduceSum", emit("Cast", is_valid, to=TensorProto.INT32), _to_int64(1), keepdims=0)
        sequence = emit("Transpose", emit("Where", is_padding, _to_float32(0), x), perm=(1, 0, 2))
        for layer in range(node.layers):
            keys = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
            weight_ih, weight_hh, *biases = (_reorder_gates(weights[f"{key}_l{layer}"]) for key in keys)
            arrays = (weight_ih[None], weight_hh[None], np.concatenate(biases)[None])
            steps = emit("LSTM", sequence, *arrays, lengths, hidden_size=node.units)
            self.nodes[-1].output.append(last_state := f"{steps}_last")
            sequence = emit("Squeeze", steps, _to_int64(1)) if layer < node.layers - 1 else sequence
        return emit("Squeeze", last_state, _to_int64(0))


def _reorder_gates(array: Array) -> Array:
    """Converts PyTorch's LSTM gate order (i, f, g, o) to ONNX's (i, o, f, g)."""
    i, f, g, o = np.split(array, 4)
    return np.concatenate([i, o, f, g])


def _to_float32(value: float) -> Array:
    return np.array(value, np.float32)


def _to_int64(*values: int) -> Array:
    return np.array(values, np.int64)
