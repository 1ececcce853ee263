"""Translation rules for MXNet's activation operators."""

from dataclasses import replace

import numpy as np

from common.graph import nodes
from common.interop.mxnet.symbol import Operator
from common.interop.mxnet.translation import ChannelView, TranslationContext, Value


def translate_activation(ctx: TranslationContext, op: Operator) -> Value | ChannelView:
    if op.kind != "LeakyReLU" and isinstance(view := ctx.get_operand(op), ChannelView):
        return replace(view, node=_add_activation(ctx, op, Value(view.node, view.shape)).node)
    return _add_activation(ctx, op, ctx.get_value(op))


def _add_activation(ctx: TranslationContext, op: Operator, x: Value) -> Value:
    function, slope = op.kind, 0.0
    if op.kind == "Activation":
        function = op.get_choice("act_type", None, "relu", "sigmoid", "tanh")
    elif op.kind == "LeakyReLU":
        function = op.get_choice("act_type", "leaky", "leaky", "prelu", "elu", "selu", "gelu")
        if function == "prelu":
            return _translate_prelu(ctx, op, x)
        slope = op.get_float("slope", 0.25) if function in ("leaky", "elu") else 0.0
        function = "leaky_relu" if function == "leaky" else function
    elif op.kind == "clip":
        if (op.get_float("a_min"), op.get_float("a_max")) != (0, 6):
            raise ValueError("only clipping to 0 and 6 is supported")
        function = "relu6"
    return replace(x, node=ctx.add_node(nodes.Activation, op.label, x.node, function=function, slope=slope).node)


def _translate_prelu(ctx: TranslationContext, op: Operator, x: Value) -> Value:
    """Gluon's single shared slope becomes one slope per channel."""
    slopes, channels = ctx.get_weight(op, 1, "gamma"), x.shape[0]
    is_per_channel = slopes.shape in ((channels,), (1, channels, *[1] * (len(x.shape) - 1)))
    if slopes.size != 1 and not is_per_channel:
        raise ValueError(f"expected one slope, or one for each of {channels} channels, got the shape {slopes.shape}")
    arrays = {"weight": np.full(channels, slopes.reshape(-1))}
    return replace(x, node=ctx.add_node(nodes.PRelu, op.label, x.node, arrays=arrays).node)
