"""Translation rules for MXNet operators that only rearrange values."""

import math

from common.graph import nodes
from common.graph.nodes import Shape
from common.interop.mxnet.channel_views import reshape_channels
from common.interop.mxnet.symbol import Operator
from common.interop.mxnet.translation import ChannelView, Operand, TranslationContext, Value

# Placeholder for the batch size: a prime that divides no fixed dimension.
_BATCH_SIZE = 1_000_000_007


def check_channel_axis(op: Operator, key: str, x: Value, default: int | None = None) -> None:
    """Raises ValueError unless the attribute `key` selects the channel axis of `x`."""
    if op.get_int(key, default) not in (1, -len(x.shape)):
        raise ValueError(f"only {key}=1 (the channel axis) is supported")


def translate_concat(ctx: TranslationContext, op: Operator) -> Value:
    check_channel_axis(op, "dim", x := ctx.get_value(op), 1)
    y = ctx.add_node(nodes.Concat, op.label, *ctx.align_inputs(op))
    return Value(y.node, (y.shape[0], *x.shape[1:]))


def _add_slice(ctx: TranslationContext, name: str, x: Value, start: int, stop: int) -> Value:
    return Value(ctx.add_node(nodes.Slice, name, x.node, start=start, stop=stop).node, (stop - start, *x.shape[1:]))


def translate_slice_axis(ctx: TranslationContext, op: Operator) -> Value:
    check_channel_axis(op, "axis", x := ctx.get_value(op))
    start, stop, _ = slice(op.get_int("begin"), op.get_int("end", x.shape[0])).indices(x.shape[0])
    return _add_slice(ctx, op.label, x, start, stop)


def translate_split(ctx: TranslationContext, op: Operator) -> list[Value]:
    check_channel_axis(op, "axis", x := ctx.get_value(op), 1)
    width, remainder = divmod(x.shape[0], count := op.get_int("num_outputs", minimum=1))
    if remainder or count > 1024 or op.get_bool("squeeze_axis"):
        raise ValueError("only up to 1,024 equal parts, without squeeze_axis, are supported")
    return [_add_slice(ctx, f"{op.label}.{part}", x, part * width, (part + 1) * width) for part in range(count)]


def _apply_reshape(ctx: TranslationContext, op: Operator, x: Value | ChannelView, shape: Shape) -> Value | ChannelView:
    """Reshapes `x` to `shape`, which includes the batch axis."""
    batch, *dims = shape
    if batch == _BATCH_SIZE and tuple(dims) == x.shape:
        return x
    if batch == _BATCH_SIZE and dims:
        if isinstance(x, Value) and dims[0] == math.prod(dims) == math.prod(x.shape):
            return Value(ctx.to_vector(x, op.label), tuple(dims))
        if view := reshape_channels(ctx, op, x, tuple(dims)):
            return view
    raise ValueError("only flattening each row, splitting the channel axis, and axes of size 1 are supported")


def _get_tensor(ctx: TranslationContext, op: Operator) -> Value | ChannelView:
    return x if isinstance(x := ctx.get_operand(op), ChannelView) else ctx.get_value(op)


def translate_flatten(ctx: TranslationContext, op: Operator) -> Operand:
    return _apply_reshape(ctx, op, x := _get_tensor(ctx, op), (_BATCH_SIZE, math.prod(x.shape)))


def translate_reshape(ctx: TranslationContext, op: Operator) -> Operand:
    x, shape_spec = ctx.get_operand(op), op.get_ints("shape")
    if op.get_bool("reverse") or min(shape_spec, default=-2) < -1 or shape_spec.count(-1) > 1:
        raise ValueError("only sizes, 0 and one -1 are supported in its shape")
    if not isinstance(x, Value | ChannelView):
        return x.reshape(shape_spec)
    input_shape = (_BATCH_SIZE, *x.shape)
    if 0 in shape_spec[len(input_shape) :]:
        raise ValueError("its shape copies an axis that the input does not have")
    dims = [dim or input_shape[axis] for axis, dim in enumerate(shape_spec)]
    inferred_dim = math.prod(input_shape) // abs(math.prod(dims))
    return _apply_reshape(ctx, op, _get_tensor(ctx, op), tuple(inferred_dim if dim == -1 else dim for dim in dims))


def translate_expand_dims(ctx: TranslationContext, op: Operator) -> Operand:
    dims = [_BATCH_SIZE, *(x := _get_tensor(ctx, op)).shape]
    dims.insert(op.get_int("axis") % (len(dims) + 1), 1)
    return _apply_reshape(ctx, op, x, tuple(dims))


def translate_squeeze(ctx: TranslationContext, op: Operator) -> Operand:
    dims = (_BATCH_SIZE, *(x := _get_tensor(ctx, op)).shape)
    axes = {axis % len(dims) for axis in op.get_ints("axis", tuple(range(len(dims))))}
    return _apply_reshape(ctx, op, x, tuple(dim for axis, dim in enumerate(dims) if dim > 1 or axis not in axes))


def translate_transpose(ctx: TranslationContext, op: Operator) -> Value:
    x = ctx.get_value(op, any_layout=True)
    if not x.channels_last or op.get_ints("axes") != (0, 3, 1, 2):
        raise ValueError("it is supported only to convert the input image to channels first")
    return Value(x.node, (x.shape[2], *x.shape[:2]))
