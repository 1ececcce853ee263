"""Finds re-encoded and resized copies of images by comparing low-frequency DCT coefficients."""

from collections.abc import Iterator
from functools import lru_cache

import cv2
import numpy as np
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from common.data.array_signatures import ARRAY_SIGNATURE_LENGTH, iterate_array_matches
from common.utils.arrays import Array

MIN_SIDE = 32  # a JPEG may be decoded at any reduced scale that keeps its short side at or above this
SIGNATURE_LENGTH = 120  # float16 values: 10×10 luma coefficients, 3×3×2 chroma coefficients, height, width

_FREQUENCIES = np.arange(10)
_LUMA_LENGTH = 100
_RGB_TO_YCC = np.array([[0.299, 0.587, 0.114], [-0.1687, -0.3313, 0.5], [0.5, -0.4187, -0.0813]], np.float32)
_INDEX_COLUMNS = [0, 1, 2, 3, 10, 11, 12, 13, 20, 21, 22, 30, 31, 4, 100, 101]  # lowest frequencies, mean chroma
_NEIGHBOR_COUNT = 4
_RADIUS = 16.0  # grey levels; exceeds every tolerance because keys are not corrected for translation
_SEARCH_EPSILON = 3.0  # approximate search: a candidate is at most 1 + this times as far as the true neighbour
_ROWS_PER_CHUNK = 2048
_MIN_CONTRAST = 2.0  # standard deviation of the low-pass luma, in grey levels


def compute_signature(pixels: Array, full_size: tuple[int, int] | None = None) -> Array:
    """Returns the signature of one image: float16, `SIGNATURE_LENGTH`. Compare it by distance, never by equality.

    Args:
        pixels: RGB uint8, H×W×3.
        full_size: Height and width before a reduced JPEG decode, as in the header. Default: H, W.
    """
    height, width = full_size or pixels.shape[:2]
    if (height - width) * (pixels.shape[0] - pixels.shape[1]) < 0:  # the decoder applied an EXIF rotation
        height, width = width, height
    factor = 2 ** round(np.log2(max(height, width) / max(pixels.shape[:2])))
    # A reduced decode rounds the size up, so the last row and column may lie partly outside the image.
    row_fraction, column_fraction = height / factor / pixels.shape[0], width / factor / pixels.shape[1]
    if max(pixels.shape[:2]) > 256:
        pixels = cv2.resize(pixels, (min(pixels.shape[1], 128), min(pixels.shape[0], 128)), None, 0, 0, cv2.INTER_AREA)
    row_count, column_count = pixels.shape[:2]
    rows = _create_basis(row_count, row_fraction) @ pixels.reshape(row_count, -1).astype(np.float32)
    coefficients = _create_basis(column_count, column_fraction) @ rows.reshape(-1, column_count, 3) @ _RGB_TO_YCC.T
    signature = np.empty(SIGNATURE_LENGTH, np.float16)
    signature[:_LUMA_LENGTH] = coefficients[..., 0].ravel()
    signature[_LUMA_LENGTH:-2] = coefficients[:3, :3, 1:].ravel()
    signature[-2:] = min(height, 60_000), min(width, 60_000)  # float16 overflows above 65,504
    return signature


def find_matches(signatures: Array, reference: Array, *, probable: bool = False) -> Array:
    """Returns, for each row of `signatures`, the index of a near-duplicate in `reference`, or -1: int64, N.

    An image whose low-pass luma has a standard deviation below 2 grey levels matches nothing: use its digest.

    Args:
        signatures: N×K, from `compute_signature` or `compute_array_signatures`.
        reference: M×K.
        probable: Use a larger tolerance, which finds more copies of images under about 40 pixels per side but also
            matches some distinct digits and catalogue photos.
    """
    matches = np.full(len(signatures), -1, np.int64)
    for rows, reference_rows in _iterate_matches(signatures, reference, probable):
        matched_rows, nearest = np.unique(rows, return_index=True)
        matches[matched_rows] = reference_rows[nearest]
    return matches


def group_near_duplicates(signatures: Array, *, probable: bool = False) -> Array:
    """Returns, for each of N `signatures`, the lowest row index of its connected component: int64, N.

    For the arguments see `find_matches`.
    """
    groups = np.arange(len(signatures), dtype=np.int64)
    active = groups.copy()
    # Only `_NEIGHBOR_COUNT` candidates are verified per row, which can split a large cluster. Each further pass
    # compares one row of each group that has just grown with one row of every group.
    while len(active):
        roots = np.unique(groups)
        matches = _iterate_matches(signatures[active], signatures[roots], probable)
        edges = np.hstack([np.empty((2, 0), np.int64), *([active[rows], roots[other]] for rows, other in matches)])
        edges = edges[:, edges[0] != edges[1]]
        graph = coo_matrix((np.ones(edges.shape[1], bool), tuple(edges)), shape=(len(groups), len(groups)))
        components = connected_components(graph, directed=False)[1]
        groups = np.unique(components, return_index=True)[1][components][groups].astype(np.int64)
        active = np.unique(groups[edges[0]])
    return groups


@lru_cache(maxsize=1024)
def _create_basis(pixel_count: int, fraction: float) -> Array:
    """Returns orthonormal cosines, 10×`pixel_count`, integrated per pixel over the leading `fraction` of an axis."""
    edges = np.minimum(np.arange(pixel_count + 1) / (pixel_count * fraction), 1)
    basis = np.diff(edges * np.sinc(_FREQUENCIES[:, None] * edges))
    # Undoes the attenuation of two box filters: the pixel's own area and the integration above.
    basis /= np.sinc(np.minimum(_FREQUENCIES / (2 * pixel_count * fraction), 0.5))[:, None] ** 2
    basis[1:] *= np.sqrt(2)
    return np.asarray(basis, np.float32)


def _compute_contrast(signatures: Array) -> Array:
    """Returns the standard deviation of the low-pass luma in grey levels: N."""
    luma = signatures[:, 1:_LUMA_LENGTH]
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", luma, luma, dtype=np.float32)))


def _iterate_matches(signatures: Array, reference: Array, probable: bool) -> Iterator[tuple[Array, Array]]:
    """Yields chunks of verified pairs as (rows, reference rows), the nearest candidate of each row first."""
    if reference.shape[1] == ARRAY_SIGNATURE_LENGTH:
        yield from iterate_array_matches(signatures, reference)
        return
    indexed = np.flatnonzero(_compute_contrast(reference) >= _MIN_CONTRAST)
    keys = np.ascontiguousarray(reference[:, _INDEX_COLUMNS][indexed])
    # A KD-tree scans equal keys linearly, so each key is indexed once.
    unique = np.sort(np.unique(keys.view(f"V{keys.itemsize * keys.shape[1]}").ravel(), return_index=True)[1])
    if not len(unique):
        return
    indexed, tree = indexed[unique], KDTree(keys[unique], leafsize=32)
    queried = np.flatnonzero(_compute_contrast(signatures) >= _MIN_CONTRAST)
    for start in range(0, len(queried), _ROWS_PER_CHUNK):
        rows = queried[start : start + _ROWS_PER_CHUNK]
        distances, neighbors = tree.query(
            signatures[rows][:, _INDEX_COLUMNS], _NEIGHBOR_COUNT, eps=_SEARCH_EPSILON, distance_upper_bound=_RADIUS
        )
        found = np.nonzero(np.isfinite(distances))
        rows, candidates = rows[found[0]], indexed[neighbors[found]]
        first, second = signatures[rows].astype(np.float32), reference[candidates].astype(np.float32)
        is_match = _compute_distances(first, second) <= _compute_tolerances(first, second, probable)
        yield rows[is_match], candidates[is_match]


def _create_derivative() -> Array:
    """Returns the 10×10 matrix that maps cosine coefficients to those of the derivative along the axis."""
    basis = _create_basis(256, 1.0)
    return np.asarray(basis @ np.gradient(basis, axis=1).T * 256**2)


_DERIVATIVE = _create_derivative()


def _compute_distances(first: Array, second: Array) -> Array:
    """Returns the RMS low-pass difference in grey levels of P pairs of float32 signatures: P."""
    difference = first[:, :-2] - second[:, :-2]
    luma = (first[:, :_LUMA_LENGTH] + second[:, :_LUMA_LENGTH]).reshape(-1, 10, 10) / 2
    # Nearest-neighbour resizing translates an image by up to half a pixel. Remove the best-fitting translation.
    for axis, gradient in ((-2, _DERIVATIVE @ luma), (-1, luma @ _DERIVATIVE.T)):
        gradient = gradient.reshape(-1, _LUMA_LENGTH)
        limit = (first[:, axis] != second[:, axis]) * 0.6 / np.minimum(first[:, axis], second[:, axis])
        shift = (difference[:, :_LUMA_LENGTH] * gradient).sum(1) / ((gradient**2).sum(1) + 1e-6)
        difference[:, :_LUMA_LENGTH] -= np.clip(shift, -limit, limit)[:, None] * gradient
    return np.asarray(np.linalg.norm(difference, axis=1))


def _compute_tolerances(first: Array, second: Array, probable: bool) -> Array:
    """Returns the largest distance at which each of P pairs matches: P. Small or resized copies differ more."""
    short_side = np.minimum(first[:, -2:], second[:, -2:]).min(1)
    contrast = np.minimum(_compute_contrast(first), _compute_contrast(second))
    is_resized = (first[:, -2:] != second[:, -2:]).any(1)
    if probable:
        tolerance = np.where(is_resized, 2.5 + 170 / short_side, 1.5 + 110 / short_side)
        return np.asarray(np.minimum(tolerance, np.minimum(0.25 * contrast, 15)))
    tolerance = np.where(is_resized, 2 + 130 / short_side, 1.5 + 90 / short_side)
    return np.asarray(np.minimum(tolerance, np.minimum(0.15 * contrast, 4.5)))
