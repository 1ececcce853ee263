"""Executes a Graph on any backend's tensors."""

from collections.abc import Callable, Mapping
from enum import Enum
from typing import TypeVar

import numpy as np

from common.graph.graph import Graph
from common.graph.nodes import Dropout, Node
from common.utils.arrays import Array

T = TypeVar("T")


class ForwardMode(Enum):
    """The behaviour of batch norm in a forward pass."""

    TRAIN = "uses the batch's statistics and updates the running ones"
    PROBE = "uses the batch's statistics and does not update the running ones"
    EVAL = "uses the running statistics"


def execute_graph(graph: Graph, x: T, run_node: Callable[[Node, list[T]], T], masks: Mapping[str, T]) -> dict[str, T]:
    """Calls `run_node(node, inputs)` for each node in order, and returns the graph's outputs by name.

    A dropout node that has an entry in `masks` receives it as a second input.
    """
    values = {graph.input: x}
    remaining_uses = dict(graph.consumer_counts)
    for node in graph.nodes:
        inputs = [values[name] for name in node.inputs]
        for name in node.inputs:
            remaining_uses[name] -= 1
            if not remaining_uses[name]:
                del values[name]  # lets the framework reuse the memory at once
        values[node.name] = run_node(node, [*inputs, masks[node.name]] if node.name in masks else inputs)
    return {name: values[name] for name in graph.outputs}


def sample_dropout_masks(graph: Graph, batch_size: int, rng: np.random.Generator) -> dict[str, Array]:
    """Returns a scaled (batch_size, channels) mask per dropout node. NumPy samples them, so all backends agree."""
    masks = {}
    for node in graph.nodes:
        if isinstance(node, Dropout):
            is_kept = rng.random((batch_size, graph.shapes[node.name][-1]), np.float32) >= node.rate
            masks[node.name] = is_kept / np.float32(1 - node.rate)
    return masks
