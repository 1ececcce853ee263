"""A Graph as a `torch.nn.Module`."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from typing_extensions import assert_never

from backends._small_maps import should_convolve_across_batch
from backends.torch import series, tokens
from common.graph import nodes
from common.graph.execution import ForwardMode, execute_graph
from common.graph.graph import Graph
from common.graph.random_conv import lower_random_conv
from common.model.serialization import load_classifier_parts
from common.utils.arrays import Array, Arrays

Tensors = Mapping[str, Tensor]

# These nodes return a new tensor, which their only consumer may overwrite. That saves a copy in the CPU cache.
_OVERWRITABLE_NODES = (nodes.Conv, nodes.BatchNorm, nodes.Add)


class Network(nn.Module):
    """Maps a channels-last batch to the graph's outputs by node name."""

    def __init__(self, graph: Graph, weights: Arrays, *, bf16: bool = False) -> None:
        super().__init__()
        self.graph = graph
        self.feature_map_dtype = torch.bfloat16 if bf16 else torch.float32
        # Node names may contain any character, which module names may not.
        self._layer_map = {
            node.name: _create_layer(node, graph) for node in graph.nodes if graph.get_node_weights(node)
        }
        self.layers = nn.ModuleList(self._layer_map.values())
        self._overwritable = {node.name for node in graph.nodes if isinstance(node, _OVERWRITABLE_NODES)}
        with torch.no_grad():
            for name, tensor in self.get_named_tensors().items():
                tensor.copy_(torch.tensor(weights[name]))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def get_named_tensors(self) -> dict[str, Tensor]:
        """Returns the parameters and buffers, keyed by the graph's weight names."""
        parts = {name: name.rpartition(".") for name in self.graph.weights}
        return {name: getattr(self._layer_map[node], key) for name, (node, _, key) in parts.items()}

    def cast_kernels(self) -> None:
        """For inference: casts the convolutions and dense layers to their input's dtype once, instead of per batch."""
        for name, layer in self._layer_map.items():
            if isinstance(layer, nn.Conv2d | nn.Linear) and self.graph.layouts[name].allows_bf16:
                layer.to(self.feature_map_dtype)

    def forward(self, x: Tensor, mode: ForwardMode | None = None, masks: Tensors | None = None) -> dict[str, Tensor]:
        """If `mode` is None, batch norm and dropout follow `train()` and `eval()`."""
        graph, layout = self.graph, self.graph.layouts[self.graph.input]
        x = _from_channels_last(x, layout).to(self.feature_map_dtype if layout.allows_bf16 else torch.float32)
        outputs = execute_graph(graph, x, partial(self._run_node, mode), masks or {})
        return {name: _to_channels_last(y, graph.layouts[name]).float() for name, y in outputs.items()}

    def _run_node(self, mode: ForwardMode | None, node: nodes.Node, inputs: list[Tensor]) -> Tensor:
        x, layout = inputs[0], self.graph.layouts[node.inputs[0]]
        is_map = layout is nodes.Layout.FEATURE_MAP
        channel_axis = 1 if is_map else -1
        layer: Any = self._layer_map.get(node.name)
        in_place = node.inputs[0] in self._overwritable and self.graph.consumer_counts[node.inputs[0]] == 1
        match node:
            case nodes.Normalize():
                return ((x - _expand_channels(layer.mean, layout)) / _expand_channels(layer.std, layout)).to(x.dtype)
            case nodes.Conv() if mode:
                return _convolve(node, layer, x, self.graph)
            case nodes.Conv():
                return layer(x)
            case nodes.Dense():
                bias = layer.bias.to(x.dtype) if node.bias else None
                y = F.linear(_to_channels_last(x, layout), layer.weight.to(x.dtype), bias)
                return _from_channels_last(y, layout)
            case nodes.LayerNorm():
                weight, bias = layer.weight.to(x.dtype), layer.bias.to(x.dtype)
                y = F.layer_norm(_to_channels_last(x, layout), weight.shape, weight, bias, node.epsilon)
                return _from_channels_last(y, layout)
            case nodes.LocalResponseNorm():
                return F.local_response_norm(x.float(), node.size, node.alpha, node.beta, node.offset).to(x.dtype)
            case nodes.RadixSoftmax():
                return x.unflatten(1, (node.radix, -1)).softmax(1).flatten(1)
            case nodes.LayerScale():
                return x * _expand_channels(layer.gamma.to(x.dtype), layout)
            case nodes.Scale():
                return x * node.factor
            case nodes.PRelu():
                return torch.where(x > 0, x, x * _expand_channels(layer.weight.to(x.dtype), layout))
            case nodes.BatchNorm() if mode is None:
                return layer(x)
            case nodes.BatchNorm():
                mean, variance = (None, None) if mode is ForwardMode.PROBE else (layer.running_mean, layer.running_var)
                training = mode is not ForwardMode.EVAL
                return F.batch_norm(x, mean, variance, layer.weight, layer.bias, training, node.momentum, node.epsilon)
            case nodes.Activation():
                return _activate(node, x, in_place)
            case nodes.Pool(function="max"):
                return F.max_pool2d(x, node.window, node.stride, node.padding, ceil_mode=node.ceil)
            case nodes.Pool():
                return F.avg_pool2d(x, node.window, node.stride, node.padding, node.ceil, node.count_padding)
            case nodes.GlobalPool(function="max"):
                return F.adaptive_max_pool2d(x, 1).flatten(1).float()
            case nodes.GlobalPool():
                return F.adaptive_avg_pool2d(x.float(), 1).flatten(1)
            case nodes.Add():
                return x.add_(inputs[1]) if in_place else x + inputs[1]
            case nodes.Dropout() if len(inputs) == 1:
                dropout = F.dropout2d if is_map else F.dropout
                return dropout(x, node.rate, training=mode is None and self.training)
            case nodes.Multiply() | nodes.Dropout():
                factor = inputs[1].to(x.dtype)
                return x * (factor if factor.ndim == x.ndim else _expand_channels(factor, layout))
            case nodes.Concat():
                return torch.cat(inputs, dim=channel_axis)
            case nodes.Slice():
                return x.narrow(channel_axis, node.start, node.stop - node.start)
            case nodes.Flatten():
                return x.flatten(1).float()
            case nodes.UnitNorm():
                return x * (x.square().sum(dim=1, keepdim=True) + node.epsilon).rsqrt() * node.length
            case nodes.Lstm():
                last_index = (~x[:, :, :1].isnan()).sum(dim=1, keepdim=True) - 1
                return layer(x.nan_to_num())[0].gather(1, last_index.expand(-1, 1, node.units))[:, 0]
            case nodes.RandomConv():
                constants = dict(layer.named_buffers())
                return lower_random_conv(series, node, x, constants, self.graph.shapes[node.inputs[0]][-1])
            case nodes.PatchEmbedding():
                return tokens.embed_patches(x, layer.pos_embed, layer.prefix_tokens if node.prefix_count else None)
            case nodes.TokenEmbedding():
                return (F.embedding(x.long(), layer.weight) + layer.pos_embed).to(self.feature_map_dtype)
            case nodes.Attention():
                return tokens.attend(x, node.heads)
            case nodes.AttentionPool():
                return tokens.pool_by_attention(x, layer.query, node.heads)
            case nodes.TokenPool():
                start, stop = node.get_token_range(self.graph.shapes[node.inputs[0]])
                return x[:, start:stop].float().mean(1)
            case _:
                assert_never(node)


def _activate(node: nodes.Activation, x: Tensor, in_place: bool) -> Tensor:
    match node.function:
        case "relu":
            return F.relu(x, in_place)
        case "leaky_relu" | "elu":
            return getattr(F, node.function)(x, node.slope)
        case "gelu_tanh":
            return F.gelu(x, approximate="tanh")
        case "quick_gelu":
            return x * torch.sigmoid(nodes.QUICK_GELU_FACTOR * x)
        case _:
            return getattr(F, node.function)(x)


def _convolve(node: nodes.Conv, layer: nn.Conv2d, x: Tensor, graph: Graph) -> Tensor:
    """Applies `layer` in the dtype of `x`."""
    is_bf16 = x.dtype == torch.bfloat16
    if is_bf16 and node.stride[1] > 1 and x.shape[3] < node.kernel[1]:
        # For this shape, oneDNN's bf16 weight gradient reads uninitialized memory.
        return _convolve(node, layer, x.float(), graph).to(x.dtype)
    kernel, bias = layer.weight.to(x.dtype), None if layer.bias is None else layer.bias.to(x.dtype)
    if x.is_cuda or len(x) % 2 or not should_convolve_across_batch(node, graph, len(x), bf16=is_bf16):
        return F.conv2d(x, kernel, bias, node.stride, node.padding, node.dilation, node.groups)
    return _convolve_across_batch(node, x, kernel, bias)


def _convolve_across_batch(node: nodes.Conv, x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    """Reshapes only in channels-last order, which keeps the gradients in that order too."""
    halves = x.permute(0, 2, 3, 1).unflatten(0, (2, -1))  # torch is slow on a batch of one
    volume = halves.movedim(1, 3).contiguous().movedim(4, 1)  # 2 × channels × height × width × batch size / 2
    kernel_3d = kernel.movedim(1, 3).unsqueeze(3).movedim(4, 1)
    y = F.conv3d(volume, kernel_3d, bias, (*node.stride, 1), (*node.padding, 0))
    return y.permute(0, 4, 2, 3, 1).contiguous().flatten(0, 1).permute(0, 3, 1, 2)


def _create_layer(node: nodes.Node, graph: Graph) -> nn.Module:
    channels = graph.shapes[node.inputs[0]][-1]
    match node:
        case nodes.Conv():
            sizes = (node.kernel, node.stride, node.padding, node.dilation)
            return nn.Conv2d(channels, node.channels, *sizes, node.groups, node.bias)
        case nodes.BatchNorm():
            layer_type = nn.BatchNorm2d if graph.is_feature_map(node.name) else nn.BatchNorm1d
            return layer_type(channels, node.epsilon, node.momentum)
        case nodes.Dense():
            return nn.Linear(channels, node.units, node.bias)
        case nodes.Lstm():
            return nn.LSTM(channels, node.units, node.layers, batch_first=True)
        case _:
            module = nn.Module()
            for key, spec in graph.get_node_weights(node).items():
                if spec.trainable:
                    module.register_parameter(key, nn.Parameter(torch.empty(spec.shape)))
                else:
                    module.register_buffer(key, torch.empty(spec.shape))
            return module


def _expand_channels(values: Tensor, layout: nodes.Layout) -> Tensor:
    return values[..., None, None] if layout is nodes.Layout.FEATURE_MAP else values


def _to_channels_last(x: Tensor, layout: nodes.Layout) -> Tensor:
    """Returns a view. Feature maps are indexed NCHW, and stored channels last."""
    return x.permute(0, 2, 3, 1) if layout is nodes.Layout.FEATURE_MAP else x


def _from_channels_last(x: Tensor, layout: nodes.Layout) -> Tensor:
    return x.permute(0, 3, 1, 2) if layout is nodes.Layout.FEATURE_MAP else x


def to_numpy(tensor: Tensor) -> Array:
    """Returns a contiguous copy."""
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True).numpy()


class Classifier(nn.Module):
    """Maps a channels-last batch (images: (N, H, W, C) on the 0-255 scale) to the logits by head name."""

    def __init__(self, graph: Graph, weights: Arrays, outputs: Mapping[str, str]) -> None:
        super().__init__()
        self.network = Network(graph, weights)
        self.outputs = dict(outputs)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        values = self.network(x)
        return {head: values[node] for head, node in self.outputs.items()}


def to_module(path: str | os.PathLike[str]) -> Classifier:
    """Loads a run directory, or the output of `convert`, as a `torch.nn.Module`.

    The module is in evaluation mode: call `train()` before training it.

    Raises:
        TercetError: If `path` holds no readable model.
    """
    return Classifier(*load_classifier_parts(path)).eval()
