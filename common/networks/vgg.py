"""VGG-16 as Deep Gamblers uses it: batch norm after the ReLU, channel dropout and one hidden dense layer."""

from common.graph.builder import GraphBuilder
from common.graph.nodes import Activation, BatchNorm, Dense, Dropout, Flatten, Pool

# Per block: channels, number of convolutions, and the dropout rate between them.
_BLOCKS = ((64, 2, 0.3), (128, 2, 0.4), (256, 3, 0.4), (512, 3, 0.4), (512, 3, 0.4))


def build_vgg16(builder: GraphBuilder, *, batch_norm: bool) -> None:
    for block, (channels, depth, dropout_rate) in enumerate(_BLOCKS, 1):
        for index in range(1, depth + 1):
            name = f"block{block}.{index}"
            builder.add_conv(f"{name}.conv", channels=channels, kernel=3, bias=True)
            builder.add(Activation, f"{name}.relu")
            if batch_norm:
                builder.add(BatchNorm, f"{name}.bn")
            if index < depth:
                builder.add(Dropout, f"{name}.dropout", rate=dropout_rate)
        builder.add(Pool, f"block{block}.pool", window=(2, 2), stride=(2, 2))
        builder.end_stage(f"block{block}")
    builder.add(Dropout, "dropout", rate=0.5)
    builder.add(Flatten, "flatten")
    builder.add(Dense, "hidden", units=512, init_std=0.01)
    builder.add(Activation, "hidden.relu")
    builder.add(BatchNorm, "hidden.bn")
    builder.add(Dropout, "hidden.dropout", rate=0.5)
