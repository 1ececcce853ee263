"""Translation rules for split attention (ResNeSt; Zhang et al., 2022), which splits the channel axis in several.

Reshapes and axis swaps only rearrange a ChannelView's indices. Nodes are added when its values are combined.
"""

import math
from dataclasses import replace

import numpy as np

from common.graph import nodes
from common.interop.mxnet.symbol import Operator
from common.interop.mxnet.translation import ChannelView, TranslationContext, Value
from common.utils.arrays import Array

_MAX_SLICES = 1024


def reshape_channels(
    ctx: TranslationContext, op: Operator, x: Value | ChannelView, shape: nodes.Shape
) -> Value | ChannelView | None:
    """Reshapes `x` to `shape` (without batch axis). Returns None if that would mix channels with pixels."""
    *spatial_shape, channels = ctx.shapes[x.node]
    channel_shape = shape[: len(shape) - len(spatial_shape)]
    if math.prod(channel_shape) != channels or list(shape[len(channel_shape) :]) != spatial_shape or not channel_shape:
        return None
    indices = x.indices if isinstance(x, ChannelView) else np.arange(channels)
    if channel_shape[0] == channels and (len(channel_shape) == 1 or not spatial_shape):
        return Value(_gather_channels(ctx, op.label, x.node, indices), shape)
    return ChannelView(x.node, indices.reshape(channel_shape), tuple(spatial_shape))


def translate_swap_axes(ctx: TranslationContext, op: Operator) -> ChannelView:
    x = _get_view(ctx, op)
    return replace(x, indices=x.indices.swapaxes(_get_axis(op, "dim1", x, 0), _get_axis(op, "dim2", x, 0)))


def translate_softmax(ctx: TranslationContext, op: Operator) -> ChannelView:
    x = _get_view(ctx, op)
    if op.get_float("temperature", 1) != 1 or len(op.inputs) > 1:
        raise ValueError("temperature and length are not supported")
    indices = np.moveaxis(x.indices, axis := _get_axis(op, "axis", x, -1), 0)
    logits = _gather_channels(ctx, f"{op.label}.logits", x.node, indices)
    node = ctx.add_node(nodes.RadixSoftmax, op.label, logits, radix=len(indices)).node
    return ChannelView(node, np.moveaxis(np.arange(indices.size).reshape(indices.shape), 0, axis))


def translate_sum(ctx: TranslationContext, op: Operator) -> Value:
    x = _get_view(ctx, op)
    splits = np.moveaxis(x.indices, _get_axis(op, "axis", x), 0)
    shape = (*splits.shape[1:], *x.spatial_shape)
    is_supported = splits.ndim > 1 and splits.shape[1] == splits[0].size and len(splits) <= _MAX_SLICES
    if not is_supported or (x.spatial_shape and splits.ndim != 2) or op.get_bool("keepdims") or op.get_bool("exclude"):
        raise ValueError("only a sum that leaves one channel axis, without keepdims or exclude, is supported")
    total, *others = (_gather_channels(ctx, f"{op.label}.split{i}", x.node, split) for i, split in enumerate(splits))
    for index, other in enumerate(others, 1):
        total = ctx.add_node(nodes.Add, op.label if index == len(others) else f"{op.label}.{index}", total, other).node
    return Value(total, shape)


def translate_product(ctx: TranslationContext, op: Operator) -> ChannelView:
    """Translates the product of a split feature map and one weight per channel."""
    x, factor = sorted([_get_view(ctx, op, 0), _get_view(ctx, op, 1)], key=ctx.is_vector)
    if ctx.is_vector(x) or not ctx.is_vector(factor) or factor.shape != (*x.indices.shape, 1, 1):
        raise ValueError(f"broadcasting the shapes {x.shape} and {factor.shape} is not supported")
    aligned = factor.indices.ravel()[np.argsort(x.indices, axis=None)]
    weights = _gather_channels(ctx, f"{op.label}.weights", factor.node, aligned)
    return replace(x, node=ctx.add_node(nodes.Multiply, op.label, x.node, weights).node)


def _get_view(ctx: TranslationContext, op: Operator, index: int = 0) -> ChannelView:
    if not isinstance(x := ctx.get_operand(op, index), ChannelView):
        raise ValueError("inside a network, it is supported only in split attention")
    return x


def _get_axis(op: Operator, key: str, x: ChannelView, default: int | None = None) -> int:
    """Returns the axis of `x.indices` that the attribute `key` selects."""
    axis = op.get_int(key, default)
    index = axis - 1 if axis >= 0 else axis + len(x.shape)
    if not 0 <= index < x.indices.ndim:
        raise ValueError(f"expected {key} to select a channel axis, got {axis}")
    return index


def _gather_channels(ctx: TranslationContext, name: str, node: str, indices: Array) -> str:
    """Returns a node that holds the channels `indices` of `node`, with one Slice per consecutive run."""
    runs = np.split(indices.ravel(), np.flatnonzero(np.diff(indices.ravel()) != 1) + 1)
    if len(runs) > _MAX_SLICES:
        raise ValueError(f"it rearranges the channels in {len(runs):,} slices, and the limit is {_MAX_SLICES:,}")
    if len(runs[0]) == ctx.shapes[node][-1]:
        return node
    slices = [
        ctx.add_node(nodes.Slice, f"{name}.run{index}", node, start=int(run[0]), stop=int(run[-1]) + 1).node
        for index, run in enumerate(runs)
    ]
    return ctx.add_node(nodes.Concat, name, *slices).node if len(slices) > 1 else slices[0]
