"""Finds copies of series and vectors that were saved with fewer decimals or as float16."""

from collections.abc import Iterator

import numpy as np
from scipy.spatial import KDTree

from common.utils.arrays import Array

_PROJECTION_COUNT = 16
ARRAY_SIGNATURE_LENGTH = _PROJECTION_COUNT + 4
_COUNT, _RMS, _STD, _STEP = range(_PROJECTION_COUNT, ARRAY_SIGNATURE_LENGTH)
_VALUES_PER_CHUNK = 2**20
_ROWS_PER_QUERY = 2048
_STEP_SAMPLE_SIZE = 64
_MIN_VALUE_COUNT = 4  # with fewer values, distinct rows are often within rounding error of each other
_RELATIVE_TOLERANCE = 6e-4  # float16 and four significant digits err by at most 5e-4 of a value
_STEP_TOLERANCE = 0.6  # rounding has an RMS error of 0.29 steps, which the projection can double
_MAX_STD_FRACTION = 0.05


def compute_array_signatures(inputs: Array) -> Array:
    """Returns float32 N×`ARRAY_SIGNATURE_LENGTH` for N vectors or N sequences. Trailing NaN padding has no effect.

    The columns are 16 fixed projections, then the values' count, RMS, standard deviation and decimal step.
    """
    width = int(np.prod(inputs.shape[1:]))
    # Signatures are stored, and only `RandomState` guarantees the same stream in every NumPy release.
    projection = np.random.RandomState(0).standard_normal((max(width, _PROJECTION_COUNT), _PROJECTION_COUNT))
    projection /= np.sqrt(_PROJECTION_COUNT)
    projection[:_PROJECTION_COUNT] = np.eye(_PROJECTION_COUNT)  # exact distances for short rows
    signatures = np.zeros((len(inputs), ARRAY_SIGNATURE_LENGTH), np.float32)
    chunk_size = max(1, _VALUES_PER_CHUNK // max(width, 1))
    for start in range(0, len(inputs), chunk_size):
        chunk = signatures[start : start + chunk_size]
        values = inputs[start : start + chunk_size].reshape(len(chunk), width).astype(np.float64)
        is_padding = np.isnan(values)
        values[is_padding] = 0
        count = np.maximum(width - is_padding.sum(axis=1), 1)
        mean_square = np.einsum("ij,ij->i", values, values) / count
        chunk[:, :_PROJECTION_COUNT] = values @ projection[:width] / np.sqrt(count)[:, None]
        chunk[:, _COUNT], chunk[:, _RMS] = count, np.sqrt(mean_square)
        chunk[:, _STD] = np.sqrt(np.maximum(mean_square - (values.sum(axis=1) / count) ** 2, 0))
        chunk[:, _STEP] = _infer_decimal_steps(values[:, :_STEP_SAMPLE_SIZE])
    return signatures


def _infer_decimal_steps(values: Array) -> Array:
    """Returns, per row, the largest of 1, 0.1, ..., 1e-6 that divides every value to float32 precision, or 0."""
    steps = np.zeros(len(values))
    for decimals in range(6, -1, -1):
        scaled = values * 10**decimals
        steps[(np.abs(scaled - np.rint(scaled)) <= 2e-7 * np.abs(scaled)).all(axis=1)] = 10.0**-decimals
    return steps


def iterate_array_matches(signatures: Array, reference: Array) -> Iterator[tuple[Array, Array]]:
    """Yields chunks of (rows, reference rows) that differ by no more than rounding, each row's nearest first."""
    indexed, queried = (
        np.flatnonzero((array[:, _COUNT] >= _MIN_VALUE_COUNT) & np.isfinite(array).all(axis=1))
        for array in (reference, signatures)
    )
    keys = np.ascontiguousarray(reference[indexed, :_PROJECTION_COUNT])
    # A KD-tree scans equal keys linearly, so each key is indexed once.
    unique = np.sort(np.unique(keys.view(f"V{keys.itemsize * _PROJECTION_COUNT}").ravel(), return_index=True)[1])
    if not len(unique):
        return
    indexed, tree = indexed[unique], KDTree(keys[unique], leafsize=32)
    queried = queried[np.argsort(signatures[queried, _STD])]  # rows of similar scale share a small search radius
    for start in range(0, len(queried), _ROWS_PER_QUERY):
        rows = queried[start : start + _ROWS_PER_QUERY]
        radius = _MAX_STD_FRACTION * float(signatures[rows[-1], _STD])
        distances, neighbors = tree.query(signatures[rows, :_PROJECTION_COUNT], 3, eps=3, distance_upper_bound=radius)
        found = np.nonzero(np.isfinite(distances))
        rows, candidates = rows[found[0]], indexed[neighbors[found]]
        first, second = signatures[rows], reference[candidates]
        # Between rows with the same decimal step, a difference of one step is data, not rounding.
        step = np.maximum(first[:, _STEP], second[:, _STEP]) * (first[:, _STEP] != second[:, _STEP])
        tolerance = _STEP_TOLERANCE * step + _RELATIVE_TOLERANCE * first[:, _RMS]
        is_match = distances[found] <= np.minimum(tolerance, _MAX_STD_FRACTION * first[:, _STD])
        is_match &= first[:, _COUNT] == second[:, _COUNT]
        yield rows[is_match], candidates[is_match]
