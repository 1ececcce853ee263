"""LoRA (Hu et al., 2022) as a graph rewrite: W x becomes W x + (alpha / rank) B A x, and only A and B train.

The adapters exist only in the learner and in a checkpoint's training state. Every `Model` has them merged into W.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from common.graph.graph import BACKBONE, Graph
from common.graph.nodes import Add, Dense, Layout, Node, Scale
from common.utils.arrays import Array, Arrays

# With a fixed alpha, the best learning rate is nearly independent of the rank.
_ALPHA = 8.0
_DOWN, _UP = ".lora_down", ".lora_up"


def find_lora_targets(graph: Graph) -> list[str]:
    """Returns the names of the backbone's dense layers on tokens or feature maps: its attention and MLP layers."""
    layouts = (Layout.TOKENS, Layout.FEATURE_MAP)
    return [n.name for n in _get_backbone_nodes(graph) if isinstance(n, Dense) and graph.layouts[n.name] in layouts]


def add_lora_adapters(graph: Graph, rank: int) -> Graph:
    """Returns `graph` with an adapter beside each target layer. B starts at zero, so the outputs are unchanged."""
    sums = {name: f"{name}.lora_add" for name in find_lora_targets(graph)}
    nodes: list[Node] = []
    for node in graph.nodes:
        name, inputs = node.name, tuple(sums.get(source, source) for source in node.inputs)
        nodes.append(replace(node, inputs=inputs))
        if name in sums:
            init_std = (3 * graph.shapes[node.inputs[0]][-1]) ** -0.5  # the std of PyTorch's linear layers
            nodes += [
                Dense(name + _DOWN, inputs, units=rank, bias=False, init_std=init_std),
                Scale(f"{name}.lora_scale", (name + _DOWN,), factor=_ALPHA / rank),
                Dense(name + _UP, (f"{name}.lora_scale",), units=graph.shapes[name][-1], bias=False, init_std=0.0),
                Add(sums[name], (name, name + _UP)),
            ]
    return replace(graph, nodes=tuple(nodes))


def compute_lora_lr_factors(graph: Graph, lr_factors: Mapping[str, float]) -> dict[str, float]:
    """Returns `lr_factors` with the backbone of `graph` frozen, and each adapter at the factor of its layer."""
    adapters = {name + part: lr_factors.get(name, 1.0) for name in find_lora_targets(graph) for part in (_DOWN, _UP)}
    return {**lr_factors, **{node.name: 0.0 for node in _get_backbone_nodes(graph)}, **adapters}


def find_adapted_layers(weight_names: Iterable[str]) -> list[str]:
    """Returns the names of the layers that have an adapter among `weight_names`."""
    return [name.removesuffix(f"{_DOWN}.weight") for name in weight_names if name.endswith(f"{_DOWN}.weight")]


def merge_lora_weights(weights: Arrays) -> dict[str, Array]:
    """Returns `weights` without adapters, and with each adapter's product added to its layer's kernel."""
    merged = dict(weights)
    for layer in find_adapted_layers(weights):
        down, up = merged.pop(f"{layer}{_DOWN}.weight"), merged.pop(f"{layer}{_UP}.weight")
        merged[f"{layer}.weight"] = weights[f"{layer}.weight"] + up @ (down * np.float32(_ALPHA / len(down)))
    return merged


def _get_backbone_nodes(graph: Graph) -> tuple[Node, ...]:
    return graph.extract_subgraph([graph.stages[BACKBONE]]).nodes
