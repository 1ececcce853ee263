"""Building a random-convolution backbone from the training series."""

import numpy as np

from common.config.run import RunConfig
from common.data.table import CheckedTable
from common.graph.builder import GraphBuilder
from common.graph.graph import BACKBONE
from common.graph.nodes import ANY_LENGTH, Normalize
from common.graph.weights import initialize_weights
from common.model.model import Model, check_input_kind
from common.networks import NORMALIZE, rocket
from common.preparation.backbone import Backbone
from common.utils.errors import TercetError


def build_rocket_backbone(architecture: str, config: RunConfig, table: CheckedTable) -> Backbone:
    """Returns `architecture` with its constants sampled from `table`. Raises TercetError unless it holds series."""
    check_input_kind("sequence", table)
    if config.cut_after:
        raise TercetError(f"--cut-after: {architecture} has no stages to remove. Omit the flag.")
    series = np.asarray(table.inputs)
    channels, statistics = series.shape[2], []
    defaults = rocket.compute_series_statistics(series)
    for key, configured, default in zip(("mean", "std"), (config.mean, config.std), defaults, strict=True):
        if configured and len(configured) not in (1, channels):
            raise TercetError(f"--{key}: expected 1 or {channels} values, got {len(configured)}.")
        statistics.append(np.full(channels, configured or default, np.float32))
    mean, std = statistics
    builder = GraphBuilder((ANY_LENGTH, channels))
    builder.add(Normalize, NORMALIZE)
    weights = rocket.add_rocket(builder, architecture, (series - mean) / std, config.seed)
    weights |= {f"{NORMALIZE}.mean": mean, f"{NORMALIZE}.std": std}
    builder.end_stage(BACKBONE)
    graph = builder.build()
    return Backbone(Model(graph, initialize_weights(graph, config.seed, weights), (), None), is_pretrained=False)
