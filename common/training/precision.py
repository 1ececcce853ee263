"""Selecting the precision of a network's trainable layers and of its frozen layers."""

from common.config.run import RunConfig
from common.graph.graph import BACKBONE, Graph
from common.graph.nodes import Conv, Dense, LayerNorm
from common.runtime.protocol import Runtime
from common.utils.hardware import ComputePrecision

# With fewer channels, converting to bf16 costs more than it saves.
_MIN_BF16_CHANNELS = 128


def has_layer_norm(graph: Graph) -> bool:
    """Returns whether `graph` is a transformer or a ConvNeXt, the only architectures with layer norm."""
    return any(isinstance(node, LayerNorm) for node in graph.nodes)


def select_precision(config: RunConfig, runtime: Runtime, graph: Graph) -> ComputePrecision:
    """Returns the runtime's precision, or fp32 if `config.precision` is auto and `graph` has no wide layer."""
    layers = [node.name for node in graph.nodes if isinstance(node, Conv | Dense)]
    widths = [graph.shapes[name][-1] for name in layers if graph.layouts[name].allows_bf16]
    is_wide = max(widths, default=0) >= _MIN_BF16_CHANNELS
    return runtime.precision if is_wide or config.precision != "auto" else "fp32"


def select_frozen_precision(config: RunConfig, runtime: Runtime, graph: Graph, frozen_node: str) -> ComputePrecision:
    """Returns the precision of the layers of `graph` up to `frozen_node`, for training rows."""
    prefix = graph.extract_subgraph([frozen_node])
    # Adaptation evaluates its training rows, so it needs their pooled fp32 features anyway.
    needs_fp32_features = config.data_target and not config.teacher and frozen_node == graph.stages[BACKBONE]
    is_independent = has_layer_norm(prefix) and not needs_fp32_features
    return select_precision(config, runtime, prefix if is_independent else graph.split_after(frozen_node))
