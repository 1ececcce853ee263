"""`common.graph.random_conv.SeriesOps` on TensorFlow."""

from collections.abc import Sequence
from typing import Literal

import tensorflow as tf

from common.graph.random_conv import BinaryFunction, UnaryFunction


def split_padding(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    is_padding = tf.math.is_nan(x)
    return tf.stop_gradient(tf.where(is_padding, 0.0, x)), tf.cast(~is_padding[:, :, :1], tf.float32)


def apply_unary(function: UnaryFunction, x: tf.Tensor) -> tf.Tensor:
    return getattr(tf, function)(x)


def apply_binary(function: BinaryFunction, x: tf.Tensor, y: tf.Tensor | float) -> tf.Tensor:
    return tf.cast(getattr(tf, function)(x, y), tf.float32)


def reduce(function: Literal["sum", "max"], x: tf.Tensor, axis: int) -> tf.Tensor:
    return (tf.reduce_sum if function == "sum" else tf.reduce_max)(x, axis, keepdims=True)


def cumsum(x: tf.Tensor) -> tf.Tensor:
    return tf.cumsum(x, axis=1)


def transpose(x: tf.Tensor) -> tf.Tensor:
    return tf.transpose(x, (0, 2, 1))


def slice_axis(x: tf.Tensor, axis: int, start: int, stop: int) -> tf.Tensor:
    return x[:, start:stop] if axis == 1 else x[:, :, start:stop]


def concat(tensors: Sequence[tf.Tensor], axis: int) -> tf.Tensor:
    return tf.concat(list(tensors), axis)


def flatten(x: tf.Tensor, size: int) -> tf.Tensor:
    return tf.reshape(x, (-1, size))


def extract_windows(x: tf.Tensor, size: int, dilation: int) -> tf.Tensor:
    sizes, rates = (1, size, 1, 1), (1, dilation, 1, 1)
    return tf.squeeze(tf.image.extract_patches(tf.expand_dims(x, 2), sizes, (1, 1, 1, 1), rates, "SAME"), 2)


def project(x: tf.Tensor, matrices: tf.Tensor, index: int) -> tf.Tensor:
    return tf.matmul(x, tf.gather(matrices, index))


def pool(weights: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    return tf.matmul(weights, x)
