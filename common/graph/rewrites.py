"""Graph rewrites that speed up inference and leave the outputs unchanged."""

from dataclasses import replace

import numpy as np

from common.graph import nodes
from common.graph.graph import Graph
from common.utils.arrays import Array, Arrays

# Each output token of these nodes depends only on the input token at the same index.
_TOKENWISE_NODES = (nodes.Dense, nodes.LayerNorm, nodes.LayerScale, nodes.Scale, nodes.Activation, nodes.Add)


def optimize_for_inference(graph: Graph, weights: Arrays) -> tuple[Graph, dict[str, Array]]:
    """Returns an equivalent graph and its weights. The outputs keep their names."""
    return fold_channel_scales(prune_unused_tokens(graph), weights)


def fold_channel_scales(graph: Graph, weights: Arrays) -> tuple[Graph, dict[str, Array]]:
    """Folds each batch norm and layer scale into the preceding convolution or dense layer."""
    kept: dict[str, nodes.Node] = {}
    folded = dict(weights)
    for node in graph.nodes:
        parent = kept.get(node.inputs[0])
        if (
            isinstance(node, nodes.BatchNorm | nodes.LayerScale)
            and isinstance(parent, nodes.Conv | nodes.Dense)
            and graph.consumer_counts[parent.name] == 1
        ):
            scale, *others = (weights[f"{node.name}.{key}"] for key in graph.get_node_weights(node))
            beta = mean = np.zeros_like(scale)
            if isinstance(node, nodes.BatchNorm):
                beta, mean, variance = others
                scale = scale / np.sqrt(variance + np.float32(node.epsilon))
            kernel, bias = folded[f"{parent.name}.weight"], folded[f"{parent.name}.bias"] if parent.bias else 0
            folded[f"{node.name}.weight"] = kernel * scale.reshape(-1, *[1] * (kernel.ndim - 1))
            folded[f"{node.name}.bias"] = (bias - mean) * scale + beta
            del kept[parent.name]
            kept[node.name] = replace(parent, name=node.name, bias=True)
        else:
            kept[node.name] = node
    folded_graph = replace(graph, nodes=tuple(kept.values()))
    return folded_graph, {name: folded[name] for name in folded_graph.weights}


def prune_unused_tokens(graph: Graph) -> Graph:
    """Moves each pooling that selects one token before the tokenwise nodes that only it reads.

    A transformer's last projection, MLP and norm then process one token instead of all.
    """
    for pool in graph.nodes:
        if isinstance(pool, nodes.TokenPool) and pool.function != "mean":
            graph = _move_pool_upstream(graph, pool)
    return graph


def _move_pool_upstream(graph: Graph, pool: nodes.TokenPool) -> Graph:
    remaining_uses, pruned = graph.consumer_counts.copy(), set()
    for node in reversed(graph.nodes):
        is_read_only_by_pool = graph.consumer_counts[node.name] and not remaining_uses[node.name]
        if node.name == pool.name or (isinstance(node, _TOKENWISE_NODES) and is_read_only_by_pool):
            pruned.add(node.name)
            remaining_uses.subtract(node.inputs)
    if len(pruned) == 1:
        return graph
    rewritten: dict[str, nodes.Node] = {}
    for node in graph.nodes:
        if node.name not in pruned:
            rewritten[node.name] = node
            continue
        selections = {name: f"{pool.name}/{name}" for name in node.inputs if name not in pruned}
        for source, name in selections.items():
            rewritten.setdefault(name, replace(pool, name=name, inputs=(source,)))
        inputs = tuple(selections.get(name, name) for name in node.inputs)
        is_pool = node.name == pool.name  # an identity keeps its name
        rewritten[node.name] = nodes.Scale(node.name, inputs, factor=1.0) if is_pool else replace(node, inputs=inputs)
    return replace(graph, nodes=tuple(rewritten.values()))
