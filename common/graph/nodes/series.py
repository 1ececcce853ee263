"""The random-convolution transform of a sequence."""

from dataclasses import dataclass
from typing import Literal

from common.graph.nodes.base import BaseNode, Layout, Shape, WeightSpec, require

KERNEL_SIZE = 9
# The number of kernels that compete for the largest response at each step.
COMPETITOR_COUNT = 8


@dataclass(frozen=True, kw_only=True)
class RandomConv(BaseNode):
    """Fixed dilated convolutions, pooled into the fraction of steps at which each one is active. It has no gradient.

    Each row is scaled so that its largest magnitude is `input_limit`, and rounded down. With whole-number weights the
    convolutions are then exact in float32 in any order of summation, so every backend counts the same steps.

    Attributes:
        dilations: One per group of kernels. A group convolves `mixture_count` signed sums of the input channels,
            or the channels themselves if there are exactly that many.
        kernel_count: Kernels per group.
        statistic: `ppv` is the fraction of steps at which a response exceeds a threshold (Dempster et al., 2021).
            `argmax` is the square root of the fraction at which it is the largest of eight (Dempster et al., 2023).
        threshold_count: Thresholds per kernel, for `ppv`. In the units of the scaled row, each one is
            `absolute_thresholds` times the row's scale, plus `relative_thresholds`.
        difference: Whether the first difference is convolved instead of the series.
        segment_counts: Each n pools over the n equal segments of the row. The steps at which the kernel lies
            wholly inside the row are always pooled too.
        input_limit: Must be at most 2²⁴ over the largest gain of differencing, mixing and convolving.
    """

    input_layouts = (Layout.SEQUENCE,)
    output_layout = Layout.VECTOR

    kind: Literal["random_conv"] = "random_conv"
    dilations: tuple[int, ...]
    kernel_count: int
    mixture_count: int = 1
    statistic: Literal["ppv", "argmax"] = "ppv"
    threshold_count: int = 1
    difference: bool = False
    segment_counts: tuple[int, ...] = (1,)
    input_limit: int = 2**16

    def infer_output_shape(self, *shapes: Shape) -> Shape:
        sizes = (self.kernel_count, self.mixture_count, self.threshold_count, self.input_limit, *self.segment_counts)
        require(min(*sizes, *self.dilations, len(self.dilations)) > 0, "expected positive counts and dilations")
        if self.statistic == "argmax":
            is_valid = self.threshold_count == 1 and self.kernel_count % COMPETITOR_COUNT == 0
            require(is_valid, f"argmax needs threshold_count=1 and a multiple of {COMPETITOR_COUNT} kernels")
        return (len(self.dilations) * self.threshold_count * (1 + sum(self.segment_counts)) * self.kernel_count,)

    def get_weight_specs(self, shape: Shape) -> dict[str, WeightSpec]:
        group_count = len(self.dilations)
        shapes = {"kernels": (group_count, KERNEL_SIZE * self.mixture_count, self.kernel_count)}
        if self.mixture_count != shape[-1]:
            shapes["mixing"] = (group_count, shape[-1], self.mixture_count)
        if self.statistic == "ppv":
            threshold_shape = (1, group_count * self.threshold_count, self.kernel_count)
            shapes |= {"absolute_thresholds": threshold_shape, "relative_thresholds": threshold_shape}
        return {key: WeightSpec(weight_shape, "constant") for key, weight_shape in shapes.items()}
