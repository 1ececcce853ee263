"""Activations, scaling and elementwise arithmetic."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

from common.graph.nodes.base import BaseNode, Layout, Shape, WeightSpec, require

ActivationFunction: TypeAlias = Literal[
    "relu", "relu6", "leaky_relu", "sigmoid", "tanh", "gelu", "gelu_tanh", "quick_gelu", "elu", "selu"
]

QUICK_GELU_FACTOR = 1.702
# With these (a, b), `gelu_tanh` equals x · sigmoid(a x + b x³).
GELU_TANH_COEFFICIENTS = (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


@dataclass(frozen=True, kw_only=True)
class Activation(BaseNode):
    """An elementwise activation.

    `slope` is the negative slope of `leaky_relu`, and the α of `elu`. `gelu` is x · Φ(x) (Hendrycks and Gimpel, 2016),
    `gelu_tanh` is its tanh approximation, and `quick_gelu` is x · sigmoid(1.702 x).
    """

    kind: Literal["activation"] = "activation"
    function: ActivationFunction = "relu"
    slope: float = 0.0


@dataclass(frozen=True, kw_only=True)
class PRelu(BaseNode):
    """A leaky ReLU with one trainable negative slope per channel (He et al., 2015)."""

    kind: Literal["prelu"] = "prelu"

    def get_weight_specs(self, shape: Shape) -> dict[str, WeightSpec]:
        return {"weight": WeightSpec(shape[-1:], "bias", mean=0.25)}


@dataclass(frozen=True, kw_only=True)
class LayerScale(BaseNode):
    """Multiplies each channel by a trainable factor, initially `init_value` (Touvron et al., 2021)."""

    kind: Literal["layer_scale"] = "layer_scale"
    init_value: float = 1.0

    def get_weight_specs(self, shape: Shape) -> dict[str, WeightSpec]:
        return {"gamma": WeightSpec(shape[-1:], "bias", mean=self.init_value)}


@dataclass(frozen=True, kw_only=True)
class Scale(BaseNode):
    """Multiplies by the constant `factor`, such as LoRA's α / rank."""

    kind: Literal["scale"] = "scale"
    factor: float


@dataclass(frozen=True, kw_only=True)
class Dropout(BaseNode):
    """In training, zeroes single values of a vector or whole channels of a map, and scales up the rest."""

    input_layouts = (Layout.FEATURE_MAP, Layout.VECTOR)

    kind: Literal["dropout"] = "dropout"
    rate: float


@dataclass(frozen=True, kw_only=True)
class Add(BaseNode):
    """The sum of two inputs of the same shape."""

    kind: Literal["add"] = "add"

    def infer_output_shape(self, *shapes: Shape) -> Shape:
        first, second = shapes
        require(first == second, "both inputs must have the same shape")
        return first


@dataclass(frozen=True, kw_only=True)
class Multiply(BaseNode):
    """The first input times the second, which has the same shape or is a vector with one factor per channel."""

    input_layouts = (Layout.FEATURE_MAP, Layout.VECTOR)

    kind: Literal["multiply"] = "multiply"

    def infer_output_shape(self, *shapes: Shape) -> Shape:
        first, second = shapes
        require(second in (first, first[-1:]), "the second input must match the first, or its channels")
        return first
