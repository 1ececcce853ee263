"""Small networks that train from scratch in seconds."""

from common.graph.builder import GraphBuilder
from common.graph.nodes import Activation, Dense, GlobalPool, Lstm, Pool


def build_convnet(builder: GraphBuilder) -> None:
    """Four convolutions, for images of about 16 to 32 pixels."""
    for block, widths in enumerate(((16,), (32,), (64, 64)), 1):
        if block > 1:
            builder.add(Pool, f"block{block}.pool", window=(2, 2), stride=(2, 2))
        for index, channels in enumerate(widths, 1):
            builder.add_conv(f"block{block}.conv{index}", channels=channels, kernel=3)
            builder.add_batch_norm_relu(f"block{block}.bn{index}")
        builder.end_stage(f"block{block}")
    builder.add(GlobalPool, "global_pool")


def build_lstm(builder: GraphBuilder, units: int, layers: int) -> None:
    builder.add(Lstm, "lstm", units=units, layers=layers)


def build_mlp(builder: GraphBuilder, units: int, layers: int) -> None:
    for layer in range(1, layers + 1):
        builder.add(Dense, f"hidden{layer}", units=units)
        builder.add(Activation, f"hidden{layer}.relu")
