"""Rules that translate MXNet operators to graph nodes. Files omit unset attributes, so the defaults are MXNet's."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np
from scipy.linalg import block_diag

from common.graph import nodes
from common.interop.mxnet import activations, channel_views, reshapes
from common.interop.mxnet.symbol import Operator
from common.interop.mxnet.translation import MAX_VALUES, ChannelView, Operand, TranslationContext, Value, WeightsError
from common.utils.arrays import Array

Rule: TypeAlias = Callable[[TranslationContext, Operator], Operand | list[Value]]


def _get_weight_and_bias(ctx: TranslationContext, op: Operator) -> dict[str, Array]:
    names = ("weight",) if op.get_bool("no_bias") else ("weight", "bias")
    return {name: ctx.get_weight(op, index, name) for index, name in enumerate(names, 1)}


def _get_feature_map(ctx: TranslationContext, op: Operator) -> Value:
    op.get_choice("layout", "NCHW", "NCHW")
    if len((x := ctx.get_value(op)).shape) != 3:
        raise ValueError(f"expected a C×H×W input, got the shape {x.shape}")
    return x


def _translate_convolution(ctx: TranslationContext, op: Operator) -> Value:
    x, arrays = _get_feature_map(ctx, op), _get_weight_and_bias(ctx, op)
    conv = partial(
        nodes.Conv,
        channels=op.get_int("num_filter", minimum=1),
        kernel=op.get_pair("kernel"),
        stride=op.get_pair("stride", 1),
        padding=op.get_pair("pad", 0, minimum=0),
        dilation=op.get_pair("dilate", 1),
        groups=op.get_int("num_group", 1, minimum=1),
        bias="bias" in arrays,
    )
    if not ctx.is_vector(x):
        return ctx.add_node(conv, op.label, x.node, arrays=arrays)
    # On a 1×1 input, a convolution equals a dense layer whose weight is the kernel tap that overlaps the pixel.
    node, input_shape = conv(op.label, (x.node,)), (1, 1, x.shape[0])
    is_single_tap = node.infer_output_shape(input_shape)[:2] == (1, 1) and node.dilation == (1, 1)
    if not is_single_tap or node.channels * x.shape[0] > MAX_VALUES:
        raise ValueError("after global pooling, only a convolution with a 1×1 output is supported")
    if arrays["weight"].shape != (expected := node.get_weight_specs(input_shape)["weight"].shape):
        raise WeightsError(f"expected its weight to have the shape {expected}, got {arrays['weight'].shape}")
    tap = arrays["weight"][:, :, node.padding[0], node.padding[1]]
    arrays["weight"] = block_diag(*np.split(tap, node.groups))
    y = ctx.add_node(nodes.Dense, op.label, x.node, arrays=arrays, units=node.channels, bias=node.bias)
    return Value(y.node, (node.channels, 1, 1))


def _translate_fully_connected(ctx: TranslationContext, op: Operator) -> Value:
    x, arrays = ctx.get_value(op), _get_weight_and_bias(ctx, op)
    if len(x.shape) > 1 and not op.get_bool("flatten", True):
        raise ValueError("flatten=False is not supported on a feature map")
    features, units = ctx.to_vector(x, f"{op.label}.flatten"), op.get_int("num_hidden", minimum=1)
    return ctx.add_node(nodes.Dense, op.label, features, arrays=arrays, units=units, bias="bias" in arrays)


def _translate_batch_norm(ctx: TranslationContext, op: Operator) -> Value:
    reshapes.check_channel_axis(op, "axis", x := ctx.get_value(op), 1)
    names = {"weight": "gamma", "bias": "beta", "running_mean": "moving_mean", "running_var": "moving_var"}
    arrays = {key: ctx.get_weight(op, index, name) for index, (key, name) in enumerate(names.items(), 1)}
    if op.get_bool("fix_gamma", True):  # MXNet then ignores the stored gamma
        arrays["weight"] = np.ones_like(arrays["weight"])
    epsilon, momentum = op.get_float("eps", 1e-3), round(1 - op.get_float("momentum", 0.9), 9)
    if epsilon <= 0 or not 0 <= momentum <= 1:
        raise ValueError("expected a positive eps, and a momentum between 0 and 1")
    y = ctx.add_node(nodes.BatchNorm, op.label, x.node, arrays=arrays, epsilon=epsilon, momentum=momentum)
    if ctx.weights[f"{op.label}.running_var"].min() <= -epsilon:
        raise WeightsError("its moving_var is negative. The file is damaged")
    return replace(x, node=y.node)


def _translate_lrn(ctx: TranslationContext, op: Operator) -> Value:
    alpha, beta, offset = op.get_float("alpha", 1e-4), op.get_float("beta", 0.75), op.get_float("knorm", 2)
    norm = partial(nodes.LocalResponseNorm, size=op.get_int("nsize"), alpha=alpha, beta=beta, offset=offset)
    return ctx.add_node(norm, op.label, _get_feature_map(ctx, op).node)


def _add_global_pool(ctx: TranslationContext, op: Operator, x: Value, function: str = "average") -> Value:
    node = x.node if ctx.is_vector(x) else ctx.add_node(nodes.GlobalPool, op.label, x.node, function=function).node
    return Value(node, (x.shape[0], 1, 1))


def _translate_pooling(ctx: TranslationContext, op: Operator) -> Value:
    x = _get_feature_map(ctx, op)
    function = "max" if op.get_choice("pool_type", "max", "max", "avg") == "max" else "average"
    if op.get_bool("global_pool"):
        return _add_global_pool(ctx, op, x, function)
    window, padding = op.get_pair("kernel"), op.get_pair("pad", 0, minimum=0)
    if function == "average" and window == x.shape[1:] and padding == (0, 0):
        return _add_global_pool(ctx, op, x)
    ceil = op.get_choice("pooling_convention", "valid", "valid", "full") == "full"
    if op.kind == "Pooling_v1" and (ceil or any(padding)):
        raise ValueError("the handling of edges with pad or pooling_convention=full is not supported")
    if any(k > side + 2 * p for k, side, p in zip(window, x.shape[1:], padding, strict=True)):
        raise WeightsError(f"the kernel {window} exceeds the input size {x.shape[1:]}. Check --image-size")
    pool = partial(nodes.Pool, window=window, stride=op.get_pair("stride", 1), padding=padding, ceil=ceil)
    return ctx.add_node(pool, op.label, x.node, function=function, count_padding=op.get_bool("count_include_pad", True))


def _translate_adaptive_pooling(ctx: TranslationContext, op: Operator) -> Value:
    if set(op.get_ints("output_size", 1)) != {1}:
        raise ValueError("only output_size=1 is supported")
    return _add_global_pool(ctx, op, _get_feature_map(ctx, op))


def _translate_mean(ctx: TranslationContext, op: Operator) -> Value:
    if {axis % 4 for axis in op.get_ints("axis")} != {2, 3} or op.get_bool("exclude"):
        raise ValueError("only the mean over height and width is supported")
    y = _add_global_pool(ctx, op, _get_feature_map(ctx, op))
    return y if op.get_bool("keepdims") else Value(y.node, y.shape[:1])


def _apply_constant(ctx: TranslationContext, op: Operator, x: Value, operation: str, constant: Array) -> Value:
    """Translates arithmetic with one constant per channel to a Normalize node."""
    shape = (1,) * (len(x.shape) + 1 - constant.ndim) + constant.shape
    channels, axis = ctx.shapes[x.node][-1], len(x.shape) if x.channels_last else 1
    if len(shape) != len(x.shape) + 1 or shape[axis] != constant.size or constant.size not in (1, channels):
        raise ValueError(f"only one constant per channel is supported, got the shape {constant.shape}")
    values = np.full(channels, constant.reshape(-1), np.float64)
    if operation in ("mul", "div") and not ((np.abs(values) > 1e-30) & (np.abs(values) < 1e30)).all():
        raise ValueError("a factor of zero, or one near the limits of float32, is not supported")
    mean = values if operation == "sub" else -values if operation == "add" else np.zeros(channels)
    std = values if operation == "div" else 1 / values if operation == "mul" else np.ones(channels)
    return replace(x, node=ctx.add_node(nodes.Normalize, op.label, x.node, arrays={"mean": mean, "std": std}).node)


def _translate_scalar(operation: str, ctx: TranslationContext, op: Operator) -> Value:
    return _apply_constant(ctx, op, ctx.get_value(op, any_layout=True), operation, np.array(op.get_float("scalar")))


def _translate_binary(operation: str, ctx: TranslationContext, op: Operator) -> Operand:
    if operation == "mul" and isinstance(ctx.get_operand(op), ChannelView):
        return channel_views.translate_product(ctx, op)
    if not isinstance(second := ctx.get_operand(op, 1), Value | ChannelView):
        return _apply_constant(ctx, op, ctx.get_value(op, any_layout=True), operation, second)
    if operation == "add":
        return _translate_sum(ctx, op)
    if operation != "mul":
        raise ValueError("it is supported only with a stored constant")
    x, factor = sorted([ctx.get_value(op, 0), ctx.get_value(op, 1)], key=lambda value: -math.prod(value.shape))
    if len(x.shape) == 3 and factor.shape == (x.shape[0], 1, 1) != x.shape:
        return ctx.add_node(nodes.Multiply, op.label, x.node, ctx.to_vector(factor, f"{op.label}.flatten"))
    return replace(x, node=ctx.add_node(nodes.Multiply, op.label, *ctx.align_inputs(op)[:2]).node)


def _translate_sum(ctx: TranslationContext, op: Operator) -> Value:
    total, *others = ctx.align_inputs(op)
    for index, other in enumerate(others, 1):
        name = op.label if index == len(others) else f"{op.label}.{index}"
        total = ctx.add_node(nodes.Add, name, total, other).node
    return replace(ctx.get_value(op), node=total)


def _translate_dropout(ctx: TranslationContext, op: Operator) -> Value:
    op.get_choice("mode", "training", "training")
    if not 0 <= (rate := op.get_float("p", 0.5)) < 1:
        raise ValueError(f"expected p in [0, 1), got {rate}")
    x = ctx.get_value(op)
    return replace(x, node=ctx.add_node(nodes.Dropout, op.label, x.node, rate=rate).node) if rate else x


def _translate_l2_normalization(ctx: TranslationContext, op: Operator) -> Value:
    op.get_choice("mode", "instance", "instance", "channel")
    if not ctx.is_vector(x := ctx.get_value(op)):
        raise ValueError("it is supported only on vectors")
    return replace(x, node=ctx.add_node(nodes.UnitNorm, op.label, x.node, epsilon=op.get_float("eps", 1e-10)).node)


def _translate_cast(ctx: TranslationContext, op: Operator) -> Operand:
    op.get_choice("dtype", None, "float16", "float32", "float64")
    return ctx.get_operand(op)


IDENTITY_OPS = ("_copy", "identity", "BlockGrad", "stop_gradient")

_RULES_BY_ALIASES: dict[tuple[str, ...], Rule] = {
    ("Convolution", "Convolution_v1"): _translate_convolution,
    ("FullyConnected",): _translate_fully_connected,
    ("BatchNorm", "BatchNorm_v1", "CuDNNBatchNorm", "_contrib_SyncBatchNorm"): _translate_batch_norm,
    ("Activation", "relu", "sigmoid", "tanh", "LeakyReLU", "clip"): activations.translate_activation,
    ("LRN",): _translate_lrn,
    ("Pooling", "Pooling_v1"): _translate_pooling,
    ("_contrib_AdaptiveAvgPooling2D",): _translate_adaptive_pooling,
    ("mean",): _translate_mean,
    ("elemwise_add", "_Plus", "_plus", "_add", "broadcast_add", "broadcast_plus"): partial(_translate_binary, "add"),
    ("elemwise_mul", "_Mul", "_mul", "broadcast_mul"): partial(_translate_binary, "mul"),
    ("broadcast_sub", "broadcast_minus"): partial(_translate_binary, "sub"),
    ("broadcast_div",): partial(_translate_binary, "div"),
    ("add_n", "ElementWiseSum"): _translate_sum,
    ("_plus_scalar", "_PlusScalar"): partial(_translate_scalar, "add"),
    ("_minus_scalar", "_MinusScalar"): partial(_translate_scalar, "sub"),
    ("_mul_scalar", "_MulScalar"): partial(_translate_scalar, "mul"),
    ("_div_scalar", "_DivScalar"): partial(_translate_scalar, "div"),
    ("Dropout",): _translate_dropout,
    ("L2Normalization",): _translate_l2_normalization,
    ("Cast", "cast", "amp_cast"): _translate_cast,
    IDENTITY_OPS: lambda ctx, op: ctx.get_operand(op),
    ("Concat", "concat"): reshapes.translate_concat,
    ("slice_axis",): reshapes.translate_slice_axis,
    ("SliceChannel", "split"): reshapes.translate_split,
    ("Flatten", "flatten"): reshapes.translate_flatten,
    ("Reshape", "reshape"): reshapes.translate_reshape,
    ("expand_dims",): reshapes.translate_expand_dims,
    ("squeeze",): reshapes.translate_squeeze,
    ("transpose",): reshapes.translate_transpose,
    ("SwapAxis", "swapaxes"): channel_views.translate_swap_axes,
    ("softmax",): channel_views.translate_softmax,
    ("sum", "sum_axis"): channel_views.translate_sum,
}
RULES = {kind: rule for kinds, rule in _RULES_BY_ALIASES.items() for kind in kinds}
