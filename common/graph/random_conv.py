"""The one lowering of `RandomConv`, on a few tensor operations that each backend and ONNX provide."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias

from common.graph.nodes.series import COMPETITOR_COUNT, KERNEL_SIZE, RandomConv

UnaryFunction: TypeAlias = Literal["abs", "floor", "sqrt"]
BinaryFunction: TypeAlias = Literal["add", "subtract", "multiply", "divide", "minimum", "maximum", "greater"]

# Keeps the scale of an all-zero row finite.
MIN_ROW_MAGNITUDE = 1e-12


class SeriesOps(Protocol):
    """Operations on float32 tensors of rank 3, usually (rows, steps, channels). Rows and steps may be symbolic."""

    def split_padding(self, x: Any) -> tuple[Any, Any]:
        """Returns `x` with 0 for NaN, and a (rows, steps, 1) mask of 1 before the padding. Both stop gradients."""

    def apply_unary(self, function: UnaryFunction, x: Any) -> Any: ...

    def apply_binary(self, function: BinaryFunction, x: Any, y: Any) -> Any:
        """Broadcasts. `y` may be a float. `greater` returns 0 or 1, and needs `x` to have the result's shape."""

    def reduce(self, function: Literal["sum", "max"], x: Any, axis: int) -> Any:
        """Keeps `axis`, with size 1."""

    def cumsum(self, x: Any) -> Any:
        """Accumulates over the steps."""

    def transpose(self, x: Any) -> Any:
        """Swaps the last two axes."""

    def slice_axis(self, x: Any, axis: int, start: int, stop: int) -> Any: ...

    def concat(self, tensors: Sequence[Any], axis: int) -> Any: ...

    def flatten(self, x: Any, size: int) -> Any:
        """Returns (rows, `size`)."""

    def extract_windows(self, x: Any, size: int, dilation: int) -> Any:
        """Returns (rows, steps, `size` · channels): the zero-padded window centred on each step, tap by tap."""

    def project(self, x: Any, matrices: Any, index: int) -> Any:
        """Returns `x` @ `matrices[index]`."""

    def pool(self, weights: Any, x: Any) -> Any:
        """Returns (rows, windows, channels): the sums over the steps of `x` times `weights` (rows, windows, steps)."""


def lower_random_conv(ops: SeriesOps, node: RandomConv, x: Any, weights: Mapping[str, Any], channels: int) -> Any:
    """Maps NaN-padded `x` (rows, steps, `channels`) to features ordered by group, threshold, window and kernel."""
    apply = ops.apply_binary
    x, mask = ops.split_padding(x)
    # `positions` counts from 1, and is 0 in the padding.
    positions, lengths = apply("multiply", ops.cumsum(mask), mask), ops.reduce("sum", mask, 1)
    x, scales = _quantize_rows(ops, x, node.input_limit)
    if node.difference:
        previous = ops.slice_axis(ops.extract_windows(x, 3, 1), 2, 0, channels)
        x = apply("multiply", apply("subtract", x, previous), apply("greater", positions, 1.0))
    positions = ops.transpose(positions)
    segments = _create_segment_masks(ops, positions, lengths, node.segment_counts)
    edge_distances = apply("minimum", positions, apply("subtract", apply("add", lengths, 1.0), positions))
    if node.statistic == "ppv":
        thresholds = apply("multiply", scales, weights["absolute_thresholds"])
        thresholds = apply("add", thresholds, weights["relative_thresholds"])

    features = []
    for group, dilation in enumerate(node.dilations):
        if group == 0 or dilation != node.dilations[group - 1]:
            interior = apply("greater", edge_distances, float(KERNEL_SIZE // 2 * dilation))
            windows = ops.concat([interior, *segments], 1)
            step_counts = apply("maximum", ops.reduce("sum", windows, 2), 1.0)
        mixtures = ops.project(x, weights["mixing"], group) if "mixing" in weights else x
        responses = ops.project(ops.extract_windows(mixtures, KERNEL_SIZE, dilation), weights["kernels"], group)
        for index in range(group * node.threshold_count, (group + 1) * node.threshold_count):
            if node.statistic == "ppv":
                bounds = ops.slice_axis(thresholds, 1, index, index + 1)
            else:
                bounds = _compute_argmax_bounds(ops, responses, node.kernel_count)
            features.append(apply("divide", ops.pool(windows, apply("greater", responses, bounds)), step_counts))
    fractions = ops.flatten(ops.concat(features, 1), *node.infer_output_shape())
    return fractions if node.statistic == "ppv" else ops.apply_unary("sqrt", fractions)


def _quantize_rows(ops: SeriesOps, x: Any, limit: int) -> tuple[Any, Any]:
    """Returns whole numbers within ±`limit`, and each row's scale. One scale for all rows would erase quiet rows."""
    magnitudes = ops.reduce("max", ops.reduce("max", ops.apply_unary("abs", x), 1), 2)
    magnitudes = ops.apply_binary("maximum", magnitudes, MIN_ROW_MAGNITUDE)
    scales = ops.apply_binary("divide", ops.apply_binary("greater", magnitudes, 0.0), magnitudes)
    scales = ops.apply_binary("multiply", scales, float(limit))
    return ops.apply_unary("floor", ops.apply_binary("multiply", x, scales)), scales


def _create_segment_masks(ops: SeriesOps, positions: Any, lengths: Any, segment_counts: Sequence[int]) -> list[Any]:
    """Segment i of n holds the positions in (i · length / n, (i + 1) · length / n]."""
    masks = []
    for count in segment_counts:
        scaled = ops.apply_binary("multiply", positions, float(count))
        edges = [ops.apply_binary("multiply", lengths, float(index)) for index in range(count + 1)]
        is_after = [ops.apply_binary("greater", scaled, edge) for edge in edges]
        masks += [ops.apply_binary("subtract", is_after[index], is_after[index + 1]) for index in range(count)]
    return masks


def _compute_argmax_bounds(ops: SeriesOps, responses: Any, kernel_count: int) -> Any:
    """Returns bounds that only the largest responses exceed. Kernels compete if equal modulo `kernel_count` / 8."""
    maxima, width = responses, kernel_count
    while width > kernel_count // COMPETITOR_COUNT:
        width //= 2
        halves = ops.slice_axis(maxima, 2, 0, width), ops.slice_axis(maxima, 2, width, 2 * width)
        maxima = ops.apply_binary("maximum", *halves)
    return ops.concat([ops.apply_binary("subtract", maxima, 1.0)] * COMPETITOR_COUNT, 2)
