"""`common.graph.random_conv.SeriesOps` on MXNet symbols."""

from collections.abc import Sequence
from typing import Literal

from mxnet import sym

from common.graph.random_conv import BinaryFunction, UnaryFunction

_BROADCAST_NAMES = {"subtract": "sub", "multiply": "mul", "divide": "div"}


def split_padding(x: sym.Symbol) -> tuple[sym.Symbol, sym.Symbol]:
    is_valid = x == x
    return sym.stop_gradient(sym.where(is_valid, x, x.zeros_like())), sym.stop_gradient(is_valid.slice_axis(2, 0, 1))


def apply_unary(function: UnaryFunction, x: sym.Symbol) -> sym.Symbol:
    return getattr(sym, function)(x)


def apply_binary(function: BinaryFunction, x: sym.Symbol, y: sym.Symbol | float) -> sym.Symbol:
    operand = sym.full((1, 1, 1), y) if isinstance(y, float) else y
    return getattr(sym, f"broadcast_{_BROADCAST_NAMES.get(function, function)}")(x, operand)


def reduce(function: Literal["sum", "max"], x: sym.Symbol, axis: int) -> sym.Symbol:
    return getattr(sym, function)(x, axis=axis, keepdims=True)


def cumsum(x: sym.Symbol) -> sym.Symbol:
    return sym.cumsum(x, axis=1)


def transpose(x: sym.Symbol) -> sym.Symbol:
    return x.transpose((0, 2, 1))


def slice_axis(x: sym.Symbol, axis: int, start: int, stop: int) -> sym.Symbol:
    return x.slice_axis(axis, start, stop)


def concat(tensors: Sequence[sym.Symbol], axis: int) -> sym.Symbol:
    return sym.concat(*tensors, dim=axis)


def flatten(x: sym.Symbol, size: int) -> sym.Symbol:
    return x.flatten()


def extract_windows(x: sym.Symbol, size: int, dilation: int) -> sym.Symbol:
    padding = size // 2 * dilation
    padded = x.expand_dims(1).pad("constant", (0, 0, 0, 0, padding, padding, 0, 0)).reshape((0, -3, 0))
    taps = [padded.slice_axis(1, tap * dilation, (tap + 1 - size) * dilation or None) for tap in range(size)]
    return sym.concat(*taps, dim=2)


def project(x: sym.Symbol, matrices: sym.Symbol, index: int) -> sym.Symbol:
    return sym.dot(x, matrices.slice_axis(0, index, index + 1).reshape((-3, 0)))


def pool(weights: sym.Symbol, x: sym.Symbol) -> sym.Symbol:
    return sym.batch_dot(weights, x)
