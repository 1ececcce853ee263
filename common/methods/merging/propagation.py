"""The `auto` method: label propagation of the unified teacher probabilities over a nearest-neighbour graph."""

import numpy as np
from scipy import sparse

from common.embeddings.neighbors import find_nearest_neighbors
from common.methods.merging.combine import MIN_PROBABILITY, floor_probabilities, unify_probabilities
from common.utils.arrays import Array, create_rng

_NEIGHBOR_COUNT, _ITERATIONS = 10, 30
# The vote weight of a labelled row, relative to an unlabelled one.
_LABEL_WEIGHT = 10.0
# The factor for a class without votes, so that confident teachers can outweigh the neighbours.
_SMOOTHING = 0.1
# Votes are divided by the class frequency to this power. 0 favours large classes, and 1 favours small ones.
_BALANCE_EXPONENT = 0.5
INPUT_WEIGHT = 2.0
# Limits the neighbour search, so that its time is linear in the row count.
_MAX_CANDIDATES = 10_000


def propagate_labels(
    probabilities: Array,
    class_mask: Array,
    labels: Array,
    features: Array,
    seed: int,
    input_weight: float = INPUT_WEIGHT,
) -> Array:
    """Returns rows × classes: `unify_probabilities`, iteratively multiplied by the neighbours' votes.

    Where teachers share classes, the unified distribution is sharp and the votes change little. Where they share none,
    it leaves one candidate per teacher. The true one recurs among similar rows while the false ones vary, and labels
    break the ties.

    Args:
        probabilities: Rows × teachers × classes.
        class_mask: Boolean teachers × classes.
        labels: A class index per row, or -1.
        features: Rows × dimensions.
        seed: Selects the neighbour candidates of a large dataset.
        input_weight: The weight of `features` in the distance, relative to the teachers' logits.
    """
    is_labelled, class_count = labels >= 0, class_mask.shape[1]
    graph = _build_graph(_build_embedding(probabilities, class_mask, features, input_weight), is_labelled, seed)
    prior = unify_probabilities(probabilities, class_mask)
    prior[is_labelled] = labels[is_labelled, None] == np.arange(class_count)
    posterior = prior
    for _ in range(_ITERATIONS):
        frequencies = class_count * posterior.mean(axis=0) + MIN_PROBABILITY
        votes = class_count * (graph @ posterior) / frequencies**_BALANCE_EXPONENT
        posterior = prior * ((1 - _SMOOTHING) * votes + _SMOOTHING)
        posterior /= posterior.sum(axis=1, keepdims=True)
    return posterior


def _build_embedding(probabilities: Array, class_mask: Array, features: Array, input_weight: float) -> Array:
    """Concatenates the teachers' standardized logits and the standardized input features."""
    clipped = floor_probabilities(probabilities, class_mask)
    logits = [np.log(clipped[:, teacher, mask]) for teacher, mask in enumerate(class_mask)]
    parts = [_standardize(z - z.mean(axis=1, keepdims=True)) / np.sqrt(len(class_mask)) for z in logits]
    return np.hstack([*parts, input_weight * _standardize(features)]).astype(np.float32)


def _standardize(values: Array) -> Array:
    centered = values - values.mean(axis=0, dtype=np.float64)
    return centered / (np.linalg.norm(centered) / np.sqrt(len(values)) or 1)


def _build_graph(points: Array, is_labelled: Array, seed: int) -> sparse.csr_matrix:
    """Returns the symmetrized k-NN graph, with each row normalized to sum to 1."""
    count = len(points)
    candidates = np.sort(np.lexsort((create_rng(seed, "neighbours").random(count), ~is_labelled))[:_MAX_CANDIDATES])
    neighbors = find_nearest_neighbors(points, _NEIGHBOR_COUNT, "euclidean", candidates)
    row_offsets = np.arange(count + 1) * neighbors.shape[1]
    edges = sparse.csr_matrix((np.ones(neighbors.size), neighbors.ravel(), row_offsets), (count, count))
    edges = (edges + edges.T) @ sparse.diags(np.where(is_labelled, _LABEL_WEIGHT, 1))
    return sparse.diags(1 / np.maximum(edges @ np.ones(count), 1)) @ edges
