"""Layer-wise learning-rate decay (Howard and Ruder, 2018; Bao et al., 2022)."""

from common.graph.graph import BACKBONE, Graph


def compute_layer_lr_factors(graph: Graph, decay: float) -> dict[str, float]:
    """Returns learning-rate factors by node name: `decay ** n` for the stage that is n before the last one.

    The nodes of the last stage and all later nodes are omitted, because their factor is 1.
    """
    stage_ends = [node for stage, node in graph.stages.items() if stage != BACKBONE]
    factors: dict[str, float] = {}
    for distance, stage_end in enumerate(reversed(stage_ends[:-1]) if decay != 1 else (), 1):
        factors |= {node.name: decay**distance for node in graph.extract_subgraph([stage_end]).nodes}
    return factors
