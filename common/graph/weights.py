"""A Graph's weights as NumPy arrays: initialisation and validation."""

import numpy as np

from common.graph.graph import Graph
from common.graph.nodes import WeightSpec
from common.utils.arrays import Array, Arrays, create_rng
from common.utils.errors import TercetError


def initialize_weights(graph: Graph, seed: int, existing: Arrays | None = None) -> dict[str, Array]:
    """Returns all weights of `graph`: those in `existing`, and the rest initialised from `seed` and their name."""
    existing, specs = existing or {}, graph.weights
    return {name: existing[name] if name in existing else _sample_weight(name, specs[name], seed) for name in specs}


def _sample_weight(name: str, spec: WeightSpec, seed: int) -> Array:
    values = np.full(spec.shape, spec.mean, np.float32)
    if spec.std:
        values += spec.std * create_rng(seed, name).standard_normal(spec.shape, np.float32)
    if spec.bound:
        values += create_rng(seed, name).uniform(-spec.bound, spec.bound, spec.shape)
    return values


def select_weights(graph: Graph, arrays: Arrays, source: object) -> dict[str, Array]:
    """Returns the graph's weights from `arrays`. A missing weight or wrong shape raises TercetError for `source`."""
    for name, spec in graph.weights.items():
        if name not in arrays:
            raise TercetError(f"{source}: the network needs the weight {name!r}, which is missing.")
        if arrays[name].shape != spec.shape:
            raise TercetError(f"{source}: expected {name!r} to have the shape {spec.shape}, got {arrays[name].shape}.")
    return {name: np.ascontiguousarray(arrays[name], np.float32) for name in graph.weights}
