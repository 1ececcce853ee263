"""Random-convolution backbones for series, with constants sampled in NumPy from the training rows.

After MiniRocket (Dempster et al., 2021), MultiRocket's differences (Tan et al., 2022), Hydra's competing kernels
(Dempster et al., 2023) and QUANT's intervals (Dempster et al., 2024).
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from common.graph.builder import GraphBuilder
from common.graph.nodes import Concat, Normalize
from common.graph.nodes.series import KERNEL_SIZE, RandomConv
from common.graph.random_conv import MIN_ROW_MAGNITUDE
from common.utils.arrays import Array, create_rng

# Standardizes the features. It is the identity until the heads are fitted.
FEATURE_NORMALIZE = "features.normalize"

_MINIROCKET_TAPS = (2, 2, 2, -1, -1, -1, -1, -1, -1)
_MAX_MIXTURES, _MAX_MIXED_CHANNELS, _MIXTURE_PROBABILITY = 3, 3, 0.4
# The largest gain is 2 for a difference, times 12 for a kernel, times 3 × 3 for several channels. Sums stay below 2²⁴.
_UNIVARIATE_LIMIT, _MULTIVARIATE_LIMIT = 2**19, 2**16
# Discrete data often equals a sampled response. These shifts keep rounding of the input from deciding such ties.
_TIE_MARGIN, _TIE_FACTOR = 2.5, 2**-9
_LENGTH_QUANTILE, _MAX_STATISTICS_VALUES = 0.9, 2_000_000


@dataclass(frozen=True)
class _Branch:
    """One `RandomConv`. `level_count` of each group's kernels are moving sums; the others sum to zero."""

    group_count: int
    kernel_count: int
    level_count: int = 0
    threshold_count: int = 1
    difference: bool = False
    statistic: Literal["ppv", "argmax"] = "ppv"
    segment_counts: tuple[int, ...] = (1,)


ROCKET_ARCHITECTURES = {
    "rocket": {
        "series": _Branch(16, 64, level_count=12, threshold_count=3),
        "difference": _Branch(8, 48, threshold_count=2, difference=True),
    },
    "rocket_large": {
        "series": _Branch(32, 64, level_count=12, threshold_count=3),
        "difference": _Branch(24, 64, threshold_count=2, difference=True),
        "intervals": _Branch(8, 32, level_count=16, threshold_count=2, segment_counts=(2, 4)),
        "series_argmax": _Branch(12, 128, statistic="argmax"),
        "difference_argmax": _Branch(12, 128, difference=True, statistic="argmax"),
    },
}


def compute_series_statistics(series: Array) -> tuple[Array, Array]:
    """Returns each channel's median, and its mean absolute deviation as a power of two, which divides exactly."""
    values = series[:: 1 + series.size // _MAX_STATISTICS_VALUES].reshape(-1, series.shape[-1])
    values = values[~np.isnan(values[:, 0])]
    median = np.median(values, axis=0)
    deviation = np.abs(values - median).mean(axis=0, dtype=np.float64)
    return median, np.exp2(np.round(np.log2(np.where(deviation > 0, deviation, 1))))


def add_rocket(builder: GraphBuilder, architecture: str, series: Array, seed: int) -> dict[str, Array]:
    """Adds the layers, and returns their constants. `series` is normalized, NaN-padded rows × steps × channels."""
    lengths, channels = np.count_nonzero(~np.isnan(series[:, :, 0]), axis=1), series.shape[2]
    magnitudes = np.maximum(np.nanmax(np.abs(series), axis=(1, 2)), MIN_ROW_MAGNITUDE)
    max_dilation = max((np.quantile(lengths, _LENGTH_QUANTILE) - 1) / (KERNEL_SIZE - 1), 1)
    source = builder.last_node
    weights: dict[str, Array] = {}
    for name, branch in ROCKET_ARCHITECTURES[architecture].items():
        rng, exponents = create_rng(seed, "rocket", name), (np.arange(branch.group_count) + 0.5) / branch.group_count
        dilations = ((max_dilation + 1) ** exponents).astype(int)
        mixing = _sample_mixing(rng, branch.group_count, channels)
        kernels = _sample_kernels(rng, branch, mixing.shape[2])
        limit = _UNIVARIATE_LIMIT if channels == 1 else _MULTIVARIATE_LIMIT
        constants = {"mixing": mixing, "kernels": kernels.reshape(*kernels.shape[:2], -1).transpose(0, 2, 1)}
        if branch.statistic == "ppv":
            # A response at a random step of a random row is a random quantile of that row's responses.
            rows = rng.integers(len(series), size=(branch.group_count, branch.threshold_count, branch.kernel_count))
            steps = rng.integers(lengths[rows])
            groups = zip(rows, steps, dilations, mixing, kernels, strict=True)
            responses = np.stack([_compute_responses(series, lengths, branch.difference, *group) for group in groups])
            constants |= _create_thresholds(responses, limit / magnitudes[rows])
        weights |= {f"{name}.{key}": np.ascontiguousarray(array, np.float32) for key, array in constants.items()}
        fields = {key: value for key, value in vars(branch).items() if key not in ("group_count", "level_count")}
        fields |= {"dilations": tuple(dilations.tolist()), "mixture_count": mixing.shape[2], "input_limit": limit}
        builder.add(RandomConv, name, source, **fields)
    builder.add(Concat, "features", *ROCKET_ARCHITECTURES[architecture])
    builder.add(Normalize, FEATURE_NORMALIZE)
    return weights


def _sample_mixing(rng: np.random.Generator, group_count: int, channels: int) -> Array:
    """Returns groups × channels × mixtures. Few channels are passed through; else each mixture sums one to three."""
    if channels <= _MAX_MIXTURES:
        return np.tile(np.eye(channels), (group_count, 1, 1))
    shape = (group_count, _MAX_MIXTURES, channels)
    sizes = ((_MAX_MIXED_CHANNELS + 1) ** rng.random((*shape[:2], 1))).astype(int)
    is_selected = rng.permuted(np.arange(channels) < sizes, axis=2)
    return (is_selected * rng.choice([-1, 1], shape)).transpose(0, 2, 1)


def _sample_kernels(rng: np.random.Generator, branch: _Branch, mixture_count: int) -> Array:
    """Returns groups × kernels × taps × mixtures. Each kernel reads at least one mixture."""
    shape = (branch.group_count, branch.kernel_count, 1, mixture_count)
    kernels = rng.permuted(np.tile(np.array(_MINIROCKET_TAPS)[:, None], shape), axis=2)
    radii = rng.integers(KERNEL_SIZE // 2 + 1, size=(branch.group_count, branch.level_count, 1, 1))
    is_summed = np.abs(np.arange(KERNEL_SIZE) - KERNEL_SIZE // 2)[:, None] <= radii
    kernels[:, : branch.level_count] = is_summed * rng.choice([-1, 1], shape)[:, : branch.level_count]
    is_first = np.arange(mixture_count) == rng.integers(mixture_count, size=(*shape[:3], 1))
    return kernels * (is_first | (rng.random(shape) < _MIXTURE_PROBABILITY))


def _compute_responses(
    series: Array,
    lengths: Array,
    difference: bool,
    rows: Array,
    steps: Array,
    dilation: int,
    mixing: Array,
    kernels: Array,
) -> Array:
    """Returns one group's responses at `rows` and `steps`, which are thresholds × kernels, like the result."""
    rows, taps = rows[..., None], steps[..., None] + (np.arange(KERNEL_SIZE) - KERNEL_SIZE // 2) * dilation
    clipped = np.clip(taps, 0, lengths[rows] - 1)
    values = series[rows, clipped] - (series[rows, np.maximum(clipped - 1, 0)] if difference else 0)
    return ((values * (taps == clipped)[..., None]) @ mixing * kernels).sum(axis=(2, 3))


def _create_thresholds(responses: Array, row_scales: Array) -> dict[str, Array]:
    """A kernel's last threshold is relative to each row's magnitude, so its features ignore the amplitude."""
    responses = responses + _TIE_FACTOR * np.abs(responses)
    is_relative = (np.arange(responses.shape[1]) == responses.shape[1] - 1)[:, None]
    absolute, relative = responses * ~is_relative, responses * row_scales * is_relative + _TIE_MARGIN
    shape = (1, -1, responses.shape[2])
    return {"absolute_thresholds": absolute.reshape(shape), "relative_thresholds": relative.reshape(shape)}
