"""Exact nearest-neighbour search."""

from typing import Literal

import numpy as np
from scipy import sparse

from common.embeddings.feature_transforms import l2_normalize
from common.utils.arrays import Array

_QUERY_BATCH_SIZE = 1024


def find_nearest_neighbors(
    points: Array, k: int, metric: Literal["cosine", "euclidean"] = "cosine", candidates: Array | None = None
) -> Array:
    """Returns N×k row indices of each row's nearest other rows, unsorted.

    Args:
        points: N×D.
        k: Clipped to the number of candidates minus 1.
        metric: The distance.
        candidates: Indices of the rows that may be neighbours; default: all.
    """
    points = l2_normalize(points) if metric == "cosine" else points
    candidates = np.arange(len(points)) if candidates is None else candidates
    keys, k = points[candidates], min(k, len(candidates) - 1)
    squared_norms = 0 if metric == "cosine" else np.square(keys).sum(axis=1)
    neighbors = np.empty((len(points), k), int)
    for start in range(0, len(points), _QUERY_BATCH_SIZE):
        rows = np.arange(start, min(start + _QUERY_BATCH_SIZE, len(points)))
        distances = squared_norms - 2 * points[rows] @ keys.T
        distances[rows[:, None] == candidates] = np.inf
        neighbors[rows] = candidates[np.argpartition(distances, k - 1, axis=1)[:, :k]]
    return neighbors


def build_neighbor_averaging_matrix(x: Array, k: int) -> sparse.csr_matrix:
    """Returns the row-normalized N×N cosine k-NN graph. Mutual neighbours have weight 4, one-way neighbours 1."""
    neighbors = find_nearest_neighbors(x, k)
    rows = np.repeat(np.arange(len(x)), neighbors.shape[1])
    adjacency = sparse.csr_matrix((np.ones(len(rows)), (rows, neighbors.ravel())), (len(x), len(x)))
    weights = adjacency + adjacency.T + 2 * adjacency.multiply(adjacency.T)
    return sparse.csr_matrix(weights.multiply(1 / weights.sum(axis=1)))
