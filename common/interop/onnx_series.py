"""`common.graph.random_conv.SeriesOps` in ONNX. Tensors are names, and weights are arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from onnx import TensorProto

from common.graph.random_conv import BinaryFunction, UnaryFunction
from common.interop.onnx_tokens import Emit
from common.utils.arrays import Array

_END = np.iinfo(np.int64).max


@dataclass(frozen=True)
class OnnxSeriesOps:
    emit: Emit

    def split_padding(self, x: str) -> tuple[str, str]:
        is_padding = self.emit("IsNaN", x)
        mask = self.emit("Cast", self.emit("Not", self.slice_axis(is_padding, 2, 0, 1)), to=TensorProto.FLOAT)
        return self.emit("Where", is_padding, np.array(0, np.float32), x), mask

    def apply_unary(self, function: UnaryFunction, x: str) -> str:
        return self.emit(function.capitalize(), x)

    def apply_binary(self, function: BinaryFunction, x: str, y: str | Array | float) -> str:
        operand = np.array(y, np.float32) if isinstance(y, float) else y
        if function == "greater":
            return self.emit("Cast", self.emit("Greater", x, operand), to=TensorProto.FLOAT)
        return self.emit(function[:3].capitalize(), x, operand)  # Add, Sub, Mul, Div, Min, Max

    def reduce(self, function: Literal["sum", "max"], x: str, axis: int) -> str:
        if function == "sum":
            return self.emit("ReduceSum", x, np.array([axis], np.int64))
        return self.emit("ReduceMax", x, axes=[axis])

    def cumsum(self, x: str) -> str:
        return self.emit("CumSum", x, np.array(1, np.int64))

    def transpose(self, x: str) -> str:
        return self.emit("Transpose", x, perm=(0, 2, 1))

    def slice_axis(self, x: str, axis: int, start: int, stop: int) -> str:
        return self.emit("Slice", x, *np.array([[start], [stop], [axis]], np.int64))

    def concat(self, tensors: Sequence[str], axis: int) -> str:
        return self.emit("Concat", *tensors, axis=axis)

    def flatten(self, x: str, size: int) -> str:
        return self.emit("Flatten", x)

    def extract_windows(self, x: str, size: int, dilation: int) -> str:
        padded = self.emit("Pad", x, np.array([0, size // 2 * dilation, 0] * 2, np.int64))
        taps = [self.slice_axis(padded, 1, tap * dilation, (tap + 1 - size) * dilation or _END) for tap in range(size)]
        return self.concat(taps, 2)

    def project(self, x: str, matrices: Array, index: int) -> str:
        return self.emit("MatMul", x, matrices[index])

    def pool(self, weights: str, x: str) -> str:
        return self.emit("MatMul", weights, x)
