"""Nodes that normalise their input."""

from dataclasses import dataclass
from typing import Literal

from common.graph.nodes.base import UNPADDED_LAYOUTS, BaseNode, Layout, Shape, WeightSpec, require


@dataclass(frozen=True, kw_only=True)
class Normalize(BaseNode):
    """(x - mean) / std per channel, with constants that are never trained."""

    input_layouts = (*UNPADDED_LAYOUTS, Layout.SEQUENCE)

    kind: Literal["normalize"] = "normalize"

    def get_weight_specs(self, shape: Shape) -> dict[str, WeightSpec]:
        return {"mean": WeightSpec(shape[-1:], "constant"), "std": WeightSpec(shape[-1:], "constant", mean=1)}


@dataclass(frozen=True, kw_only=True)
class BatchNorm(BaseNode):
    """Batch normalisation. Running statistics move by `momentum` towards the batch's mean and unbiased variance."""

    input_layouts = (Layout.FEATURE_MAP, Layout.VECTOR)

    kind: Literal["batch_norm"] = "batch_norm"
    epsilon: float = 1e-5
    momentum: float = 0.1

    def get_weight_specs(self, shape: Shape) -> dict[str, WeightSpec]:
        return {
            "weight": WeightSpec(shape[-1:], "bias", mean=1),
            "bias": WeightSpec(shape[-1:], "bias"),
            "running_mean": WeightSpec(shape[-1:], "statistic"),
            "running_var": WeightSpec(shape[-1:], "statistic", mean=1),
        }


@dataclass(frozen=True, kw_only=True)
class LayerNorm(BaseNode):
    """Layer normalisation (Ba et al., 2016) over the channels of each pixel, token or vector."""

    kind: Literal["layer_norm"] = "layer_norm"
    epsilon: float = 1e-6

    def get_weight_specs(self, shape: Shape) -> dict[str, WeightSpec]:
        return {"weight": WeightSpec(shape[-1:], "bias", mean=1), "bias": WeightSpec(shape[-1:], "bias")}


@dataclass(frozen=True, kw_only=True)
class LocalResponseNorm(BaseNode):
    """x / (offset + alpha / size · Σx²)^beta, summed over `size` adjacent channels (Krizhevsky et al., 2012)."""

    input_layouts = (Layout.FEATURE_MAP,)

    kind: Literal["local_response_norm"] = "local_response_norm"
    size: int
    alpha: float = 1e-4
    beta: float = 0.75
    offset: float = 2.0

    def infer_output_shape(self, *shapes: Shape) -> Shape:
        (shape,) = shapes
        require(self.size > 0 and self.size % 2 == 1, f"expected an odd window size, got {self.size}")
        require(min(self.offset, self.beta) > 0 <= self.alpha, "expected offset > 0, beta > 0 and alpha >= 0")
        return shape


@dataclass(frozen=True, kw_only=True)
class UnitNorm(BaseNode):
    """length · x / √(Σx² + epsilon): a vector scaled to a fixed length, as cosine classifiers use."""

    input_layouts = (Layout.VECTOR,)

    kind: Literal["unit_norm"] = "unit_norm"
    length: float = 1.0
    epsilon: float = 1e-12


@dataclass(frozen=True, kw_only=True)
class RadixSoftmax(BaseNode):
    """Views a vector as (radix, C / radix) and applies softmax over the first axis, as in split attention."""

    input_layouts = (Layout.VECTOR,)

    kind: Literal["radix_softmax"] = "radix_softmax"
    radix: int

    def infer_output_shape(self, *shapes: Shape) -> Shape:
        (shape,) = shapes
        require(self.radix > 0 and shape[-1] % self.radix == 0, f"radix={self.radix} must divide the channels")
        return shape
