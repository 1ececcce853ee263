"""Dense and recurrent layers."""

import math
from dataclasses import dataclass
from typing import Literal

from common.graph.nodes.base import BaseNode, Layout, Shape, WeightSpec


@dataclass(frozen=True, kw_only=True)
class Dense(BaseNode):
    """A linear layer on the last axis. Its matrix is initialised from N(0, init_std²), by default N(0, 2 / fan_in)."""

    kind: Literal["dense"] = "dense"
    units: int
    bias: bool = True
    init_std: float | None = None

    def infer_output_shape(self, *shapes: Shape) -> Shape:
        (shape,) = shapes
        return (*shape[:-1], self.units)

    def get_weight_specs(self, shape: Shape) -> dict[str, WeightSpec]:
        std = math.sqrt(2 / shape[-1]) if self.init_std is None else self.init_std
        matrix = WeightSpec((self.units, shape[-1]), "kernel", std=std)
        return {"weight": matrix} | ({"bias": WeightSpec((self.units,), "bias")} if self.bias else {})


@dataclass(frozen=True, kw_only=True)
class Lstm(BaseNode):
    """A stacked LSTM from a zero state. It returns the top layer's output at the last step before the NaN padding."""

    input_layouts = (Layout.SEQUENCE,)
    output_layout = Layout.VECTOR

    kind: Literal["lstm"] = "lstm"
    units: int
    layers: int = 1

    def infer_output_shape(self, *shapes: Shape) -> Shape:
        return (self.units,)

    def get_weight_specs(self, shape: Shape) -> dict[str, WeightSpec]:
        gate_size, bound = 4 * self.units, self.units**-0.5
        weights = {}
        for layer in range(self.layers):
            input_size = self.units if layer else shape[-1]
            weights[f"weight_ih_l{layer}"] = WeightSpec((gate_size, input_size), "kernel", bound=bound)
            weights[f"weight_hh_l{layer}"] = WeightSpec((gate_size, self.units), "kernel", bound=bound)
            weights[f"bias_ih_l{layer}"] = weights[f"bias_hh_l{layer}"] = WeightSpec((gate_size,), "bias", bound=bound)
        return weights
