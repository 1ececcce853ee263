"""Stages: the points at which a Graph can be frozen or truncated."""

from dataclasses import replace

from common.graph.graph import BACKBONE, Graph
from common.graph.nodes import Add, Conv, Dense, GlobalPool, Layout
from common.utils.errors import TercetError, format_suggestion


def find_stages(graph: Graph, *, has_heads: bool) -> dict[str, str]:
    """Returns stage name -> last node. A stage ends before each change of resolution.

    With `has_heads`, `BACKBONE` is the last vector that feeds a dense layer; otherwise it is the first output.
    """
    first_branch = graph.extract_subgraph(graph.outputs[:1])
    features = (_find_features(graph) or _find_features(first_branch)) if has_heads else None
    body = graph.extract_subgraph([features or graph.outputs[0]])
    cut_points = set(_find_cut_points(graph))
    maps = [node.name for node in body.nodes if node.name in cut_points and graph.is_feature_map(node.name)]
    last_by_size = {graph.shapes[name][:2]: name for name in maps}
    ends = [name for name in last_by_size.values() if _has_conv(body.extract_subgraph([name]))]  # skips preprocessing
    return {f"stage{index}": name for index, name in enumerate(ends, 1)} | {BACKBONE: body.outputs[0]}


def _has_conv(graph: Graph) -> bool:
    return any(isinstance(node, Conv) for node in graph.nodes)


def truncate_backbone(backbone: Graph, name: str) -> Graph:
    """Truncates `backbone` after the stage or residual block `name`, and applies its global pooling there."""
    pool = backbone.nodes[-1]
    if not isinstance(pool, GlobalPool):
        raise TercetError("--cut-after: expected a network that ends in global pooling, such as a ResNet.")
    blocks = {node.name.rpartition(".")[0] for node in backbone.nodes if isinstance(node, Add)}
    ends = {block: node.name for node in backbone.nodes if (block := node.name.rpartition(".")[0]) in blocks}
    ends |= {stage: last for stage, last in backbone.stages.items() if stage != BACKBONE}
    if name not in ends:
        raise TercetError(f"--cut-after: the model has no stage or block {name!r}. {format_suggestion(name, ends)}")
    body = backbone.extract_subgraph([ends[name]])
    stages = dict(body.stages)
    if ends[name] not in stages.values():
        stages[next(stage for stage in backbone.stages if stage not in stages)] = ends[name]
    nodes = (*body.nodes, replace(pool, inputs=(ends[name],)))
    return replace(backbone, nodes=nodes, stages=stages | {BACKBONE: pool.name})


def _find_features(graph: Graph) -> str | None:
    last_dense = max((index for index, node in enumerate(graph.nodes) if isinstance(node, Dense)), default=0)
    earlier = {node.name for node in graph.nodes[:last_dense]}
    vectors = [name for name in _find_cut_points(graph) if name in earlier and graph.layouts[name] is Layout.VECTOR]
    return vectors[-1] if vectors else None


def _find_cut_points(graph: Graph) -> list[str]:
    """Returns the names of the nodes that no skip connection bypasses."""
    remaining_uses, cut_points = {graph.input: graph.consumer_counts[graph.input]}, []
    for node in graph.nodes:
        for name in node.inputs:
            remaining_uses[name] -= 1
            if not remaining_uses[name]:
                del remaining_uses[name]
        if not remaining_uses:
            cut_points.append(node.name)
        remaining_uses[node.name] = graph.consumer_counts[node.name]
    return cut_points


def get_frozen_node(graph: Graph, freeze: str) -> str | None:
    """Returns the last frozen node for the stage `freeze`, or None for "none"."""
    if freeze != "none" and freeze not in graph.stages:
        suggestion = format_suggestion(freeze, ["none", *graph.stages])
        raise TercetError(f"--freeze: the model has no stage {freeze!r}. {suggestion}")
    return graph.stages.get(freeze)
