"""The tensor functions of `common.objectives.native.Ops`, for TensorFlow."""

from collections.abc import Callable

import tensorflow as tf

from backends._arguments import DIVISION_EPSILON, SQRT_EPSILON

reduce_sum = tf.reduce_sum
stop_gradient = tf.stop_gradient
exp = tf.exp
softmax = tf.nn.softmax
concat = tf.concat
matmul = tf.matmul


def input_gradient(function: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    leaf = tf.stop_gradient(x)
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(leaf)
        value = function(leaf)
    return tf.stop_gradient(tape.gradient(value, leaf))


def outer(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return tf.reshape(a[:, :, None] * b[:, None, :], [-1, a.shape[1] * b.shape[1]])


def l2_normalize(x: tf.Tensor) -> tf.Tensor:
    rows = tf.reshape(x, [tf.shape(x)[0], -1])
    rows = rows / (tf.reduce_max(tf.abs(rows), axis=1, keepdims=True) + SQRT_EPSILON)
    return tf.reshape(rows / tf.maximum(tf.norm(rows, axis=1, keepdims=True), DIVISION_EPSILON), tf.shape(x))
