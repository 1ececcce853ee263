"""A Graph as a `tf.Module`."""

import os
from collections.abc import Mapping
from functools import partial

import numpy as np
import tensorflow as tf
from typing_extensions import assert_never

from backends._small_maps import should_convolve_across_batch
from backends.tf import layers, series, tokens
from common.graph import nodes
from common.graph.execution import ForwardMode, execute_graph
from common.graph.graph import Graph
from common.graph.random_conv import lower_random_conv
from common.model.serialization import load_classifier_parts
from common.utils.arrays import Array, Arrays

Tensors = Mapping[str, tf.Tensor]

# TensorFlow stores kernels as HWIO and matrices as in × out. Weights of any other rank are not transposed.
_NATIVE_AXES = {4: (2, 3, 1, 0), 2: (1, 0)}


def to_variable(array: Array, *, trainable: bool = False) -> tf.Variable:
    """Creates a variable from a Graph weight, transposed to TensorFlow's layout."""
    return tf.Variable(array.transpose(_NATIVE_AXES.get(array.ndim, range(array.ndim))), trainable=trainable)


def from_variable(variable: tf.Variable) -> Array:
    """Returns a copy of `variable` in the Graph's layout."""
    axes = _NATIVE_AXES.get(variable.shape.rank)
    return tf.transpose(variable, np.argsort(axes)).numpy() if axes else variable.numpy()


class Network(tf.Module):
    """Maps a channels-last batch to the graph's outputs by node name.

    With `portable`, it uses no grouped convolution kernel, so a traced graph also runs in a process without oneDNN.
    """

    def __init__(self, graph: Graph, weights: Arrays, *, bf16: bool = False, portable: bool = False) -> None:
        super().__init__()
        self.graph = graph
        self.feature_map_dtype = tf.bfloat16 if bf16 else tf.float32
        self.tensors = {name: to_variable(weights[name], trainable=w.trainable) for name, w in graph.weights.items()}
        self._portable = portable
        self._is_on_cpu = all("CPU" in variable.device for variable in self.tensors.values())

    def __call__(
        self, x: tf.Tensor, mode: ForwardMode | None = None, masks: Tensors | None = None, *, training: bool = False
    ) -> dict[str, tf.Tensor]:
        """If `mode` is None, batch norm and dropout follow `training`."""
        x = tf.cast(x, self.feature_map_dtype if self.graph.layouts[self.graph.input].allows_bf16 else tf.float32)
        use_dropout = training and not mode
        apply = partial(self._run_node, mode or (ForwardMode.TRAIN if training else ForwardMode.EVAL), use_dropout)
        return {name: tf.cast(y, tf.float32) for name, y in execute_graph(self.graph, x, apply, masks or {}).items()}

    def _run_node(self, mode: ForwardMode, use_dropout: bool, node: nodes.Node, inputs: list[tf.Tensor]) -> tf.Tensor:
        x = inputs[0]
        weights = {key: self.tensors[f"{node.name}.{key}"] for key in self.graph.get_node_weights(node)}
        match node:
            case nodes.Normalize():
                return tf.cast((tf.cast(x, tf.float32) - weights["mean"]) / weights["std"], x.dtype)
            case nodes.Conv():
                batch_size = (x.shape[0] or 0) * self._is_on_cpu  # 0 if the batch size is dynamic
                across_batch = should_convolve_across_batch(node, self.graph, batch_size, bf16=x.dtype == tf.bfloat16)
                return layers.conv(node, x, weights, across_batch=across_batch, portable=self._portable)
            case nodes.BatchNorm():
                return layers.batch_norm(node, x, weights, mode)
            case nodes.Dense():
                return layers.dense(node, x, weights)
            case nodes.LayerNorm():
                return layers.layer_norm(node, x, weights)
            case nodes.LocalResponseNorm():
                y = tf.nn.lrn(tf.cast(x, tf.float32), node.size // 2, node.offset, node.alpha / node.size, node.beta)
                return tf.cast(y, x.dtype)
            case nodes.RadixSoftmax():
                splits = tf.reshape(x, (-1, node.radix, x.shape[1] // node.radix))
                return tf.reshape(tf.nn.softmax(splits, axis=1), (-1, x.shape[1]))
            case nodes.LayerScale():
                return x * tf.cast(weights["gamma"], x.dtype)
            case nodes.Scale():
                return x * node.factor
            case nodes.PRelu():
                return tf.where(x > 0, x, x * tf.cast(weights["weight"], x.dtype))
            case nodes.Activation():
                return layers.activate(node, x)
            case nodes.Pool():
                return layers.pool(node, x)
            case nodes.GlobalPool():
                reduce = tf.reduce_max if node.function == "max" else tf.reduce_mean
                return reduce(tf.cast(x, tf.float32), axis=(1, 2))
            case nodes.Add():
                return x + inputs[1]
            case nodes.Dropout() if len(inputs) == 1:
                noise_shape = (None, 1, 1, None) if self.graph.is_feature_map(node.name) else None
                return tf.nn.dropout(x, node.rate, noise_shape) if use_dropout else x
            case nodes.Multiply() | nodes.Dropout():
                factor = tf.cast(inputs[1], x.dtype)
                return x * (factor if factor.shape.rank == x.shape.rank else factor[:, None, None])
            case nodes.Concat():
                return tf.concat(inputs, axis=-1)
            case nodes.Slice():
                return x[..., node.start : node.stop]
            case nodes.Flatten():
                channels_first = tf.transpose(tf.cast(x, tf.float32), (0, 3, 1, 2))
                return tf.reshape(channels_first, (-1, *self.graph.shapes[node.name]))
            case nodes.UnitNorm():
                return x * tf.math.rsqrt(tf.reduce_sum(x * x, axis=1, keepdims=True) + node.epsilon) * node.length
            case nodes.Lstm():
                return layers.lstm(node, x, weights)
            case nodes.RandomConv():
                return lower_random_conv(series, node, x, weights, self.graph.shapes[node.inputs[0]][-1])
            case nodes.PatchEmbedding():
                return tokens.embed_patches(node, x, weights)
            case nodes.TokenEmbedding():
                return tf.cast(tokens.embed_ids(x, weights), self.feature_map_dtype)
            case nodes.Attention():
                return tokens.attend(x, node.heads)
            case nodes.AttentionPool():
                return tokens.pool_by_attention(x, weights["query"], node.heads)
            case nodes.TokenPool():
                start, stop = node.get_token_range(self.graph.shapes[node.inputs[0]])
                return tf.reduce_mean(tf.cast(x[:, start:stop], tf.float32), axis=1)
            case _:
                assert_never(node)


class Classifier(tf.Module):
    """Maps a channels-last batch (images: (N, H, W, C) on the 0-255 scale) to the logits by head name."""

    def __init__(self, graph: Graph, weights: Arrays, outputs: Mapping[str, str], *, portable: bool = False) -> None:
        super().__init__()
        self.network = Network(graph, weights, portable=portable)
        self.outputs = dict(outputs)

    def __call__(self, x: tf.Tensor, training: bool = False) -> dict[str, tf.Tensor]:
        values = self.network(x, training=training)
        return {head: values[node] for head, node in self.outputs.items()}


def to_module(path: str | os.PathLike[str]) -> Classifier:
    """Loads a run directory, or the output of `convert`, as a `tf.Module`.

    Call it with `training=True` to train it.

    Raises:
        TercetError: If `path` holds no readable model.
    """
    return Classifier(*load_classifier_parts(path))
