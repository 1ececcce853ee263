"""Adding the heads' layers to a backbone."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from common.graph.builder import GraphBuilder
from common.graph.graph import BACKBONE, Graph
from common.graph.nodes import Concat, Dense, Slice
from common.graph.weights import initialize_weights
from common.model.heads import Head
from common.model.model import Model
from common.utils.console import log


def attach_heads(
    backbone: Model, heads: Sequence[Head], seed: int, init_std: float | None = 0.01, *, keep_layers: bool = False
) -> Model:
    """Returns `backbone` with `heads` on its pooled features, replacing any existing heads.

    If an existing head has the same name, the classes common to both keep their weights. With `keep_layers`, so do
    the layers that adaptation put between the features and that head.
    """
    features, old_heads = backbone.graph.stages[BACKBONE], {old.name: old for old in backbone.heads}
    sources: dict[str, tuple[Head, list[Dense]]] = {}
    for head in heads:
        if old := old_heads.get(head.name):
            layers = _find_logit_layers(backbone.graph, old)
            is_plain = old.kind == head.kind and [layer.inputs for layer in layers] == [(features,)]
            if layers and (keep_layers or is_plain):
                sources[head.name] = old, layers
            elif keep_layers:
                log.warning(f"{head.name}: the head of --model is not a dense layer, so it gets new weights.")
    inputs = {head.node: sources[head.name][1][0].inputs[0] for head in heads if head.name in sources}
    builder = GraphBuilder.from_graph(backbone.graph.extract_subgraph([features, *inputs.values()]))
    widths = {head.node: head.offset + head.width for head in heads}
    for node, width in widths.items():
        builder.add(Dense, node, inputs.get(node, features), units=width, init_std=init_std)
    graph = builder.build(*widths)
    retained = {name: array for name, array in backbone.weights.items() if name.rpartition(".")[0] not in widths}
    weights = initialize_weights(graph, seed, retained)
    for head in heads:
        if head.name in sources and (layers := sources[head.name][1])[0].inputs == (inputs[head.node],):
            new_rows, old_rows = _match_logit_indices(head, old := sources[head.name][0])
            biases = [backbone.weights.get(f"{layer.name}.bias", np.zeros(layer.units)) for layer in layers]
            kernels = [backbone.weights[f"{layer.name}.weight"] for layer in layers]
            for key, array in (("weight", np.concatenate(kernels)), ("bias", np.concatenate(biases))):
                if old.kind == head.kind:
                    weights[f"{head.node}.{key}"][new_rows] = array[old_rows]
                elif len(old.classes) == len(head.classes) == 2:  # sigmoid(z) = softmax(0, z)[1]
                    logit = array[old.offset] if old.kind == "sigmoid" else array[1] - array[0]
                    rows, values = ([head.offset], [logit]) if head.kind == "sigmoid" else ([0, 1], [0 * logit, logit])
                    weights[f"{head.node}.{key}"][rows] = values
    return replace(backbone, graph=graph, weights=weights, heads=tuple(heads))


def _find_logit_layers(graph: Graph, head: Head) -> list[Dense]:
    """Returns the dense layers on one input whose outputs are the head's logits, or [] if there are none."""
    nodes = {node.name: node for node in graph.nodes}
    output = nodes[head.node]
    parts = [nodes[name] for name in output.inputs] if isinstance(output, Concat) else [output]
    layers = [part for part in parts if isinstance(part, Dense) and part.inputs == parts[0].inputs]
    return layers if len(layers) == len(parts) else []


def _match_logit_indices(new: Head, old: Head) -> tuple[list[int], list[int]]:
    """Returns the indices in `new` and in `old` of the logits that both heads have."""
    if "sigmoid" in (new.kind, old.kind):
        return [new.offset], [old.offset]
    old_indices = {name: index for index, name in enumerate(old.classes)}
    pairs = [(index, old_indices[name]) for index, name in enumerate(new.classes) if name in old_indices]
    if new.reward and old.reward:
        pairs.append((len(new.classes), len(old.classes)))
    return [index for index, _ in pairs], [index for _, index in pairs]


def add_head_outputs(graph: Graph, heads: Sequence[Head]) -> tuple[Graph, dict[str, str]]:
    """Returns a graph with one output per head, and each head's node. Without heads, the only key is `features`."""
    builder, outputs = GraphBuilder.from_graph(graph), {}
    for head in heads:
        outputs[head.name] = head.node
        if graph.shapes[head.node] != (head.width,):
            bounds = {"start": head.offset, "stop": head.offset + head.width}
            outputs[head.name] = builder.add(Slice, f"{head.node}.{head.offset}", head.node, **bounds)
    outputs = outputs or {"features": graph.outputs[0]}
    return builder.build().extract_subgraph(outputs.values()), outputs
