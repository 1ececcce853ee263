"""The layers that need more than one `tf.nn` call to match the semantics of their Graph node."""

import math
from collections.abc import Mapping, Sequence
from functools import cache

import tensorflow as tf

from common.graph import nodes
from common.graph.execution import ForwardMode

_Weights = Mapping[str, tf.Variable]
_BLOCK_CHANNELS = 32


def conv(node: nodes.Conv, x: tf.Tensor, weights: _Weights, *, across_batch: bool, portable: bool) -> tf.Tensor:
    """With `portable`, a grouped convolution is lowered to dense ones even if this process has a kernel for it."""
    kernel = tf.cast(weights["weight"], x.dtype)
    # Explicit padding would leave oneDNN's fast path, so it is either SAME or a separate operation.
    is_same = node.stride == node.dilation == (1, 1) and node.kernel == tuple(2 * p + 1 for p in node.padding)
    kwargs = {"strides": node.stride, "padding": "SAME" if is_same else "VALID", "dilations": node.dilation}
    x = x if is_same else _pad(x, node.padding, node.padding, 0)
    if across_batch:
        volume = tf.expand_dims(tf.transpose(x, (1, 2, 0, 3)), 0)
        y = tf.nn.conv3d(volume, tf.expand_dims(kernel, 2), (1, *node.stride, 1, 1), kwargs["padding"])
        y = tf.transpose(tf.squeeze(y, 0), (2, 0, 1, 3))
    elif node.groups == 1 or (not portable and _has_grouped_gradients()):
        y = tf.nn.conv2d(x, kernel, **kwargs)
    else:
        blocks = _to_block_diagonal(kernel, node.groups)
        parts = zip(tf.split(x, len(blocks), axis=3), blocks, strict=True)
        y = tf.concat([tf.nn.conv2d(part, block, **kwargs) for part, block in parts], axis=3)
    return tf.nn.bias_add(y, tf.cast(weights["bias"], x.dtype)) if node.bias else y


@cache
def _has_grouped_gradients() -> bool:
    """On a CPU, TensorFlow differentiates grouped convolutions only through oneDNN."""

    @tf.function(autograph=False)  # type: ignore[untyped-decorator]
    def compute_gradients(x: tf.Tensor, kernel: tf.Tensor) -> list[tf.Tensor]:
        return tf.gradients(tf.nn.conv2d(x, kernel, 1, "VALID"), [x, kernel])

    with tf.init_scope():
        try:
            compute_gradients(tf.ones((1, 3, 3, 4)), tf.ones((3, 3, 2, 4)))
        except tf.errors.OpError:
            return False
    return True


def _to_block_diagonal(kernel: tf.Tensor, groups: int) -> list[tf.Tensor]:
    """Rewrites a grouped kernel as a few dense, block-diagonal kernels that each cover several groups."""
    _, _, in_channels, out_channels = kernel.shape
    max_size = max(_BLOCK_CHANNELS // in_channels, 1)
    size = max(n for n in range(1, max_size + 1) if groups % n == 0)  # groups per block
    mask = tf.repeat(tf.repeat(tf.eye(size, dtype=kernel.dtype), in_channels, axis=0), out_channels // groups, axis=1)
    return [tf.tile(block, (1, 1, size, 1)) * mask for block in tf.split(kernel, groups // size, axis=3)]


def batch_norm(node: nodes.BatchNorm, x: tf.Tensor, weights: _Weights, mode: ForwardMode) -> tf.Tensor:
    gamma, beta, mean, variance = weights.values()
    if mode is ForwardMode.EVAL:
        scale = gamma * tf.math.rsqrt(variance + node.epsilon)
        return x * tf.cast(scale, x.dtype) + tf.cast(beta - mean * scale, x.dtype)
    x_4d = x if x.shape.rank == 4 else x[:, None, None]
    y, batch_mean, unbiased_variance, *_ = tf.raw_ops.FusedBatchNormV3(
        x=x_4d, scale=gamma, offset=beta, mean=[], variance=[], epsilon=node.epsilon
    )
    if mode is ForwardMode.TRAIN:
        mean.assign_add((batch_mean - mean) * node.momentum)
        variance.assign_add((unbiased_variance - variance) * node.momentum)
    return y if x.shape.rank == 4 else y[:, 0, 0]


def dense(node: nodes.Dense, x: tf.Tensor, weights: _Weights) -> tf.Tensor:
    """Runs as one 2-D product, which TensorFlow fuses with the bias."""
    is_matrix = x.shape.rank == 2
    y = tf.matmul(x if is_matrix else tf.reshape(x, (-1, x.shape[-1])), tf.cast(weights["weight"], x.dtype))
    y = tf.nn.bias_add(y, tf.cast(weights["bias"], x.dtype)) if node.bias else y
    return y if is_matrix else tf.reshape(y, (-1, *x.shape[1:-1], node.units))


def layer_norm(node: nodes.LayerNorm, x: tf.Tensor, weights: _Weights) -> tf.Tensor:
    values = tf.cast(x, tf.float32)
    centered = values - tf.reduce_mean(values, axis=-1, keepdims=True)
    inverse_std = tf.math.rsqrt(tf.reduce_mean(tf.square(centered), axis=-1, keepdims=True) + node.epsilon)
    return tf.cast(centered * inverse_std * weights["weight"] + weights["bias"], x.dtype)


def activate(node: nodes.Activation, x: tf.Tensor) -> tf.Tensor:
    match node.function:
        case "leaky_relu":
            return tf.nn.leaky_relu(x, node.slope)
        case "elu":
            return tf.where(x > 0, x, node.slope * tf.nn.elu(x))
        case "gelu":
            # `tf.nn.gelu` uses erfc, which takes twice as long. In bf16, 1 + erf would cancel.
            values = tf.cast(x, tf.float32)
            return tf.cast((tf.math.erf(values * 0.5**0.5) + 1) * 0.5 * values, x.dtype)
        case "gelu_tanh":
            linear, cubic = nodes.GELU_TANH_COEFFICIENTS
            return x * tf.sigmoid((tf.square(x) * cubic + linear) * x)
        case "quick_gelu":
            return x * tf.sigmoid(nodes.QUICK_GELU_FACTOR * x)
        case _:
            return getattr(tf.nn, node.function)(x)


def pool(node: nodes.Pool, x: tf.Tensor) -> tf.Tensor:
    overhang = node.get_overhang(tuple(x.shape[1:]))
    end_padding = [p + extra for p, extra in zip(node.padding, overhang, strict=True)]
    if node.function == "max":
        return tf.nn.max_pool2d(_pad(x, node.padding, end_padding, x.dtype.min), node.window, node.stride, "VALID")
    averages = tf.nn.avg_pool2d(_pad(x, node.padding, end_padding, 0), node.window, node.stride, "VALID")
    if not any(end_padding):
        return averages
    count_mask = _pad(tf.ones((1, *x.shape[1:3], 1), x.dtype), node.padding, node.padding, int(node.count_padding))
    count_mask = _pad(count_mask, (0, 0), overhang, 0)
    return averages / tf.nn.avg_pool2d(count_mask, node.window, node.stride, "VALID")


def _pad(x: tf.Tensor, before: Sequence[int], after: Sequence[int], value: float) -> tf.Tensor:
    if not any([*before, *after]):
        return x
    return tf.pad(x, [(0, 0), *zip(before, after, strict=True), (0, 0)], constant_values=value)


def lstm(node: nodes.Lstm, x: tf.Tensor, weights: _Weights) -> tf.Tensor:
    """Maps NaN-padded series (N, T, C) to the hidden state (N, units) at the last unpadded step of each."""
    is_padding = tf.math.is_nan(x)
    last_index = tf.reduce_sum(tf.cast(~is_padding[:, :, 0], tf.int32), axis=1) - 1
    series = tf.transpose(tf.where(is_padding, 0.0, x), (1, 0, 2))
    for layer in range(node.layers):
        series = _lstm_layer(series, *(weights[f"{key}_l{layer}"] for key in _LSTM_KEYS))
    return tf.reduce_sum(series * tf.one_hot(last_index, tf.shape(series)[0], axis=0)[:, :, None], axis=0)


_MAX_SCAN_STEPS = 500
_LSTM_KEYS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def _lstm_layer(series: tf.Tensor, weight_ih: tf.Variable, weight_hh: tf.Variable, *biases: tf.Variable) -> tf.Tensor:
    """Maps a time-major series (T, N, C) to its hidden states (T, N, units). One product projects all inputs."""
    hidden_kernel = tf.convert_to_tensor(weight_hh)

    def run_cell(state: tuple[tf.Tensor, tf.Tensor], input_gates: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        i, f, g, o = tf.split(input_gates + state[0] @ hidden_kernel, 4, axis=1)
        cell_state = tf.sigmoid(f) * state[1] + tf.sigmoid(i) * tf.tanh(g)
        return tf.sigmoid(o) * tf.tanh(cell_state), cell_state

    gates = tf.tensordot(series, weight_ih, 1) + tf.add_n(biases)
    zeros = tf.zeros_like(gates[0, :, : hidden_kernel.shape[0]])
    length = series.shape[0]  # static in training
    if length is None or length <= _MAX_SCAN_STEPS:
        return tf.scan(run_cell, gates, (zeros, zeros))[0]

    def run_chunk(states: tuple[tf.Tensor, tf.Tensor], chunk: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.scan(run_cell, chunk, (states[0][-1], states[1][-1]))

    # A scan's gradient takes time quadratic in its length, so a long series is a scan of short scans.
    chunk_size = math.isqrt(length)
    padded = tf.pad(gates, ((0, -length % chunk_size), (0, 0), (0, 0)))
    chunks = tf.reshape(padded, (-(-length // chunk_size), chunk_size, -1, gates.shape[2]))
    initial = tf.zeros_like(chunks[0, :, :, : hidden_kernel.shape[0]])
    states = tf.scan(run_chunk, chunks, (initial, initial))[0]
    return tf.reshape(states, (chunks.shape[0] * chunk_size, -1, hidden_kernel.shape[0]))[:length]
